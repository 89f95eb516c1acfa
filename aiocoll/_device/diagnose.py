"""At a deadline on the device: which ranks have not reached the operation?"""

import asyncio
import contextlib
import itertools
from typing import TYPE_CHECKING, Any

from aiocoll._device.communicators import Breakdown
from aiocoll._device.operation import Operation

if TYPE_CHECKING:
    from aiocoll._device.side import DeviceSide

_ANSWER_SECONDS = 1.0


class Diagnoses:
    def __init__(self, side: "DeviceSide") -> None:
        self._side = side
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Queue[tuple[int, bool]]] = {}

    async def time_out(self, operation: Operation) -> None:
        number, members = next(self._numbers), set(operation.communicator.members)
        answers = self._answers[number] = asyncio.Queue()
        for member in members:
            self._side.tell(member, asks=operation.instance, number=number)
        missing = set(members)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                for _ in members:
                    member, has_reached = await answers.get()
                    missing -= {member} if has_reached else set()
        del self._answers[number]
        if not operation.is_done:
            text = operation.handshake.call().text
            operation.communicator.break_down(Breakdown("timeout", sorted(missing), text))

    def hear(self, member: int, fields: dict[str, Any]) -> None:
        if "asks" in fields:
            has_reached = self._side.has_reached(fields["asks"])
            self._side.tell(member, has_reached=has_reached, number=fields["number"])
        elif (answers := self._answers.get(fields["number"])) is not None:
            answers.put_nowait((member, fields["has_reached"]))
