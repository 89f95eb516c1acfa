"""Sends, receives and objects."""

import asyncio
import json
import math
import threading
import tracemalloc

import numpy as np
import pytest
from support import until

import aiocoll

pytestmark = pytest.mark.ranks(2)


@pytest.mark.ranks(3)
async def test_any_source_says_which(world):
    if world.rank:
        await world.send(np.array([world.rank]), 0, tag=2**62 - 1)
        return
    works = [world.recv(np.zeros(1, int), aiocoll.ANY, tag=2**62 - 1) for _ in range(2)]
    assert sorted([((await work)[0], work.source) for work in works]) == [(1, 1), (2, 2)]


async def test_none_is_no_neighbour(world):
    out, (dst, src) = np.zeros(1), [(1, None), (None, 0)][world.rank]
    assert await world.sendrecv(np.ones(1), dst, out, src) is out
    assert out == [world.rank]
    assert await world.send(out, None) is None
    assert await world.recv(out, None) is out
    assert await world.send_object(1, None) is await world.recv_object(None) is None


@pytest.mark.parametrize("length", [4, 50_000])
async def test_a_message_that_does_not_fit_stays_queued(world, length):
    sending = world.send(np.arange(length, dtype="int32"), 1 - world.rank)
    for wrong in (np.ones(length + 1, "int32"), np.ones(length, "float32")):
        with pytest.raises(aiocoll.MismatchError, match=rf"which is int32\[{length}\]"):
            await world.recv(wrong)
        assert (wrong == 1).all()
    with pytest.raises(aiocoll.MismatchError):
        await world.recv_object()
    assert (await world.recv(np.empty((2, length // 2), "int32")))[1, -1] == length - 1
    await sending


async def test_a_sendrecv_that_does_not_fit_fails_on_both_sides(world):
    peer = 1 - world.rank
    with pytest.raises(aiocoll.MismatchError):
        await world.sendrecv(np.ones(50_000), peer, np.ones(3), peer)
    assert (await world.recv(np.zeros(50_000), peer) == 1).all()


async def test_a_send_that_times_out_is_withdrawn(world):
    if world.rank == 0:
        with pytest.raises(aiocoll.OperationTimeout) as timeout:
            await world.send(np.zeros(50_000), 1, timeout=0.02)
        assert timeout.value.missing == [1]
        await world.send_object("now", 1, tag=1)
        await world.send(np.ones(50_000), 1)
    else:
        await world.recv_object(0, tag=1)
        assert (await world.recv(np.empty(50_000), 0) == 1).all()


@pytest.mark.parametrize("world_options", [{"timeout": 0.05}], ids=["shm"])
async def test_the_groups_timeout_spares_an_idle_server(world):
    if world.rank == 0:
        await asyncio.sleep(0.3)
        await world.send_object("work", 1)
        await world.barrier(timeout=math.inf)
    else:
        barrier = world.barrier(timeout=math.inf)
        assert await world.recv_object(0) == "work"
        await barrier


async def test_a_fast_sender_is_held_back_and_keeps_its_order(world):
    count, x = 20_000, np.zeros(60)
    if world.rank == 0:
        sends = [world.send(np.full(60, float(number)), 1) for number in range(count)]
        await world.barrier()
        assert not sends[-1].is_completed()
        await world.barrier()
        for send in sends:
            await send
    else:
        await world.barrier()
        await world.barrier()
        for number in range(count):
            assert (await world.recv(x, 0))[-1] == number


@pytest.mark.ranks(3)
async def test_objects_of_any_size_need_no_hint(world):
    sizes = [10, 33 << 10, 5 << 20]
    receives = [world.recv_object() for _ in range(6)] if world.rank == 0 else []
    await world.barrier()
    for size in sizes if world.rank else []:
        await world.send_object(b"%d" % world.rank * size, 0)
    received = sorted([(await work, work.source) for work in receives])
    assert received == [(b"%d" % r * size, r) for r in (1, 2) for size in sizes][: len(receives)]


async def test_arrays_inside_an_object_are_not_copied(world):
    arrays = {
        "c": np.ones((500, 500)),
        "f": np.ones((300, 301), order="F"),
        "odd": np.ones(1027, "u1"),
    }
    tracemalloc.start()
    sending = world.send_object(arrays, 1 - world.rank)
    received = await world.recv_object()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    await sending
    assert peak < arrays["f"].nbytes
    for name, array in received.items():
        assert array.flags.writeable and array.flags.aligned
        np.testing.assert_array_equal(array, arrays[name], strict=True)


async def test_an_unpicklable_object_fails_its_call_and_no_more(world):
    with pytest.raises(TypeError, match="pickle"):
        world.send_object(threading.Lock(), 0)
    with pytest.raises((TypeError, aiocoll.MismatchError)[world.rank], match="cannot pickle"):
        await world.broadcast_object(threading.Lock(), 0)
    assert await world.broadcast_object("fine", 0) == "fine"


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


async def test_an_object_that_cannot_be_loaded_names_its_sender(world):
    if world.rank == 1:
        await world.send_object(Unloadable(), 0)
        await world.broadcast_object(Unloadable(), 1)
    else:
        with pytest.raises(ValueError, match="from rank 1"):
            await anext(world.messages())
        with pytest.raises(ValueError, match="from rank 1"):
            await world.broadcast_object(None, 1)
    with pytest.raises(ValueError, match="from rank 1"):
        await world.all_gather_object(Unloadable() if world.rank else "fine")


async def test_an_object_that_cannot_be_loaded_raises_at_the_receiver(world):
    for obj in (Unloadable(), "next"):
        await world.send_object(obj, 1 - world.rank)
    with pytest.raises(ValueError, match="not a number"):
        await world.recv_object()
    assert await world.recv_object() == "next"


@pytest.mark.parametrize("world_options", [{"serializer": json}], ids=["shm"])
async def test_a_serializer_replaces_pickle(world):
    subgroup = await world.split(0)
    assert await subgroup.all_gather_object((world.rank,)) == [[0], [1]]


@pytest.mark.ranks(3)
async def test_messages_reports_a_failed_source_once_and_goes_on(world):
    if world.rank == 1:
        world.abort()
    elif world.rank == 2:
        await world.recv_object(0)
        await world.send_object("still here", 0)
        await world.aclose()
    else:
        messages = world.messages()
        with pytest.raises(aiocoll.PeerFailedError) as failure:
            await anext(messages)
        assert failure.value.ranks == [1]
        await world.send_object("go", 2)
        assert [message async for message in messages] == [aiocoll.Message(2, "still here")]


async def test_a_send_that_is_never_received_fails_when_the_receiver_closes(world, caplog):
    if world.rank == 1:
        await world.barrier()
        await world.aclose()
        return
    work = world.send(np.ones(50_000), 1)
    world.send(np.ones(50_000), 1, tag=5)
    await world.barrier()
    with pytest.raises(aiocoll.PeerFailedError, match="Rank 1 closed the group"):
        await work
    await until(lambda: "nobody waited for a send" in caplog.text)
    with pytest.raises(aiocoll.PeerFailedError):
        await world.sendrecv(np.ones(1), 1, np.ones(1), 0)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda world, x: world.send(x, 2)),
        (ValueError, lambda world, x: world.recv(x, -1)),
        (TypeError, lambda world, x: world.send(x, aiocoll.ANY)),
        (TypeError, lambda world, x: world.send(x, 0.0)),
        (ValueError, lambda world, x: world.send(x, 0, tag=-1)),
        (ValueError, lambda world, x: world.send(x, 0, tag=2**62)),
        (ValueError, lambda world, x: world.recv(x, timeout=math.nan)),
        (TypeError, lambda world, x: world.recv(x, timeout="1")),
        (TypeError, lambda world, x: world.sendrecv("1", 0, x, 0)),
        (ValueError, lambda world, x: world.all_reduce(x, "mean")),
        (TypeError, lambda world, x: world.all_reduce(x, sum)),
        (ValueError, lambda world, x: world.all_reduce(x, out=np.ones(4))),
        (TypeError, lambda world, x: world.all_reduce(x, out=np.ones(3, int))),
        (ValueError, lambda world, x: world.all_to_all(x)),
        (ValueError, lambda world, x: world.barrier(name="n" * 1025)),
        (TypeError, lambda world, x: world.barrier(name=5)),
        (ValueError, lambda world, x: world.all_to_all_v([x])),
        (TypeError, lambda world, x: world.all_to_all_v([x, x.astype(int)])),
        (ValueError, lambda world, x: world.new_group([0, 0])),
        (TypeError, lambda world, x: world.split("red")),
    ],
)
@pytest.mark.parametrize("world_options", [{}], ids=["shm"])
async def test_a_bad_argument_is_refused_at_the_call(world, error, call):
    x = np.ones(3)
    with pytest.raises(error):
        call(world, x)
    assert (await world.all_reduce(x) == 2).all()


@pytest.mark.parametrize("ending", ["cancel", "mismatch"])
async def test_a_sendrecv_that_ends_early_lets_go_of_its_input(world, ending):
    x, out = np.ones(50_000), np.zeros(3)
    if world.rank == 0:
        work = world.sendrecv(x, 1, out, 1)
        if ending == "cancel":
            assert work.cancel()
        else:
            with pytest.raises(aiocoll.MismatchError, match="sendrecv"):
                await work
        assert work.is_completed()
        x[:] = -7
        await world.broadcast(x, 0)
    else:
        await world.send(np.zeros(4), 0 if ending == "mismatch" else None)
        await world.broadcast(x, 0)
        assert (await world.recv(x, 0) == 1).all()


async def test_a_message_that_goes_back_is_not_what_the_user_wrote_over_it(world):
    sending, out = world.send(np.ones(50_000), 1 - world.rank), np.zeros(50_000)
    work = world.recv(out)
    await until(work.is_completed)
    out[:] = -7
    assert work.cancel()
    assert (await world.recv(out) == 1).all()
    await sending


@pytest.mark.ranks(3)
async def test_a_failure_that_nobody_saw_is_reported_again(world):
    if world.rank == 1:
        world.abort()
    elif world.rank == 2:
        assert await world.recv_object(0) == "done"
    else:
        await until(lambda: world.failed_ranks)
        world.recv_object().cancel()
        with pytest.raises(aiocoll.PeerFailedError):
            await world.recv_object(timeout=20)
        await world.send_object("done", 2)


@pytest.mark.ranks(1)
async def test_messages_ends_in_a_world_of_one(world):
    world.send_object(bytes(100_000), 0)
    assert [len(message.data) async for message in world.messages()] == [100_000]
