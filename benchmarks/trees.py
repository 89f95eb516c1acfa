"""Trees of arrays, and objects that hold tensors or are reduced.

    mpirun -n 2 python benchmarks/trees.py

The rows with a state_dict need torch. Times are the slower rank's, as medians of turns.
"""

import asyncio
import functools
import gc
import importlib.util
import itertools
import operator
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import aiocoll

MIB = 1 << 20


async def in_turns(world, steps, turns, repeats=1):
    """Seconds for each step."""
    seconds = np.empty((turns + 1, len(steps)))
    for turn, which in np.ndindex(seconds.shape):
        await world.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            await steps[which]()
        seconds[turn, which] = (time.perf_counter() - began) / repeats
    return np.median((await world.all_reduce(seconds, "max"))[1:], axis=0)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


async def watched(world, step):
    """For each rank: the growth of its peak memory in MiB, and a 1 ms timer's longest gap in ms."""
    gaps = []

    async def tick():
        while True:
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            gaps.append(time.perf_counter() - began)

    gc.collect()  # After torch's import a full collection is due, and takes over 100 ms.
    await world.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, ticker = resident("VmRSS"), asyncio.create_task(tick())
    await asyncio.sleep(0.01)
    result = await step()
    await asyncio.sleep(0.01)
    ticker.cancel()
    figures = np.array([(resident("VmHWM") - before) / MIB, max(gaps) * 1e3])
    return result, await world.all_gather(figures)


def new_tree(count, length, prefix="layer"):
    return {f"{prefix}.{index}.weight": np.zeros(length, "float32") for index in range(count)}


async def small_leaves(world):
    tree = new_tree(200, 1024)
    # A group remembers the last few trees. These have the same arrays, but too many sets of keys.
    others = [dict(zip(new_tree(200, 0, n), tree.values(), strict=True)) for n in range(20)]
    renamed = itertools.cycle(others)

    async def each():
        for array in tree.values():
            await world.all_reduce(array)

    steps = [each, lambda: world.all_reduce(tree), lambda: world.all_reduce(next(renamed))]
    apart, again, new = await in_turns(world, steps, 40, 20) * 1e6
    yield (
        f"all_reduce of 200 arrays of 4 KiB: {apart:.0f} µs one by one; as a dict {again:.0f} µs "
        f"({apart / again:.2f}x), or {new:.0f} µs ({apart / new:.2f}x) if that is new"
    )


async def many_leaves(world):
    for count in 1000, 10_000, 100_000:
        trees = [new_tree(count, 16, prefix) for prefix in range(6)]
        (new,) = await in_turns(world, [lambda left=trees: world.all_reduce(left.pop())], 4)
        (again,) = await in_turns(world, [functools.partial(world.all_reduce, trees[0])], 9)
        yield (
            f"all_reduce of {count:,} arrays of 64 B: {again / count * 1e6:.2f} µs a leaf, or "
            f"{new / count * 1e6:.2f} µs if the dict is new"
        )


def state_dict(value):
    """303 MiB in 188 tensors, half of them small."""
    import torch

    shapes = {"weight": (1024, 824), "bias": (1024,)}
    return {
        f"layer.{index}.{name}": torch.full(shape, float(value))
        for index in range(94)
        for name, shape in shapes.items()
    }


def require_ones(weights):
    if not all(bool((tensor == 1).all()) for tensor in weights.values()):
        raise SystemExit("FAILED: the weights did not arrive")


async def weights_as_a_tree(world):
    weights = state_dict(world.rank == 0)
    whole = np.ones(sum(tensor.numel() for tensor in weights.values()), "float32")
    steps = [lambda: world.broadcast(weights, 0), lambda: world.broadcast(whole, 0)]
    _, figures = await watched(world, steps[0])
    require_ones(weights)
    tree, array = await in_turns(world, steps, 15)
    memory, gap = figures.max(axis=0)
    yield (
        f"broadcast of a state_dict of {whole.nbytes / MIB:.0f} MiB: {tree * 1e3:.1f} ms, "
        f"{tree / array:.2f} times one array; {memory:.1f} MiB more; longest gap {gap:.1f} ms"
    )


async def weights_as_an_object(world):
    importlib.import_module("torch")  # Or else unpickling would.
    weights = state_dict(1) if world.rank == 0 else None
    weights, figures = await watched(world, lambda: world.broadcast_object(weights, 0))
    require_ones(weights)
    yield (
        f"broadcast_object of it: {figures[0, 0]:.1f} MiB more on the sender, {figures[1, 0]:.1f} "
        f"on a receiver; longest gap {figures[:, 1].max():.1f} ms"
    )


async def small_objects(world):
    own = (0.5 * world.rank, world.rank)
    for name, fn, op in ("min", min, MPI.MIN), ("add", operator.add, MPI.SUM):

        async def ours(fn=fn):
            await world.all_reduce_object(own, fn)

        async def theirs(op=op):
            MPI.COMM_WORLD.allreduce(own, op)

        mine, mpi = await in_turns(world, [ours, theirs], 30, 500)
        yield (
            f"all_reduce_object of a pair by {name}: {mine * 1e6:.1f} µs, comm.allreduce "
            f"{mpi * 1e6:.1f} µs: {mpi / mine:.2f}x"
        )


async def main(world):
    if not 1 < world.size == MPI.COMM_WORLD.size:
        raise SystemExit("start this benchmark with mpirun, on 2 ranks or more")
    cases = [small_leaves, many_leaves, small_objects]
    if importlib.util.find_spec("torch"):
        cases += [weights_as_a_tree, weights_as_an_object]
    for case in cases:
        if case.__name__ in (sys.argv[1:] or [case.__name__]):
            async for line in case(world):
                if world.rank == 0:
                    print(line, flush=True)


if __name__ == "__main__":
    aiocoll.run(main)
