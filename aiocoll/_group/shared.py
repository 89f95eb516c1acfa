"""`group.empty`: arrays in memory that the other ranks of a host map too.

A peer opens the owner's memory file through /proc. Where it cannot, as across containers with
their own process ids, the array works like any other.
"""

import contextlib
import math
import os
import secrets
import threading
import time
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from aiocoll._arrays import dtypes
from aiocoll._arrays.dtypes import Array
from aiocoll._core import native
from aiocoll._optypes import Request
from aiocoll._os import memory_files, processes
from aiocoll._plans.select import plan_for

if TYPE_CHECKING:
    from aiocoll._group.process_group import ProcessGroup

_NAME = "aiocoll-array"
_OFFER_SECONDS = 60.0


class _Offer:
    """The file stays open until every neighbour has mapped it."""

    def __init__(self, file: int, memory: native.SharedMemory, neighbours: int) -> None:
        self._memory, self._neighbours = weakref.ref(memory), neighbours
        self.until = math.inf
        self.close = weakref.finalize(memory, os.close, file)

    def is_over(self) -> bool:
        memory = self._memory()
        is_taken = memory is None or memory.mapper_count >= self._neighbours
        return is_taken or time.monotonic() > self.until


_offers: list[_Offer] = []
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


def _join(pid: int, file: int, identity: int, local_rank: int) -> None:
    path = f"/proc/{pid}/fd/{file}"
    with contextlib.suppress(OSError):
        if os.readlink(path).startswith(f"/memfd:{_NAME}-{identity} "):
            own = os.open(path, os.O_RDWR | os.O_CLOEXEC)
            try:
                native.join_memory(own, identity, local_rank, processes.process_identity())
            finally:
                os.close(own)


def request_array(group: "ProcessGroup", shape: Any, dtype: Any) -> Request:
    model = np.broadcast_to(np.empty((), np.dtype(dtype).base), shape)
    shape, dtype = model.shape + np.dtype(dtype).shape, model.dtype
    dtypes.describe(dtype)
    tidy()
    hosts = [group._runtime.network.hosts[peer] for peer in group._members]
    neighbours = [member for member, host in enumerate(hosts) if host == hosts[group.rank]]
    identity = secrets.randbits(63)
    file, memory = _allocate(max(1, math.prod(shape) * dtype.itemsize), identity)
    _offers.append(offer := _Offer(file, memory, len(neighbours) - 1))
    array: Array = np.ndarray(shape, dtype, memory)  # type: ignore[arg-type]
    table = np.empty((group.size, 3), np.int64)

    def finish(_payloads: object) -> Array:
        offer.until = time.monotonic() + _OFFER_SECONDS
        for member in neighbours:
            if member != group.rank:
                _join(*table[member].tolist(), local_rank=neighbours.index(group.rank))  # type: ignore[misc]
        return array

    own = np.array([os.getpid(), file, identity], np.int64)
    return Request("", None, [own], [table], plan_for("all_gather", group._topology), finish)
