"""Counts and offsets past 2^31. Untouched pages cost nothing, so these need less than they name."""

import os

import numpy as np
import pytest

LENGTH = 2**31 + 8
MARKS = {0: 1, 2**31 - 1: 2, 2**31: 3, LENGTH - 1: 4}
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

pytestmark = [
    pytest.mark.ranks(2, timeout=240),
    pytest.mark.skipif(MEMORY < 12 << 30, reason="needs 12 GiB of memory"),
    pytest.mark.parametrize(
        "world_options",
        [
            pytest.param({}, id="shm"),
            pytest.param({}, id="mpi", marks=[pytest.mark.mpi, pytest.mark.ranks(transport="mpi")]),
        ],
    ),
]


def marked():
    x = np.zeros(LENGTH, "uint8")
    x[list(MARKS)] = list(MARKS.values())
    return x


def assert_marked(x, factor=1):
    assert x[list(MARKS)].tolist() == [factor * mark for mark in MARKS.values()]
    assert np.count_nonzero(x) == len(MARKS)


async def test_arrays(world):
    x = marked() if world.rank == 0 else np.zeros(LENGTH, "uint8")
    await (world.recv(x, 0) if world.rank else world.send(x, 1))
    assert_marked(x)
    assert_marked(await world.all_reduce(x), 2)
    x[list(MARKS)] *= 1 + world.rank
    assert_marked(await world.broadcast(x, 1), 4)
    await world.all_gather(x.reshape(2, -1)[world.rank], out=x.reshape(2, -1))
    assert_marked(x, 4)


async def test_a_piece_that_starts_past_the_limit(world):
    x = np.zeros(3 * 2**30 + 3, "uint8")
    if world.rank == 0:
        x[[2**31 + 1, 2**31 + 2, -1]] = 7, 8, 9
        await world.send_partial(x, 1, 3, 2)
    else:
        await world.recv_partial(x, 0, 3, 2)
        assert x[[2**31 + 1, 2**31 + 2, -1]].tolist() == [0, 8, 9]


async def test_an_object(world):
    obj = await world.broadcast_object(
        None if world.rank else {"x": marked(), "after": marked()[:2000].copy()}, 0
    )
    assert_marked(obj["x"])
    assert obj["after"][:2].tolist() == [1, 0]
