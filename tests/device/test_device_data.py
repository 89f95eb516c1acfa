"""NumPy's answer on device arrays, whatever NCCL has or lacks."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiocoll
from aiocoll import stream

pytestmark = [pytest.mark.gpu, pytest.mark.ranks(3)]

UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
CASES = [
    *itertools.product(INTEGERS, [*UFUNCS, *BITWISE]),
    *itertools.product(FLOATS, [*UFUNCS, "avg"]),
    *itertools.product(["complex64", "complex128"], ["sum", "prod", "avg"]),
]


@pytest.fixture(params=["nccl", "shm"])
def world_options(request, cupy):
    return {"transport": request.param}


def inputs_of(dtype, shape, seed=0):
    random = np.random.default_rng(seed)
    if dtype in INTEGERS:  # They wrap.
        return (random.integers(0, 2 if dtype == "bool" else 30_000, shape)).astype(dtype)
    values = random.integers(-4, 5, shape) * 3
    return (values + 3j * values[::-1] if "complex" in str(dtype) else values).astype(dtype)


def assert_same(array, expected):
    assert array.dtype == expected.dtype and array.shape == expected.shape
    if expected.dtype.name in INTEGERS:
        assert_array_equal(array.get(), expected)
    else:
        wide = [each.astype("complex128") for each in (array.get(), expected)]
        assert_allclose(*wide, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("world_options", [{"transport": "nccl"}])
async def test_every_dtype_and_op(world, cupy):
    rank = world.rank
    for index, (dtype, op) in enumerate(CASES):
        inputs = inputs_of(dtype, (3, 3, 5), index)
        ufunc = {**UFUNCS, **BITWISE, "avg": np.add}[op]
        prefixes = ufunc.accumulate(inputs, dtype=dtype)
        if op == "avg":
            prefixes = (prefixes / np.arange(1, 4).reshape(3, 1, 1)).astype(dtype)
        x = [cupy.asarray(inputs[rank]) for _ in range(4)]
        works = [
            (world.all_reduce(x[0], op), prefixes[-1]),
            (world.scan(x[1], op), prefixes[rank]),
            (world.reduce(x[2], 1, op), prefixes[-1] if rank == 1 else inputs[rank]),
            (world.reduce_scatter(x[3], op), prefixes[-1][rank : rank + 1]),
        ]
        for work, expected in works:
            assert_same(await work, expected)


VIEWS = [
    lambda a: a[::2, ::-1],
    lambda a: a[:3, 1],
    lambda a: a[:, :3].T,
    lambda a: a[3:],
    lambda a: a[:3, :0],
]


@pytest.mark.parametrize("dtype", ["int16", "complex128"])
async def test_views_are_written_through(world, cupy, dtype):
    rank, wholes = world.rank, inputs_of(dtype, (3, 6, 4))
    left, right = (rank - 1) % 3, (rank + 1) % 3
    for view in VIEWS:
        parts = np.stack([view(whole) for whole in wholes])
        cases = [
            (lambda x: world.all_reduce(x), parts.sum(0, dtype=dtype)),
            (lambda x: world.broadcast(x, 2), parts[2]),
            (lambda x: world.all_to_all(x, out=x), parts[:, rank]),
            (lambda x: world.sendrecv(x, right, x, left), parts[left]),
            (lambda x: world.all_gather(x[:1], out=x[:, None]), parts[:, 0]),
            (lambda x: world.all_reduce(x[::-1], out=x), parts.sum(0, dtype=dtype)[::-1]),
        ]
        for operation, answer in cases:
            whole, expected = cupy.asarray(wholes[rank]), wholes[rank].copy()
            view(expected)[...] = answer
            await operation(view(whole))
            assert_same(whole, expected)


async def test_an_output_may_overlap_the_input(world, cupy):
    rank, everyone = world.rank, np.arange(3)[:, None] * 100 + np.arange(12)
    for start in (0, 1, 3 * rank):
        x = cupy.asarray(everyone[rank])
        gathered = await world.all_gather(x[start : start + 3], out=x[:9].reshape(3, 3))
        assert_array_equal(gathered.get()[rank], everyone[rank, start : start + 3])
        x = cupy.asarray(everyone[rank])
        share = await world.reduce_scatter(x[:9], out=x[start : start + 3])
        assert_array_equal(share.get(), everyone.sum(0)[3 * rank : 3 * rank + 3])
    x = cupy.asarray(everyone[rank])
    assert_array_equal((await world.all_reduce(x[:6], out=x[2:8])).get(), everyone.sum(0)[:6])
    assert (await world.all_reduce(cupy.asarray(rank))).get() == 3


async def test_partial_forms_and_paddles_functions(world, cupy):
    rank, everyone = world.rank, np.arange(3)[:, None, None] * 100 + np.arange(6).reshape(2, 3)
    x, out = cupy.asarray(everyone[rank].T.copy()).T, cupy.zeros((2, 3), int)
    await world.all_gather_partial(out, x, 3, rank)
    assert out.get().ravel().tolist() == [0, 1, 102, 103, 204, 205]
    send = world.send_partial(x, (rank + 1) % 3, 2, 1)
    await world.recv_partial(out, (rank - 1) % 3, 2, 1)
    await send
    assert_array_equal(out.get(), [[0, 1, 102], everyone[rank - 1, 1]])

    listed = []
    stream.all_gather(listed, x, world)
    assert_array_equal([each.get() for each in listed], everyone)
    stream.reduce_scatter(out, listed, group=world, use_calc_stream=True)
    assert_array_equal(out.get(), 3 * everyone[rank])
    rows = cupy.zeros(3 * (rank + 1), int)
    sent = cupy.asarray(everyone[rank].ravel())
    stream.alltoall_single(rows, sent, [rank + 1] * 3, [1, 2, 3], world)
    assert_array_equal(
        rows.get(), everyone.reshape(3, 6)[:, [[0], [1, 2], [3, 4, 5]][rank]].ravel()
    )
    stream.alltoall_single(sent, sent, group=world)
    assert_array_equal(sent.get(), everyone.reshape(3, 3, 2)[:, rank].ravel())
    with pytest.raises(aiocoll.MismatchError, match="split sizes"):
        stream.alltoall_single(rows, sent, [rank + 1] * 3, [2, 2, 2], world)


class Interface:
    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": stream.ptr}


class Dlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


async def test_arrays_of_other_libraries(world, cupy):
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        foreign = Interface(cupy.ones(6)[::2] * 2, theirs)
    assert await world.all_reduce(foreign) is foreign
    assert foreign.array.get().tolist() == [6] * 3
    assert (await world.all_gather(Dlpack(foreign.array))).get().tolist() == [[6] * 3] * 3
    foreign.__cuda_array_interface__["data"] = (foreign.array.data.ptr, True)
    with pytest.raises(ValueError, match="read-only"):
        world.recv(foreign, 0)


async def test_the_host_and_the_device_do_not_mix(world, cupy):
    x = cupy.ones(3) if world.rank else np.ones(3)
    with pytest.raises(aiocoll.MismatchError, match=r"1, 2: all_reduce\(float64\[3\] on the dev"):
        await world.all_reduce(x)
    with pytest.raises(aiocoll.MismatchError, match=r"float64\[\*\] on the device"):
        await world.all_gather_v(x)
    for call in (
        lambda: world.all_reduce(cupy.ones(3), out=np.ones(3)),
        lambda: world.sendrecv(np.ones(3), 0, cupy.ones(3), 0),
        lambda: world.all_to_all_v([cupy.ones(3), np.ones(3), np.ones(3)]),
    ):
        with pytest.raises(TypeError, match="all be on the device, or all on the host"):
            call()
    with pytest.raises(TypeError, match="stream must be a CUDA stream"):
        world.all_reduce(cupy.ones(3), stream="fast")
    parts = [np.arange(n) for n in range(3)] if world.rank == 0 else None
    assert_array_equal(await world.scatter_v(parts, 0), np.arange(world.rank), strict=True)


@pytest.mark.ranks(3)
async def test_out_and_parts_of_any_shape(world, cupy):
    rank, everyone = world.rank, range(3)

    def part(source, target):
        return np.full((source + target, 1 + target), 10.0 * source + target)

    parts = [cupy.asarray(part(rank, target)) for target in everyone]
    expected = [part(source, rank) for source in everyone]
    for out in (None, [cupy.zeros(x.shape) for x in expected]):
        for array, wanted in zip(await world.all_to_all_v(parts, out=out), expected, strict=True):
            assert_array_equal(array.get(), wanted, strict=True)
    whole = cupy.zeros((1 + rank, 3 * rank + 3)).T
    assert await world.all_to_all_v(parts, out=whole) is whole
    assert_array_equal(whole.get(), np.concatenate(expected))
    with pytest.raises(aiocoll.MismatchError, match="to rank 1, which expects 5"):
        await world.all_to_all_v(parts, out=whole[: -1 if rank == 1 else None])

    own, rows = cupy.full(rank + 1, rank), cupy.zeros(6, int)
    assert (await world.all_gather_v(own, out=rows)).get().tolist() == [0, 1, 1, 2, 2, 2]
    assert (await world.gather_v(own + 1, 1, out=rows) is rows) == (rank == 1)
    pieces = [rows[:1], rows[1:3], rows[3:]]
    assert (await world.scatter_v(pieces, 1, out=own)).get().tolist() == [rank + 1] * (rank + 1)

    x, outs = cupy.full(4, rank + 1.0), [cupy.zeros(4), cupy.zeros(4)]
    await aiocoll.Work.all([world.reduce(x, 2, out=outs[0]), world.scan(x, out=outs[1])])
    assert [y.get()[0] for y in (x, *outs)] == [rank + 1, 6 * (rank == 2), (1, 3, 6)[rank]]
