"""GradientBuckets reduces every gradient in place, in few collectives."""

import asyncio
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import until

import aiocoll
from aiocoll.parallel import GradientBuckets
from aiocoll.testing import local_groups


@pytest.fixture
def world_options():
    return {}


def gradients_of(rank):
    rng = np.random.default_rng(rank)
    shapes = [(3,), (), (0, 2), (40, 30), (5, 4), (100,), (2, 3, 4), (7,)] * 3
    dtypes = ["float32", "float64", "float16", ml_dtypes.bfloat16, ">f4"] * 5
    dense = [
        np.array(12 * rng.integers(5, size=s), d) for s, d in zip(shapes, dtypes, strict=False)
    ]
    return [*dense, dense[3].copy().T, dense[4].copy()[::2, ::-1], dense[5].copy()[::3]]


@pytest.mark.ranks(1, 3)
async def test_gradients_of_any_shape_dtype_and_layout(world):
    everyone = [gradients_of(rank) for rank in range(world.size)]
    for bucket_bytes in 1, 300, 1 << 20:
        for op, reduce in ({}, np.mean), ({"op": "sum"}, np.sum), ({"op": "max"}, np.max):
            buckets = GradientBuckets(world, bucket_bytes=bucket_bytes, **op)
            steps, works = [gradients_of(world.rank), [], gradients_of(world.rank)], []
            for step in steps:  # Each begins before the last has finished.
                for gradient in step:
                    buckets.add(gradient)
                works.append(buckets.flush())
            assert all(isinstance(work, aiocoll.Work) for work in works)
            assert await asyncio.gather(*works) == [None] * 3
            for index, column in enumerate(zip(*everyone, strict=True)):
                expected = reduce([x.astype("float64") for x in column], axis=0)
                for step in steps[::2]:
                    np.testing.assert_array_equal(step[index].astype("float64"), expected)


async def test_a_bucket_starts_as_it_fills_and_a_large_gradient_is_not_copied(world):
    reduced = []

    class Watched:
        def __getattr__(self, name):
            return getattr(world, name)

        def all_reduce(self, x, *arguments, **options):
            reduced.append(x)
            return world.all_reduce(x, *arguments, **options)

    buckets, large = GradientBuckets(Watched(), bucket_bytes=800), np.ones(100)
    for count in range(1, 26):
        buckets.add(np.ones(10))
        assert len(reduced) == count // 10
    buckets.add(large)
    assert reduced[2] is large
    await buckets.flush()
    assert [len(x) for x in reduced] == [10, 10, 100, 5]


@pytest.mark.ranks(2)
async def test_a_gradient_that_is_added_twice_is_reduced_once(world):
    buckets, tied = GradientBuckets(world, op="sum", bucket_bytes=32), np.ones(3)
    for gradient in tied, np.ones(3), tied, np.ones(3):
        buckets.add(gradient)
    await buckets.flush()
    assert (tied == 2).all()


async def test_nothing_of_a_step_is_kept(world):
    buckets, gradients = GradientBuckets(world, bucket_bytes=64), [np.ones(n) for n in (2, 3, 99)]
    watchers = list(map(weakref.ref, gradients))
    while gradients:
        buckets.add(gradients.pop())
    await buckets.flush()
    await until(lambda: all(watcher() is None for watcher in watchers))


@pytest.mark.ranks(2)
def test_flush_blocks_without_a_loop(world):
    buckets, gradients = GradientBuckets(world), np.full((2, 3), float(world.rank))
    for gradient in gradients:
        buckets.add(gradient)
    buckets.flush()
    assert (gradients == 0.5).all()


@pytest.mark.ranks(2)
async def test_named_buckets_share_a_group(world):
    gradients = np.arange(12.0).reshape(2, 3, 2)

    async def step(index):
        buckets = GradientBuckets(world, op="sum", bucket_bytes=32, name=f"model {index}")
        for gradient in gradients[index]:
            buckets.add(gradient)
        await buckets.flush()

    await asyncio.gather(step(world.rank), step(1 - world.rank))
    assert (gradients.ravel() == 2 * np.arange(12)).all()


@pytest.mark.parametrize(
    ("sizes", "text"),
    [
        ([(2, 3), (3, 2)], r"first differ at x\[0\]"),
        ([(2, 3), (2, 4)], "ranks disagree"),
        ([(2, 3), ()], "ranks disagree"),
        ([(2, 3), (2, 3, 200, 200)], "ranks disagree"),
    ],
    ids=["order", "size", "none", "more"],
)
async def test_ranks_that_add_different_gradients_get_an_error(sizes, text):
    with local_groups(2, timeout=20) as groups:
        works, gradients = [], [[np.ones(size) for size in own] for own in sizes]
        for group, own in zip(groups, gradients, strict=True):
            buckets = GradientBuckets(group, op="sum", bucket_bytes=1000)
            for gradient in own:
                buckets.add(gradient)
            works.append(buckets.flush())
        for work in works:
            with pytest.raises(aiocoll.MismatchError, match=text):
                await work
        assert all((gradient == 1).all() for own in gradients for gradient in own)
        for group in groups:
            group.abort()


async def test_a_failed_peer_is_one_error_for_the_step():
    with local_groups(2, timeout=20) as (group, peer):
        buckets = GradientBuckets(group, bucket_bytes=32)
        for _ in range(9):
            buckets.add(np.ones(2))
        work = buckets.flush()
        peer.abort()
        with pytest.raises(aiocoll.PeerFailedError):
            await work
        del work
        gc.collect()  # A bucket that nobody waited for would warn.


async def test_a_refused_gradient_leaves_the_step_whole():
    with local_groups(2, timeout=20) as groups:
        works, gradients = [], np.arange(4.0).reshape(2, 2, 1)
        for group, (first, second) in zip(groups, gradients, strict=True):
            buckets = GradientBuckets(group)
            buckets.add(first)
            for bad, error, text in [
                (np.ones(2, int), TypeError, "avg is not defined for a gradient of int64"),
                (np.broadcast_to(1.0, 2), ValueError, "read-only"),
                (np.ma.ones(2), TypeError, "mask"),
                (None, TypeError, "NumPy or CuPy array, not NoneType"),
            ]:
                with pytest.raises(error, match=text):
                    buckets.add(bad)
            buckets.add(second)
            works.append(buckets.flush())
        await asyncio.gather(*works)
        assert gradients.ravel().tolist() == [1, 2, 1, 2]
        for options in {"op": "mean"}, {"bucket_bytes": 0}:
            with pytest.raises(ValueError, match=next(iter(options))):
                GradientBuckets(groups[0], **options)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
async def test_subclasses_of_ndarray(world):
    buckets, gradients = GradientBuckets(world, op="sum"), [np.matrix(np.ones((2, 2))), np.ones(3)]
    for gradient in gradients:
        buckets.add(gradient)
    with pytest.raises(TypeError, match="mask"):
        buckets.add(np.ma.ones(2))
    await buckets.flush()
    assert all((gradient == 2).all() for gradient in gradients)
