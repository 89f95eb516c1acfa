"""A Work that Python code finishes: a continuation, or an operation on device arrays."""

import asyncio
import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar

from aiocoll._core.native import Work, parse_duration
from aiocoll._errors import OperationTimeout

T = TypeVar("T")
_SIGNAL_INTERVAL = 0.05  # A signal that another thread received does not end this one's sleep.


class Latch:
    """Opens once, from any thread, and then stays open."""

    __slots__ = ("_callbacks", "is_open")

    def __init__(self) -> None:
        self.is_open = False
        self._callbacks: dict[Callable[[], object], None] = {}

    def open(self) -> None:
        self.is_open = True
        for callback in list(self._callbacks):
            if self.forget(callback):
                callback()

    def when_open(self, callback: Callable[[], object]) -> None:
        self._callbacks[callback] = None
        if self.is_open and self.forget(callback):
            callback()

    def forget(self, callback: Callable[[], object]) -> bool:
        """Whoever takes a callback out is the one to call it, so no lock is needed."""
        return self._callbacks.pop(callback, False) is None

    def __await__(self) -> Generator[Any, None, None]:
        if self.is_open:
            return
        loop = asyncio.get_running_loop()
        opened = loop.create_future()

        def wake() -> None:
            call_soon(loop, lambda: None if opened.done() else opened.set_result(None))

        self.when_open(wake)
        try:
            yield from opened
        finally:
            self.forget(wake)

    def block(self, seconds: float, check: Callable[[], None] = lambda: None) -> bool:
        """False if the time ran out. `check` is called now and then, and may raise."""
        if self.is_open:
            return True
        deadline, gate = time.monotonic() + seconds, threading.Lock()
        gate.acquire()
        loop = asyncio._get_running_loop()
        task = None if loop is None else asyncio.current_task(loop)
        cancel_requests = task.cancelling() if task else 0
        self.when_open(gate.release)
        try:
            while not self.is_open and (left := deadline - time.monotonic()) > 0:
                check()
                gate.acquire(timeout=min(left, _SIGNAL_INTERVAL))
                # Under asyncio.run, Ctrl-C raises nothing: it cancels the task that this blocks.
                if task and task.cancelling() > cancel_requests:
                    raise asyncio.CancelledError
        finally:
            self.forget(gate.release)
        return self.is_open


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """From any thread. A loop that has closed has nobody left to tell."""
    if loop is asyncio._get_running_loop():
        loop.call_soon(callback)
    else:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)


class Ending:
    """How something ended. Whoever finishes it holds this, so that the Work may be dropped."""

    def __init__(self) -> None:
        self.over = Latch()
        self.value: Any = None
        self.error: BaseException | None = None
        self._first = threading.Lock()

    def end(self, value: Any = None, error: BaseException | None = None) -> bool:
        """Only the first call counts."""
        if not self._first.acquire(blocking=False):
            return False
        self.value, self.error = value, error
        self.over.open()
        return True


class Promise(Work[T]):
    """It has no operation in the engine, so it replaces every public method of Work."""

    # The attributes start out on the class: the fastest device calls make one of these too.
    _ending: Ending
    _observed = False
    _waiters = 0
    _subscriptions: tuple[tuple[Callable[[Any], object], Callable[[], None]], ...] = ()

    def __init__(self, ending: Ending) -> None:
        self._ending = ending

    def _describe(self) -> str:
        return "an operation"

    def _demand(self) -> Ending:
        """Someone wants to know when it ends."""
        self._observed = True
        return self._ending

    def _take(self) -> T:
        """A wait is about to return."""
        ending = self._demand()
        if ending.error is not None:
            raise ending.error
        value: T = ending.value
        return value

    def _give_up(self) -> None:
        """The last wait was cancelled or interrupted."""

    @contextlib.contextmanager
    def _waiting(self) -> Generator[None, None, None]:
        self._waiters += 1
        try:
            yield
        except BaseException:
            if self._waiters == 1 and not self._subscriptions:
                self._give_up()
            raise
        finally:
            self._waiters -= 1

    def _block_on(self, latch: Latch, timeout: float | None) -> None:
        seconds = math.inf if timeout is None else parse_duration(timeout) / 1e9
        with self._waiting():
            opened = latch.block(seconds, self._check_blocking)
        if not opened:
            raise self._timed_out(seconds)

    def _check_blocking(self) -> None:
        """Raises if a blocking wait on this thread could never end."""

    def _timed_out(self, seconds: float) -> Exception:
        return OperationTimeout(
            f"{self._describe()} has not finished after a wait of {seconds:g} s. It goes on, and "
            "may be waited for again"
        )

    def __await__(self) -> Generator[Any, None, T]:
        with self._waiting():
            yield from self._demand().over.__await__()
        return self._take()

    def wait(self, timeout: float | None = None) -> T:
        self._block_on(self._demand().over, timeout)
        return self._take()

    def result(self) -> T:
        return Promise.wait(self)

    def synchronize(self) -> None:
        self.result()

    def is_completed(self) -> bool:
        return self._demand().over.is_open

    def done(self) -> bool:
        return self.is_completed()

    def is_sync(self) -> bool:
        return False

    def exception(self) -> BaseException | None:
        return self._ending.error if self.is_completed() else None

    def cancel(self, msg: object = None) -> bool:
        return False

    def cancelled(self) -> bool:
        return self._is_over() and isinstance(self._ending.error, asyncio.CancelledError)

    @property
    def source(self) -> int | None:
        return None

    def __repr__(self) -> str:
        failed = self._is_over() and self._ending.error is not None
        state = "failed" if failed else "finished" if self._is_over() else "pending"
        return f"<Work {self._describe()}, {state}>"

    def add_done_callback(
        self, callback: Callable[[Self], object], *, context: contextvars.Context | None = None
    ) -> None:
        loop, context = self.get_loop(), context or contextvars.copy_context()

        def fire() -> None:
            if subscription in self._subscriptions:
                self._subscriptions = tuple(s for s in self._subscriptions if s != subscription)
                self._deliver()
                loop.call_soon(callback, self, context=context)

        def wake() -> None:
            call_soon(loop, fire)

        subscription = (callback, wake)
        self._subscriptions += (subscription,)
        self._demand().over.when_open(wake)

    def _deliver(self) -> None:
        """A done callback is about to run, which counts as a wait that returns."""

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        removed = [wake for each, wake in self._subscriptions if each == callback]
        self._subscriptions = tuple(s for s in self._subscriptions if s[1] not in removed)
        for wake in removed:
            self._ending.over.forget(wake)
        return len(removed)

    @property
    def _asyncio_future_blocking(self) -> bool | None:
        return None

    def _is_over(self) -> bool:
        return self._ending.over.is_open

    def _when_finished(self, callback: Callable[[], object]) -> None:
        self._demand().over.when_open(callback)

    def _follow(self, callback: Callable[[], object]) -> None:
        self._when_finished(callback)
