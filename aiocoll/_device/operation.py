"""One operation on device arrays: its streams and events, and how its Work waits for it."""

import asyncio
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from aiocoll._arrays import torch_tensors
from aiocoll._core.native import DeviceCall, Future
from aiocoll._cuda import arrays
from aiocoll._cuda.packing import Scratch
from aiocoll._cuda.seam import Event, Stream
from aiocoll._device.communicators import Breakdown, Communicator
from aiocoll._optypes import Kind


class Operation(Future):
    """`handshake` is the engine's part, which matches the call on the host.

    `wait` orders a stream after it. Every other wait lasts until the device is done.
    """

    may_be_unlaunched = True

    def __init__(self, call: DeviceCall, stream: Stream, *, internal: bool = False) -> None:
        """It runs on `stream`, unless the call chose the calculation stream. An internal one
        works on the library's own memory, and may outlast the user's."""
        side = self.side = call.side
        self.gpu, self.call, self.handshake = side.gpu, call, call.handshake
        self.is_internal = internal
        self.calc_stream = self.gpu.for_any_thread(call.stream)
        self.on_calc_stream = call.on_calc_stream and not internal
        self.stream = self.calc_stream if self.on_calc_stream else stream
        # On the calculation stream it has no event, until someone asks when it ends.
        self.is_tracked = not self.on_calc_stream
        self.value = call.value
        self.deadline = call.deadline
        self.instance = ""  # The same on all its ranks.
        self.communicator = Communicator(side, "", [side.rank])
        self.task: asyncio.Task[None] | None = None
        self.launched = Future()
        self.kept: list[object] = []  # Until the device is done.
        self.error_was_seen = False
        self.lock = threading.RLock()
        self._start_event: Event | None = None
        self._end_event: Event | None = None
        self._watched: Future | None = None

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

    def watch(self) -> Future | None:
        """On the conductor. None if there is no event to watch."""
        with self.lock:
            if self._watched is None and (event := self._end_event) is not None:
                self._watched = self.side.station.watcher.watch(self.stream, event, self)
                self._watched.when_done(self.recycle_events)
            return self._watched

    def recycle_events(self) -> None:
        with self.lock:
            for event in (self._start_event, self._end_event):
                if event is not None:
                    self.gpu.recycle(event)
            self._start_event = self._end_event = None

    def finish(self, value: Any = None, error: BaseException | None = None) -> bool:
        self.release_arrays()
        ended = super().finish(self.value, error)
        self.launched.finish()
        return ended

    def release_arrays(self) -> None:
        """Other operations may now be given them."""
        if not self.is_internal:
            self.call.release_arrays()

    # On the user's threads.

    def track(self) -> None:
        with self.lock:
            if self.is_tracked or self.is_done:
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
        self.finish(error=breakdown.error_for(self.handshake, communicator))

    def failure(self) -> BaseException | None:
        """What is known now, which may be before it is over."""
        error, breakdown = self.error, self.communicator.breakdown
        if not self.is_done and breakdown is not None:
            error = breakdown.error_for(self.handshake, self.communicator)
        if error is not None:
            self.error_was_seen = self.communicator.failure_was_seen = True
        return error

    def current_stream(self) -> Stream:
        return arrays.current_stream(self.gpu, self.call.owner)

    def order_before(self, stream: Stream) -> None:
        """All that goes on `stream` from now on follows what has been launched."""
        if self.gpu.for_any_thread(stream).ptr != self.stream.ptr:
            self.track()
            with self.lock:
                if self._end_event is not None:
                    self.gpu.order_after(stream, self._end_event)
        self.release_arrays()

    # What its Work asks.

    def _observe(self) -> None:
        self.observed = True
        if not self.is_done and (group := self.handshake.group)._is_inherited():
            raise group._closed_error()

    def demand(self) -> None:
        self._observe()
        self.track()

    def evaluate(self) -> BaseException | None:
        return self.failure()

    def wait(self, timeout: float | None, stream: Stream = None) -> Any:
        self._observe()
        self.block(timeout, self.launched)
        self.order_before(self.current_stream() if stream is None else stream)
        return self.take()

    def end_call(self) -> None:
        """A synchronous call waits, with the stream that it was given."""
        self.wait(None, self.call.stream)

    def drop(self) -> None:
        handshake = self.handshake
        if sys.is_finalizing() or handshake.group._is_inherited():
            return
        self.withdraw()
        if not self.observed and self.call.op_type.kind is not Kind.SEND:
            handshake.group._warn_unawaited(handshake.call())

    def is_receive(self) -> bool:
        return self.call.op_type.kind is Kind.RECEIVE

    def describe(self) -> str:
        return self.handshake.describe()

    def timed_out(self, seconds: float) -> Exception:
        return self.handshake.timed_out(seconds)

    def is_sync(self) -> bool:
        return self.handshake.is_sync()

    def source(self) -> int | None:
        return self.handshake.source() if self.launched.is_done else None

    def set_site(self, code: CodeType, instruction: int) -> None:
        self.handshake.set_site(code, instruction)

    def setting(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        in_torch = torch_tensors.is_tensor(self.call.owner)
        return functools.partial(arrays.continuing, self.gpu, self.calc_stream, in_torch=in_torch)


class Launched(Operation):
    """One that the call itself has put on the calculation stream.

    Most are never looked at, so it has only `_launch` until another attribute is asked for.
    """

    __slots__ = ("_launch",)
    _launch: tuple[DeviceCall, Communicator, int]  # The number counts the communicator's calls.
    _lock = threading.RLock()
    may_be_unlaunched = False

    def __getattr__(self, name: str) -> Any:
        with self._lock:
            if "side" not in vars(self):
                call, communicator, number = self._launch
                whole = Operation(call, call.stream)
                whole.communicator, whole.instance = communicator, f"unchecked {number}"
                whole.launched.finish()
                self.value = whole.value
                vars(self).update(vars(whole))
        return object.__getattribute__(self, name)
