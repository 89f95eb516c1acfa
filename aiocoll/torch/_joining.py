"""Finding the aiocoll group behind each of torch's."""

import hashlib
import multiprocessing
import os
import secrets
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from torch._C._distributed_c10d import Store

import aiocoll
from aiocoll import _lowlevel
from aiocoll._lowlevel import host_identity, launchers, name_ranks, new_context, place, subgroup

_FIRST_OWN_TAG = 2**32  # torch's tags are C ints.


def own_launcher() -> launchers.Launcher | None:
    """The launcher of this very process. A child of `mp.spawn` only inherits its variables.

    With no more than RANK and WORLD_SIZE, torch's own way to meet is the better one.
    """
    launcher = None if multiprocessing.parent_process() else place.own_launcher()
    return None if launcher is None or launcher.name == launchers.BY_VARIABLES else launcher


def _join_by_launcher(rank: int, size: int, timeout: timedelta) -> aiocoll.ProcessGroup | None:
    world = aiocoll.init(timeout=timeout.total_seconds(), sync_op=False)
    if world.all_reduce((rank, size) == (world.rank, world.size), "min").wait():
        return world
    world.close()  # The program has numbered its ranks in another order.
    return None


def _refuse_inherited(rank: int, size: int) -> None:
    launcher = None if multiprocessing.parent_process() else launchers.detect_launcher()
    is_same = launcher is not None and (launcher.rank, launcher.size) == (rank, size)
    if launcher and is_same and size > 1 and place.is_taken(launcher):
        raise place.not_the_rank(launcher)


def join_world(store: Store, rank: int, size: int, timeout: timedelta) -> aiocoll.ProcessGroup:
    """By way of the launcher if it started just these ranks, since only that can span hosts."""
    if (launcher := own_launcher()) is None:
        _refuse_inherited(rank, size)
    elif launcher.job or launcher.can_start_mpi:
        if size == launcher.size or (not launcher.size and size == _lowlevel.mpi_world_size() > 1):
            if (world := _join_by_launcher(rank, size, timeout)) is not None:
                return world
        elif launcher.size is None:
            return join_at_store(store, rank, size, timeout, may_be_launched=True)
    return join_at_store(store, rank, size, timeout)


class _TorchStore(_lowlevel.Store):
    is_shared = True

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix, self._pause = store, prefix, 0.001

    def set(self, key: str, value: str) -> None:
        self._store.set(self._prefix + key, value)

    def get(self, key: str) -> str | None:
        key = self._prefix + key
        return self._store.get(key).decode() if self._store.check([key]) else None

    def wait(self, seconds: float) -> None:
        """torch's own wait needs the keys, and logs each time that it runs out."""
        self._pause = min(1.5 * self._pause, seconds)
        time.sleep(self._pause)


def join_at_store(
    store: Store, rank: int, size: int, timeout: timedelta, *, may_be_launched: bool = False
) -> aiocoll.ProcessGroup:
    """`may_be_launched`: these may be all the ranks of a launcher that gives no size."""
    # A store can outlive a group, and torchrun's outlives the processes that it restarts.
    prefix = f"aiocoll/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
    attempt = (store.add(f"{prefix}/arrivals", 1) - 1) // size
    adapter, seconds = _TorchStore(store, f"{prefix}/{attempt}/"), timeout.total_seconds()
    try:
        deadline = _lowlevel.Deadline(seconds, rank, f"torch gave it a world size of {size}.")
        bootstrap = _lowlevel.StoreBootstrap(adapter, rank, size, deadline)
        told = bootstrap.all_gather([host_identity(), secrets.token_hex(16)])
    except aiocoll.OperationTimeout as error:
        error.add_note("Every member must make the process group.")
        raise
    hosts, names = zip(*told, strict=True)
    if far := [member for member, host in enumerate(hosts) if host != hosts[0]]:
        if may_be_launched and (world := _join_by_launcher(rank, size, timeout)) is not None:
            return world
        raise aiocoll.CommunicationError(
            f"rank 0 has another host or user than {name_ranks(far)}: ranks 0 and {far[0]} "
            f"{_lowlevel.host_difference(hosts[0], hosts[far[0]])}. Between hosts aiocoll uses "
            'MPI: start the job with mpirun or srun, and call init_process_group("aiocoll")'
        )
    # The rest goes through a local store, which unlike torch's tells when a rank has died.
    return aiocoll.init(rendezvous=names[0], rank=rank, size=size, timeout=seconds, sync_op=False)


def join_subgroup(
    world: aiocoll.ProcessGroup, members: Sequence[int], timeout: timedelta
) -> aiocoll.ProcessGroup:
    """`new_group` would need all of the world, but torch calls on only the members.

    So they send each other a random number, and the first member's names the group.
    """
    digest = hashlib.blake2b(repr(list(members)).encode(), digest_size=7).digest()
    tag = _lowlevel.OwnTag(_FIRST_OWN_TAG + int.from_bytes(digest))
    seconds = timeout.total_seconds()
    own, numbers = np.array([new_context()]), np.empty((len(members), 1), np.int64)
    sends = [world.send(own, member, tag, timeout=seconds) for member in members]
    receives = [
        world.recv(number, member, tag, timeout=seconds)
        for number, member in zip(numbers, members, strict=True)
    ]
    exchange: aiocoll.Work[Any] = aiocoll.Work.all([*receives, *sends])
    try:
        exchange.wait()
    except BaseException as error:
        exchange.cancel()
        error.add_note(f"This was in new_group({list(members)}), which every member must call.")
        raise
    return subgroup(world, int(numbers[0, 0]), members)
