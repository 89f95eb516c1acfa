"""Steps on device arrays: each has a stream, which waits for the events of the steps before it."""

import asyncio
import collections
import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from aiocoll._lowlevel import device_of, seam
from aiocoll.graph._footprints import Span

_STREAMS = 4  # CuPy keeps a pool of memory for each, so they are few and long-lived.


def _torch_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def may_have_devices() -> bool:
    return "cupy" in sys.modules or _torch_cuda() is not None


def gpu_of(spans: Iterable[Span]) -> seam.Gpu | None:
    arrays = (span.array for span in spans if span.array is not None and span.on_device)
    indices = {index for array in arrays if (index := device_of(array)) is not None}
    if len(indices) > 1:
        raise ValueError(f"a run's arrays must be on one device, not on {sorted(indices)}")
    return seam.gpu(indices.pop()) if indices else None


def order_streams(gpu: seam.Gpu, first: seam.Stream, others: Iterable[seam.Stream]) -> None:
    event = gpu.record(first)
    for other in others:
        gpu.order_after(other, event)
    gpu.recycle(event)


class Streams:
    """Those of one graph or replica, made when first needed."""

    def __init__(self) -> None:
        self._by_device: dict[int, list[seam.Stream]] = {}
        self._handed_over = weakref.WeakValueDictionary[int, Any]()

    def hand_over(self, gpu: seam.Gpu, spans: Iterable[Span]) -> None:
        """The caller may drop a result while its own stream still uses it. The memory then goes
        back to one of these streams, which must not reuse it too soon."""
        for array in (span.owner for span in spans if span.on_device):
            if hasattr(array, "record_stream"):
                array.record_stream(_torch_cuda().current_stream(gpu.index))
            elif seam.is_cupy_array(array):
                owner = array if array.base is None else array.base
                if id(owner) not in self._handed_over:
                    self._handed_over[id(owner)] = owner
                    callers = gpu.for_any_thread(gpu.current_stream())
                    weakref.finalize(
                        owner, order_streams, gpu, callers, self.on(gpu)
                    ).atexit = False

    def on(self, gpu: seam.Gpu) -> list[seam.Stream]:
        if gpu.index not in self._by_device:
            self._by_device.setdefault(gpu.index, [gpu.new_stream() for _ in range(_STREAMS)])
        return self._by_device[gpu.index]


class DeviceOrder:
    """For one run. Any thread may call any method."""

    def __init__(self, gpu: seam.Gpu, streams: Streams) -> None:
        self.gpu = gpu
        self._streams = streams.on(gpu)
        self._rotation = itertools.cycle(self._streams)
        self._lock = threading.Lock()
        self._events: dict[int, tuple[seam.Stream, seam.Event]] = {}  # By step.
        self._last_steps: dict[int, int] = {}  # By the stream's handle.
        self._in_use: dict[int, collections.deque[tuple[seam.Event, object]]] = {}  # Likewise.
        self._continued: set[int] = set()
        for stream in self._callers_streams():
            order_streams(gpu, stream, self._streams)

    def _callers_streams(self) -> list[seam.Stream]:
        streams = [self.gpu.current_stream()]
        if (cuda := _torch_cuda()) is not None:
            streams.append(self.gpu.as_stream(cuda.current_stream(self.gpu.index)))
        return streams

    def _adopt_if_worker(self) -> None:
        if asyncio._get_running_loop() is None:  # The loop's thread is the user's.
            self.gpu.adopt_thread()

    def stream_after(self, predecessors: Sequence[int], after_all: bool) -> seam.Stream:
        """A chain stays on its stream. `after_all` adds every step that has been launched."""
        self._adopt_if_worker()
        with self._lock:
            earlier = [index for index in predecessors if index in self._events]
            for index in earlier:
                stream = self._events[index][0]
                if index not in self._continued and any(stream is own for own in self._streams):
                    self._continued.add(index)
                    break
            else:
                stream = next(self._rotation)
            earlier += self._last_steps.values() if after_all else ()
            for other, event in map(self._events.__getitem__, earlier):
                if other is not stream:
                    self.gpu.order_after(stream, event)
        return stream

    @contextlib.contextmanager
    def using(self, stream: seam.Stream) -> Iterator[None]:
        with self.gpu.using(stream), contextlib.ExitStack() as stack:
            if (cuda := _torch_cuda()) is not None:
                stack.enter_context(cuda.stream(cuda.ExternalStream(stream.ptr, self.gpu.index)))
            yield

    def launched(self, index: int, stream: seam.Stream | None, arrays: object) -> None:
        """With no `stream`, it used this thread's. Freed now, `arrays` could be given out again
        on the stream that allocated them, while this one has yet to use them."""
        if stream is None:
            stream, *others = map(self.gpu.for_any_thread, self._callers_streams())
            for other in others:
                order_streams(self.gpu, other, [stream])
        with self._lock:
            event = self.gpu.record(stream)
            self._events[index], self._last_steps[stream.ptr] = (stream, event), index
            self._in_use.setdefault(stream.ptr, collections.deque()).append((event, arrays))
            for in_use in self._in_use.values():
                while in_use and self.gpu.has_happened(in_use[0][0]):
                    in_use.popleft()

    def block(self, stream: seam.Stream) -> None:
        self._adopt_if_worker()
        with self.gpu.using():
            stream.synchronize()

    def finish(self) -> None:
        """Blocks until the device has done all that the steps gave it."""
        for index in self._last_steps.values():
            self.block(self._events[index][0])
        self._in_use.clear()
        for _, event in self._events.values():
            self.gpu.recycle(event)
