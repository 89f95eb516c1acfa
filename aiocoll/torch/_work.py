"""aiocoll's Work as torch's."""

import atexit
import contextlib
import logging
import weakref
from collections.abc import Generator, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import aiocoll
from aiocoll._lowlevel import all_settled, follow, fork, is_over

Part: TypeAlias = aiocoll.Work[Any]

_logger = logging.getLogger("aiocoll")
NO_TIMEOUT = timedelta(0)
_BACKLOG_SLACK = 4
_TIMEOUT_HINT = "To wait longer, give a larger timeout to init_process_group or new_group."


def add_timeout_hint(error: aiocoll.OperationTimeout) -> None:
    """In the text, because a torch future drops an error's notes."""
    if _TIMEOUT_HINT not in str(error):
        error.args = (f"{error}\n{_TIMEOUT_HINT}",)


class Work(dist.Work):
    """It is over when all its `parts` are. Unlike torch's own, it can be awaited."""

    backlog: "Backlog | None" = None
    _future: Future[list[Tensor]] | None = None
    _error: Exception | None = None
    _concluded = False
    _span: Future[None] | None = None

    def __init__(self, parts: list[Part], outputs: Sequence[Tensor]) -> None:
        dist.Work.__init__(self)
        self.parts, self._outputs = parts, list(outputs)
        self.whole: Part = parts[0] if len(parts) == 1 else all_settled(parts)

    def profile(self, title: str) -> None:
        """Shows it in torch's profiler, from now until it is seen to be over."""
        self._span = Future()
        with torch.profiler.record_function(title) as event:
            event._call_end_callbacks_on_future(self._span)

    def _conclude(self, seconds: float | None = None) -> None:
        """Waits and takes the result, which is what consumes a message."""
        try:
            if self.whole.cancelled():  # torch's callers and futures expect no CancelledError.
                raise aiocoll.CommunicationError("an interrupted wait withdrew this receive")
            self.whole.wait(seconds)
        except Exception as error:
            if not is_over(self.whole):  # From a signal handler, or the wait's own timeout.
                raise
            if seconds is not None:  # It may have succeeded just after the wait gave up.
                return self._conclude()
            if isinstance(error, aiocoll.OperationTimeout):
                add_timeout_hint(error)
            self._error = error
        self._concluded = True
        if self._span is not None and (span := vars(self).pop("_span", None)):  # By one thread.
            span.set_result(None)
        if self.backlog is not None:
            self.backlog.discard(self)

    def _outcome(self) -> list[Tensor]:
        if not self._concluded:
            self._conclude()
        if self._error is not None:
            raise self._error
        return self._outputs

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        if timeout and not self._concluded:
            self._conclude(timeout.total_seconds())
        self._outcome()
        return True

    def __await__(self) -> Generator[Any, None, list[Tensor]]:
        if not self._concluded:
            with contextlib.suppress(aiocoll.CommunicationError):  # `_outcome` raises it.
                yield from self.whole.__await__()
        return self._outcome()

    def is_completed(self) -> bool:
        # `is_over` first: `is_completed` would copy a large message, in case it had to go back.
        if not self._concluded and (is_over(self.whole) or self.whole.is_completed()):
            self._conclude()
        return self._concluded

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self._outcome()

    def synchronize(self) -> None:
        """As on gloo, there is no stream to order."""

    def block_current_stream(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        if (source := self.whole.source) is None:
            raise RuntimeError("only a receive that has finished has a source rank")
        return source

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        """DDP waits for this in C++, so other threads must finish it."""
        if self._future is None:
            over: Future[None] = Future()
            # C++ takes `set_exception` for a success. Only a callback that raises fails a future.
            self._future = over.then(lambda _over: self._outcome())
            if self.is_completed():
                over.set_result(None)
            else:  # `then` moves this off the service thread: callbacks may wait for other Works.
                follow(self.whole.then(lambda _result: None), lambda: over.set_result(None))
        return self._future


class Message(Work):
    """As on gloo, the group's timeout counts from the wait, not from the call."""

    def __init__(self, part: Part, outputs: Sequence[Tensor], seconds: float) -> None:
        super().__init__([part], outputs)
        self._seconds = seconds

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        if not (timeout or is_over(self.whole)):
            try:
                self.whole.wait(self._seconds)
            except aiocoll.OperationTimeout as error:
                if self.whole.cancel():  # Or it would take the message of the next receive.
                    self._error, self._concluded = error, True
                raise
        return super().wait(timeout)


class _Finished(dist.Work):
    """Of a call with `asyncOp=False` that has waited by itself. NCCL gives no Work at all then."""

    def wait(self, timeout: timedelta | None = NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


FINISHED = _Finished()


class Backlog:
    """A group's collectives that nobody has seen end. As on gloo, a barrier covers them."""

    def __init__(self) -> None:
        self._works: dict[Work, None] = {}
        self._limit = _BACKLOG_SLACK
        self.total = 0  # Of all that were ever added.
        _backlogs.add(self)

    def add(self, work: Work) -> Work:
        if len(self._works) >= self._limit:
            self.sweep()
        self._works[work] = None
        self.total += 1
        work.backlog = self
        return work

    def sweep(self) -> None:
        """Lets go of those that are over. On gloo too, a collective need not be waited for."""
        for work in list(self._works):
            if is_over(work.whole) and (error := work.exception()):
                _logger.warning("nobody has waited for a collective that failed: %s", error)
        self._limit = 2 * len(self._works) + _BACKLOG_SLACK

    def discard(self, work: Work) -> None:
        self._works.pop(work, None)

    def take_parts(self) -> list[Part]:
        works, self._works = self._works, {}
        return [part for work in list(works) for part in work.parts]


_backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()
fork.in_child(_backlogs.clear)


@atexit.register
def _sweep_all() -> None:
    for backlog in list(_backlogs):
        backlog.sweep()
