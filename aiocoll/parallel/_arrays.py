"""Computing on NumPy and CuPy arrays alike, and on a torch CPU tensor through a NumPy view of it.

CuPy is never imported: whoever has its arrays has done that.
"""

import contextlib
import importlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiocoll._lowlevel import converter_to_kind_of, describe, is_tensor, name_of_dtype, seam

Array: TypeAlias = Any
Dtype: TypeAlias = np.dtype[Any]

_NO_SETTING = contextlib.nullcontext()


def computable(x: Any) -> Array:
    """A NumPy view of a torch CPU tensor. Anything else is left as it is."""
    if type(x) is np.ndarray or not is_tensor(x) or x.is_cuda:
        return x
    array = describe(x).to_numpy()
    if array.dtype.names is None:
        return array
    name = name_of_dtype(array.dtype)  # NumPy lacks it.
    try:
        return array.view(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise TypeError(f"computing on a tensor of {name} needs ml_dtypes to have it") from None


def in_kind_of(model: Any, x: Array | None) -> Any:
    """The way back from `computable(model)`."""
    if type(model) is np.ndarray or x is None or not is_tensor(model):
        return x
    return converter_to_kind_of(model)(x)


def module_of(x: Array, role: str = "the array") -> Any:
    """`numpy` or `cupy`."""
    if isinstance(x, np.ndarray):
        if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray):
            raise TypeError(f"{role} would lose its mask; pass its .filled(...) or .data")
        return np
    if seam.is_cupy_array(x):
        return seam.cupy()
    hint = " on a device" if is_tensor(x) else ". A torch CPU tensor does as well"
    raise TypeError(f"{role} must be a NumPy or CuPy array, not {type(x).__name__}" + hint)


def require_beside(x: Array, role: str, other: Array, other_role: str) -> None:
    if type(x) is type(other) is np.ndarray:
        return
    module_of(x, role)
    here, there = _location(x), _location(other)
    if here != there:
        raise TypeError(f"{role} is on {here}, but {other_role} is on {there}")


def _location(x: Array) -> str:
    return "the host" if isinstance(x, np.ndarray) else f"device {x.device.id}"


def kind_of(dtype: Dtype) -> str:
    """NumPy's letter, with bfloat16 among the floats."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def require_floats(x: Array, role: str) -> None:
    if kind_of(x.dtype) != "f":
        raise TypeError(f"{role} must hold floats, not {x.dtype}")


def widened(dtype: Dtype) -> Dtype:
    """The dtype in which to add up many of these."""
    return np.dtype(np.float32 if dtype.itemsize < 4 else dtype.type)


class Place(NamedTuple):
    """Where work on an array goes. CuPy's current device and stream belong to the thread, which
    other tasks use in between, so a call notes them once and restores them for each step."""

    xp: Any
    gpu: seam.Gpu | None = None
    stream: Any = None

    @classmethod
    def of(cls, x: Array, role: str = "the array") -> "Place":
        if (xp := module_of(x, role)) is np:
            return HOST
        return cls(xp, gpu := seam.gpu(x.device.id), gpu.current_stream())

    def for_any_thread(self) -> "Place":
        return self._replace(stream=self.gpu.for_any_thread(self.stream)) if self.gpu else self

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Never await inside."""
        return self.gpu.using(self.stream) if self.gpu else _NO_SETTING


HOST = Place(np)
