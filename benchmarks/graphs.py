"""What a step of a graph costs, how replicas scale, and whether continuations overlap.

OPENBLAS_NUM_THREADS=1 python benchmarks/graphs.py [steps] [replicas] [then]
"""

import argparse
import asyncio
import contextlib
import statistics
import time

import numpy as np

import aiocoll
from aiocoll.graph import AsyncExecutor, EndOfData, Graph

SIZES = (10, 100, 1_000, 10_000, 100_000)
STEPS_PER_FIGURE = 10_000  # Small graphs are run until they add up to this.
ROUNDS = 5


def nothing(*_):
    pass


def chain(count):
    graph = Graph()
    for _ in range(count):
        graph.add(abs, reads="x", writes="x")
    return graph, {"x": 1}


def fan(count):
    graph = Graph()
    for index in range(count):
        graph.add(abs, reads="x", writes=f"y{index}")
    return graph, {"x": 1}


def chain_of_views(count):
    """Each pair makes a view, changes it, and so holds up the next pair through memory alone."""
    graph = Graph()
    for index in range(count // 2):
        graph.add(np.ndarray.view, reads="x", writes=f"view{index}")
        graph.add(nothing, updates=f"view{index}")
    return graph, {"x": np.zeros(8)}


def fan_of_views(count):
    """Separate pieces of one array are changed, and then the whole is read."""
    graph, x = Graph(), np.zeros(count)
    for index in range(count - 1):
        graph.add(nothing, updates=f"piece{index}")
    graph.add(nothing, reads="x")
    return graph, {"x": x} | {f"piece{index}": x[index : index + 1] for index in range(count - 1)}


async def timed(awaitable):
    start = time.perf_counter()
    await awaitable
    return time.perf_counter() - start


async def measure_steps():
    print("microseconds for each step, with 2 workers (in the first run, which plans)")
    print(f"{'steps':>16}" + "".join(f"{size:>14,}" for size in SIZES))
    for shape in (chain, fan, chain_of_views, fan_of_views):
        print(f"{shape.__name__.replace('_', ' '):>16}", end="")
        for size in SIZES:
            graph, inputs = shape(size)
            runs = 1 + min(200, max(1, STEPS_PER_FIGURE // size))
            first, *later = [await timed(graph.run(inputs, workers=2)) for _ in range(runs)]
            cell = f"{statistics.median(later) / size * 1e6:.1f} ({first / size * 1e6:.0f})"
            print(f"{cell:>14}", end="", flush=True)
        print()


async def samples_per_second(replicas):
    """Least squares, whose matrix products release the GIL."""
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 256, 512), np.float32)
    batches = [{"x": x, "y": y}] * 150

    def descend(gradient, w):
        w -= 1e-6 * gradient

    graph = Graph()
    graph.add(lambda x, w, y: x @ w - y, reads=["x", "w", "y"], writes="error")
    graph.add(lambda x, error: x.T @ error, reads=["x", "error"], writes="gradient")
    graph.add(descend, reads="gradient", updates="w")
    shared = {"w": np.zeros((512, 512), np.float32)}
    start = time.perf_counter()
    async with AsyncExecutor(graph, batches, shared=shared, replicas=replicas) as executor:
        with contextlib.suppress(EndOfData):
            while True:
                await executor.run()
    return len(batches) * len(x) / (time.perf_counter() - start)


async def measure_replicas():
    rounds = [(await samples_per_second(1), await samples_per_second(2)) for _ in range(ROUNDS)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(second / first for first, second in rounds)
    print(
        f"samples a second: {one:,.0f} with 1 replica and {two:,.0f} with 2: "
        f"{statistics.median(ratios):.2f}x (from {ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


async def measure_then():
    async with await aiocoll.init_async() as world:
        works = (world.barrier().then(lambda _: time.sleep(0.2)) for _ in range(2))
        start = time.perf_counter()
        await asyncio.gather(*works)
        print(f"two continuations of 0.2 s each: {time.perf_counter() - start:.3f} s")


if __name__ == "__main__":
    parts = {"steps": measure_steps, "replicas": measure_replicas, "then": measure_then}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or parts
    if unknown := [part for part in chosen if part not in parts]:
        parser.error(f"there is no part {unknown[0]!r}")
    for part in chosen:
        asyncio.run(parts[part]())
