"""`Work.then`: functions that run, off the event loop, when their Work has finished."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aiocoll._core.native import Future, Work, future_of, set_continuations
from aiocoll._errors import GroupClosedError
from aiocoll._group.pool import Job, Pool
from aiocoll._os import fork

_Setting = Callable[[], contextlib.AbstractContextManager[Any]]

_logger = logging.getLogger("aiocoll")
_NEVER = 1e9


@fork.in_child
def _new_pool() -> None:
    global _pool
    _pool = Pool()


_pool = Pool()
# As concurrent.futures does. It comes before `atexit`, which closes the groups.
threading._register_atexit(lambda: _pool.drain())  # type: ignore[attr-defined]


def submit(job: Job) -> None:
    _pool.submit(job)


def _is_coroutine_function(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)


class Stage(Future):
    """One function of a chain."""

    def __init__(self, source: "Work[Any]", function: Callable[[Any], Any]) -> None:
        if not callable(function):
            raise TypeError(f"then needs a function of the result, not {function!r}")
        earlier = future_of(source)
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.loop = asyncio._get_running_loop()
        self.on_loop = _is_coroutine_function(function)
        if self.on_loop and self.loop is None:
            raise RuntimeError(
                f"then({self.name}) needs a running event loop for its coroutine function; "
                "call it from a coroutine, or pass a plain function"
            )
        self._setting: _Setting = earlier.setting()
        self.input: Work[Any] | None = source
        self.process = os.getpid()
        self._function = function
        self.context = contextvars.copy_context()
        self._first: weakref.ref[Work[Any]] = (
            earlier._first if isinstance(earlier, Stage) else weakref.ref(source)
        )
        earlier.follow(self.dispatch)

    def describe(self) -> str:
        return f"then({self.name})"

    def setting(self) -> _Setting:
        return self._setting

    def demand(self) -> None:
        if self.process != os.getpid() and not self.is_done:
            raise GroupClosedError(f"{self.describe()} runs only in this forked process's parent")
        self.observed = True

    def check_blocking(self) -> None:
        loop = asyncio._get_running_loop()
        link: Future | None = self
        while loop is not None and isinstance(link, Stage) and not link.is_done:
            if link.on_loop and link.loop is loop:
                raise RuntimeError(
                    f"{link.describe()} must run on the loop that this wait would block; await it"
                )
            link = None if (source := link.input) is None else future_of(source)
        if link is not None and not isinstance(link, Stage):
            link.check_blocking()

    def cancel(self) -> bool:
        """Withdraws the receive that the chain begins with, unless a function has its message."""
        first = self._first()
        return first is not None and first.cancel()

    def drop(self) -> None:
        if not self.observed:
            self.when_done(self._report)

    def _report(self) -> None:
        if self.error is not None and not isinstance(self.error, asyncio.CancelledError):
            _logger.error(
                "nobody waited for then(%s), which failed", self.name, exc_info=self.error
            )

    def dispatch(self) -> None:
        if self.on_loop:
            self._start_task(self._run_coroutine)
        else:
            self._in_pool(self._run_function)

    def _take_argument(self) -> Any:
        source, self.input = self.input, None  # A long chain must not keep all its results.
        assert source is not None
        return source.result()

    def _in_pool(self, job: Callable[[], Any], *, is_final: bool = False) -> None:
        def run(refusal: RuntimeError | None) -> None:
            if refusal is not None:
                self.finish(error=RuntimeError(f"{self.describe()} was not called: {refusal}"))
                return
            try:
                (self.finish if is_final else self._resolve)(self.context.run(job))
            except BaseException as error:
                self.finish(error=error)

        _pool.submit(run)

    def _run_function(self) -> Any:
        argument = self._take_argument()
        with self._setting():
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
                self.finish(error=error)

        with contextlib.suppress(RuntimeError):  # The loop has closed, and drops the errand.
            self.loop.call_soon_threadsafe(_Errand(self, run).start)

    def lose_loop(self) -> None:
        closed = RuntimeError(f"then({self.name}) cannot finish: its event loop has closed")
        # Not here, where each failure of a long chain would call the next.
        self._in_pool(lambda: self.finish(error=closed))

    def end_with(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled():
            self.finish(error=asyncio.CancelledError(f"then({self.name}) was cancelled"))
        elif task.exception() is not None:
            self.finish(error=task.exception())

    def _resolve(self, value: Any) -> None:
        if isinstance(value, Work):
            self.input, self.on_loop = value, False
            # Its result is the chain's even if that is a Work, as it is after `Work.any`.
            future_of(value).follow(lambda: self._in_pool(self._take_argument, is_final=True))
        elif not inspect.iscoroutine(value):
            self.finish(value)
        elif self.loop is not None:  # From a lambda, say.
            self._start_task(lambda: value)
        else:
            value.close()
            raise RuntimeError(f"then({self.name}) gave a coroutine, but had no running event loop")


class _Errand:
    """A stage's task. Only the loop holds this, and a loop that closes just lets go of it."""

    def __init__(self, stage: Stage, run: Callable[[], Coroutine[Any, Any, None]]) -> None:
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


set_continuations(Stage)
