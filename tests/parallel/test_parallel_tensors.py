"""With torch CPU tensors, layers and buckets give what they give with NumPy arrays."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from aiocoll.parallel import (
    ColumnParallelLinear,
    GradientBuckets,
    ParallelCrossEntropy,
    RowParallelLinear,
    VocabParallelEmbedding,
)

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.parametrize("world_options", [{}], ids=["shm"]),
    pytest.mark.parametrize("dtype", ["float32", "bfloat16"]),
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


async def train(world, make, tokens):
    rng = np.random.default_rng(0)
    table, up, bias, down = (make(rng.normal(size=s)) for s in [(9, 4), (4, 6), (6,), (6, 4)])
    embedding = VocabParallelEmbedding.from_full(world, table)
    layers = [
        ColumnParallelLinear.from_full(world, up, bias, gather_output=False),
        RowParallelLinear.from_full(world, down, input_is_parallel=True),
        embedding.tied_output(gather_output=False),
    ]
    values, loss = [await embedding.forward(tokens)], ParallelCrossEntropy(world)
    for layer in layers:
        values.append(await layer.forward(values[-1]))
    gradient = await loss.backward(values[-1], tokens)
    for layer, x in zip(layers[::-1], values[-2::-1], strict=True):
        gradient = await layer.backward(x, gradient)
    await embedding.backward(tokens, gradient)
    results = [*values, gradient, await loss.forward(values[-1], tokens), layers[0].bias_grad]
    return results + [
        part for layer in layers for part in (layer.weight, layer.weight_grad)
    ], layers


async def test_layers(world, torch, dtype):
    tokens = np.array([[1, 8, 3], [4, 4, 0]])
    expected, _ = await train(world, lambda x: x.astype(getattr(ml_dtypes, dtype, dtype)), tokens)
    results, layers = await train(
        world,
        lambda x: torch.nn.Parameter(torch.from_numpy(x).to(getattr(torch, dtype))),
        torch.from_numpy(tokens),
    )
    for result, wanted in zip(results, expected, strict=True):
        assert str(result.dtype) == f"torch.{wanted.dtype}"
        assert_array_equal(result.double().numpy(), wanted.astype(float))
    layers[0].zero_grad()
    assert not layers[0].weight_grad.any() and layers[1].weight_grad.any()


async def test_buckets(world, torch, dtype):
    buckets = GradientBuckets(world, bucket_bytes=256)
    gradients = [
        torch.full(shape, world.rank + 1.0, dtype=getattr(torch, dtype))
        for shape in [(), (3,), (4, 5), (400,), (0, 2), (2, 3)]
    ]
    gradients += [gradients.pop().T, np.full(3, world.rank + 1.0)]
    for gradient in gradients:
        buckets.add(gradient)
    with pytest.raises(TypeError, match="avg is not defined"):
        buckets.add(torch.ones(2, dtype=torch.int32))
    await buckets.flush()
    assert all((gradient == 1.5).all() for gradient in gradients)
