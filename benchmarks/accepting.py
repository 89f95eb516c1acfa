"""What an `accept` costs the members when nobody waits, against a barrier.

AIOCOLL_TRANSPORT=tcp aiocoll run -n 2 benchmarks/accepting.py
"""

import numpy as np
from overlap import timed

import aiocoll

CALLS, ROUNDS = 200, 21


async def main(world):
    listener = aiocoll.listen("localhost:0", secret="unused") if world.rank == 0 else None

    async def barriers():
        for _ in range(CALLS):
            await world.barrier()

    async def accepts():
        for _ in range(CALLS):
            await world.accept(listener)

    seconds = np.median(await timed(world, [barriers, accepts], ROUNDS), axis=0) / CALLS
    if world.rank == 0:
        print("barrier {:.1f} µs, accept {:.1f} µs".format(*seconds * 1e6))


if __name__ == "__main__":
    aiocoll.run(main)
