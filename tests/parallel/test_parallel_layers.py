"""The split layers give what torch's autograd gives for the whole one."""

import importlib.util
import itertools
import os

import ml_dtypes
import numpy as np
import pytest

import aiocoll
from aiocoll.parallel import (
    ColumnParallelLinear,
    ParallelCrossEntropy,
    RowParallelLinear,
    VocabParallelEmbedding,
)

pytestmark = [
    pytest.mark.ranks(4),
    pytest.mark.skipif(
        not (importlib.util.find_spec("torch") or os.environ.get("CI")), reason="needs torch"
    ),
]

SWITCHES = [
    dict(zip(("async_allreduce", "skip_identity", "fused_grad_add"), values, strict=True))
    for values in itertools.product((True, False), repeat=3)
]
# NumPy's dtype, and the error allowed as a share of the largest value.
DTYPES = [("float64", 1e-13), ("float32", 1e-5), ("float16", 4e-3), (ml_dtypes.bfloat16, 3e-2)]


@pytest.fixture
def world_options():
    return {}


@pytest.fixture(params=[1, 2, 4], ids=["1and3", "2and2", "4"])
async def group(request, world):
    """The world in two parts, so that every size is tried."""
    return await world.split(int(world.rank < request.param))


async def by_torch(world, function, inputs, dy):
    """The output, and then each input's gradient. Importing torch is slow, so one rank does it."""
    answer = None
    if world.rank == 0:
        import torch

        leaves = [torch.tensor(x.astype("float64"), requires_grad=True) for x in inputs]
        y = function(torch, *leaves)
        y.backward(torch.tensor(np.asarray(dy).astype("float64")))
        answer = [y.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)]
    return await world.broadcast_object(answer, 0)


def own(group, x, axis, is_split=True):
    return np.array_split(x, group.size, axis)[group.rank] if is_split else x


def assert_close(actual, expected, tolerance=1e-12):
    assert actual.shape == expected.shape
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual.astype("float64"), expected, rtol=0, atol=tolerance * scale)


def draw(*shapes, dtype="float64"):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


async def check_linear(world, group, kind, x, weight, bias, dy, settings, tolerance=1e-12):
    """`settings` has the options of each layer to try."""
    expected = await by_torch(world, lambda _, x, w, b: x @ w + b, [x, weight, bias], dy)
    y, dx, dw, dbias = expected
    is_column = kind is ColumnParallelLinear
    for options in settings:
        layer = kind.from_full(group, weight, bias, **options)
        by_position = options.get("sequence_parallel", False)

        def as_input(x, by_position=by_position, options=options):
            if is_column:
                return own(group, x, 0, by_position)
            return own(group, x, -1, options.get("input_is_parallel", False))

        def as_output(y, by_position=by_position, options=options):
            if is_column:
                return own(group, y, -1, not options.get("gather_output", True))
            return own(group, y, 0, by_position)

        before = x.copy(), dy.copy()
        output = await layer.forward(as_input(x))
        assert output.dtype == x.dtype
        assert_close(output, as_output(y), tolerance)
        for _ in range(2):
            assert_close(await layer.backward(as_input(x), as_output(dy)), as_input(dx), tolerance)
        assert_close(layer.weight, own(group, weight, int(is_column)).astype("float64"), 0)
        assert_close(layer.weight_grad, 2 * own(group, dw, int(is_column)), tolerance)
        assert_close(layer.bias_grad, 2 * own(group, dbias, 0, is_column), tolerance)
        is_wide = options.get("fused_grad_add", True) and weight.itemsize == 2
        assert layer.weight_grad.dtype == ("float32" if is_wide else weight.dtype)
        assert (x == before[0]).all() and (dy == before[1]).all()


def layouts(kind, positions=(False, True)):
    option = "gather_output" if kind is ColumnParallelLinear else "input_is_parallel"
    pairs = itertools.product((False, True), positions)
    return [{option: value, "sequence_parallel": by_position} for value, by_position in pairs]


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
async def test_linear_layers(world, group, kind):
    arrays = draw((12, 2, 24), (24, 36), (36,), (12, 2, 36))
    everything = [layout | switches for layout in layouts(kind) for switches in SWITCHES]
    await check_linear(world, group, kind, *arrays, [{}, *everything])

    for leading in [(), (1,), (0,), (3, 0), (2, 1, 3, 2)]:
        arrays = draw((*leading, 12), (12, 24), (24,), (*leading, 24))
        await check_linear(world, group, kind, *arrays, layouts(kind, [False]))

    x, weight, bias, dy = draw((3, 12, 2, 24), (24, 12), (24,), (12, 6, 2, 24))
    views = x.swapaxes(0, 1)[..., ::2], weight.T, bias[::-1], dy[:, :3]
    await check_linear(world, group, kind, *views, layouts(kind))

    for dtype, tolerance in DTYPES:  # Large enough for tiles.
        leading = (12, 25 if dtype == "float64" else 1)
        arrays = draw((*leading, 240), (240, 288), (288,), (*leading, 288), dtype=dtype)
        settings = [{}, SWITCHES[-1], {"sequence_parallel": True}]
        await check_linear(world, group, kind, *arrays, settings, tolerance)


async def test_embedding(world, group):
    for vocab_size, (dtype, tolerance) in itertools.product((2, 53), DTYPES):
        tokens = np.random.default_rng(1).integers(vocab_size, size=(5, 12)).astype("uint8").T
        table, dy = draw((vocab_size, 6), (12, 5, 6), dtype=dtype)

        def look_up(torch, table, tokens=tokens):
            return torch.nn.functional.embedding(torch.tensor(tokens.astype("int64")), table)

        y, dtable = await by_torch(world, look_up, [table], dy)
        for by_position, switches in itertools.product((False, True), (SWITCHES[0], SWITCHES[-1])):
            layer = VocabParallelEmbedding.from_full(
                group, table, sequence_parallel=by_position, **switches
            )
            assert list(layer.vocab_range) == list(own(group, np.arange(vocab_size), 0))
            assert_close(await layer.forward(tokens), own(group, y, 0, by_position), 0)
            for _ in range(2):
                assert await layer.backward(tokens, own(group, dy, 0, by_position)) is None
            assert_close(layer.weight_grad, 2 * own(group, dtable, 0), tolerance)

    layer = VocabParallelEmbedding.from_full(group, table)
    for few in np.array(52), np.zeros((0, 3), int):
        assert_close(await layer.forward(few), table[few].astype("float64"), 0)
        await layer.backward(few, table[few])


def cross_entropy(targets):
    def losses(torch, logits):
        flat = logits.reshape(-1, logits.shape[-1]), torch.tensor(targets.reshape(-1))
        return torch.nn.functional.cross_entropy(*flat, reduction="none").reshape(targets.shape)

    return losses


async def test_cross_entropy(world, group):
    loss = ParallelCrossEntropy(group)
    for vocab_size, (dtype, tolerance) in itertools.product((2, 53), DTYPES):
        logits, dy = draw((4, 3, vocab_size), (4, 3), dtype=dtype)
        targets = np.random.default_rng(1).integers(vocab_size, size=(4, 3))
        logits[0] += 1000  # exp would overflow.
        logits[1, 0, :-1], targets[1, 0] = -np.inf, vocab_size - 1  # Whole shards are masked.
        targets[2, 1] = -100
        y, dlogits = await by_torch(world, cross_entropy(targets), [logits], dy)
        shard = own(group, logits, -1)
        assert_close(await loss.forward(shard, targets), y, min(tolerance, 1e-5))
        gradient = await loss.backward(shard, targets, dy)
        assert gradient.dtype == logits.dtype
        assert_close(gradient, own(group, dlogits, -1), tolerance)

    for leading in (), (0,):
        (logits,), targets = draw((*leading, 7)), np.full(leading, 5)
        y, dlogits = await by_torch(world, cross_entropy(targets), [logits], np.ones(leading))
        shard = logits[..., :0] if group.rank else logits  # Any split will do.
        assert_close(await loss.forward(shard, targets), y)
        assert_close(await loss.backward(shard, targets), dlogits[..., : shard.shape[-1]])


async def test_a_language_model_with_a_vocabulary_that_does_not_divide(world, group):
    vocab_size = 50_257
    table, up, down, bias = draw((vocab_size, 4), (4, 12), (12, 4), (vocab_size,))
    tokens = np.array([[0, 50_256, 25_128], [25_129, 0, 16_752]])
    targets = tokens[::-1].copy()

    def whole(torch, table, up, down):
        logits = (table[torch.tensor(tokens)] @ up).relu() @ down @ table.T
        return cross_entropy(targets)(torch, logits).mean()

    mean, dtable, dup, ddown = await by_torch(world, whole, [table, up, down], 1.0)

    embedding = VocabParallelEmbedding.from_full(group, table)
    first = ColumnParallelLinear.from_full(group, up, gather_output=False)
    second = RowParallelLinear.from_full(group, down, input_is_parallel=True)
    head, loss = embedding.tied_output(gather_output=False), ParallelCrossEntropy(group)
    x = await embedding.forward(tokens)
    hidden = np.maximum(await first.forward(x), 0)
    features = await second.forward(hidden)
    logits = await head.forward(features)
    assert_close((await loss.forward(logits, targets)).mean(), mean)
    d = await head.backward(features, await loss.backward(logits, targets, 1 / targets.size))
    d = await first.backward(x, await second.backward(hidden, d) * (hidden > 0))
    await embedding.backward(tokens, d)
    assert_close(embedding.weight_grad, own(group, dtable, 0))
    assert_close(first.weight_grad, own(group, dup, 1))
    assert_close(second.weight_grad, own(group, ddown, 0))
    assert first.bias is first.bias_grad is None

    (dy,) = draw((2, 3, vocab_size))
    untied = [{"vocab_size": vocab_size}]
    await check_linear(world, group, ColumnParallelLinear, features, table.T, bias, dy, untied)


@pytest.mark.ranks(2)
async def test_the_logits_never_travel(world):
    sizes = []

    class Watched:
        rank, size = world.rank, world.size

        def all_gather(self, x, **options) -> aiocoll.Work:
            sizes.append(np.size(x))
            return world.all_gather(x, **options)

    logits, targets = np.zeros((5, 1000)), np.arange(5)
    losses = await ParallelCrossEntropy(Watched()).forward(logits, targets)
    assert_close(losses, np.full(5, np.log(2000)))
    assert sizes == [1, 3 * 5]
