"""`split_by_host`, `local_size` and `group.shared`."""

import asyncio
import errno
import gc
import json
import os
import signal
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.plugin_suites import eventually

import aiocoll
from aiocoll._os import memory_files
from aiocoll._world import shared_memory
from aiocoll.testing import local_groups

one_fabric = pytest.mark.parametrize("world_options", [{}])


def host_of(rank):
    return rank // 2 if "ranks_per_host=2" in os.environ.get("_AIOCOLL_TUNING", "") else 0


def neighbours_in(group):
    return [peer for peer in group.ranks if host_of(peer) == host_of(group.ranks[group.rank])]


def in_use():
    """The mappings and descriptors of arrays."""
    files = [os.path.realpath(file) for file in Path("/proc/self/fd").iterdir()]
    return "".join([Path("/proc/self/maps").read_text(), *files]).count("/memfd:aiocoll-array")


def results(works):
    return aiocoll.Work.all(works).wait(20)


@pytest.mark.ranks(3)
async def test_split_by_host(world):
    for group in world, await world.new_group([1, 2, 0]):
        host = await group.split_by_host()
        assert host.ranks == neighbours_in(group)
        assert (host.rank, host.size) == (group.local_rank, group.local_size)
        assert await host.all_reduce(world.rank) == sum(host.ranks)
    with pytest.raises(aiocoll.MismatchError, match="split_by_host"):
        await (world.split_by_host() if world.rank else world.split(0))


@pytest.mark.ranks(3)
async def test_each_host_has_one_array_of_its_own_shape(world):
    for group in world, await world.new_group([1, 2, 0]):
        width = 5000 + host_of(world.rank)
        table = await group.shared((group.local_size, width), "int32")
        assert type(table) is np.ndarray and table.flags.c_contiguous and table.flags.writeable
        assert table.shape == (group.local_size, width) and not table.any()
        for step in range(20):
            await group.barrier()
            table[group.local_rank] = world.rank + step
            await group.barrier()
            assert (np.add(neighbours_in(group), step) == table.T).all()
        own = table[group.local_rank, :5000]
        assert (await group.all_reduce(own) == 3 + 3 * 19).all()


@pytest.mark.ranks(3)
async def test_other_collectives_may_follow_before_it_has_finished(world):
    works = [world.shared(length, "uint8") for length in range(1, 6)]
    assert not works[0].is_sync() and "shared" in repr(works[0])
    assert await world.all_reduce(1) == 3
    assert [len(array) for array in await aiocoll.Work.all(works)] == [1, 2, 3, 4, 5]
    names = "ab" if world.rank else "ba"
    named = {name: world.shared(ord(name), "uint8", name=name) for name in names}
    assert [len(await named[name]) for name in "ab"] == [97, 98]


@pytest.mark.ranks(3)
async def test_a_failure_on_one_rank_is_an_error_on_all(world, monkeypatch):
    def fail(*_arguments):
        raise PermissionError(errno.EACCES, "not allowed")

    gc.collect()
    before = in_use()
    with pytest.raises(aiocoll.MismatchError, match=r"rank 1: shared\(float64\[3, 2\]\)"):
        await world.shared((3, 2) if world.rank == 1 else (2, 3), float)
    with pytest.raises(aiocoll.MismatchError, match=r"rank 0: shared\(>i4\[2\]\)"):
        await world.shared(2, "<i4" if world.rank else ">i4")
    for shape, dtype, error in (-1, int, ValueError), (2, object, TypeError), (0.5, int, TypeError):
        with pytest.raises(aiocoll.MismatchError if world.rank else error):
            await (world.shared(1, int) if world.rank else world.shared(shape, dtype))
    with pytest.raises(MemoryError, match=f"failed on rank 0: {2**60} bytes"):
        await world.shared(1 if host_of(world.rank) else 2**60, "uint8")
    with monkeypatch.context() as patch:
        if world.rank == 1:
            patch.setattr(memory_files, "open_held", fail)
        with pytest.raises(aiocoll.CommunicationError, match=r"on rank 1: .* through /proc"):
            await world.shared(10, int)
    assert in_use() <= before
    assert (await world.shared(10, int)).shape == (10,)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (0, float),
        ((), "complex64"),
        ([2, 0, 3], bool),
        (3, ml_dtypes.bfloat16),
        (2, "(3,)>i2"),
        (2, [("id", "u1"), ("at", "f8", 3)]),
        (2, "U"),
        (2, "datetime64[s]"),
    ],
    ids=str,
)
def test_shapes_and_dtypes_are_numpys(shape, dtype):
    with local_groups(2) as groups:
        for array in results([group.shared(shape, dtype) for group in groups]):
            assert_array_equal(array, np.zeros(shape, dtype), strict=True)


def test_the_memory_lasts_as_long_as_any_view_and_holds_no_descriptor():
    gc.collect()
    with local_groups(3) as groups:
        shared_memory.tidy()
        before = in_use()
        arrays = results([group.shared(100_000, int) for group in groups])
    assert in_use() == before + 3
    arrays[0][-1] = 7
    view = arrays[2][-2:]
    del arrays
    assert eventually(lambda: in_use() == before + 1)
    assert view.tolist() == [0, 7]
    del view
    assert eventually(lambda: in_use() == before)


@one_fabric
@pytest.mark.ranks(2)
async def test_the_loop_runs_while_memory_is_allocated_and_cancelling_spares_the_peers(
    world, monkeypatch
):
    reserve, go_on = memory_files.reserve, threading.Event()
    monkeypatch.setattr(memory_files, "reserve", lambda *a: go_on.wait(20) and reserve(*a))
    work = world.shared(4, int)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(work, 0.02)
    await world.barrier()
    go_on.set()
    if world.rank == 0:
        del work
    else:
        assert (await work).tolist() == [0] * 4
    await world.barrier()


@one_fabric
@pytest.mark.ranks(2)
async def test_the_timeout_covers_every_round(world, monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(memory_files, "reserve", lambda *_: go_on.wait(20))
    await world.barrier()
    work = world.shared(4, int, timeout=0.5)
    if world.rank == 0:
        await world.recv_object(1)
        go_on.set()
    with pytest.raises(aiocoll.OperationTimeout) as caught:
        await work
    assert caught.value.missing == [0]
    if world.rank == 1:
        await world.send_object("it has timed out", 0)
    await world.barrier()


@one_fabric
@pytest.mark.ranks(2, may_die=[0])
async def test_an_owner_that_dies_midway_is_named(world, monkeypatch):
    monkeypatch.setattr(memory_files, "reserve", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(aiocoll.PeerFailedError) as caught:
        await world.shared(4, int)
    assert caught.value.ranks == [0]


def test_a_blocking_call_takes_part_in_the_search_for_deadlocks(job):
    source = """
        from aiocoll import _settings
        from aiocoll._faults import deadlocks
        deadlocks._STALL_SECONDS = deadlocks._SEARCH_INTERVAL = 0.01
        _settings.look_interval = lambda _: 0.01
        world = aiocoll.init()
        try:
            world.shared(3, int) if world.rank else world.recv_object(1)
        except aiocoll.DeadlockError as error:
            print(error.ranks)
    """
    assert job(source, deadline=20).stdout.count("[0, 1]") == 2


def test_blocking_calls_a_forked_child_and_the_trace(job, tmp_path):
    source = """
        world = aiocoll.init()
        work = world.shared(2, int)
        assert work.is_sync() and work.is_completed()
        table = work.result()
        if (child := os.fork()) == 0:
            table[world.rank] = 1 + world.rank
            os._exit(0)
        os.waitpid(child, 0)
        world.split_by_host().result().barrier()
        assert table.tolist() == [1, 2]
        try:
            world.to_mpi()
        except aiocoll.CommunicationError as error:
            assert "mpi4py.MPI" not in sys.modules
            print(error)
    """
    finished = job(source, AIOCOLL_TRACE=str(tmp_path))
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.count("met without MPI. Start the job with mpirun") == 2
    [trace] = tmp_path.glob("*rank0*.jsonl")
    verbs = {json.loads(line).get("verb") for line in trace.read_text().splitlines()}
    assert {"shared", "split_by_host"} <= verbs
