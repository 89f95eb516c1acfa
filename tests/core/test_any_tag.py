"""Receives that leave the tag, the shape or the dtype open, and probes."""

import asyncio
import random

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.trees import LAYOUTS

import aiocoll
from aiocoll import ANY, Envelope, Work
from aiocoll._lowlevel import OwnTag
from aiocoll.testing import local_groups

DTYPES = ["bool", "i2", "f8", "c16", ml_dtypes.bfloat16, "M8[s]", "U3", [("a", "u1"), ("b", "f4")]]
SHAPES = [(), (0,), (2, 0, 3), (5,), (3, 4), (1, 2, 1, 2, 1, 2), (20_000,), (150, 130)]


@pytest.fixture
def pair():
    with local_groups(2, timeout=20, sync_op=False) as groups:
        yield groups


def messages_of(rank):
    rng = random.Random(rank)
    for _ in range(40):
        values = np.random.default_rng(rng.getrandbits(32)).integers(9, size=rng.choice(SHAPES))
        yield rng.choice([0, 1, 2, 2**62 - 1]), np.array(values).astype(rng.choice(DTYPES))


@pytest.mark.ranks(3)
async def test_each_source_s_messages_arrive_in_order(world):
    rng = random.Random(1)
    if world.rank:
        sends = [world.send(rng.choice(LAYOUTS)(x), 0, tag) for tag, x in messages_of(world.rank)]
        return await Work.all(sends)
    expected = {rank: list(messages_of(rank)) for rank in (1, 2)}
    while sources := [rank for rank in expected if expected[rank]]:
        src, envelope = rng.choice([ANY, *sources]), None
        if rng.random() < 0.5:
            envelope = await world.probe(src, ANY)
        work = world.recv(None, src, ANY)
        array = await work
        tag, x = expected[work.source].pop(0)
        assert (work.tag, array.shape, array.dtype) == (tag, x.shape, x.dtype)
        assert envelope in (None, Envelope(work.source, tag, x.shape, x.dtype))
        assert array.tobytes() == x.tobytes() and array.flags.writeable


async def test_the_oldest_receive_takes_a_message_and_a_probe_sees_only_one_that_stays(pair):
    probe = pair[1].probe(tag=ANY)
    works = [pair[1].recv_object(0, 5), pair[1].recv_object(tag=ANY), pair[1].recv_object(0, 5)]
    assert works[1].tag is None
    await Work.all([pair[0].send_object(text, 1, 5) for text in "abc"])
    assert await Work.all(works) == ["a", "b", "c"] and works[1].tag == 5
    assert not probe.is_completed()
    await pair[0].send([np.ones(2)], 1, 6)
    assert await probe == Envelope(0, 6, None, None) == await pair[1].probe(0, 6)
    with pytest.raises(aiocoll.MismatchError, match=r"recv\(src=0, tag=ANY\).* is a tree"):
        await pair[1].recv(None, 0, ANY)
    assert (await pair[1].recv([np.zeros(2)], tag=ANY))[0].all()


@pytest.mark.parametrize("size", [3, 100_000])
async def test_a_withdrawn_receive_puts_its_message_back_in_its_place(pair, size):
    receive = pair[1].recv(None, 0, ANY)
    await pair[0].send(np.full((1, size), 1), 1, 8)
    second = pair[0].send(np.full((1, size), 2), 1, 7)
    await Work.any([receive])
    assert receive.is_completed() and receive.cancel()
    for value in 1, 2:
        assert_array_equal(
            await pair[1].recv(None, tag=ANY), np.full((1, size), value), strict=True
        )
    await second


async def test_the_library_s_own_messages_are_not_taken(pair):
    early = pair[1].recv_object(tag=ANY)
    for text, tag in ("own", OwnTag(3)), ("first", 3), ("second", 4):
        await pair[0].send_object(text, 1, tag)
    assert await early == "first" and (await pair[1].probe(tag=ANY)).tag == 4
    pair[0].close()
    assert [(m.data, m.tag) async for m in pair[1].messages(tag=ANY)] == [("second", 4)]
    assert await pair[1].recv_object(0, 3) == "own"


async def test_a_probe_ends_as_a_receive_does(pair):
    with pytest.raises(aiocoll.OperationTimeout, match=r"probe\(src=0, tag=ANY\)"):
        await pair[1].probe(0, ANY, timeout=0.01)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pair[1].probe(), 0.01)
    assert await pair[1].probe(None) is None
    with pytest.raises(TypeError, match="only a receive may have tag=ANY"):
        pair[0].sendrecv(b"", 1, None, 1, ANY)
    probe = pair[1].probe(0, ANY)
    pair[0].abort()
    with pytest.raises(aiocoll.PeerFailedError):
        await probe
