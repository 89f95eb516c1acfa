"""Many small gradients through GradientBuckets, against one blocking mpi4py Allreduce for each.

    mpirun -n 2 python benchmarks/buckets.py
    tests/two-hosts $(which mpirun) 1 $(which python) benchmarks/buckets.py

Put `benchmarks/at-rate 1gbit` before Python for a slower link.
"""

import argparse
import time

import numpy as np
from mpi4py import MPI

import aiocoll
from aiocoll.parallel import GradientBuckets


async def main(world, options):
    if not 1 < world.size == MPI.COMM_WORLD.size:
        raise SystemExit("start this benchmark with mpirun, on 2 ranks or more")
    gradients = [np.empty(options.bytes // 4, "float32") for _ in range(options.count)]
    sizes = {} if options.bucket_bytes is None else {"bucket_bytes": options.bucket_bytes}
    buckets = GradientBuckets(world, op="sum", **sizes)

    async def blocking():
        for gradient in gradients:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, gradient)

    async def bucketed():
        for gradient in gradients:
            buckets.add(gradient)
        await buckets.flush()

    steps, seconds = [blocking, bucketed], np.empty((options.rounds, 2))
    for turn, which in np.ndindex(seconds.shape):
        for gradient in gradients:
            gradient.fill(1)
        MPI.COMM_WORLD.Barrier()
        began = time.perf_counter()
        await steps[which]()
        seconds[turn, which] = time.perf_counter() - began
        if any((gradient != world.size).any() for gradient in gradients):
            raise SystemExit(f"FAILED: {steps[which].__name__} gave a wrong sum")
    await world.all_reduce(seconds, "max")
    if world.rank == 0:
        each, together = np.median(seconds, axis=0) * 1e3
        low, median, high = np.percentile(seconds[:, 0] / seconds[:, 1], [25, 50, 75])
        print(
            f"{options.count} gradients of {options.bytes} B: Allreduce {each:.2f} ms, "
            f"GradientBuckets {together:.2f} ms, {median:.2f}x (quartiles {low:.2f} and {high:.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--bytes", type=int, default=4096)
    parser.add_argument("--bucket-bytes", type=int)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    aiocoll.run(lambda world: main(world, options))
