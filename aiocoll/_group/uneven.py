"""Operations on arrays whose lengths differ between ranks, and on one flat piece of an array."""

import importlib
import itertools
import json
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Unpack

import numpy as np

from aiocoll._arrays import adapters, dtypes, torch_tensors
from aiocoll._arrays.adapters import Assembled, Joined
from aiocoll._arrays.dtypes import Array, Dtype
from aiocoll._core.native import Group, Work, parse_integer, parse_rank
from aiocoll._device.transfers import Uneven, Wanted
from aiocoll._errors import CommunicationError, MismatchError
from aiocoll._optypes import ON_DEVICE, AnySource, CollectiveOptions, MessageOptions, Request
from aiocoll._plans.select import Topology
from aiocoll._plans.uneven import exchange, only

T = TypeVar("T")
_NUMBER = struct.Struct("=q")


def _rows(x: Any) -> Array:
    array = adapters.adapt(x, False)
    if array.ndim == 0:
        raise ValueError("an uneven operation needs arrays with at least one axis")
    return array


def _parts(parts: Any, size: int) -> tuple[Any, list[Array]]:
    """The first part as it was given, and all of them as arrays."""
    listed = adapters.one_per_rank(parts, size, "parts")
    arrays = [_rows(part) for part in listed]
    adapters.require_alike(arrays, "parts", from_axis=1)
    return listed[0], arrays


def _signature(array: Array) -> str:
    return f"{dtypes.name_of(array.dtype)}[{', '.join(['*', *map(str, array.shape[1:])])}]"


def _pack(array: Array, note: bytes = b"") -> Array:
    """The packet is the elements, the note, and the count of rows, which empty rows would hide."""
    trailer = np.frombuffer(note + _NUMBER.pack(len(array)), np.uint8)
    length = array.size * dtypes.describe(array.dtype).itemsize + trailer.size
    return Joined([array, trailer], [length], trailer.dtype)


def _unpack(packet: memoryview, dtype: Dtype, row_shape: Sequence[int]) -> Array:
    array: Array = np.ndarray((_row_count(packet), *row_shape), dtypes.on_the_wire(dtype), packet)
    return array.astype(dtype, copy=False)


def _row_count(packet: memoryview) -> int:
    return int(_NUMBER.unpack(packet[-_NUMBER.size :])[0])


def _sizes_only(arrays: Sequence[Array], note: bytes = b"") -> list[Array]:
    return [_pack(np.empty((len(array), 0), np.uint8), note) for array in arrays]


def _deal(
    x: Any,
    topology: Topology,
    arrays: list[Array],
    targets: range,
    sources: range,
    root: int | None = None,
) -> Request:
    """One array for each target, or one for all. The result lists what each source sent, in the
    kind of `x`; or is None if there is no source."""
    signature, dtype, row_shape = _signature(arrays[0]), arrays[0].dtype, arrays[0].shape[1:]
    route: dict[str, Any] = {"targets": targets, "sources": sources, "root": root}
    if not adapters.are_on_device(arrays):
        convert = adapters.converter_to_kind_of(x)

        def finish(packets: list[memoryview]) -> list[Any] | None:
            return [convert(_unpack(packet, dtype, row_shape)) for packet in packets] or None

        return exchange(signature, topology, [*map(_pack, arrays)], finish=finish, **route)
    as_tensor = torch_tensors.is_tensor(x)

    def expect(packets: list[memoryview]) -> dict[int, Wanted]:
        shapes = [(_row_count(packet), *row_shape) for packet in packets]
        return {
            s: Wanted(shape, dtype, as_tensor) for s, shape in zip(sources, shapes, strict=True)
        }

    sends = dict(zip(targets, itertools.cycle(arrays)))
    request = exchange(signature + ON_DEVICE, topology, _sizes_only(arrays), finish=list, **route)
    return request._replace(on_device=Uneven(sends, expect, lambda made: made or None))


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
    dtype, row_shape, is_tensor, on_device = _read_note(packets[0])
    if on_device:
        raise CommunicationError(
            "scatter_v was sent a device array, but this rank is not using a GPU; "
            "call group.device.use() first"
        )
    array = _unpack(packets[0], _from_spelling(dtype), row_shape)
    return torch_tensors.from_numpy(array) if is_tensor else array


def _scattered_on_device(root: int, arrays: Sequence[Array]) -> Uneven:
    """Off the root, only its packet tells whether the data is on the device after all."""

    def expect(packets: list[memoryview]) -> dict[int, Wanted] | None:
        dtype, row_shape, is_tensor, on_device = _read_note(packets[0])
        shape = (_row_count(packets[0]), *row_shape)
        return {root: Wanted(shape, _from_spelling(dtype), is_tensor)} if on_device else None

    return Uneven(dict(enumerate(arrays)), expect, lambda made: made[0], _unpack_described)


def all_to_all_into(
    topology: Topology, parts: list[Array], targets: list[Array], result: Any
) -> Request:
    """Each packet says what its sender sends and expects, so all ranks reach one verdict."""
    everyone, signature = range(len(parts)), f"{_signature(parts[0])}, split sizes"
    note = _note([*map(len, parts)], [*map(len, targets)])
    route: dict[str, Any] = {"targets": everyone, "sources": everyone}

    def expect(packets: list[memoryview]) -> dict[int, Array]:
        sent, expected = zip(*map(_read_note, packets), strict=True)
        for source, target in itertools.product(everyone, everyone):
            if sent[source][target] != expected[target][source]:
                raise MismatchError(
                    f"ranks disagree on the split sizes of alltoall_single: rank {source} sends "
                    f"{sent[source][target]} rows to rank {target}, which expects "
                    f"{expected[target][source]}. No array was changed"
                )
        return dict(enumerate(targets))

    def finish(packets: list[memoryview]) -> Any:
        for source, rows in expect(packets).items():
            rows[...] = _unpack(packets[source], rows.dtype, rows.shape[1:])
        return result

    if adapters.are_on_device([*parts, *targets]):
        sizes = _sizes_only(parts, note)
        request = exchange(signature + ON_DEVICE, topology, sizes, finish=list, **route)
        transfer = Uneven(dict(enumerate(parts)), expect, lambda _made: result, writes=targets)
        return request._replace(on_device=transfer)
    packets = [_pack(part, note) for part in parts]
    request = exchange(signature, topology, packets, finish=finish, **route)
    # The plan does not use the targets, but they are claimed.
    return request._replace(outputs=[*request.outputs, *targets])


def _piece(x: Any, num: int, index: int) -> Any:
    def build(writes: bool) -> Array:
        array = adapters.adapt(x, writes)
        return adapters.flat_piece(array, parse_integer(num, "num"), parse_integer(index, "id"))

    return Assembled(x, build)


class UnevenOperations(Group):
    _may_be_sent_device_arrays: Callable[[], bool]

    def all_gather_v(self, x: T, **options: Unpack[CollectiveOptions]) -> "Work[list[T]]":
        """Give every rank a list of every rank's `x`. Their lengths along axis 0 may differ."""

        def build() -> Request:
            everyone = range(self.size)
            return _deal(x, self._topology, [_rows(x)], everyone, everyone)

        return self._collective("all_gather_v", build, **options)

    def gather_v(
        self, x: T, dst: int, **options: Unpack[CollectiveOptions]
    ) -> "Work[list[T] | None]":
        """Give rank `dst` a list of every rank's `x`. The result is None elsewhere."""

        def build() -> Request:
            root = parse_rank(dst, self.size, "dst")
            sources = range(self.size if root == self.rank else 0)
            return _deal(x, self._topology, [_rows(x)], only(root), sources, root)

        return self._collective("gather_v", build, **options)

    def scatter_v(
        self, parts: Sequence[Any] | None, src: int, **options: Unpack[CollectiveOptions]
    ) -> "Work[Any]":
        """Give each rank its array of the `parts` of rank `src`. Other ranks pass None."""

        def build() -> Request:
            root, packets, arrays = parse_rank(src, self.size, "src"), [], list[Array]()
            if root != self.rank:
                on_device = self._may_be_sent_device_arrays()
            else:
                first, arrays = _parts(parts, self.size)
                on_device = adapters.are_on_device(arrays)
                dtype = _spelled(dtypes.on_the_wire(arrays[0].dtype))
                note = _note(dtype, arrays[0].shape[1:], torch_tensors.is_tensor(first), on_device)
                packets = (
                    _sizes_only(arrays, note) if on_device else [_pack(a, note) for a in arrays]
                )
            return exchange(
                "",
                self._topology,
                packets,
                targets=range(len(packets)),
                sources=only(root),
                finish=list if on_device else _unpack_described,
                root=root,
            )._replace(on_device=_scattered_on_device(root, arrays) if on_device else None)

        return self._collective("scatter_v", build, **options)

    def all_to_all_v(
        self, parts: Sequence[T], **options: Unpack[CollectiveOptions]
    ) -> "Work[list[T]]":
        """Send `parts[j]` to rank `j`, and give a list of what each rank sent here."""

        def build() -> Request:
            (first, arrays), everyone = _parts(parts, self.size), range(self.size)
            return _deal(first, self._topology, arrays, everyone, everyone)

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
            target, count = adapters.adapt(out, writes), adapters.adapt(x, False).size
            if target.size != count:
                raise ValueError(f"out must have {count} elements, like x; not {target.size}")
            return adapters.reshaped(target, [num, count // num])

        return self.all_gather(_piece(x, num, id), out=Assembled(out, in_pieces), **options)
