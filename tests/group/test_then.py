import asyncio
import contextvars
import functools
import gc
import threading
import weakref

import numpy as np
import pytest
from support import until

import aiocoll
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
        assert sum(result() is not None for result in results) <= 2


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
