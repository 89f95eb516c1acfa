"""One operation on device arrays: its streams and events, and how it ends."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from aiocoll._core.native import DeviceCall
from aiocoll._core.promises import Ending, Latch
from aiocoll._cuda import arrays as shadows
from aiocoll._cuda.packing import Scratch
from aiocoll._cuda.seam import Event, Stream
from aiocoll._device.communicators import Breakdown, Communicator


class Operation(Ending):
    """`handshake` is the engine's part, which matches the call on the host."""

    def __init__(self, call: DeviceCall, stream: Stream, *, internal: bool = False) -> None:
        """It runs on `stream`, unless the call chose the calculation stream. An internal one
        works on the library's own memory, and may outlast the user's."""
        super().__init__()
        side = self.side = call.side
        self.gpu, self.call, self.handshake = side.gpu, call, call.work
        self.is_internal = internal
        self.calc_stream = self.gpu.for_any_thread(call.stream)
        self.on_calc_stream = call.on_calc_stream and not internal
        self.stream = self.calc_stream if self.on_calc_stream else stream
        # On the calculation stream it has no event, until someone asks when it ends.
        self.is_tracked = not self.on_calc_stream
        self.result: Any = call.value
        self.deadline = call.deadline
        self.instance = ""  # The same on all its ranks.
        self.communicator = Communicator(side, "", [side.rank])
        self.task: asyncio.Task[None] | None = None
        self.launched = Latch()
        self.kept: list[object] = []  # Until the device is done.
        self.error_was_seen = False
        self.lock = threading.RLock()
        self._start_event: Event | None = None
        self._end_event: Event | None = None
        self._watched: Ending | None = None

    def follow_calculation(self) -> None:
        """It will run after all that is on the calculation stream now."""
        if not self.on_calc_stream:
            event, self._start_event = self._start_event, self.gpu.record(self.calc_stream)
            if event is not None:
                self.gpu.recycle(event)

    def calculation_is_done(self) -> bool:
        with self.lock, contextlib.suppress(RuntimeError):  # A CUDA error.
            return self._start_event is None or self.gpu.has_happened(self._start_event)
        return False

    @contextlib.contextmanager
    def launching(self) -> Iterator[Scratch]:
        """On the launcher's thread."""
        with self.gpu.using(self.stream):
            try:
                if self._start_event is not None:
                    self.gpu.order_after(self.stream, self._start_event)
                yield Scratch(self.gpu, self.stream)
            finally:
                if self.is_tracked:
                    self._mark_end()

    def _mark_end(self) -> None:
        event = self.gpu.record(self.stream)
        with self.lock:
            self._end_event, self._watched = event, None

    def watch(self) -> Ending | None:
        """On the conductor. None if there is no event to watch."""
        with self.lock:
            if self._watched is None and (event := self._end_event) is not None:
                self._watched = self.side.station.watcher.watch(self.stream, event, self)
                self._watched.over.when_open(self.recycle_events)
            return self._watched

    def recycle_events(self) -> None:
        with self.lock:
            for event in (self._start_event, self._end_event):
                if event is not None:
                    self.gpu.recycle(event)
            self._start_event = self._end_event = None

    def end(self, value: Any = None, error: BaseException | None = None) -> bool:
        self.release_arrays()
        ended = super().end(value, error)
        self.launched.open()
        return ended

    def release_arrays(self) -> None:
        """Other operations may now be given them."""
        if not self.is_internal:
            self.call.release_arrays()

    # For DeviceWork, on the user's threads.

    def track(self) -> None:
        with self.lock:
            if self.is_tracked or self.over.is_open:
                return
            try:
                if not (is_captured := self.stream.is_capturing()):
                    self._mark_end()
            except RuntimeError as error:  # CUDA's.
                self.fail(error)
                return
            if is_captured:
                raise RuntimeError("a captured operation does not run, so it cannot be waited for")
            self.is_tracked = True
        self.side.track_late(self)

    def fail(self, cause: Exception) -> None:
        """With a fault that was met outside the conductor."""
        communicator = self.communicator
        breakdown = communicator.breakdown or Breakdown.of(cause, self.side.rank)
        self.side.call_soon(lambda: communicator.break_down(breakdown))
        self.end(error=breakdown.error_for(self.handshake, communicator))

    def failure(self) -> BaseException | None:
        """What is known now, which may be before it is over."""
        error, breakdown = self.error, self.communicator.breakdown
        if not self.over.is_open and breakdown is not None:
            error = breakdown.error_for(self.handshake, self.communicator)
        if error is not None:
            self.error_was_seen = self.communicator.failure_was_seen = True
        return error

    def current_stream(self) -> Stream:
        return shadows.current_stream(self.gpu, self.call.owner)

    def order_before(self, stream: Stream) -> None:
        """All that goes on `stream` from now on follows what has been launched."""
        if self.gpu.for_any_thread(stream).ptr != self.stream.ptr:
            self.track()
            with self.lock:
                if self._end_event is not None:
                    self.gpu.order_after(stream, self._end_event)
        self.release_arrays()

    def consume(self) -> None:
        """A wait returns."""

    def withdraw(self) -> bool:
        return False
