"""As in CuPy, this module imports without libnccl, and then has only `available`."""

from simulation._process import state as _state

from cupy.cuda import _nccl


def __dir__():
    return ["available", *(_nccl.__all__ if _state.has_nccl else ())]


def __getattr__(name):
    if name not in __dir__():
        raise AttributeError(f"module 'cupy.cuda.nccl' has no attribute {name!r}")
    return _state.has_nccl if name == "available" else getattr(_nccl, name)
