"""Every kind of array, as a NumPy array over the same memory, and results in the input's kind."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from aiocoll._arrays import dtypes, torch_tensors
from aiocoll._arrays.dtypes import Array, Dtype
from aiocoll._cuda import arrays as shadows

_DLPACK_HOST_DEVICES = (1, 3)  # Plain and pinned memory.


class Joined(np.ndarray[Any, Dtype]):
    """Stands for the elements of `parts`, end to end. Only its shape and dtype are its own."""

    parts: Sequence[Array]
    on_device: bool

    def __new__(cls, parts: Sequence[Array], shape: Sequence[int], dtype: Dtype) -> Self:
        joined = super().__new__(cls, shape, dtype, bytes(dtype.itemsize), 0, [0] * len(shape))
        joined.parts, joined.on_device = parts, are_on_device(parts)
        return joined


def are_on_device(arrays: Sequence[Array]) -> bool:
    places = set(map(shadows.is_on_device, arrays))
    if len(places) > 1:
        raise TypeError("the arrays of one call must all be on the device, or all on the host")
    return True in places


@dataclass(frozen=True)
class Assembled:
    """An argument that is put together inside the call, where a refusal takes its turn."""

    value: Any  # The result, if this is the call's output.
    build: Callable[[bool], Array]  # Given whether it is written.


def adapt(x: Any, writes: bool) -> Array:
    if isinstance(x, Joined):
        return x
    if isinstance(x, Assembled):
        return x.build(writes)
    array = _as_numpy(x, writes)
    if writes and not array.flags.writeable:
        raise ValueError("this operation writes its array, which is read-only; pass a copy")
    if writes and array.size and 0 in array.strides and _repeats_elements(array):
        raise ValueError("this operation writes its array, whose elements share memory")
    return array


def _repeats_elements(array: Array) -> bool:
    axes = zip(array.shape, array.strides, strict=True)
    return array.itemsize > 0 and any(length > 1 and step == 0 for length, step in axes)


def _as_numpy(x: Any, writes: bool) -> Array:
    if isinstance(x, np.ndarray):
        if "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; pass x.filled(...) or x.data")
        return x if type(x) is shadows.Shadow else np.asarray(x)
    if torch_tensors.is_tensor(x) and not x.is_cuda:
        return torch_tensors.to_numpy(x, writes)
    if (shadow := shadows.shadow_of(x)) is not None:
        return shadow
    if isinstance(x, np.generic):
        raise TypeError(f"expected an array, not the scalar {x!r}; wrap it in np.array")
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        pass
    if hasattr(x, "__dlpack__"):
        if x.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
            raise TypeError("this array is neither in host memory nor on a CUDA device")
        return np.from_dlpack(x)
    if type(x).__name__ == "Work":
        raise TypeError("a Work is not an array: await it, or call wait(), for its result")
    raise TypeError(
        f"expected an array, a tensor or a buffer, not {type(x).__name__}; "
        "convert it with np.asarray, or use the _object operations"
    )


def converter_to_kind_of(x: Any) -> Callable[[Array], Any]:
    """A buffer has no general way to make another of its kind, so it gets a NumPy array."""
    if torch_tensors.is_tensor(x):
        return torch_tensors.from_numpy
    if not isinstance(x, np.ndarray) and hasattr(x, "__array_namespace__"):
        from_dlpack: Callable[[Array], Any] = x.__array_namespace__().from_dlpack
        return from_dlpack
    return np.asarray


def empty_like(x: Any) -> Any:
    array = adapt(x, False)
    if shadows.is_on_device(array):
        return shadows.empty_like(array)
    return converter_to_kind_of(x)(np.empty(array.shape, array.dtype))


def allocate_like(x: Any, source: Array, shape: Sequence[int]) -> tuple[Array, Callable[..., Any]]:
    """A new array, and a function that gives it in the kind of `x` once it is filled."""
    target, convert = np.empty(shape, source.dtype), converter_to_kind_of(x)
    return target, lambda _payloads: convert(target)


def box_scalar(x: complex | np.generic) -> tuple[Array, Callable[..., Any]]:
    """A 0-d array of `x`, and a function that gives its value as a scalar of the same kind."""
    if isinstance(x, np.generic):
        box = np.array(x)
        return box, lambda _payloads: box[()]
    if isinstance(x, int) and not -(2**63) <= x < 2**63:
        raise ValueError(f"a Python integer travels as int64, which cannot hold {x}")
    box = np.array(x)
    return box, lambda _payloads: box.item()


def _flat_range(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Views that together hold elements `start` to `stop`, in C order."""
    if start == stop:
        return
    if array.flags.c_contiguous or array.ndim == 1:
        yield array.reshape(-1)[start:stop]
        return
    row = math.prod(array.shape[1:])
    first, last = -(-start // row), stop // row  # The whole rows.
    if first > last:
        yield from _flat_range(array[last], start % row, stop % row)
        return
    if start % row:
        yield from _flat_range(array[first - 1], start % row, row)
    yield array[first:last]
    if stop % row:
        yield from _flat_range(array[last], 0, stop % row)


def flat_piece(array: Array, num: int, index: int) -> Array:
    if num < 1 or not 0 <= index < num:
        raise ValueError(f"there is no piece {index} of {num}: id must be from 0 to num - 1")
    length, left_over = divmod(array.size, num)
    if left_over:
        raise ValueError(f"an array of {array.size} elements does not divide into {num} pieces")
    parts = list(_flat_range(array, index * length, (index + 1) * length)) or [array]
    return Joined(parts, [length], array.dtype)


def reshaped(array: Array, shape: Sequence[int]) -> Array:
    """The same elements in the same memory, whatever the strides."""
    return array.reshape(shape) if array.flags.c_contiguous else Joined([array], shape, array.dtype)


def as_bytes(array: Array) -> bytes:
    """What the engine would send for it."""
    if isinstance(array, Joined):
        return b"".join(map(as_bytes, array.parts))
    return array.astype(dtypes.on_the_wire(array.dtype), copy=False).tobytes()


def require_alike(arrays: Sequence[Array], role: str, *, from_axis: int = 0) -> None:
    """They must have one dtype, and one shape from `from_axis` on."""
    names = {dtypes.name_of(dtype) for dtype in {array.dtype for array in arrays}}
    if len(names) > 1:
        raise TypeError(f"the arrays in {role} must have one dtype, not {sorted(names)}")
    if len({array.shape[from_axis:] for array in arrays}) > 1:
        rule = "may differ only in axis 0" if from_axis else "must have one shape"
        raise ValueError(f"the arrays in {role} {rule}, but have {[a.shape for a in arrays]}")


def one_per_rank(items: Any, size: int, role: str) -> list[Any]:
    try:
        listed = list(items)
    except TypeError:
        raise TypeError(f"{role} must be a list, not {type(items).__name__}") from None
    if len(listed) != size:
        raise ValueError(f"{role} needs {size} items, one for each rank, not {len(listed)}")
    return listed
