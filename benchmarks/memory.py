"""The memory that collectives on dense arrays need, beyond the arrays.

    aiocoll run -n 8 benchmarks/memory.py

A rank's figure is its share of the host's rings, and the most by which its private memory grew,
from before `init`, as sampled every millisecond.
"""

import os
import threading
from pathlib import Path

import numpy as np

from aiocoll import init  # It loads the modules, which are not to be counted.

MIB = 1 << 20


def private_bytes():
    _, resident, shared = map(int, Path("/proc/self/statm").read_text().split()[:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def ring_bytes():
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "aiocoll-rings" in line:
            low, high = (int(address, 16) for address in line.split()[0].split("-"))
            return high - low
    return 0


def main():
    whole_x, whole_out = (np.full(128 * MIB // 4, 0, "float32") for _ in range(2))
    peak = before = private_bytes()
    finished = threading.Event()

    def sample():
        nonlocal peak
        while not finished.wait(0.001):
            peak = max(peak, private_bytes())

    threading.Thread(target=sample, daemon=True).start()
    with init() as world:
        for mib in (1, 16, 128):
            count = mib * MIB // 4 // world.size
            x, out = (a[: count * world.size].reshape(world.size, -1) for a in (whole_x, whole_out))
            world.all_reduce(x)
            world.broadcast(x, 0)
            world.all_gather(x[0], out=out)
            world.reduce_scatter(x, out=out[:1])
            world.all_to_all(x, out=out)
            world.sendrecv(x, (world.rank + 1) % world.size, out, (world.rank - 1) % world.size)
            grown = world.all_reduce(peak - before, "max").result() / MIB
            rings = ring_bytes() / world.size / MIB
            if world.rank == 0:
                print(f"up to {mib:3} MiB: {rings:.1f} MiB of rings + {grown:.1f} MiB private")
    finished.set()


if __name__ == "__main__":
    main()
