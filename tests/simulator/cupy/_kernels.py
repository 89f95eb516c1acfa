"""Any NumPy function as a kernel: it runs now on dummies, to learn the shape of its result, and
later on the real data."""

import numpy as np
from simulation import _memory, _process, _streams

from cupy import _ndarray
from cupy.cuda._stream import current_queue


def substitute(value, replace):
    """`value`, with `replace` applied to each device array in it. Host arrays are copied."""
    if isinstance(value, _ndarray.ndarray):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(substitute(each, replace) for each in value)
    if type(value) is dict:
        return {key: substitute(each, replace) for key, each in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def arrays_in(value):
    found = []
    substitute(value, found.append)
    return found


def refuse_host_arrays(values):
    for value in values:
        if type(value) in (list, tuple):
            refuse_host_arrays(value)
        elif isinstance(value, np.ndarray) and value.ndim:
            raise TypeError(f"Unsupported type {type(value)}")


def enqueue(name, run, reads=(), writes=(), queue=None):
    """`run` must hold only the arrays' `_view`s."""
    queue = queue or current_queue()
    _process.log("kernel", queue.device, queue.handle, function=name)
    accesses = []
    for is_write, arrays in enumerate((reads, writes)):
        for array in arrays:
            if array.size:
                if array._block.device != queue.device:
                    raise ValueError(
                        f"The device where the array resides ({array._block.device}) is different "
                        f"from the current device ({queue.device})."
                    )
                _memory.check_alignment(array.data.ptr, array.dtype, name)
                access = array._block, array._generation, array._view, bool(is_write)
                accesses.append(_memory.Access(*access))
    return _streams.submit(queue, _streams.Task(name, run, accesses))


def _view(array):
    return array._view


def _dummy(array):
    return np.zeros(array.shape, array.dtype)


def _rehearse(function, arguments, options, dummy=_dummy):
    with np.errstate(all="ignore"):
        return function(*substitute(arguments, dummy), **substitute(options, dummy))


def mutate(name, function, *arguments, **options):
    """`function` changes its first argument."""
    _rehearse(function, arguments, options)
    views, named = substitute(arguments, _view), substitute(options, _view)
    reads = arrays_in((arguments[1:], options))
    enqueue(name, lambda: function(*views, **named), reads, arguments[:1])


def _produce(name, function, arguments, options, outs):
    views, named = substitute(arguments, _view), substitute(options, _view)
    targets = [out._view for out in outs]

    def run():
        results = function(*views, **named)
        for target, result in zip(targets, _as_tuple(results), strict=True):
            np.copyto(target, result, casting="unsafe")

    enqueue(name, run, arrays_in((arguments, options)), outs)
    return outs[0] if len(outs) == 1 else tuple(outs)


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _check_out(out):
    if not isinstance(out, _ndarray.ndarray):
        raise TypeError(f"Output arguments type must be cupy.ndarray, not {type(out)}")
    return out


def compute(name, function, *arguments, out=None, **options):
    """`function` returns new arrays, whose shapes do not depend on the data."""
    samples = [np.asarray(each) for each in _as_tuple(_rehearse(function, arguments, options))]
    if out is None:
        outs = [_ndarray.ndarray(sample.shape, sample.dtype) for sample in samples]
    elif _check_out(out).shape != samples[0].shape:
        raise ValueError(f"Out shape is mismatched: {out.shape}, not {samples[0].shape}")
    else:
        outs = [out]
    return _produce(name, function, arguments, options, outs)


def on_host(function, *arguments, **options):
    """The result's shape depends on the data, so the call blocks, as in CuPy."""
    fetch = _ndarray.ndarray.get
    results = function(*substitute(arguments, fetch), **substitute(options, fetch))
    return tuple(map(upload, results)) if isinstance(results, tuple) else upload(results)


def upload(host):
    host = np.asarray(host)
    array = _ndarray.ndarray(host.shape, host.dtype, order="F" if np.isfortran(host) else "C")
    array.set(host)
    return array


class ufunc:
    def __init__(self, function):
        self._function = function
        self.name = self.__name__ = function.__name__
        self.nin, self.nout = function.nin, function.nout

    def __repr__(self):
        return f"<ufunc 'cupy_{self.name}'>"

    def __call__(self, *args, **kwargs):
        function, inputs = self._function, args[: self.nin]
        outs = kwargs.pop("out", None)
        outs = args[self.nin :] if outs is None else _as_tuple(outs)
        outs = tuple(_check_out(out) for out in outs if out is not None)
        if unknown := set(kwargs) - {"dtype", "casting"}:  # CuPy has no `where`.
            raise TypeError(f"Wrong arguments {unknown}")
        for value in inputs:
            if not isinstance(value, _ndarray.ndarray | np.generic | int | float | complex):
                raise TypeError(f"Unsupported type {type(value)}")
        shape = np.broadcast_shapes(*(array.shape for array in arrays_in((inputs, outs))))
        if any(out.shape != shape for out in outs):
            raise ValueError("Out shape is mismatched")
        options = kwargs | {"out": outs} if outs else kwargs
        samples = _rehearse(function, inputs, options, lambda a: np.zeros(1, a.dtype))
        outs = outs or [_ndarray.ndarray(shape, each.dtype) for each in _as_tuple(samples)]
        return _produce(self.name, function, inputs, kwargs, outs)

    def _require(self, method, names):
        if self.name not in names:
            raise NotImplementedError(f"`cupy_{self.name}.{method}` is not supported yet")

    def at(self, a, indices, b=None):
        bitwise = ("bitwise_and", "bitwise_or", "bitwise_xor")
        self._require("at", ("add", "subtract", "maximum", "minimum", *bitwise))
        mutate(f"{self.name}.at", self._function.at, a, indices, b)

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        self._require("reduce", ("add", "multiply", "maximum", "minimum"))
        options = {"axis": axis, "dtype": dtype, "keepdims": keepdims}
        return compute(f"{self.name}.reduce", self._function.reduce, array, out=out, **options)

    def accumulate(self, array, axis=0, dtype=None, out=None):
        self._require("accumulate", ("add", "multiply"))
        return compute(self.name, self._function.accumulate, array, axis, dtype, out=out)

    def reduceat(self, array, indices, axis=0, dtype=None, out=None):
        self._require("reduceat", ("add",))
        return compute(self.name, self._function.reduceat, array, indices, axis, dtype, out=out)
