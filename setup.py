"""The compiled modules. Everything else about the package is in pyproject.toml."""

from glob import glob

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

ENGINE = "aiocoll/_core/engine"
# No -march: the kernels choose their instructions at run time. No fused multiply-add: every
# processor must round alike.
FLAGS = ["-std=gnu11", "-O3", "-flto=auto", "-ffp-contract=off", "-fvisibility=hidden", "-fno-plt"]
# The path of a small call is many short functions, which the compiler would take for cold.
INLINE = ("CYTHON_INLINE", "inline __attribute__((always_inline))")


def extension(name: str, *sources: str) -> Extension:
    return Extension(
        name,
        list(sources),
        include_dirs=[
            ENGINE,
            "aiocoll/_core",
            "aiocoll/_arrays",
            "transports/shm",
            "transports/mpi",
            "transports/tcp",
            "transports/nccl",
            numpy.get_include(),
        ],
        depends=glob(f"{ENGINE}/*.h") + glob("transports/*/*.h") + glob("aiocoll/*/*.h"),
        define_macros=[
            ("_GNU_SOURCE", "1"),
            INLINE,
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
        ],
        extra_compile_args=FLAGS,
        extra_link_args=FLAGS,
    )


setup(
    ext_modules=cythonize(
        [
            extension("aiocoll._arrays.descriptor", "aiocoll/_arrays/descriptor.pyx"),
            extension("aiocoll._core.native", "aiocoll/_core/native.pyx", *glob(f"{ENGINE}/*.c")),
            extension(
                "aiocoll.transports.shm._ring", "transports/shm/_ring.pyx", "transports/shm/ring.c"
            ),
            extension(
                "aiocoll.transports.mpi._link",
                "transports/mpi/_link.pyx",
                "transports/mpi/mpi_link.c",
            ),
            extension(
                "aiocoll.transports.tcp._link",
                "transports/tcp/_link.pyx",
                *glob("transports/tcp/*.c"),
            ),
            extension(
                "aiocoll.transports.nccl._binding",
                "transports/nccl/_binding.pyx",
                "transports/nccl/binding.c",
            ),
        ],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            "binding": False,  # Built-in methods are cheaper to call.
            "unraisable_tracebacks": False,  # They would go to sys.excepthook, and end the job.
            "embedsignature": True,
            "embedsignature.format": "clinic",
        },
    )
)
