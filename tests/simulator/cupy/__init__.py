"""A strict simulation of CuPy, for tests. See tests/simulator/README.md."""

import sys as _sys

import numpy as _np

from cupy import _routines, cuda
from cupy._creation import (
    arange,
    array,
    asarray,
    ascontiguousarray,
    asfortranarray,
    asnumpy,
    copyto,
    empty,
    empty_like,
    from_dlpack,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from cupy._kernels import ufunc
from cupy._ndarray import ndarray

__version__ = "14.2.0+simulated"
__all__ = [
    "arange",
    "array",
    "asarray",
    "ascontiguousarray",
    "asfortranarray",
    "asnumpy",
    "copyto",
    "cuda",
    "empty",
    "empty_like",
    "from_dlpack",
    "full",
    "full_like",
    "get_array_module",
    "ndarray",
    "ones",
    "ones_like",
    "ufunc",
    "zeros",
    "zeros_like",
]

globals().update(_routines.by_name())


def get_array_module(*args):
    for arg in args:
        if isinstance(arg, ndarray):
            return _sys.modules[__name__]
    return _np
