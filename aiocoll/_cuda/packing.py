"""Between arrays of any strides and the dense bytes that NCCL and memcpy take."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiocoll._arrays import Descriptor
from aiocoll._arrays.dtypes import Dtype
from aiocoll._cuda.seam import CupyArray, Gpu, Stream

_BYTE = np.dtype(np.uint8)


class Scratch:
    """Copies and temporaries of one launch, all on one stream, which must be the current one.

    The pool reuses a temporary only on that stream, so it may be dropped once it is launched.
    """

    def __init__(self, gpu: Gpu, stream: Stream) -> None:
        self.gpu, self.stream = gpu, stream
        self.temporaries: list[Any] = []

    def new(self, nbytes: int) -> int:
        self.temporaries.append(self.gpu.allocate([nbytes], _BYTE, self.stream))
        return int(self.temporaries[-1].data.ptr)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self.gpu.copy(to, source, nbytes, self.stream)

    def dense(self, pointer: int, shape: Sequence[int], dtype: Dtype) -> CupyArray:
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        return self.gpu.array_at(pointer, shape, strides, dtype, self)

    def packed(self, array: Descriptor) -> int:
        """Where the array's elements stand in C order: in the array itself, if it is dense."""
        if array.is_dense:
            return array.address
        pointer = self.new(array.nbytes)
        self.pack(array, pointer)
        return pointer

    def room_for(self, array: Descriptor) -> int:
        """Where to put the array's elements before `unpack`."""
        return array.address if array.is_dense else self.new(array.nbytes)

    def pack(self, array: Descriptor, to: int) -> None:
        self._move(array, to, into_array=False)

    def unpack(self, array: Descriptor, source: int) -> None:
        self._move(array, source, into_array=True)

    def fill(self, array: Descriptor, dense: Descriptor) -> None:
        """From device or pinned memory."""
        room = self.room_for(array)
        self.copy(room, dense.address, array.nbytes)
        self.unpack(array, room)

    def _move(self, array: Descriptor, packed: int, *, into_array: bool) -> None:
        if array.parts is not None:
            for part in array.parts:
                self._move(part, packed, into_array=into_array)
                packed += part.nbytes
        elif not array.nbytes:
            return
        elif array.is_dense:
            ends = (array.address, packed)
            self.copy(*(ends if into_array else ends[::-1]), array.nbytes)
        else:
            # As words, so that four kernels serve every dtype.
            word = math.gcd(8, array.itemsize, array.address, packed, *array.strides)
            shape, dtype = (*array.shape, array.itemsize // word), np.dtype(f"u{word}")
            strided = self.gpu.array_at(array.address, shape, (*array.strides, word), dtype, array)
            views = (strided, self.dense(packed, shape, dtype))
            self.gpu.xp.copyto(*(views if into_array else views[::-1]))
