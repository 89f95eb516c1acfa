"""Making arrays, and moving them between the host, the device and other libraries."""

import numpy as np
from simulation import _streams

from cupy import _kernels, cuda
from cupy._ndarray import Capsule, _order, ndarray


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    if dtype is None:
        dtype = getattr(fill_value, "dtype", None) or np.array(fill_value).dtype
    result = empty(shape, dtype, order)
    copyto(result, fill_value, "unsafe")
    return result


def zeros(shape, dtype=float, order="C"):
    return full(shape, 0, np.dtype(dtype), order)


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, np.dtype(dtype), order)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    order = _order(prototype, order) if isinstance(prototype, ndarray) else "C"
    shape = prototype.shape if shape is None else shape
    return empty(shape, prototype.dtype if dtype is None else dtype, order)


def full_like(a, fill_value, dtype=None, order="K", subok=None, shape=None):
    result = empty_like(a, dtype, order, subok, shape)
    copyto(result, fill_value, "unsafe")
    return result


def zeros_like(a, dtype=None, order="K", subok=None, shape=None):
    return full_like(a, 0, dtype, order, subok, shape)


def ones_like(a, dtype=None, order="K", subok=None, shape=None):
    return full_like(a, 1, dtype, order, subok, shape)


def arange(start, stop=None, step=1, dtype=None):
    limits = (0, start) if stop is None else (start, stop)
    return _kernels.compute("arange", np.arange, *limits, step, dtype=dtype)


def copyto(dst, src, casting="same_kind", where=None):
    if not isinstance(dst, ndarray):
        raise TypeError(f"Unsupported type {type(dst)}")
    if where is not None:
        return _kernels.mutate("copy", np.copyto, dst, src, casting, where)
    if isinstance(src, ndarray):
        source, reads = src._view, [src]
        np.copyto(np.zeros(1, dst.dtype), np.zeros(1, src.dtype), casting)
        extra = src.shape[: max(0, src.ndim - dst.ndim)]
        if np.broadcast_shapes(dst.shape, src.shape) != (1,) * len(extra) + dst.shape:
            raise ValueError(f"could not broadcast from shape {src.shape} into shape {dst.shape}")
    elif np.ndim(src):
        raise TypeError(f"Unsupported type {type(src)}")
    else:
        source, reads = np.empty((), dst.dtype), []
        np.copyto(source, src, casting)
    target = dst._view
    if source.dtype.kind == "c" and target.dtype.kind not in "cb":
        source = source.real  # The rehearsal has given the warning.
    _kernels.enqueue("copy", lambda: np.copyto(target, source, "unsafe"), reads, [dst])


def _from_interface(owner):
    interface = owner.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("CuPy currently does not support masked arrays.")
    if interface.get("stream") is not None:
        cuda.runtime.streamSynchronize(interface["stream"])
    shape, dtype = interface["shape"], np.dtype(interface["typestr"])
    memory = cuda.UnownedMemory(interface["data"][0], int(np.prod(shape)) * dtype.itemsize, owner)
    return ndarray(shape, dtype, cuda.MemoryPointer(memory, 0), interface.get("strides"))


def _to_this_device(source):
    with source.device:
        host = source.get(order="A")
    return _kernels.upload(host)


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    if not isinstance(obj, ndarray) and hasattr(obj, "__cuda_array_interface__"):
        obj = _from_interface(obj)
    if isinstance(obj, ndarray):
        if obj.data.device_id != cuda.get_device_id():
            obj = _to_this_device(obj)
        result = obj.astype(obj.dtype if dtype is None else dtype, order, copy=bool(copy))
    elif isinstance(obj, list | tuple) and _kernels.arrays_in(obj):
        result = _kernels.compute("array", np.array, obj, dtype)
    else:
        result = _kernels.upload(np.array(obj, dtype, order=order))
    if blocking:
        cuda.get_current_stream().synchronize()
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order or "K", blocking=blocking)


def ascontiguousarray(a, dtype=None):
    if not isinstance(a, ndarray):
        raise TypeError(f"Argument 'a' has incorrect type (expected cupy.ndarray, got {type(a)})")
    return array(a, dtype, None, "C", ndmin=1)


def asfortranarray(a, dtype=None):
    return array(a, dtype, None, "F", ndmin=1)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    if isinstance(a, ndarray) or hasattr(a, "__cuda_array_interface__"):
        a = a if isinstance(a, ndarray) else _from_interface(a)
        return a.get(stream, order, out, blocking)
    if out is None:
        return np.asarray(a, order=order)
    out[...] = a
    return out


def from_dlpack(array, *, device=None, copy=None):
    kind, index = array.__dlpack_device__()
    if kind != 2:
        raise BufferError(f"CuPy is built against CUDA, and this array's device type is {kind}")
    with cuda.Device(index):
        capsule = array.__dlpack__(stream=cuda.get_current_stream().ptr or _streams.LEGACY)
        if not isinstance(capsule, Capsule):
            raise BufferError("the simulator can open only its own DLPack capsules")
        return capsule.array.copy() if copy else capsule.array.view()
