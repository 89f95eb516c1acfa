"""NumPy's functions on device arrays, by the way in which each one is simulated."""

import functools
import inspect
import types

import numpy as np

from cupy import _kernels
from cupy._ndarray import ndarray

_UFUNCS = """abs absolute add arctan arctan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    conj conjugate copysign cos cosh divide equal exp exp2 expm1 floor floor_divide fmax fmin fmod
    greater greater_equal hypot invert isfinite isinf isnan left_shift less less_equal log log10
    log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum minimum mod
    multiply negative not_equal positive power reciprocal remainder right_shift rint sign signbit
    sin sinh sqrt square subtract tan tanh true_divide trunc"""
_KERNELS = """all allclose amax amin any argmax argmin argsort around array_equal clip concatenate
    count_nonzero cumprod cumsum diag diff dot einsum eye hstack identity isclose isin linspace
    matmul max mean min nan_to_num nanmax nanmin nansum outer pad prod roll round searchsorted sort
    stack std sum take take_along_axis tensordot tile trace tril triu var vdot vstack"""
_IN_PLACE = "fill_diagonal put_along_axis"
_DATA_DECIDES_SHAPE = "argwhere bincount flatnonzero nonzero unique"
_VIEWS = """array_split atleast_1d atleast_2d broadcast_to diagonal expand_dims flip moveaxis split
    squeeze swapaxes transpose"""
_OF_SHAPE_AND_DTYPE = "can_cast iscomplexobj may_share_memory ndim result_type shape size"
_NUMPYS_OWN = """bool_ broadcast_shapes complex64 complex128 complexfloating dtype e finfo float16
    float32 float64 floating iinfo inf int8 int16 int32 int64 integer intp issubdtype nan newaxis
    number pi promote_types uint8 uint16 uint32 uint64"""
# CuPy converts host arrays for these, and refuses them elsewhere.
_TAKE_HOST_ARRAYS = {"allclose", "isclose", "take", "einsum"}
# NumPy's keywords that CuPy lacks, for every function and for single ones.
_NOT_IN_CUPY = {
    "*": "where initial subok like device stable correction mean",
    "argsort": "order",
    "clip": "min max",
    "count_nonzero": "keepdims",
    "einsum": "out",
    "flip": "m",
    "isin": "kind",
    "sort": "order",
    "stack": "arrays",
    "take": "mode",
    "take_along_axis": "arr",
    "unique": "sorted",
}


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Older NumPy has none for its built-in functions.
        return None
    return {parameter.name: parameter.kind.name for parameter in parameters}


def _with_cupys_keywords(function, call):
    name, parameters = function.__name__, _parameters(function) or {}
    refused = {*_NOT_IN_CUPY["*"].split(), *_NOT_IN_CUPY.get(name, "").split()}

    def checked(*arguments, **options):
        if unknown := refused.intersection(options):
            raise TypeError(f"{name}() got an unexpected keyword argument {unknown.pop()!r}")
        return call(*arguments, **options)

    kinds = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
    checked._keywords = [p for p, kind in parameters.items() if kind in kinds and p not in refused]
    return checked


def _kernel(function):
    name, parameters = function.__name__, list(_parameters(function) or ())
    out_position = parameters.index("out") if "out" in parameters and name != "einsum" else None

    def call(*arguments, **options):
        if name not in _TAKE_HOST_ARRAYS:
            _kernels.refuse_host_arrays(arguments)
        if out_position is not None and len(arguments) > out_position:
            options |= dict(zip(parameters[out_position:], arguments[out_position:], strict=False))
            arguments = arguments[:out_position]
        return _kernels.compute(name, function, *arguments, **options)

    return _with_cupys_keywords(function, call)


def _in_place(function):
    call = functools.partial(_kernels.mutate, function.__name__, function)
    return _with_cupys_keywords(function, call)


def _on_host(function):
    return _with_cupys_keywords(function, functools.partial(_kernels.on_host, function))


def _view(function):
    def call(array, *arguments, **options):
        def derive(view):
            view = view.view()
            view.flags.writeable = True
            return array._derive(view)

        views = function(array._view[...], *arguments, **options)
        return list(map(derive, views)) if isinstance(views, list) else derive(views)

    return _with_cupys_keywords(function, call)


def _metadata(function):
    def call(*arguments):
        return function(*_kernels.substitute(arguments, lambda array: array._view))

    call._keywords = []
    return call


def where(condition, x=None, y=None):
    _kernels.refuse_host_arrays([condition, x, y])
    if x is None and y is None:
        return _kernels.on_host(np.nonzero, condition)
    return _kernels.compute("where", np.where, condition, x, y)


def repeat(a, repeats, axis=None):
    if isinstance(repeats, ndarray):
        return _kernels.on_host(np.repeat, a, repeats, axis)
    return _kernels.compute("repeat", np.repeat, a, repeats, axis)


def reshape(a, newshape, order="C", *, copy=None):
    return a.reshape(newshape, order=order, copy=copy)


def ravel(a, order="C"):
    return a.ravel(order)


def copy(a, order="K"):
    return a.copy(order)


def _namespace(name, **members):
    module = types.ModuleType(f"cupy.{name}")
    vars(module).update(members)
    return module


def by_name():
    ways = {
        _UFUNCS: _kernels.ufunc,
        _KERNELS: _kernel,
        _IN_PLACE: _in_place,
        _DATA_DECIDES_SHAPE: _on_host,
        _VIEWS: _view,
        _OF_SHAPE_AND_DTYPE: _metadata,
        _NUMPYS_OWN: lambda value: value,
    }
    routines = {
        name: way(getattr(np, name)) for names, way in ways.items() for name in names.split()
    }
    routines |= {each.__name__: each for each in (where, repeat, reshape, ravel, copy)}
    routines["linalg"] = _namespace("linalg", norm=_kernel(np.linalg.norm))
    return routines
