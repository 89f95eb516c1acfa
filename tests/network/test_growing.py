"""`listen`, `accept` and `connect`. The jobs are in one process, unless one has to die or stop."""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import process_state, until

import aiocoll
from aiocoll._group import accept as accept_module
from aiocoll._group import connect as connect_module
from aiocoll._rendezvous import authentication, connections
from aiocoll._world import runtime
from aiocoll.testing import local_groups

SECRET = "open sesame"


@pytest.fixture(autouse=True)
async def _tidy_end():
    yield
    gc.collect()
    await until(lambda: not runtime.running())


@pytest.fixture
def listener():
    with aiocoll.listen("127.0.0.1:0", secret=SECRET) as listener:
        yield listener


def connect(address, **options):
    return asyncio.ensure_future(aiocoll.connect(address, **{"secret": SECRET, **options}))


async def accept(members, *listeners, **options):
    padded = [*listeners, *[None] * len(members)]
    return await asyncio.gather(
        *(m.accept(k, **options) for m, k in zip(members, padded, strict=False))
    )


async def check_and_close(worlds):
    assert [(each.rank, each.size) for each in worlds] == [
        (rank, len(worlds)) for rank in range(len(worlds))
    ]
    sums = await asyncio.gather(*(w.all_reduce(np.full(100_000, w.rank + 1.0)) for w in worlds))
    assert all((each == sum(range(len(worlds) + 1))).all() for each in sums)
    await asyncio.gather(*(each.aclose() for each in worlds))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
async def test_jobs_follow_the_members_in_the_order_of_their_coming(listener, transport):
    with local_groups(2, transport=transport) as members, local_groups(3) as job:
        assert await accept(members, listener) == [None, None]
        first = [connect(listener.address, group=each) for each in job]
        await until(lambda: listener.waiting == 1)
        second = connect(listener.address)
        await until(lambda: listener.waiting == 2)
        grown = await accept(members, None, listener)
        assert listener.waiting == 0
        await check_and_close([*grown, *await asyncio.gather(*first, second)])
        for old in (members, job):
            assert await asyncio.gather(*(each.all_reduce(1) for each in old)) == [len(old)] * len(
                old
            )


async def test_each_member_may_have_a_listener_and_a_secret_of_its_own(listener):
    with local_groups(2) as members, aiocoll.listen("localhost:0", secret=b"\0other") as other:
        late, early = connect(other.address, secret=b"\0other"), connect(listener.address)
        await until(lambda: listener.waiting == other.waiting == 1)
        await check_and_close([*await accept(members, listener, other), await early, await late])


async def test_accept_waits_and_other_collectives_go_on_meanwhile(listener):
    with local_groups(2) as members:
        assert await accept(members, listener, wait=0.05) == [None, None]
        assert await accept(members, wait=1000) == [None, None]
        accepting = asyncio.ensure_future(accept(members, listener, wait=float("inf")))
        await asyncio.sleep(0)
        assert await asyncio.gather(*(each.all_reduce(1) for each in members)) == [2, 2]
        newcomer = await connect(listener.address)
        await check_and_close([*await accepting, newcomer])


async def test_a_blocking_accept(listener):
    with aiocoll.init() as alone:
        assert alone.accept(listener, sync_op=True).result() is None
        newcomer = connect(listener.address)
        work = await asyncio.to_thread(alone.accept, listener, wait=30)
        assert work.is_completed() and work.is_sync()
        await check_and_close([work.result(), await newcomer])


async def test_the_newcomer_may_start_first_and_tries_each_address(address):
    newcomer = connect(["127.0.0.1:1", address])
    await asyncio.sleep(0.05)
    with local_groups(1) as members:
        with aiocoll.listen(address, secret=SECRET) as first:
            await until(lambda: first.waiting)
        with aiocoll.listen(address, secret=SECRET) as second:
            await check_and_close([*await accept(members, second, wait=30), await newcomer])


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(connect_module, "_TURN_SECONDS", 0.2)


def resolve_to(monkeypatch, *ips):
    def resolve(target):
        return [target._replace(host=ip) for ip in ips]

    monkeypatch.setattr(connections.addresses, "resolve", resolve)


async def test_a_job_leaves_listeners_that_nobody_serves(listener, address, short_turns):
    with contextlib.ExitStack() as stack:
        first, foreign, second = (
            stack.enter_context(aiocoll.listen("127.0.0.1:0", secret=secret))
            for secret in (SECRET, "another", SECRET)
        )
        members, job = (stack.enter_context(local_groups(2)) for _ in range(2))
        listed = [first.address, address, foreign.address, second.address, listener.address]
        waits = [connect(listed, group=each) for each in job]
        grown = await accept(members, listener, wait=60)
        await check_and_close([*grown, *await asyncio.gather(*waits)])
        await until(lambda: first.waiting == second.waiting == 0)


async def test_a_job_comes_round_again_to_the_hosts_of_one_name(listener, monkeypatch, short_turns):
    port = listener.address.split(":")[1]
    with local_groups(1) as members, aiocoll.listen(f"127.0.0.2:{port}", secret=SECRET) as other:
        resolve_to(monkeypatch, "127.0.0.1", "127.0.0.2")
        newcomer = connect(f"members:{port}")
        await until(lambda: other.waiting)
        await check_and_close([*await accept(members, listener, wait=60), await newcomer])


async def test_a_job_keeps_its_place_while_no_other_listener_answers(
    listener, address, monkeypatch, short_turns
):
    async def dial(target, *arguments, dial=connections.dial):
        dialled.append(str(target))
        return await dial(target, *arguments)

    dialled = []
    monkeypatch.setattr(connections, "dial", dial)
    resolve_to(monkeypatch, "127.0.0.1", "::1")
    with local_groups(1) as members:
        newcomer = connect([listener.address, listener.address, address])
        await until(lambda: dialled.count(address) >= 2)
        port = listener.address.split(":")[1]
        assert [each for each in dialled if each.endswith(f":{port}")] == [listener.address]
        await check_and_close([*await accept(members, listener, wait=60), await newcomer])


async def test_a_listener_outlives_shrink_and_a_dropped_world_closes(listener):
    with local_groups(2) as members:
        members[1].abort()
        group = await members[0].shrink()
        for size in (2, 3, 4):
            others = [connect(listener.address) for _ in range(size - 1)]
            await until(lambda: listener.waiting == size - 1)  # noqa: B023
            group = await group.accept(listener)
            assert group.size == size
            for other in others:
                (await other).abort()
            group = await group.shrink()
        await until(lambda: len(runtime.running()) == 2)
        group.close()


async def test_a_cancelled_job_gives_up_its_place_as_a_whole(listener):
    with local_groups(2) as job, local_groups(1) as members:
        for quitter in (0, 1):
            waits = [connect(listener.address, group=each) for each in job]
            await until(lambda: listener.waiting)
            waits.pop(quitter).cancel()
            with pytest.raises(aiocoll.PeerFailedError) as caught:
                await waits[0]
            assert caught.value.ranks == [quitter]
            await until(lambda: not listener.waiting)
            assert await accept(members, listener) == [None]
        assert await asyncio.gather(*(each.all_reduce(1) for each in job)) == [2, 2]


async def test_a_job_may_be_cancelled_before_all_its_ranks_have_called(listener):
    with local_groups(2) as job:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connect(listener.address, group=job[1]), 0.01)
        with pytest.raises(aiocoll.PeerFailedError, match="rank 1"):
            await connect(listener.address, group=job[0])


async def test_a_job_that_cannot_fit_in_keeps_no_other_out(listener):
    with local_groups(2) as members:
        misfit = connect(listener.address, transport="tcp")
        await until(lambda: listener.waiting == 1)
        sound = connect(listener.address)
        await until(lambda: listener.waiting == 2)
        while (grown := await accept(members, listener, wait=30)) == [None, None]:
            assert not sound.done()
        await check_and_close([*grown, await sound])
        while not misfit.done():
            assert await accept(members, listener, wait=0.05) == [None, None]
        with pytest.raises(aiocoll.MismatchError, match="transport"):
            await misfit


async def test_jobs_that_use_tcp_inside_get_one_key(listener):
    with local_groups(2, transport="tcp") as members, local_groups(2, transport="tcp") as job:
        waits = [connect(listener.address, group=each) for each in job]
        await check_and_close(
            [*await accept(members, listener, wait=30), *await asyncio.gather(*waits)]
        )


async def test_timeouts_say_how_far_the_job_got(listener, address):
    with local_groups(2) as job:
        waits = [connect(address, timeout=0.1, group=each) for each in job]
        waits.append(connect(listener.address, timeout=0.1))
        errors = await asyncio.gather(*waits, return_exceptions=True)
    assert [type(error) for error in errors] == [aiocoll.OperationTimeout] * 3
    assert all(f"at {address} nothing listens there" in str(error) for error in errors[:2])
    assert "no accept has let it in" in str(errors[2])


async def test_a_job_that_waits_long_is_warned_only_of_its_connect(listener, monkeypatch, caplog):
    monkeypatch.setenv("AIOCOLL_WARN_AFTER", "0.1")
    with local_groups(2) as job:
        attempts = [connect(listener.address, group=each, timeout=1.5) for each in job]
        for outcome in await asyncio.gather(*attempts, return_exceptions=True):
            assert isinstance(outcome, aiocoll.OperationTimeout)
    assert "connect has waited" in caplog.text
    assert "all_gather_v" not in caplog.text


async def test_a_wrong_secret_or_version_is_refused_at_once(listener, caplog):
    with pytest.raises(aiocoll.CommunicationError, match="another secret") as caught:
        await connect(listener.address, secret="guess")
    await until(lambda: "has refused a caller from 127.0.0.1" in caplog.text)
    for secret in (SECRET, "guess"):
        assert secret not in f"{caught.value} {caplog.text} {listener}"

    with socket.create_server(("127.0.0.1", 0)) as newer:
        newcomer = connect(f"127.0.0.1:{newer.getsockname()[1]}")
        with (await asyncio.to_thread(newer.accept))[0] as connection:
            connection.send(b"aiocoll\n\xff\xff\0\2" + bytes(32))
            with pytest.raises(aiocoll.CommunicationError, match="speaks version 65535 of"):
                await newcomer
    assert listener.waiting == 0


async def test_a_listener_that_does_not_know_the_secret_gets_no_job():
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        newcomer = connect(f"127.0.0.1:{impostor.getsockname()[1]}")
        with (await asyncio.to_thread(impostor.accept))[0] as connection:
            connection.send(greeting := connection.recv(44))
            connection.send(proof := connection.recv(32))  # The caller's own proof will not do.
            with pytest.raises(aiocoll.CommunicationError, match="another secret"):
                await newcomer
            assert connection.recv(1) == b"" and SECRET.encode() not in greeting + proof
    assert proof == authentication.derive(SECRET.encode(), b"caller" + greeting * 2)


async def test_bad_arguments(listener, monkeypatch):
    monkeypatch.delenv("AIOCOLL_SECRET", raising=False)
    for secret in (None, "", " \n"):
        with pytest.raises(ValueError, match="AIOCOLL_SECRET"):
            aiocoll.listen("127.0.0.1:0", secret=secret)
        with pytest.raises(ValueError, match="AIOCOLL_SECRET"):
            await aiocoll.connect(listener.address, secret=secret)
    for text in ("", "host", "::1:80", "host:65536", "host:-1", "http://host:80", "[x]:80"):
        with pytest.raises(ValueError, match=r"address must be|port of"):
            aiocoll.listen(text, secret=SECRET)
    with pytest.raises(ValueError, match="at least one"):
        await connect([])
    with pytest.raises(aiocoll.CommunicationError, match="port is in use"):
        aiocoll.listen(listener.address, secret=SECRET)
    with pytest.raises(TypeError, match="send its address"):
        pickle.dumps(listener)
    with local_groups(2) as (first, second):
        for bad in ({"listener": listener.address}, {"listener": None, "wait": -1}):
            with pytest.raises((TypeError, ValueError)):
                first.accept(**bad)
            with pytest.raises(aiocoll.MismatchError, match="refused"):
                await second.accept(None)


async def test_a_secret_from_a_file_may_end_in_a_line_break(listener, monkeypatch):
    monkeypatch.setenv("AIOCOLL_SECRET", f"{SECRET}\r\n")
    with local_groups(1) as members:
        newcomer = connect(f" tcp://{listener.address}\n", secret=None)
        await check_and_close([*await accept(members, listener, wait=30), await newcomer])


NEWCOMER = """
import asyncio, itertools, os, sys, aiocoll
from aiocoll._rendezvous.lines import Line
sends, send = itertools.count(), Line.send
def strike_and_send(line, message):
    if next(sends) == int(sys.argv[3]):
        os.kill(os.getpid(), int(sys.argv[2]))
    send(line, message)
Line.send = strike_and_send
asyncio.run(aiocoll.connect(sys.argv[1])).barrier()
"""


@contextlib.contextmanager
def struck_newcomer(listener, strike, stage):
    """It sends itself the signal just before its message number `stage` to the members."""
    command = [sys.executable, "-c", NEWCOMER, listener.address, str(int(strike)), str(stage)]
    with subprocess.Popen(command, env=os.environ | {"AIOCOLL_SECRET": SECRET}) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
async def test_a_newcomer_that_dies_at_any_stage_costs_one_accept(listener, transport):
    with local_groups(2, transport=transport) as members:
        for stage in range(20):
            with struck_newcomer(listener, signal.SIGKILL, stage):
                await until(lambda: listener.waiting)
                if (grown := await accept(members, listener)) != [None, None]:
                    await asyncio.gather(*(each.barrier() for each in grown))
                    break
            assert await asyncio.gather(*(each.all_reduce(1) for each in members)) == [2, 2]
        assert stage > 5
        await asyncio.gather(*(each.aclose() for each in grown))


@pytest.mark.parametrize("stage", [0, 3])
async def test_a_newcomer_that_stalls_is_left_out_and_comes_again(listener, stage, monkeypatch):
    with local_groups(2) as members, struck_newcomer(listener, signal.SIGSTOP, stage) as process:
        await until(lambda: listener.waiting)
        with monkeypatch.context() as hurried:
            hurried.setattr(accept_module, "_ANSWER_SECONDS", 0.5)
            assert await accept(members, listener) == [None, None]
        await until(lambda: process_state(process.pid) == "T")
        process.send_signal(signal.SIGCONT)
        grown = await accept(members, listener, wait=30)
        await asyncio.gather(*(each.barrier() for each in grown))
        await asyncio.gather(*(each.aclose() for each in grown))


async def test_a_member_that_fails_at_the_end_fails_the_accept_for_all(listener, monkeypatch):
    def make_world_but_not_on_one(self, *arguments, make_world=accept_module._Members.make_world):
        world = make_world(self, *arguments)
        if self.rank == 1 and failures:
            world.close()
            raise failures.pop()
        return world

    failures = [aiocoll.PeerFailedError("as if its last round had failed")]
    monkeypatch.setattr(accept_module._Members, "make_world", make_world_but_not_on_one)
    with local_groups(3) as members:
        newcomer = connect(listener.address)
        assert await accept(members, listener, wait=30) == [None] * 3
        await check_and_close([*await accept(members, listener, wait=30), await newcomer])


async def test_members_get_in_beside_a_thousand_strangers(listener):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    host, port = listener.address.split(":")
    rng = np.random.default_rng(0)
    with contextlib.ExitStack() as strangers, local_groups(1) as members:
        before, threads = descriptors(), threading.active_count()
        for number in range(1000):
            stranger = strangers.enter_context(socket.create_connection((host, int(port)), 20))
            stranger.send([b"", b"aioc", b"aiocoll\n", rng.bytes(100)][number % 4])
        newcomer = connect(listener.address)
        await until(lambda: listener.waiting)
        assert descriptors() - before < 1000 + 150 and threading.active_count() <= threads + 1
        await check_and_close([*await accept(members, listener), await newcomer])


async def test_min_size():
    with local_groups(4) as groups:
        groups.pop().abort()
        for bad in (0, 1.5):
            with pytest.raises((TypeError, ValueError), match="min_size"):
                groups[0].shrink(min_size=bad)
        errors = await asyncio.gather(
            *(g.shrink(min_size=4) for g in groups), return_exceptions=True
        )
        assert [(type(e), e.ranks) for e in errors] == [(aiocoll.PeerFailedError, [3])] * 3
        assert "min_size is 4, but 3 would go on, without rank 3" in str(errors[0])
        await check_and_close(await asyncio.gather(*(g.shrink(min_size=3) for g in groups)))
