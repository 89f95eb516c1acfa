"""Reduces large objects up a binomial tree to rank 0, and sends the outcome down it again.

The collective has matched by now, and waits for this to finish it. A rank holds two objects at a
time, and calls the function at most log2(size) times. Each message is a failure, or an object.
"""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

from aiocoll._core.native import Operation, Operations, running_time
from aiocoll._errors import CommunicationError, OperationTimeout, PeerFailedError
from aiocoll._group import then
from aiocoll._optypes import OwnTag

Function = Callable[[Any, Any], Any]


class _Fold:
    def __init__(self, group: Operations, operation: Operation, seconds: float) -> None:
        self._group, self._call = group, operation.call()
        use = f"{self._call.key} {self._call.clock}".encode()  # The same on every rank.
        self._tag = OwnTag(2**61 + int.from_bytes(hashlib.blake2b(use, digest_size=7).digest()))
        self._deadline = running_time() + seconds
        self.value: Any = None
        self.error: BaseException | None = None
        self._failure: list[Any] | None = None  # The error's kind, ranks and text, for the peers.

    def _seconds_left(self) -> float:
        return max(self._deadline - running_time(), 0)

    def _fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error, self.value = error, None
            text = f"rank {self._group.rank} raised {type(error).__name__}: {error}"
            if isinstance(error, PeerFailedError):
                self._failure = ["gone", [*error.ranks], text]
            elif isinstance(error, OperationTimeout):
                self._failure = ["late", [*error.missing], text]
            else:
                self._failure = ["raised", [], text]

    def _hear_of(self, failure: list[Any]) -> None:
        if self.error is None:
            kind, ranks, text = self._failure = failure
            message, self.value = f"{self._call} failed, because {text}", None
            if kind == "gone":
                self.error = PeerFailedError(message, ranks=ranks)
            elif kind == "late":
                self.error = OperationTimeout(message, missing=ranks)
            else:
                self.error = CommunicationError(message)

    def _send(self, peer: int, value: Any) -> None:
        def send(message: list[Any]) -> None:
            seconds = self._seconds_left()
            self._group.send_object(message, peer, self._tag, sync_op=True, timeout=seconds)

        if self.error is None:
            try:
                return send([None, value])
            except Exception as error:  # The value may be one that cannot be pickled.
                self._fail(error)
        with contextlib.suppress(Exception):  # This rank has its error, and must still finish.
            send([self._failure, None])

    def _receive(self, peer: int, combine: Function) -> None:
        try:
            seconds = self._seconds_left()
            work = self._group.recv_object(peer, self._tag, sync_op=True, timeout=seconds)
            failure, value = work.result()
            if failure is not None:
                self._hear_of(failure)
            elif self.error is None:
                self.value = combine(self.value, value)
        except BaseException as error:
            self._fail(error)

    def run(self, load: Callable[[], Any], fn: Function) -> None:
        rank, size, dst = self._group.rank, self._group.size, self._call.peer
        reach = rank & -rank or size  # It stands for the ranks up to this far above it.
        steps = [1 << bit for bit in range(size.bit_length()) if 1 << bit < min(reach, size - rank)]
        try:
            self.value = load()
        except BaseException as error:
            self._fail(error)
        for step in steps:
            self._receive(rank + step, fn)
        if rank:
            self._send(rank - reach, self.value)
            self._receive(rank - reach, lambda _, result: result)
        for step in reversed(steps):
            is_wanted = dst is None or rank + step <= dst < rank + 2 * step
            self._send(rank + step, self.value if is_wanted else None)
        if dst not in (None, rank):
            self.value = None


def start(
    group: Operations, operation: Operation, load: Callable[[], Any], fn: Function, seconds: float
) -> None:
    """`load` gives this rank's object. It all runs on a thread of the pool."""
    fold = _Fold(group, operation, seconds)

    def job(refusal: RuntimeError | None) -> None:
        if refusal is None:
            fold.run(load, fn)
        operation.finish(fold.value, refusal or fold.error)

    then.submit(job)
