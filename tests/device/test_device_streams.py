"""Streams, events and lifetimes of operations on device arrays."""

import asyncio
import contextlib
import gc
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import until

import aiocoll

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]
on_both_transports = pytest.mark.parametrize("transport", ["nccl", "shm"])
unchecked = pytest.mark.parametrize("check", [False])


@pytest.fixture
def transport():
    return "nccl"


@pytest.fixture
def check():
    return True


@pytest.fixture
def world_options(cupy, transport, check):
    return {"transport": transport, "check": check}


def streams_of(simulation, *names):
    return [call.stream for call in simulation.calls(*names)]


@on_both_transports
@pytest.mark.parametrize("mode", ["await", "wait", "sync", "calc"])
async def test_each_mode_orders_the_streams(world, cupy, mode):
    writer, reader = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    for length in (3, 50_000):
        with writer:
            x = cupy.arange(2 * length)[::2] + world.rank
        if mode == "await":
            await world.all_reduce(x, stream=writer)
        elif mode == "wait":
            with writer:
                work = world.all_reduce(x)
            with reader:
                assert work.wait() is x
        else:
            with writer:
                assert world.all_reduce(x, sync_op=True, use_calc_stream=mode == "calc").is_sync()
        with reader if mode in ("await", "wait") else writer:
            assert (x + 0).get().tolist() == [4 * index + 1 for index in range(length)]


async def test_wait_blocks_only_until_the_launch(world, cupy, simulation):
    assert world.stream.is_non_blocking and world.stream.priority < 0
    x = (await asyncio.gather(*[world.all_reduce(cupy.ones(4)) for _ in range(3)]))[0]
    with simulation.hold():
        simulation.clear_calls()
        work = world.all_reduce(x)
        work.wait()
        assert not work.is_completed()
        null = cupy.cuda.Stream.null.ptr
        assert streams_of(simulation, "allReduce") == [world.stream.ptr]
        assert streams_of(simulation, "eventRecord") == [null, world.stream.ptr]
        assert streams_of(simulation, "streamWaitEvent") == [world.stream.ptr, null]
        assert not simulation.calls("eventCreate")  # They come from the pool.
    work.synchronize()
    assert work.is_completed() and work.exception() is None and x.get().tolist() == [4] * 4


@pytest.mark.parametrize("check", [True, False])
def test_the_calculation_stream_needs_no_event(world, cupy, simulation):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.ones(4), cupy.zeros(4)
        for _ in range(2):
            work = world.all_reduce(x, use_calc_stream=True)
        work.wait()
        world.sendrecv(x, 1 - world.rank, out, 1 - world.rank, use_calc_stream=True)
        assert not simulation.calls("eventRecord", "streamWaitEvent")
        assert set(streams_of(simulation, "allReduce", "send", "recv")) == {stream.ptr}
    assert work.result() is x and work.is_sync()
    assert out.get(stream=stream).tolist() == [4] * 4


@unchecked
def test_an_unchecked_call_goes_straight_to_nccl(world, cupy, simulation):
    x = cupy.ones(4)
    world.all_reduce(x, use_calc_stream=True)
    simulation.clear_calls()
    if world.rank == 1:
        world.recv_object(0)
    world.all_reduce(x, use_calc_stream=True)
    [call] = simulation.calls()
    assert (call.name, call.thread) == ("allReduce", threading.current_thread().name)
    if world.rank == 0:  # Its call has returned before rank 1 has made one.
        world.send_object(None, 1)
    assert x.get().tolist() == [4] * 4


@unchecked
def test_a_launcher_that_is_awake_leaves_a_synchronous_call_to_its_caller(world, cupy, simulation):
    x, threads = cupy.ones(4), set()
    world.all_reduce(x, op="max", use_calc_stream=True)
    for size in range(5, 1000):
        world.all_reduce(cupy.ones(size), op="max", use_calc_stream=True)  # The launcher's.
        simulation.clear_calls()
        if world.rank == 1:
            world.recv_object(0)
        world.all_reduce(x, op="max", use_calc_stream=True)
        threads.update(call.thread for call in simulation.calls())
        if world.rank == 0:
            world.send_object(None, 1)
        x.get()
    assert threads == {threading.current_thread().name}


@unchecked
def test_a_synchronous_call_is_launched_behind_one_that_waits_for_a_late_rank(world, cupy):
    x, y = cupy.ones(4), cupy.ones(4, "int32")
    world.all_reduce(x, use_calc_stream=True)
    if world.rank == 1:
        time.sleep(0.1)  # Rank 0's caller goes to sleep, so the launcher must take both.
    first_of_its_kind = world.all_reduce(y, sync_op=False)
    world.all_reduce(x, use_calc_stream=True)
    first_of_its_kind.wait()
    assert (x.get().tolist(), y.get().tolist()) == ([4] * 4, [2] * 4)


@unchecked
def test_an_unchecked_call_may_work_in_place(world, cupy):
    for start in (0, 2 * world.rank, 1):
        x = cupy.full(4, world.rank + 1)
        world.all_gather(x[start : start + 2], out=x.reshape(2, 2), use_calc_stream=True)
        assert x.get().tolist() == [1, 1, 2, 2]


@unchecked
def test_a_graph_captures_unchecked_collectives(world, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, wide, out = cupy.ones(4), cupy.ones(8, "int16"), cupy.zeros(4)

        def step():
            world.all_reduce(x, use_calc_stream=True)
            world.all_reduce(wide[::2], use_calc_stream=True)
            world.all_to_all(x, out=out, use_calc_stream=True)

        step()
        stream.begin_capture()
        step()
        with pytest.raises(RuntimeError, match="can capture only an unnamed collective"):
            world.send(x, 1 - world.rank)
        graph = stream.end_capture()
        for _ in range(3):
            cupy.full(4, 7, "int16")  # It would take a temporary that had been freed.
            graph.launch(stream)
        assert out.get().tolist() == [16] * 4 and wide.get().tolist() == [16, 1] * 4


async def test_the_stream_is_read_at_the_call_and_left_as_it_was(world, cupy):
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]

    async def task(index):
        streams[index].use()
        work = world.all_gather(cupy.full(2, index) + 1, name=str(index))
        assert cupy.cuda.get_current_stream() == streams[index]
        return (await work).get().tolist()

    try:
        assert await asyncio.gather(*map(task, range(3))) == [[[n, n]] * 2 for n in (1, 2, 3)]
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("use_calc_stream", [False, True])
def test_the_per_thread_stream_stays_in_its_thread(world, cupy, use_calc_stream):
    with cupy.cuda.Stream.ptds:
        x = cupy.ones(1000) * 2
        world.all_reduce(x, use_calc_stream=use_calc_stream)
        assert (x + 1).get().tolist() == [5] * 1000


@on_both_transports
async def test_arrays_live_until_the_device_is_done(world, cupy, simulation):
    x, out = cupy.ones(100), cupy.zeros((2, 100))
    reference = weakref.ref(x)
    with simulation.hold():
        with pytest.warns(RuntimeWarning, match=r"all_gather\(float64\[100\] on the device\) at"):
            world.all_gather(x, out=out)
        del x
        gc.collect()
        cupy.full(100, 9.0)
        await world.barrier()
        assert reference() is not None
    await until(lambda: reference() is None)
    assert (out.get() == 1).all()


@on_both_transports
async def test_a_work_that_goes_with_a_cycle_keeps_its_arrays_and_its_stream(world, cupy):
    if world.rank == 1:
        await world.recv_object(0)
        parts = await world.all_gather_v(cupy.ones(1))
        assert [part.get().tolist() for part in parts] == [[7], [1]]
    else:
        with cupy.cuda.Stream(non_blocking=True):
            cycle = [world.all_gather_v(cupy.full(1, 7.0))]
        cycle.append(cycle)
        del cycle
        with pytest.warns(RuntimeWarning, match="all_gather_v"):
            gc.collect()
        await world.send_object(None, 1)
    assert (await world.all_reduce(cupy.ones(1))).get() == 2


@on_both_transports
async def test_a_work_that_goes_with_a_cycle_keeps_a_foreign_array(world, cupy):
    x, freed = cupy.ones(4), []

    class Foreign:
        __cuda_array_interface__ = x.__cuda_array_interface__

        def __del__(self):
            freed.append(True)

    if world.rank == 1:
        await world.recv_object(0)
        await world.all_reduce(x)
    else:
        cycle = [world.all_reduce(Foreign())]
        cycle.append(cycle)
        del cycle
        with pytest.warns(RuntimeWarning, match="all_reduce"):
            gc.collect()
        assert not freed
        await world.send_object(None, 1)
        await until(lambda: freed)
    assert x.get().tolist() == [2] * 4


@on_both_transports
async def test_unnamed_collectives_may_share_an_array_and_others_may_not(world, cupy):
    x = cupy.ones(4)
    works = [world.all_reduce(x) for _ in range(5)] + [world.all_gather(x)]
    assert (await asyncio.gather(*works))[-1].get().tolist() == [[32] * 4] * 2
    receive = world.recv(x, 1 - world.rank)
    with pytest.raises(ValueError, match=r"shares memory with the unfinished recv\(float64"):
        world.send(x[1:], 1 - world.rank)
    assert receive.cancel()
    await world.barrier()


async def test_a_chain_goes_from_the_device_to_the_host_and_back(world, cupy):
    with cupy.cuda.Stream(non_blocking=True):
        first = world.all_reduce(cupy.ones(3) * (world.rank + 1))
    chain = (
        first.then(lambda x: np.square(x.get()))
        .then(lambda host: world.all_reduce(cupy.asarray(host), name="back", sync_op=False))
        .then(lambda x: (x.device.id, x.get().tolist()))
    )
    assert await chain == (world.device.id, [18] * 3)


@on_both_transports
async def test_no_thread_touches_another_gpu(world, cupy, simulation, monkeypatch):
    """Threads start on device 0, where either of these calls would make a context of 500 MB."""
    runtime, touched = cupy.cuda.runtime, set()

    def spy_on(name):
        def call(*arguments):
            result = original(*arguments)
            touched.add(runtime.getDevice())
            return result

        original = getattr(runtime, name)
        monkeypatch.setattr(runtime, name, call)

    spy_on("setDevice")
    spy_on("eventQuery")
    await world.all_reduce(cupy.ones(3)).then(lambda x: x.get())
    await world.barrier()
    world.abort()
    await world.aclose()
    assert touched == {world.device.id}


async def test_the_loop_runs_while_nccl_sets_itself_up(world, cupy, simulation):
    with simulation.hang("NcclCommunicator"):
        work = world.all_reduce(cupy.ones(4))
        await until(lambda: simulation.calls("NcclCommunicator"))
        await world.barrier()
        assert not work.is_completed()
    assert (await work).get().tolist() == [2] * 4


def helper_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text())
    return [name for name in names if name.startswith("aiocoll ") and "service" not in name]


@on_both_transports
async def test_closing_finishes_operations_and_frees_everything(world, cupy, simulation):
    threads = len(helper_threads())
    subgroup = await world.split(0)
    x, y = cupy.ones(4), cupy.ones(4)
    works = [subgroup.all_reduce(x), subgroup.sendrecv(y, 1 - world.rank, y, aiocoll.ANY)]
    unmatched = subgroup.recv(cupy.zeros(1), tag=5)
    await asyncio.gather(works[1])
    await subgroup.aclose()
    assert works[0].is_completed() and x.get().tolist() == [2] * 4
    assert isinstance(unmatched.exception(), aiocoll.CommunicationError)
    await until(lambda: not simulation.open_communicators() and len(helper_threads()) <= threads)


def skip_waits(monkeypatch, cupy, skips):
    wait = cupy.cuda.runtime.streamWaitEvent
    monkeypatch.setattr(
        cupy.cuda.runtime, "streamWaitEvent", lambda *args: skips(args[0]) or wait(*args)
    )


def skip_start_event(monkeypatch, cupy, world):
    skip_waits(monkeypatch, cupy, lambda stream: stream == world.stream.ptr)


def skip_end_event(monkeypatch, cupy, world):
    skip_waits(monkeypatch, cupy, lambda stream: stream != world.stream.ptr)


def take_launch_for_end(monkeypatch, cupy, world):
    monkeypatch.setattr(cupy.cuda.runtime, "eventQuery", lambda event: 0)


@pytest.mark.parametrize(
    ("sabotage", "then", "violation"),
    [
        (None, "wait", None),
        (None, "await", None),
        (None, "drop", None),
        (skip_start_event, "wait", "race"),
        (skip_end_event, "wait", "race"),
        (take_launch_for_end, "await", "race"),
        (take_launch_for_end, "drop", "freed"),
    ],
)
async def test_the_simulator_has_teeth(
    world, cupy, simulation, monkeypatch, sabotage, then, violation
):
    await world.all_reduce(cupy.ones(4))
    if sabotage:
        sabotage(monkeypatch, cupy, world)
    with simulation.collecting() as found, simulation.hold(world.stream) as gate:
        x = cupy.ones(4)
        reference, work = weakref.ref(x), world.all_reduce(x)
        if then == "wait":
            work.wait()
        elif then == "await":
            asyncio.get_running_loop().call_later(0.1, gate.release)
            await work
        else:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(work, 0.1)
            x = work = None
            if sabotage:
                await until(lambda: reference() is None)
        if x is not None:
            x += 1
        gate.release()
        await world.barrier()
        cupy.cuda.Device().synchronize()
    assert {each.kind for each in found} == ({violation} if violation else set())


@pytest.mark.parametrize("sabotaged", [False, True])
async def test_an_uneven_result_waits_for_the_last_user_of_its_memory(
    world, cupy, simulation, monkeypatch, sabotaged
):
    x, junk = cupy.ones(100), [cupy.zeros(100) for _ in range(2)]
    if world.rank == 1:
        await world.recv_object(0)
    with simulation.collecting() as found:
        work = world.all_gather_v(x)
        if world.rank == 0:
            if sabotaged:
                skip_start_event(monkeypatch, cupy, world)
            gate = simulation.hold()
            junk.pop().fill(5)
            await world.send_object(None, 1)
            work.wait()
            gate.release()
        await work
    assert bool(found) == (sabotaged and world.rank == 0)


@pytest.mark.parametrize("sabotaged", [False, True])
@pytest.mark.parametrize("then", ["write", "receive again"])
async def test_the_waits_around_a_withdrawal_are_needed(
    world, cupy, simulation, monkeypatch, then, sabotaged
):
    if world.rank == 0:
        await world.send(cupy.ones(20_000), 1)
        return
    out, elsewhere = cupy.zeros(20_000), cupy.cuda.Stream(non_blocking=True)
    with simulation.collecting() as found, simulation.hold(world.stream):
        work = world.recv(out, 0)
        await until(lambda: work.source == 0)
        if sabotaged:
            skip_end_event(monkeypatch, cupy, world)
        assert work.cancel()
        if then == "write":
            out.fill(5)
        else:
            with elsewhere:
                work = world.recv(cupy.zeros(20_000), 0, use_calc_stream=True)
    await world.aclose()
    assert {each.kind for each in found} == ({"race"} if sabotaged else set())
