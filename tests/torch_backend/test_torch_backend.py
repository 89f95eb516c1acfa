"""`torch.distributed` on aiocoll, beside the same calls on gloo."""

import asyncio
import contextlib
import gc
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
from support.float_modes import float_mode

import aiocoll

SIZE = 3
HAS_TORCH = bool(importlib.util.find_spec("torch"))
IS_BACKEND = HAS_TORCH and not importlib.metadata.version("torch").startswith("2.13.")
needs_backend = pytest.mark.skipif(not IS_BACKEND, reason="needs torch 2.14")
pytestmark = [
    pytest.mark.ranks(SIZE, timeout=90),
    pytest.mark.skipif(not HAS_TORCH, reason="torch is not installed"),
    pytest.mark.filterwarnings("ignore:.*(will be|is) deprecated:FutureWarning"),
]
# Imported by the ranks that run these tests, and not by every process that collects them.
torch = dist = None


@pytest.fixture(scope="module", autouse=True)
def gloo():
    global torch, dist
    torch, dist = map(importlib.import_module, ["torch", "torch.distributed"])
    importlib.import_module("aiocoll.torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("aiocoll", timeout=timedelta(seconds=60))
        yield dist.new_group(backend="gloo")
        dist.destroy_process_group()


@pytest.fixture
def rank(gloo):
    return dist.get_rank()


def numbers(*shape, dtype="float32", seed=0):
    """Small and whole, so that no order of summing rounds them."""
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    values = torch.randint(1, 6, shape, generator=generator).to(getattr(torch, dtype))
    return values * (1 + 2j) if values.is_complex() else values


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def collectives(dtype, length):
    """Each form, as its name, its output, and a function of torch's last keywords."""
    rank = dist.get_rank()

    def new(count=length, seed=0):
        return numbers(count, 2, dtype=dtype, seed=seed)

    def each(seed=1):
        return [new(seed=seed + peer) for peer in range(SIZE)]

    def form(name, output, *arguments):
        return name, output, lambda **last: getattr(dist, name)(*arguments, **last)

    yield form("all_reduce", x := new(), x)
    yield form("all_reduce_coalesced", xs := [new(), new(1)], xs)
    yield form("broadcast", x := new(), x, 1)
    yield form("all_gather", xs := each(), xs, new())
    for name in ("all_gather_single", "all_gather_into_tensor"):
        yield form(name, x := new(SIZE * length, 1), x, new())
    xs = [[new(seed=1), new(1, 2)] for _ in range(SIZE)]
    yield form("all_gather_coalesced", xs, xs, [new(), new(1)])
    yield form("scatter", x := new(), x, each() if rank == 2 else None, 2)
    yield form("all_to_all_single", x := new(SIZE * length), x, new(SIZE * length, 1))
    sent = [length * ((rank + 2 * peer) % 3) for peer in range(SIZE)]
    expected = [length * ((peer + 2 * rank) % 3) for peer in range(SIZE)]
    yield form("all_to_all_single", x := new(sum(expected)), x, new(sum(sent), 1), expected, sent)
    yield form("all_to_all", xs := each(), xs, each(5))
    if dtype != "complex64":  # gloo lacks these.
        x = new()
        yield form("reduce", x if rank == 1 else [], x, 1)
        xs = each() if rank == 1 else []
        yield form("gather", xs, new(), xs, 1)
        yield form("reduce_scatter", x := new(), x, each())
        uneven = [new(length + peer, peer) for peer in range(SIZE)]
        yield form("reduce_scatter", x := new(length + rank), x, uneven)
        for name in ("reduce_scatter_single", "reduce_scatter_tensor"):
            yield form(name, x := new(), x, new(SIZE * length, 1))
    yield form("barrier", [])


@pytest.mark.parametrize(
    ("dtype", "length", "async_op"),
    [
        ("float32", 3, False),
        ("float32", 40_000, True),
        ("bfloat16", 5, True),
        ("bfloat16", 40_000, False),
        ("float16", 2, False),
        ("int64", 1, True),
        ("uint8", 7, False),
        ("complex64", 2, False),
    ],
)
def test_collectives_give_what_gloo_gives(gloo, dtype, length, async_op):
    pairs = zip(collectives(dtype, length), collectives(dtype, length), strict=True)
    for (name, ours, call_ours), (_, theirs, call_theirs) in pairs:
        print(name)
        for handle in (call_ours(async_op=async_op), call_theirs(group=gloo, async_op=async_op)):
            assert (handle is not None) == async_op
            if async_op:
                handle.wait()
        assert_same(ours, theirs)


def test_futures_hold_what_those_of_gloo_hold(gloo):
    pairs = zip(collectives("float32", 2), collectives("float32", 2), strict=True)
    compared = ("all_reduce", "all_reduce_coalesced", "broadcast", "all_gather", "scatter")
    for (name, _, call_ours), (_, _, call_theirs) in pairs:
        if name in compared:
            handles = call_ours(async_op=True), call_theirs(group=gloo, async_op=True)
            futures = [h.get_future() if isinstance(h, dist.Work) else h for h in handles]
            assert_same(*(future.wait() for future in futures))


@pytest.mark.parametrize("name", ["SUM", "PRODUCT", "MIN", "MAX", "AVG", "BAND", "BOR", "BXOR"])
def test_reductions_give_what_gloo_gives(gloo, name):
    ours, theirs = (numbers(20, dtype="int32" if name[0] == "B" else "float64") for _ in "ab")
    dist.all_reduce(ours, getattr(dist.ReduceOp, name))
    dist.all_reduce(theirs, getattr(dist.ReduceOp, name), gloo)
    torch.testing.assert_close(ours, theirs, rtol=1e-15, atol=0)


def reduced_in_each_form(x, op):
    """`x` has six elements. Gives what each call leaves, and the slice of the whole that it is."""
    rank = dist.get_rank()
    dist.all_reduce(whole := x.clone(), op)
    yield whole, slice(None)
    dist.all_reduce(whole := x.clone(), op, async_op=True).get_future().wait()
    yield whole, slice(None)
    dist.all_reduce_coalesced(halves := list(x.clone().chunk(2)), op)
    yield torch.cat(halves), slice(None)
    dist.reduce(whole := x.clone(), 1, op)
    if rank == 1:
        yield whole, slice(None)
    else:
        assert_same(whole, x)
    dist.reduce_scatter_single(own := x.new_empty(2), x, op)
    yield own, slice(2 * rank, 2 * rank + 2)
    dist.reduce_scatter(own := x.new_empty(2), list(x.chunk(SIZE)), op)
    yield own, slice(2 * rank, 2 * rank + 2)
    dist.reduce_scatter(own := x.new_empty(rank + 1), list(x.split([1, 2, 3])), op)
    yield own, slice(*[0, 1, 3, 6][rank : rank + 2])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_premul_sum_scales_each_ranks_input_by_its_own_factor(rank, as_tensor):
    factor = torch.tensor([0.5 * (rank + 1)]) if as_tensor else 0.5 * (rank + 1)
    x, op = torch.arange(6.0) + rank, dist._make_nccl_premul_sum(factor)
    for result, where in reduced_in_each_form(x, op):
        assert_same(result, (3 * torch.arange(6.0) + 4)[where])
    assert_same(x, torch.arange(6.0) + rank)
    with pytest.raises(TypeError, match="floating-point"):
        dist.all_reduce(torch.tensor([1]), op)
    with pytest.raises(aiocoll.MismatchError):
        dist.all_reduce(x := torch.ones(1 + rank), op)
    assert x.unique().tolist() == [1]


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_the_average_of_integers_rounds_toward_zero_and_does_not_overflow(rank, dtype):
    rows = [[3, -3, 127, -128, 0, 1], [4, -4, 127, -128, 0, 2], [4, -4, 126, -128, 2, 3]]
    with torch.inference_mode(dtype == "int8"):
        x = torch.tensor(rows[rank], dtype=getattr(torch, dtype))
        for result, where in reduced_in_each_form(x, dist.ReduceOp.AVG):
            assert_same(result, x.new_tensor([3, -3, 126, -128, 0, 2])[where])


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_sparse_tensors_are_summed_as_on_gloo(gloo, rank, dtype):
    dense = numbers(6, 3, dtype=dtype) * (torch.arange(6)[:, None] < 2 * rank)  # None on rank 0.
    for axes in (1, 2):
        ours, theirs = dense.to_sparse(axes), dense.to_sparse(axes)
        dist.all_reduce(ours)
        dist.all_reduce(theirs, group=gloo)
        assert_same(ours.to_dense(), theirs.to_dense())
    with pytest.raises(ValueError, match="have no max"):
        dist.all_reduce(ours, dist.ReduceOp.MAX)


def test_the_sum_of_sparse_tensors_keeps_denormals():
    from aiocoll.torch import _operands

    tensor = torch.tensor([1000], dtype=torch.int32).view(torch.float32).to_sparse()
    packed = [_operands.pack_sparse(tensor)] * 2
    with float_mode("flush"):  # As a thread of the pool is, if it was started from such a thread.
        _operands.sum_sparse(tensor, packed)
    assert tensor.values().view(torch.int32).tolist() == [2000]


@pytest.mark.parametrize("shape", [(), (3,)])
def test_sparse_tensors_in_inference_mode(rank, shape):
    with torch.inference_mode():
        tensor = torch.ones(shape).to_sparse()
        dist.all_reduce(tensor)
        assert_same(tensor.to_dense(), torch.full(shape, float(SIZE)))


def test_only_the_number_of_elements_must_agree_and_views_are_written_through(rank):
    scalar = torch.tensor(7) if rank == 0 else torch.zeros(1, dtype=torch.int64)
    dist.broadcast(scalar, 0)
    assert scalar.item() == 7
    grid = torch.arange(12.0).reshape(3, 4)
    dist.all_reduce(grid.T[1:3] if rank else grid[:, 1:3].T)
    assert_same(grid, torch.arange(12.0).reshape(3, 4) * torch.tensor([1, 3, 3, 1]))
    dist.all_gather(list(grid.T[:3]), torch.full((3,), float(rank)))
    assert grid[:, :3].tolist() == [[0, 1, 2]] * 3
    whole = torch.full((SIZE, 2), float(rank))
    dist.all_gather_single(whole, whole[rank])
    assert whole.tolist() == [[0, 0], [1, 1], [2, 2]]
    dist.all_reduce(torch.ones(0, 3))
    uneven = [torch.empty(peer) for peer in range(SIZE)]
    dist.all_gather(uneven, torch.full((rank,), float(rank)))
    assert [part.tolist() for part in uneven] == [[], [1], [2, 2]]


def test_coalescing_and_direct_calls(rank):
    xs = [torch.ones(2), torch.ones(3, dtype=torch.int64), torch.ones(1)]
    with dist._coalescing_manager():
        for x in xs:
            dist.all_reduce(x)
    assert [x.tolist() for x in xs] == [[3, 3], [3, 3, 3], [3]]
    group, x = dist.group.WORLD, torch.tensor([rank])
    group.allreduce(x, dist.ReduceOp.MAX).wait()
    assert x.item() == 2
    group.broadcast(x.fill_(rank), 1).wait()
    assert x.item() == 1
    group.reduce(x.fill_(rank + 2), root=1, op=dist.ReduceOp.PRODUCT).wait()
    assert x.item() == [2, 24, 4][rank]
    group.allgather(xs := [x.clone() for _ in range(SIZE)], x, timedelta(seconds=30)).wait()
    assert torch.cat(xs).tolist() == [2, 24, 4]
    group.reduce_scatter(x, xs).wait()
    assert x.item() == [6, 72, 12][rank]
    group.gather(xs if rank == 2 else [], x + 1, 2).wait()
    group.scatter(x, xs[::-1] if rank == 2 else [], 2).wait()
    assert x.item() == [13, 73, 7][rank]
    group.barrier().wait()
    with pytest.raises(TypeError, match=r"expected options|incompatible function arguments"):
        group.allreduce(x, "max")
    named = group._get_backend(torch.device("cpu")) if IS_BACKEND else group
    assert (named.name(), dist.get_backend(), group.group_desc) == (*["aiocoll"] * 2, "default_pg")


def test_lists_of_several_tensors_are_refused(rank):
    group, options = dist.group.WORLD, dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 1, 1
    two = [torch.tensor([2.0 * rank]), torch.tensor([2.0 * rank + 1])]
    lists = [[torch.zeros(1) for _ in range(SIZE)] for _ in two]
    for call in (
        lambda: group.broadcast(two, options),
        lambda: group.allreduce(two),
        lambda: group.reduce(two, dist.ReduceOptions()),
        lambda: group.allgather(lists, two),
        lambda: group.gather(lists if rank == 0 else [], two, dist.GatherOptions()),
        lambda: group.scatter(two, lists if rank == 0 else [], dist.ScatterOptions()),
        lambda: group.reduce_scatter(two, lists),
        lambda: group.send(two, (rank + 1) % SIZE, 0),
        lambda: group.recv(two, (rank + 1) % SIZE, 0),
    ):
        with pytest.raises(ValueError, match="takes one tensor, not 2"):
            call()
    with pytest.raises(aiocoll.MismatchError if rank else ValueError, match="takes one tensor"):
        group.broadcast(two[:1] if rank else two).wait()
    assert torch.cat(two).tolist() == [2 * rank, 2 * rank + 1]


def test_messages_give_what_gloo_gives(gloo, rank):
    def exchange(group):
        left, right = (rank - 1) % SIZE, (rank + 1) % SIZE
        got = [torch.zeros(n, dtype=torch.bfloat16) for n in (3, 100_000, 2, 2)]
        operations = [
            dist.P2POp(dist.irecv, got[1], left, group, tag=1),
            dist.P2POp(dist.irecv, got[0], left, group, tag=0),
            dist.P2POp(dist.isend, numbers(3, dtype="bfloat16"), right, group, tag=0),
            dist.P2POp(dist.isend, numbers(100_000, dtype="bfloat16"), right, group, tag=1),
        ]
        for work in dist.batch_isend_irecv(operations):
            assert work.wait()
        if rank == 0:
            assert dist.recv(got[2], group=group, tag=5) == 2
            assert dist.recv(got[3], 1, group) == 1
        else:
            dist.send(numbers(2, dtype="bfloat16"), 0, group, tag=5 * (rank == 2))
        return got

    assert_same(exchange(None), exchange(gloo))


def test_objects_give_what_gloo_gives(gloo, rank):
    def exchange(group):
        own = {"rank": rank, "text": "é" * 1000 * rank}
        everyone, gathered, shared, share, sent = [None] * SIZE, [None] * SIZE, [own], [None], [own]
        dist.all_gather_object(everyone, own, group)
        dist.gather_object(own, gathered if rank == 1 else None, 1, group)
        dist.broadcast_object_list(shared, 2, group)
        dist.scatter_object_list(share, ["a", ("b",), 3.0] if rank == 0 else None, 0, group)
        if rank == 1:
            dist.send_object_list(sent, 0, group)
        elif rank == 0:
            assert dist.recv_object_list(sent, 1, group) == 1
        return everyone, gathered, shared, share, sent

    assert exchange(None) == exchange(gloo)


def test_subgroups_need_only_their_members(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 2], [0, 2], [1])]
    for group, ranks in zip(groups, ([0, 2], [1, 2], [0, 2], [1]), strict=True):
        if rank in ranks:
            x = torch.tensor([10.0**rank])
            dist.all_reduce(x, group=group)
            assert x.item() == sum(10**member for member in ranks)
            dist.broadcast(x.fill_(rank), ranks[-1], group)
            assert (x.item(), dist.get_rank(group)) == (ranks[-1], ranks.index(rank))
        dist.destroy_process_group(group)
    backwards = dist.new_group([2, 1, 0], sort_ranks=False)
    dist.all_gather_single(order := torch.empty(SIZE), torch.tensor([float(rank)]), backwards)
    assert order.tolist() == [2, 1, 0]
    if rank:
        local = dist.new_group([1, 2], use_local_synchronization=True)
        dist.all_reduce(x := torch.ones(1), group=local)
        assert x.item() == 2


def test_a_future_finishes_by_itself_and_its_callback_may_wait_for_another(rank):
    def again(future):
        if rank:
            time.sleep(0.05)
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    if rank:
        time.sleep(0.05)
    finished = threading.Event()
    future = dist.all_reduce(torch.ones(100_000), async_op=True).get_future().then(again)
    future.add_done_callback(lambda _: finished.set())
    assert finished.wait(30)
    assert future.value()[0].unique().tolist() == [9]


def test_a_work_can_be_polled_and_waited_for_again(rank):
    x = torch.ones(2)
    if rank:
        dist.recv(torch.empty(1), 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(aiocoll.OperationTimeout):
            work.wait(timedelta(milliseconds=10))
        for peer in (1, 2):
            dist.send(torch.empty(1), peer)
    while not work.is_completed():
        time.sleep(0.001)
    assert x.tolist() == [3, 3]
    assert (work.wait(), work.is_success(), work.exception()) == (True, True, None)
    assert work.result()[0] is x


async def test_a_work_can_be_awaited(rank):
    await asyncio.sleep(0.02 * rank)
    (x,) = await dist.all_reduce(torch.ones(2), async_op=True)
    assert x.tolist() == [3, 3]


def test_a_barrier_covers_collectives_that_nobody_waits_for(rank):
    large, swapped = torch.ones(4_000_000), torch.empty(SIZE)
    dist.all_reduce(large, async_op=True)
    dist.all_to_all_single(swapped, torch.full((SIZE,), float(rank)), async_op=True)
    dist.barrier()
    assert (large[-1].item(), large.min().item(), swapped.tolist()) == (3, 3, [0, 1, 2])


def test_a_barrier_raises_only_when_all_that_it_covers_is_over(rank):
    dist.all_reduce(torch.ones(1 + rank), async_op=True)
    time.sleep(0.1 * rank)
    dist.all_reduce(x := torch.ones(1), async_op=True)
    with pytest.raises(aiocoll.MismatchError):
        dist.barrier()
    assert x.item() == 3


def test_a_message_that_comes_as_a_wait_ends_is_taken_once(rank):
    x = torch.zeros(1)
    for number in range(1000 * (rank < 2)):
        if rank == 0:
            time.sleep(number % 7 * 3e-5)
            dist.send(x.fill_(number), 1)
            continue
        work = dist.irecv(x, 0)
        while True:
            with contextlib.suppress(aiocoll.OperationTimeout):
                work.wait(timedelta(microseconds=50))
                break
        del work
        assert x.item() == number


def test_collectives_that_nobody_waits_for_have_their_failures_logged(rank, caplog):
    dist.all_reduce(torch.ones(1 + rank), async_op=True)
    with caplog.at_level(logging.WARNING, "aiocoll"):
        for _ in range(40):
            dist.all_reduce(torch.ones(1), async_op=True)
            dist.all_reduce(torch.ones(1))
            time.sleep(0.002)
    assert "ranks disagree" in caplog.text
    dist.barrier()


def test_disagreement_is_an_error_on_every_rank_and_the_group_goes_on(rank):
    x = torch.ones(2 + (rank == 1))
    with pytest.raises(aiocoll.MismatchError, match=r"rank 1: .*\[3\].*test_torch_backend.py"):
        dist.all_reduce(x)
    with pytest.raises(RuntimeError, match="ranks disagree"):
        dist.all_reduce(x, async_op=True).get_future().wait()
    out = torch.zeros(3)
    with pytest.raises(aiocoll.MismatchError, match="rank 0 sends 1 elements to rank 1, which"):
        dist.all_to_all_single(out, torch.ones(3), [2, 1, 0] if rank == 1 else None)
    assert (x.unique().tolist(), out.tolist()) == ([1], [0, 0, 0])
    with pytest.raises(aiocoll.MismatchError if rank else ValueError, match="must have"):
        dist.all_gather_single(torch.empty(3 if rank else 4), torch.ones(1))
    if not IS_BACKEND:  # Otherwise torch's dispatcher deals with it, as it does for gloo.
        with pytest.raises(TypeError, match="meta"):
            dist.all_reduce(torch.ones(1, device="meta"))
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 3


def test_timeouts_name_the_missing_rank_and_lose_no_message(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.1))
    x = torch.zeros(1)
    if rank == 0:
        with pytest.raises(aiocoll.OperationTimeout) as kept:
            dist.recv(x, 1, group)
        with pytest.raises(aiocoll.OperationTimeout) as kept:
            dist.barrier(group)
        assert kept.value.missing == [1, 2]
    dist.barrier()
    group.set_timeout(timedelta(seconds=30))
    if rank == 1:
        dist.send(torch.ones(1), 0, group)
    elif rank == 0:
        dist.recv(x, 1, group)
        assert x.item() == 1
    dist.barrier()


def test_leaving_a_group_ends_what_waits_on_it(rank):
    group = dist.new_group()
    if rank == 0:
        future = dist.irecv(torch.empty(1), 1, group).get_future()
        dist.destroy_process_group(group)
        with pytest.raises(RuntimeError, match="GroupClosedError"):
            future.wait()
    else:
        with pytest.raises(aiocoll.PeerFailedError, match="rank 0"):
            dist.barrier(group)
    dist.barrier()


async def test_a_cancelled_wait_withdraws_a_receive_and_fails_its_future(rank):
    work = dist.irecv(torch.empty(1), (rank + 1) % SIZE, tag=99)
    future = work.get_future()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(work, 0.01)
    with pytest.raises(RuntimeError, match="withdrew"):
        future.wait()


def train(group, hook=None, **options):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(6, 16, sparse=hook is None)
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(16, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300)
            )
            self.unused = torch.nn.Linear(2, 2) if options.get("find_unused_parameters") else None

        def forward(self, words):
            return self.layers(self.embed(words))

    torch.manual_seed(dist.get_rank())  # DDP must make them equal.
    model = torch.nn.parallel.DistributedDataParallel(
        Model().double(), process_group=group, bucket_cap_mb=0.01, **options
    )
    if hook is not None:
        model.register_comm_hook(group, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        model(numbers(8, dtype="int64", seed=step)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("option", ["plain", "find_unused_parameters", "static_graph", "hook"])
def test_ddp_trains_to_the_weights_of_gloo(gloo, option):
    hooks = importlib.import_module("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
    options = {"plain": {}, "hook": {"hook": hooks.allreduce_hook}}.get(option, {option: True})
    torch.testing.assert_close(train(None, **options), train(gloo, **options), rtol=0, atol=1e-12)


def test_functional_collectives_and_their_lazy_results(rank):
    functional = importlib.import_module("torch.distributed._functional_collectives")
    group = dist.group.WORLD
    total = functional.all_reduce(torch.ones(3), "sum", group)
    dist.all_reduce(total)
    assert total.tolist() == [9, 9, 9]
    gathered = functional.all_gather_tensor(torch.tensor([rank]), 0, group)
    assert gathered.tolist() == [0, 1, 2]
    assert functional.reduce_scatter_tensor(gathered, "sum", 0, group).tolist() == [3 * rank]


def test_the_compiler_does_not_trace_the_back_end():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    torch.compile(model, backend="eager")(torch.eye(2)).sum().backward()  # It broadcasts buffers.
    assert model.module.bias.grad.tolist() == [2, 2]


def test_sharded_tensors(rank):
    sharding = importlib.import_module("torch.distributed.tensor")
    mesh = sharding.init_device_mesh("cpu", (SIZE,))
    x = sharding.distribute_tensor(torch.arange(7.0) + rank, mesh, [sharding.Shard(0)])
    assert (x.full_tensor().tolist(), x.sum().full_tensor().item()) == ([*range(7)], 21)
    with pytest.raises((TypeError, NotImplementedError), match=r"to_local|sharding strategy"):
        dist.all_reduce(x)


def test_the_profiler_shows_each_call():
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(4))
        dist.broadcast(torch.ones(4), 0, async_op=True).get_future().wait()
    names = [event.name for event in profile.events()]
    assert (names.count("aiocoll:all_reduce"), names.count("aiocoll:broadcast")) == (1, 1)
    assert ("c10d::allreduce_" in names) == IS_BACKEND


@needs_backend
def test_comm_debug_mode_and_the_sequence_number_count_calls():
    before = dist.group.WORLD._get_sequence_number_for_group()
    with importlib.import_module("torch.distributed.tensor.debug").CommDebugMode() as mode:
        dist.all_reduce(x := torch.ones(4))
    assert (mode.get_total_counts(), x[0].item()) == (1, 3)
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 1


@needs_backend
def test_gather_single(rank):
    whole = torch.zeros(SIZE, 2) if rank == 1 else None
    dist.gather_single(torch.full((2,), float(rank)), whole, 1)
    assert rank != 1 or whole.tolist() == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(ValueError if rank == 1 else aiocoll.MismatchError, match="must have"):
        dist.gather_single(torch.ones(3), whole, 1)


@needs_backend
def test_set_timeout_and_monitored_barrier(rank):
    groups, brief = [dist.new_group(), dist.new_group()], timedelta(seconds=0.05)
    dist.monitored_barrier(groups[0])
    dist.set_timeout(brief, groups[0])
    if rank == 0:
        with pytest.raises(aiocoll.OperationTimeout):
            dist.all_reduce(torch.ones(1), group=groups[0])
        with pytest.raises(aiocoll.OperationTimeout) as late:
            dist.monitored_barrier(groups[1], brief)
        assert late.value.missing == [1, 2]
    dist.barrier()


@needs_backend
def test_split_group(rank, monkeypatch):
    def members(group):
        dist.all_gather_single(
            order := torch.empty(group.size()), torch.tensor([1.0 * rank]), group
        )
        return order.tolist()

    parent = dist.new_group([2, 1, 0], sort_ranks=False)
    child = parent.split_group([2, 0], group_name="child")
    gc.collect()  # Only torch's C++ holds the back ends.
    assert child is None if rank == 1 else members(child) == [0, 2]
    with pytest.raises(ValueError, match="cannot be split"):
        parent.split_group([0, 3])

    # torch's function insists on an accelerator, for gloo too. The CPU stands in for one.
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
    monkeypatch.setattr(dist.group.WORLD, "bound_device_id", torch.device("cpu", 0))
    assert members(dist.split_group(split_ranks=[[0, 2], [1]])) == ([1] if rank == 1 else [0, 2])


def test_the_module_exports_nothing():
    assert aiocoll.torch.__all__ == []


@pytest.mark.ranks(may_die=[1])
def test_a_death_during_backward_is_an_exception(rank):
    """Last, because it costs the ranks, and with them their import of torch."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.1)
    for _ in range(2):  # From now on there are several buckets.
        model(torch.ones(1, 200)).sum().backward()
    loss = model(torch.ones(1, 200)).sum()
    dist.barrier()
    if rank == 1:
        layers[1].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match=r"PeerFailedError.*rank 1"):
        loss.backward()
    with pytest.raises(aiocoll.PeerFailedError) as later:
        dist.all_reduce(torch.ones(1))
    assert 1 in later.value.ranks
