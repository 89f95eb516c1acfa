"""The plans for several hosts, on many placements. The ranks are in one process, and only the
plans take them to be apart; test_two_hosts.py and the `mixed` fabric have real networks."""

import collections
import random

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from aiocoll._optypes import OP_TYPES
from aiocoll._plans import multi_host
from aiocoll._plans.multi_host import Size
from aiocoll._plans.select import phases_for
from aiocoll._plans.steps import Topology
from aiocoll.testing import local_groups

SMALL_THRESHOLDS = "chunk_bytes=2048,frame_bytes=2048,inline_bytes=1024"
PLACEMENTS = [
    "12",
    "1122",
    "12121",
    "1111123",
    "123456789",
    "11111111112",
    "123451234512345",
    "3112233221" * 3 + "44",
]


@pytest.fixture(params=PLACEMENTS, ids=lambda placement: placement[:11])
def groups(request, monkeypatch):
    monkeypatch.setenv("_AIOCOLL_TUNING", f"{SMALL_THRESHOLDS},placement={request.param}")
    with local_groups(len(request.param), timeout=30) as worlds:
        yield worlds


def on_all(groups, call):
    return [work.result() for work in [call(group, group.rank) for group in groups]]


def check_every_collective(groups, length, root):
    size = len(groups)
    table = np.random.default_rng(length).integers(-99, 99, (size, size, length))
    rows = table[:, 0]
    cases = [
        (lambda g, r: g.all_reduce(rows[r].copy()), [rows.sum(0)] * size),
        (
            lambda g, r: g.all_reduce(rows[r], out=np.empty(2 * length, int)[::2]),
            [rows.sum(0)] * size,
        ),
        (
            lambda g, r: g.reduce(rows[r].copy(), root),
            [rows.sum(0) if r == root else rows[r] for r in range(size)],
        ),
        (lambda g, r: g.broadcast(rows[r].copy(), root), [rows[root]] * size),
        (lambda g, r: g.all_gather(rows[r]), [rows] * size),
        (lambda g, r: g.reduce_scatter(table[r]), table.sum(0)[:, None]),
        (lambda g, r: g.all_to_all(table[r]), table.swapaxes(0, 1)),
        (lambda g, r: g.scan(rows[r].copy()), rows.cumsum(0)),
        (lambda g, r: g.broadcast_object(rows[r], root), [rows[root]] * size),
        (lambda g, r: g.all_gather_object(rows[r]), [rows] * size),
        (lambda g, r: g.all_gather_v(rows[r, : length - r % 2]).then(np.concatenate), None),
    ]
    ragged = np.concatenate([rows[r, : length - r % 2] for r in range(size)])
    for call, expected in cases:
        assert_array_equal(on_all(groups, call), [ragged] * size if expected is None else expected)


def test_every_collective_at_every_size(groups):
    for root, length in enumerate([1, 7, 100, 600]):
        check_every_collective(groups, length, (3 * root + 1) % len(groups))


@pytest.mark.parametrize("dtype", ["uint8", ">i4", [("a", "u1"), ("b", ">f8")]], ids=str)
def test_uneven_parts_on_both_sides_of_a_slots_room(groups, dtype):
    size, random = len(groups), np.random.default_rng(0)
    lengths = random.choice([0, 1, 28, 29, 64, 65, 256, 257, 5000], (size, size))
    table = [[random.integers(99, size=2 * n).astype(dtype)[::2] for n in row] for row in lengths]
    results = on_all(groups, lambda group, rank: group.all_to_all_v(table[rank]))
    for target, arrived in enumerate(results):
        for source, part in enumerate(arrived):
            assert_array_equal(part, table[source][target], strict=True)
            assert part.flags.writeable and part.flags.aligned


def test_small_uneven_parts_take_few_messages():
    phases = phases_for(
        OP_TYPES["all_to_all_v"], Topology(5, 128, tuple(range(128))), 0, Size.SMALL
    )
    steps = [step for phase in phases for step in phase]
    sends = [step for step in steps if step.outputs and step.outputs[0].peer >= 0]
    assert sum(step.guard[1] < 0 for step in sends) == 7


def test_subgroups(groups):
    chosen = random.Random(0).sample(range(len(groups)), min(len(groups), 6))
    subgroups = on_all(groups, lambda group, _rank: group.new_group(chosen))
    for length in (7, 600):
        check_every_collective([subgroups[rank] for rank in chosen], length, 1)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "complex64"], ids=str)
def test_partial_results_are_neither_rounded_nor_divided(groups, dtype):
    size, big = len(groups), 256 if dtype is ml_dtypes.bfloat16 else 2048
    for length in (size * 2, size * 301):
        # Each 1 alone would be rounded away beside the big one; 60,000 twice overflows float16.
        rows = np.ones((size, length))
        rows[np.arange(length) % size, np.arange(length)] = big
        for op, inputs in (("sum", rows), ("avg", rows * 0 + 60_000), ("avg", rows)):
            inputs = inputs.astype(dtype)
            exact = inputs.astype("complex128").cumsum(0)
            exact = exact / np.arange(1, size + 1)[:, None] if op == "avg" else exact
            exact = (exact if dtype == "complex64" else exact.real).astype(dtype)
            x = [inputs.copy() for _ in range(3)]
            for verb, argument, expected in (
                ("all_reduce", x[0], [exact[-1]] * size),
                ("reduce_scatter", x[1], exact[-1].reshape(size, -1)),
                ("scan", x[2], exact),
            ):
                works = [getattr(g, verb)(argument[g.rank], op) for g in groups]
                results = np.array([work.result() for work in works], "complex128")
                assert_allclose(results, np.array(expected, "complex128"), rtol=1e-6)


def test_the_bits_do_not_depend_on_what_else_is_in_flight(groups):
    size = len(groups)
    length = max(1, 256 // size // size) * size  # It is inlined until 64 others are.
    rows = np.random.default_rng(0).normal(size=(size, length)).astype("float32") * 1e3
    for call in (
        lambda group, x: group.all_reduce(x),
        lambda group, x: group.reduce(x, 1),
        lambda group, x: group.reduce_scatter(x),
    ):
        works = [[call(group, rows[group.rank].copy()) for _ in range(140)] for group in groups]
        for of_one_rank in works:
            assert len({work.result().tobytes() for work in of_one_rank}) == 1


def streams(verb, hosts, size):
    """For each stream: the sender, the receiver, and its share of the step's array."""
    for rank in range(len(hosts)):
        for phase in phases_for(OP_TYPES[verb], Topology(rank, len(hosts), hosts), 0, size):
            for step in phase:
                piece = next(port for port in (*step.inputs, *step.outputs) if port.peer < 0)
                for port in step.outputs:
                    if port.peer >= 0:
                        yield rank, port.peer, piece.span / piece.parts


@pytest.mark.parametrize("hosts", [(0, 0, 1, 1), (0, 1, 0, 1, 1), (0, 1, 1, 1, 1, 1)])
@pytest.mark.parametrize("verb", ["all_reduce", "broadcast", "reduce", "reduce_scatter"])
def test_a_large_array_crosses_between_two_hosts_once(hosts, verb):
    crossing = collections.Counter()
    for sender, receiver, share in streams(verb, hosts, Size.LARGE):
        crossing[hosts[sender]] += share * (hosts[sender] != hosts[receiver])
    assert crossing.total() == pytest.approx(2 if verb == "all_reduce" else 1)
    assert max(crossing.values()) == pytest.approx(1) or verb == "reduce_scatter"


@pytest.mark.parametrize("verb", multi_host.PLANNERS)
@pytest.mark.parametrize("ranks_per_host", [1, 8])
def test_a_small_collective_takes_few_messages(verb, ranks_per_host):
    hosts = tuple(rank // ranks_per_host for rank in range(128))
    senders = collections.Counter(sender for sender, _, _ in streams(verb, hosts, Size.SMALL))
    assert max(senders.values()) <= 12 and senders.total() <= 128 * 7
