"""`group.empty`."""

import asyncio
import gc
import os
import signal
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.plugin_suites import eventually

import aiocoll
from aiocoll._world import shared_memory
from aiocoll.testing import conformance, local_groups


def mapped_arrays():
    return Path("/proc/self/maps").read_text().count("/memfd:aiocoll-array")


def open_files():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.ranks(2, 3)
async def test_every_collective_on_shared_arrays_and_pieces_of_them(world):
    arena = await world.empty(4_000_000, "int64")
    start = 0

    def place(array):
        nonlocal start
        start = start + 3 if start + 2 * array.size < arena.size else 0
        piece = arena[start : start + array.size].reshape(array.shape)
        start += array.size
        piece[...] = array
        return piece if world.rank < 2 else piece.copy()

    await conformance.test_reductions(world, place)
    await conformance.test_moves(world, place)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16], ids=str)
async def test_it_outlives_its_group_and_works_in_any(world, dtype):
    async with await aiocoll.init_async() as other:
        x, out = [await other.empty((3, 50_001), dtype) for _ in range(2)]
    assert type(x) is np.ndarray and x.flags.c_contiguous and x.dtype == dtype
    for op, answer in (("sum", 3), ("avg", 1.5), ("max", 2)):
        x[...] = world.rank + 1
        assert (await world.all_reduce(x, op, out=out) == answer).all()
        assert (x == world.rank + 1).all()
        assert (await world.all_reduce(x, op) == answer).all()


def test_no_data_passes_through_the_rings():
    def ring_kib():
        lines = Path("/proc/self/smaps").read_text().split("/memfd:aiocoll-rings")[1:]
        return sum(int(block.split("Rss:")[1].split()[0]) for block in lines)

    with local_groups(2) as groups:
        mapped_by_all = [work.result() for work in [g.empty(1 << 19, "float64") for g in groups]]
        grown = []
        for arrays in (mapped_by_all, [np.empty(1 << 19) for _ in groups]):
            before = ring_kib()
            for array in arrays:
                array.fill(1)
            for work in [g.all_reduce(x) for g, x in zip(groups, arrays, strict=True)]:
                assert (work.result() == 2).all()
            grown.append(ring_kib() - before)
    assert grown[0] <= 256 < grown[1]


def test_memory_and_files_are_given_back():
    with local_groups(3) as groups:
        shared_memory.tidy()
        mapped, files = mapped_arrays(), open_files()
        kept = [
            [work.result() for work in [group.empty(group.rank, "uint8") for group in groups]]
            for _ in range(20)
        ]
        assert [array.shape for array in kept[0]] == [(0,), (1,), (2,)]
        assert open_files() <= files + 6
        del kept
        gc.collect()
        assert eventually(lambda: mapped_arrays() <= mapped)


@pytest.mark.ranks(2)
async def test_where_peers_cannot_map_it_it_is_an_ordinary_array(world, monkeypatch):
    if world.rank == 0:
        monkeypatch.setattr(shared_memory, "join", lambda *_, local_rank: None)
    x = await world.empty(100_000, int)
    x.fill(1)
    assert (await world.all_reduce(x) == 2).all()


@pytest.mark.ranks(2)
async def test_a_refusal_reaches_the_others(world, monkeypatch):
    monkeypatch.setattr(aiocoll._os.memory_files, "_available_bytes", lambda: 1 << 20)
    for shape, dtype, error in (
        (-1, int, ValueError),
        (2, object, TypeError),
        (1 << 18, int, MemoryError),
    ):
        with pytest.raises(aiocoll.MismatchError if world.rank else error):
            await (world.empty(1, int) if world.rank else world.empty(shape, dtype))


def test_neither_a_forked_child_nor_its_parent_frees_it_under_the_other(job):
    result = job(
        """
        world = aiocoll.init()
        x = world.empty(100_000, int).result()
        x.fill(7)
        if (child := os.fork()) == 0:
            del x
            os._exit(0)
        os.waitpid(child, 0)
        assert (world.all_reduce(x).result() == 14).all()
        dropped, tell = os.pipe()
        if (child := os.fork()) == 0:
            os.read(dropped, 1)
            os._exit(0 if (x == 14).all() else 1)
        del x
        world.barrier()
        os.write(tell, b"+")
        assert os.waitpid(child, 0)[1] == 0
        """
    )
    assert result.returncode == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("world_options", [{"timeout": 0.3}])
async def test_a_stopped_peer_never_writes_an_array_whose_operation_has_failed(world):
    x = await world.empty(8_000_000, "float32", timeout=30)
    pid = (await world.all_gather(os.getpid(), timeout=30))[1]
    x.fill(0)
    if world.rank == 0:  # Most likely it stops in the middle of a chunk.
        asyncio.get_running_loop().call_later(0.05, os.kill, pid, signal.SIGSTOP)
    try:
        with pytest.raises(aiocoll.OperationTimeout):
            while True:
                await world.all_reduce(x)
        x.fill(7)
    finally:
        os.kill(pid, signal.SIGCONT)
    await world.sendrecv(np.ones(1), 1 - world.rank, np.ones(1), 1 - world.rank)
    time.sleep(0.02)
    assert_array_equal(x, 7)


@pytest.mark.ranks(2)
async def test_what_an_aborting_rank_had_lent_is_not_read(world):
    group = await world.split(0)
    x = await group.empty(4_000_000, "float32")  # More than any link's window.
    pid = (await world.all_gather(os.getpid()))[1]
    x.fill(1 - world.rank)
    if world.rank == 1:
        work = group.broadcast(x, 0)
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(aiocoll.PeerFailedError, match="rank 0"):
            await work
        assert x.max() <= 1
        return
    assert eventually(lambda: "State:\tT" in Path(f"/proc/{pid}/status").read_text())
    try:
        work = group.broadcast(x, 0)
        assert not work.is_completed()
        group.abort()
        with pytest.raises(aiocoll.GroupClosedError):
            await work
        x.fill(7)
    finally:
        os.kill(pid, signal.SIGCONT)
