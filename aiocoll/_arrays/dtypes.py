"""Dtypes as the engine sees them: a code to agree on, a kind of arithmetic, and a byte order.

On the wire an element is in native byte order, and a record's fields are packed end to end.
"""

import functools
import hashlib
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Dtype: TypeAlias = np.dtype[Any]

# In the order of Element in kernels.h. Any other dtype only moves.
_ARITHMETIC = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
_STAND_IN = "aiocoll:"
_CODE_BYTES = 8
_DEVICE_MARK, _UNIT_MARK, TREE_MARK = b"@~&"
_ABBREVIATIONS = {"complex64": "c64", "complex128": "c128"}


class Description(NamedTuple):
    code: int
    element: int
    itemsize: int
    byte_order: bytes | None  # Where each byte of the wire's element is stored, as uint32.


def stand_in(name: str, itemsize: int) -> Dtype:
    """For a type that another library has and NumPy lacks. It matches NumPy add-ons by name."""
    return np.dtype([(_STAND_IN + name, f"u{itemsize}")])


def name_of(dtype: Dtype) -> str:
    """The same for all dtypes that hold the same logical values."""
    if dtype.subdtype is not None:
        return f"{name_of(dtype.base)}{list(dtype.shape)}"
    if dtype.names is None:
        return dtype.str[1:] if dtype.kind in "SU" else dtype.name
    if len(dtype.names) == 1 and dtype.names[0].startswith(_STAND_IN):
        return dtype.names[0].removeprefix(_STAND_IN)
    return "{" + ", ".join(f"{field!r}: {name_of(dtype[field])}" for field in dtype.names) + "}"


def _code_of(name: str) -> int:
    """A short name is its own code, so that a receiver can say what it was sent."""
    text = _ABBREVIATIONS.get(name, name).encode()
    if len(text) > _CODE_BYTES:
        text = b"#" + hashlib.blake2b(text, digest_size=_CODE_BYTES - 1).digest()
    return int.from_bytes(text, "little")


def code_in_unit(dtype: Dtype, unit: str) -> int:
    digest = hashlib.blake2b(f"{name_of(dtype)} {unit}".encode(), digest_size=_CODE_BYTES - 1)
    return _UNIT_MARK | int.from_bytes(digest.digest()) << 8


def has_unit(code: int) -> bool:
    return code & 0xFF == _UNIT_MARK


def is_tree(code: int) -> bool:
    return code & 0xFF == TREE_MARK


def device_code(dtype: Dtype, count: int, unit: str = "") -> int:
    """For a message on the device, whose RTS may have no size: a mark, the type in 16 bits
    and the count in 40."""
    name = name_of(dtype) + unit
    digest = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=2).digest())
    kind = _ARITHMETIC.index(name) if name in _ARITHMETIC else digest | 0x8000
    return _DEVICE_MARK | kind << 8 | count % 2**40 << 24


def count_from_code(code: int) -> int | None:
    """None unless it is a `device_code`."""
    return code >> 24 if code & 0xFF == _DEVICE_MARK else None


def name_from_code(code: int) -> str | None:
    if count_from_code(code) is not None:
        return _ARITHMETIC[kind] if (kind := code >> 8 & 0xFFFF) < len(_ARITHMETIC) else None
    if is_tree(code):
        return "tree"
    text = code.to_bytes(_CODE_BYTES, "little").rstrip(b"\0")
    if text.startswith(b"#") or has_unit(code):
        return None
    name = text.decode("ascii", "replace")
    return next((full for full, short in _ABBREVIATIONS.items() if short == name), name)


OBJECT_CODE = _code_of("object")


def on_the_wire(dtype: Dtype) -> Dtype:
    if dtype.subdtype is not None:
        return np.dtype((on_the_wire(dtype.base), dtype.shape))
    if dtype.names is None:
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    return np.dtype([(field, on_the_wire(dtype[field])) for field in dtype.names])


def _stored_at(dtype: Dtype) -> Array:
    if dtype.subdtype is not None:
        starts = np.arange(np.prod(dtype.shape, dtype=int)) * dtype.base.itemsize
        return np.ravel(np.add.outer(starts, _stored_at(dtype.base)))
    if dtype.fields is not None and dtype.names:
        return np.concatenate([dtype.fields[f][1] + _stored_at(dtype[f]) for f in dtype.names])
    places = np.arange(on_the_wire(dtype).itemsize)
    if dtype.isnative or not dtype.itemsize:
        return places
    word = {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
    return places.reshape(-1, word)[:, ::-1].ravel()


def describe(dtype: Dtype) -> Description:
    if dtype.hasobject:
        raise TypeError(
            f"an array of dtype {dtype} holds references, which mean nothing to another process; "
            "use the _object operations"
        )
    name, wire = name_of(dtype), on_the_wire(dtype)
    element = _ARITHMETIC.index(name) if name in _ARITHMETIC else len(_ARITHMETIC)
    byte_order = None if wire == dtype else _stored_at(dtype).astype(np.uint32).tobytes()
    return Description(_code_of(name), element, wire.itemsize, byte_order)


def identity(dtype: Dtype, op: str) -> Array:
    """What `op` gives for no values, as an array with no axes. bfloat16's is in float32."""
    name = name_of(dtype)
    dtype = np.dtype("float32" if name == "bfloat16" else name)
    if op == "band":
        return np.array(-1).astype(dtype)
    if op not in ("min", "max"):
        return np.array(op in ("prod", "all"), dtype)
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min, dtype)
    return np.array(op == "min" if name == "bool" else np.inf if op == "min" else -np.inf, dtype)


@functools.lru_cache(256)
def identity_on_the_wire(dtype: Dtype, op: str) -> bytes:
    value = identity(dtype, op)
    is_narrower = name_of(dtype) == "bfloat16"
    return (np.uint16(int(value.view(np.uint32)) >> 16) if is_narrower else value).tobytes()


def undefined_reduction(dtype: Dtype, op: str) -> TypeError:
    name = name_of(dtype)
    if name not in _ARITHMETIC:
        hint = "reductions take bool, integers, floats of 16 to 64 bits, and complex"
    elif op == "avg":
        hint = "convert to a float dtype, or sum and divide"
    elif op in ("max", "min"):
        hint = "complex numbers have no order"
    elif op in ("any", "all"):
        hint = "it takes bools, such as x != 0"
    else:
        hint = "bitwise reductions take bool and integers"
    return TypeError(f"{op} is not defined for {name}: {hint}")
