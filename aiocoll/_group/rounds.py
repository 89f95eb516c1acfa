"""Collectives that take several rounds, with work between them that may block.

The first round is the call's own, and takes its turn. The later ones run in a thread of `then`.
They are named, so they do not disturb the order of whatever the program calls meanwhile.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from aiocoll._arrays.dtypes import Array
from aiocoll._core.call import Presence
from aiocoll._core.native import Future, Work, future_of, running_time, work_for
from aiocoll._group.membership import Membership
from aiocoll._group.then import Stage
from aiocoll._optypes import CollectiveOptions

T = TypeVar("T")


def gather_json(
    group: Membership | None, value: Any, timeout: float, name: str | None = None
) -> list[Any]:
    """It blocks. Not an object operation: the user's serializer is for the user's objects."""
    text = json.dumps(value).encode()
    if group is None:
        return [json.loads(text)]
    own = np.frombuffer(text, np.uint8)
    work = group.all_gather_v(own, name=name, timeout=timeout, sync_op=True)
    return [json.loads(part.tobytes()) for part in work.result()]


class Rounds:
    """One rank's later rounds of one call. All share that call's deadline."""

    def __init__(self, group: Membership, op_type: str, timeout: float | None) -> None:
        self._group, self._op_type = group, op_type
        self._timeout = group._options.timeout if timeout is None else timeout
        self._started = time.monotonic_ns()
        self.token = 0  # After the first round: a random number that all members share.

    def _seconds_left(self) -> float:
        return max(0.0, float(self._timeout) - running_time(self._started))

    def all_gather(self, value: Any) -> list[Any]:
        """Every member's `value`, which must be fit for JSON. It blocks."""
        name = f"{self._op_type} {self.token:016x}"
        return gather_json(self._group, value, self._seconds_left(), name)

    def cannot_finish(self) -> bool:
        """Whether the time is up or a member has gone. The next round then says which."""
        group = self._group
        others = (member for member in range(group.size) if member != group.rank)
        if group._closed or not self._seconds_left():
            return True
        return any(group._presence(member)[0] != Presence.PRESENT for member in others)


class _Rest(Stage):
    """To the caller, this is the whole collective."""

    was_blocking = False

    def describe(self) -> str:
        return self.name

    def is_sync(self) -> bool:
        return self.was_blocking


def in_rounds(
    group: Membership, op_type: str, carry_on: Callable[[Rounds], T], options: CollectiveOptions
) -> "Work[T]":
    """A Work for `carry_on(rounds)`, which runs once every member has called, waited for or not."""
    rounds, all_called = Rounds(group, op_type, options.get("timeout")), Future()
    made: list[_Rest] = []
    lock = threading.RLock()

    def rest() -> _Rest:
        """Not made before a blocking first round: no deadlock is certain while a stage waits."""
        with lock:
            if not made:
                made.append(_Rest(work_for(all_called), carry_on))
            return made[0]

    def finish(tokens: Array) -> None:
        rounds.token = int(tokens[0, 0])
        rest()  # Even if Ctrl-C has ended the call: the peers need the later rounds.
        all_called.finish(rounds)

    first = group._agree(op_type, "", [secrets.randbits(63)], finish, options)
    future_of(first).follow(lambda: all_called.finish(error=future_of(first).evaluate()))
    whole = rest()
    whole.name, whole.was_blocking = op_type, first.is_sync()
    work = work_for(whole)
    if whole.was_blocking:
        work.wait()
    return work
