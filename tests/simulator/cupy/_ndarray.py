"""The device array. Its `_view` is a NumPy array over the block's real bytes, which only kernels
read. Shapes, strides and views are whatever NumPy makes of that."""

import math
import operator

import numpy as np
from simulation import _memory, _streams

import cupy
from cupy import _kernels, cuda

_CUDA = 2  # DLPack's device type.


class _Flags:
    def __init__(self, c_contiguous, f_contiguous, owndata):
        self.c_contiguous, self.f_contiguous, self.owndata = c_contiguous, f_contiguous, owndata

    def __getitem__(self, name):
        if name not in ("C_CONTIGUOUS", "F_CONTIGUOUS", "OWNDATA"):
            raise KeyError(f"{name} is not defined for cupy.ndarray.flags")
        return getattr(self, name.lower())


class Capsule:
    """Stands for a DLPack capsule. Only `cupy.from_dlpack` can open it."""

    def __init__(self, array):
        self.array = array


def _is_advanced(key):
    parts = key if isinstance(key, tuple) else (key,)
    return any(isinstance(part, ndarray | np.ndarray | list | tuple | bool) for part in parts)


def _has_mask(key):
    return any(array.dtype == bool for array in _kernels.arrays_in(key))


def _order(array, order):
    if order in ("K", "A", None):
        return "F" if np.isfortran(array._view) else "C"
    return order


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        dtype = np.dtype(dtype)
        if dtype.kind not in "biufc" and dtype.name != "bfloat16":
            raise ValueError(f"Unsupported dtype {dtype}")
        if any(length < 0 for length in shape):
            raise ValueError("Negative dimensions are not allowed")
        size = math.prod(shape)
        if strides is None and order == "F":
            strides = [dtype.itemsize * math.prod(shape[:axis]) for axis in range(len(shape))]
        self.data = cuda.alloc(size * dtype.itemsize) if memptr is None else memptr
        self.base = self._block = self._generation = None
        if size:
            self._block = _memory.live_block(self.data.ptr, "ndarray")
            self._generation = self._block.generation
            self._view = self._block.view(self.data.ptr, shape, dtype, strides)
        else:
            self._view = np.empty(shape, dtype)

    def _derive(self, view):
        array = object.__new__(ndarray)
        array._view, array._block, array._generation = view, self._block, self._generation
        array.base = self if self.base is None else self.base
        shift = _memory.address_of(view) - _memory.address_of(self._view) if view.size else 0
        array.data = self.data + shift
        return array

    shape = property(lambda self: self._view.shape)
    strides = property(lambda self: self._view.strides)
    dtype = property(lambda self: self._view.dtype)
    ndim = property(lambda self: self._view.ndim)
    size = property(lambda self: self._view.size)
    itemsize = property(lambda self: self._view.itemsize)
    nbytes = property(lambda self: self._view.nbytes)
    device = property(lambda self: self.data.device)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    real = property(lambda self: self._derive(self._view.real))

    @property
    def imag(self):
        return self._derive(self._view.imag) if self.dtype.kind == "c" else cupy.zeros_like(self)

    @property
    def flags(self):
        flags = self._view.flags
        return _Flags(flags.c_contiguous, flags.f_contiguous, self.base is None)

    # Views

    def view(self, dtype=None, type=None):
        return self._derive(self._view.view(self.dtype if dtype is None else dtype))

    def transpose(self, *axes):
        return self._derive(self._view.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return self._derive(self._view.swapaxes(axis1, axis2))

    def squeeze(self, axis=None):
        return self._derive(self._view.squeeze(axis))

    def reshape(self, *shape, order="C", copy=None):
        view = self._view.reshape(*shape, order=order)
        if not copy and (not view.size or np.may_share_memory(view, self._view)):
            return self._derive(view)
        if copy is False:
            raise ValueError("Unable to avoid creating a copy while reshaping.")
        return self.copy(order).reshape(*shape, order=order)

    def ravel(self, order="C"):
        order = _order(self, order)
        is_dense = self.flags[f"{order}_CONTIGUOUS"]
        return (self if is_dense else self.copy(order)).reshape(-1, order=order)

    def __getitem__(self, key):
        if _has_mask(key):
            return _kernels.on_host(operator.getitem, self, key)
        if _is_advanced(key):
            return _kernels.compute("take", operator.getitem, self, key)
        parts = key if isinstance(key, tuple) else (key,)
        return self._derive(self._view[parts if ... in parts else (*parts, ...)])

    def __len__(self):
        return len(self._view)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    # Copies

    def __setitem__(self, key, value):
        if _has_mask(key):
            key = _kernels.substitute(key, ndarray.get)
        if _is_advanced(key):
            _kernels.mutate("scatter", operator.setitem, self, key, value)
        elif not isinstance(value, ndarray):
            self[key].fill(value)
        else:
            cupy.copyto(self[key], value, "unsafe")

    def fill(self, value):
        if isinstance(value, ndarray) and not value.ndim:
            return cupy.copyto(self, value, "unsafe")
        if np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        view, scalar = self._view, np.empty((), self.dtype)
        scalar[...] = value
        _kernels.enqueue("fill", lambda: np.copyto(view, scalar), writes=[self])

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if casting is not None or subok is not None:
            raise TypeError("casting and subok are not supported yet")
        fits = order in ("K", "A", None) or self.flags[f"{order}_CONTIGUOUS"]
        if not copy and fits and np.dtype(dtype) == self.dtype:
            return self
        result = ndarray(self.shape, dtype, order=_order(self, order))
        cupy.copyto(result, self, "unsafe")
        return result

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def flatten(self, order="C"):
        return self.copy(order).ravel(order)

    def sort(self, axis=-1, kind=None):
        _kernels.mutate("sort", np.ndarray.sort, self, axis, "stable")

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    # To and from the host

    def _queue(self, stream):
        device = self.data.device_id
        return _streams.queue_of((stream or cuda.get_current_stream(device)).ptr, device)

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            out = np.empty(self.shape, self.dtype, _order(self, order))
        elif not isinstance(out, np.ndarray) or out.dtype != self.dtype:
            raise TypeError(f"out must be a numpy.ndarray of {self.dtype}")
        elif out.shape != self.shape:
            raise ValueError(f"Shape mismatch. Expected shape: {self.shape}, actual: {out.shape}")
        if self.size:
            view, queue = self._view, self._queue(stream)
            _kernels.enqueue("get", lambda: np.copyto(out, view), [self], queue=queue)
            if blocking:
                _streams.wait("ndarray.get", queue.device, _streams.awaited_by_host(queue))
        return out

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError(f"Only a numpy.ndarray of {self.dtype} can be set to this array")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        view, staged, queue = self._view, arr.copy(), self._queue(stream)
        if queue.capture is not None:
            raise RuntimeError("the current stream is capturing, so H2D transfers are disallowed")
        _kernels.enqueue("set", lambda: np.copyto(view, staged), writes=[self], queue=queue)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def tobytes(self, order="C"):
        return self.get().tobytes(order)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __complex__(self):
        return complex(self.get())

    def __repr__(self):
        # CuPy's would block. A failing test's report must not hang, or add races of its own.
        return f"<simulated array {self.dtype}{list(self.shape)}, for now {self._view}>"

    def __format__(self, format_spec):
        return format(self.get(), format_spec)

    def __reduce__(self):
        return cupy.array, (self.get(),)

    # Protocols

    def __array__(self, dtype=None):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        ours = getattr(cupy, ufunc.__name__, None)
        if ours is None or not hasattr(ours, method):
            return NotImplemented
        if len(kwargs.get("out", ())) == 1:
            (kwargs["out"],) = kwargs["out"]
        if method == "__call__":  # NumPy turns its scalars into arrays when it compares.
            inputs = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        return getattr(ours, method)(*inputs, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        module = cupy.linalg if func.__module__ == "numpy.linalg" else cupy
        ours = getattr(module, func.__name__, None)
        if ours is None or ours is func or not all(issubclass(t, ndarray) for t in types):
            return NotImplemented
        return ours(*args, **kwargs)

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "stream": cuda.get_current_stream().ptr or _streams.LEGACY,
            "version": 3,
            "strides": None if self.flags.c_contiguous else self.strides,
            "data": (self.data.ptr if self.size else 0, False),
        }

    def __dlpack_device__(self):
        return _CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device not in (None, self.__dlpack_device__()) or copy:
            raise BufferError("the simulator exports an array only as it is")
        if stream is not None and (not isinstance(stream, int) or stream < -1):
            raise ValueError(f"On CUDA, the valid stream for the DLPack protocol is not {stream}")
        if stream != -1:
            producer = self._queue(None)
            consumer = _streams.queue_of(stream or _streams.NULL, producer.device)
            if consumer is not producer:
                record = _streams.submit(producer, _streams.Task("__dlpack__"))
                _streams.submit(consumer, _streams.Task("__dlpack__"), [record])
        return Capsule(self)


def _add_operator(symbol, name, *, sides="ri"):
    def forward(self, *other):
        if other and getattr(other[0], "__array_ufunc__", NotImplemented) is None:
            return NotImplemented
        return getattr(cupy, name)(self, *other)

    setattr(ndarray, f"__{symbol}__", forward)
    if "r" in sides:
        setattr(ndarray, f"__r{symbol}__", lambda self, other: getattr(cupy, name)(other, self))
    if "i" in sides:
        setattr(ndarray, f"__i{symbol}__", lambda a, b: getattr(cupy, name)(a, b, out=a))


def _add_method(name):
    def method(self, *arguments, **options):
        return getattr(cupy, name)(self, *arguments, **options)

    method._keywords = []  # They are checked as the function's.
    setattr(ndarray, name, method)


def _add_operators_and_methods():
    binary = """add:add sub:subtract mul:multiply truediv:true_divide floordiv:floor_divide
        mod:remainder pow:power and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift
        rshift:right_shift"""
    one_sided = """lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal
        neg:negative pos:positive abs:absolute invert:invert"""
    methods = """all any argmax argmin argsort clip conj cumprod cumsum diagonal dot max mean min
        nonzero prod repeat round std sum take trace var"""
    for pair in binary.split():
        _add_operator(*pair.split(":"))
    _add_operator("matmul", "matmul", sides="r")
    for pair in one_sided.split():
        _add_operator(*pair.split(":"), sides="")
    for name in methods.split():
        _add_method(name)


_add_operators_and_methods()
ndarray.__module__ = "cupy"
