"""Lays timelines out in Chrome's trace event format: a process for each rank, in rows."""

import heapq
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from aiocoll._cli.trace.reading import Event, Step, Timeline, World

FORMAT_VERSION = 1
# The format counts microseconds in floats. Eighths of one are exact, so a reader's rounding
# cannot push a slice past the end of its parent.
_TICK_NS, _TICKS_PER_US = 125, 8
_GAP_NS = 1_000_000


def _origins(worlds: list[World]) -> Iterator[int]:
    """Each world's time zero. Those that ran at once share it; idle time between runs is cut."""
    origin, busy_until = 0, -_GAP_NS
    for start, end in map(World.span, worlds):
        origin += max(0, start - busy_until - _GAP_NS)
        busy_until = max(busy_until, end)
        yield origin


def _label(kind: str, pid: int, tid: int, **args: Any) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}


def _slice(name: str, category: str, start: int, end: int) -> dict[str, Any]:
    ts, dur = start / _TICKS_PER_US, (end - start) / _TICKS_PER_US
    return {"ph": "X", "name": name, "cat": category, "ts": ts, "dur": dur}


def _slices(event: Event, start: int, matched: int, end: int) -> Iterator[dict[str, Any]]:
    title = event.op_type if event.name is None else f"{event.op_type} {event.name}"
    if event.outcome != "success":
        title += f" ({event.outcome})"
    details = {"call": event.call, "site": event.site, "group": event.group}
    yield _slice(title, "operation", start, end) | {"args": details | {"outcome": event.outcome}}
    if matched > start:
        yield _slice("waiting", "waiting", start, matched)
    if end > matched:
        yield _slice("transfer", "transfer", matched, end)


class _Rows:
    """Slices on one thread must nest, so each takes the first row that is free."""

    def __init__(self, pid: int, tids: Iterator[int], first_name: str, other_name: str) -> None:
        self._pid, self._tids, self._names = pid, tids, (first_name, other_name)
        self._busy: list[tuple[int, int]] = []  # Heaps: of (end, tid), and of tids.
        self._free: list[int] = []

    def place(self, start: int, end: int, slices: Iterable[dict[str, Any]]) -> Iterator[Any]:
        busy, free, pid = self._busy, self._free, self._pid
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(next(self._tids))
            name = f"{self._names[1]} {len(busy)}" if busy else self._names[0]
            yield _label("thread_name", pid, free[0], name=name)
            yield _label("thread_sort_index", pid, free[0], sort_index=free[0])
        tid = heapq.heappop(free)
        heapq.heappush(busy, (end, tid))
        for piece in slices:
            yield piece | {"pid": pid, "tid": tid}


def _operations(timeline: Timeline, origin: int, pid: int, tids: Iterator[int]) -> Iterator[Any]:
    rows = _Rows(pid, tids, "operations", "overlapping")
    for event in timeline.events:
        times = (event.started, event.waited_until, event.finished)
        start, matched, end = ((time - origin) // _TICK_NS for time in times)
        yield from rows.place(start, end, _slices(event, start, matched, end))


def _steps(timeline: Timeline, origin: int, pid: int, tids: Iterator[int]) -> Iterator[Any]:
    def replica_of(step: Step) -> int:
        return -1 if step.replica is None else step.replica

    for replica, steps in itertools.groupby(sorted(timeline.steps, key=replica_of), replica_of):
        name = "steps" if replica < 0 else f"replica {replica} steps"
        rows = _Rows(pid, tids, name, f"{name}, overlapping")
        for step in steps:
            start, end = ((time - origin) // _TICK_NS for time in (step.started, step.finished))
            title = step.name if step.outcome == "success" else f"{step.name} ({step.outcome})"
            details = {"kind": step.kind, "site": step.site, "outcome": step.outcome}
            details |= {} if step.graph is None else {"graph": step.graph}
            piece = _slice(title, "step", start, end) | {"args": details}
            yield from rows.place(start, end, [piece])


def _trace_events(worlds: list[World], origins: list[int]) -> Iterator[dict[str, Any]]:
    # Real pids repeat across hosts and runs. Viewers take a tid equal to a pid for that process.
    pids = itertools.count(1)
    tids = itertools.count(1 + sum(len(world.timelines) for world in worlds))
    for world, origin in zip(worlds, origins, strict=True):
        job = f"{world.program} {world.id[:8]} " if len(worlds) > 1 else ""
        for timeline in world.timelines.values():
            pid = next(pids)
            yield _label("process_name", pid, pid, name=f"{job}rank {timeline.rank}")
            yield _label("process_sort_index", pid, pid, sort_index=pid)
            links = f", over {' and '.join(timeline.transports)}" * bool(timeline.transports)
            labels = f"{timeline.host} pid {timeline.pid}{links}"
            yield _label("process_labels", pid, pid, labels=labels)
            yield from _operations(timeline, origin, pid, tids)
            yield from _steps(timeline, origin, pid, tids)


def write(worlds: list[World], file: TextIO) -> None:
    origins = list(_origins(worlds))
    jobs = [
        {"world": world.id, "program": world.program, "size": world.size, "zero_epoch_ns": origin}
        for world, origin in zip(worlds, origins, strict=True)
    ]
    about = json.dumps({"format_version": FORMAT_VERSION, "jobs": jobs})
    file.write('{"traceEvents": [')
    encode, separator = json.JSONEncoder(separators=(",", ":")).encode, "\n"
    for event in _trace_events(worlds, origins):
        file.write(separator + encode(event))
        separator = ",\n"
    file.write(f'\n], "displayTimeUnit": "ns", "otherData": {about}}}\n')
