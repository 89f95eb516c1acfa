"""The looks that `aiocoll doctor` takes from other processes, since MPI and CUDA can hang or crash.

A probe prints each fact as it learns it, so what it knew before it died is not lost.
"""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import aiocoll
from aiocoll._cuda import seam
from aiocoll.transports.mpi._library import is_running, library_name

PYTHON = (sys.executable, "-m")

_PREFIX = "aiocoll-doctor "
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")
_TIME_TO_END = 2.0
_LINES_QUOTED = 4


@dataclass(frozen=True)
class Result:
    facts: dict[str, Any]
    output: str  # All else that it printed.
    failure: str | None  # How it failed, as in "was killed by SIGSEGV".


def run(command: Sequence[str], timeout: float) -> Result:
    """Never raises, and leaves nothing running."""
    # A file, not a pipe, which a daemon of MPI's could hold open.
    with tempfile.TemporaryFile() as log:
        failure = _run_into(log.fileno(), command, timeout)
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    facts: dict[str, Any] = {}
    for line in lines:
        with contextlib.suppress(ValueError):
            facts |= json.loads(line.partition(_PREFIX)[2])
    others = [line.strip() for line in lines if _PREFIX not in line and line.strip(" -=*\t")]
    if failure is not None and others:
        failure += "".join(f"\n{line}" for line in others[:_LINES_QUOTED])
    return Result(facts, "\n".join(others), failure)


def probe(name: str, timeout: float, runner: Sequence[str] = PYTHON) -> Result:
    """`runner` is a command that runs the module named after it."""
    return run([*runner, __name__, name, str(timeout)], timeout)


def _run_into(log: int, command: Sequence[str], timeout: float) -> str | None:
    try:
        process = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONSAFEPATH": "1"},  # Or a checkout here would hide the package.
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            close_fds=False,  # A rank reaches its launcher through an inherited descriptor.
            process_group=0,
        )
    except OSError as error:
        return f"could not be run: {error.strerror}"
    try:
        code = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"did not finish within {timeout:g} s"
    finally:
        # SIGTERM first: a launcher that is killed leaves its ranks behind.
        for signum in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signum)
                    process.wait(_TIME_TO_END)
    if code < 0:
        return f"was killed by a signal ({signal.strsignal(-code)})"
    return f"exited with code {code}" if code else None


def _tell(**facts: object) -> None:
    os.write(1, f"{_PREFIX}{json.dumps(facts)}\n".encode())


def _thread_level() -> str:
    from mpi4py import MPI

    levels = {getattr(MPI, f"THREAD_{name.upper()}"): name for name in _THREAD_LEVELS}
    return levels[MPI.Query_thread()]


def _load_mpi() -> bool:
    import mpi4py

    mpi4py.rc.initialize = False
    os.environ.pop("MPI4PY_RC_INITIALIZE", None)
    try:
        from mpi4py import MPI  # noqa: F401
    except ImportError as error:
        _tell(unimportable=str(error))
        return False
    except RuntimeError as error:
        _tell(absent=str(error))
        return False
    maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    files = (Path(line.split(maxsplit=5)[-1]) for line in maps)
    path = next((str(file) for file in files if file.name.startswith("libmpi")), None)
    _tell(library=library_name(), path=path)
    return True


def _start_mpi() -> None:
    if _load_mpi():
        from mpi4py import MPI

        # What a program gets that imports mpi4py before aiocoll starts MPI.
        asked = os.environ.get("MPI4PY_RC_THREAD_LEVEL", "multiple")
        MPI.Init_thread(getattr(MPI, f"THREAD_{asked.upper()}", MPI.THREAD_MULTIPLE))
        _tell(thread_level=_thread_level())
        MPI.Finalize()


def _look_at_cuda() -> None:
    try:
        cupy = seam.cupy()
    except aiocoll.CommunicationError as error:
        _tell(no_cupy=" ".join(str(error).split()), is_absent=find_spec("cupy") is None)
        return
    packages = metadata.packages_distributions().get("cupy", [])
    _tell(cupy=cupy.__version__, cuda_major=12 if any("12" in name for name in packages) else 13)
    try:
        _tell(nccl=seam.nccl_version())
    except aiocoll.CommunicationError as error:
        _tell(no_nccl=str(error))
    try:
        _tell(gpus=seam.count_gpus())
    except aiocoll.CommunicationError as error:
        _tell(no_gpu=str(error))


def _reduce_in_job() -> None:
    """It exits normally whatever happens, or mpirun would end the doctor before its report."""
    try:
        world = aiocoll.init()
    except (aiocoll.CommunicationError, ValueError) as error:
        _tell(error=str(error))
        return
    if is_running():
        _tell(thread_level=_thread_level(), library=library_name())
    with world:
        try:
            # One that travels with the handshake, and one that is cut into chunks.
            patterns = [np.arange(count) % 251 for count in (3, 300_000)]
            sums = [world.all_reduce(pattern + world.rank).result() for pattern in patterns]
            correct = all(
                np.array_equal(total, pattern * world.size + sum(range(world.size)))
                for pattern, total in zip(patterns, sums, strict=True)
            )
            own = {
                "correct": correct,
                "host": socket.gethostname(),
                "cores": sorted(os.sched_getaffinity(0)),
                "transports": world._runtime.network.transports,
                "address": world._runtime.network.address,
            }
            ranks = world.gather_object(own, 0).result()
        except aiocoll.CommunicationError as error:
            _tell(error=str(error))
            return
    if world.rank == 0:
        _tell(ranks=ranks)


_PROBES = {"library": _load_mpi, "mpi": _start_mpi, "cuda": _look_at_cuda, "job": _reduce_in_job}

if __name__ == "__main__":
    signal.alarm(math.ceil(float(sys.argv[2]) + 2 * _TIME_TO_END))  # In case the doctor is killed.
    _PROBES[sys.argv[1]]()
