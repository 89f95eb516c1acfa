"""Exclusive scans, and the logical reductions."""

import random

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import TINY
from support.trees import LAYOUTS, expected_tree

import aiocoll
from aiocoll import Work
from aiocoll.testing import local_groups

CASES = [
    *[(dtype, "sum", 0) for dtype in ("int8", "float16", "float64", "complex128")],
    *[(dtype, "prod", 1) for dtype in ("bool", ml_dtypes.bfloat16, "complex64")],
    *[("uint16", "max", 0), ("int32", "max", -(2**31)), (ml_dtypes.bfloat16, "max", -np.inf)],
    *[("int8", "min", 127), ("float32", "min", np.inf), ("bool", "min", True)],
    *[("uint8", "band", 255), ("int64", "bxor", 0), ("bool", "any", False), ("bool", "all", True)],
]


def start(group, seed):
    rng, (dtype, op, identity) = random.Random(seed), CASES[seed % len(CASES)]
    shape = rng.choice([(), (0,), (3, 2), (700,), (150, 130)])
    inputs = np.random.default_rng(seed).integers(3, size=(group.size, *shape)).astype(dtype)
    rng.seed(f"{seed} {group.rank}")
    x, out = rng.choice(LAYOUTS)(inputs[group.rank, ...]), rng.choice([None, np.ones(shape, dtype)])
    earlier = list(inputs[: group.rank])
    expected = expected_tree(earlier, op) if earlier else np.full(shape, identity)
    return group.scan(x, op, out=out, exclusive=True), expected.astype(complex)


@pytest.mark.ranks(3)
async def test_exclusive_scan(world):
    for seed in range(2 * len(CASES)):
        work, expected = start(world, seed)
        assert_array_equal((await work).astype(complex), expected)


async def test_a_long_chain(monkeypatch):
    monkeypatch.setenv("_AIOCOLL_TUNING", f"{TINY},placement=12313")
    with local_groups(6, timeout=20, sync_op=False) as groups:
        for seed in range(100, 100 + len(CASES)):
            for work, expected in [start(group, seed) for group in groups]:
                assert_array_equal((await work).astype(complex), expected)


async def test_scalars_and_refusals():
    with local_groups(3, timeout=20, sync_op=False) as groups:

        async def scan(values, op="sum"):
            return repr(
                await Work.all([g.scan(values[g.rank], op, exclusive=True) for g in groups])
            )

        assert await scan([4, 5, 6]) == "[0, 4, 9]"
        assert await scan([2**70, 1, 1], "prod") == repr([1, 2**70, 2**70])
        assert await scan([1, 0.5, 3], "min") == "[inf, 1.0, 0.5]"
        for op, answer in ("any", True), (aiocoll.ReduceOp.ALL, False):
            for result in await Work.all([g.all_reduce(g.rank == 1, op) for g in groups]):
                assert result is answer
            trees = [[g.rank == 1, np.array([g.rank == 1, True])] for g in groups]
            for flag, flags in await Work.all([g.all_reduce(trees[g.rank], op) for g in groups]):
                assert flag is answer and flags.tolist() == [answer, True]
        arrays = np.ones((3, 2))
        for work in [g.scan(arrays[g.rank], exclusive=not g.rank) for g in groups]:
            with pytest.raises(aiocoll.MismatchError, match=r"rank 0: +exclusive_scan"):
                await work
        assert arrays.all()
    with local_groups(1) as [alone]:
        for x in np.ones(2), 1, 2**70, [2**70], [0.5]:
            with pytest.raises(TypeError, match=r"any is not defined for .*64: it takes bools"):
                alone.all_reduce(x, "any")
        with pytest.raises(ValueError, match="avg has no identity"):
            alone.scan(np.ones(2), "avg", exclusive=True)
