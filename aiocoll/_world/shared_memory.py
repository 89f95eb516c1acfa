"""The memory behind `group.empty` and `group.shared`, which the ranks of a host all map.

A peer opens the owner's memory file through /proc. Where it cannot, as across containers with
their own process ids, an array of `empty` works like any other, and `shared` fails.
"""

import contextlib
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from aiocoll._arrays.dtypes import Array, Dtype
from aiocoll._core import native
from aiocoll._os import memory_files, processes

_NAME = "aiocoll-array"
_OFFER_SECONDS = 60.0


class Offer:
    """The file stays open until every neighbour has mapped it."""

    def __init__(
        self, file: int, identity: int, memory: native.SharedMemory, neighbours: int
    ) -> None:
        self._memory, self._neighbours = weakref.ref(memory), neighbours
        self._until = math.inf
        self.address = os.getpid(), file, identity  # For `join`.
        self.close = weakref.finalize(memory, os.close, file)

    def start_clock(self) -> None:
        """The neighbours have the address now. One that cannot map the file never will."""
        self._until = time.monotonic() + _OFFER_SECONDS

    def is_over(self) -> bool:
        memory = self._memory()
        is_taken = memory is None or memory.mapper_count >= self._neighbours
        return is_taken or time.monotonic() > self._until


_offers: list[Offer] = []
_lock = threading.Lock()


def tidy() -> None:
    native.forget_freed_memory()
    if _lock.acquire(blocking=False):
        for offer in [offer for offer in list(_offers) if offer.is_over()]:
            offer.close()
            _offers.remove(offer)
        _lock.release()


def _allocate(nbytes: int, identity: int) -> tuple[int, native.SharedMemory]:
    file = memory_files.create(f"{_NAME}-{identity}")
    try:
        memory_files.reserve(file, native.REGION_OVERHEAD + nbytes)
        return file, native.SharedMemory(file, nbytes, identity)
    except OSError as error:
        os.close(file)
        raise MemoryError(str(error)) from None


def _open(pid: int, file: int, identity: int) -> int | None:
    return memory_files.open_held(pid, file, f"{_NAME}-{identity}", os.O_RDWR)


def join(pid: int, file: int, identity: int, local_rank: int) -> None:
    with contextlib.suppress(OSError):
        if (own := _open(pid, file, identity)) is not None:
            try:
                native.join_memory(own, identity, local_rank, processes.process_identity())
            finally:
                os.close(own)


def offer_array(shape: Sequence[int], dtype: Dtype, neighbours: int) -> tuple[Array, Offer]:
    """A new array, which that many other processes are to map."""
    tidy()
    identity = secrets.randbits(63)
    file, memory = _allocate(max(1, math.prod(shape) * dtype.itemsize), identity)
    _offers.append(offer := Offer(file, identity, memory, neighbours))
    return np.ndarray(shape, dtype, memory), offer  # type: ignore[arg-type]


@contextlib.contextmanager
def zeroed_file(nbytes: int, identity: int) -> Iterator[tuple[int, int]]:
    """Gives the address for `map_array`, which holds until the block ends."""
    file = memory_files.create(f"{_NAME}-{identity}")
    try:
        memory_files.reserve(file, max(1, nbytes))
        yield os.getpid(), file
    finally:
        os.close(file)


def map_array(pid: int, file: int, identity: int, shape: Sequence[int], dtype: Dtype) -> Array:
    """The memory goes when no process has an array of it any more."""
    try:
        own = _open(pid, file, identity)
    except (FileNotFoundError, PermissionError):
        own = None
    if own is None:
        raise OSError(
            f"the memory of process {pid} cannot be opened through /proc. The ranks of a host "
            "must share their process ids and user namespace, as they do in one container"
        )
    try:
        return np.ndarray(shape, dtype, np.asarray(memory_files.Mapping(own)))
    finally:
        os.close(own)
