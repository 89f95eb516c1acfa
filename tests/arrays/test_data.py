"""The rules for arrays: kinds, scalars, overlap, and the reductions that libraries get wrong."""

import array
import gc
import mmap
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import until
from support.float_modes import FLOAT_MODES, float_mode, has_default_float_mode

import aiocoll

pytestmark = pytest.mark.ranks(2)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
async def test_half_floats_round_once(world, dtype):
    assert await world.all_reduce(np.array([world.rank + 1], dtype)) == [6]
    assert await world.all_reduce(np.array([59904], dtype), "avg") == [59904]
    step = 2048 if dtype is np.float16 else 256  # Adding 1 to this is lost, but adding 2 is not.
    for length in (1, 50_000):
        x = np.full(length, step if world.rank == 0 else 1, dtype)
        assert (await world.all_reduce(x.copy()) == step + 2).all()
        assert (await world.scan(x) == (step, step, step + 2)[world.rank]).all()


@pytest.mark.ranks(4)
async def test_the_bits_depend_on_neither_timing_nor_rank(world):
    for length in [1, 7, 5000, 70_000]:
        x = np.full(length, (1e8, 1, -1e8, 1)[world.rank], "float32")
        runs = np.array([await world.all_reduce(x.copy()) for _ in range(5)])
        everyones = await world.all_gather(runs)
        # Across hosts, the size decides how the terms are grouped.
        assert (everyones == (1 if world._planner.topology.hosts is None else runs[0])).all()


@pytest.mark.parametrize("mode", FLOAT_MODES)
async def test_the_bits_do_not_depend_on_a_threads_float_mode(world, mode):
    chance, cases = np.random.default_rng(0), []
    for dtype in np.float16, ml_dtypes.bfloat16, np.float32, np.float64:
        for length in 40, 20_000:  # Inline, and in chunks.
            scales = chance.choice([1, float(ml_dtypes.finfo(dtype).smallest_normal)], length)
            terms = (chance.uniform(-1, 1, (2, length)) * scales).astype(dtype)
            cases += [(terms[world.rank], op) for op in ("sum", "prod", "max", "avg")]
    expected = [(await world.all_reduce(x.copy(), op)).tobytes() for x, op in cases]
    with float_mode(mode if world.rank else None):
        found = [world.all_reduce(x.copy(), op).wait().tobytes() for x, op in cases]
        assert has_default_float_mode() == (world.rank == 0)
    assert found == expected


@pytest.mark.ranks(3)
async def test_avg_divides_by_the_subgroup(world):
    pair = await world.new_group([2, 0])
    if pair is not None:
        assert await pair.all_reduce(float(world.rank), "avg") == 1
        assert await pair.reduce_scatter(np.full(2, 1.0 * world.rank), "avg") == [1]
        assert await pair.reduce(float(world.rank), 1, "avg") == (2, 1)[pair.rank]


@pytest.mark.parametrize(
    ("dtype", "op"),
    [("int32", "avg"), ("bool", "avg"), ("complex64", "max"), ("float32", "bxor"), ("U1", "sum")],
)
async def test_a_reduction_with_no_meaning_is_refused(world, dtype, op):
    with pytest.raises(TypeError, match=f"{op} is not defined for {dtype}"):
        world.all_reduce(np.ones(5, dtype), op)
    assert await world.all_reduce(1) == 2


async def test_scalars_come_back_as_their_kind(world):
    for scalar, op, expected in [
        (world.rank + 1, "sum", 3),
        (world.rank + 0.5, aiocoll.ReduceOp.AVG, 1.0),
        (world.rank == 0, "sum", True),
        (1j, "prod", -1 + 0j),
        (np.float32(world.rank), "max", np.float32(1)),
        (np.int8(100), "sum", np.int8(-56)),
    ]:
        result = await world.all_reduce(scalar, op)
        assert (result, type(result)) == (expected, type(expected))
    assert await world.broadcast(10 + world.rank, 1) == 11
    assert await world.scan(5) == 5 * (world.rank + 1)
    assert (await world.all_gather(world.rank)).tolist() == [0, 1]
    with pytest.raises(ValueError, match="int64"):
        world.all_gather(2**63)


async def test_buffers_are_written_through(world):
    numbers, text = array.array("d", [1, 2]), bytearray(b"ab" if world.rank else b"cd")
    assert await world.all_reduce(numbers) is numbers
    assert numbers.tolist() == [2, 4]
    assert await world.broadcast(text, 1) == b"ab"
    with mmap.mmap(-1, 4) as mapped:
        await world.sendrecv(b"%d---" % world.rank, 1 - world.rank, mapped, 1 - world.rank)
        assert mapped[:] == b"%d---" % (1 - world.rank)


class OnlyDlpack:
    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):  # On the class, where NumPy 1 looks for it.
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


async def test_dlpack(world):
    assert (await world.all_gather(OnlyDlpack(np.array([world.rank])))).tolist() == [[0], [1]]


async def test_read_only_arrays_are_inputs_only(world):
    for frozen in (np.frombuffer(bytes(range(8)), "uint8"), np.broadcast_to(np.uint8(3), 8)):
        assert_array_equal(
            await world.broadcast(frozen.copy() if world.rank else frozen, 0), frozen
        )
        assert_array_equal(await world.all_reduce(frozen, out=np.empty(8, "uint8")), 2 * frozen)
        if world.rank == 1:
            with pytest.raises(ValueError, match="read-only"):
                world.all_reduce(frozen)
        else:
            with pytest.raises(aiocoll.MismatchError, match=r"rank 1: .*ValueError.*read-only"):
                await world.all_reduce(frozen.copy())


@pytest.mark.parametrize(
    "bad", [{1, 2}, None, "text", np.array([{}]), np.ma.array([1], mask=[True])], ids=repr
)
@pytest.mark.parametrize("world_options", [{}], ids=["shm"])
async def test_what_is_not_an_array_is_refused(world, bad):
    for call in (lambda: world.all_reduce(bad), lambda: world.send(bad, 0)):
        with pytest.raises(TypeError):
            call()
    assert await world.all_reduce(1) == 2


@pytest.mark.parametrize("length", [4, 60_000])
async def test_an_output_may_overlap_an_input(world, length):
    rank, base = world.rank, np.arange(2 * length)
    x = base.copy()
    assert_array_equal(await world.all_reduce(x[:-1], out=x[1:]), 2 * base[:-1])
    x = base.copy()
    assert_array_equal(await world.all_reduce(x, out=x[::-1]), 2 * base)
    x = base + rank
    await world.all_to_all(x, out=x)
    assert_array_equal(x, np.concatenate([np.split(base, 2)[rank] + r for r in (0, 1)]))
    x = base.copy()
    assert_array_equal(await world.reduce_scatter(x, out=x[:length]), 2 * np.split(base, 2)[rank])
    for row in (rank, 1 - rank):
        table = np.full((2, length), rank)
        await world.all_gather(table[row], out=table)
        assert (table == [[0], [1]]).all()


async def test_a_busy_array_is_refused_at_the_second_call(world):
    grid, peer = np.zeros((50, 4)), 1 - world.rank
    columns = [world.recv(grid[:, column], peer, tag=column) for column in (0, 1)]
    reading = world.send(grid[:, 2], peer, tag=9)
    for second_call in (
        lambda: world.recv(grid[7], peer),
        lambda: world.send(grid[::-1, 1], peer),
        lambda: world.send_object({"grid": grid}, peer),
        lambda: world.all_reduce(grid),
    ):
        with pytest.raises(ValueError, match=r"unfinished recv\(float64\[50\].* at test_data.py"):
            second_call()
    await world.barrier()
    for column in (0, 1):
        await world.send(np.full(50, column + 1.0), peer, tag=column)
        await columns[column]
    await world.recv(grid[:, 3], peer, tag=9)
    await reading
    assert (await world.all_reduce(grid) == [2, 4, 0, 0]).all()


async def test_some_fields_of_a_record_leave_the_others_alone(world):
    records = np.zeros(3, [("a", "i2"), ("b", "f8"), ("c", ">i4")])
    records[:] = (world.rank,) * 3
    await world.broadcast(records[["a", "c"]], 1)
    assert records.tolist() == [(1, world.rank, 1)] * 3


async def test_dropped_sends_keep_their_arrays_until_they_finish(world):
    if world.rank == 0:
        references = []
        for index in range(50):
            x = np.full(20_000, index)
            references.append(weakref.ref(x))
            world.send(x, 1)
        del x
        gc.collect()
        junk = [np.full(20_000, -1) for _ in range(50)]
        await world.barrier()
        await until(lambda: junk and not any(reference() is not None for reference in references))
    else:
        await world.barrier()
        for index in range(50):
            assert (await world.recv(np.empty(20_000, int), 0) == index).all()


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
async def test_partial_forms_move_one_flat_piece(world, layout):
    def whole(rank):
        return layout(np.arange(60).reshape(5, 3, 4) + 100 * rank)

    for num, piece in [(1, 0), (4, 1), (12, 7), (30, 29), (60, 13)]:
        out, peer = layout(np.full((5, 3, 4), -1)), 1 - world.rank
        sending = world.send_partial(whole(world.rank), peer, num, piece)
        assert await world.recv_partial(out, peer, num, piece) is out
        await sending
        expected = np.full((num, 60 // num), -1)
        expected[piece] = whole(peer).reshape(num, -1)[piece]
        assert_array_equal(out.ravel(), expected.ravel())
    x = whole(world.rank)
    assert await world.all_gather_partial(x, x, 2, world.rank) is x
    assert x.ravel().tolist() == [*range(30), *range(130, 160)]
    with pytest.raises(ValueError, match="does not divide into 7"):
        world.send_partial(x, 0, 7, 0)


@pytest.mark.parametrize(
    "dtype",
    [ml_dtypes.bfloat16, ">i2", np.dtype([("p", "f4", (2,)), ("q", [("r", ml_dtypes.bfloat16)])])],
    ids=str,
)
async def test_scatter_v_tells_the_other_ranks_the_dtype(world, dtype):
    parts = [np.ones((rows, 3), dtype) for rows in (2, 4)]
    received = await world.scatter_v(parts if world.rank == 0 else None, 0)
    assert received.shape == parts[world.rank].shape
    assert (received == parts[world.rank]).all()
    assert [part.shape for part in await world.all_gather_v(np.ones((world.rank + 2, 0)))] == [
        (2, 0),
        (3, 0),
    ]


@pytest.mark.parametrize("operation", ["all_gather", "all_gather_v"])
async def test_a_new_result_has_the_dtype_of_its_own_input(world, operation):
    fields = [("a", int), ("b", float)]
    labelled = np.dtype(np.int8, metadata={"enum": {"red": 0}})
    for dtype in np.dtype(fields), np.dtype((np.record, fields)), np.dtype(np.int8), labelled:
        for _ in range(2):
            found = (await getattr(world, operation)(np.zeros(2, dtype)))[0].dtype
            assert (found, found.type, found.metadata) == (dtype, dtype.type, dtype.metadata)
