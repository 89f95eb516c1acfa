"""How much of an all_reduce goes on while its caller computes, and makes no call to help it.

tests/two-hosts $(which mpirun) 1 benchmarks/at-rate 1gbit $(which python) benchmarks/background.py
"""

import time

import numpy as np
from overlap import timed

import aiocoll

NBYTES, ROUNDS = 16 << 20, 9
MATRIX = np.ones((256, 256), "float32")
COMPUTATIONS = {"NumPy": lambda: MATRIX @ MATRIX, "pure Python": lambda: sum(range(20_000))}


async def hidden_share(world, x, step):
    async def communicate():
        await world.all_reduce(x)

    async def compute():
        for _ in range(steps):
            step()

    async def both():
        work = world.all_reduce(x)
        await compute()
        await work

    steps, began = 100, time.perf_counter()
    await compute()
    seconds_a_step = await world.all_reduce((time.perf_counter() - began) / steps, "max")
    steps = round(np.median(await timed(world, [communicate], 3)) / seconds_a_step)
    sending, computing, together = (await timed(world, [communicate, compute, both], ROUNDS)).T
    hidden = np.median((sending + computing - together) / np.minimum(sending, computing))
    times = (f"{1000 * np.median(each):.0f} ms" for each in (sending, computing, together))
    return "all_reduce {}, computation {}, together {}".format(*times) + f": {hidden:.0%} hidden"


async def main(world):
    x = np.full(NBYTES // 4, 0, "float32")
    for name, step in COMPUTATIONS.items():
        report = await hidden_share(world, x, step)
        if world.rank == 0:
            print(f"{name}: {report}")


if __name__ == "__main__":
    aiocoll.run(main)
