"""How much of its all_reduce a column layer's backward pass hides. Use one BLAS thread.

    aiocoll run -n 2 benchmarks/overlap.py
    tests/two-hosts $(which mpirun) 1 benchmarks/at-rate 1gbit $(which python) benchmarks/overlap.py

The layer is made as wide as it takes for dW to last about as long as the all_reduce. The pass is
then timed with `async_allreduce` on, with it off, and with no other rank to talk to.
"""

import argparse
import time

import numpy as np

import aiocoll
from aiocoll.parallel import ColumnParallelLinear


async def timed(world, activities, rounds):
    """The seconds that the slowest rank took, by round and by activity."""
    seconds = np.empty((1 + rounds, len(activities)))
    for turn, which in np.ndindex(seconds.shape):
        await world.barrier()
        began = time.perf_counter()
        await activities[which]()
        seconds[turn, which] = time.perf_counter() - began
    return (await world.all_reduce(seconds, "max"))[1:]


async def main(world, options):
    if world.size < 2:
        raise SystemExit("this benchmark needs 2 ranks or more")
    x = np.ones((options.rows, options.features), "float32")
    dx, dy = np.zeros_like(x), np.ones((options.rows, 256), "float32")

    async def reduce():
        await world.all_reduce(dx)

    async def multiply():
        return x.T @ dy

    for _ in range(2):  # A product's time is not quite in proportion to its width.
        reducing, multiplying = np.median(await timed(world, [reduce, multiply], 2), axis=0)
        width = max(1, round(dy.shape[1] * reducing / multiplying))
        dy = np.ones((options.rows, width), "float32")

    def backward(group, **switches):
        weight = np.ones((options.features, width), "float32")
        layer = ColumnParallelLinear(group, weight, gather_output=False, **switches)
        return lambda: layer.backward(x, dy)

    activities = {
        "all_reduce": reduce,
        "dW": multiply,
        "backward, alone": backward(await world.split(world.rank)),
        "backward, async_allreduce off": backward(world, async_allreduce=False),
        "backward, async_allreduce on": backward(world),
    }
    seconds = await timed(world, list(activities.values()), options.rounds)
    if world.rank == 0:
        print(f"dx of {dx.nbytes / 2**20:g} MiB, {width} output features a rank")
        for label, median in zip(activities, np.median(seconds, axis=0), strict=True):
            print(f"{label:32} {median * 1e3:8.1f} ms")
        alone, off, on = seconds[:, 2:].T
        low, median, high = np.percentile((off - on) / (off - alone), [25, 50, 75])
        print(f"hidden: {median:.0%} of the communication (quartiles {low:.0%} and {high:.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--features", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    aiocoll.run(lambda world: main(world, options))
