"""What NCCL's communicators cost a group: time, device memory and threads, on rank 0.

    aiocoll run -n 2 benchmarks/communicators.py

A group makes them at its first collective and first messages. The first group also pays for NCCL's
own start. Where ranks share a GPU, the memory is that of all of them.
"""

import contextlib
import os
import time

import cupy

import aiocoll

GROUPS = 3


@contextlib.contextmanager
def measured(world, label):
    def usage():
        world.barrier()
        return cupy.cuda.runtime.memGetInfo()[0], len(os.listdir("/proc/self/task"))

    free_before, threads_before = usage()
    started = time.perf_counter()
    yield
    seconds = time.perf_counter() - started
    free, threads = usage()
    if world.rank == 0:
        mebibytes, more = (free_before - free) / 2**20, threads - threads_before
        print(f"{label:32}{seconds * 1e3:10.1f} ms{mebibytes:+10.0f} MiB{more:+5} threads")


def main():
    with aiocoll.init("nccl") as world, world.device:
        x, out = cupy.ones(4), cupy.zeros(4)
        after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
        for number in range(1, GROUPS + 1):
            group = world.split(0).result()
            for which in "first", "second":
                with measured(world, f"group {number}, {which} all_reduce"):
                    group.all_reduce(x).synchronize()
                with measured(world, f"group {number}, {which} ring shift"):
                    group.sendrecv(x, after, out, before).synchronize()
            with measured(world, f"group {number}, close"):
                group.close()


if __name__ == "__main__":
    main()
