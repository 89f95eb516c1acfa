"""The TCP link: whom it connects, and what it makes of deaths, stops and partitions."""

import asyncio
import contextlib
import os
import signal
import socket
import time

import numpy as np
import pytest
from aiocoll.transports.tcp import _connect, _connector
from support import process_state, until

import aiocoll
from aiocoll._world import service
from aiocoll.testing import local_groups

JOIN = """
        rank, size = int(os.environ["TEST_RANK"]), int(os.environ["TEST_SIZE"])
        world = aiocoll.init(address="node0:29600", rank=rank, size=size, secret="s", timeout=30)
        def wait_for(file):
            while not os.path.exists(file):
                time.sleep(0.01)
"""


@pytest.fixture
def connections(monkeypatch):
    """The pairs of ranks that have connected. Each rank has a host of its own."""
    pairs, take = set(), _connector.TcpLink._take

    def note(link, peer, connection, *, has_dialled):
        pairs.add(frozenset([link._rank, peer]))
        take(link, peer, connection, has_dialled=has_dialled)

    monkeypatch.setenv("_AIOCOLL_TUNING", "ranks_per_host=1")
    monkeypatch.setattr(_connector.TcpLink, "_take", note)
    return pairs


@pytest.fixture
def ring(monkeypatch, connections):
    """Six ranks, each connected only to its neighbours."""
    monkeypatch.setattr(_connect, "_is_needed_at_once", lambda a, b, n: abs(b - a) in (1, n - 1))
    with local_groups(6, transport="auto", timeout=30) as groups:
        yield groups


async def test_collectives_and_closing_stay_far_below_a_full_mesh(connections, monkeypatch):
    monkeypatch.setenv("AIOCOLL_WARN_AFTER", "inf")
    size, x = 64, np.arange(64 * 2000.0)

    async def everything(world):
        for length in (size, len(x)):
            assert (await world.all_reduce(x[:length].copy()) == size * x[:length]).all()
            share = np.split(x[:length], size)[world.rank]
            assert (await world.all_gather(share)).ravel().tolist() == x[:length].tolist()
            assert (await world.reduce_scatter(x[:length]) == size * share).all()
            assert (await world.broadcast(x[:length] * world.rank, 1) == x[:length]).all()
        assert await world.all_gather_object(world.rank) == list(range(size))
        half = await world.split(world.rank // 32)
        assert await half.all_reduce(1) == 32
        await half.aclose()
        await world.aclose()

    with local_groups(size, transport="auto", timeout=100) as groups:
        await asyncio.gather(*map(everything, groups))
    await until(lambda: not service.closing_links())
    print(len(connections), "connections")
    assert size < len(connections) < size * (size - 1) / 2 / 3


async def test_ranks_that_call_each_other_at_once_get_one_connection(ring):
    async def swap(world):
        return await world.all_to_all(np.full((6, 20_000), world.rank))

    assert all(x[:, 0].tolist() == [*range(6)] for x in await asyncio.gather(*map(swap, ring)))


async def test_a_goodbye_waits_for_a_connection(ring, connections):
    subgroups = await asyncio.gather(*(world.new_group([0, 3]) for world in ring))
    before = set(connections)
    subgroups[3].close()
    assert connections == before
    with pytest.raises(aiocoll.PeerFailedError, match="Rank 1 closed the group"):
        await subgroups[0].recv_object(1)


async def test_goodbyes_do_not_pile_up_for_ever(ring, connections):
    assert {0, 3} not in connections
    for context in range(100, 500):
        ring[0]._subgroup(context, [0, 3]).close()
    await until(lambda: {0, 3} in connections)


async def test_ranks_that_were_never_connected_are_seen_to_have_closed(ring):
    await ring[2].send_object("last words", 0)
    for world in ring[1:]:
        await world.aclose()
    await until(lambda: not service.closing_links())
    assert [each.data async for each in ring[0].messages()] == ["last words"]
    assert ring[0].failed_ranks == []


async def test_a_failure_is_told_to_ranks_that_were_never_connected(ring):
    with contextlib.suppress(KeyError), ring[3]:
        raise KeyError("the cause")
    await until(lambda: not service.closing_links())
    with pytest.raises(aiocoll.PeerFailedError, match="KeyError: 'the cause'"):
        await ring[0].recv_object(3)


def test_a_death_is_noticed_by_ranks_that_were_never_connected(job):
    source = """
        from aiocoll.transports.tcp import _connect
        _connect._is_needed_at_once = lambda a, b, n: abs(b - a) == 1
        world = aiocoll.init("tcp")
        if world.rank == 3:
            if os.fork() == 0:  # It must not keep the connections alive.
                os.closerange(0, 3)
                while not os.path.exists("noticed"):
                    time.sleep(0.01)
            os._exit(0)
        while not world.failed_ranks:
            time.sleep(0.01)
        print(world.failed_ranks, world.shrink().result().all_reduce(1).result())
        open("noticed", "w").close()
    """
    assert job(source, 4).stdout == "[3] 3\n" * 3


@pytest.mark.parametrize("ending", ["world.close()", "os._exit(0)", ""])
def test_what_a_rank_has_sent_arrives_after_it_has_ended(hosts, ending):
    source = f"""
        x = np.arange(300_000)
        if rank == 0:
            world.send(x, 1)
            {ending}
        else:
            work = world.recv(np.empty_like(x), 0, sync_op=False)
            while not work.is_completed():  # A closed socket would answer these with a reset.
                world._runtime.engine.notify(0, b'["chatter", {{}}]')
                time.sleep(0.001)
            say((work.result() == x).all())
    """
    hosts.limit_rate("100mbit")
    assert [each.stdout for each in hosts.run(JOIN + source)] == ["", "True\n"]


def test_a_vanished_host_is_dead_and_a_stopped_process_is_not(make_hosts):
    """Rank 1 is stopped with its buffers full. Rank 2's host goes when idle, and rank 3's when its
    process is stopped like rank 1's."""
    source = """
        x = np.arange(4_000_000)
        if rank in (1, 3):
            work = world.recv(np.empty_like(x), 0, sync_op=False)
            world.send_object(None, 0)
            world.recv_object(0, tag=1)
            os.kill(os.getpid(), signal.SIGSTOP)
            say((work.result() == x).all())
        elif rank == 2:
            wait_for("never")
        else:
            for peer in (1, 3):
                world.recv_object(peer)
                world.send_object(None, peer, tag=1)
            wait_for("stopped")
            for peer in (1, 3) * 20:
                world._runtime.engine.notify(peer, b'["filler", {}]' + b" " * 1_000_000)
            sends = [world.send(x, peer, sync_op=False) for peer in (1, 3)]
            open("full", "w").close()
            for work in (world.recv_object(2, sync_op=False), sends[1]):
                try:
                    work.wait()
                except aiocoll.PeerFailedError as error:
                    say(error.ranks, "out of reach" in str(error))
            open("noticed", "w").close()
            sends[0].wait()
            say(world.failed_ranks)
    """
    hosts = make_hosts(4)
    numbers = {"TEST_SIZE": 4, "AIOCOLL_HOST_TIMEOUT": 2}
    ranks = [hosts.start(rank, JOIN + source, TEST_RANK=rank, **numbers) for rank in range(4)]

    def wait_until(condition):
        asyncio.run(until(condition, 40))

    wait_until(lambda: process_state(ranks[1].pid) == process_state(ranks[3].pid) == "T")
    (hosts.folder / "stopped").touch()
    wait_until((hosts.folder / "full").exists)
    time.sleep(1)  # So that rank 1 is stopped for longer than the timeout.
    hosts.partition([2, 3])
    wait_until((hosts.folder / "noticed").exists)
    os.kill(ranks[1].pid, signal.SIGCONT)
    first, second = hosts.finish(*ranks[:2])
    assert (first.stdout, second.stdout) == ("[2] True\n[3] True\n[2, 3]\n", "True\n")


def test_only_the_majority_goes_on_after_a_partition(make_hosts):
    source = """
        try:
            while True:
                world.all_reduce(np.ones(50_000))
                open(f"running {rank}", "w").close()
        except aiocoll.PeerFailedError:
            try:
                say(world.shrink(min_size=2).result().all_reduce(1).result())
            except aiocoll.PeerFailedError as error:
                say(error.ranks)
    """
    hosts = make_hosts(3)
    numbers = {"TEST_SIZE": 3, "AIOCOLL_HOST_TIMEOUT": 2}
    ranks = [hosts.start(rank, JOIN + source, TEST_RANK=rank, **numbers) for rank in range(3)]
    asyncio.run(until(lambda: len(list(hosts.folder.glob("running *"))) == 3, 40))
    hosts.partition([0])
    assert [each.stdout for each in hosts.finish(*ranks)] == ["[1, 2]\n", "2\n", "2\n"]


@pytest.mark.parametrize(
    ("cuts", "kept"), [([(1, 3)], [0, 1, 2, 4]), ([(1, 2), (1, 3), (1, 4)], [0, 2, 3, 4])]
)
async def test_shrink_keeps_no_two_ranks_that_have_lost_each_other(monkeypatch, cuts, kept):
    ends, take = {}, _connector.TcpLink._take

    def keep_an_end(link, peer, connection, *, has_dialled):
        ends[link._rank, peer] = held.enter_context(connection.dup())
        take(link, peer, connection, has_dialled=has_dialled)

    monkeypatch.setattr(_connector.TcpLink, "_take", keep_an_end)
    with contextlib.ExitStack() as held, local_groups(5, transport="tcp", timeout=30) as groups:
        await asyncio.gather(*(each.all_to_all(np.ones((5, 9000))) for each in groups))  # All meet.
        for pair in cuts:
            ends[pair].shutdown(socket.SHUT_RDWR)
        await until(lambda: sum(len(each.failed_ranks) for each in groups) == 2 * len(cuts))
        waits = [each.shrink(min_size=4) for each in groups]
        new = await asyncio.gather(*waits, return_exceptions=True)
        (error,) = (new[rank] for rank in range(5) if rank not in kept)
        assert isinstance(error, aiocoll.OperationTimeout) and "is cut off" in str(error)
        assert [new[rank].ranks for rank in kept] == [kept] * 4
        assert await asyncio.gather(*(new[rank].all_reduce(1) for rank in kept)) == [4] * 4

        waits = [each.shrink(min_size=5) for each in groups]  # The one left out does not count.
        errors = await asyncio.gather(*waits, return_exceptions=True)
        assert all(isinstance(errors[rank], aiocoll.PeerFailedError) for rank in kept)


async def test_a_rank_that_closes_while_it_is_called_has_not_failed(monkeypatch, ring):
    """Its port outlasts its link for a moment, which this draws out."""
    with monkeypatch.context() as slow:
        slow.setattr(_connector.TcpLink, "_stop", lambda *_, **__: None)
        link = ring[3]._runtime.network.over_tcp
        await ring[3].aclose()
        await until(lambda: not service.closing_links())
        receive = ring[0].recv_object(3)
        await asyncio.wait([receive], timeout=0.1)
    link._stop(wait=True)
    with pytest.raises(aiocoll.PeerFailedError, match="Rank 3 closed the group"):
        await receive
    assert ring[0].failed_ranks == []


def test_a_death_that_only_neighbours_see_reaches_other_hosts(job):
    source = """
        from aiocoll.transports.tcp import _connect
        _connect._is_needed_at_once = lambda a, b, n: {a, b} == {1, 2}
        world = aiocoll.init()
        if world.rank == 0:
            os._exit(0)
        while not world.failed_ranks:
            time.sleep(0.01)
        print(world.failed_ranks, world.shrink().result().size)
    """
    assert job(source, 4, _AIOCOLL_TUNING="ranks_per_host=2").stdout == "[0] 3\n" * 3


def test_an_exit_behind_a_stopped_peer_says_so(job):
    source = """
        world = aiocoll.init("tcp", timeout=0.5)
        pid = world.broadcast(os.getpid(), 1, timeout=20).result()
        if world.rank:
            os.kill(pid, signal.SIGSTOP)
        else:
            while open(f"/proc/{pid}/stat").read().split()[2] != "T":
                time.sleep(0.01)
            for _ in range(10):
                world.send(np.ones(8000), 1)
            world.close()
            while aiocoll._world.service.closing_links():
                time.sleep(0.01)
            os.kill(pid, signal.SIGKILL)
    """
    errors = job(source, AIOCOLL_WARN_AFTER="0.2").stderr
    assert "is still sending to rank 1" in errors and "rank 0 gives up sending to rank 1" in errors
