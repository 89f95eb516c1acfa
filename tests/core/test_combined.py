"""Work.all and Work.any."""

import asyncio
import gc
import sys
import threading
import time

import numpy as np
import pytest
from support import until

import aiocoll
from aiocoll import Work
from aiocoll.testing import local_groups


@pytest.fixture
def pair():
    with local_groups(2, timeout=30) as groups:
        yield groups


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [2, 30_000])
async def test_a_halo_exchange(world, length):
    left, right = (world.rank - 1) % 3, (world.rank + 1) % 3
    for step in range(50):
        x, halos = np.full(length, world.rank + step), np.zeros((2, length), int)
        whole = Work.all(
            [
                world.recv(halos[0], left, tag=0),
                world.recv(halos[1], right, tag=1),
                world.send(x, right, tag=0),
                world.send(x, left, tag=1),
                world.all_reduce(1).then(str),
            ]
        )
        results = whole.result() if step % 2 else await whole
        assert results[2:] == [None, None, "3"]
        assert (np.array(results[:2]) == [[left + step], [right + step]]).all()


async def test_every_work_is_of_the_one_class(pair):
    plain = pair[0].send_object(1, None)
    exchange = pair[0].sendrecv(np.ones(1), 0, np.zeros(1), 0)
    works = [plain, plain.then(repr), exchange, Work.all([plain]), Work.any([plain])]
    assert {type(work) for work in works} == {Work}
    assert list(map(Work.wait, works))[:4] == [None, "None", [1], [None]]
    assert all(map(Work.is_completed, works)) and not any(map(Work.exception, works))
    with pytest.raises(TypeError, match="comes from an operation"):
        Work.__new__(Work).wait()


async def test_ready_works_cost_no_pass_of_the_loop(pair):
    works = [group.all_reduce(1) for group in pair]
    await until(lambda: all(work.is_completed() for work in works))
    await asyncio.sleep(0.01)
    passes = []
    asyncio.get_running_loop().call_soon(passes.append, 1)
    assert await Work.all(iter(works)) == [2, 2]
    assert not passes


async def test_a_loop_of_ready_works_still_lets_others_run():
    passes = []
    asyncio.get_running_loop().call_later(0.001, passes.append, 1)
    deadline = time.monotonic() + 20
    while not passes:
        assert await Work.all([]) == [] and time.monotonic() < deadline


@pytest.mark.parametrize("blocks", [False, True])
async def test_the_first_error_comes_at_once_and_takes_no_message(pair, blocks):
    await pair[1].send_object("kept", 0)
    arrived, never = pair[0].recv_object(1), pair[0].recv_object(1, tag=5)
    later = pair[0].recv(np.zeros(1), 1, tag=7, timeout=0.2)
    whole = Work.all([arrived, never, later, pair[0].recv(np.zeros(1), 1, tag=6, timeout=0.02)])
    with pytest.raises(aiocoll.OperationTimeout, match="tag=6"):
        whole.result() if blocks else await whole
    await until(later.is_completed)
    assert "tag=6" in str(whole.exception()) and "failed" in repr(whole)
    assert not never.is_completed() and arrived.cancel()
    assert await pair[0].recv_object(1) == "kept"


@pytest.mark.parametrize("size", [1, 100_000])
async def test_an_object_that_cannot_be_loaded_costs_no_other_message(pair, size):
    sends = [pair[1].send_object(obj, 0) for obj in (np.arange(size), Unloadable(), "next")]
    with pytest.raises(ValueError, match="not a number"):
        await Work.all([pair[0].recv_object(1), pair[0].recv_object(1)])
    gc.collect()
    assert (await pair[0].recv_object(1) == np.arange(size)).all()
    assert await pair[0].recv_object(1) == "next"
    await Work.all(sends)


async def by_timeout(work):
    async with asyncio.timeout(0.05):
        await work


async def by_wait_for(work):
    await asyncio.wait_for(work, 0.05)


async def by_gather(work):
    await asyncio.wait_for(asyncio.gather(work), 0.05)


@pytest.mark.parametrize("give_up", [by_timeout, by_wait_for, by_gather])
@pytest.mark.parametrize("nests", [False, True])
async def test_cancelling_withdraws_receives_and_leaves_the_rest(pair, give_up, nests):
    sending = pair[1].send(np.ones(50_000), 0)
    receive, total = pair[0].recv(np.zeros(50_000), 1), pair[0].all_reduce(1)
    await sending
    whole = Work.all([Work.all([receive]) if nests else receive, total])
    with pytest.raises(TimeoutError):
        await give_up(whole)
    assert receive.cancelled() and whole.cancelled()
    assert (await pair[0].recv(np.zeros(50_000), 1) == 1).all()
    assert await Work.all([total, pair[1].all_reduce(1)]) == [2, 2]


async def test_without_receives_it_can_be_awaited_again(pair):
    whole = Work.all([pair[0].all_reduce(1)])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(whole, 0.01)
    with pytest.raises(aiocoll.OperationTimeout, match=r"all_reduce.*goes on"):
        whole.wait(0.01)
    assert not whole.cancel()
    assert await pair[1].all_reduce(2) == 3 and await whole == [3]


async def test_a_cancelled_wait_does_not_withdraw_from_another_waiter(pair):
    async def wait(work):
        return await work

    receive = pair[0].recv_object(1)
    for_all, direct = (asyncio.create_task(wait(w)) for w in (Work.all([receive]), receive))
    await asyncio.sleep(0.01)
    direct.cancel()
    await asyncio.sleep(0.01)
    await pair[1].send_object("kept", 0)
    assert await for_all == ["kept"]


@pytest.mark.parametrize("blocks", [False, True])
async def test_any_gives_the_first_to_finish_and_leaves_the_others(pair, blocks):
    pending = [pair[0].recv_object(1, tag) for tag in range(4)]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(Work.any(pending), 0.01)
    threading.Timer(0.02, pair[1].send_object, ["late", 0, 2]).start()
    first = Work.any(pending)
    assert (first.result() if blocks else await first) is pending[2]
    assert await pending.pop(2) == "late"

    for tag in (3, 0, 1):
        await pair[1].send_object(tag, 0, tag)
    await until(lambda: all(work.is_completed() for work in pending))
    order = []
    while pending:
        pending.remove(done := await Work.any(pending))
        order.append(await done)
    assert order == [3, 0, 1]


async def test_any_takes_no_message_and_raises_no_error(pair):
    await pair[1].send_object("kept", 0)
    assert (await Work.any([pair[0].recv_object(1)])).cancel()
    assert await pair[0].recv_object(1) == "kept"
    failing = pair[0].recv_object(1, timeout=0)
    assert await Work.any([loser := pair[0].recv_object(1, 5), failing]) is failing
    assert loser.cancel()
    assert isinstance(failing.exception(), aiocoll.OperationTimeout)


def test_chains_follow_them_and_they_follow_chains(pair):
    receive, other = pair[0].recv_object(1), pair[0].recv_object(1, 1)
    first = Work.any([other, receive]).then(lambda done: done is receive)
    inner = pair[0].send_object(0, None).then(lambda _: Work.any([receive]))
    total = Work.all([receive.then(len), first]).then(sum)
    pair[1].send_object("four", 0).wait()
    assert total.wait(20) == 5 and inner.wait(20) is receive and other.cancel()


def test_it_needs_no_open_group_to_go_on():
    with local_groups(1) as [group]:
        start = group.send_object(0, None)
    gate = threading.Event()
    chain = Work.all([start.then(lambda _: gate.wait(20))]).then(repr)
    gate.set()
    assert chain.wait(20) == "[True]"


async def test_blocking_the_loop_that_a_part_needs_is_refused(pair):
    async def on_loop(_result):
        return 5

    chain = pair[0].send_object(None, None).then(on_loop)
    for whole in (Work.all([chain]), Work.any([chain]), Work.all([chain]).then(repr)):
        with pytest.raises(RuntimeError, match="this wait would block"):
            whole.wait(5)
    assert await whole == "[5]"


def test_many_parts_that_finish_one_by_one(pair):
    count = 20_000
    whole = Work.all([pair[0].recv_object(1) for _ in range(count)])
    sender = threading.Thread(
        target=lambda: [pair[1].send_object(index, 0).wait() for index in range(count)]
    )
    sender.start()
    assert whole.wait(60) == list(range(count))
    sender.join()


async def test_bad_arguments(pair):
    work = pair[0].send_object(None, None)
    for combine in (Work.all, Work.any):
        with pytest.raises(TypeError, match="Works of operations, not Future"):
            combine([work, asyncio.Future()])
        with pytest.raises(TypeError, match="not iterable"):
            combine(work)
        with pytest.raises(ValueError, match="100 deep"):
            nested = work
            for _ in range(101):
                nested = combine([nested])
    with pytest.raises(ValueError, match="at least one"):
        Work.any([])


async def test_the_deepest_nesting_reports_its_failures(pair):
    receives = [pair[0].recv(np.zeros(1), 1, tag=tag, timeout=0.01) for tag in range(100)]
    whole = receives[0]
    for receive in receives[1:]:
        whole = Work.all([whole, receive])
    await until(lambda: all(receive.is_completed() for receive in receives))
    with pytest.raises(aiocoll.OperationTimeout):
        await Work.all([whole])


async def test_wait_for_ends_though_another_wait_took_the_message(pair):
    receive, total = pair[0].recv_object(1), pair[0].all_reduce(1)
    whole = Work.all([receive, total])
    waiting = asyncio.ensure_future(by_wait_for(whole))
    await pair[1].send_object("taken", 0)
    assert await receive == "taken"
    await asyncio.wait([waiting], timeout=10)
    assert isinstance(waiting.exception(), TimeoutError) and whole.cancelled()
    assert await Work.all([total, pair[1].all_reduce(1)]) == [2, 2]


async def test_a_withdrawn_message_is_not_offered_to_the_later_parts(pair):
    header, body = pair[0].recv(np.zeros(1), 1), pair[0].recv(np.zeros(9), 1)
    await pair[1].send(np.ones(1), 0)
    await until(header.is_completed)
    assert Work.all([header, body]).cancel() and header.cancelled() and body.cancelled()
    assert await pair[0].recv(np.zeros(1), 1) == [1]


@pytest.mark.parametrize("chains", [False, True])
async def test_withdrawing_a_finished_part_ends_the_wait(pair, chains):
    async def wait(work):
        await work

    arrived, never = pair[0].recv_object(1), pair[0].recv_object(1, tag=1)
    whole = Work.all([arrived, never])
    waiting = asyncio.create_task(wait(whole.then(print) if chains else whole))
    await pair[1].send_object("back", 0)
    await until(arrived.is_completed)
    await asyncio.sleep(0.02)  # The wait goes to sleep.
    assert arrived.cancel()
    await asyncio.wait([waiting], timeout=10)
    assert waiting.cancelled()


def test_polling_and_losing_a_race_are_not_waits(pair):
    exchange = pair[0].sendrecv(np.ones(1), None, np.zeros(1), 1)
    loser = pair[0].recv_object(1, tag=1)
    assert not exchange.is_completed()
    Work.any([loser, pair[0].send_object(0, None)]).wait()
    with pytest.warns(RuntimeWarning) as warnings:
        del exchange, loser
        gc.collect()
    assert len(warnings) == 2


@pytest.mark.ranks(2)
def test_a_failed_sendrecv_that_is_completed_has_let_go_of_its_input(world):
    for tag in range(30):
        if world.rank == 0:
            x = np.ones(100_000)
            work = world.sendrecv(x, 1, np.empty(4), 1, tag=tag, sync_op=False)
            world.barrier()
            while not work.is_completed():
                pass
            x[:] = 7
            world.barrier()
            assert isinstance(work.exception(), aiocoll.MismatchError)
            world.recv(np.empty(5), 1, tag=tag)
        else:
            world.barrier()
            world.send(np.ones(5), 0, tag=tag)
            world.barrier()
            assert (world.recv(np.empty(100_000), 0, tag=tag).wait() == 1).all()
        world.barrier()


def test_all_threads_get_the_error_of_a_sendrecvs_send():
    def wait(work, start):
        start.wait()
        try:
            work.wait()
        except BaseException as error:
            kinds.add(type(error))

    kinds, interval = set(), sys.getswitchinterval()
    with local_groups(3, timeout=30) as (group, gone, _silent):
        gone.abort()
        sys.setswitchinterval(1e-6)
        try:
            for _ in range(100):
                work, start = (
                    group.sendrecv(np.ones(10**5), 1, np.empty(4), 2),
                    threading.Barrier(4),
                )
                threads = [threading.Thread(target=wait, args=(work, start)) for _ in range(4)]
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
        finally:
            sys.setswitchinterval(interval)
    assert kinds == {aiocoll.PeerFailedError}
