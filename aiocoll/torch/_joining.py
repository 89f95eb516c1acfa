"""Finding the aiocoll group behind each of torch's."""

import hashlib
import json
import multiprocessing
import os
import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from torch._C._distributed_c10d import Store

import aiocoll
from aiocoll._lowlevel import host_identity, launchers, name_ranks, new_context, subgroup

_FIRST_OWN_TAG = 2**32  # torch's tags are C ints.


def own_launcher() -> launchers.Launcher | None:
    """The launcher of this very process. A child of `mp.spawn` only inherits its variables."""
    return None if multiprocessing.parent_process() else launchers.detect_launcher()


def join_world(store: Store, rank: int, size: int, timeout: timedelta) -> aiocoll.ProcessGroup:
    """By way of the launcher if it started just these ranks, since only that can span hosts."""
    launcher = own_launcher()
    if launcher and launcher.size == size and (launcher.job or launcher.name != launchers.TORCHRUN):
        world = aiocoll.init(timeout=timeout.total_seconds(), sync_op=False)
        if world.all_reduce(rank == world.rank, "min").wait():
            return world
        world.close()  # The program has numbered its ranks in another order.
    return join_at_store(store, rank, size, timeout)


def join_at_store(store: Store, rank: int, size: int, timeout: timedelta) -> aiocoll.ProcessGroup:
    # A store can outlive a group, and torchrun's outlives the processes that it restarts.
    prefix = f"aiocoll/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
    attempt = (store.add(f"{prefix}/arrivals", 1) - 1) // size
    keys = [f"{prefix}/{attempt}/{member}" for member in range(size)]
    store.set(keys[rank], json.dumps([host_identity(), secrets.token_hex(16)]))
    try:
        store.wait(keys, timeout)
    except RuntimeError as error:
        if not (missing := [member for member, key in enumerate(keys) if not store.check([key])]):
            raise
        raise aiocoll.OperationTimeout(
            f"rank {rank} gave up after {timeout.total_seconds():g} s: {name_ranks(missing)} did "
            "not join the process group. Every member must make it",
            missing=missing,
        ) from error
    hosts, names = zip(*(json.loads(store.get(key)) for key in keys), strict=True)
    if far := [member for member, host in enumerate(hosts) if host != hosts[0]]:
        raise aiocoll.CommunicationError(
            f"rank 0 has another host or user than {name_ranks(far)}. Between hosts aiocoll uses "
            'MPI: start the job with mpirun or srun, and call init_process_group("aiocoll")'
        )
    seconds = timeout.total_seconds()
    return aiocoll.init(rendezvous=names[0], rank=rank, size=size, timeout=seconds, sync_op=False)


def join_subgroup(
    world: aiocoll.ProcessGroup, members: Sequence[int], timeout: timedelta
) -> aiocoll.ProcessGroup:
    """`new_group` would need all of the world, but torch calls on only the members.

    So they send each other a random number, and the first member's names the group.
    """
    digest = hashlib.blake2b(repr(list(members)).encode(), digest_size=7).digest()
    tag, seconds = _FIRST_OWN_TAG + int.from_bytes(digest), timeout.total_seconds()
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
