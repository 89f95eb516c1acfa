"""Several ranks inside one process."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

import aiocoll
import aiocoll.testing
from aiocoll.testing import local_groups


@pytest.mark.parametrize("n", [1, 2, 5])
def test_calls_do_not_block_without_a_loop(n):
    with local_groups(n) as groups:
        assert [(group.rank, group.size) for group in groups] == [(rank, n) for rank in range(n)]
        works = [group.all_reduce(np.full(3, group.rank + 1)) for group in groups]
        assert [work.wait().tolist() for work in works] == [[n * (n + 1) // 2] * 3] * n


async def test_under_a_running_loop():
    with local_groups(3) as groups:
        names = await asyncio.gather(*(g.all_gather_object(f"r{g.rank}") for g in groups))
    assert names == [["r0", "r1", "r2"]] * 3


def test_leaving_closes_subgroups_too_and_waits_for_no_receiver():
    with local_groups(2) as groups:
        halves = [work.wait() for work in [group.split(0) for group in groups]]
        sends = [group.send(np.zeros(1 << 20), 1 - group.rank) for group in groups]
    assert all(isinstance(send.exception(), aiocoll.PeerFailedError) for send in sends)
    for group in [*groups, *halves]:
        with pytest.raises(aiocoll.GroupClosedError):
            group.barrier().wait()


def test_an_exception_aborts():
    with pytest.raises(KeyError), local_groups(2) as groups:
        pending = groups[0].barrier()
        raise KeyError
    assert isinstance(pending.exception(), aiocoll.GroupClosedError)


def test_options_reach_the_groups():
    with local_groups(2, timeout=0.05) as groups, pytest.raises(aiocoll.OperationTimeout) as caught:
        groups[0].barrier().wait()
    assert caught.value.missing == [1]


def test_two_worlds_are_independent():
    with local_groups(2) as first, local_groups(2) as second:
        first[0].send_object("first", 1).wait()
        second[0].send_object("second", 1).wait()
        assert second[1].recv_object(0).wait() == "second"
        assert first[1].recv_object(0).wait() == "first"


@pytest.mark.parametrize(
    ("n", "options", "error", "text"),
    [
        (0, {}, ValueError, "at least 1"),
        (2.0, {}, TypeError, "n must"),
        (2, {"transport": "pigeon"}, ValueError, "pigeon"),
    ],
)
def test_bad_arguments(n, options, error, text):
    with pytest.raises(error, match=text), local_groups(n, **options):
        pass


def test_the_package_needs_no_pytest():
    program = "import sys; sys.modules['pytest'] = None; from aiocoll.testing import *"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
    assert aiocoll.testing.__all__ == ["local_groups"]
