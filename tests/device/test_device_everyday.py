"""Exclusive scans, logical reductions, probes and receives of any tag, on device arrays."""

import numpy as np
import pytest

import aiocoll
from aiocoll import ANY, Envelope

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(3)]


@pytest.fixture(params=["nccl", "shm"])
def world_options(request, cupy):
    return {"transport": request.param}


async def test_scans_and_logic(world, cupy):
    inputs = np.random.default_rng(0).integers(1, 9, (3, 7))
    for op, identity, dtype in ("sum", 0, "f2"), ("prod", 1, "i4"), ("min", np.inf, "f8"):
        result = await world.scan(cupy.asarray(inputs[world.rank], dtype), op, exclusive=True)
        expected = getattr(np, op)(1.0 * inputs[: world.rank], axis=0, initial=identity)
        assert result.tolist() == expected.tolist()
    for op in "any", "all":
        result = await world.all_reduce(cupy.asarray(inputs[world.rank] > 3), op)
        assert result.tolist() == getattr(np, op)(inputs > 3, axis=0).tolist()


async def test_probe_and_any_tag(world, cupy):
    shapes = [(3,), (200, 300)]
    for tag, shape in enumerate(shapes if world.rank == 1 else (), 1):
        await world.send(cupy.full(shape, tag, "f4"), 0, tag)
    for tag, shape in enumerate(shapes if world.rank == 0 else (), 1):
        assert await world.probe(tag=ANY) == Envelope(1, tag, shape, np.dtype("f4"))
        with pytest.raises(aiocoll.MismatchError, match="on the device"):
            await world.recv(None, 1, tag)
        work = world.recv(cupy.empty(shape, "f4"), 1, ANY)
        assert ((await work).get() == tag).all() and work.tag == tag
    await world.barrier()
