"""torch CPU tensors to and from NumPy, without a copy. It never imports torch unasked."""

import importlib
import sys
from typing import Any, cast

from aiocoll import _dtypes
from aiocoll._dtypes import Array

_SHARED_WITH_NUMPY = (
    "bool",
    "int",
    "uint",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
)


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
    if name.startswith(_SHARED_WITH_NUMPY):
        return cast(Array, tensor.numpy())
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
    return cast(Array, bits.view(_dtypes.stand_in(name, bits.itemsize)))


def from_numpy(array: Array) -> Any:
    torch = importlib.import_module("torch")
    if array.dtype.names is None:
        return torch.from_numpy(array)
    dtype = getattr(torch, _dtypes.name_of(array.dtype))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
