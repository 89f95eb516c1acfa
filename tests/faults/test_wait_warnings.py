"""A long wait for a message says what is wrong, once, and an idle server stays quiet."""

import re

import pytest
from support import without_slow_start

SOON = {"AIOCOLL_WARN_AFTER": "0.2"}


@pytest.mark.parametrize(
    "wait",
    [
        "await world.recv_object(peer)",
        "await world.recv_object()",
        "await asyncio.wait_for(world.recv_object(peer), 30)",
        "await asyncio.gather(world.send(np.ones(10**6), peer), world.recv_object(peer, 3))",
    ],
    ids=["source", "any", "wait_for", "gather"],
)
def test_awaited_waits_in_a_cycle_warn_once(job, wait):
    result = job(
        f"""
        import logging
        async def main(world):
            peer, loop = 1 - world.rank, asyncio.get_running_loop()
            end = lambda: loop.call_later(0.8, os._exit, 0)  # Time enough to warn again.
            logging.getLogger("aiocoll").addFilter(lambda _: loop.call_soon_threadsafe(end))
            {wait}
        aiocoll.run(main)
        """,
        **SOON,
    )
    warning = (
        r"rank {} of group .world. has waited \d s in .* at job.py:10, and the waits form a cy"
    )
    assert [len(re.findall(warning.format(rank), result.stderr)) for rank in (0, 1)] == [1, 1]
    assert re.search(r"  rank 1: .* at job.py:10 in group .world. needs rank 0\n", result.stderr)


def test_a_cycle_through_a_collective_warns(job):
    result = job(
        """
        import logging
        logging.getLogger("aiocoll").addFilter(lambda it: "cycle" in it.msg and not warned.set())
        async def main(world):
            if world.rank:
                return await world.barrier()
            receive = asyncio.ensure_future(world.recv_object(1))
            receive.add_done_callback(lambda _: None)
            await asyncio.to_thread(warned.wait)
            receive.cancel()
            await world.barrier()
        import threading
        warned = threading.Event()
        aiocoll.run(main)
        """,
        3,
        **SOON,
    )
    assert 'rank 1: barrier() at job.py:9 in group "world" needs rank 0\n' in result.stderr.replace(
        "ranks 1, 2", "rank 1"
    )


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_idle_servers_stay_quiet(job, loop):
    result = job(
        f"""
        import {loop}
        async def main():
            async with await aiocoll.init_async() as world:
                if world.rank:
                    while await world.recv_object(0):
                        pass
                    return
                await asyncio.sleep(0.7)  # With nothing to wait for.
                for source in aiocoll.ANY, 1:  # A listener beside it; and then beside a socket.
                    listener = asyncio.ensure_future(listen(world, source))
                    await world.send_object(True, 1)
                    await asyncio.sleep(0.7)
                    listener.cancel()
                    server = await asyncio.start_server(print, "127.0.0.1", 0)
                await world.send_object(False, 1)
        async def listen(world, source):
            await world.recv_object(source)
        {loop}.run(main())
        """,
        **SOON,
    )
    assert (result.returncode, without_slow_start(result.stderr)) == (0, "")


def test_a_message_under_another_tag_is_mentioned_while_waiting_at_the_timeout_and_at_close(
    any_job,
):
    result = any_job(
        """
        with aiocoll.init() as world:
            if world.rank == 0:
                world.send(np.ones(4), 1, tag=11)
            world.barrier()
            try:
                world.rank and world.recv(np.ones(4), 0, tag=1, timeout=1.5)
            except aiocoll.OperationTimeout as error:
                print(error)
            world.send(b"", 0) if world.rank else world.recv(bytearray(), 1)
        """,
        **SOON,
    )
    queued = "a message from rank 0 under tag 11 lies queued"
    assert (result.returncode, result.stdout.count(queued), result.stderr.count(queued)) == (
        0,
        1,
        1,
    )
    assert 'rank 1 is closing group "world", and drops what it never received' in result.stderr
    assert "messages from rank 0 under tag 11\n" in result.stderr


def test_messages_that_flow_past_a_listener_are_no_reason_to_warn(job):
    result = job(
        """
        async def main(world):
            if world.rank == 0:
                for step in range(50):
                    await world.send_object(step, 1)
                    await asyncio.sleep(0.015)
                return await world.send_object("stop", 1, tag=1)
            async def consume():
                for step in range(50):
                    await asyncio.sleep(0.016)
                    await world.recv_object(0)
            await asyncio.gather(consume(), world.recv_object(0, tag=1))
        aiocoll.run(main)
        """,
        AIOCOLL_WARN_AFTER="0.5",
    )
    assert (result.returncode, without_slow_start(result.stderr)) == (0, "")


def test_a_warning_that_is_an_error_in_a_finalizer_does_not_fail_the_rank(job):
    result = job(
        """
        import warnings
        warnings.simplefilter("error")
        with aiocoll.init() as world:
            world.recv_object(0, sync_op=False)
            print(world.all_reduce(7).result())
        """,
        launcher="python",
    )
    assert (result.returncode, result.stdout) == (0, "7\n")
    assert "never awaited" in result.stderr
