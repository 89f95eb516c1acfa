"""Copies a reader's items to a GPU, through pinned memory and on a stream of their own."""

import copy
from typing import Any

import numpy as np

from aiocoll._lowlevel import parse_device, seam
from aiocoll.graph._devices import order_streams


class Uploader:
    def __init__(self, device: Any) -> None:
        index = parse_device(device)
        self._gpu = seam.current_gpu() if index is None else seam.gpu(index)
        self._stream = self._gpu.new_stream()
        self.note_consumer()

    def note_consumer(self) -> None:
        """Arrays come from the pool of this thread's stream, so it may drop them at any time."""
        self._consumer = self._gpu.for_any_thread(self._gpu.current_stream())

    def upload(self, item: Any) -> Any:
        """Blocks until the copy is whole, so that any stream may use it."""
        self._gpu.adopt_thread()  # It runs on the reader's own.
        staged: list[Any] = []
        try:
            return self._convert(item, staged)
        finally:
            with self._gpu.using():
                self._stream.synchronize()

    def _convert(self, item: Any, staged: list[Any]) -> Any:
        if isinstance(item, np.ndarray) and item.dtype.kind in "biufc":
            return self._copy(item, staged)
        if isinstance(item, dict):
            converted = copy.copy(item)
            for key, value in item.items():
                converted[key] = self._convert(value, staged)
            return converted
        if isinstance(item, list | tuple):
            make = getattr(type(item), "_make", type(item))  # A named tuple has the first.
            return make([self._convert(each, staged) for each in item])
        return item

    def _copy(self, array: Any, staged: list[Any]) -> Any:
        gpu, dtype = self._gpu, array.dtype.newbyteorder("=")
        pinned = gpu.allocate_pinned(array.shape, dtype)
        pinned[...] = array
        consumer = self._consumer
        target = gpu.allocate(array.shape, dtype, consumer)
        staged += [pinned, target]
        # That may be the memory of an earlier item, dropped while its kernels are still queued.
        order_streams(gpu, consumer, [self._stream])
        gpu.copy(target.data.ptr, pinned.ctypes.data, pinned.nbytes, self._stream)
        return target
