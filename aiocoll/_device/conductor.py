"""The threads behind device operations. They run while some group has a device side.

The conductor is an event loop of aiocoll's own, on which each operation is a task. It never blocks:
whatever may, from a kernel's first launch to NCCL's set-up, goes to the device's launcher.
"""

import asyncio
import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Self

from aiocoll._core.native import Future
from aiocoll._cuda.seam import Event, Gpu, Stream
from aiocoll._os import fork

_STUCK_SECONDS = 1.0
_SPIN_SECONDS = 0.0002
_POLL_SECONDS = 0.001

_Job = tuple[Callable[[], Any], Future]


class Launcher:
    """Runs blocking calls on one device, one at a time and in the order asked for."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.lock = threading.Lock()  # NCCL allows one thread at a time on a device.
        self._line = asyncio.Lock()
        self._start_thread()

    def _start_thread(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self.thread = threading.Thread(
            target=self._serve, args=[self._jobs], name="aiocoll launcher", daemon=True
        )
        self.thread.start()

    def _serve(self, jobs: "queue.SimpleQueue[_Job | None]") -> None:
        while (item := jobs.get()) is not None:
            job, ending = item
            try:
                self._gpu.adopt_thread()
                ending.finish(job())
            except BaseException as error:
                ending.finish(error=error)
            del item, job, ending  # They hold the user's arrays.

    def stop(self) -> None:
        self._jobs.put(None)

    async def run(self, job: Callable[[], Any]) -> Any:
        """If this is cancelled and the job does not return, its thread is left behind."""
        async with self._line:
            while not self.lock.acquire(blocking=False):
                await asyncio.sleep(_POLL_SECONDS)
            ending = Future()
            try:
                self._jobs.put((job, ending))
                return await ending
            except asyncio.CancelledError:
                with contextlib.suppress(Exception):  # The job's own, or a timeout.
                    await asyncio.wait_for(ending, _STUCK_SECONDS)
                raise
            finally:
                self.lock.release()
                if not ending.is_done:
                    self.stop()
                    with contextlib.suppress(RuntimeError):  # The interpreter is ending.
                        self._start_thread()


class Watcher:
    """Polls events. Callbacks from CUDA would be cheaper, but never come after a CUDA error."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._streams: dict[int, collections.deque[tuple[Event, Future, object]]] = {}
        self._poller: asyncio.Task[None] | None = None
        self._active_at = 0.0

    def watch(self, stream: Stream, event: Event, keep: object) -> Future:
        """`keep` lives until the event has happened, whatever becomes of the one who asks."""
        ending = Future()
        self._streams.setdefault(stream.ptr, collections.deque()).append((event, ending, keep))
        self._active_at = time.monotonic()
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        return ending

    def _look(self, watched: collections.deque[tuple[Event, Future, object]]) -> None:
        """A stream's events happen in order, so only the oldest needs asking."""
        while watched:
            try:
                if not self._gpu.has_happened(watched[0][0]):
                    return
                watched.popleft()[1].finish()
            except RuntimeError as error:
                watched.popleft()[1].finish(error=error)
            self._active_at = time.monotonic()

    async def _poll(self) -> None:
        while self._streams:
            for handle in list(self._streams):
                self._look(self._streams[handle])
                if not self._streams[handle]:
                    del self._streams[handle]
            is_hot = time.monotonic() - self._active_at < _SPIN_SECONDS
            await asyncio.sleep(0 if is_hot or not self._streams else _POLL_SECONDS)


class Place:
    """A place in a line. Leaving early does not let those behind overtake those ahead."""

    def __init__(self, lines: dict[Hashable, "asyncio.Future[None]"], key: Hashable) -> None:
        self._ahead = lines.get(key)
        self._passed = lines[key] = asyncio.get_running_loop().create_future()
        self._has_left = False

        def forget(passed: "asyncio.Future[None]") -> None:
            if lines.get(key) is passed:
                del lines[key]

        self._passed.add_done_callback(forget)

    async def reach(self) -> None:
        if self._ahead is not None:
            await asyncio.shield(self._ahead)

    def leave(self) -> None:
        if not self._has_left:
            self._has_left = True
            if self._ahead is None:
                self._passed.set_result(None)
            else:
                self._ahead.add_done_callback(lambda _ahead: self._passed.set_result(None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.leave()


class Station:
    """What all the groups on one device share."""

    def __init__(self, gpu: Gpu) -> None:
        self.launcher, self.watcher = Launcher(gpu), Watcher(gpu)
        self.shared: dict[type, Any] = {}  # For the transport.
        self._lines: dict[Hashable, asyncio.Future[None]] = {}

    def join_line(self, *key: Hashable) -> Place:
        return Place(self._lines, key)


class Conductor:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self._stations: dict[int, Station] = {}
        self._users = 0
        self._thread = threading.Thread(target=self._run, name="aiocoll conductor", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            self.loop.run_forever()
        for station in self._stations.values():
            station.launcher.stop()
            station.launcher.thread.join(0.1)
            if station.watcher._streams:  # A kernel that never ended may still use those arrays.
                _kept_for_good.append(station.watcher)

    @classmethod
    def join(cls, gpu: Gpu) -> tuple["Conductor", Station]:
        global _current
        with _lock:
            conductor = _current = _current or cls()
            conductor._users += 1
            if gpu.index not in conductor._stations:
                conductor._stations[gpu.index] = Station(gpu)
                conductor.loop.call_soon_threadsafe(gpu.adopt_thread)
            return conductor, conductor._stations[gpu.index]

    def leave(self) -> None:
        global _current
        with _lock:
            self._users -= 1
            if not self._users:
                _current = None
                self.loop.call_soon_threadsafe(self.loop.stop)

    def join_if_idle(self) -> None:
        if not self._users and self._thread is not threading.current_thread():
            self._thread.join(0.5)


@fork.in_child
def _forget_parent() -> Conductor | None:
    global _current, _lock
    inherited, _current, _lock = _current, None, threading.Lock()
    return inherited


_current: Conductor | None = None
_lock = threading.Lock()
_kept_for_good: list[object] = []
