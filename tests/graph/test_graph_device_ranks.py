"""Communication steps on device arrays."""

import asyncio

import pytest

import aiocoll
from aiocoll.graph import Graph

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]


@pytest.fixture
def world_options():
    return {"timeout": 15}


def scale(fails, x):
    if fails:
        raise KeyError("no such sample")
    x *= 2


async def test_collectives_between_kernels_whichever_is_ready_first(world, cupy):
    async def pause(seconds, _):
        await asyncio.sleep(seconds)

    graph = Graph()
    for number, name in enumerate("ab"):
        graph.add(pause, reads=f"pause {number}", updates=name)
        graph.add(lambda x: x + 1, reads=name, writes=name)
        graph.collective(world.all_reduce, name)
    graph.add(lambda a, b: a * b, reads=["a", "b"], writes="product")
    graph.collective(world.all_gather, "product", writes="products")
    graph.add(lambda x: x.sum(), reads="products", writes="total")
    pauses = {f"pause {number}": 0.02 * (number == world.rank) for number in range(2)}
    for _ in range(2):
        [total] = await graph.run({"a": cupy.zeros(3), "b": cupy.ones(3), **pauses}, "total")
        assert total.get() == 2 * 3 * (2 * 4)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("verb", ["broadcast", "send"])
async def test_the_run_after_a_failure_is_in_step(world, cupy, verb, failing):
    graph = Graph()
    graph.add(scale, reads="fails", updates="x")
    if verb == "broadcast":
        graph.collective(world.broadcast, "x", 0)
    else:
        graph.collective(world.recv if world.rank else world.send, "x", 1 - world.rank)
    graph.barrier()
    graph.add(lambda x: x + 1, reads="x", writes="y")

    first = graph.run({"x": cupy.ones(4), "fails": world.rank == failing})
    if world.rank == 0 and (verb, failing) == ("send", 1):
        await first
    else:
        with pytest.raises(KeyError if world.rank == failing else aiocoll.MismatchError) as caught:
            await first
        assert "no such sample" in str(caught.value)
    [y] = await graph.run({"x": cupy.full(4, 5.0 + world.rank), "fails": False}, "y")
    assert y.get().tolist() == [11] * 4
