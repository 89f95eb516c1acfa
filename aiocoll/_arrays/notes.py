"""Notes that describe a part to a rank that has yet to make an array for it.

They are JSON, and not pickles, which a group may have chosen to do without.
"""

import contextlib
import functools
import importlib
import json
from typing import Any, NamedTuple

import numpy as np

from aiocoll._arrays.dtypes import Dtype, name_of


class Note(NamedTuple):
    row_shape: tuple[int, ...]
    # The rest only where the receiver has no array of its own to go by.
    dtype: Dtype | None = None
    is_tensor: bool = False
    on_device: bool = False


def _spelled(dtype: Dtype) -> Any:
    if dtype.subdtype is not None:
        return {"base": _spelled(dtype.base), "shape": dtype.shape}
    if dtype.names is not None:
        return [[field, _spelled(dtype[field])] for field in dtype.names]
    if dtype.isbuiltin == 2:  # An add-on such as bfloat16, which only its own module can name.
        return {"module": dtype.type.__module__, "name": dtype.name}
    return dtype.str


def _from_spelling(spelling: Any) -> Dtype:
    if isinstance(spelling, str):
        return np.dtype(spelling)
    if isinstance(spelling, list):
        return np.dtype([(field, _from_spelling(kind)) for field, kind in spelling])
    if "base" in spelling:
        return np.dtype((_from_spelling(spelling["base"]), tuple(spelling["shape"])))
    importlib.import_module(spelling["module"])
    return np.dtype(str(spelling["name"]))


@functools.lru_cache(256)
def write_note(row_shape: tuple[int, ...], dtype: Dtype | None = None, *flags: bool) -> bytes:
    rest = [] if dtype is None else [_spelled(dtype), *flags]
    return json.dumps([row_shape, *rest]).encode()


@functools.lru_cache(256)
def read_note(text: bytes) -> Note:
    row_shape, *rest = json.loads(text)
    if not rest:
        return Note(tuple(row_shape))
    return Note(tuple(row_shape), _from_spelling(rest[0]), *rest[1:])


@functools.lru_cache(256)
def read_dtype(text: bytes) -> Dtype:
    """For a new NumPy array: ml_dtypes may have what torch's dtype has only a stand-in for."""
    dtype = read_note(text).dtype
    assert dtype is not None
    if dtype.names is not None:
        with contextlib.suppress(ImportError, AttributeError):
            dtype = np.dtype(getattr(importlib.import_module("ml_dtypes"), name_of(dtype)))
    return dtype
