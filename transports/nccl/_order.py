"""One order of launches on every rank, across names, groups and messages, with no leader.

This is Skeen's algorithm. Each rank of a matched operation proposes a logical time, the highest
is its time, and it is launched once nothing on this device can still get an earlier one.
"""

import asyncio
import heapq
import itertools
from typing import Self


class Slot:
    def __init__(self, order: "Order", time: int, identity: str) -> None:
        self._order, self.time, self.identity = order, time, identity
        self.is_decided = self.is_vacated = False
        self.is_first = asyncio.Event()

    def decide(self, time: int) -> None:
        self.is_decided = True
        self._order.move(self, time)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.is_vacated = True
        self._order.advance()


class Order:
    """The launches of one device."""

    def __init__(self) -> None:
        self._clock = 0
        self._heap: list[tuple[int, str, int, Slot]] = []
        self._serials = itertools.count()

    def propose(self, identity: str) -> Slot:
        """`identity` settles ties, and must be the same on all the operation's ranks."""
        self._clock += 1
        slot = Slot(self, self._clock, identity)
        self._enter(slot)
        return slot

    def _enter(self, slot: Slot) -> None:
        heapq.heappush(self._heap, (slot.time, slot.identity, next(self._serials), slot))

    def move(self, slot: Slot, time: int) -> None:
        self._clock = max(self._clock, time)
        if time != slot.time:
            slot.time = time
            self._enter(slot)
        self.advance()

    def advance(self) -> None:
        while self._heap:
            time, _, _, slot = self._heap[0]
            if not slot.is_vacated and time == slot.time:
                if slot.is_decided:
                    slot.is_first.set()
                return
            heapq.heappop(self._heap)
