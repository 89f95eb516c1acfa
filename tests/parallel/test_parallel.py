"""How the layers behave: overlap, memory, concurrency, cancelling and refusals. And the mesh."""

import asyncio
import copy
import threading
import tracemalloc

import numpy as np
import pytest
from support import until

import aiocoll
import aiocoll.parallel
from aiocoll.parallel import (
    ColumnParallelLinear,
    ParallelCrossEntropy,
    RowParallelLinear,
    VocabParallelEmbedding,
    _linear,
    mesh,
)
from aiocoll.testing import local_groups


@pytest.fixture
def world_options():
    return {}


@pytest.fixture
def pair():
    with local_groups(2, timeout=20) as groups:
        yield groups


def integers(*shape, dtype="float64"):
    """Sums of these are exact, in any order."""
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


def test_public_names():
    assert aiocoll.parallel.__all__ == [
        *("ColumnParallelLinear", "GradientBuckets", "Mesh", "ParallelCrossEntropy"),
        *("RowParallelLinear", "VocabParallelEmbedding", "mesh"),
    ]
    public = [name for name in dir(aiocoll.parallel) if not name.startswith("_")]
    assert public == aiocoll.parallel.__all__


def test_a_copy_of_a_model_shares_its_group_and_nothing_else(pair):
    embedding = VocabParallelEmbedding(pair[0], integers(4, 3), vocab_size=8)
    embedding.weight_grad[...] = 1
    model = [embedding, embedding.tied_output(), aiocoll.parallel.GradientBuckets(pair[0])]
    twin, output, _ = copy.deepcopy(model)
    assert twin.group is output.group is pair[0]
    output.weight_grad[...] += 1
    assert (twin.weight_grad == 2).all() and (embedding.weight_grad == 1).all()


@pytest.mark.parametrize("is_async", [True, False])
async def test_the_weight_gradient_is_computed_while_the_all_reduce_waits(pair, is_async):
    x, weight, dy = integers(3, 4), integers(4, 6), integers(3, 6)
    early, late = (
        ColumnParallelLinear.from_full(group, weight, np.ones(6), async_allreduce=is_async)
        for group in pair
    )
    waiting = asyncio.create_task(early.backward(x, dy))
    await asyncio.sleep(0.05)  # The loop runs on, even with the switch off.
    assert not waiting.done()
    assert (early.weight_grad == is_async * x.T @ dy[:, :3]).all()
    assert (early.bias_grad == is_async * dy[:, :3].sum(axis=0)).all()
    assert (await late.backward(x, dy) == dy @ weight.T).all()
    assert (await waiting == dy @ weight.T).all()
    assert (early.weight_grad == x.T @ dy[:, :3]).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "product, all_reduce starts, add_product"),
        ({"async_allreduce": False}, "product, all_reduce in line, add_product"),
        (
            {"sequence_parallel": True},
            "all_gather starts, product, reduce_scatter starts, add_product",
        ),
        (
            {"sequence_parallel": True, "async_allreduce": False},
            "all_gather in line, product, reduce_scatter in line, add_product",
        ),
    ],
)
async def test_the_order_of_the_backward_pass(world, monkeypatch, options, expected):
    events = []

    def noting(name, function):
        def noted(*arguments, **keywords):
            how = " starts" * (keywords.get("sync_op") is False)
            events.append(name + how + " in line" * keywords.get("use_calc_stream", False))
            return function(*arguments, **keywords)

        return noted

    class Watched:
        rank, size = 0, 1

        def __getattr__(self, name):
            return noting(name, getattr(world, name))

    for name in "product", "add_product":
        monkeypatch.setattr(_linear, name, noting(name, getattr(_linear, name)))
    layer = ColumnParallelLinear.from_full(Watched(), integers(4, 6), **options)
    await layer.backward(integers(2, 4), integers(2, 6))
    assert ", ".join(events) == expected


async def test_only_large_products_leave_the_loop(world, monkeypatch):
    threads, product = [], _linear.product
    monkeypatch.setattr(
        _linear, "product", lambda *a: threads.append(threading.current_thread()) or product(*a)
    )
    layer = RowParallelLinear.from_full(world, integers(512, 512))
    await layer.forward(integers(1, 512))
    await layer.forward(integers(512, 512))
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


async def peak_bytes(call):
    tracemalloc.start()
    try:
        await call
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
async def test_fused_grad_add_needs_no_temporary_as_large_as_the_weight(world, dtype):
    x, weight = integers(2, 512, dtype=dtype), integers(512, 512, dtype=dtype)
    peaks = []
    for fused in True, False:
        layer = ColumnParallelLinear.from_full(world, weight, fused_grad_add=fused)
        await layer.backward(x, x)
        peaks.append(await peak_bytes(layer.backward(x, x)))
    assert 2 * peaks[0] < weight.nbytes < peaks[1]


async def test_neither_identities_nor_flattening_copy(world):
    weight, dense = integers(512, 2), integers(40, 30, 512)
    for x in dense, dense.swapaxes(0, 1), dense[::2, 1:]:
        narrow, peaks = integers(*x.shape[:-1], 2), []
        for skip in True, False:
            column = ColumnParallelLinear.from_full(world, weight, skip_identity=skip)
            row = RowParallelLinear.from_full(world, weight.T, skip_identity=skip)
            peaks.append(
                [await peak_bytes(c) for c in (column.forward(x), row.backward(narrow, x))]
            )
        assert 4 * max(peaks[0]) < x.nbytes < min(peaks[1])


@pytest.mark.ranks(3)
async def test_requests_share_a_layer_under_names_in_any_order(world):
    weight, inputs = integers(300, 300), integers(8, 150, 300)
    for kind in ColumnParallelLinear, RowParallelLinear:
        for is_async in True, False:
            layer = kind.from_full(world, weight, weight[0], async_allreduce=is_async)

            async def serve(index, layer=layer):
                x, name = inputs[index], f"request {index}"
                assert (await layer.forward(x, name=name) == x @ weight + weight[0]).all()
                assert (await layer.backward(x, x, name=name) == x @ weight.T).all()

            await asyncio.gather(*map(serve, np.random.default_rng(world.rank).permutation(8)))
            rows = inputs.reshape(-1, 300)
            assert (layer.weight_grad == kind.from_full(world, rows.T @ rows).weight).all()


async def test_a_cancelled_call_goes_on_for_the_other_ranks(pair):
    x, weight = integers(4, 4), integers(4, 6)
    quitter, other = (
        ColumnParallelLinear.from_full(group, weight, sequence_parallel=True) for group in pair
    )
    with pytest.raises(TimeoutError):  # In the first of its two collectives.
        await asyncio.wait_for(quitter.backward(x[:2], x @ weight, name="a"), 0.01)
    assert (await other.backward(x[2:], x @ weight, name="a") == x[2:] @ weight @ weight.T).all()
    await until(lambda: len(asyncio.all_tasks()) == 1)
    assert (quitter.weight_grad == x.T @ x @ weight[:, :3]).all()


async def test_a_refusal_on_one_rank_is_an_error_on_the_others(pair):
    x, weight = integers(2, 4), integers(4, 4)
    for kind in ColumnParallelLinear, RowParallelLinear:
        good, bad = (kind.from_full(group, weight) for group in pair)
        for call in lambda layer, x: layer.forward(x), lambda layer, dy: layer.backward(x, dy):
            errors = await asyncio.gather(call(good, x), call(bad, x.T), return_exceptions=True)
            assert list(map(type, errors)) == [aiocoll.MismatchError, ValueError]
            errors = await asyncio.gather(call(good, []), call(bad, x.T), return_exceptions=True)
            assert list(map(type, errors)) == [TypeError, ValueError]
        for y in await asyncio.gather(good.forward(x), bad.forward(x)):
            assert (y == x @ weight).all()


@pytest.mark.parametrize("rows", [2, 4096], ids=["on the loop", "in a thread"])
@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
async def test_a_product_that_fails_on_one_rank_leaves_the_ranks_in_step(
    pair, monkeypatch, kind, by_position, rows
):
    def product(x, weight, bias, real=_linear.product):
        if np.shares_memory(weight, layers[1].weight):
            raise MemoryError
        return real(x, weight, bias)

    x, options = np.ones((rows, 128)), {"sequence_parallel": by_position}
    layers = [kind.from_full(group, np.ones((128, 128)), **options) for group in pair]
    y, _ = await asyncio.gather(*(layer.forward(x) for layer in layers))
    monkeypatch.setattr(_linear, "product", product)
    for call in lambda layer: layer.forward(x), lambda layer: layer.backward(x, y):
        errors = await asyncio.gather(*map(call, layers), return_exceptions=True)
        assert list(map(type, errors)) == [aiocoll.MismatchError, MemoryError]
        assert await asyncio.gather(*(group.all_reduce(1) for group in pair)) == [2, 2]


async def test_what_is_not_a_group_is_refused(world):
    weight, pending = integers(2, 2), mesh(world, tp=1)
    for make in [
        lambda group: ColumnParallelLinear.from_full(group, weight),
        lambda group: RowParallelLinear(group, weight),
        lambda group: VocabParallelEmbedding.from_full(group, weight),
        lambda group: mesh(group, tp=1),
        ParallelCrossEntropy,
        aiocoll.parallel.GradientBuckets,
    ]:
        for bad, text in (None, "None"), (pending, "await it"), (await pending, "<Mesh tp"):
            with pytest.raises(TypeError, match=f"group must be a ProcessGroup, not .*{text}"):
                make(bad)


async def test_bad_arguments(pair):
    group, weight = pair[0], integers(4, 6)
    column, row, table = ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
    for error, text, make in [
        (
            ValueError,
            "5 output features do not .* 2 ranks",
            lambda: column.from_full(group, weight[:, 1:]),
        ),
        (
            ValueError,
            "3 input features do not .* 2 ranks",
            lambda: row.from_full(group, weight[1:]),
        ),
        (ValueError, "vocab_size is 7", lambda: column.from_full(group, weight, vocab_size=7)),
        (ValueError, "holds 5 of 9 tokens", lambda: table(group, weight, vocab_size=9)),
        (ValueError, "must have 2 axes", lambda: row.from_full(group, weight[0])),
        (ValueError, r"bias must have shape \(6,\)", lambda: row(group, weight, np.ones(4))),
        (ValueError, "no bias", lambda: table.from_full(group, weight, np.ones(6))),
        (TypeError, "must hold floats", lambda: row.from_full(group, weight.astype(int))),
        (TypeError, "NumPy or CuPy array, not list", lambda: row.from_full(group, [[1.0]])),
        (TypeError, "gather_output", lambda: row.from_full(group, weight, gather_output=True)),
    ]:
        with pytest.raises(error, match=text):
            make()

    ids, logits = np.array([0, 4]), integers(2, 2)
    for error, text, call in [
        (
            ValueError,
            r"\[\.\.\., 4\] here, not \[6\]",
            lambda g: column(g, weight).forward(weight[0]),
        ),
        (
            ValueError,
            "3 positions",
            lambda g: row(g, logits, sequence_parallel=True).forward(weight.T[:3]),
        ),
        (ValueError, "0 to 3, but has 4", lambda g: table.from_full(g, weight).forward(ids)),
        (ValueError, "but has -4", lambda g: table.from_full(g, weight).backward(-ids, weight[:2])),
        (TypeError, "must hold integers", lambda g: table.from_full(g, weight).forward(logits)),
        (ValueError, "0 to 3, but has 4", lambda g: ParallelCrossEntropy(g).forward(logits, ids)),
        (ValueError, "shape of targets", lambda g: ParallelCrossEntropy(g).forward(weight, ids)),
        (ValueError, "dy must", lambda g: ParallelCrossEntropy(g).backward(logits, ids, logits)),
    ]:
        for refusal in await asyncio.gather(*map(call, pair), return_exceptions=True):
            with pytest.raises(error, match=text):
                raise refusal
    assert await asyncio.gather(*(group.all_reduce(1) for group in pair)) == [2, 2]


async def test_parameters_and_gradients_may_be_replaced(world):
    table, tokens = integers(5, 3), np.array([1, 1])
    embedding = VocabParallelEmbedding.from_full(world, table)
    head = embedding.tied_output()
    assert not np.shares_memory(embedding.weight, table)
    embedding.weight, head.weight_grad = 2 * table, (total := np.ones((3, 5)))
    assert (await head.forward(table) == 2 * table @ table.T).all()
    await embedding.backward(tokens, np.ones((2, 3)))
    assert total[0].tolist() == [1, 3, 1, 1, 1]
    head.zero_grad()
    assert not total.any()
    with pytest.raises(ValueError, match=r"weight_grad must have shape \(5, 3\)"):
        embedding.weight_grad = total


@pytest.mark.ranks(4)
async def test_mesh(world):
    axes = await mesh(world, dp=2, tp=2)
    assert list(axes) == ["dp", "tp"]
    assert axes["tp"].ranks == [[0, 1], [2, 3]][world.rank // 2]
    assert axes.dp.ranks == [[0, 2], [1, 3]][world.rank % 2]
    assert ":tp, rank" in repr(axes.tp) and copy.deepcopy(axes).tp is copy.copy(axes).tp is axes.tp
    assert await axes.dp.all_reduce(await axes.tp.all_reduce(world.rank)) == 6
    with pytest.raises(AttributeError, match="no axis 'pp', only dp, tp"):
        _ = axes.pp

    backwards = await world.new_group([3, 2, 1, 0])
    axes = await mesh(backwards, pp=1, group=-1, tp=2)
    assert [group.size for group in axes.values()] == [1, 2, 2]
    assert axes.group.ranks == [[2, 0], [3, 1]][world.rank % 2]

    for lengths in {"dp": 3}, {"dp": 3, "tp": -1}, {"dp": -2, "tp": -2}, {"dp": 8, "tp": -1}:
        with pytest.raises(ValueError, match=r"4 ranks do not fill|must be positive"):
            mesh(world, **lengths)
    with pytest.raises(aiocoll.MismatchError, match=r"disagrees with ranks? .* on mesh\("):
        await (mesh(world, dp=2, tp=2) if world.rank else mesh(world, tp=2, dp=2))
    with pytest.raises(aiocoll.MismatchError if world.rank else ValueError, match="do not fill"):
        await mesh(world, dp=2, tp=2 if world.rank else 3)
    assert await world.all_reduce(1) == 4


@pytest.mark.ranks(6)
@pytest.mark.parametrize("world_options", [{}])
async def test_mesh_coords_and_shift(world):
    group = await world.new_group([3, 0, 5, 1, 4, 2])
    axes = await mesh(group, z=1, y=3, x=2)
    grid, place = np.arange(6).reshape(1, 3, 2), (0, *divmod(group.rank, 2))
    assert axes.coords == dict(zip("zyx", place, strict=True))
    for number, axis in enumerate("zyx"):
        for step in range(-4, 5):
            ring = tuple(np.roll(grid, sign * step, number)[place] for sign in (1, -1))
            assert axes.shift(axis, step, periodic=True) == ring
            inside = [place[number] + by in range(grid.shape[number]) for by in (-step, step)]
            assert axes.shift(axis, step) == tuple(np.where(inside, ring, None))

    src, dst = axes.shift("y")
    got = await group.sendrecv(np.array([group.rank]), dst, np.array([-1]), src)
    assert got == (group.rank - 2 if place[1] else -1)
    with pytest.raises(ValueError, match="no axis 't', only z, y, x"):
        axes.shift("t")
    with pytest.raises(TypeError, match="step"):
        axes.shift("x", 0.5)


@pytest.mark.ranks(2)
def test_mesh_blocks_without_a_loop(world):
    work = mesh(world, tp=2)
    assert work.is_completed()
    assert work.result().tp.all_reduce(1).result() == 2
