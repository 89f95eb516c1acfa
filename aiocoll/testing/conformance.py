"""The tests that every transport must pass. To run them on yours, write this test file:

import pytest
from aiocoll.testing.conformance import *

pytestmark = pytest.mark.ranks(transport="yours")

To run them on device arrays, override the fixture `place` below that.
"""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

import aiocoll
from aiocoll import ProcessGroup
from aiocoll._lowlevel import is_over

# In int64 elements: nothing, one cache line, one frame, and more than any link's window.
_LENGTHS = (0, 1, 3, 1000, 9000, 400_001)

Array = NDArray[Any]
_Place = Callable[[Array], Any]


@pytest.fixture
def place() -> _Place:
    """Makes a new array, of the kind under test, from a NumPy array."""
    return np.array


def _on_host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else array


def _assert_equal(array: Any, expected: Any) -> None:
    assert_array_equal(_on_host(array), expected)


def _data(rank: int, *shape: int) -> Array:
    return np.random.default_rng(rank).integers(-1000, 1000, shape)


def _of_all(world: ProcessGroup, *shape: int) -> Array:
    return np.stack([_data(rank, *shape) for rank in range(world.size)])


def _neighbours(world: ProcessGroup) -> tuple[int, int]:
    return (world.rank - 1) % world.size, (world.rank + 1) % world.size


@pytest.mark.ranks(1, 2, 3, 4)
async def test_reductions(world: ProcessGroup, place: _Place) -> None:
    rank, last = world.rank, world.size - 1
    for length in _LENGTHS:
        inputs = _of_all(world, length)
        _assert_equal(await world.all_reduce(place(_data(rank, length))), inputs.sum(0))
        _assert_equal(await world.scan(place(_data(rank, length))), inputs[: rank + 1].sum(0))
        reduced = await world.reduce(place(_data(rank, length)), last, "max")
        _assert_equal(reduced, inputs.max(0) if rank == last else inputs[rank])
        table = _of_all(world, world.size, length // 4)
        _assert_equal(await world.reduce_scatter(place(table[rank])), table.sum(0)[rank : rank + 1])


@pytest.mark.ranks(1, 2, 3, 4)
async def test_moves(world: ProcessGroup, place: _Place) -> None:
    rank = world.rank
    for root, length in enumerate(_LENGTHS):
        root, inputs = root % world.size, _of_all(world, length)
        _assert_equal(await world.broadcast(place(_data(rank, length)), root), inputs[root])
        _assert_equal(await world.all_gather(place(inputs[rank])), inputs)
        _assert_equal(
            await world.gather(place(inputs[rank]), root), inputs if rank == root else None
        )
        out = place(np.zeros(length, np.int64))
        await world.scatter(place(inputs) if rank == root else None, root, out=out)
        _assert_equal(out, inputs[rank])
        table = _of_all(world, world.size, length // 4)
        _assert_equal(await world.all_to_all(place(table[rank])), table[:, rank])


def _assert_all_equal(arrays: Sequence[Array], expected: Sequence[Array]) -> None:
    for array, wanted in zip(arrays, expected, strict=True):
        assert_array_equal(_on_host(array), wanted, strict=True)


@pytest.mark.ranks(1, 2, 3)
async def test_uneven_arrays(world: ProcessGroup, place: _Place) -> None:
    def part(source: int, target: int) -> Array:
        return _data(source, (0, 70_000, 3)[(source + target) % 3], 2)

    rank, everyone = world.rank, range(world.size)
    _assert_all_equal(
        await world.all_gather_v(place(part(rank, 1))), [part(r, 1) for r in everyone]
    )
    exchanged = await world.all_to_all_v([place(part(rank, target)) for target in everyone])
    _assert_all_equal(exchanged, [part(source, rank) for source in everyone])
    gathered = await world.gather_v(place(part(rank, 0)), 0)
    _assert_all_equal(gathered or [], [part(r, 0) for r in everyone] if rank == 0 else [])
    parts = [place(part(0, target)) for target in everyone] if rank == 0 else None
    _assert_all_equal([await world.scatter_v(parts, 0)], [part(0, rank)])


@pytest.mark.ranks(1, 2, 4)
async def test_objects(world: ProcessGroup) -> None:
    rank, last = world.rank, world.size - 1
    texts = ["x" * (10, 300_000)[source % 2] for source in range(world.size)]
    assert await world.all_gather_object(texts[rank]) == texts
    assert await world.gather_object(texts[rank], last) == (texts if rank == last else None)
    assert await world.scatter_object(texts if rank == 0 else None, 0) == texts[rank]
    received = await world.broadcast_object({"w": _data(rank, 200_000)}, last)
    _assert_equal(received["w"], _data(last, 200_000))


@pytest.mark.ranks(1, 2, 3)
async def test_a_ring_completes_in_either_order(world: ProcessGroup, place: _Place) -> None:
    left, right = _neighbours(world)
    for length in _LENGTHS:
        x, first, second = map(
            place, [_data(world.rank, length), _data(9, length), _data(9, length)]
        )
        await asyncio.gather(world.send(x, right), world.recv(first, left))
        await asyncio.gather(world.recv(second, left), world.send(x, right))
        await world.sendrecv(x, right, x, left)
        _assert_all_equal([first, second, x], [_data(left, length)] * 3)


@pytest.mark.ranks(3)
async def test_each_source_keeps_its_order(world: ProcessGroup) -> None:
    lengths = random.Random(0).choices([1, 100, 20_000], [20, 5, 1], k=500)
    if world.rank:
        sends = [world.send_object(np.full(n, i), 0) for i, n in enumerate(lengths)]
        await asyncio.gather(*sends)
        await world.aclose()
        return
    received: dict[int, list[tuple[int, int]]] = {1: [], 2: []}
    async for message in world.messages():
        received[message.source].append((message.data[-1], len(message.data)))
    assert received[1] == received[2] == list(enumerate(lengths))


@pytest.mark.ranks(2)
async def test_a_backlog_on_one_tag_holds_up_no_other(world: ProcessGroup, place: _Place) -> None:
    if world.rank == 0:
        backlog = [world.send(place(np.full(5000, index)), 1, tag=1) for index in range(400)]
        await world.send(place(np.array([7])), 1, tag=2)
        await world.barrier()
        await asyncio.gather(*backlog)
        return
    _assert_equal(await world.recv(place(np.zeros(1, int)), 0, tag=2), [7])
    await world.barrier()
    for index in range(400):
        _assert_equal(await world.recv(place(np.zeros(5000, int)), 0, tag=1), index)


@pytest.mark.ranks(2, 3)
async def test_names_match_in_any_order(world: ProcessGroup, place: _Place) -> None:
    async def reduce(index: int) -> None:
        x = place(np.full(30_000 if index % 100 == 0 else 3, index + world.rank))
        await world.all_reduce(x, name=f"array {index}")
        _assert_equal(x, index * world.size + sum(range(world.size)))

    await asyncio.gather(*map(reduce, random.Random(world.rank).sample(range(1000), 1000)))


@pytest.mark.ranks(2)
async def test_an_operation_proceeds_while_its_rank_is_away(
    world: ProcessGroup, place: _Place
) -> None:
    work = world.all_reduce(place(np.ones(500_000)))
    while not is_over(work):  # Unlike is_completed, this does none of the work.
        time.sleep(0.01)
    _assert_equal(await work, 2)


@pytest.mark.ranks(2, 4)
async def test_a_disagreement_changes_nothing(world: ProcessGroup, place: _Place) -> None:
    for length in (4, 100_000):
        x = place(np.ones(length + (world.rank == 1)))
        with pytest.raises(
            aiocoll.MismatchError, match=rf"rank 1: +all_reduce\(float64.{length + 1}"
        ):
            await world.all_reduce(x)
        _assert_equal(x, 1)
    assert await world.all_reduce(1) == world.size


@pytest.mark.ranks(3)
async def test_an_abort_reaches_the_peers(world: ProcessGroup, place: _Place) -> None:
    await world.barrier()
    if world.rank == 2:
        await world.send_object("last words", 0)
        world.abort()
        return
    with pytest.raises(aiocoll.PeerFailedError) as failure:
        await world.all_reduce(place(np.ones(100_000)))
    assert failure.value.ranks == [2]
    if world.rank == 0:
        assert await world.recv_object(2) == "last words"
    async with await world.shrink() as survivors:
        assert await survivors.all_gather_object(world.rank) == [0, 1]


@pytest.mark.ranks(3)
async def test_a_timeout_names_the_absent_rank(world: ProcessGroup) -> None:
    if world.rank != 1:
        with pytest.raises(aiocoll.OperationTimeout) as timeout:
            await world.barrier(name="never", timeout=0.3)
        assert 1 in timeout.value.missing
    await world.barrier()


@pytest.mark.ranks(4)
async def test_subgroups_do_not_mix(world: ProcessGroup, place: _Place) -> None:
    rows, columns = await world.split(world.rank // 2), await world.split(world.rank % 2)
    assert rows is not None and columns is not None
    groups = [world, rows, columns]
    random.Random(world.rank).shuffle(groups)
    works = [group.all_reduce(place(np.full(50_000, world.rank))) for group in groups]
    for group, work in zip(groups, works, strict=True):
        _assert_equal(await work, sum(group.ranks))


__all__ = ["place", *(name for name in dir() if name.startswith("test_"))]
