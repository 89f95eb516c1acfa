"""torch CPU tensors to and from NumPy, without a copy. It never imports torch unasked."""

import importlib
import sys
from typing import Any

import numpy as np

from aiocoll import _dtypes
from aiocoll._dtypes import Array

_SHARED_WITH_NUMPY = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
}


class _Memory:
    """In place of `tensor.numpy()`, after which the tensor's storage could never be resized."""

    def __init__(self, tensor: Any) -> None:
        self.storage, itemsize = tensor.untyped_storage(), tensor.element_size()
        if not self.storage.nbytes():
            raise ValueError("this tensor's storage has been freed")
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"V{itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(step * itemsize for step in tensor.stride()),
        }


def is_tensor(x: object) -> bool:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(x, tensor_type)


def to_numpy(tensor: Any, writes: bool) -> Array:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu":
        raise TypeError(f"tensors on {tensor.device} are not supported; copy it to the host")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("a sparse, nested or quantized tensor is not one array; make it dense")
    tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        if writes:
            raise ValueError("a lazily conjugated tensor cannot be written; use resolve_conj()")
        tensor = tensor.resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    itemsize = tensor.element_size()
    dtype = np.dtype(name) if name in _SHARED_WITH_NUMPY else _dtypes.stand_in(name, itemsize)
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    return np.asarray(_Memory(tensor)).view(dtype)


def from_numpy(array: Array) -> Any:
    torch = importlib.import_module("torch")
    if array.dtype.names is None:
        return torch.from_numpy(array)
    dtype = getattr(torch, _dtypes.name_of(array.dtype))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
