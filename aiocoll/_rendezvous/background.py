"""The thread on which connections are made. It has its own event loop while it has tasks."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from aiocoll._os import fork
from aiocoll._os.threads import Housekeeper

T = TypeVar("T")


class _Thread:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # A finalizer may end a task.
        self.loop: asyncio.AbstractEventLoop | None = None
        self.tasks = 0

    def hold(self) -> asyncio.AbstractEventLoop:
        with self.lock:
            if self.loop is None:
                loop = asyncio.SelectorEventLoop()
                Housekeeper(lambda: self._run(loop), "aiocoll connections").start()
                self.loop = loop
            self.tasks += 1
            return self.loop

    def let_go(self) -> None:
        with self.lock:
            self.tasks -= 1
            if not self.tasks and self.loop is not None:
                self.loop.stop()
                self.loop = None

    @staticmethod
    def _run(loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.closing(loop):
            loop.run_forever()


_thread = _Thread()


@fork.in_child
def _forget_parent() -> _Thread:
    global _thread
    inherited, _thread = _thread, _Thread()
    return inherited


class Task(Generic[T]):
    """A coroutine on that thread, for any other. However it ends, `cleanup` is called there."""

    def __init__(
        self, coroutine: Coroutine[Any, Any, T], cleanup: Callable[[], object] = lambda: None
    ) -> None:
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._thread, self._loop, self._cleanup = _thread, _thread.hold(), cleanup
        self._loop.call_soon_threadsafe(self._start, coroutine, context=contextvars.Context())

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(coroutine)
        self._task.add_done_callback(self._end)

    def _end(self, task: "asyncio.Task[T]") -> None:
        try:
            self._cleanup()
        finally:
            self._thread.let_go()
            if task.cancelled():
                self.outcome.set_exception(concurrent.futures.CancelledError())
            elif (error := task.exception()) is not None:
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(task.result())

    def call(self, function: Callable[[], object]) -> None:
        """On the thread, unless the task is over."""
        if self._thread is _thread:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                self._loop.call_soon_threadsafe(lambda: self._task.done() or function())

    def cancel(self) -> None:
        self.call(lambda: self._task.cancel())

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it is over. In a forked child it is."""
        if self._thread is not _thread or asyncio._get_running_loop() is self._loop:
            return True
        return bool(concurrent.futures.wait([self.outcome], seconds).done)


async def end_all(tasks: "list[asyncio.Task[Any]]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
