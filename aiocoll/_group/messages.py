"""The iterator of `ProcessGroup.messages`."""

import sys
from collections.abc import Coroutine
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Self

from aiocoll._core.call import Outcome, Presence
from aiocoll._core.native import Operation, Operations, future_of
from aiocoll._errors import PeerFailedError
from aiocoll._optypes import ANY, AnySource


@dataclass(frozen=True)
class Message:
    """What `ProcessGroup.messages` yields.

    Attributes:
        source: The rank that sent it.
        data: The object.
        tag: That of the send.
    """

    source: int
    data: Any
    tag: int = field(default=0, compare=False)


class Messages:
    """Not a generator, which a cancelled wait or one rank's failure would end for good."""

    def __init__(self, group: Operations, src: int | AnySource, tag: int | AnySource) -> None:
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
        receive = future_of(work)
        assert isinstance(receive, Operation)
        receive.set_site(code, instruction)
        is_alone = self._src is ANY and self._group.size == 1
        if is_alone and not (work.is_completed() or receive.call().was_matched) and work.cancel():
            raise StopAsyncIteration  # As in a larger group, once the others have gone.
        try:
            data = await work
        except PeerFailedError:
            if self._src is ANY:
                self._ended = receive.call().outcome == Outcome.ALL_GONE
                if not self._ended:
                    raise
            else:
                self._ended = True
                if self._group._presence(self._src)[0] >= Presence.FAILED:
                    raise
            raise StopAsyncIteration from None
        assert work.source is not None and work.tag is not None
        return Message(work.source, data, work.tag)
