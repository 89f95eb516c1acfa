"""Random graphs, full of views, give what running their steps in order gives."""

import asyncio
import random
import time
from typing import NamedTuple

import numpy as np
import pytest

from aiocoll.graph import Graph

INPUTS = "abcd"
NAMES = "abcdefg"
MODULUS = 1_000_003


@pytest.fixture
def world_options():
    return {"timeout": 20}


class Step(NamedTuple):
    function: object  # None for an all_reduce.
    reads: list
    writes: list
    updates: list


def random_view(x, rng):
    if x.size > 3 and x.size % 2 == 0 and rng.random() < 0.3:
        return x.reshape(-1, 2)[:, rng.randrange(2)]
    start = rng.randrange(x.size // 2 + 1)
    return x[start : rng.randrange(start, x.size) + 1][:: rng.choice([1, 1, -1, 2, 3])]


def digest(arrays):
    return sum(int(x @ np.arange(1, x.size + 1)) for x in arrays) % MODULUS


def random_step(rng, known, communicates):
    seed = rng.random()

    def view(*arrays):  # Whether it is one, and of what, depends on the data.
        choices = random.Random(seed + digest(arrays))
        x = choices.choice(arrays)
        return random_view(x, choices) if choices.random() < 0.8 else x.copy()

    def compute(*arrays):
        return np.arange(8) + digest(arrays)

    def update(*arrays):
        arrays[-1][...] = (3 * arrays[-1] + digest(arrays)) % MODULUS

    def update_and_view(*arrays):
        update(*arrays)
        return view(*arrays), compute(*arrays)

    reads = rng.sample(known, rng.randint(1, 2))
    if communicates and rng.random() < 0.3:
        first, second = rng.sample(NAMES, 2)
        return [
            Step(lambda *arrays: compute(*arrays), reads, [first], []),
            Step(lambda x: x[::-2], [first], [second], []),
            Step(None, [], [], [rng.choice([first, second])]),
        ]
    return [
        rng.choice(
            [
                *[Step(view, reads, [rng.choice(NAMES)], [])] * 3,
                *[Step(update, reads[1:], [], reads[:1])] * 3,
                Step(compute, reads, [rng.choice(NAMES)], []),
                Step(update_and_view, reads[1:], rng.sample(NAMES, 2), reads[:1]),
            ]
        )
    ]


def random_program(rng, communicates=False):
    known, steps = list(INPUTS), []
    for _ in range(rng.randint(5, 25)):
        steps += random_step(rng, known, communicates)
        known = sorted({*known, *(name for step in steps[-3:] for name in step.writes)})
    return steps, known


def random_inputs(seed):
    rng, bases = random.Random(seed), [np.arange(16), np.arange(16) * 7]
    return {name: random_view(rng.choice(bases), rng) for name in INPUTS}, bases


def disguised(function, rng):
    """The same function, perhaps slow, and perhaps a coroutine."""
    pause = rng.choice([0, 0, 0, 0.0002])

    def plain(*arrays):
        time.sleep(pause)
        return function(*arrays)

    async def coroutine(*arrays):
        await asyncio.sleep(pause)
        return function(*arrays)

    return rng.choice([plain, plain, plain, coroutine])


def as_graph(steps, rng, world=None):
    graph = Graph()
    for function, reads, writes, updates in steps:
        if function is None:
            graph.collective(world.all_reduce, *updates, op="bxor")
            continue
        fresh = function.__name__ == "compute" and rng.random() < 0.5
        # Random priorities make any step that is let go too early likely to run too early.
        options = {"priority": rng.random(), "fresh": fresh}
        graph.add(disguised(function, rng), reads, writes, updates, **options)
        if rng.random() < 0.05:
            graph.barrier(*rng.sample(INPUTS, 2))
    return graph


async def check(graph, steps, names, seed, world=None):
    values, expected_bases = random_inputs(seed)
    for function, reads, writes, updates in steps:
        arrays = [values[name] for name in reads + updates]
        if function is None:
            await world.all_reduce(*arrays, "bxor")
        elif (results := function(*arrays)) is not None:
            values.update(zip(writes, results if len(writes) > 1 else [results], strict=True))

    inputs, bases = random_inputs(seed)
    fetch = random.Random(seed).sample(names, 3)
    found = await asyncio.wait_for(graph.run(inputs, fetch, workers=1 + seed % 3), 20)
    expected = [values[name] for name in fetch] + expected_bases
    assert [x.tolist() for x in found + bases] == [x.tolist() for x in expected], seed


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
async def test_one_plan_with_inputs_that_overlap_differently(first_seed):
    for seed in range(first_seed, first_seed + 50):
        rng = random.Random(seed)
        steps, names = random_program(rng)
        graph = as_graph(steps, rng)
        await asyncio.gather(*(check(graph, steps, names, 3 * seed + run) for run in range(3)))


@pytest.mark.ranks(2)
async def test_collectives_when_each_rank_has_a_schedule_of_its_own(world):
    for seed in range(30):
        steps, names = random_program(random.Random(seed), communicates=True)
        graph = as_graph(steps, random.Random(f"{seed} {world.rank}"), world)
        for run in range(2):
            await check(graph, steps, names, 4 * seed + 2 * run + world.rank, world)
