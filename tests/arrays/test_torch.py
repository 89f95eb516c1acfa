import importlib.util

import ml_dtypes
import numpy as np
import pytest

import aiocoll

pytestmark = [
    pytest.mark.ranks(2, timeout=120),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed"),
]


@pytest.fixture
def world_options():
    return {}


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int64", "complex128"])
async def test_tensors_are_written_through_and_results_are_tensors(world, torch, name):
    dtype = getattr(torch, name)
    whole = torch.arange(12).reshape(3, 4).to(dtype)
    original, view = whole.clone(), whole.T[1:]
    assert await world.all_reduce(view) is view
    assert torch.equal(whole[:, 1:], 2 * original[:, 1:])
    assert torch.equal(whole[:, 0], original[:, 0])
    results = [
        (await world.all_gather(view))[1],
        (await world.all_gather_v(view))[0],
        await world.scatter_v([view, view] if world.rank == 0 else None, 0),
    ]
    for result in results:
        assert result.dtype == dtype
        assert torch.equal(result, view)


async def test_a_tensor_and_an_array_of_the_same_values_agree(world, torch):
    x = torch.ones(3, dtype=torch.bfloat16) if world.rank else np.ones(3, ml_dtypes.bfloat16)
    assert [float(value) for value in await world.all_reduce(x)] == [2, 2, 2]


async def test_parameters_and_lazy_conjugates(world, torch):
    parameter = torch.nn.Parameter(torch.full((2,), float(world.rank)))
    assert (await world.broadcast(parameter, 1)).tolist() == [1, 1]
    conjugate = torch.tensor([1j]).conj()
    assert (await world.all_gather(conjugate)).tolist() == [[-1j], [-1j]]
    with pytest.raises(ValueError, match="resolve_conj"):
        world.all_reduce(conjugate)
    with pytest.raises(ValueError, match="share memory"):
        world.all_reduce(torch.ones(1).expand(3))


def test_stream_fills_a_list_with_tensors(world, torch):
    gathered = []
    aiocoll.stream.all_gather(gathered, torch.tensor([world.rank]), world)
    assert torch.cat(gathered).tolist() == [0, 1]


async def test_storage_can_be_resized_afterwards(world, torch):
    tensor = await world.all_reduce(torch.ones(4))
    assert tensor.resize_(100)[:4].tolist() == [2] * 4
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        world.all_reduce(tensor)
    assert (await world.all_gather(torch.ones(0, 2))).shape == (2, 0, 2)
    assert await world.all_reduce(torch.tensor(1.5)) == 3
