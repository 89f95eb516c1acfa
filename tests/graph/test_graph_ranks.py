"""Collectives and messages as steps, and what peers see when a run ends early."""

import asyncio
import threading
import time

import numpy as np
import pytest
from support import until

import aiocoll
from aiocoll.graph import Graph

pytestmark = pytest.mark.ranks(2)
LARGE = 100_000  # Elements. A send of this many waits for its receive.


@pytest.fixture(
    params=["", pytest.param("mpi", marks=[pytest.mark.mpi, pytest.mark.ranks(transport="mpi")])],
    ids=["shm", "mpi"],
)
def world_options():
    return {"timeout": 15}


def check(fails):
    if fails:
        raise KeyError("no such sample")


async def test_a_training_step(world):
    def descend(g, w):
        w -= g

    graph, w = Graph(), np.ones(2)
    graph.add(np.multiply, reads=["x", "w"], writes=["g"])
    graph.collective(world.all_reduce, "g", op="avg")
    graph.add(descend, reads=["g"], updates=["w"])
    for expected in (0.5, 0.25):
        [g] = await graph.run({"x": world.rank, "w": w}, fetch=["g"], workers=2)
        assert g.tolist() == w.tolist() == [expected] * 2


async def test_kinds_of_operation(world):
    rank, peer, graph = world.rank, 1 - world.rank, Graph()
    graph.collective(world.all_reduce, "loss")
    graph.collective(world.all_reduce, "x", "max", out="largest")
    graph.collective(world.all_gather, "x", writes="stack")
    graph.collective(world.scatter, "stack" if rank else None, 1, out="part")
    graph.collective(world.barrier)
    graph.collective(world.gather_object, "loss", dst=0, writes="losses")
    graph.collective(world.sendrecv, "x", peer, "theirs", peer, tag=3)
    graph.collective(world.broadcast, "x", src=1)
    graph.collective(world.send_object, "rank", peer)
    graph.collective(world.recv_object, writes="peer")
    graph.collective(world.send, "x", None)
    arrays = {name: np.zeros(1) for name in ("largest", "part", "theirs")}
    arrays["x"] = np.full(1, rank + 1.0)
    inputs = {"loss": 1.5, "rank": rank, **arrays}
    found = await graph.run(inputs, ["loss", "losses", "peer"])
    assert found == [3.0, None if rank else [3.0, 3.0], peer]
    assert [x.item() for x in arrays.values()] == [2, rank + 1, peer + 1, 2]


async def test_bad_operations_are_refused_when_they_are_added(world):
    graph = Graph()
    for message, arguments, options in [
        ("must be the name of a value", (world.all_reduce, np.ones(1)), {}),
        ("takes no sync_op=", (world.all_reduce, "x"), {"sync_op": True}),
        ("needs src", (world.broadcast, "x"), {}),
        ("pass writes=", (world.all_gather, "x"), {}),
        ("dst of send must be an integer", (world.send, "x", "y"), {}),
        ("expected a group's collective", (world.split, 0), {}),
    ]:
        with pytest.raises(TypeError, match=message):
            graph.collective(*arguments, **options)


def reduction(world, graph, name="x"):
    """The all_reduce is ready only after the pause that the run is given."""

    async def pause(seconds, _):
        await asyncio.sleep(seconds)

    graph.add(pause, reads=f"pause {name}", updates=name)
    graph.collective(world.all_reduce, name)
    return graph


async def test_collectives_match_whichever_is_ready_first(world):
    graph = reduction(world, reduction(world, Graph(), "a"), "b")
    pauses = {"pause a": 0.02 * world.rank, "pause b": 0.02 * (1 - world.rank)}
    assert await graph.run({"a": 1, "b": 10, **pauses}, ["a", "b"]) == [2, 20]


@pytest.mark.parametrize("case", ["one graph", "two graphs", "named, and built in another order"])
async def test_concurrent_runs_do_not_mix(world, case):
    if case == "one graph":
        graphs = [reduction(world, Graph())] * 2
    elif case == "two graphs":
        graphs = [reduction(world, Graph()) for _ in range(2)]
    else:
        step = 1 - 2 * world.rank
        graphs = [reduction(world, Graph(name)) for name in "ab"[::step]][::step]
    runs = [
        graph.run({"x": 10**number, "pause x": 0.02 * (number == world.rank)}, "x")
        for number, graph in enumerate(graphs)
    ]
    assert await asyncio.gather(*runs) == [[2], [20]]


async def test_messages_keep_the_order_of_their_runs_and_steps(world):
    graph = Graph()
    for name in "ab":
        if world.rank == 0:
            graph.add(lambda x: time.sleep(0.02 / x) or x, reads=name, writes=name)
            graph.collective(world.send_object, name, 1)
        else:
            graph.collective(world.recv_object, 0, writes=name)
    batches = [{"a": 1, "b": 10}, {"a": 100, "b": 1000}]
    runs = [graph.run({} if world.rank else batch, ["a", "b"]) for batch in batches]
    assert await asyncio.gather(*runs) == [[1, 10], [100, 1000]]


@pytest.mark.parametrize("target", ["buffer", "view"])
async def test_steps_that_lead_to_communication_go_first(world, target):
    graph, log, buffer = Graph(), [], np.zeros(4)
    graph.add(lambda: log.append("local"))
    graph.add(lambda: log.append("prepare"), writes="part")
    graph.add(lambda part, _: log.append("copy"), reads="part", updates=target)
    graph.add(lambda: log.append("urgent"), priority=1)
    graph.collective(world.all_reduce, "buffer")
    await graph.run({"buffer": buffer, "view": buffer[1:]}, workers=1)
    assert log == ["urgent", "prepare", "copy", "local"]


async def test_peers_of_a_failed_step_get_its_error_and_the_next_run_works(world):
    graph = Graph()
    graph.add(lambda fails, _: check(fails), reads="fails", updates="x", name="load")
    graph.collective(world.all_reduce, "x")
    graph.collective(world.all_reduce, "x", "max")
    x = np.ones(2)
    quoted = r"rank 1: .*step 'load' .* raised KeyError: 'no such sample'"
    error, message = (KeyError, "in step 'load'") if world.rank else (aiocoll.MismatchError, quoted)
    with pytest.raises(error, match=message):
        await graph.run({"x": x, "fails": world.rank})
    with pytest.raises(KeyError):
        await graph.run({"x": x, "fails": True})
    with pytest.raises(ValueError if world.rank else aiocoll.MismatchError, match="needs 'fails'"):
        await graph.run({"x": x} if world.rank else {"x": x, "fails": False})
    await graph.run({"x": x, "fails": False})
    assert x.tolist() == [2, 2]
    await world.barrier()


async def test_each_rank_skips_the_collective_that_the_other_has_started(world):
    graph = Graph()
    for name in "ab":
        graph.add(lambda fails, _: time.sleep(0.02 * fails) or check(fails), f"{name}?", (), name)
        graph.collective(world.all_reduce, name)
    with pytest.raises((KeyError, aiocoll.MismatchError)):
        await graph.run({"a": 1, "b": 1, "a?": world.rank, "b?": 1 - world.rank})
    assert await graph.run({"a": 1, "b": 2, "a?": 0, "b?": 0}, ["a", "b"]) == [2, 4]


async def test_peers_of_a_cancelled_run_get_an_error(world):
    graph, began, gate = Graph(), threading.Event(), threading.Event()
    graph.add(lambda _: (began.set(), gate.wait(15)), updates="x")
    graph.collective(world.all_reduce, "x")
    run = asyncio.create_task(graph.run({"x": 1}))
    await until(began.is_set)
    if world.rank == 0:
        gate.set()
        with pytest.raises(aiocoll.MismatchError, match="the run was cancelled"):
            await run
        await world.barrier()
    else:
        run.cancel()
        await world.barrier()  # The peer has its error while this rank's step still runs.
        gate.set()
        with pytest.raises(asyncio.CancelledError):
            await run
    assert await graph.run({"x": 1}, "x") == [2]


@pytest.mark.parametrize("size", [1, LARGE, "object"])
@pytest.mark.parametrize("failing", [[0], [1], [0, 1]], ids=["sender", "receiver", "both"])
async def test_messages_stay_in_step_after_a_failure(world, size, failing):
    graph = Graph()
    graph.add(check, reads="fails")
    graph.barrier()
    for name in "ab":
        if world.rank == 0:
            graph.collective(world.send_object if size == "object" else world.send, name, 1)
        elif size == "object":
            graph.collective(world.recv_object, 0, writes=name)
        else:
            graph.collective(world.recv, name, 0)

    async def run(value, fails):
        length, value = (LARGE if size == "object" else size), value * (world.rank == 0)
        inputs = {"a": np.full(length, value), "b": np.full(length, -value), "fails": fails}
        return [x[-1] for x in await graph.run(inputs, ["a", "b"])]

    if world.rank in failing:
        with pytest.raises(KeyError):
            await run(1, True)
    elif world.rank == 1:
        with pytest.raises(aiocoll.MismatchError, match=r"rank 0 skipped the send .* KeyError"):
            await run(1, False)
    else:
        await run(1, False)
    assert await run(2, False) == [2, -2]


async def test_a_cancelled_receive_from_any_rank_takes_no_message(world):
    graph = Graph()
    graph.collective(world.recv_object, writes="request")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(graph.run(), 0.02)
    await world.barrier()
    await world.send_object("first", 1 - world.rank)
    assert await graph.run(fetch="request") == ["first"]


async def test_a_message_that_does_not_fit_stays_queued(world):
    graph = Graph()
    graph.collective(world.recv, "x", world.rank)
    await world.send(np.ones(3), world.rank)
    with pytest.raises(aiocoll.MismatchError, match=r"float64\[3\]"):
        await graph.run({"x": np.zeros(2)})
    assert (await graph.run({"x": np.zeros(3)}, "x"))[0].tolist() == [1, 1, 1]


async def test_a_skipped_receive_with_no_array_aborts_the_group(world):
    graph = Graph()
    if world.rank == 0:
        graph.collective(world.send, "x", 1)
    else:
        graph.add(lambda: check(True), writes="x")
        graph.collective(world.recv, "x", 0)
    error, message = (
        (KeyError, "was aborted") if world.rank else (aiocoll.PeerFailedError, "rank 1")
    )
    with pytest.raises(error, match=message):
        await graph.run({"x": np.ones(LARGE)})
