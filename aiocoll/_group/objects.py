"""Operations on Python objects."""

import sys
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol, Self, Unpack

import numpy as np

from aiocoll._arrays.adapters import one_per_rank
from aiocoll._arrays.dtypes import Array
from aiocoll._core.native import Group, Work, pack_object, parse_rank, unpack_object
from aiocoll._errors import PeerFailedError
from aiocoll._optypes import (
    ANY,
    AnySource,
    CollectiveOptions,
    MessageOptions,
    Outcome,
    Presence,
    Request,
)
from aiocoll._plans.uneven import exchange, only


class Serializer(Protocol):
    """Replaces pickle. A module such as `msgpack` fits as it is."""

    def dumps(self, obj: Any, /) -> bytes | str: ...

    def loads(self, data: bytes, /) -> Any: ...


@dataclass(frozen=True)
class Message:
    """An object that `ProcessGroup.messages` received, and the rank that sent it."""

    source: int
    data: Any


class ObjectOperations(Group):
    def _pack(self, obj: Any) -> Array:
        if self._serializer is None:
            return pack_object(obj)
        data = self._serializer.dumps(obj)
        return np.frombuffer(data.encode() if isinstance(data, str) else data, np.uint8)

    def _unpack(self, packet: memoryview) -> Any:
        if self._serializer is None:
            return unpack_object(packet)
        return self._serializer.loads(bytes(packet))

    def _unpack_all(self, packets: list[memoryview]) -> list[Any]:
        """There is one from each rank, or none."""
        objects = []
        for source, packet in enumerate(packets):
            try:
                objects.append(self._unpack(packet))
            except Exception as error:
                error.add_note(f"The object came from rank {source}.")
                raise
        return objects

    def _unpack_one(self, packets: list[memoryview]) -> Any:
        return self._unpack(packets[0]) if packets else None

    def send_object(
        self, obj: Any, dst: int | None, tag: int = 0, **options: Unpack[MessageOptions]
    ) -> "Work[None]":
        """Send any picklable object. Arrays inside it must not change until this finishes."""
        return self._send_packet(lambda: self._pack(obj), dst, tag, **options)

    def recv_object(
        self, src: int | AnySource | None = ANY, tag: int = 0, **options: Unpack[MessageOptions]
    ) -> "Work[Any]":
        """Receive the next object with this source and tag, whatever its size."""
        return self._recv_packet(self._unpack_one, src, tag, **options)

    def messages(self, src: int | AnySource = ANY, tag: int = 0) -> "Messages":
        """Iterate, with `async for`, over the objects sent here until all their sources close."""
        return Messages(self, src if src is ANY else parse_rank(src, self.size, "src"), tag)

    def all_gather_object(
        self, obj: Any, **options: Unpack[CollectiveOptions]
    ) -> "Work[list[Any]]":
        """Give every rank a list of every rank's `obj`."""

        def build() -> Request:
            everyone = range(self.size)
            return exchange(
                "",
                self._topology,
                [self._pack(obj)],
                targets=everyone,
                sources=everyone,
                finish=self._unpack_all,
            )

        return self._collective("all_gather_object", build, **options)

    def gather_object(
        self, obj: Any, dst: int, **options: Unpack[CollectiveOptions]
    ) -> "Work[list[Any] | None]":
        """Give rank `dst` a list of every rank's `obj`. The result is None elsewhere."""

        def build() -> Request:
            root = parse_rank(dst, self.size, "dst")
            return exchange(
                "",
                self._topology,
                [self._pack(obj)],
                targets=only(root),
                sources=range(self.size if root == self.rank else 0),
                finish=lambda packets: self._unpack_all(packets) or None,
                root=root,
            )

        return self._collective("gather_object", build, **options)

    def scatter_object(
        self, objs: Sequence[Any] | None, src: int, **options: Unpack[CollectiveOptions]
    ) -> "Work[Any]":
        """Give each rank its item of the `objs` of rank `src`."""

        def build() -> Request:
            root = parse_rank(src, self.size, "src")
            items = one_per_rank(objs, self.size, "objs") if root == self.rank else []
            return exchange(
                "",
                self._topology,
                [self._pack(item) for item in items],
                targets=range(len(items)),
                sources=only(root),
                finish=self._unpack_one,
                root=root,
            )

        return self._collective("scatter_object", build, **options)


class Messages:
    """Not a generator, which a cancelled wait or one rank's failure would end for good."""

    def __init__(self, group: ObjectOperations, src: int | AnySource, tag: int) -> None:
        self._group, self._src, self._tag = group, src, tag
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Message]:
        caller = sys._getframe(1)
        return self._receive(caller.f_code, caller.f_lasti)

    async def _receive(self, code: CodeType, instruction: int) -> Message:
        if self._ended:
            raise StopAsyncIteration
        work = self._group.recv_object(self._src, self._tag, sync_op=False)
        work._set_site(code, instruction)
        is_alone = self._src is ANY and self._group.size == 1
        if is_alone and not (work.is_completed() or work._call().was_matched) and work.cancel():
            raise StopAsyncIteration  # As in a larger group, once the others have gone.
        try:
            data = await work
        except PeerFailedError:
            if self._src is ANY:
                self._ended = work._call().outcome == Outcome.ALL_GONE
                if not self._ended:
                    raise
            else:
                self._ended = True
                if self._group._presence(self._src)[0] >= Presence.FAILED:
                    raise
            raise StopAsyncIteration from None
        assert work.source is not None
        return Message(work.source, data)
