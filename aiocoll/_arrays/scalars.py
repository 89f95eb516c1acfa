"""Combines scalars of different types as NumPy would, and Python's integers exactly.

Each rank's comes in a record: its dtype's character, whether it is Python's own, and its bytes.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiocoll._arrays.dtypes import Array, identity
from aiocoll._errors import name_ranks

VALUE_OFFSET = 8
_VALUE_BYTES = 32
_RECORD_BYTES = VALUE_OFFSET + _VALUE_BYTES  # As SCALAR_BYTES in engine.h.
_LONG, _TOO_LONG = "+", "!"  # In place of a dtype, for an int that is no int64.

_FOLDS: dict[str, tuple[Callable[[int, int], int], np.ufunc]] = {
    "sum": (operator.add, np.add),
    "avg": (operator.add, np.add),
    "prod": (operator.mul, np.multiply),
    "max": (max, np.maximum),
    "min": (min, np.minimum),
    "band": (operator.and_, np.bitwise_and),
    "bor": (operator.or_, np.bitwise_or),
    "bxor": (operator.xor, np.bitwise_xor),
    "any": (operator.or_, np.logical_or),
    "all": (operator.and_, np.logical_and),
}


def long_record(x: int) -> bytes:
    try:
        return _LONG.encode().ljust(VALUE_OFFSET) + x.to_bytes(_VALUE_BYTES, signed=True)
    except OverflowError:  # Every rank is to raise that, so the call goes ahead.
        return _TOO_LONG.encode().ljust(_RECORD_BYTES)


def _value_in(record: bytes) -> Any:
    kind, is_python, data = chr(record[0]), record[1], record[VALUE_OFFSET:]
    if kind == _LONG:
        return int.from_bytes(data, signed=True)
    value = np.frombuffer(data, kind, 1)[0]
    return value.item() if is_python else value


def decode(table: bytes) -> list[Any]:
    records = [table[at : at + _RECORD_BYTES] for at in range(0, len(table), _RECORD_BYTES)]
    if too_long := [rank for rank, record in enumerate(records) if chr(record[0]) == _TOO_LONG]:
        raise OverflowError(
            f"{name_ranks(too_long)} passed an integer of more than {8 * _VALUE_BYTES - 1} bits; "
            "use all_gather_object"
        )
    return [_value_in(record) for record in records]


def are_ints(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int) for value in values)


def stack(values: Sequence[Any]) -> Array:
    """By NumPy 2's rule on any NumPy: a Python number adds only its kind, never its width."""
    own = {value.dtype for value in values if isinstance(value, np.generic)}
    kinds = {type(value) for value in values if not isinstance(value, np.generic)}
    dtype = np.result_type(*(np.empty(1, each) for each in own), *(kind() for kind in kinds))
    return np.array(values, dtype)


def reduce(values: Sequence[Any], op: str, count: int, rank: int) -> Any:
    """Of the first `count` values, as a scalar of the kind that `rank` passed."""
    exactly, ufunc = _FOLDS[op]
    if not count:
        nothing = identity(np.dtype(np.int64) if are_ints(values) else stack(values).dtype, op)
        return nothing[()] if isinstance(values[rank], np.generic) else nothing.item()
    if are_ints(values):
        total = functools.reduce(exactly, map(int, values[:count]))
        if op == "avg":
            return total / count
        return bool(total) if all(type(value) is bool for value in values) else total
    terms = stack(values)[:count]
    with np.errstate(all="ignore"):
        # As the kernels do, sum 16-bit floats in float32.
        total = ufunc.reduce(terms, dtype=np.float32 if terms.dtype == np.float16 else terms.dtype)
        result = terms.dtype.type(total / count if op == "avg" else total)
    return result if isinstance(values[rank], np.generic) else result.item()
