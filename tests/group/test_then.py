import asyncio
import contextvars
import functools
import gc
import threading
import weakref

import numpy as np
import pytest
from support import until
from support.plugin_suites import eventually

import aiocoll
from aiocoll._group import then
from aiocoll.testing import local_groups

colour = contextvars.ContextVar("colour")


@pytest.fixture
def pair():
    with local_groups(2) as groups:
        yield groups


def fail(_result):
    raise KeyError("in the middle")


@pytest.mark.ranks(2)
async def test_a_chain_mixes_functions_coroutines_and_works(world):
    loop_thread, threads = threading.current_thread(), []

    def double(x):
        threads.append(threading.current_thread())
        return 2 * x

    async def add_one(x):
        threads.append(threading.current_thread())
        return x + 1

    chain = (
        world.all_reduce(world.rank + 1)
        .then(double)
        .then(lambda x: world.all_reduce(x, name="again", sync_op=False))
        .then(add_one)
        .then(lambda x: add_one(x))
    )
    assert isinstance(chain, aiocoll.Work)
    assert await chain == await chain == chain.result() == 14
    assert [thread is loop_thread for thread in threads] == [False, True, True]


def test_a_script_needs_no_loop(pair):
    first = pair[0].all_reduce(1).then(lambda total: total * 10)
    assert not first.is_completed() and first.exception() is None
    with pytest.raises(aiocoll.OperationTimeout, match=r"then\(.*lambda.*goes on"):
        first.wait(0.01)
    assert pair[1].all_reduce(2).wait() == 3
    assert first.wait() == 30

    async def needs_a_loop(_result): ...

    with pytest.raises(RuntimeError, match="needs a running event loop"):
        first.then(needs_a_loop)
    with pytest.raises(RuntimeError, match="had no running event loop"):
        first.then(lambda x: needs_a_loop(x)).wait()
    with pytest.raises(TypeError, match="needs a function"):
        first.then(3)


@pytest.mark.parametrize("fails", [False, True])
def test_a_long_chain_neither_recurses_nor_keeps_its_results(pair, fails):
    results = []

    def step(x):
        results.append(weakref.ref(x))
        return x + 1

    start = pair[0].recv(np.zeros(1), 1)
    end = functools.reduce(aiocoll.Work.then, [fail] * fails + [step] * 5000, start)
    pair[1].send(np.ones(1), 0).wait()
    if fails:
        with pytest.raises(KeyError, match="in the middle"):
            end.wait()
        assert not results and isinstance(end.exception(), KeyError)
    else:
        assert end.wait() == 5001
        # A thread that has yet to return from its job still holds that one.
        assert eventually(lambda: sum(result() is not None for result in results) <= 2)


async def test_the_error_of_an_operation_surfaces_at_the_end(pair):
    called = []
    chains = [group.all_reduce(np.ones(group.rank)).then(called.append) for group in pair]
    errors = await asyncio.gather(*chains, return_exceptions=True)
    assert [type(error) for error in errors] == [aiocoll.MismatchError] * 2 and not called


async def test_context_variables_carry_over(pair):
    async def on_loop(seen):
        return [*seen, colour.get()]

    colour.set("red")
    chain = pair[0].recv_object(1).then(lambda _message: [colour.get()])
    colour.set("blue")
    chain = chain.then(on_loop)
    colour.set("green")
    await pair[1].send_object(None, 0)
    assert await chain == ["red", "blue"]


async def test_functions_run_side_by_side_and_off_the_loop(pair):
    meeting = threading.Barrier(41, timeout=20)
    work = pair[0].send_object(None, None)
    chains = [work.then(lambda _result: meeting.wait()) for _ in range(40)]
    await until(lambda: meeting.n_waiting == 40)
    meeting.wait()
    done, pending = await asyncio.wait(chains, timeout=20)
    assert len({each.result() for each in done}) == 40 and not pending


async def test_a_cancelled_wait_leaves_the_chain_running(pair):
    chain = pair[0].recv_object(1).then(str.upper)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(chain, 0.01)
    await pair[1].send_object("kept", 0)
    assert await chain == "KEPT"
    assert not chain.cancel()


async def test_cancel_withdraws_the_receive_at_the_start(pair):
    chain = pair[0].recv_object(1).then(fail).then(fail)
    assert chain.cancel()
    await until(chain.is_completed)
    assert chain.cancelled()
    await pair[1].send_object("kept", 0)
    assert await pair[0].recv_object(1) == "kept"


async def test_blocking_the_loop_that_a_function_needs_is_refused(pair):
    async def on_loop(_result):
        return 5

    start = pair[0].send_object(None, None)
    inner = start.then(on_loop)
    functions = (on_loop, lambda x: on_loop(x), lambda _x: inner)
    chains = [start.then(function).then(float) for function in functions]
    for chain in chains:
        with pytest.raises(RuntimeError, match="this wait would block"):
            chain.wait(3)
    assert await asyncio.gather(*chains) == [5.0] * 3


def test_a_loop_that_has_closed_is_an_error(pair):
    async def on_loop(_result): ...

    async def start():
        return [pair[0].recv_object(1).then(on_loop)]

    [chain] = asyncio.run(start())
    pair[1].send_object(None, 0).wait()
    with pytest.raises(RuntimeError, match="loop has closed"):
        chain.wait(20)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("passes", [0, 5])
def test_a_loop_that_closes_under_a_chain_ends_it(pair, passes):
    async def on_loop(_result):
        await asyncio.sleep(60)

    async def start():
        chain = pair[0].send_object(None, None).then(on_loop).then(on_loop)
        for _ in range(passes):
            await asyncio.sleep(0)
        return [chain]

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda _loop, _context: None)  # A pending task is destroyed.
    [chain] = loop.run_until_complete(start())
    loop.close()
    with pytest.raises(RuntimeError, match="loop has closed"):
        chain.wait(3)
    gc.collect()


def test_a_forked_child_cannot_wait_for_its_parents_chain(job):
    result = job(
        """
        world = aiocoll.init()
        chain = world.recv_object(0, sync_op=False).then(str.upper)
        if not os.fork():
            try:
                chain.wait(3)
            except aiocoll.CommunicationError as error:
                print(type(error).__name__, flush=True)
            os._exit(0)
        os.wait()
        world.send_object("parent", 0)
        print(chain.wait())
        """,
        launcher="python",
    )
    assert result.stdout.split() == ["GroupClosedError", "PARENT"]


async def test_a_failure_that_nobody_waits_for_is_logged(pair, caplog):
    pair[0].recv_object(1).then(fail)
    gc.collect()
    await pair[1].send_object(None, 0)
    await until(lambda: "nobody waited for then(fail)" in caplog.text)
    assert "in the middle" in caplog.text


def test_functions_that_block_on_a_peer_outnumber_the_pool_and_the_descriptors(any_job):
    result = any_job(
        """
        import resource
        world = aiocoll.init(timeout=20)
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        start = world.barrier()
        numbers = range(600)[:: -1 if world.rank else 1]
        chains = [start.then(lambda _, n=n: world.all_reduce(n, name=str(n))) for n in numbers]
        print(aiocoll.Work.all(chains).wait() == [2 * n for n in numbers])
        """
    )
    assert result.stdout.split() == ["True", "True"]


def test_functions_that_wait_for_later_ones_outnumber_the_pool(pair):
    start = pair[0].send_object(None, None)

    def count_down(n):
        return n and 1 + start.then(lambda _result: count_down(n - 1)).wait()

    assert start.then(lambda _result: count_down(300)).wait(20) == 300


@pytest.fixture
def threads_left(pair, monkeypatch):
    """A new pool, which can start a thread for each item of this list."""
    left, start = [], threading.Thread.start

    def start_if_allowed(thread):
        if not left:
            raise RuntimeError("can't start new thread")
        left.pop()
        start(thread)

    monkeypatch.setattr(then, "_pool", then.Pool())
    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    return left


def test_with_no_thread_a_chain_fails_and_is_never_run(pair, threads_left):
    called, start = [], pair[0].recv_object(1, sync_op=False)
    chain = functools.reduce(aiocoll.Work.then, [called.append] * 2000, start)
    pair[1].send_object("refused", 0).wait()
    with pytest.raises(RuntimeError, match=r"not called: there is no thread.*can't start"):
        chain.wait(20)
    asyncio.run(until(lambda: not then._pool.is_busy))  # It refuses until its queue is empty.
    threads_left.append(1)
    assert start.then(str.upper).wait(20) == "REFUSED"
    assert not called


async def test_with_no_more_threads_functions_wait_for_those_there_are(pair, threads_left, caplog):
    threads_left.append(1)
    start = pair[0].send_object(None, None)
    chains = [start.then(lambda _result: pair[0].recv_object(1).wait()) for _ in range(3)]
    await until(lambda: "all 1 threads are blocked" in caplog.text)
    for number in range(3):
        await pair[1].send_object(number, 0)
    assert await asyncio.gather(*chains) == [0, 1, 2]


def test_the_process_ends_after_the_functions_that_it_has_begun(job):
    result = job(
        """
        world = aiocoll.init()

        def last(_result):
            time.sleep(0.2)
            print(world.all_reduce(1).wait())

        world.barrier().then(last)
        """
    )
    assert (result.returncode, result.stdout.split()) == (0, ["2", "2"])
