"""The thread on which connections are made. It has its own event loop while it has tasks."""

import asyncio
import concurrent.futures
import contextvars
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from aiocoll._os import fork
from aiocoll._os.threads import Housekeeper

T = TypeVar("T")


class _OpenLoop:
    """Closes the loop when the last thread that runs or wakes it lets go.

    Waking writes to a descriptor without the GIL. If the loop closed meanwhile, that byte could go
    to a new connection that has been given the same number.
    """

    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        weakref.finalize(self, self.loop.close).atexit = False

    def run(self) -> None:
        self.loop.run_forever()
        del self  # The traceback of a task's error may keep this frame.


class _Thread:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # A finalizer may end a task.
        self.open: _OpenLoop | None = None
        self.tasks = 0

    def hold(self) -> _OpenLoop:
        with self.lock:
            if self.open is None:
                opened = _OpenLoop()
                Housekeeper(opened.run, "aiocoll connections").start()
                self.open = opened
            self.tasks += 1
            return self.open

    def let_go(self) -> None:
        with self.lock:
            self.tasks -= 1
            if not self.tasks and self.open is not None:
                self.open.loop.stop()
                self.open = None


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
        self._thread, opened, self._cleanup = _thread, _thread.hold(), cleanup
        self._loop, self._open = opened.loop, weakref.ref(opened)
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
        if self._thread is _thread and (opened := self._open()):
            opened.loop.call_soon_threadsafe(lambda: self._task.done() or function())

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
