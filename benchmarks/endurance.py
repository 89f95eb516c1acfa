"""Whether memory, descriptors and threads stay flat over 1,000,000 operations and 5,000 groups.

aiocoll run -n 2 benchmarks/endurance.py
"""

import contextlib
import gc
import os
from pathlib import Path

import numpy as np

import aiocoll

ROUNDS, GROUPS_PER_ROUND, CYCLES_PER_GROUP, OPERATIONS_PER_CYCLE = 5, 1000, 25, 8


def resources():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    descriptors, threads = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))
    return f"{resident / 2**20:7.1f} MiB {descriptors:4} descriptors {threads:3} threads"


async def use(group, serial):
    small, large, peer = np.zeros(4), np.zeros(20_000), (group.rank + 1) % group.size
    for cycle in range(CYCLES_PER_GROUP):
        await group.all_reduce(small)
        await group.all_reduce(large[::2], name=f"{serial} {cycle}")
        await group.broadcast(small, 0)
        await group.all_gather_object(cycle)
        group.recv(small, tag=1).cancel()
        await group.sendrecv(large, peer, large, aiocoll.ANY, tag=serial + 2)
        await group.barrier()
    if serial % 10 == 0:
        with contextlib.suppress(aiocoll.MismatchError):
            await group.broadcast(small, group.rank)


async def main(world):
    for round_number in range(1, ROUNDS + 1):
        groups = round_number * GROUPS_PER_ROUND
        for serial in range(groups - GROUPS_PER_ROUND, groups):
            async with await world.split(0) as group:
                await use(group, serial)
        if world.rank == 0:
            operations = groups * CYCLES_PER_GROUP * OPERATIONS_PER_CYCLE
            print(f"{operations:9,} operations {groups:5,} groups: {resources()}", flush=True)


if __name__ == "__main__":
    aiocoll.run(main)
