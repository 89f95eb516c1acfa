"""Matrix products over any leading axes, with no copy of an input or of the weight."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiocoll.parallel._arrays import Array, module_of, widened

_TILES = 8  # With more, BLAS spends too long packing the same inputs again.
_SMALLEST_TILE = 1 << 13
_COST_OF_READING = 8  # A product with few rows is as slow as the memory that holds the weight.
_COST_OF_CONVERTING = 64


def _suits_blas(x: Array, weight: Array) -> bool:
    return bool(x.dtype == weight.dtype and x.itemsize >= 4)


def cost_of_product(x: Array, weight: Array) -> int:
    per_element = _COST_OF_READING if _suits_blas(x, weight) else _COST_OF_CONVERTING
    float32s = max(4, x.itemsize, weight.itemsize) // 4
    return int(weight.size * (math.prod(x.shape[:-1]) + per_element) * float32s)


def _flattens(x: Array) -> bool:
    axes = [axis for axis in zip(x.shape[:-1], x.strides[:-1], strict=True) if axis[0] != 1]
    pairs = itertools.pairwise(axes)
    return not x.size or all(outer == length * step for (_, outer), (length, step) in pairs)


def as_matrices(*arrays: Array) -> list[list[Array]]:
    """Matching 2-d views that cover arrays of the same leading axes: one set, if strides allow."""
    leading = arrays[0].shape[:-1]
    if all(map(_flattens, arrays)):
        return [[x.reshape(math.prod(leading), x.shape[-1]) for x in arrays]]
    choices: list[Any] = [range(length) for length in leading]
    choices[leading.index(max(leading))] = [slice(None)]
    return [[x[index] for x in arrays] for index in itertools.product(*choices)]


def _cuts(length: int, count: int) -> list[slice]:
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def _tiles(rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    """Nearly square parts of a matrix."""
    down = across = 1
    while down * across < _TILES and rows * columns > down * across * _SMALLEST_TILE:
        if rows * across >= columns * down:
            down *= 2
        else:
            across *= 2
    return itertools.product(_cuts(rows, down), _cuts(columns, across))


def product(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight + bias`, as a new dense array."""
    y = x @ weight if x.ndim == 2 and _suits_blas(x, weight) else _product_in_parts(x, weight)
    if bias is not None:
        add_into(y, bias)
    return y


def _product_in_parts(x: Array, weight: Array) -> Array:
    xp, dtype = module_of(x), np.promote_types(x.dtype, weight.dtype)
    y = xp.empty((*x.shape[:-1], weight.shape[1]), dtype)
    # cuBLAS multiplies float16 as it is. NumPy would do so without BLAS, a hundred times slower.
    working = dtype if xp is not np and dtype == np.float16 else widened(dtype)
    for rows, out in as_matrices(x, y) if y.size else ():
        rows = rows.astype(working, copy=False)
        if weight.dtype == working:
            xp.matmul(rows, weight, out=out)
        else:
            for part in _cuts(weight.shape[1], _TILES if weight.size > _SMALLEST_TILE else 1):
                out[:, part] = rows @ weight[:, part].astype(working)
    return y


def add_product(
    total: Array,
    x: Array,
    dy: Array,
    *,
    in_tiles: bool,
    adding: Callable[[], contextlib.AbstractContextManager[None]],
) -> None:
    """`total += x.T @ dy`, with each addition inside `adding`."""
    working = widened(total.dtype)
    for inputs, outputs in as_matrices(x, dy) if x.size and dy.size else ():
        inputs, outputs = inputs.astype(working, copy=False), outputs.astype(working, copy=False)
        for rows, columns in _tiles(*total.shape) if in_tiles else [(slice(None), slice(None))]:
            term = inputs[:, rows].T @ outputs[:, columns]
            with adding():
                add_into(total[rows, columns], term)
            del term  # Or the next would be made beside it.


def add_into(total: Array, term: Array) -> None:
    module_of(total).add(total, term, out=total, casting="unsafe")
