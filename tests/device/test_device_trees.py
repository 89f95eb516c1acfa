"""Trees of device arrays, by NCCL and through the host."""

import random

import numpy as np
import pytest
from support.trees import assert_same_tree, expected_tree, map_trees, random_trees

import aiocoll

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]


@pytest.fixture(params=["nccl", "shm"])
def world_options(request, cupy):
    return {"transport": request.param}


def to_device(cupy, tree, seed, *, only=False):
    """All ranks leave the same leaves on the host."""
    rng = random.Random()

    def move(leaf):
        if np.isscalar(leaf):
            return cupy.asarray(float(leaf)) if only else leaf
        if leaf.size == 3 and not only:
            return leaf
        return cupy.asarray(leaf.T).T if rng.random() < 0.3 else cupy.asarray(leaf)

    rng.seed(seed)
    return map_trees(move, tree)


def to_host(tree):
    return map_trees(lambda leaf: leaf.get() if hasattr(leaf, "get") else leaf, tree)


async def test_against_numpy(world, cupy):
    rank = world.rank
    for seed, op in enumerate(["sum", "avg", "max", "bxor", "prod"]):
        trees = random_trees(seed, 3, op, [np.array])
        total, first = expected_tree(trees[:2], op), expected_tree(trees[:1], op)
        own = [to_device(cupy, random_trees(seed, 2, op, [np.array])[rank], rank) for _ in range(4)]
        assert_same_tree(to_host(await world.all_reduce(own[0], op)), total)
        assert_same_tree(to_host(await world.broadcast(own[1], 0)), first)
        result = await world.reduce(own[2], 1, op)
        assert_same_tree(to_host(result), total if rank else first)
        result = await world.all_reduce(own[3], op, out=to_device(cupy, trees[2], 9))
        assert_same_tree(to_host(result), total)
        x, out = (to_device(cupy, trees[each], rank, only=True) for each in (rank, 1 - rank))
        expected = to_host(out)
        map_trees(lambda leaf: leaf.fill(0), out)
        assert_same_tree(to_host(await world.sendrecv(x, 1 - rank, out, 1 - rank)), expected)


async def test_scalars_are_there_when_a_blocking_call_returns(world, cupy):
    for keyword in "sync_op", "use_calc_stream":
        result = world.all_reduce(
            {"x": cupy.ones(3), "n": world.rank + 1}, **{keyword: True}
        ).wait()
        assert result["n"] == 3 and result["x"].tolist() == [2, 2, 2]


async def test_what_does_not_fit(world, cupy):
    with pytest.raises(aiocoll.MismatchError, match=r"x\['a'\]:\n.*\[2\]\n.*\[2\] on the device"):
        await world.all_reduce({"a": (cupy if world.rank else np).ones(2), "b": cupy.ones(2)})
    with pytest.raises(TypeError, match="either between devices or between hosts"):
        world.send([cupy.ones(2), 1], 1 - world.rank)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("world_options", [{"transport": "nccl"}])
async def test_a_tree_is_one_grouped_launch(world, cupy, simulation):
    tree = [cupy.ones(size, dtype) for size in (1, 2, 3, 50_000) for dtype in ("f4", "i8")]
    simulation.clear_calls()
    await world.all_reduce(tree)
    names = [call.name for call in simulation.calls("groupStart", "allReduce", "groupEnd")]
    assert names == ["groupStart", *["allReduce"] * 4, "groupEnd"]
