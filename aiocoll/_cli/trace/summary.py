"""Finds the slowest rank of a traced job: the one that the others waited for most."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aiocoll._cli.text import counted, duration
from aiocoll._cli.trace.reading import Event, World
from aiocoll._errors import name_ranks

_CALLS_SHOWN = 3
_UNMATCHED_OP_TYPES = ("shrink", "close")


class _Delay(NamedTuple):
    culprit: int
    waiter: int
    event: Event  # The waiter's. The delay begins with it.
    end: int


def _covered(intervals: Iterable[tuple[int, int]]) -> int:
    """Ten operations that wait through the same second have cost one second."""
    total = reached = 0
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _cost(delays: Iterable[_Delay]) -> int:
    by_waiter = defaultdict(list)
    for delay in delays:
        by_waiter[delay.waiter].append((delay.event.started, delay.end))
    return sum(map(_covered, by_waiter.values()))


def _late_arrival(calls: dict[int, Event], one_clock: bool) -> Iterator[_Delay]:
    # The clocks of two hosts cannot be compared, but the last rank to arrive waits least.
    arrivals = {
        rank: event.started - (0 if one_clock else event.waited_until)
        for rank, event in calls.items()
    }
    last = max(arrivals, key=arrivals.__getitem__)
    for rank, event in calls.items():
        end = event.started + arrivals[last] - arrivals[rank]
        yield _Delay(last, rank, event, min(end, event.waited_until))


def _delays(world: World) -> Iterator[_Delay]:
    collectives: dict[tuple[str, str], dict[int, Event]] = defaultdict(dict)
    members: dict[str, set[int]] = defaultdict(set)  # By context.
    for rank, timeline in world.timelines.items():
        for event in timeline.events:
            members[event.context].add(rank)
            if event.instance is None:
                if event.peer is not None:
                    yield _Delay(event.peer, rank, event, event.waited_until)
            elif event.op_type not in _UNMATCHED_OP_TYPES:
                # Ranks that fail may not agree on the second part, which only names need.
                instance = event.instance.split(".")[0] if event.name is None else event.instance
                collectives[event.context, instance][rank] = event

    one_clock = len({timeline.host for timeline in world.timelines.values()}) == 1
    for (context, _), calls in collectives.items():
        if all(event.group_size == len(calls) for event in calls.values()):
            yield from _late_arrival(calls, one_clock)
            continue
        # A missing line proves nothing by itself: the file may be cut short.
        for rank, event in calls.items():
            if event.outcome == "timeout" and event.name is None:
                group = world.timelines.keys() if event.group == "world" else members[context]
                for absent in group - calls.keys():
                    yield _Delay(absent, rank, event, event.waited_until)


def _table(world: World, costs: dict[int, int]) -> Iterator[str]:
    rows = [("rank", "operations", "failed", "waiting", "transfer", "others waited for it")]
    for rank, timeline in world.timelines.items():
        events = timeline.events
        failed = sum(event.outcome not in ("success", "withdrawn") for event in events)
        waiting = _covered((event.started, event.waited_until) for event in events)
        transfer = _covered((event.waited_until, event.finished) for event in events)
        times = duration(waiting), duration(transfer), duration(costs.get(rank, 0))
        rows.append((str(rank), f"{len(events):,}", f"{failed:,}", *times))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def _longest_steps(world: World) -> Iterator[str]:
    """Those that compute. The table has the communication."""
    times: dict[tuple[int, str, str], list[int]] = defaultdict(list)
    for rank, timeline in world.timelines.items():
        for step in timeline.steps:
            if step.kind != "communication":
                times[rank, step.name, step.site].append(step.finished - step.started)
    if times:
        yield "  Graph steps that took longest:"
    for key in sorted(times, key=lambda key: sum(times[key]), reverse=True)[:_CALLS_SHOWN]:
        rank, name, site = key
        total, count = duration(sum(times[key])), counted(len(times[key]), "time")
        yield f"    {total:>9}  {name} at {site}, {count} on rank {rank}"


def summary(world: World) -> Iterator[str]:
    start, end = world.span()
    yield f"job {world.id}: {world.program}, {counted(world.size, 'rank')}, {duration(end - start)}"
    caused: dict[int, list[_Delay]] = defaultdict(list)
    for delay in _delays(world):
        if delay.culprit != delay.waiter and delay.end > delay.event.started:
            caused[delay.culprit].append(delay)
    costs = {rank: _cost(delays) for rank, delays in caused.items()}
    yield from _table(world, costs)
    yield from _longest_steps(world)
    if len(world.timelines) < world.size:
        yield f"  Only {name_ranks(world.timelines)} left a trace here, so this is incomplete."
    if not costs:
        yield "  No rank is known to have waited for another."
        return

    slowest = max(costs, key=costs.__getitem__)
    yield f"  Slowest: rank {slowest}. Others waited {duration(costs[slowest])} for it, most in:"
    by_site = defaultdict(list)
    for delay in caused[slowest]:
        by_site[f"{delay.event.op_type} at {delay.event.site}"].append(delay)
    ranking = sorted(((_cost(delays), site) for site, delays in by_site.items()), reverse=True)
    for cost, site in ranking[:_CALLS_SHOWN]:
        yield f"    {duration(cost):>9}  {site}"
