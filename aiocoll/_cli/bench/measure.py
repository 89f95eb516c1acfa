"""Times one operation at one size, and checks its result. Prints nothing."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from aiocoll._cli.bench.operations import Array, Operation

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from aiocoll import ProcessGroup

_MOST_BATCHES = 21
_FEWEST_BATCHES = 5
# A prime, so that a chunk delivered to the wrong offset does not happen to look right.
_PATTERN_LENGTH = 65521

Loop = Callable[[int], Awaitable[None]]  # Makes that many calls.


@dataclass(frozen=True)
class Timing:
    seconds: float  # Per call: the median over batches of the slowest rank's time.
    algorithm_bandwidth: float  # Bytes per second.
    bus_bandwidth: float
    batches: int
    calls_per_batch: int
    correct: bool  # On every rank.


@dataclass(frozen=True)
class Measurement:
    nbytes: int
    aiocoll: Timing
    mpi: Timing | None

    @property
    def correct(self) -> bool:
        return self.aiocoll.correct and (self.mpi is None or self.mpi.correct)

    @property
    def speedup(self) -> float | None:
        return None if self.mpi is None else self.mpi.seconds / self.aiocoll.seconds


async def measure(
    world: ProcessGroup,
    comm: Intracomm | None,
    operation: Operation,
    dtype: np.dtype[Any],
    nbytes: int,
    duration: float,
) -> Measurement:
    """Time aiocoll, and mpi4py if `comm` is given, for about `duration` seconds each.

    Collective. `nbytes` is rounded down to whole elements and shares, but never to none.
    """
    shares = world.size if operation.cut_in_shares else 1
    count = max(1, nbytes // dtype.itemsize // shares) * shares
    nbytes = count * dtype.itemsize
    input_of = partial(_pattern, count // shares if operation.input_is_share else count, dtype)
    expected = operation.expected(input_of, world.rank, world.size)
    x = np.empty_like(input_of(world.rank))
    out = x if operation.in_place else np.empty_like(expected)

    loops: list[Loop] = [partial(operation.aiocoll_loop, world, x, out)]
    if comm is not None:

        async def mpi_loop(calls: int) -> None:
            operation.mpi_loop(comm, x, out, calls)

        loops.append(mpi_loop)

    # Repeated in-place sums of anything else overflow. `fill` also gives the arrays real pages.
    x.fill(0)
    out.fill(0)
    calls, batch_times = await time_interleaved(world, loops, duration)

    timings = []
    for loop, calls_per_batch, times in zip(loops, calls, batch_times, strict=True):
        out.fill(0)
        x[...] = input_of(world.rank)
        await loop(1)
        wrong_here = not np.array_equal(out, expected)
        # A rank's own verdict must not depend on the all_reduce that is under test.
        wrong = bool(await _largest(world, wrong_here)) or wrong_here
        seconds = float(np.median(times)) / calls_per_batch
        bandwidth = nbytes / seconds
        bus_bandwidth = bandwidth * operation.bus_factor(world.size)
        timings.append(
            Timing(seconds, bandwidth, bus_bandwidth, len(times), calls_per_batch, not wrong)
        )
    return Measurement(nbytes, timings[0], None if comm is None else timings[1])


def _pattern(count: int, dtype: np.dtype[Any], rank: int) -> Array:
    """Small positive whole numbers, whose sums are exact in any order."""
    values = np.random.default_rng(rank).integers(1, 8, min(count, _PATTERN_LENGTH))
    return np.resize(values.astype(dtype), count)


async def time_interleaved(
    world: ProcessGroup, loops: list[Loop], duration: float
) -> tuple[list[int], Array]:
    """Return each loop's calls per batch, and a row with the slowest rank's time for each batch."""
    batch_target = duration / _MOST_BATCHES
    call_times = [await _estimate_call_time(world, loop, batch_target / 4) for loop in loops]
    calls = [max(1, round(batch_target / call_time)) for call_time in call_times]
    batches = min(_MOST_BATCHES, max(_FEWEST_BATCHES, int(duration / max(call_times))))

    times = np.zeros((len(loops), batches))
    order = list(range(len(loops)))
    for batch in range(batches):
        for contender in order:
            times[contender, batch] = await _time_batch(world, loops[contender], calls[contender])
        order.reverse()  # Nobody always goes first.
    await world.all_reduce(times, "max")
    return calls, times


async def _estimate_call_time(world: ProcessGroup, loop: Loop, long_enough: float) -> float:
    """The same on every rank, so that all make the same number of calls."""
    await loop(1)  # The first call of a size may set things up.
    calls = 1
    while (elapsed := await _largest(world, await _time_batch(world, loop, calls))) < long_enough:
        calls *= 4
    return elapsed / calls


async def _time_batch(world: ProcessGroup, loop: Loop, calls: int) -> float:
    await world.barrier()
    if calls > 1:
        await loop(1)  # Ranks wake from a barrier at different times, which short calls would show.
    began = time.perf_counter()
    await loop(calls)
    return time.perf_counter() - began


async def _largest(world: ProcessGroup, value: float) -> float:
    values = np.array([value], dtype=np.float64)
    await world.all_reduce(values, "max")
    return float(values[0])
