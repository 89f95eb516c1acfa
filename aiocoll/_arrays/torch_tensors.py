"""torch tensors to descriptors and pickles, and from NumPy, without a copy.

It never imports torch unasked.
"""

import functools
import importlib
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from aiocoll._arrays import dtypes
from aiocoll._arrays.descriptor import ON_HOST, Descriptor, at_address, note_tensor
from aiocoll._arrays.dtypes import Array, Dtype

_NOT_DENSE = "a sparse, nested or quantized tensor is not one array; make it dense"
_CLONE_BELOW = 1024  # Bytes. Such a tensor should not keep a whole message alive.
_SHARED_WITH_NUMPY = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
}


@functools.cache
def _numpy_dtype(torch_dtype: Any) -> Dtype:
    name = str(torch_dtype).removeprefix("torch.")
    is_shared = name in _SHARED_WITH_NUMPY
    return np.dtype(name) if is_shared else dtypes.stand_in(name, torch_dtype.itemsize)


def is_tensor(x: object) -> bool:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(x, tensor_type)


def locate(tensor: Any, original: Any = None) -> Descriptor:
    """Not by `tensor.numpy()`, after which the tensor's storage could never be resized.

    A copy of an `original` is read-only, since what was written to it would be lost.
    """
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(_NOT_DENSE)
    # Either owner keeps this memory even if the caller's tensor is given other storage.
    if tensor.is_cpu:
        device, owner = ON_HOST, tensor.untyped_storage()
    else:
        device, owner = tensor.device.index or 0, tensor.detach()
    address = tensor.data_ptr()
    # A view of freed storage still has its offset for an address.
    is_freed = not owner.nbytes() if tensor.is_cpu else not address
    if (is_freed or not address) and tensor.numel():
        if is_freed:
            raise ValueError("this tensor's storage has been freed")
        raise TypeError(
            f"a {type(tensor).__name__} has no memory of its own; pass the plain tensor that "
            "it wraps, such as a DTensor's to_local()"
        )
    dtype = _numpy_dtype(tensor.dtype)
    strides = [step * dtype.itemsize for step in tensor.stride()]
    value = tensor if original is None else original
    return at_address(address, tensor.shape, strides, dtype, owner, value, device, value is tensor)


def adapt(tensor: Any, writes: bool) -> Descriptor:
    if tensor.is_quantized:
        raise TypeError(_NOT_DENSE)
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"tensors on {tensor.device} are not supported; copy it to the host")
    if not (tensor.is_conj() or tensor.is_neg()):
        array = locate(tensor)
        # DLPack gives one code to several of the dtypes that NumPy lacks.
        is_plain = array.dtype.kind in "biuf" or str(tensor.dtype) == "torch.bfloat16"
        if is_plain and tensor.is_cpu and type(tensor) is sys.modules["torch"].Tensor:
            note_tensor(tensor, array.dtype)
        return array
    if writes or tensor.is_cuda:
        raise ValueError("a lazily conjugated or negated tensor needs resolve_conj().resolve_neg()")
    return locate(tensor.detach().resolve_conj().resolve_neg(), tensor)


def from_numpy(array: Array) -> Any:
    torch = importlib.import_module("torch")
    if array.dtype.kind != "V" and array.dtype.isbuiltin != 2:  # Not a stand-in, nor an add-on.
        return torch.from_numpy(array)
    dtype = getattr(torch, dtypes.name_of(array.dtype))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def _rebuild(memory: Array, dtype: str, shape: Any, strides: Any, requires_grad: bool) -> Any:
    torch = importlib.import_module("torch")
    storage = torch.from_numpy(memory).untyped_storage()
    if memory.nbytes < _CLONE_BELOW:
        storage = storage.clone()
    tensor = torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
    return tensor.set_(storage, 0, shape, strides).requires_grad_(requires_grad)


def _is_only_elements(x: Any) -> bool:
    torch = sys.modules["torch"]
    return (
        type(x) is getattr(torch, "Tensor", None)
        and x.is_cpu
        and x.layout is torch.strided
        and not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg() or vars(x))
        and bool(x.numel() and x.untyped_storage().nbytes())
    )


class Pickler(pickle.Pickler):
    """Hands over the memory of a plain CPU tensor as a buffer. torch's own way copies it twice."""

    def __init__(
        self, write: Callable[[Any], object], on_buffer: Callable[[pickle.PickleBuffer], bool]
    ) -> None:
        super().__init__(types.SimpleNamespace(write=write), 5, buffer_callback=on_buffer)
        self.memories: dict[tuple[int, int], Array] = {}  # So that tied tensors travel once.

    def reducer_override(self, x: Any) -> Any:
        if not _is_only_elements(x):
            return NotImplemented
        array = locate(x)
        low, high = array.bounds
        if high - low > array.nbytes:  # What lies in its gaps is not to be sent.
            x = x.detach().contiguous().requires_grad_(x.requires_grad)
            return self.reducer_override(x)
        if (memory := self.memories.get((low, high))) is None:
            span = at_address(low, [high - low], None, np.dtype(np.uint8), array.owner, None)
            memory = self.memories[low, high] = span.to_numpy()
        dtype = str(x.dtype).removeprefix("torch.")
        return _rebuild, (memory, dtype, tuple(x.shape), x.stride(), x.requires_grad)
