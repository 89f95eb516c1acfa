"""The memory that a value stands for, and the arrays that a function carries with it."""

import collections
import contextlib
import ctypes
import enum
import functools
import mmap
import sys
import types
import weakref
from array import array as TypedArray
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiocoll import ProcessGroup

_CONSTANTS = (int, float, complex, str, bytes, range, slice, type(None), np.number, np.bool_)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
PLAIN_TYPES = frozenset({bool, *_CONSTANTS})
_BUFFERS = (memoryview, bytearray, mmap.mmap, TypedArray, ctypes.Array)
_MOVABLE_BUFFERS = (bytearray, TypedArray)
_IMMUTABLE = (tuple, frozenset, enum.Enum, np.dtype)
_SEQUENCES = (list, tuple, collections.deque)
_DLPACK_HOST_DEVICES = (1, 3)
_PACKAGES_OF_MACHINERY = ("asyncio", "concurrent", "logging", "multiprocessing", "threading")
_DEEPEST_ATTRIBUTE = 8
_MOST_CAPTURED = 256  # Items looked at for one function, which may well refer to a whole data set.


class Span(NamedTuple):
    """One array, or, with no bytes from `low` to `high`, an object that only its identity tells."""

    low: int
    high: int
    layout: tuple[int, tuple[int, ...], tuple[int, ...], int] | None  # None if it has no gaps.
    owner: Any
    on_device: bool = False
    is_remote: bool = False  # Behind several attributes, where sharing a constant is no mistake.


class _Outline:
    """Lets NumPy reason about addresses, of a device too, which it never reads."""

    def __init__(self, span: Span) -> None:
        start, shape, strides, itemsize = span.layout or (
            span.low,
            (span.high - span.low,),
            (1,),
            1,
        )
        self.__array_interface__ = {
            "version": 3,
            "data": (start, True),
            "typestr": f"V{itemsize}",
            "shape": shape,
            "strides": strides,
        }


def overlap(a: Span, b: Span) -> bool:
    if a.low == a.high or b.low == b.high:
        return a.owner is b.owner
    if a.low >= b.high or b.low >= a.high:
        return False
    if a.layout is None and b.layout is None:
        return True
    try:
        outlines = np.asarray(_Outline(a)), np.asarray(_Outline(b))
        return bool(np.shares_memory(*outlines, max_work=10_000))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _strided(
    owner: Any,
    start: int,
    shape: Sequence[int],
    strides: Sequence[int],
    itemsize: int,
    on_device: bool = False,
) -> list[Span]:
    if 0 in shape or not itemsize:
        return []
    reaches = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    low = start + sum(reach for reach in reaches if reach < 0)
    high = low + sum(map(abs, reaches)) + itemsize
    return [Span(low, high, (start, tuple(shape), tuple(strides), itemsize), owner, on_device)]


def _of_numpy(array: Any, owner: Any) -> list[Span]:
    start = array.ctypes.data
    if not array.flags.forc:
        return _strided(owner, start, array.shape, array.strides, array.itemsize)
    return [Span(start, start + array.nbytes, None, owner)] if array.nbytes else []


def _of_tensor(tensor: Any) -> list[Span] | None:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    size = tensor.element_size()
    strides = [step * size for step in tensor.stride()]
    return _strided(tensor, tensor.data_ptr(), tensor.shape, strides, size, tensor.is_cuda)


def _of_device_array(array: Any) -> list[Span]:
    described = array.__cuda_array_interface__
    start, shape = described["data"][0], described["shape"]
    itemsize = np.dtype(described["typestr"]).itemsize
    if (strides := described.get("strides")) is not None:
        return _strided(array, start, shape, strides, itemsize, True)
    length = itemsize * int(np.prod(shape, dtype=np.int64))
    return [Span(start, start + length, None, array, True)] if length else []


def _type_if_imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def array_spans(value: Any) -> list[Span] | None:
    """None if it is no array."""
    if isinstance(value, np.ndarray):
        return _of_numpy(value, value)
    if isinstance(value, np.flatiter):
        return _of_numpy(value.base, value)
    if isinstance(value, _type_if_imported("torch", "Tensor")):
        return _of_tensor(value)
    if hasattr(type(value), "__cuda_array_interface__") or (
        "__cuda_array_interface__" in _attributes(value)
    ):
        return _of_device_array(value)
    with contextlib.suppress(TypeError, ValueError, BufferError):
        if isinstance(value, (*_BUFFERS, np.void)):
            # The view is let go at once, or a bytearray could not grow.
            return _of_numpy(np.asarray(memoryview(value)), value)  # type: ignore[arg-type,unused-ignore]
        if hasattr(type(value), "__dlpack_device__"):
            on_host = value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
            return _of_numpy(np.from_dlpack(value), value) if on_host else None
    return None


def _attributes(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    attributes = found if isinstance(found, dict) else {}
    if not hasattr(type(value), "__slots__"):
        return attributes
    return attributes | {
        name: getattr(value, name, None)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _arrays_carried_by(value: Any) -> list[Any]:
    """By an array besides its elements, or by a torch module at any depth."""
    tensor_type = _type_if_imported("torch", "Tensor")
    if isinstance(value, _type_if_imported("torch.nn", "Module")):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, _type_if_imported("numpy.ma", "MaskedArray")):
        return [value.mask]  # Not its fill value, which unrelated results share.
    if type(value) is np.ndarray or not isinstance(value, (np.ndarray, tensor_type)):
        return []
    found = list(_attributes(value).values())
    if isinstance(value, tensor_type) and (value.is_leaf or value.retains_grad):
        found.append(value.grad)
    return [each for each in found if isinstance(each, (np.ndarray, tensor_type))]


def _is_machinery(value: Any) -> bool:
    """Loggers, loops and groups lead to much of the heap, and to none of a user's data."""
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, ProcessGroup) or package in _PACKAGES_OF_MACHINERY


def _inspect(item: Any, items: list[Any], attributes: list[Any] | None) -> list[Span]:
    """Its own spans. What it holds is added to the lists."""
    if isinstance(item, _CONSTANTS + _CODE):
        return []
    items += _arrays_carried_by(item)
    spans = array_spans(item)
    if spans is not None and not isinstance(item, _MOVABLE_BUFFERS):
        return spans
    if isinstance(item, (*_SEQUENCES, dict)):
        inside = list(item.values() if isinstance(item, dict) else item)
        items += () if PLAIN_TYPES.issuperset(map(type, inside)) else inside
    if attributes is not None:
        attributes += _attributes(item).values()
    identity = [] if isinstance(item, _IMMUTABLE) else [Span(id(item), id(item), None, item)]
    return [*(spans or ()), *identity]


def footprint(value: Any) -> list[Span]:
    """It looks inside lists, tuples and dicts, and a few attributes deep."""
    if type(value) is np.ndarray:
        return _of_numpy(value, value)
    if type(value) in PLAIN_TYPES:
        return []
    spans: list[Span] = []
    seen: dict[int, Any] = {}  # They are kept, or a temporary's id could pass to another.
    level = [value]
    for depth in range(_DEEPEST_ATTRIBUTE + 1):
        attributes: list[Any] = []
        while level:
            item = level.pop()
            if type(item) in PLAIN_TYPES or id(item) in seen:
                continue
            seen[id(item)] = item
            with contextlib.suppress(ReferenceError):  # A weak proxy whose object has gone.
                if depth <= 1:
                    is_closed = depth and _is_machinery(item)
                    spans += _inspect(item, level, None if is_closed else attributes)
                elif not _is_machinery(item):
                    found = _inspect(item, level, attributes)
                    spans += [span._replace(is_remote=True) for span in found]
        level = attributes
    return spans


def _references(item: Any) -> Iterator[Any]:
    if isinstance(item, types.FunctionType):
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                yield cell.cell_contents
        yield from item.__defaults__ or ()
        yield from (item.__kwdefaults__ or {}).values()
        yield from map(item.__globals__.get, item.__code__.co_names)
    elif isinstance(item, functools.partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, types.MethodType):
        yield from (item.__self__, item.__func__)
    elif isinstance(item, types.BuiltinMethodType | types.MethodWrapperType):
        yield item.__self__
    elif isinstance(item, (*_SEQUENCES, dict)):
        if len(item) <= _MOST_CAPTURED:
            yield from list(item.values() if isinstance(item, dict) else item)
    elif not isinstance(item, _CODE):
        yield from list(_attributes(item).values())


def captured_arrays(function: Any) -> list[Any]:
    """Those in its closure, defaults, globals or `self`, or one reference further."""
    arrays: dict[int, Any] = {}
    holders = [function]
    for _ in range(3 if isinstance(function, functools.partial | types.MethodType) else 2):
        found = [each for holder in holders[:_MOST_CAPTURED] for each in _references(holder)]
        holders = []
        for item in found:
            if type(item) in PLAIN_TYPES or type(item) in weakref.ProxyTypes:
                continue
            if isinstance(item, type | types.ModuleType):
                continue
            if isinstance(item, types.FunctionType) or array_spans(item) is None:
                holders.append(item)
            else:
                arrays[id(item)] = item
    return list(arrays.values())
