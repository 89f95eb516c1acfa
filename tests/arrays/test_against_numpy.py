"""Operation x dtype x reduce op x layout x size x rank count, against NumPy."""

import functools
import random
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest

from aiocoll._core.native import select_kernels

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
OPS = {
    "bool": ["sum", "prod", "min", "max", "band", "bor", "bxor"],
    **{name: ["sum", "prod", "min", "max", "band", "bor", "bxor"] for name in INTEGERS},
    **{name: ["sum", "prod", "min", "max", "avg"] for name in FLOATS},
    **{name: ["sum", "prod", "avg"] for name in ("complex64", "complex128")},
}
RECORD = np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", "U2")], align=True)
ONLY_MOVE = ["S3", "U5", "datetime64[ms]", RECORD]
UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
REDUCING = ["all_reduce", "all_reduce_out", "reduce", "scan", "reduce_scatter"]
MOVING = ["broadcast", "all_gather", "gather", "scatter", "all_to_all", "sendrecv", "all_gather_v"]
LAYOUTS = ["dense", "fortran", "every other", "reversed", "inner", "swapped", "unaligned"]
# A slot's own payload, short blocks, kernel tiles, and the sizes that are inline, are eager, or
# fill a chunk or a window: both by default and with the tiny tuning.
THRESHOLDS = [16, 128, 256, 512, 2048, 4096, 8192, 1 << 16, 1 << 17, 1 << 18, 1 << 19]


@dataclass(frozen=True)
class Case:
    verb: str
    dtype: object
    op: str
    shape: tuple
    root: int
    layouts: tuple  # Two for each rank.
    seed: int
    in_any_order: bool = False  # Its floats must give the same result however they are grouped.


def draw_case(draw, st, size):
    verb = draw(st.sampled_from(REDUCING + MOVING))
    dtype = draw(st.sampled_from([*OPS, *(ONLY_MOVE if verb in MOVING else [])]))
    op = draw(st.sampled_from(OPS.get(dtype, ["sum"])))
    near = draw(st.sampled_from(THRESHOLDS)) // draw(st.sampled_from([1, size]))
    length = max(0, near // np.dtype(dtype).itemsize + draw(st.integers(-1, 1)))
    rng = random.Random(f"{verb} {dtype} {op} {length} {draw(st.integers(0, 99))}")
    small_shape = tuple(rng.choices(range(6), k=rng.randrange(4)))
    shape = rng.choice([(length,), (length // 6, 2, 3), small_shape])
    if verb in ("reduce_scatter", "all_to_all"):
        shape = (size * ((shape or (1,))[0] // size + 1), *shape[1:])
    layouts = tuple(rng.choices(LAYOUTS, k=2 * size))
    return Case(verb, dtype, op, shape, rng.randrange(size), layouts, rng.getrandbits(32))


@functools.cache
def draw_cases(size, count):
    """Drawn before any is run: Hypothesis would replay a failure on that rank alone."""
    from hypothesis import HealthCheck, Phase, given, seed, settings, strategies  # It is slow.

    drawn = []

    @seed(size)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.data())
    def collect(data):
        drawn.append(draw_case(data.draw, strategies, size))

    collect()
    return drawn


def values(case, rank, shape):
    rng, dtype = np.random.default_rng([case.seed, rank]), np.dtype(case.dtype)
    if dtype.name in INTEGERS:
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    if case.in_any_order and (dtype.name in FLOATS or dtype.kind == "c"):
        few_bits = rng.integers(-40, 40, (2, *shape)) / 4
        if dtype.kind == "c":
            return np.asarray(few_bits[0] / 2 // 1 + 1j * few_bits[1]).astype(dtype)
        special = rng.choice([np.nan, np.inf, -np.inf], shape)
        return np.where(rng.random(shape) < 0.05, special, few_bits[0]).astype(dtype)
    if dtype.name in FLOATS:
        special = rng.choice([np.nan, np.inf, -np.inf, 6e4, 1e-7], shape)
        return np.where(rng.random(shape) < 0.05, special, rng.normal(size=shape)).astype(dtype)
    if dtype.kind == "c":
        return np.asarray(rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)
    return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 99, shape)).astype(dtype)


def laid_out(logical, layout):
    """An equal array in that layout, and the array that it is part of."""
    shape, dtype = logical.shape, logical.dtype
    if layout == "swapped" and dtype != ml_dtypes.bfloat16:
        whole = view = np.zeros(shape, dtype.newbyteorder())
    elif layout == "unaligned":
        whole = view = np.ndarray(shape, dtype, bytearray(logical.nbytes + 1), 1)
    elif layout == "every other":
        whole = np.zeros((*shape, 2), dtype)
        view = whole[..., 1]
    elif layout == "inner" and shape:
        whole = np.zeros([length + 2 for length in shape], dtype)
        view = whole[(slice(1, -1),) * len(shape)]
    else:
        whole = view = np.zeros(shape, dtype, order="F" if layout == "fortran" else "C")
        view = whole[::-1] if layout == "reversed" and shape else whole
    view[...] = logical
    return view, whole


def folded(inputs, op):
    dtype = inputs[0].dtype
    wide = np.float32 if dtype.name in ("float16", "bfloat16") else dtype
    with np.errstate(all="ignore"):
        total = functools.reduce(UFUNCS[op], [x.astype(wide) for x in inputs])
        return np.asarray(total / len(inputs) if op == "avg" else total).astype(dtype)


async def perform(world, case, x, new_output):
    """Returns the result, and what it should be."""
    rank, size, root, op = world.rank, world.size, case.root, case.op
    inputs = [values(case, each, case.shape) for each in range(size)]
    match case.verb:
        case "all_reduce":
            return await world.all_reduce(x, op), folded(inputs, op)
        case "all_reduce_out":
            return await world.all_reduce(x, op, out=new_output(x.shape)), folded(inputs, op)
        case "reduce":
            expected = folded(inputs, op) if rank == root else inputs[rank]
            return await world.reduce(x, root, op), expected
        case "scan":
            return await world.scan(x, op), folded(inputs[: rank + 1], op)
        case "reduce_scatter":
            share = np.split(folded(inputs, op), size)[rank]
            return await world.reduce_scatter(x, op, out=new_output(share.shape)), share
        case "broadcast":
            return await world.broadcast(x, root), inputs[root]
        case "all_gather":
            return await world.all_gather(x, out=new_output((size, *x.shape))), np.stack(inputs)
        case "gather":
            gathered = await world.gather(x, root)
            return (gathered, np.stack(inputs)) if rank == root else (x, inputs[rank])
        case "scatter":
            table = laid_out(np.stack(inputs), case.layouts[rank])[0] if rank == root else None
            return await world.scatter(table, root, out=new_output(x.shape)), inputs[rank]
        case "all_to_all":
            expected = np.concatenate([np.split(each, size)[rank] for each in inputs])
            return await world.all_to_all(x, out=new_output(x.shape)), expected
        case "sendrecv":
            out = await world.sendrecv(x, (rank + 1) % size, new_output(x.shape), (rank - 1) % size)
            return out, inputs[rank - 1]
        case "all_gather_v":
            parts = await world.all_gather_v(np.atleast_1d(x)[rank:])
            return parts[root], np.atleast_1d(inputs[root])[root:]


def assert_same(result, expected):
    assert result.shape == expected.shape
    if expected.dtype.kind == "c":  # NumPy may fuse its multiplications and additions.
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
    elif expected.dtype.name in FLOATS:
        np.testing.assert_array_equal(result.astype(float), expected.astype(float))
    else:
        assert (result == expected).all()


async def check(world, case):
    original = values(case, world.rank, case.shape)
    arrays = [laid_out(original, case.layouts[world.rank])]

    def new_output(shape):
        arrays.append(laid_out(np.zeros(shape, case.dtype), case.layouts[-1 - world.rank]))
        return arrays[-1][0]

    assert_same(*await perform(world, case, arrays[0][0], new_output))
    if case.verb not in ("all_reduce", "reduce", "scan", "broadcast"):
        assert_same(arrays[0][0], original)
    for view, whole in arrays:
        view[...] = np.zeros((), view.dtype)
        assert (whole == np.zeros((), whole.dtype)).all(), "a neighbouring element was written"


async def check_all(world, all_cases):
    for case in all_cases:
        try:  # On one host the order is NumPy's. Across hosts, each host's ranks combine first.
            await check(
                world, replace(case, in_any_order=world._planner.topology.hosts is not None)
            )
        except Exception as error:
            error.add_note(repr(case))
            raise


@pytest.mark.ranks(2, 3, 4)
async def test_random_cases(world):
    drawn = draw_cases(world.size, 200) if world.rank == 0 else None
    await check_all(world, await world.broadcast_object(drawn, 0))


@pytest.mark.parametrize("world_options", [{}], ids=["alone"])
async def test_random_cases_on_one_rank(world):
    await check_all(world, draw_cases(1, 200))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kernels", [None, "portable"])
@pytest.mark.parametrize("world_options", [{}], ids=["shm"])
async def test_every_kernel(world, kernels):
    layouts = ("dense",) * 2 * world.size
    try:
        assert select_kernels(kernels) in ("avx2", "portable")
        await check_all(
            world,
            [
                Case("all_reduce", dtype, op, (length,), 0, layouts, 1)
                for dtype, ops in OPS.items()
                for op in ops
                for length in (37, 70_001)
            ],
        )
    finally:
        select_kernels()
