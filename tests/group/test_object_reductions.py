"""Reductions and all_to_all of objects, and tensors inside objects."""

import json
import operator

import numpy as np
import pytest
from support import TINY

import aiocoll
from aiocoll import Work
from aiocoll.testing import local_groups

LARGE = 300_000  # Bytes that are too many to gather.


@pytest.mark.ranks(3)
async def test_rank_order_is_kept(world):
    rank = world.rank
    assert await world.all_reduce_object((abs(rank - 1), rank), min) == (0, 1)
    for sizes in (1, 1, 1), (1, LARGE, 1), (LARGE, 0, LARGE):
        texts = [letter * size for letter, size in zip("abc", sizes, strict=True)]
        own = [texts[rank]]
        assert await world.all_reduce_object(own, operator.iadd) == texts
        assert own == [texts[rank]]
        works = [world.reduce_object(texts[rank], dst, operator.add) for dst in range(3)]
        assert await Work.all(works) == [
            "".join(texts) if dst == rank else None for dst in range(3)
        ]
        parts = await world.all_to_all_object([(rank, text) for text in texts])
        assert parts == [(source, texts[rank]) for source in range(3)]


@pytest.mark.parametrize("size", [1, 2, 7])
async def test_large_objects_take_logarithmically_many_steps(size, monkeypatch):
    monkeypatch.setenv("_AIOCOLL_TUNING", f"{TINY},placement=123")
    calls = np.zeros(size, int)

    def join_on(rank):
        def join(left, right):
            calls[rank] += 1
            return np.concatenate([left, right])

        return join

    with local_groups(size, timeout=20, sync_op=False) as groups:
        taker = groups[0].recv_object(0, aiocoll.ANY)
        works = [g.all_reduce_object(np.full(500, g.rank), join_on(g.rank)) for g in groups]
        for result in await Work.all(works):
            assert (result == np.repeat(range(size), 500)).all()
        assert calls.sum() == size - 1 and calls.max() == (size - 1).bit_length()
        for dst in range(size):
            works = [g.reduce_object([g.rank] * 900, dst, operator.add) for g in groups]
            assert [bool(result) for result in await Work.all(works)] == [
                r == dst for r in range(size)
            ]
        assert taker.cancel()


@pytest.mark.parametrize("padding", [0, LARGE])
@pytest.mark.parametrize("serializer", [None, json])
async def test_every_rank_hears_that_the_function_raised(padding, serializer):
    def picky(left, right):
        if right[0] == 3:
            raise KeyError("not three")
        return left

    with local_groups(4, timeout=20, sync_op=False, serializer=serializer) as groups:
        for work in [g.reduce_object([g.rank, " " * padding], 1, picky) for g in groups]:
            with pytest.raises((KeyError, aiocoll.CommunicationError), match="not three"):
                await work
        assert await Work.all([g.all_reduce_object(g.rank, max) for g in groups]) == [3] * 4


async def test_calls_are_checked_and_a_failure_is_passed_on():
    with local_groups(3, timeout=20, sync_op=False) as groups:
        works = [group.all_reduce_object(1, max) for group in groups[1:]]
        with pytest.raises(TypeError, match="fn must be a function"):
            groups[0].all_reduce_object(1, "sum")
        works += [group.reduce_object(1, group.rank // 2, max) for group in groups]
        for work in works:
            with pytest.raises(aiocoll.MismatchError, match=r"reduce_object\("):
                await work

        def leave(left, _right):
            groups[0].abort()
            return left

        works = [group.all_reduce_object(bytes(LARGE), leave) for group in groups]
        for work, kind in zip(works, ["GroupClosed", "PeerFailed", "PeerFailed"], strict=True):
            with pytest.raises(getattr(aiocoll, f"{kind}Error")):
                await work


async def test_tensors_are_sent_from_where_they_lie():
    torch = pytest.importorskip("torch")
    base, marked = torch.arange(60_000.0).reshape(10, 20, 30, 10), torch.ones(500)
    marked.note = "kept"
    tensors = {
        "plain": base,
        "tied": base.detach(),
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "slice": base[3],
        "gaps": base[:, ::2, 1],
        "expanded": torch.ones(400).expand(7, 400),
        "bfloat16": base.bfloat16(),
        "parameter": torch.nn.Parameter(base.double()),
        "conjugate": torch.tensor([1j]).conj(),
        "small": torch.tensor(3),
        "empty": torch.ones(0, 2),
        "marked": marked,
    }
    with local_groups(2, timeout=20, sync_op=False) as (sender, receiver):
        work = sender.send_object(tensors, 1)
        with pytest.raises(ValueError, match="unfinished send_object"):
            sender.recv(base, 1)
        got, _ = await Work.all([receiver.recv_object(0), work])
    torch.testing.assert_close(got, tensors, rtol=0, atol=0)
    assert got["tied"].data_ptr() == got["plain"].data_ptr() != base.data_ptr()
    assert got["channels last"].stride() == tensors["channels last"].stride()
    assert got["slice"].untyped_storage().nbytes() == base[3].nbytes
    assert type(got["parameter"]) is torch.nn.Parameter and got["parameter"].requires_grad
    assert got["marked"].note == "kept"
