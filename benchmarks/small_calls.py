"""The time of small calls in this environment, against another build of aiocoll.

    python benchmarks/small_calls.py OTHER_PYTHON

Each build keeps a job of 2 ranks, bound to cores. They take turns of a few milliseconds, so both
meet the same noise. A build's memory layout is luck too, so the jobs are started several times.
"""

import collections
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import aiocoll

JOBS, TURNS, CALLS = 8, 15, 1000


def cases(world):
    peer = 1 - world.rank
    x, y, kib, stack = (np.zeros(shape, "float32") for shape in (2, 2, 256, (2, 2)))
    strided, parts = np.zeros(4, "float32")[::2], [np.zeros(300 + world.rank, "float32")] * 2

    async def round_trip(_):
        if world.rank:
            await world.recv(x, peer)
        await world.send(x, peer)
        if not world.rank:
            await world.recv(x, peer)

    return {
        "all_reduce, 8 B": lambda _: world.all_reduce(x),
        "all_reduce, 1 KiB": lambda _: world.all_reduce(kib),
        "all_reduce, blocking": lambda _: world.all_reduce(x, sync_op=True),
        "all_reduce, strided": lambda _: world.all_reduce(strided),
        "all_reduce, scalar": lambda _: world.all_reduce(1.0),
        "broadcast": lambda index: world.broadcast(x, index % 2),
        "all_gather": lambda _: world.all_gather(x, out=stack),
        "barrier": lambda _: world.barrier(),
        "round trip": round_trip,
        "sendrecv": lambda _: world.sendrecv(x, peer, y, peer),
        "broadcast_object": lambda index: world.broadcast_object({"step": 1}, index % 2),
        "all_gather_object": lambda _: world.all_gather_object({"step": 1}),
        "all_to_all_v, 1 KiB parts": lambda _: world.all_to_all_v(parts),
    }


async def serve(world):
    """Times each case that a line of input names. The first line of output lists them."""
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[world.rank]])
    calls = cases(world)
    if world.rank == 0:
        print(*calls, sep="\t", flush=True)
    while name := await world.broadcast_object(world.rank or sys.stdin.readline().strip(), 0):
        call = calls[name]
        for count in (CALLS // 10, CALLS):  # The first wakes both ranks up.
            began = time.perf_counter()
            for index in range(count):
                await call(index)
        if world.rank == 0:
            print((time.perf_counter() - began) / CALLS * 1e6, flush=True)


def start(python, folder):
    command = [python, "-m", "aiocoll", "run", "-n", "2", os.path.abspath(__file__), "--rank"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, text=True, bufsize=1)


def measure(job, name):
    print(name, file=job.stdin)
    return float(job.stdout.readline())


def main(other):
    times = collections.defaultdict(list)
    for _ in range(JOBS):
        with (
            tempfile.TemporaryDirectory() as empty,  # Or else both would import this checkout.
            start(os.path.abspath(other), empty) as theirs,
            start(sys.executable, empty) as ours,
        ):
            names, _ = (job.stdout.readline().strip().split("\t") for job in (theirs, ours))
            for name in names * TURNS:
                times[name].append((measure(theirs, name), measure(ours, name)))
    print(f"{'microseconds':28}{'other':>8}{'this':>8}{'ratio':>8}")
    for name, pairs in times.items():
        medians = map(statistics.median, zip(*((a, b, b / a) for a, b in pairs), strict=True))
        print(f"{name:28}" + "".join(f"{median:8.2f}" for median in medians))


if __name__ == "__main__":
    aiocoll.run(serve, sync_op=False) if sys.argv[1] == "--rank" else main(sys.argv[1])
