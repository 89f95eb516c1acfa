"""torch CPU tensors to and from NumPy, without a copy. It never imports torch unasked."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from aiocoll._arrays import dtypes
from aiocoll._arrays.dtypes import Array, Dtype

_SHARED_WITH_NUMPY = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
}


class _Memory:
    """In place of `tensor.numpy()`, after which the tensor's storage could never be resized."""

    __slots__ = ("__array_interface__", "storage")

    def __init__(self, tensor: Any, typestr: str) -> None:
        self.storage = tensor.untyped_storage()
        if not self.storage.nbytes():
            raise ValueError("this tensor's storage has been freed")
        if not (address := tensor.data_ptr()):
            raise TypeError(
                f"a {type(tensor).__name__} has no memory of its own; pass the plain tensor that "
                "it wraps, such as a DTensor's to_local()"
            )
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(step * tensor.element_size() for step in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": typestr,
            "shape": tensor.shape,
            "strides": strides,
        }


@functools.cache
def numpy_dtype(torch_dtype: Any) -> tuple[Dtype, str]:
    """With its `str`, which NumPy would build anew for each call."""
    name = str(torch_dtype).removeprefix("torch.")
    is_shared = name in _SHARED_WITH_NUMPY
    dtype = np.dtype(name) if is_shared else dtypes.stand_in(name, torch_dtype.itemsize)
    return dtype, dtype.str


def is_tensor(x: object) -> bool:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(x, tensor_type)


def require_dense(tensor: Any) -> None:
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("a sparse, nested or quantized tensor is not one array; make it dense")


def to_numpy(tensor: Any, writes: bool) -> Array:
    if not tensor.is_cpu:
        raise TypeError(f"tensors on {tensor.device} are not supported; copy it to the host")
    require_dense(tensor)
    if tensor.is_conj() or tensor.is_neg():
        if writes:
            raise ValueError("a lazily conjugated tensor cannot be written; use resolve_conj()")
        tensor = tensor.detach().resolve_conj().resolve_neg()
    dtype, typestr = numpy_dtype(tensor.dtype)
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    array = np.asarray(_Memory(tensor, typestr))
    return array if dtype.names is None else array.view(dtype)


def from_numpy(array: Array) -> Any:
    torch = importlib.import_module("torch")
    if array.dtype.names is None:
        return torch.from_numpy(array)
    dtype = getattr(torch, dtypes.name_of(array.dtype))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
