"""`Work.then`: functions that run, off the event loop, when their Work has finished."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import os
import sys
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiocoll._core.native import Work
from aiocoll._core.promises import Ending, Promise
from aiocoll._errors import GroupClosedError

T = TypeVar("T")
_Setting = Callable[[], contextlib.AbstractContextManager[Any]]

_logger = logging.getLogger("aiocoll")
_MAX_THREADS = 256  # Made as needed. Far more than the cores, as a function may block on a peer.
_NEVER = 1e9


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(_MAX_THREADS, "aiocoll then")


_pool: ThreadPoolExecutor
_new_pool()
os.register_at_fork(after_in_child=_new_pool)


def _is_coroutine_function(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)


class _Stage(Ending):
    """One function of a chain."""

    def __init__(self, source: "Work[Any]", function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.loop = asyncio._get_running_loop()
        self.on_loop = _is_coroutine_function(function)
        if self.on_loop and self.loop is None:
            raise RuntimeError(
                f"then({self.name}) needs a running event loop for its coroutine function; "
                "call it from a coroutine, or pass a plain function"
            )
        self.setting: _Setting = source._setting()
        self.source: Work[Any] | None = source
        self.process = os.getpid()
        self._function = function
        self.context = contextvars.copy_context()

    def dispatch(self) -> None:
        if self.on_loop:
            self._start_task(self._run_coroutine)
        else:
            self._in_pool(self._run_function)

    def _take_argument(self) -> Any:
        source, self.source = self.source, None  # A long chain must not keep all its results.
        assert source is not None
        return source.result()

    def _in_pool(self, job: Callable[[], Any]) -> None:
        def run() -> None:
            try:
                self._resolve(self.context.run(job))
            except BaseException as error:
                self.end(error=error)

        try:
            _pool.submit(run)
        except RuntimeError as error:  # The interpreter is ending.
            self.end(error=error)

    def _run_function(self) -> Any:
        argument = self._take_argument()
        with self.setting():
            return self._function(argument)

    async def _run_coroutine(self) -> Any:
        return await self._function(self._take_argument())

    def _start_task(self, job: Callable[[], Awaitable[Any]]) -> None:
        assert self.loop is not None
        self.on_loop = True

        async def run() -> None:
            try:
                self._resolve(await job())
            except Exception as error:
                self.end(error=error)

        with contextlib.suppress(RuntimeError):  # The loop has closed, and drops the errand.
            self.loop.call_soon_threadsafe(_Errand(self, run).start)

    def lose_loop(self) -> None:
        closed = RuntimeError(f"then({self.name}) cannot finish: its event loop has closed")
        # Not here, where each failure of a long chain would call the next.
        self._in_pool(lambda: self.end(error=closed))

    def end_with(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled():
            self.end(error=asyncio.CancelledError(f"then({self.name}) was cancelled"))
        elif task.exception() is not None:
            self.end(error=task.exception())

    def _resolve(self, value: Any) -> None:
        if isinstance(value, Work):
            self.source, self.on_loop = value, False
            value._follow(lambda: self._in_pool(self._take_argument))
        elif not inspect.iscoroutine(value):
            self.end(value)
        elif self.loop is not None:  # From a lambda, say.
            self._start_task(lambda: value)
        else:
            value.close()
            raise RuntimeError(f"then({self.name}) gave a coroutine, but had no running event loop")


class _Errand:
    """A stage's task. Only the loop holds this, and a loop that closes just lets go of it."""

    def __init__(self, stage: _Stage, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._stage, self._run = stage, run
        self._is_done = False

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        # A loop holds its timers, but its tasks only weakly.
        self._task = loop.create_task(self._run(), context=self._stage.context.copy())
        self._timer = weakref.ref(loop.call_later(_NEVER, lambda: self))
        self._task.add_done_callback(functools.partial(_Errand._finish, weakref.proxy(self)))

    def _finish(self, task: "asyncio.Task[None]") -> None:
        self._is_done = True
        self._stage.end_with(task)
        if (timer := self._timer()) is not None:
            timer.cancel()

    def __del__(self) -> None:
        if not self._is_done and not sys.is_finalizing():
            self._stage.lose_loop()


def _report_if_unseen(stage: _Stage) -> None:
    if stage.error is not None and not isinstance(stage.error, asyncio.CancelledError):
        _logger.error("nobody waited for then(%s), which failed", stage.name, exc_info=stage.error)


class Continuation(Promise[T]):
    _ending: _Stage
    _first: "weakref.ref[Work[Any]]"

    def __init__(self, source: "Work[Any]", function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise TypeError(f"then needs a function of the result, not {function!r}")
        super().__init__(_Stage(source, function))
        self._first = source._first if isinstance(source, Continuation) else weakref.ref(source)
        source._follow(self._ending.dispatch)

    def _describe(self) -> str:
        return f"then({self._ending.name})"

    def _setting(self) -> _Setting:
        return self._ending.setting

    def _demand(self) -> Ending:
        if self._ending.process != os.getpid() and not self._is_over():
            raise GroupClosedError(f"{self._describe()} runs only in this forked process's parent")
        return super()._demand()

    def _check_blocking(self) -> None:
        loop = asyncio._get_running_loop()
        link: Work[Any] | None = self
        while loop is not None and isinstance(link, Continuation) and not link._is_over():
            if link._ending.on_loop and link._ending.loop is loop:
                raise RuntimeError(
                    f"{link._describe()} must run on the loop that this wait would block; await it"
                )
            link = link._ending.source

    def cancel(self, msg: object = None) -> bool:
        """Withdraws the receive that the chain begins with, unless a function has its message."""
        first = self._first()
        return first is not None and first.cancel()

    def __del__(self) -> None:
        if not self._observed and hasattr(self, "_first"):
            stage = self._ending
            stage.over.when_open(lambda: _report_if_unseen(stage))
