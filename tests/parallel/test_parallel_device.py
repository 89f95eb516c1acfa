"""With CuPy arrays, layers and buckets give what they give with NumPy's, on any stream."""

import asyncio
import itertools

import numpy as np
import pytest

from aiocoll.parallel import (
    ColumnParallelLinear,
    GradientBuckets,
    ParallelCrossEntropy,
    RowParallelLinear,
    VocabParallelEmbedding,
)

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(2)]


@pytest.fixture
def world_options():
    return {}


def draw(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def on(stream, function, *arguments, **options):
    """The stream is current for the call alone, and not for the await."""
    with stream:
        return function(*arguments, **options)


async def train_one_step(world, upload, call, dtype, options):
    """Every result and gradient of a small language model."""
    table, up, bias, down = map(upload, draw((7, 4), (4, 6), (6,), (6, 4), dtype=dtype))
    tokens = upload(np.array([[0, 6, 3], [4, 0, 0]]))
    targets = upload(np.array([[6, -100, 0], [1, 2, 3]]))
    is_split = options.get("sequence_parallel", False)
    embedding = call(VocabParallelEmbedding.from_full, world, table, **options)
    layers = [
        embedding,
        call(
            ColumnParallelLinear.from_full, world, up, bias, gather_output=not is_split, **options
        ),
        call(
            RowParallelLinear.from_full,
            world,
            down,
            up[:, 0],
            input_is_parallel=is_split,
            **options,
        ),
        embedding.tied_output(gather_output=False, **options),
    ]
    values = [tokens]
    for layer in layers:
        values.append(await call(layer.forward, values[-1]))
    loss = ParallelCrossEntropy(world)
    results = [await call(loss.forward, values[-1], targets)]
    results.append(await call(embedding.tied_output(**options).forward, values[-2]))
    d = await call(loss.backward, values[-1], targets, 0.2)
    for layer, x in zip(layers[::-1], values[-2::-1], strict=True):
        results.append(d)
        d = await call(layer.backward, x, d)
    gradients = [layer.weight_grad for layer in layers] + [layer.bias_grad for layer in layers[1:3]]
    return values + results + gradients


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 5e-2)])
async def test_layers(world, cupy, dtype, tolerance):
    stream = cupy.cuda.Stream(non_blocking=True)
    for by_position, switch in itertools.product((False, True), repeat=2):
        options = dict.fromkeys(("async_allreduce", "skip_identity", "fused_grad_add"), switch)
        options["sequence_parallel"] = by_position
        expected = await train_one_step(
            world, np.array, lambda f, *a, **k: f(*a, **k), dtype, options
        )
        actual = await train_one_step(
            world,
            lambda x: on(stream, cupy.asarray, x),
            lambda *a, **k: on(stream, *a, **k),
            dtype,
            options,
        )
        for device, host in zip(actual, expected, strict=True):
            assert device.dtype == host.dtype
            np.testing.assert_allclose(on(stream, device.get), host, tolerance, tolerance)


async def test_calls_on_different_streams_share_a_layer(world, cupy):
    x, weight = draw((3, 130), (130, 260))
    layer = ColumnParallelLinear.from_full(world, cupy.asarray(weight))
    inputs = cupy.asarray(x), cupy.asarray(x @ weight)
    cupy.cuda.Device().synchronize()
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    calls = [on(s, layer.backward, *inputs, name=str(i)) for i, s in enumerate(streams)]
    await asyncio.gather(*calls[:: 1 if world.rank else -1])
    assert cupy.cuda.get_current_stream().ptr == 0
    cupy.cuda.Device().synchronize()
    expected = np.split(3 * x.T @ x @ weight, 2, axis=1)[world.rank]
    np.testing.assert_allclose(layer.weight_grad.get(), expected, atol=1e-2)


async def test_a_stream_chosen_with_use_stays_current(world, cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.use()
    try:
        layer = ColumnParallelLinear.from_full(world, cupy.ones((2, 2)), gather_output=False)
        assert (await layer.forward(cupy.ones(2))).get().tolist() == [2]
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
    finally:
        cupy.cuda.Stream.null.use()


async def test_refusals(world, cupy):
    embedding = VocabParallelEmbedding.from_full(world, cupy.ones((5, 2)))
    with pytest.raises(TypeError, match="x is on the host, but the weight is on device"):
        await embedding.forward(np.array([1]))
    with pytest.raises(ValueError, match="from 0 to 4, but has 5"):
        await embedding.forward(cupy.asarray([1, 5]))


async def test_buckets(world, cupy):
    hosts = draw((3,), (2, 2), (), (50,), (4, 3), (5,), (2,))
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    buckets, gradients = GradientBuckets(world, op="sum", bucket_bytes=64), []
    beside = [np.ones(2, "float32"), np.ones(3, "float32")]
    for index, host in enumerate(hosts):
        with streams[index // 4]:
            gradients.append((cupy.asarray(host) * (1 + world.rank)).T)
            buckets.add(gradients[-1])
    for gradient in beside:
        buckets.add(gradient)
    await buckets.flush()
    for gradient, host in zip(gradients, hosts, strict=True):  # On neither of those streams.
        np.testing.assert_allclose(gradient.get(), 3 * host.T, 1e-6)
    assert np.concatenate(beside).tolist() == [2] * 5
