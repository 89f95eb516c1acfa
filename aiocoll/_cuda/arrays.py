"""Device arrays as NumPy arrays that are never read: a shape, a dtype and a device address.

Checks, views and the search for overlaps then work on both kinds alike.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from aiocoll._arrays import dtypes, torch_tensors
from aiocoll._arrays.dtypes import Array, Dtype
from aiocoll._cuda import seam
from aiocoll._cuda.seam import Gpu, Stream

_DLPACK_CUDA_DEVICES = (2, 13)  # Plain and managed memory.


class Shadow(np.ndarray[Any, Dtype]):
    """Its base is the array that it stands for."""

    on_device = True
    __array_ufunc__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{dtypes.name_of(self.dtype)}{list(self.shape)} on the device>"

    __str__ = __repr__

    def __reduce__(self) -> NoReturn:
        raise TypeError("the host cannot read device memory")


class _Foreign(NamedTuple):
    """An array of a library that is known only through the CUDA array interface."""

    array: Any
    pointer: int
    stream: int | None


def _core() -> Any:
    return sys.modules["aiocoll._core.native"]  # It imports this module.


def _make(*description: Any) -> Array:
    shadow: Array = _core().make_shadow(*description)
    return shadow


def is_on_device(array: Array) -> bool:
    return getattr(array, "on_device", False)


def shadow_of(x: Any) -> Array | None:
    """None if `x` is not in device memory."""
    if seam.is_cupy_array(x):
        _core().note_cupy_type(seam.cupy().ndarray)
        return _make(x, x.data.ptr, x.shape, x.strides, x.dtype)
    if torch_tensors.is_tensor(x):
        return _of_tensor(x) if x.is_cuda else None
    interface = getattr(x, "__cuda_array_interface__", None)
    has_dlpack = hasattr(x, "__dlpack__") and x.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    # The interface has no name for bfloat16.
    if has_dlpack and (interface is None or "V" in interface["typestr"]):
        return shadow_of(seam.cupy().from_dlpack(x))
    return None if interface is None else _of_interface(x, interface)


def _of_tensor(tensor: Any) -> Array:
    torch_tensors.require_dense(tensor)
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("a lazily conjugated or negated tensor needs resolve_conj().resolve_neg()")
    (dtype, _), itemsize = torch_tensors.numpy_dtype(tensor.dtype), tensor.element_size()
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError("this tensor's storage has been freed")
    strides = tuple(step * itemsize for step in tensor.stride())
    # Detached, it keeps this memory even if the caller's tensor is given other storage.
    return _make(tensor.detach(), tensor.data_ptr(), tuple(tensor.shape), strides, dtype)


def _of_interface(x: Any, interface: dict[str, Any]) -> Array:
    if interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask")
    dtype, (pointer, read_only) = np.dtype(interface["typestr"]), interface["data"]
    if not dtype.isnative or dtype.hasobject:
        raise TypeError(f"a device array cannot have dtype {dtype}")
    owner, strides = _Foreign(x, pointer, interface.get("stream")), interface.get("strides")
    shadow = _make(owner, pointer, tuple(interface["shape"]), strides and tuple(strides), dtype)
    if read_only:
        shadow.flags.writeable = False
    return shadow


def owner_of(shadow: Array) -> Any:
    owner: Any = shadow
    while isinstance(owner, np.ndarray):
        owner = owner.parts[0] if hasattr(owner, "parts") else owner.base
    return owner


def device_of(owner: Any) -> int | None:
    """None for an empty array that has no address."""
    if isinstance(owner, _Foreign):
        return seam.device_of_pointer(owner.pointer) if owner.pointer else None
    return int(owner.device.index if torch_tensors.is_tensor(owner) else owner.data.device_id)


def uses_torch_cuda() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def current_stream(gpu: Gpu, owner: Any) -> Stream:
    """That of the array's own library."""
    if isinstance(owner, _Foreign) and owner.stream is not None:
        return gpu.as_stream(owner.stream)
    if torch_tensors.is_tensor(owner) or (owner is None and uses_torch_cuda()):
        return gpu.as_stream(sys.modules["torch"].cuda.current_stream(gpu.index))
    return gpu.current_stream()


def allocate(
    gpu: Gpu, stream: Stream, shape: Sequence[int], dtype: Dtype, *, as_tensor: bool
) -> tuple[Array, Any]:
    """A new array for use on `stream`: its shadow, and the array."""
    name = dtypes.name_of(dtype)
    if as_tensor:
        torch = importlib.import_module("torch")
        with _torch_stream(torch, gpu, stream):
            array = torch.empty(
                tuple(shape), dtype=getattr(torch, name), device=f"cuda:{gpu.index}"
            )
    else:
        array = gpu.allocate(shape, dtype, stream)
    shadow = shadow_of(array)
    assert shadow is not None
    return shadow, array


def new_bytes(gpu: Gpu, stream: Stream, nbytes: int) -> Array:
    return allocate(gpu, stream, [nbytes], np.dtype(np.uint8), as_tensor=False)[0]


def _torch_stream(torch: Any, gpu: Gpu, stream: Stream) -> contextlib.AbstractContextManager[Any]:
    cuda, handle = torch.cuda, gpu.for_any_thread(stream).ptr
    chosen = cuda.ExternalStream(handle, gpu.index) if handle else cuda.default_stream(gpu.index)
    setting: contextlib.AbstractContextManager[Any] = cuda.stream(chosen)
    return setting


@contextlib.contextmanager
def continuing(gpu: Gpu, stream: Stream, *, in_torch: bool) -> Iterator[None]:
    """Makes the device and the stream current, on a thread of the continuations' pool."""
    gpu.adopt_thread()
    with gpu.using(stream), contextlib.ExitStack() as stack:
        if in_torch:
            stack.enter_context(_torch_stream(sys.modules["torch"], gpu, stream))
        yield


def empty_like(model: Array) -> Any:
    """On the current stream of the model's library."""
    owner = owner_of(model)
    index = device_of(owner)
    gpu = seam.current_gpu() if index is None else seam.gpu(index)
    as_tensor = torch_tensors.is_tensor(owner)
    stream = current_stream(gpu, owner)
    return allocate(gpu, stream, model.shape, model.dtype, as_tensor=as_tensor)[1]
