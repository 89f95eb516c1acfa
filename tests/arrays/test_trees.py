"""Trees of arrays give what NumPy gives for each leaf, in one operation with one check."""

import collections
import gc
import random
import re
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import TINY
from support.trees import assert_same_tree, expected_tree, leaves_of, random_trees

import aiocoll
from aiocoll import Work
from aiocoll.testing import local_groups

Point = collections.namedtuple("Point", "x y")


@pytest.fixture
def pair():
    with local_groups(2, timeout=20, sync_op=False) as groups:
        yield groups


async def errors_of(works):
    errors = []
    for work in works:
        with pytest.raises(aiocoll.MismatchError) as caught:
            await work
        errors.append(str(caught.value))
    return errors


def start(group, seed):
    """A random call, and what its result must be."""
    rng = random.Random(seed)
    verb = rng.choice(["all_reduce", "all_reduce", "reduce", "broadcast", "message"])
    op, root = rng.choice(["sum", "max", "prod", "avg", "bxor"]), rng.randrange(group.size)
    trees, rank = random_trees(seed, group.size, op), group.rank
    x, blank = trees[rank], random_trees(seed, group.size + 1, op)[-1]
    if verb == "broadcast":
        return group.broadcast(x, root), expected_tree(trees[root : root + 1], op)
    if verb == "message":
        dst, src = (rank + 1) % group.size, (rank - 1) % group.size
        return group.sendrecv(x, dst, blank, src), expected_tree(trees[src : src + 1], op)
    out = blank if rng.random() < 0.3 else None
    if verb == "all_reduce":
        expected = expected_tree(trees, op)
        return group.all_reduce(x, op, out=out), expected
    expected = expected_tree(trees if rank == root else [blank if out is not None else x], op)
    return group.reduce(x, root, op, out=out), expected


@pytest.mark.ranks(3)
async def test_against_numpy(world):
    for seed in range(25):
        work, expected = start(world, seed)
        assert_same_tree(await work, expected)


@pytest.mark.parametrize(
    ("size", "tuning"), [(1, ""), (2, "placement=12"), (5, f"{TINY},placement=12313")]
)
async def test_against_numpy_across_hosts(size, tuning, monkeypatch):
    monkeypatch.setenv("_AIOCOLL_TUNING", tuning)
    with local_groups(size, timeout=20, sync_op=False) as groups:
        for seed in range(100, 125):
            for work, expected in [start(group, seed) for group in groups]:
                assert_same_tree(await work, expected)


@pytest.mark.ranks(2)
async def test_dtypes_that_only_move(world):
    padded = np.dtype([("a", "u1"), ("b", ">f8")], align=True)
    dtypes = ["S3", "U5", "M8[s]", padded, "longdouble"]
    expected = [np.arange(3001).astype(dtype) for dtype in dtypes]
    tree = [x.copy() if world.rank else np.zeros_like(x) for x in expected]
    assert await world.broadcast(tree, 1) is tree
    for leaf, x in zip(tree, expected, strict=True):
        assert_array_equal(leaf, x)


async def test_containers_and_arrays_are_kept(pair):
    def tree(rank):
        table = collections.defaultdict(list, {(1, "a"): np.ones(2), None: None})
        return collections.OrderedDict(p=Point(np.ones(3), rank), table=table, empty=[])

    trees = [tree(0), tree(1)]
    results = await Work.all([g.all_reduce(x) for g, x in zip(pair, trees, strict=True)])
    for rank, (x, result) in enumerate(zip(trees, results, strict=True)):
        assert type(result) is collections.OrderedDict and list(result) == list(x)
        assert type(result["p"]) is Point and result["p"].x is x["p"].x
        assert result["p"].y == 1 and x["p"].y == rank
        assert result["table"].default_factory is list and result["empty"] == []
        assert result["table"][1, "a"].tolist() == [2, 2] and result["table"][None] is None
    assert await Work.all([group.all_reduce({}) for group in pair]) == [{}, {}]


@pytest.mark.parametrize(
    ("op", "values"),
    [
        ("sum", [(0, 0.5), (2**70, 1), (2**62, 2**62), (True, True), (np.float32(1), 0.1)]),
        ("sum", [(0.1, 0.2), (1j, 2), (np.int8(100), np.int8(100)), (True, 2)]),
        ("avg", [(1, 2), (0.5, 0.25), (True, False), (np.float16(1), np.float16(2))]),
        ("min", [(float("inf"), 3), (-1, np.int32(2)), (False, True)]),
    ],
)
async def test_scalar_leaves_are_as_scalars(pair, op, values):
    alone = [await Work.all([g.all_reduce(v[g.rank], op) for g in pair]) for v in values]
    together = await Work.all([g.all_reduce([v[g.rank] for v in values], op) for g in pair])
    assert repr(together) == repr([*map(list, zip(*alone, strict=True))])
    for result in await Work.all([g.broadcast([v[g.rank] for v in values[2:]], 1) for g in pair]):
        assert repr(result) == repr([v[1] for v in values[2:]])


async def test_tied_leaves_are_reduced_once(pair):
    tied = [np.ones((2, 3)), np.ones((2, 3))]
    trees = [{"a": tied[0], "b": [tied[0][:]]}, {"b": [tied[1]], "a": tied[1]}]
    await Work.all([group.all_reduce(trees[group.rank]) for group in pair])
    assert (np.array(tied) == 2).all()
    trees[1]["a"] = np.ones((2, 3))
    for error in await errors_of([group.all_reduce(trees[group.rank]) for group in pair]):
        assert "the same array as x[" in error


@pytest.mark.parametrize(
    ("other", "path", "found"),
    [
        ({"b": [np.ones(2), np.ones(4)], "a": np.ones(1)}, "x['b'][1]", "float64[4]"),
        ({"a": np.ones(1, "f4"), "b": [np.ones(2), np.ones(4)]}, "x['a']", "float32[1]"),
        ({"a": np.ones(1), "b": [np.ones(2)]}, "x['b'][1]", "nothing"),
        ({"a": np.ones(1), "b": [np.ones(2), np.ones(3)], "c": 1}, "x['c']", "a scalar"),
        ({"a": np.ones(1), "b": {0: np.ones(2), 1: np.ones(3)}}, "x['b']", "a dict"),
    ],
)
async def test_a_mismatch_names_the_first_path_that_differs(pair, other, path, found):
    own = {"a": np.ones(1), "b": [np.ones(2), np.ones(3)]}
    for error in await errors_of([pair[0].all_reduce(own), pair[1].all_reduce(other)]):
        assert f"first differ at {path}:" in error and f"rank 1: {found}" in error
    assert all(np.all(leaf == 1) for tree in (own, other) for leaf in leaves_of(tree))


async def test_a_message_that_does_not_fit_stays_queued(pair):
    send = pair[0].send({"a": np.ones(2), "b": np.ones(50_000), "step": 7}, 1)
    for out, text in [
        (
            {"a": np.zeros(2), "b": np.zeros(3), "step": 0},
            r"differs at out\['b'\], .* float64\[3\]",
        ),
        ({"a": np.zeros(2)}, "a tree with 2 more items"),
        (np.zeros(50_002), "which is a tree"),
    ]:
        with pytest.raises(aiocoll.MismatchError, match=text):
            await pair[1].recv(out, 0)
    out = {"step": 0, "b": np.zeros(50_000), "a": np.zeros(2)}
    withdrawn = pair[1].recv(out, 0)
    await send
    assert withdrawn.cancel()
    out["a"][:] = 0
    assert (await pair[1].recv(out, 0))["step"] == 7 and out["a"].all() and out["b"].all()


def bad_trees():
    cyclic, deep, wide, base = {"a": []}, [], [None] * 1000, np.ones(4)
    cyclic["a"].append(cyclic)
    for _ in range(64):
        deep = [deep]
    return [
        (cyclic, ValueError, "cannot hold itself, but x['a'][0] is x"),
        (deep, ValueError, "more than 64 deep"),
        ([[wide] * 1000] * 1000, ValueError, "more than 1,000,000 leaves"),
        ({"a": ["text"]}, TypeError, "x['a'][0]: expected an array"),
        ({"a": np.datetime64(1, "s")}, TypeError, "x['a']: expected an array or a number"),
        ({object(): base}, TypeError, "keys of a tree"),
        ([base, np.array(["a"])], TypeError, "x[1]: sum is not defined"),
        ([np.broadcast_to(1.0, 2)], ValueError, "x[0]: this operation writes"),
        ([base[:3], base[2:]], ValueError, "overlap"),
    ]


async def test_a_bad_tree_is_refused_and_the_peers_are_told(pair):
    for tree, kind, text in bad_trees():
        other = pair[1].all_reduce([np.ones(2)])
        with pytest.raises(kind, match=re.escape(text)):
            pair[0].all_reduce(tree)
        assert text in (await errors_of([other]))[0]
    other = pair[1].all_reduce([np.ones(2)])
    with pytest.raises(ValueError, match=r"x\[0\] is float64\[2\], and out\[0\] is float64\[3\]"):
        pair[0].all_reduce([np.ones(2)], out=[np.ones(3)])
    await errors_of([other])


async def test_leaves_are_claimed_and_their_neighbours_are_not(pair):
    tables = np.ones((2, 200, 4))
    works = [pair[0].all_reduce(list(tables[0, ::2])), pair[0].all_reduce(list(tables[0, 1::2].T))]
    with pytest.raises(ValueError, match=r"unfinished all_reduce\(tree\[100\], sum\)"):
        pair[0].send(tables[0, 150], 1)
    works += [pair[1].all_reduce(list(tables[1, ::2])), pair[1].all_reduce(list(tables[1, 1::2].T))]
    await Work.all(works)
    assert (tables == 2).all()


async def test_a_tree_that_is_passed_again_is_taken_as_it_is_now(pair):
    trees = [{"a": np.ones(4), "b": [np.ones(4), None]} for _ in pair]
    watchers = [weakref.ref(tree["a"]) for tree in trees]
    for change in [
        lambda tree: None,
        lambda tree: None,
        lambda tree: tree.update(a=tree["b"][0], b=[tree["a"], None]),
        lambda tree: tree["b"].__setitem__(1, np.ones(2)),
        lambda tree: tree.update(c=tree.pop("b")),
        lambda tree: tree.update(a=tree["a"][:2]),
        lambda tree: tree.update(a=tree["a"].view("i8")),
    ]:
        change(trees[0])
        change(trees[1])
        expected = expected_tree([leaves_of(tree, np.ndarray) for tree in trees], "sum")
        results = await Work.all([group.all_reduce(trees[group.rank]) for group in pair])
        assert_same_tree(leaves_of(results[1], np.ndarray), expected)
    del results
    trees[1]["d"] = trees[1].pop("c")
    await errors_of([group.all_reduce(trees[group.rank]) for group in pair])
    trees[1]["c"] = trees[1].pop("d")
    works = [group.all_reduce(trees[group.rank], "max") for group in pair[:1]]
    trees[0].clear()
    assert watchers[0]() is not None
    await Work.all([*works, pair[1].all_reduce(trees[1], "max")])
    del works, trees
    gc.collect()
    assert [watcher() for watcher in watchers] == [None, None]


async def test_out_may_overlap_the_input(pair):
    trees = [[np.full(30_000, 1.0), np.full(30_000, 2.0)] for _ in pair]
    await Work.all([g.all_reduce(x, out=x[::-1]) for g, x in zip(pair, trees, strict=True)])
    assert all((first == 4).all() and (second == 2).all() for first, second in trees)


async def test_a_state_dict(pair):
    torch = pytest.importorskip("torch")
    models = [
        torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.BatchNorm1d(9), torch.nn.Linear(9, 9))
        for _ in pair
    ]
    for model in models:
        model[2].weight = model[0].weight
        model[1].bfloat16()
    await Work.all([group.broadcast(models[group.rank].state_dict(), 0) for group in pair])
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    kinds = [torch.ones(2, dtype=torch.bfloat16), np.ones(2, ml_dtypes.bfloat16)]
    await Work.all([group.all_reduce({"w": kinds[group.rank]}) for group in pair])
    assert_array_equal(kinds[0].float(), kinds[1].astype("f4"))
    assert kinds[1][0] == 2
