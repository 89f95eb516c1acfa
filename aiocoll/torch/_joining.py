"""Finding the aiocoll group behind each of torch's."""

import hashlib
import multiprocessing
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from torch._C._distributed_c10d import Store

import aiocoll
from aiocoll import _lowlevel
from aiocoll._lowlevel import launchers, new_context, place, subgroup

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
    """By way of the launcher if it started just these ranks, since only that can use MPI."""
    if (launcher := own_launcher()) is None:
        _refuse_inherited(rank, size)
    elif launcher.job or launcher.can_start_mpi:
        if size == launcher.size or (not launcher.size and size == _lowlevel.mpi_world_size() > 1):
            if (world := _join_by_launcher(rank, size, timeout)) is not None:
                return world
        elif launcher.size is None:
            return join_at_store(store, rank, size, timeout, may_be_launched=True)
    return join_at_store(store, rank, size, timeout)


def join_at_store(
    store: Store, rank: int, size: int, timeout: timedelta, *, may_be_launched: bool = False
) -> aiocoll.ProcessGroup:
    """`may_be_launched`: these may be all the ranks of a launcher that gives no size."""
    seconds = timeout.total_seconds()
    try:
        if may_be_launched:  # Between hosts MPI is better than TCP.
            deadline = _lowlevel.Deadline(seconds, rank, f"torch gave it a world size of {size}.")
            hosts = _lowlevel.hosts_at_store(store, rank, size, deadline)
            if len(set(hosts)) > 1 and (world := _join_by_launcher(rank, size, timeout)):
                return world
        return aiocoll.init(store=store, rank=rank, size=size, timeout=seconds, sync_op=False)
    except aiocoll.OperationTimeout as error:
        error.add_note("Every member must make the process group.")
        raise


def join_subgroup(
    parent: aiocoll.ProcessGroup, members: Sequence[int], timeout: timedelta
) -> aiocoll.ProcessGroup:
    """`new_group` would need all of the parent, but torch calls on only the members.

    So they send each other a random number, and the first member's names the group.
    """
    digest = hashlib.blake2b(repr(list(members)).encode(), digest_size=7).digest()
    tag = _lowlevel.OwnTag(_FIRST_OWN_TAG + int.from_bytes(digest))
    seconds = timeout.total_seconds()
    own, numbers = np.array([new_context()]), np.empty((len(members), 1), np.int64)
    sends = [parent.send(own, member, tag, timeout=seconds) for member in members]
    receives = [
        parent.recv(number, member, tag, timeout=seconds)
        for number, member in zip(numbers, members, strict=True)
    ]
    exchange: aiocoll.Work[Any] = aiocoll.Work.all([*receives, *sends])
    try:
        exchange.wait()
    except BaseException as error:
        exchange.cancel()
        error.add_note(f"This was in new_group({list(members)}), which every member must call.")
        raise
    return subgroup(parent, int(numbers[0, 0]), members)
