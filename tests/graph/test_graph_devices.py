"""Steps and readers on device arrays. The simulator fails a test for any race or early free."""

import asyncio
import contextlib
import random
import threading

import numpy as np
import pytest
from support import until

from aiocoll.graph import AsyncExecutor, BufferedReader, EndOfData, Graph

pytestmark = pytest.mark.gpu


@pytest.fixture
def world_options():
    return {"timeout": 15}


def increment(x):
    x += 1


def diamond():
    graph = Graph()
    graph.add(lambda x: x * 2, reads="x", writes="a")
    graph.add(lambda a: a + 1, reads="a", writes="b")
    graph.add(lambda a: a * 10, reads="a", writes="c")
    graph.add(lambda b, c: b + c, reads=["b", "c"], writes="d")
    return graph


async def test_steps_are_launched_without_waiting_for_the_device(cupy, simulation):
    graph, streams = diamond(), []
    for name in "bcd":
        graph.add(lambda _: streams.append(cupy.cuda.get_current_stream().ptr), reads=name)
    with cupy.cuda.Stream(non_blocking=True) as callers, simulation.hold(callers):
        run = asyncio.create_task(graph.run({"x": cupy.ones(4)}, "d"))
        await until(lambda: len(streams) == 3)
        await asyncio.sleep(0.01)
        assert not run.done()
    [d] = await run
    assert d.get().tolist() == [23] * 4
    assert len(set(streams) - {0, callers.ptr}) > 1


async def test_the_caller_may_drop_a_result_that_its_stream_still_uses(cupy):
    graph, total = diamond(), cupy.zeros(2)
    for _ in range(3):
        total += (await graph.run({"x": cupy.ones(2)}, "d"))[0][::-1]
    assert total.get().tolist() == [69, 69]


async def test_arrays_that_first_reach_the_device_in_a_step(cupy):
    async def double(x):
        return x * 2

    graph = Graph()
    graph.add(cupy.asarray, reads="host", writes="x")
    graph.add(double, reads="x", writes="y")
    graph.add(increment, updates="y")
    graph.add(lambda x, y: (x + y).get(), reads=["x", "y"], writes="host")
    for _ in range(2):
        assert await graph.run({"host": np.ones(1)}, "host") == [4]


@pytest.mark.parametrize("takes", ["device", "host"])
async def test_a_barrier_orders_what_the_device_does(cupy, takes):
    hidden, graph = cupy.zeros(1), Graph()
    graph.add(lambda _: increment(hidden), reads="a")
    graph.add(lambda _: None, reads="b")
    graph.barrier("b", "a", "c")
    graph.add(lambda _: increment(hidden), reads="c")
    c = cupy.zeros(1) if takes == "device" else 0
    await graph.run({"a": cupy.zeros(1), "b": cupy.zeros(1), "c": c})
    assert hidden.get() == [2]


def random_step(rng, names):
    start, stride = rng.randrange(2), rng.choice([1, 2, -1])

    def view(x):
        return x[start * (x.size > 1) :][::stride]

    def add_into(x, y):
        y += x.sum()

    source, target, new = rng.choice(names), rng.choice(names), rng.choice("abcdef")
    return rng.choice(
        [
            (view, [source], [new], []),
            (lambda x, y: x + y.sum(), [source, target], [new], []),
            (add_into, [source], [], [target]),
        ]
    )


async def test_random_graphs_with_views(cupy):
    for seed in range(25):
        rng, graph, names = random.Random(seed), Graph(), ["a", "b", "c"]
        host, device = np.arange(12), cupy.arange(12)
        values, inputs = ({"a": x[:6], "b": x[4:8], "c": x[8:]} for x in (host, device))
        for _ in range(14):
            function, reads, writes, updates = random_step(rng, names)
            graph.add(function, reads, writes, updates, priority=rng.random())
            result = function(*(values[name] for name in reads + updates))
            values |= dict.fromkeys(writes, result)
            names = sorted(values)
        [last] = await graph.run(inputs, names[-1])
        assert device.get().tolist() == host.tolist(), seed
        assert last.get().tolist() == values[names[-1]].tolist(), seed


async def test_a_failed_run_waits_for_what_it_launched(cupy):
    graph, x = diamond(), cupy.ones(2)
    graph.add(lambda d, x: (increment(x), 1 / 0), reads="d", updates="x")
    with pytest.raises(ZeroDivisionError):
        await graph.run({"x": x})
    assert x.get().tolist() == [2, 2]


async def test_arrays_of_two_devices_are_refused(cupy, simulation):
    with cupy.cuda.Device(1):
        other = cupy.ones(1)
    graph = Graph()
    graph.add(print, reads=["a", "b"])
    with pytest.raises(ValueError, match=r"on one device, not on \[0, 1\]"):
        await graph.run({"a": cupy.ones(1), "b": other})


async def test_a_reader_copies_on_its_own_stream(cupy, simulation):
    items = [{"x": np.full((3, 2), n, ">f4").T, "more": [np.arange(n)], "n": n} for n in range(8)]
    sums = []
    async with BufferedReader(items, 2, device=0) as reader:
        async for item in reader:
            assert isinstance(item["more"][0], cupy.ndarray)
            sums.append(item["x"].sum() + item["n"])  # The item is dropped with this still queued.
    copies = {(call.stream, call.thread) for call in simulation.calls("memcpyAsync")}
    assert [float(each.get()) for each in sums] == [7 * n for n in range(8)]
    [(stream, thread)] = copies
    assert stream != 0
    assert thread not in (threading.get_ident(), threading.current_thread().name)


async def test_replicas_on_batches_that_a_reader_uploads(cupy):
    graph, seen = diamond(), []
    graph.add(lambda d: seen.append(d.get().item()), reads="d")
    reader = BufferedReader(({"x": np.full(1, n)} for n in range(10)), 2, device=0)
    async with AsyncExecutor(graph, reader, shared={}, replicas=2) as executor:
        with contextlib.suppress(EndOfData):
            while True:
                await executor.run()
    assert sorted(seen) == [22 * n + 1 for n in range(10)]
