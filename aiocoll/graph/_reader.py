"""BufferedReader: reads a source ahead of its consumers, off the event loop."""

import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

from aiocoll.graph._steps import parse_count
from aiocoll.graph._uploads import Uploader

T = TypeVar("T")


class _Reading(NamedTuple):
    item: Any = None
    error: BaseException | None = None
    is_last: bool = False  # There is no item, and none will follow.


_END = _Reading(is_last=True)


class _Source:
    """Reads happen one at a time, in the order in which they were asked for."""

    def __init__(
        self, source: Iterable[Any] | AsyncIterable[Any], uploader: Uploader | None
    ) -> None:
        self.is_async = isinstance(source, AsyncIterable)
        self.has_ended = False
        # One thread, as a source such as a database cursor may be tied to it.
        self.pool = concurrent.futures.ThreadPoolExecutor(1, "aiocoll reader")
        self._has_thread = False
        self._source: Any = source
        self._uploader = uploader
        self._iterator: Any = None
        self._context = contextvars.copy_context()
        self._in_order = asyncio.Lock()

    def start_reading(self) -> "concurrent.futures.Future[_Reading] | asyncio.Task[_Reading]":
        if self.is_async:
            return asyncio.create_task(self._read_async(), context=self._context)
        if not self._has_thread:  # If none can start, the pool raises, and yet keeps the job.
            self.pool.submit(int)
            self._has_thread = True
        return self.pool.submit(self._context.run, self._read)

    def _read(self) -> _Reading:
        if self.has_ended:
            return _END
        try:
            if self._iterator is None:
                self._iterator = iter(self._source)
            item = next(self._iterator)
            return _Reading(item if self._uploader is None else self._uploader.upload(item))
        except BaseException as error:
            return self._end(None if isinstance(error, StopIteration) else error)

    async def _read_async(self) -> _Reading:
        async with self._in_order:
            if self.has_ended:
                return _END
            try:
                if self._iterator is None:
                    self._iterator = aiter(self._source)
                item = await anext(self._iterator)
                if self._uploader is not None:
                    item = await asyncio.wrap_future(self.pool.submit(self._uploader.upload, item))
                return _Reading(item)
            except asyncio.CancelledError as cancellation:
                if self.has_ended:  # The reader is being closed.
                    raise
                # A consumer would take it for its own cancellation.
                failure = RuntimeError("the reader's source was cancelled before its end")
                failure.__cause__ = cancellation
                return self._end(failure)
            except Exception as error:
                return self._end(None if isinstance(error, StopAsyncIteration) else error)

    def _end(self, error: BaseException | None) -> _Reading:
        self.has_ended = True
        return _Reading(None, error, True)


class BufferedReader(Generic[T]):
    """Gives the items of `source` in order, and keeps up to `size` of them read ahead.

    The source is a plain iterable or an async one. Its error is raised after the items before it.
    With `device`, the NumPy arrays in each item are copied to that GPU, on a stream of the reader's
    own. Several tasks, or several threads, may share a reader, and a cancelled wait loses no item.
    """

    __module__ = "aiocoll.graph"

    def __init__(
        self, source: Iterable[T] | AsyncIterable[T], size: int, *, device: Any = None
    ) -> None:
        if not isinstance(source, Iterable | AsyncIterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"expected an iterable or an async one, not {type(source).__name__}")
        self._size = parse_count(size, "size")
        self._uploader = None if device is None else Uploader(device)
        self._source = _Source(source, self._uploader)
        self._readings: collections.deque[Any] = collections.deque()  # Futures, oldest first.
        self._is_over = False
        self._one_thread_at_a_time = threading.Lock()

    def _read_ahead(self, count: int) -> None:
        while len(self._readings) < count and not self._is_over:
            self._readings.append(self._source.start_reading())

    def _take(self) -> _Reading:
        reading: _Reading = self._readings[0].result()  # An interrupted wait loses nothing.
        self._readings.popleft()
        if reading.is_last:
            self._stop()
            self._source.pool.shutdown()  # It has nothing left to do.
        self._read_ahead(self._size)
        if reading.error is not None:
            raise reading.error
        if self._uploader is not None and not reading.is_last:
            self._uploader.note_consumer()
        return reading

    def _stop(self) -> list[Any]:
        self._is_over = self._source.has_ended = True
        readings = list(self._readings)
        self._readings.clear()
        for future in readings:
            future.cancel()
        return readings

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        while not self._is_over:
            self._read_ahead(max(1, self._size))
            if not self._readings[0].done():
                await asyncio.wait([asyncio.wrap_future(self._readings[0])])
            elif not (reading := self._take()).is_last:
                item: T = reading.item
                return item
        raise StopAsyncIteration

    def __iter__(self) -> Iterator[T]:
        self._require_plain_source()
        return self

    def __next__(self) -> T:
        self._require_plain_source()
        with self._one_thread_at_a_time:
            self._read_ahead(self._size)
            if not self._is_over and not (reading := self._take()).is_last:
                item: T = reading.item
                return item
        raise StopIteration

    def _require_plain_source(self) -> None:
        if self._source.is_async:
            raise TypeError("this reader's source is asynchronous; use async for and async with")

    def close(self) -> None:
        """Drop what was read ahead, wait for a read that has begun, and end the thread."""
        self._require_plain_source()
        with self._one_thread_at_a_time:
            self._stop()
        self._source.pool.shutdown()

    async def aclose(self) -> None:
        """`close` without blocking the loop. An asynchronous source's read is cancelled."""
        pool, pending = self._source.pool, self._stop()
        with contextlib.suppress(RuntimeError):  # It has been shut down already.
            if self._source.is_async and self._uploader is not None:
                pending.append(pool.submit(int))  # It follows a copy whose task was cancelled.
        pool.shutdown(wait=False)
        if pending := [asyncio.wrap_future(future) for future in pending if not future.done()]:
            await asyncio.wait(pending)
        pool.shutdown()

    def __enter__(self) -> Self:
        self._require_plain_source()
        self._read_ahead(self._size)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._read_ahead(self._size)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def on_demand(source: Iterable[T] | AsyncIterable[T]) -> BufferedReader[T]:
    """A reader that takes from `source` only what it is asked for."""
    if isinstance(source, BufferedReader):
        return source
    reader = BufferedReader(source, 1)
    reader._size = 0
    return reader
