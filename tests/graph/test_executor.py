"""AsyncExecutor and BufferedReader."""

import asyncio
import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import until

import aiocoll
from aiocoll.graph import AsyncExecutor, BufferedReader, EndOfData, Graph

DEADLINE = 20


@pytest.fixture
def world_options():
    return {"timeout": 15}


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    ours = ("aiocoll graph", "aiocoll reader")
    assert not [each for each in threading.enumerate() if each.name.startswith(ours)]


async def asynchronous(items):
    for item in items:
        await asyncio.sleep(0)
        yield item


@pytest.fixture(params=[iter, asynchronous])
def kind(request):
    return request.param


def batches(count=None):
    return ({"n": n} for n in itertools.islice(itertools.count(), count))


def graph_of(function):
    graph = Graph()
    graph.add(function, reads="n", writes="result")
    return graph


async def to_the_end(executor, fetch=()):
    results = []
    with contextlib.suppress(EndOfData):
        while True:
            results += await executor.run(fetch)
    return results


@pytest.mark.parametrize("buffered", [False, True])
async def test_each_batch_goes_to_one_replica(kind, buffered):
    def count(n, seen):
        seen[n] += 1

    graph, seen = graph_of(lambda n: -n), np.zeros(200)
    graph.add(count, reads="n", updates="seen")
    reader = BufferedReader(kind(batches(200)), 4) if buffered else kind(batches(200))
    async with AsyncExecutor(graph, reader, shared={"seen": seen}, replicas=3) as executor:
        fetched = await to_the_end(executor, ["n", "result"])
        assert (seen == 1).all()
        with pytest.raises(EndOfData):
            await executor.run()
    assert fetched[::2] == [-result for result in fetched[1::2]] != []


async def test_iterations_per_run_and_no_batch_is_read_ahead():
    source = batches(8)
    options = {"shared": {}, "replicas": 1, "iterations_per_run": 3}
    async with AsyncExecutor(graph_of(str), source, **options) as executor:
        with pytest.raises(ValueError, match="cannot fetch 'typo'"):
            await executor.run("typo")
        assert [await executor.run("result") for _ in range(2)] == [["2"], ["5"]]
    assert next(source) == {"n": 6}
    with pytest.raises(RuntimeError, match="closed"):
        await executor.run()


async def test_replicas_wait_neither_for_each_other_nor_for_calls():
    done, gate = [], threading.Event()
    graph = graph_of(lambda n: (n == 1 and gate.wait(DEADLINE), done.append(n)))
    async with AsyncExecutor(graph, batches(30), shared={}, replicas=3) as executor:
        assert await executor.run("n") == [0]
        await until(lambda: len(done) == 29)
        end = asyncio.create_task(executor.run())
        await asyncio.sleep(0.02)
        assert not end.done()
        gate.set()
        with pytest.raises(EndOfData):
            await end
        assert done[-1] == 1


@pytest.mark.parametrize("buffered", [False, True])
async def test_nobody_waits_for_replica_0_or_for_a_shared_array(kind, buffered):
    graph, done, gate = Graph(), [], threading.Event()
    graph.add(lambda n, w: done.append(n) if n else gate.wait(DEADLINE), reads="n", updates="w")
    reader = BufferedReader(kind(batches(30)), 2) if buffered else kind(batches(30))
    async with AsyncExecutor(graph, reader, shared={"w": np.zeros(1)}, replicas=2) as executor:
        first = asyncio.create_task(executor.run("n"))
        await until(lambda: len(done) == 29)
        gate.set()
        assert await first == [0]


async def test_a_cancelled_source_is_not_the_end_of_the_data():
    async def source():
        yield {"n": 0}
        raise asyncio.CancelledError

    async with AsyncExecutor(graph_of(str), source(), shared={}, replicas=2) as executor:
        with pytest.raises(RuntimeError, match="source was cancelled"):
            await to_the_end(executor)


async def test_an_error_outranks_the_end_of_the_data():
    began = threading.Event()
    graph = graph_of(
        lambda n: (began.set(), time.sleep(0.05), 1 / 0) if n else began.wait(DEADLINE)
    )
    async with AsyncExecutor(graph, batches(2), shared={}, replicas=2) as executor:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError, match="in replica 1"):
                await to_the_end(executor)


async def test_an_error_stops_the_others_and_waits_for_them():
    log, meeting = [], threading.Barrier(3)

    def step(n):
        meeting.wait(DEADLINE)
        time.sleep(0.1 * (n != 1))
        log.append(1 / (n - 1))

    graph = graph_of(step)
    graph.add(log.append, reads="result")
    async with AsyncExecutor(graph, batches(), shared={}, replicas=3) as executor:
        with pytest.raises(ZeroDivisionError):
            await executor.run()
        assert sorted(log) == [-1, 1]


async def test_an_error_that_no_call_raised_is_raised_on_leaving():
    began = threading.Event()
    graph = graph_of(lambda n: n == 1 and (began.set(), time.sleep(0.1), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        async with AsyncExecutor(graph, batches(), shared={}, replicas=2) as executor:
            await executor.run()
            await until(began.is_set)


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: [1], TypeError, "a batch must be a dict"),
        (lambda: {"n": 1, "w": 1}, ValueError, "'w' is in a batch, and in shared too"),
        (lambda: {"m": 1}, ValueError, "needs 'n'"),
    ],
)
async def test_a_bad_reader(kind, batch, error, message):
    reader = kind(make() for make in [lambda: {"n": 0}, batch])
    async with AsyncExecutor(graph_of(str), reader, shared={"w": 0}, replicas=2) as executor:
        with pytest.raises(error, match=message):
            await to_the_end(executor)


def test_bad_arguments():
    with pytest.raises(ValueError, match="writes 'result', which no other replica would see"):
        AsyncExecutor(graph_of(str), [], shared={"result": np.ones(1)}, replicas=2)
    with pytest.raises(ValueError, match="replicas must be at least 1"):
        AsyncExecutor(Graph(), [], shared={}, replicas=0)
    with pytest.raises(TypeError, match="expected an iterable"):
        AsyncExecutor(Graph(), batches, shared={}, replicas=1)
    with pytest.raises(ValueError, match="size must be at least 1"):
        BufferedReader([], 0)


async def test_leaving_early_finishes_every_batch_that_was_begun(kind):
    begun, ended = [], []
    graph = graph_of(lambda n: begun.append(n) or time.sleep(0.005) or n)
    graph.add(ended.append, reads="result")
    reader = BufferedReader(kind(batches()), 2)
    async with AsyncExecutor(graph, reader, shared={}, replicas=3) as executor:
        await executor.run()
    assert sorted(begun) == sorted(ended)


async def test_a_cancelled_call_loses_no_batch_and_a_silent_reader_holds_nobody_up():
    queue = asyncio.Queue()

    async def reader():
        while True:
            yield await queue.get()

    async with AsyncExecutor(graph_of(str), reader(), shared={}, replicas=2) as executor:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(executor.run(), 0.01)
        queue.put_nowait({"n": 5})
        assert await executor.run("result") == ["5"]


def reducing_graph(world, totals, fail_at=None):
    def prepare(n):
        time.sleep(0.003 * (n % 2 == world.rank))
        return 1 / 0 if n == fail_at else n

    graph = Graph()
    graph.add(prepare, reads="n", writes="total")
    graph.collective(world.all_reduce, "total")
    graph.add(lambda n, total: totals.update({n: total}), reads=["n", "total"])
    return graph


@pytest.mark.ranks(2)
@pytest.mark.parametrize("calls", [2, None], ids=["leaving early", "to the end"])
async def test_replicas_share_a_group(world, calls):
    totals = {}
    graph = reducing_graph(world, totals)
    for _ in range(2):
        totals.clear()
        async with AsyncExecutor(graph, batches(11), shared={}, replicas=3) as executor:
            if calls is None:
                await to_the_end(executor)
            for _ in range(calls or 0):
                await executor.run()
        assert totals == {n: 2 * n for n in range(11 if calls is None else 6)}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cause", ["end of its data", "ZeroDivisionError"])
async def test_a_peer_that_stops_is_an_error(world, cause):
    count, fail_at = (4, None) if cause == "end of its data" else (20, 4)
    expected = pytest.raises(aiocoll.MismatchError, match=cause)
    if world.rank == 0:
        count, fail_at = 20, None
    else:
        expected = contextlib.nullcontext() if fail_at is None else pytest.raises(ZeroDivisionError)
    graph = reducing_graph(world, {}, fail_at)
    with expected:
        async with AsyncExecutor(graph, batches(count), shared={}, replicas=2) as executor:
            await to_the_end(executor)
    await world.barrier()


async def test_a_reader_keeps_its_order_and_its_bound(kind):
    read = []
    async with BufferedReader(kind(read.append(n) or n for n in range(20)), 3) as reader:
        for taken in range(4):
            await until(lambda count=taken + 3: len(read) >= count)
            await asyncio.sleep(0.005)
            assert len(read) == taken + 3
            assert await anext(reader) == taken
        assert [n async for n in reader] == list(range(4, 20))


async def test_a_reader_raises_its_sources_error_in_its_place(kind):
    reader, items = BufferedReader(kind(6 // n for n in [3, 2, 0, 1]), 8), []
    with pytest.raises(ZeroDivisionError):
        async for item in reader:
            items.append(item)
    assert items == [2, 3]
    assert await anext(reader, "ended") == "ended"


async def test_a_blocked_source_blocks_no_loop_and_a_cancelled_wait_loses_nothing():
    gate = threading.Event()
    reader = BufferedReader((gate.wait(DEADLINE) and n for n in (1, 2)), 1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(reader), 0.01)
    gate.set()
    assert [n async for n in reader] == [1, 2]


def test_threads_share_a_reader():
    reader = BufferedReader((time.sleep(0.001) or n for n in range(30)), 2)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(itertools.chain(*pool.map(list, [reader] * 4))) == list(range(30))


def test_a_reader_needs_no_loop():
    assert list(BufferedReader(range(5), 2)) == list(range(5))
    with BufferedReader(itertools.count(), 2) as reader:
        assert next(reader) == 0
    with pytest.raises(TypeError, match="use async for"):
        iter(BufferedReader(asynchronous([]), 1))
