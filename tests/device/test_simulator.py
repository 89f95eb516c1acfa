"""Each rule of the GPU simulator bites, and spares the correct program next to the wrong one."""

import asyncio
import contextlib
import copy
import gc
import inspect
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import TESTS

from aiocoll._cuda import seam

SUM, MAX, AVG = 0, 2, 4
INT32, FLOAT64 = 2, 8
A_WHILE = 0.03  # For what must not happen. Work is late by a hundredth of this.

pytestmark = pytest.mark.usefixtures("simulation")


@pytest.fixture
def world_options():
    return {}


@pytest.fixture
def streams(cupy):
    return cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)


@pytest.fixture
def x(cupy):
    x = cupy.zeros((4, 2))
    cupy.cuda.Device().synchronize()
    yield x
    with contextlib.suppress(RuntimeError):
        x.device.synchronize()


@pytest.fixture
def nccl(cupy):
    return cupy.cuda.nccl


class Rank:
    """A thread with a device of its own, and communicators with the other such threads."""

    def __init__(self, cupy, index):
        self.cupy, self.index = cupy, index
        self._thread = ThreadPoolExecutor(1, initializer=cupy.cuda.Device(index).use)
        self.communicators = []

    def start(self, action):
        return self._thread.submit(action, self)

    def do(self, action):
        return self.start(action).result(10)

    def join(self, size, unique_id):
        self.communicators.append(self.cupy.cuda.nccl.NcclCommunicator(size, unique_id, self.index))
        self.nccl = self.communicators[0]
        self.x, self.y = self.cupy.full(4, self.index + 1.0), self.cupy.zeros(4)

    def all_reduce(self, count=4, datatype=FLOAT64, op=SUM, on=0, stream=0):
        pointer = self.x.data.ptr
        self.communicators[on].allReduce(pointer, pointer, count, datatype, op, stream)

    def broadcast(self, root=0):
        self.nccl.bcast(self.x.data.ptr, 4, FLOAT64, root, 0)

    def send(self, count=4):
        self.nccl.send(self.x.data.ptr, count, FLOAT64, 1 - self.index, 0)

    def recv(self, count=4, stream=0):
        self.nccl.recv(self.y.data.ptr, count, FLOAT64, 1 - self.index, stream)

    def exchange(self):
        self.cupy.cuda.nccl.groupStart()
        self.send()
        self.recv()
        self.cupy.cuda.nccl.groupEnd()

    def record(self):
        return self.cupy.cuda.Stream.null.record()

    def read(self):
        return self.x.get().tolist()


def together(ranks, *actions):
    started = [rank.start(actions[rank.index % len(actions)]) for rank in ranks]
    return [future.result(10) for future in started]


def connect(ranks):
    unique_id = ranks[0].cupy.cuda.nccl.get_unique_id()
    together(ranks, lambda rank: rank.join(len(ranks), unique_id))
    return ranks


@pytest.fixture
def pair(cupy):
    return connect([Rank(cupy, 0), Rank(cupy, 1)])


@pytest.fixture
def warm_pair(pair):
    for action in (Rank.exchange, Rank.all_reduce, Rank.read):
        together(pair, action)
    return pair


@pytest.fixture
def alone(nccl):
    return nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)


def stays_false(condition):
    time.sleep(A_WHILE)
    return not condition()


def inside_aiocoll(function, *arguments):
    return eval("f(*a)", {"__name__": "aiocoll.somewhere", "f": function, "a": arguments})


# 1. CuPy's signatures: tests/device/test_cupy_binding.py has the names.


def test_pointers_are_integers_and_the_id_is_intact_bytes(simulation, nccl, alone, x):
    for wrong in (x, x.data, float(x.data.ptr), None):
        with pytest.raises(TypeError):
            alone.allReduce(wrong, x.data.ptr, 8, FLOAT64, SUM, 0)
    for datatype, op, root in [(12, SUM, 0), (FLOAT64, 5, 0), (FLOAT64, SUM, 1)]:
        with pytest.raises(nccl.NcclError, match="INVALID_ARGUMENT"):
            alone.reduce(x.data.ptr, x.data.ptr, 8, datatype, op, root, 0)
    unique_id = nccl.get_unique_id()
    assert len(unique_id) == 128
    with pytest.raises(TypeError):
        nccl.NcclCommunicator(1, tuple(unique_id), 0)
    nccl.NcclCommunicator(1, unique_id, 0).destroy()
    as_text = unique_id.decode(errors="replace").encode()
    for wrong in (unique_id, unique_id.rstrip(b"\0"), as_text, unique_id[::-1]):
        with simulation.expect("usage"):
            nccl.NcclCommunicator(1, wrong, 0)


def test_addresses_are_checked_and_unmapped(cupy, simulation, alone, x):
    with open("/proc/self/maps") as maps:
        ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
    assert not any(start <= x.data.ptr < end for start, end in ranges)
    host, pointer = np.zeros(8), x.data.ptr
    with cupy.cuda.Device(1):
        elsewhere = cupy.empty(8)
    for wrong, count in [
        (host.ctypes.data, 8),
        (pointer, 9),
        (pointer + 4, 1),
        (elsewhere.data.ptr, 8),
    ]:
        with simulation.expect("pointer"):
            alone.allReduce(wrong, wrong, count, FLOAT64, SUM, 0)
    with simulation.expect("pointer"):
        cupy.cuda.runtime.memcpyAsync(host.ctypes.data, pointer, 8, 4, 0)


# 2. Streams run late, and read when they run.


def test_data_is_read_when_the_work_runs(cupy, simulation, streams, x):
    simulation.tolerate("race")
    with streams[0], simulation.hold():
        y = x + 1
        with streams[1]:
            x.fill(5)
            assert np.isnan(y.get()).all()
    assert (y.get(streams[0]) == 6).all()


def test_streams_interleave_as_the_seed_says(simulation, streams):
    def order(seed):
        simulation.reset(seed)
        ran = []
        with simulation.hold(*streams):
            for step in range(20):
                streams[step % 2].launch_host_func(ran.append, step)
            time.sleep(A_WHILE)
        for stream in streams:
            stream.synchronize()
        assert [step for step in ran if step % 2] == list(range(1, 20, 2))
        return ran

    assert order(1) == order(1) != order(2)


def test_an_idle_simulator_sleeps(simulation, warm_pair):
    def cpu_seconds():
        threads = [each for each in threading.enumerate() if each.name.startswith("simulator")]
        assert len(threads) == 2
        return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)

    with simulation.hold():
        warm_pair[1].do(Rank.recv)
        before = cpu_seconds()
        time.sleep(0.2)
        assert cpu_seconds() - before < 0.005


# 3. Races.


@pytest.mark.parametrize("accesses", ["write read", "read write", "write write"])
def test_a_race_is_found_even_if_the_first_access_is_long_over(simulation, streams, x, accesses):
    kept = []
    with simulation.expect("race") as found:
        for stream, access in zip(streams, accesses.split(), strict=True):
            with stream:
                kept.append(x.fill(1) if access == "write" else x[3].sum())
            time.sleep(0.005)
    assert str(found[0]).count("test_simulator.py:") == 2


@pytest.mark.parametrize(
    "way", ["event", "third", "synchronize", "query", "other thread", "dlpack"]
)
def test_what_orders_two_streams(cupy, streams, x, way):
    first, second = streams
    with first:
        x.fill(1)
        event = first.record()
        match way:
            case "event":
                second.wait_event(event)
            case "third":
                third = cupy.cuda.Stream(non_blocking=True)
                third.wait_event(event)
                second.wait_event(third.record())
            case "synchronize":
                first.synchronize()
            case "query":
                while not event.done:
                    pass
            case "other thread":
                Rank(cupy, 1).do(lambda _: event.synchronize())
            case "dlpack":
                x.__dlpack__(stream=second.ptr)
    assert (x.get(second) == 1).all()


def test_the_null_stream_orders_only_blocking_streams(cupy, simulation, streams, x):
    null, blocking = cupy.cuda.Stream.null, cupy.cuda.Stream()
    for stream in (null, blocking, null, cupy.cuda.Stream.ptds, null):
        with stream:
            x += 1
    assert (x.get() == 5).all()
    for one, other in [(null, streams[0]), (blocking, cupy.cuda.Stream.ptds)]:
        with simulation.expect("race"):
            for stream in (one, other):
                with stream:
                    x += 1
        x.device.synchronize()


def test_two_reads_or_two_columns_are_no_race(cupy, simulation, streams, x):
    y = cupy.ones(4)
    x.device.synchronize()
    for column, stream in enumerate(streams):
        with stream:
            x[:, column] = y
    with simulation.expect("race"):
        x[2].fill(0)
    x.device.synchronize()


def test_a_broadcast_in_place_writes_only_off_the_root(cupy, simulation, pair):
    def read_meanwhile(rank):
        rank.read()
        rank.broadcast()
        rank.x.get(cupy.cuda.Stream(non_blocking=True))

    with simulation.expect("race") as found:
        together(pair, read_meanwhile)
    assert len(found) == 1
    assert f"{pair[1].x.data.ptr:#x}" in str(found[0])


def test_the_host_must_leave_pinned_memory_to_a_pending_copy(simulation, streams, x):
    gpu, stream = seam.gpu(0), streams[0]
    pinned = gpu.allocate_pinned((8,), x.dtype)
    pinned[:] = 7
    with simulation.hold(stream):
        gpu.copy(pinned.ctypes.data, x.data.ptr, 64, stream)
        assert np.isnan(pinned).all()
    stream.synchronize()
    assert (pinned == 0).all()
    with simulation.expect("race"):
        with simulation.hold(stream):
            gpu.copy(x.data.ptr, pinned.ctypes.data, 64, stream)
            pinned[0] = 1
        stream.synchronize()


# 4. Freed memory.


def test_a_block_freed_under_another_streams_work_is_poisoned(cupy, simulation, streams, x):
    y = cupy.ones_like(x)
    x.device.synchronize()
    with simulation.expect("freed"), streams[0], simulation.hold():
        x[...] = y
        reference = weakref.ref(y)
        del y
        assert reference() is None
    assert np.isnan(x.get(streams[0])).all()


def test_the_pool_reuses_a_block_at_once_on_its_own_stream(cupy, simulation, streams, x):
    home, other = streams
    with home, simulation.hold():
        y = cupy.ones_like(x)
        pointer = y.data.ptr
        other.wait_event(home.record())
        with other:
            x[...] = y
            home.wait_event(other.record())
            del y
            assert cupy.empty_like(x).data.ptr != pointer
        again = cupy.empty_like(x)
        assert again.data.ptr == pointer
    assert np.isnan(again.get(home)).all()
    assert (x.get(other) == 1).all()


def test_a_reused_block_is_busy_until_its_stream_gets_there(cupy, simulation, streams):
    with streams[0]:
        cupy.ones(4)
        again = cupy.empty(4)
    with simulation.expect("race"), streams[1]:
        again.fill(2)
    streams[1].synchronize()


def test_unowned_memory_keeps_only_its_owner(cupy, simulation):
    gc.collect()  # The tracebacks of earlier tests may hold arrays.

    def alias(keeps):
        y = cupy.arange(4)
        return seam.gpu(0).array_at(y.data.ptr + 24, (4,), (-8,), y.dtype, y if keeps else None)

    assert alias(keeps=True).get().tolist() == [3, 2, 1, 0]
    with simulation.expect("freed"):
        alias(keeps=False).get()
    assert simulation.used_bytes() == 0


def test_pinned_memory_must_outlive_its_copy(cupy, simulation, x):
    pinned = cupy.cuda.alloc_pinned_memory(64)
    with simulation.expect("freed"):
        cupy.cuda.runtime.memcpyAsync(pinned.ptr, x.data.ptr, 64, 4, 0)
        del pinned


# 5. Events.


def test_an_unrecorded_event_is_done_and_orders_nothing(cupy, simulation, streams, x):
    event = cupy.cuda.Event()
    assert event.done
    with streams[0]:
        x.fill(1)
        streams[1].wait_event(event)
        event.record()
    with simulation.expect("race"):
        x.get(streams[1])


def test_a_wait_is_for_the_record_at_the_time(simulation, streams):
    first, second = streams
    event = first.record()
    second.wait_event(event)
    with simulation.hold(first):
        event.record(first)
        second.synchronize()
        assert not event.done


# 6. Threads and devices.


def test_device_stream_and_group_belong_to_the_thread(cupy, simulation, nccl, streams):
    def look():
        with simulation.expect("usage"), pytest.raises(nccl.NcclError, match="INVALID_USAGE"):
            nccl.groupEnd()
        return cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr

    with streams[0], cupy.cuda.Device(3), ThreadPoolExecutor() as thread:
        assert cupy.cuda.get_current_stream().ptr == 0
        assert cupy.cuda.get_current_stream(0) is streams[0]
        nccl.groupStart()
        assert thread.submit(look).result() == (0, 0)
        nccl.groupEnd()


def test_a_with_block_forgets_the_stream_in_use(cupy, streams):
    streams[0].use()
    with streams[1]:
        pass
    assert cupy.cuda.get_current_stream() is cupy.cuda.Stream.null


def test_things_of_another_device_are_refused(cupy, nccl, alone, streams, x):
    with cupy.cuda.Device(1):
        event, stream = cupy.cuda.Event(), cupy.cuda.Stream()
        with pytest.raises(ValueError, match="different from the current device"):
            x + 1
        with pytest.raises(RuntimeError, match="not created on device 1"):
            streams[0].use()
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="InvalidResourceHandle"):
        event.record()
    with pytest.raises(nccl.NcclError, match="CUDA_ERROR"):
        alone.bcast(x.data.ptr, 8, FLOAT64, 0, stream.ptr)


def test_one_thread_at_a_time_in_nccl_on_a_device(simulation, nccl, alone, pair, x):
    blocked = pair[0].start(Rank.send)
    with simulation.expect("concurrent") as found:
        while not found:
            alone.bcast(x.data.ptr, 8, FLOAT64, 0, 0)
    nccl.get_unique_id()
    pair[0].nccl.check_async_error()
    pair[1].do(Rank.recv)
    blocked.result(10)


def test_ranks_share_a_device_only_if_told(simulation, nccl, monkeypatch):
    def errors():
        unique_id = nccl.get_unique_id()
        with ThreadPoolExecutor(2) as threads:
            made = [threads.submit(nccl.NcclCommunicator, 2, unique_id, rank) for rank in (0, 1)]
        return [getattr(future.exception(), "status", None) for future in made]

    simulation.tolerate("concurrent")  # Here they share a process too.
    assert errors() == [5, 5]
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    assert errors() == [None, None]


# 7. One launch at a time.


def test_a_pending_receive_stalls_its_communicator_and_nothing_else(cupy, warm_pair, streams):
    zero, one = warm_pair
    zero.recv(stream=streams[0].ptr)
    assert cupy.arange(3).sum() == 3
    zero.all_reduce(stream=streams[1].ptr)
    assert stays_false(lambda: streams[1].done)
    one.do(Rank.send)
    one.do(Rank.all_reduce)
    assert zero.x.get(streams[1]).tolist() == [6] * 4


def test_a_group_reaches_the_stream_at_its_last_end(cupy, simulation, nccl, alone, streams, x):
    nccl.groupStart()
    nccl.groupStart()
    alone.allGather(x[0].data.ptr, x[1].data.ptr, 2, FLOAT64, streams[0].ptr)
    nccl.groupEnd()
    streams[1].wait_event(streams[0].record())
    nccl.groupEnd()
    with simulation.expect("race"):
        x.get(streams[1])


# 8. No buffering, and first use.


def test_a_send_ends_only_with_its_receive(warm_pair):
    zero, one = warm_pair
    zero.do(Rank.send)
    sent = zero.do(Rank.record)
    assert stays_false(lambda: sent.done)
    one.do(Rank.recv)
    sent.synchronize()
    assert one.y.get().tolist() == [3] * 4


def test_each_first_use_blocks_the_caller(pair):
    zero, one = pair
    for ours, theirs in [(Rank.send, Rank.recv), (Rank.recv, Rank.send), (Rank.all_reduce,) * 2]:
        first_use = zero.start(ours)
        assert stays_false(first_use.done)
        one.do(theirs)
        first_use.result(10)
        zero.do(ours)
        one.do(theirs)


# 9. Mismatches.


@pytest.mark.parametrize(
    ("zero", "one", "text"),
    [
        (Rank.all_reduce, Rank.broadcast, "broadcast(float64[4], root 0)"),
        (Rank.all_reduce, lambda rank: rank.all_reduce(count=3), "float64[3]"),
        (Rank.all_reduce, lambda rank: rank.all_reduce(datatype=INT32), "int32[4]"),
        (Rank.all_reduce, lambda rank: rank.all_reduce(op=MAX), "max"),
        (Rank.broadcast, lambda rank: rank.broadcast(root=1), "root 1"),
        (Rank.send, lambda rank: rank.recv(count=3), "recv(float64[3])"),
        (Rank.send, Rank.send, "rank 1: send"),
        (Rank.send, Rank.all_reduce, "rank 1: allReduce"),
        (Rank.exchange, Rank.recv, "rank 0: group(send"),
    ],
)
def test_a_mismatch_names_both_ranks_and_does_not_hang(simulation, pair, zero, one, text):
    with simulation.expect("mismatch") as found:
        for started in [pair[0].start(zero), pair[1].start(one)]:
            started.exception(10)
        together(pair, Rank.read)
        for rank in pair:
            with pytest.raises(RuntimeError, match="INVALID_USAGE"):
                while True:
                    rank.nccl.check_async_error()
    assert all(part in str(found[0]) for part in ("rank 0: ", "rank 1: ", text))


@pytest.mark.parametrize("is_checked", [True, False])
def test_order_across_communicators(cupy, simulation, pair, is_checked):
    def both(rank, order):
        streams = [cupy.cuda.Stream(), cupy.cuda.Stream()]
        for on in order:
            pointer = rank.x[on].data.ptr
            rank.communicators[on].allReduce(pointer, pointer, 1, FLOAT64, SUM, streams[on].ptr)
        return rank.read()

    simulation.tolerate("unordered")
    together(connect(pair), lambda rank: both(rank, [0, 1]))
    if not is_checked:
        simulation.tolerate("order")
    with simulation.expect("order") if is_checked else contextlib.nullcontext():
        results = together(pair, lambda rank: both(rank, [0, 1]), lambda rank: both(rank, [1, 0]))
    assert results == [[6, 6, 1, 1], [6, 6, 2, 2]]


def test_a_send_to_self_needs_its_receive_in_the_group(cupy, simulation, nccl, alone):
    y = cupy.arange(2.0)
    nccl.groupStart()
    alone.recv(y.data.ptr, 1, FLOAT64, 0, 0)
    alone.send(y.data.ptr + 8, 1, FLOAT64, 0, 0)
    nccl.groupEnd()
    assert y.tolist() == [1, 1]
    with simulation.expect("usage"), pytest.raises(nccl.NcclError, match="INVALID_USAGE"):
        alone.send(y.data.ptr, 1, FLOAT64, 0, 0)


def test_buffers_overlap_only_in_place(simulation, nccl, alone, warm_pair, x):
    def gather(rank, place):
        pointer = rank.x.data.ptr
        rank.nccl.allGather(pointer + 16 * place, pointer, 2, FLOAT64, 0)

    together(warm_pair, lambda rank: gather(rank, rank.index))
    with simulation.expect("overlap") as found:
        together(warm_pair, lambda rank: gather(rank, 0))
    assert len(found) == 1
    pointer = x.data.ptr
    with simulation.expect("overlap"):
        alone.allReduce(pointer, pointer + 8, 2, FLOAT64, SUM, 0)
    with simulation.expect("overlap"):
        nccl.groupStart()
        alone.allReduce(pointer, pointer + 8, 1, FLOAT64, SUM, 0)
        alone.allReduce(pointer + 8, pointer + 16, 1, FLOAT64, SUM, 0)
        nccl.groupEnd()


# 10. A count of zero.


def test_a_collective_of_nothing_is_no_barrier(pair):
    pair[0].do(lambda rank: rank.all_reduce(count=0))
    assert pair[0].do(Rank.read) == [1] * 4
    together(pair, Rank.all_reduce)
    assert together(pair, Rank.read) == [[3] * 4] * 2


# 11. Faults.


@pytest.mark.parametrize("fault", ["silence", "peer's abort", "error"])
def test_a_fault_sticks_until_abort_ends_it_over_garbage(simulation, nccl, warm_pair, fault):
    zero, one = warm_pair
    zero.do(Rank.all_reduce)
    end = zero.do(Rank.record)
    if fault == "peer's abort":
        one.nccl.abort()
    else:
        simulation.go_silent(device=1) if fault == "silence" else simulation.fail_nccl(device=0)
        one.do(Rank.all_reduce)
    assert stays_false(lambda: end.done)
    with pytest.raises(nccl.NcclError) if fault == "error" else contextlib.nullcontext():
        zero.nccl.check_async_error()
    zero.nccl.abort()
    assert np.isnan(zero.do(Rank.read)).all()
    assert end.done


@pytest.mark.parametrize("name", ["abort", "_revoke"])
def test_only_revoke_may_free_a_thread_in_first_use(simulation, nccl, pair, name):
    blocked = pair[0].start(Rank.all_reduce)
    assert stays_false(blocked.done)
    with simulation.expect("concurrent") if name == "abort" else contextlib.nullcontext():
        getattr(pair[0].nccl, name)()
    assert isinstance(blocked.exception(10), nccl.NcclError)
    assert simulation.open_communicators() == 1 + (name == "_revoke")


def test_a_kernels_first_launch_holds_up_other_threads(cupy, simulation):
    event = cupy.cuda.Stream.null.record()
    with ThreadPoolExecutor(2) as threads, simulation.hold():
        threads.submit(simulation.load_kernel)
        while not simulation.counts()["loadKernel"]:
            time.sleep(0.001)
        query = threads.submit(lambda: event.done)
        assert stays_false(query.done)
    assert query.result()


def test_choosing_a_device_makes_a_context(cupy, simulation):
    def visit():
        with cupy.cuda.Device(3):
            pass

    simulation.reset()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(visit)
    assert simulation.contexts() == {0, 3}


def test_after_a_cuda_error_done_stays_false(cupy, simulation):
    with simulation.hold():
        event = cupy.cuda.Stream.null.record()
        assert cupy.cuda.runtime.eventQuery(event.ptr) == 600
        simulation.fail_cuda(700)
    assert stays_false(lambda: event.done)
    assert cupy.cuda.runtime.eventQuery(event.ptr) == 700
    for call in (event.synchronize, lambda: cupy.ones(1)):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
            call()


@pytest.mark.parametrize("name", ["abort", "destroy"])
def test_abort_and_destroy_can_hang(simulation, pair, name):
    pair[1].nccl.abort()
    with simulation.hang(name):
        ending = pair[0].start(lambda rank: getattr(rank.nccl, name)())
        assert stays_false(ending.done)
    ending.result(10)
    assert not simulation.open_communicators()


def test_destroy_waits_for_pending_work_its_peers_and_graphs(cupy, warm_pair):
    def capture(rank):
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        rank.all_reduce(stream=stream.ptr)
        return [stream.end_capture()]

    zero, one = warm_pair
    graphs = zero.do(capture)
    zero.do(Rank.send)
    ending = zero.start(lambda rank: rank.nccl.destroy())
    for step in (Rank.recv, lambda rank: rank.nccl.destroy(), lambda rank: graphs.clear()):
        assert stays_false(ending.done)
        one.do(step)
    gc.collect()
    ending.result(10)


@pytest.mark.parametrize("way", [None, "event", "variable"])
def test_two_communicators_need_a_dependency(simulation, nccl, alone, streams, x, monkeypatch, way):
    other = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", str(int(way == "variable")))
    alone.bcast(x.data.ptr, 8, FLOAT64, 0, streams[0].ptr)
    if way == "event":
        streams[1].wait_event(streams[0].record())
    with contextlib.nullcontext() if way else simulation.expect("unordered"):
        other.bcast(x.data.ptr, 8, FLOAT64, 0, streams[1].ptr)


def test_one_call_can_be_made_to_fail(cupy, simulation):
    simulation.fail_next("malloc", MemoryError("full"))
    with pytest.raises(MemoryError):
        cupy.ones(1)
    assert cupy.ones(1) == 1


# 12. Calls in the wrong place.


def test_no_cuda_call_in_a_host_callback(simulation, streams):
    with simulation.expect("callback"):
        streams[0].launch_host_func(lambda stream: stream.record(), streams[1])
        streams[0].synchronize()


async def test_aiocoll_may_not_block_the_loop(cupy, simulation, nccl, alone, pair, x):
    event = cupy.cuda.Stream.null.record()
    peer = pair[1].start(Rank.recv)
    send = pair[0].nccl.send, x.data.ptr, 4, FLOAT64, 1, 0
    for call in [
        (x.get,),
        (event.synchronize,),
        (cupy.cuda.Stream.null.synchronize,),
        (x.device.synchronize,),
        (alone.destroy,),
        (nccl.NcclCommunicator, 1, nccl.get_unique_id(), 0),
        send,
    ]:
        with simulation.expect("blocking"):
            result = inside_aiocoll(*call)
        if isinstance(result, nccl.NcclCommunicator):
            inside_aiocoll(result.abort)
    peer.result(10)
    x.get()
    await asyncio.to_thread(inside_aiocoll, x.get)
    inside_aiocoll(cupy.cuda.runtime.eventQuery, event.ptr)
    inside_aiocoll(*send)
    pair[1].do(Rank.recv)


def test_aiocoll_may_not_drop_an_open_communicator(simulation, nccl):
    with simulation.expect("usage"):
        inside_aiocoll(nccl.NcclCommunicator, 1, nccl.get_unique_id(), 0)


# Graphs.


def test_captured_work_runs_at_each_launch(cupy, warm_pair):
    def run(rank):
        with cupy.cuda.Stream() as stream:
            stream.begin_capture()
            assert stream.is_capturing()
            rank.x += 1
            rank.all_reduce(stream=stream.ptr)
            graph = stream.end_capture()
            seen = [rank.read()[0]]
            for _ in range(2):
                graph.launch()
                seen.append(rank.read()[0])
        return seen

    assert together(warm_pair, run) == [[3, 8, 18]] * 2


@pytest.mark.parametrize(
    "mistake", ["done", "synchronize", "outside", "inside", "null", "unjoined"]
)
def test_what_a_capture_forbids(cupy, streams, x, mistake):
    stream, outside = cupy.cuda.Stream(), streams[0].record()
    stream.begin_capture()
    error = cupy.cuda.runtime.CUDARuntimeError
    if mistake == "unjoined":
        streams[1].wait_event(stream.record())
        with streams[1]:
            x.fill(1)
    else:
        with pytest.raises(error, match=r"[cC]aptur"):
            {
                "done": lambda: stream.done,
                "synchronize": stream.synchronize,
                "outside": lambda: stream.wait_event(outside),
                "inside": lambda: stream.record().synchronize(),
                "null": lambda: x.fill(1),
            }[mistake]()
    with pytest.raises(error, match="Unjoined" if mistake == "unjoined" else "Invalidated"):
        stream.end_capture()


def test_a_graph_is_checked_for_races_and_freed_memory(simulation, streams, x):
    origin, branch = streams
    origin.begin_capture()
    branch.wait_event(origin.record())
    for stream in streams:
        with stream:
            x += x * 2
    origin.wait_event(branch.record())
    graph = origin.end_capture()
    with simulation.expect("race") as found:
        graph.launch(origin)
    assert "freed" in {violation.kind for violation in found}


# Arrays.

EXPRESSIONS = """
    a + 1; 2.5 / (a + 1); -a % 3; a @ a.T; a[1] < a; ~(a > 2) & (a != 0); np.float32(2) * a
    a[::-1, 1::2]; a[1, 2]; a[None, ..., 0]; a[[2, 0]]; a[i, i]; a[a > 4]; a[:0] + 1; a.T.ravel()
    a.reshape(2, -1); a.T.reshape(-1); a.view("u1"); a.astype("i2").sum(); a.T.copy(); a.max(1)
    a.mean(axis=0, keepdims=True); a.argmax(); np.exp(a); np.sum(a, 1); np.float32(3) < a
    xp.where(a > 3, a, 0); xp.concatenate([a, a], axis=None); xp.stack([a.min(), a.max()])
    xp.take_along_axis(a, i[:, None], 1); xp.broadcast_to(i, (2, 3)); xp.split(a, 2, 1)[1]
    xp.einsum("ij,kj", a, a); xp.nonzero(a)[1]; xp.linalg.norm(a); xp.zeros_like(a.T); xp.eye(2)
    xp.full((2, 2), 3); xp.array([a[0], a[1]]); (a * 1j).imag; xp.add.reduce(a); xp.diag(i)
    a.astype(bfloat16) * a.astype(bfloat16); copy.deepcopy(a); pickle.loads(pickle.dumps(a))
    xp.add(a, i[:, None], out=a, casting="unsafe"); xp.add.at(a, i * 0, a[0].copy()) or a
    xp.copyto(a, 0, where=i[:, None] > 0) or a; a.__setitem__(a > 5, 0) or a; a.__imul__(a[::-1])
    a.__setitem__((i, i), i) or a; xp.matmul(a[:, :3], a, out=xp.empty_like(a)); xp.from_dlpack(a)
    xp.maximum(a, 5, out=a); np.minimum(a, a[1].copy(), out=a)
"""


def test_arrays_give_numpys_answers(cupy):
    for expression in EXPRESSIONS.strip().replace("\n", ";").split(";"):
        results = []
        for xp in (np, cupy):
            names = {"np": np, "xp": xp, "copy": copy, "pickle": pickle}
            a, i = xp.arange(12, dtype="f4").reshape(3, 4), xp.asarray([2, 0, 1])
            results.append(
                eval(expression, names | {"a": a, "i": i, "bfloat16": ml_dtypes.bfloat16})
            )
        assert type(results[1]) is cupy.ndarray, expression
        np.testing.assert_array_equal(results[1].get(), results[0], expression, strict=True)


def test_arrays_refuse_what_cupys_do(cupy, x):
    host = np.ones((4, 2))
    for call in [
        lambda: np.asarray(x),
        lambda: memoryview(x),
        lambda: x + host,
        lambda: host + x,
        lambda: host @ x.T,
        lambda: cupy.copyto(x, host),
        lambda: cupy.concatenate([x, host]),
        lambda: cupy.add(x, 1, where=x > 0),
        lambda: cupy.add(x, 1, out=host),
        lambda: x.sum(initial=1),
        lambda: x.astype("i4").__iadd__(0.5),
    ]:
        with pytest.raises(TypeError):
            call()
    with pytest.raises(ValueError, match="fill"):
        x[:] = host


def test_the_array_interface_gives_the_current_stream(cupy, streams, x):
    class Foreign:
        __cuda_array_interface__ = x[1:, 1].__cuda_array_interface__

    facts = Foreign.__cuda_array_interface__
    assert (facts["stream"], facts["strides"], facts["data"]) == (
        1,
        (16,),
        (x.data.ptr + 24, False),
    )
    cupy.asarray(Foreign()).fill(1)
    assert x.get()[:, 1].tolist() == [0, 1, 1, 1]
    with streams[0]:
        assert x.__cuda_array_interface__["stream"] == streams[0].ptr


def test_the_log_says_which_stream_each_call_used(simulation, alone, streams, x):
    simulation.clear_calls()
    gpu = seam.gpu(0)
    for _ in range(2):
        gpu.order_after(streams[1], event := gpu.record(streams[0]))
        gpu.recycle(event)
    alone.allReduce(x.data.ptr, x.data.ptr, 8, FLOAT64, SUM, streams[1].ptr)
    counts = simulation.counts()
    assert [counts[name] for name in ("eventCreate", "eventRecord", "streamWaitEvent")] == [1, 2, 2]
    (call,) = simulation.calls("allReduce")
    assert (call.stream, call.device, call.details["count"]) == (streams[1].ptr, 0, 8)


# Real processes, and the fixtures.


def communicator_of(world):
    nccl = seam.cupy().cuda.nccl
    unique_id = world.broadcast_object(nccl.get_unique_id(), 0).wait()
    return nccl.NcclCommunicator(world.size, unique_id, world.rank)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("count", [2, 100_000])
def test_collectives_between_processes(world, cupy, count):
    communicator, rank = communicator_of(world), world.rank
    inputs = np.random.default_rng(0).integers(-99, 99, (3, 3, count), np.int32)
    x = cupy.asarray(inputs[rank])
    assert x.device.id == rank

    def result(name, *arguments):
        out = cupy.zeros_like(x)
        getattr(communicator, name)(x.data.ptr, out.data.ptr, *arguments, 0)
        return out.get()

    assert (result("allReduce", x.size, INT32, SUM) == inputs.sum(0)).all()
    assert (result("allReduce", x.size, INT32, AVG) == np.trunc(inputs.mean(0))).all()
    assert (result("reduce", x.size, INT32, MAX, 1) == inputs.max(0) * (rank == 1)).all()
    assert (result("broadcast", x.size, INT32, 2) == inputs[2]).all()
    assert (result("allGather", count, INT32) == inputs[:, 0]).all()
    assert (result("reduceScatter", count, INT32, SUM)[0] == inputs.sum(0)[rank]).all()
    communicator.destroy()


def test_a_peers_death_is_silent(job):
    result = job(
        """
        import cupy
        world = aiocoll.init()
        cupy.cuda.Device(world.rank).use()
        unique_id = world.broadcast_object(cupy.cuda.nccl.get_unique_id(), 0).wait()
        communicator = cupy.cuda.nccl.NcclCommunicator(2, unique_id, world.rank)
        x = cupy.ones(1)
        communicator.allReduce(x.data.ptr, x.data.ptr, 1, 8, 0, 0)
        assert x == 2
        if world.rank == 1:
            os._exit(0)
        communicator.allReduce(x.data.ptr, x.data.ptr, 1, 8, 0, 0)
        time.sleep(0.2)
        print(cupy.cuda.Stream.null.done, communicator.check_async_error())
        """
    )
    assert "False None" in result.stdout


@pytest.mark.parametrize(
    ("variable", "text"), [("SIMULATOR_DEVICES", "need a GPU"), ("SIMULATOR_NCCL", "needs libnccl")]
)
def test_a_job_can_lack_things(job, variable, text):
    source = "from aiocoll._cuda import seam\nseam.count_gpus()\nseam.nccl()"
    assert text in job(source, launcher="python", **{variable: "0"}).stderr


def test_a_communicator_may_outlive_the_interpreters_globals(job):
    source = """
        import cupy, simulation
        nccl = cupy.cuda.nccl
        # Where the simulated libnccl keeps those that aiocoll had no time to end.
        simulation._libraries._communicators[0] = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
    """
    result = job(source, launcher="python")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_fixture_fails_a_test_for_a_swallowed_violation(job, tmp_path):
    race = """
        import contextlib, cupy
        x = cupy.empty(1)
        with contextlib.suppress(AssertionError):
            for _ in range(2):
                with cupy.cuda.Stream():
                    x.fill(0)
    """
    tests = f"""
        import sys, textwrap
        def test_here(cupy):
            exec(textwrap.dedent({race!r}))
        def test_in_a_job(job, cupy):
            assert job({race!r}, launcher="python").returncode == 0
        def test_next_is_clean(cupy):
            assert cupy.ones(1) == 1
        def test_without():
            assert "cupy" not in sys.modules
            assert not any("simulator" in path for path in sys.path[1:])
    """
    (tmp_path / "test_inner.py").write_text(inspect.cleandoc(tests))
    source = "import pytest\npytest.main(['-q', '-p', 'conftest', 'test_inner.py'])"
    environment = {"PYTHONPATH": str(TESTS), "SIMULATOR_REPORT": ""}
    output = job(source, launcher="python", **environment).stdout
    assert "4 passed, 2 errors" in output
    assert "ERROR test_inner.py::test_here" in output
    assert "ERROR test_inner.py::test_in_a_job" in output
