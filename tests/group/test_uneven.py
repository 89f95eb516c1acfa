"""Uneven collectives of any shape, and `out=` for them and for reduce and scan."""

import contextlib
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import TINY, until

import aiocoll
from aiocoll import Work, stream
from aiocoll._lowlevel import is_over
from aiocoll.testing import local_groups

OP_TYPES = ["all_gather_v", "gather_v", "scatter_v", "all_to_all_v"]
DTYPES = ["uint8", "float64", ">i4", [("a", "u1"), ("b", ">f8")]]
LAYOUTS = [
    np.array,
    lambda x: np.array(x, order="F"),
    lambda x: np.repeat(x[..., None], 2, axis=-1)[..., 0],
    lambda x: np.array(x, x.dtype.newbyteorder()),
]


@pytest.fixture(
    params=[(1, ""), (2, ""), (3, TINY), (5, ""), (2, "placement=12"), (6, "placement=12313")],
    ids=str,
)
def groups(request, monkeypatch):
    size, tuning = request.param
    monkeypatch.setenv("_AIOCOLL_TUNING", tuning)
    with local_groups(size, timeout=30) as worlds:
        yield worlds


class Case:
    """`table[source][target]` is a part, or None if there is none."""

    def __init__(self, rng, op_type, size):
        self.rng, self.op_type, self.root = rng, op_type, rng.randrange(size)
        self.dtype, self.row = np.dtype(rng.choice(DTYPES)), rng.choice([(), (3,), (2, 0), (2, 2)])
        self.any_shape = op_type == "all_to_all_v" and rng.random() < 0.5
        self.longest = rng.choice([3, 80, 9000])
        ranks = range(size)
        self.table = [[self.part() for _ in ranks] for _ in ranks]
        if "gather" in op_type:
            self.table = [[row[0]] * size for row in self.table]
        for source, target in np.ndindex(size, size):
            if {"gather_v": target, "scatter_v": source}.get(op_type, self.root) != self.root:
                self.table[source][target] = None

    def part(self):
        shape = (self.rng.choice([0, 1, self.rng.randrange(self.longest)]), *self.row)
        if self.any_shape:
            shape = self.rng.choice([(), shape, shape[::-1], (1, 2, 1, 1, 1, shape[0])])
        return np.random.default_rng(self.rng.getrandbits(32)).integers(99, size=shape)

    def array(self, values):
        return self.rng.choice(LAYOUTS)(np.asarray(values).astype(self.dtype))

    def arriving(self, rank):
        return [row[rank] for row in self.table if row[rank] is not None]

    def out(self, rank, form):
        parts = self.arriving(rank)
        if form == "list" or self.any_shape:
            return [self.array(np.full(part.shape, 100)) for part in parts]
        return self.array(np.full((sum(map(len, parts)), *self.row), 100))

    def start(self, group, out):
        parts = [self.array(part) for part in self.table[group.rank] if part is not None]
        arguments = [parts[0] if "gather" in self.op_type else parts]
        arguments += [self.root] * (self.op_type in ("gather_v", "scatter_v"))
        return getattr(group, self.op_type)(*arguments, out=out)


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_each_rank_chooses_its_own_form_of_output(groups, op_type):
    rng = random.Random(f"{op_type} {len(groups)}")
    for _ in range(40):
        case, forms = Case(rng, op_type, len(groups)), rng.choice([[None], [None, "list", "one"]])
        outs = [(form := rng.choice(forms)) and case.out(group.rank, form) for group in groups]
        results = Work.all(map(case.start, groups, outs)).result()
        for rank, (out, result) in enumerate(zip(outs, results, strict=True)):
            expected = [part.astype(case.dtype) for part in case.arriving(rank)]
            assert result is (out if expected else None) or (expected and out is None)
            if isinstance(out, np.ndarray) and expected:
                result, expected = [result], [np.concatenate(expected)]
            elif op_type == "scatter_v" and out is None:
                result = [result]
            for part, wanted in zip(result or [], expected, strict=True):
                assert part.shape == wanted.shape and part.tolist() == wanted.tolist()


@pytest.mark.parametrize("op_type", OP_TYPES)
def test_an_output_that_does_not_fit_fails_all_and_changes_nothing(groups, op_type):
    rng = random.Random(f"{op_type} {len(groups)}")
    for _ in range(12):
        case = Case(rng, op_type, len(groups))
        outs = [case.out(group.rank, rng.choice(["list", "one"])) for group in groups]
        wrong = case.root if op_type == "gather_v" else rng.randrange(len(groups))
        holder, index = (outs[wrong], -1) if isinstance(outs[wrong], list) else (outs, wrong)
        shape = holder[index].shape
        shape = rng.choice([(*shape, 1), (shape[0] + 1, *shape[1:]) if shape else (1,)])
        holder[index] = case.array(np.full(shape, 100))
        for work in list(map(case.start, groups, outs)):
            with pytest.raises(aiocoll.MismatchError, match=f"sends? .*rank {wrong}"):
                work.result()
        for out in outs:
            for array in out if isinstance(out, list) else [out]:
                assert array.tolist() == np.full(array.shape, 100).astype(case.dtype).tolist()
    assert Work.all([group.all_reduce(1) for group in groups]).result()[0] == len(groups)


def test_reduce_and_scan_leave_the_input_when_given_out(groups):
    size, rng = len(groups), random.Random(0)
    for length in (0, 3, 700, 40_000):
        rows, root = np.random.default_rng(length).integers(99, size=(size, length)), size // 2
        inputs = [rng.choice(LAYOUTS)(row) for row in rows]
        for x in inputs:
            x.flags.writeable = False
        outs = [rng.choice(LAYOUTS)(np.full(length, -1)) for _ in rows]
        works = [g.reduce(inputs[g.rank], root, out=outs[g.rank]) for g in groups]
        for rank, result in enumerate(Work.all(works).result()):
            assert result is outs[rank]
            assert_array_equal(result, rows.sum(0) if rank == root else -1)
        works = [g.scan(inputs[g.rank], "max", out=outs[g.rank]) for g in groups]
        assert_array_equal(Work.all(works).result(), np.maximum.accumulate(rows))
        assert_array_equal(inputs, rows)


def test_a_root_never_writes_what_it_broadcasts(groups, tmp_path):
    np.arange(100_000).tofile(tmp_path / "weights")
    frozen = np.memmap(tmp_path / "weights", int, "r")  # A write to it would be a crash.
    works = [g.broadcast(np.empty(50_000, int) if g.rank else frozen[::2], 0) for g in groups]
    works += [group.broadcast_object(np.asarray(frozen), 0) for group in groups]
    assert {int(result[-1]) for result in Work.all(works).result()} == {99_998, 99_999}


@pytest.mark.ranks(2)
async def test_an_uneven_transpose(world):
    whole = np.arange(35.0).reshape(5, 7)
    parts = np.array_split(np.array_split(whole, 2)[world.rank], 2, axis=1)
    columns = np.array_split(whole, 2, axis=1)[world.rank]
    assert_array_equal(np.concatenate(await world.all_to_all_v(parts)), columns)
    assert_array_equal(await world.all_to_all_v(parts, out=np.empty_like(columns)), columns)
    with pytest.raises(aiocoll.MismatchError, match="rank 1 sends rank 0 a part that cannot go"):
        await world.all_to_all_v(parts, out=parts)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("length", [2, 60_000])
async def test_it_is_finished_only_when_its_outputs_are_written(world, length):
    out = np.zeros(length)
    work = stream.alltoall_single(out, np.ones(length), group=world, sync_op=False)
    await until(lambda: is_over(work))  # Unlike a wait, this makes no result.
    assert (await world.all_gather(out) == 1).all()
    assert await work is out


@pytest.mark.ranks(2)
async def test_a_part_may_lie_in_the_output(world):
    for length in (2, 30_000):
        out = np.full(3 * length, world.rank)
        await world.all_gather_v(out[length:] if world.rank else out[:length], out=out)
        assert_array_equal(out, np.repeat([0, 1], [length, 2 * length]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("world_options", [{}], ids=["shm"])
@pytest.mark.parametrize(
    ("out", "error", "text"),
    [
        (lambda: np.zeros(4, "int32"), TypeError, "out must have dtype float64"),
        (lambda: [np.zeros(2)], ValueError, "out needs 2 items"),
        (lambda: [np.zeros(2)] * 2, ValueError, "output arrays overlap"),
        (lambda: np.zeros(()), ValueError, "at least one axis"),
        (lambda: np.broadcast_to(0.0, 4), ValueError, "read-only"),
    ],
)
async def test_a_bad_output_is_refused_and_the_peer_is_told(world, out, error, text):
    with pytest.raises(aiocoll.MismatchError if world.rank else error, match=text):
        await world.all_gather_v(np.ones(2), out=None if world.rank else out())
    assert await world.all_reduce(1) == 2


@pytest.mark.ranks(2)
async def test_a_repeated_call_uses_the_arrays_that_it_is_given(world):
    """The group keeps the request of the last such call, which must hold nothing of it."""
    for shape, dtype, op, root in [
        *[((4,), "int64", "sum", 0), ((4,), "int64", "max", 0), ((4,), "int64", "max", 1)],
        *[((2, 2), "int64", "max", 1), ((4,), "float64", "max", 1), ((4,), ">f8", "max", 1)],
    ] * 2:
        for step, form in enumerate(["in place", "in place", "out", "out", "same", "frozen"]):
            x = np.full(shape, world.rank + step, dtype)
            out = {"out": np.zeros_like(x), "same": x}.get(form)
            x.flags.writeable = form != "frozen"
            with contextlib.ExitStack() as expected:
                if form == "frozen":
                    expected.enter_context(pytest.raises((ValueError, aiocoll.MismatchError)))
                result = await world.reduce(x, root, op, out=out)
                assert result is (x if out is None else out)
                if world.rank == root:
                    assert_array_equal(result, 2 * step + 1 if op == "sum" else step + 1)
