"""Operations on arrays whose lengths differ between ranks, and on one flat piece of an array."""

import importlib
import itertools
import json
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Unpack

import numpy as np

from aiocoll import _arrays, _dtypes, _torch_tensors
from aiocoll._arrays import Assembled, Joined
from aiocoll._calls import AnySource, CollectiveOptions, MessageOptions, Request
from aiocoll._core.native import Group, Work, parse_integer, parse_rank
from aiocoll._dtypes import Array, Dtype
from aiocoll._errors import MismatchError
from aiocoll._plans.packets import exchange, only

T = TypeVar("T")
_NUMBER = struct.Struct("=q")


def _rows(x: Any) -> Array:
    array = _arrays.adapt(x, False)
    if array.ndim == 0:
        raise ValueError("an uneven operation needs arrays with at least one axis")
    return array


def _parts(parts: Any, size: int) -> tuple[Any, list[Array]]:
    """The first part as it was given, and all of them as arrays."""
    listed = _arrays.one_per_rank(parts, size, "parts")
    arrays = [_rows(part) for part in listed]
    _arrays.require_alike(arrays, "parts", from_axis=1)
    return listed[0], arrays


def _signature(array: Array) -> str:
    return f"{_dtypes.name_of(array.dtype)}[{', '.join(['*', *map(str, array.shape[1:])])}]"


def _pack(array: Array, note: bytes = b"") -> Array:
    """The packet is the elements, the note, and the count of rows, which empty rows would hide."""
    trailer = np.frombuffer(note + _NUMBER.pack(len(array)), np.uint8)
    length = array.size * _dtypes.describe(array.dtype).itemsize + trailer.size
    return Joined([array, trailer], [length], trailer.dtype)


def _unpack(packet: memoryview, dtype: Dtype, row_shape: Sequence[int]) -> Array:
    (rows,) = _NUMBER.unpack(packet[-_NUMBER.size :])
    array: Array = np.ndarray((rows, *row_shape), _dtypes.on_the_wire(dtype), packet)
    return array.astype(dtype, copy=False)


def _unpacker(x: Any, model: Array) -> Callable[[list[memoryview]], list[Any]]:
    convert, dtype, row_shape = _arrays.converter_to_kind_of(x), model.dtype, model.shape[1:]
    return lambda packets: [convert(_unpack(packet, dtype, row_shape)) for packet in packets]


def _spelled(dtype: Dtype) -> Any:
    """For JSON. Not a pickle, which the group may have chosen to do without."""
    if dtype.subdtype is not None:
        return {"base": _spelled(dtype.base), "shape": dtype.shape}
    if dtype.names is not None:
        return [[field, _spelled(dtype[field])] for field in dtype.names]
    if dtype.isbuiltin == 2:  # An add-on such as bfloat16, which only its own module can name.
        return {"module": dtype.type.__module__, "name": dtype.name}
    return dtype.str


def _from_spelling(spelling: Any) -> Dtype:
    if isinstance(spelling, str):
        return np.dtype(spelling)
    if isinstance(spelling, list):
        return np.dtype([(field, _from_spelling(kind)) for field, kind in spelling])
    if "base" in spelling:
        return np.dtype((_from_spelling(spelling["base"]), tuple(spelling["shape"])))
    importlib.import_module(spelling["module"])
    return np.dtype(str(spelling["name"]))


def _note(*values: Any) -> bytes:
    text = json.dumps(values).encode()
    return text + _NUMBER.pack(len(text))


def _read_note(packet: memoryview) -> Any:
    end = len(packet) - 2 * _NUMBER.size
    (length,) = _NUMBER.unpack_from(packet, end)
    return json.loads(bytes(packet[end - length : end]))


def _unpack_described(packets: list[memoryview]) -> Any:
    dtype, row_shape, is_tensor = _read_note(packets[0])
    array = _unpack(packets[0], _from_spelling(dtype), row_shape)
    return _torch_tensors.from_numpy(array) if is_tensor else array


def all_to_all_into(rank: int, parts: list[Array], targets: list[Array], result: Any) -> Request:
    """Each packet says what its sender sends and expects, so all ranks reach one verdict."""
    model, everyone = parts[0], range(len(parts))
    note = _note([*map(len, parts)], [*map(len, targets)])

    def finish(packets: list[memoryview]) -> Any:
        sent, expected = zip(*map(_read_note, packets), strict=True)
        for source, target in itertools.product(everyone, everyone):
            if sent[source][target] != expected[target][source]:
                raise MismatchError(
                    f"ranks disagree on the split sizes of alltoall_single: rank {source} sends "
                    f"{sent[source][target]} rows to rank {target}, which expects "
                    f"{expected[target][source]}. No array was changed"
                )
        for rows, packet in zip(targets, packets, strict=True):
            rows[...] = _unpack(packet, rows.dtype, rows.shape[1:])
        return result

    packets = [_pack(part, note) for part in parts]
    request = exchange(
        f"{_signature(model)}, split sizes",
        rank,
        packets,
        targets=everyone,
        sources=everyone,
        finish=finish,
    )
    return request._replace(
        outputs=[*request.outputs, *targets]
    )  # Unused by the plan, but claimed.


def _piece(x: Any, num: int, index: int) -> Any:
    def build(writes: bool) -> Array:
        array = _arrays.adapt(x, writes)
        return _arrays.flat_piece(array, parse_integer(num, "num"), parse_integer(index, "id"))

    return Assembled(x, build)


class UnevenOperations(Group):
    def all_gather_v(self, x: T, **options: Unpack[CollectiveOptions]) -> "Work[list[T]]":
        """Give every rank a list of every rank's `x`. Their lengths along axis 0 may differ."""

        def build() -> Request:
            array, everyone = _rows(x), range(self.size)
            return exchange(
                _signature(array),
                self.rank,
                [_pack(array)],
                targets=everyone,
                sources=everyone,
                finish=_unpacker(x, array),
            )

        return self._collective("all_gather_v", build, **options)

    def gather_v(
        self, x: T, dst: int, **options: Unpack[CollectiveOptions]
    ) -> "Work[list[T] | None]":
        """Give rank `dst` a list of every rank's `x`. The result is None elsewhere."""

        def build() -> Request:
            root, array = parse_rank(dst, self.size, "dst"), _rows(x)
            unpack = _unpacker(x, array)
            return exchange(
                _signature(array),
                self.rank,
                [_pack(array)],
                targets=only(root),
                sources=range(self.size if root == self.rank else 0),
                finish=lambda packets: unpack(packets) or None,
                root=root,
            )

        return self._collective("gather_v", build, **options)

    def scatter_v(
        self, parts: Sequence[Any] | None, src: int, **options: Unpack[CollectiveOptions]
    ) -> "Work[Any]":
        """Give each rank its array of the `parts` of rank `src`. Other ranks pass None."""

        def build() -> Request:
            root, packets = parse_rank(src, self.size, "src"), []
            if root == self.rank:
                first, arrays = _parts(parts, self.size)
                dtype = _spelled(_dtypes.on_the_wire(arrays[0].dtype))
                note = _note(dtype, arrays[0].shape[1:], _torch_tensors.is_tensor(first))
                packets = [_pack(array, note) for array in arrays]
            return exchange(
                "",
                self.rank,
                packets,
                targets=range(len(packets)),
                sources=only(root),
                finish=_unpack_described,
                root=root,
            )

        return self._collective("scatter_v", build, **options)

    def all_to_all_v(
        self, parts: Sequence[T], **options: Unpack[CollectiveOptions]
    ) -> "Work[list[T]]":
        """Send `parts[j]` to rank `j`, and give a list of what each rank sent here."""

        def build() -> Request:
            (first, arrays), everyone = _parts(parts, self.size), range(self.size)
            return exchange(
                _signature(arrays[0]),
                self.rank,
                [_pack(array) for array in arrays],
                targets=everyone,
                sources=everyone,
                finish=_unpacker(first, arrays[0]),
            )

        return self._collective("all_to_all_v", build, **options)

    def send_partial(
        self, x: Any, dst: int | None, num: int, id: int, **options: Unpack[MessageOptions]
    ) -> "Work[None]":
        """Send only flat piece `id` of `num` of `x`."""
        return self.send(_piece(x, num, id), dst, **options)

    def recv_partial(
        self,
        out: T,
        src: int | AnySource | None,
        num: int,
        id: int,
        **options: Unpack[MessageOptions],
    ) -> "Work[T]":
        """Fill only flat piece `id` of `num` of `out`."""
        return self.recv(_piece(out, num, id), src, **options)

    def all_gather_partial(
        self, out: T, x: Any, num: int, id: int, **options: Unpack[CollectiveOptions]
    ) -> "Work[T]":
        """Fill flat piece `j` of `out` from that of rank `j`'s `x`.

        `num` is the group's size and `id` is this rank.
        """

        def in_pieces(writes: bool) -> Array:
            if (num, id) != (self.size, self.rank):
                raise ValueError(
                    f"num and id must be the group's size and this rank, {self.size} and "
                    f"{self.rank}; not {num} and {id}"
                )
            target, count = _arrays.adapt(out, writes), _arrays.adapt(x, False).size
            if target.size != count:
                raise ValueError(f"out must have {count} elements, like x; not {target.size}")
            return _arrays.reshaped(target, [num, count // num])

        return self.all_gather(_piece(x, num, id), out=Assembled(out, in_pieces), **options)
