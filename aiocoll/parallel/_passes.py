"""One forward or backward pass through a layer.

A pass is a generator that yields what it waits for. Unlike a coroutine, it can be given the
caller's CUDA stream for each step, and be carried on by another task when the caller is cancelled.
"""

import asyncio
import contextvars
import logging
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from aiocoll import CommunicationError, ProcessGroup, Work
from aiocoll._lowlevel import refuse
from aiocoll.parallel._arrays import HOST, Array, Place, computable, in_kind_of
from aiocoll.parallel._together import let_go

T = TypeVar("T")
Pending: TypeAlias = "Work[Any] | asyncio.Future[Any]"
Steps: TypeAlias = Generator[Pending, Any, T]
Result: TypeAlias = Coroutine[Any, Any, T]

# Costs count the multiply-adds of a large float32 product that take as long.
COST_OF_ELEMENT = 32  # To read one, do something simple and write it.
_LONGEST_ON_LOOP = 1 << 25  # About a millisecond. A trip to a thread takes a tenth of that.

_logger = logging.getLogger("aiocoll")
_orphans: set[asyncio.Task[Any]] = set()  # A loop holds its tasks only weakly.


class Pass:
    def __init__(self, group: ProcessGroup, name: str | None, like: Array) -> None:
        self._group, self._name = group, name
        try:
            self.place = Place.of(computable(like))
        except (TypeError, ValueError):
            self.place = HOST  # The first step refuses it, and tells the other ranks.
        self.xp = self.place.xp
        self._collectives_left = 0
        self._latest: Work[Any] | None = None

    def _call(self, collective: Callable[..., Work[Any]], x: Array, **options: Any) -> Work[Any]:
        later, self._collectives_left = self._collectives_left - 1, 0  # A refusal tells them too.
        work = collective(x, name=self._name, **options)
        self._collectives_left, self._latest = later, work
        return work

    def start(self, collective: Callable[..., Work[Any]], x: Array) -> Work[Any]:
        return self._call(collective, x, sync_op=False, stream=self.place.stream)

    def in_line(self, collective: Callable[..., Work[Any]], x: Array) -> "asyncio.Future[Any]":
        """Runs it on the calculation stream, so that nothing overlaps it."""

        def call(stream: Any) -> Array:
            return self._call(collective, x, use_calc_stream=True, stream=stream).wait()

        return self._in_own_thread(call)

    def compute(self, cost: int, function: Callable[..., T], *arguments: Any) -> Steps[T]:
        """Off the loop if it is long. On a device, the call only queues the work."""
        if cost < _LONGEST_ON_LOOP or self.place is not HOST:
            return function(*arguments)
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        result: T = yield loop.run_in_executor(None, context.run, function, *arguments)
        return result

    def copy(self, x: Array) -> Steps[Array]:
        return self.compute(x.size * COST_OF_ELEMENT, x.copy)

    def read(self, x: Array) -> Steps[Any]:
        """As Python numbers. Reading from a device waits for its stream."""
        if self.place is HOST:
            return x.tolist()
        return (yield self._in_own_thread(lambda _stream: x.get().tolist()))

    def _in_own_thread(self, function: Callable[[Any], Any]) -> "asyncio.Future[Any]":
        """For a call that blocks. In a pool, it could hold up the one that a peer waits for."""
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        place = self.place.for_any_thread()

        def run() -> None:
            try:
                with place.entered():
                    outcome.set_result(function(place.stream))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="aiocoll layer", daemon=True).start()
        return asyncio.wrap_future(outcome)

    def perform(self, steps: Callable[..., Steps[T]], *arrays: Any, collectives: int) -> Result[T]:
        """`steps(self, *arrays)`, with its result in the kind of the first array.

        If it fails before it has called that many collectives, the next one fails on every rank.
        """
        self._collectives_left = collectives

        def converted() -> Steps[T]:
            result: T = in_kind_of(arrays[0], (yield from steps(self, *map(computable, arrays))))
            return result

        return self.run(converted())

    async def run(self, steps: Steps[T], pending: "Pending | None" = None) -> T:
        is_orphan = pending is not None
        try:
            while True:
                if isinstance(pending, asyncio.Future):
                    value = await asyncio.shield(pending)
                else:
                    value = None if pending is None else await pending
                with self.place.entered():
                    pending = steps.send(value)
        except StopIteration as stop:
            result: T = stop.value
            return result
        except asyncio.CancelledError:
            if not is_orphan:  # The other ranks count on the rest of its collectives.
                orphan = asyncio.ensure_future(self.run(steps, pending))
                _orphans.add(orphan)
                orphan.add_done_callback(_bury)
            raise
        except Exception as error:
            if self._latest is not None:
                let_go(self._latest)
            if self._collectives_left and not isinstance(error, CommunicationError):
                refuse(self._group, "all_reduce", error, self._name)
            raise


def _bury(orphan: asyncio.Task[Any]) -> None:
    _orphans.discard(orphan)
    if not orphan.cancelled() and orphan.exception() is not None:
        _logger.warning("a layer's call failed after it was cancelled: %s", orphan.exception())
