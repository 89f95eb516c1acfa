"""With `check=False`, the ranks must stay agreed on which calls are matched."""

import asyncio

import numpy as np
import pytest

import aiocoll

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]


@pytest.fixture
def world_options(cupy):
    return {"transport": "nccl", "check": False, "timeout": 60}


async def assert_in_step(world, cupy):
    for dtype in ("float64", "int32"):  # A kind that has been seen, and a new one.
        assert (await world.all_reduce(cupy.ones(1, dtype))).get() == 2


async def test_a_host_scatter_v_is_not_an_unchecked_call(world, cupy):
    await world.all_reduce(cupy.ones(1))
    parts = [np.ones(1), np.ones(2)] if world.rank == 0 else None
    assert len(await world.scatter_v(parts, 0)) == world.rank + 1
    await assert_in_step(world, cupy)
    with pytest.raises(aiocoll.MismatchError):
        await (world.barrier() if world.rank == 0 else world.scatter_v(None, 0))
    await assert_in_step(world, cupy)


async def test_a_first_call_that_fails_to_match_leaves_the_group_in_step(world, cupy):
    await world.all_reduce(cupy.ones(1))
    with pytest.raises(ValueError if world.rank else aiocoll.MismatchError):
        await world.all_reduce(cupy.ones(1, "int32"), "median" if world.rank else "sum")
    await assert_in_step(world, cupy)


async def test_a_call_that_relied_on_a_failed_match_is_not_launched(world, cupy):
    if world.rank == 1:
        await world.recv_object(0)
    works = [world.all_reduce(cupy.ones(1 + world.rank))]
    if world.rank == 0:
        works.append(world.all_reduce(cupy.ones(1)))
        await world.send_object(None, 1)
    errors = await asyncio.gather(*works, return_exceptions=True)
    assert isinstance(errors[0], aiocoll.MismatchError)
    if world.rank == 0:
        assert "the first call of its kind did not match" in str(errors[1])


async def test_a_tree_is_matched_once_unless_it_has_scalars(world, cupy):
    for step in range(3):
        first, second = await world.all_reduce([cupy.ones(2), cupy.ones(3, "i2")])
        assert first.tolist() + second.tolist() == [2] * 5
        _, count = await world.all_reduce([cupy.ones(2), step])
        assert count == 2 * step
    await assert_in_step(world, cupy)
