"""Reads the timelines that ranks write, as far as each one goes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

from aiocoll._cli.text import counted, plain
from aiocoll._errors import CommandError
from aiocoll._world.trace import FORMAT_VERSION, SUFFIX

_UNREADABLE = (ValueError, TypeError, KeyError, RecursionError)


class Event(NamedTuple):
    """One operation. Times are nanoseconds since the epoch, on its own rank's clock."""

    started: int
    waited_until: int  # When it was matched, or else when it finished.
    finished: int
    op_type: str
    call: str
    site: str
    name: str | None
    group: str
    group_size: int
    context: str
    instance: str | None  # None for a message.
    peer: int | None  # A world rank.
    outcome: str


class Step(NamedTuple):
    """One step of a graph."""

    started: int
    finished: int
    name: str
    kind: str
    site: str
    graph: str | None
    replica: int | None
    outcome: str


@dataclass
class Timeline:
    rank: int
    host: str
    pid: int
    program: str
    transports: list[str]  # Empty in older files.
    events: list[Event] = field(default_factory=list)  # In order of starting.
    steps: list[Step] = field(default_factory=list)  # Likewise.


@dataclass
class World:
    id: str
    size: int
    timelines: dict[int, Timeline] = field(default_factory=dict)  # By rank.

    @property
    def program(self) -> str:
        return self.timelines[min(self.timelines)].program or "python"

    def span(self) -> tuple[int, int]:
        """From the first start to the last finish."""
        lists: list[Sequence[Event | Step]] = []
        for timeline in self.timelines.values():
            lists += [timeline.events, timeline.steps]
        start = min((events[0].started for events in lists if events), default=0)
        return start, max((event.finished for events in lists for event in events), default=0)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return intern(plain(value))  # A long trace repeats a few strings millions of times.


def _number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(value)
    return value


def _parse_step(fields: Any) -> Step:
    started = _number(fields["started"])
    return Step(
        started,
        max(started, _number(fields["finished"])),
        _text(fields["step"]),
        _text(fields["kind"]),
        _text(fields["site"]),
        None if fields["graph"] is None else _text(fields["graph"]),
        None if fields["replica"] is None else _number(fields["replica"]),
        _text(fields["outcome"]),
    )


def _parse_event(fields: Any) -> Event:
    started = _number(fields["started"])
    finished = max(started, _number(fields["finished"]))
    matched = finished if fields["matched"] is None else _number(fields["matched"])
    return Event(
        started,
        min(max(started, matched), finished),
        finished,
        _text(fields["verb"]),
        _text(fields["call"]),
        _text(fields["site"]),
        None if fields["name"] is None else _text(fields["name"]),
        _text(fields["group"]),
        _number(fields["group_size"]),
        _text(fields["context"]),
        None if fields["instance"] is None else _text(fields["instance"]),
        None if fields["peer"] is None else _number(fields["peer"]),
        _text(fields["outcome"]),
    )


def _parse_description(line: bytes, path: Path) -> tuple[World, Timeline]:
    fields = json.loads(line)
    if (version := _number(fields["format_version"])) > FORMAT_VERSION:
        raise CommandError(
            f"{plain(str(path))} has format version {version}, and this aiocoll reads up to "
            f"{FORMAT_VERSION}; upgrade aiocoll"
        )
    world = World(_text(fields["world"]), _number(fields["size"]))
    if (rank := _number(fields["rank"])) >= world.size:
        raise ValueError(rank)
    host, program = _text(fields["host"]), _text(fields["program"])
    transports = [_text(name) for name in fields.get("transports", [])]
    return world, Timeline(rank, host, _number(fields["pid"]), program, transports)


def _read_file(
    path: Path, prefix: str, worlds: dict[str, World], warn: Callable[[str], None]
) -> None:
    with path.open("rb") as file:
        try:
            world, timeline = _parse_description(file.readline(2**16), path)
        except _UNREADABLE:
            warn(f"skipped {path}: it does not begin as a trace does")
            return
        if not world.id.startswith(prefix):
            return
        world = worlds.setdefault(world.id, world)
        if world.timelines.setdefault(timeline.rank, timeline) is not timeline:
            warn(f"skipped {path}: another file has rank {timeline.rank} of the same job")
            return
        damaged = 0
        for line in file:
            try:
                if "step" in (fields := json.loads(line)):
                    timeline.steps.append(_parse_step(fields))
                else:
                    timeline.events.append(_parse_event(fields))
            except _UNREADABLE:
                if line.endswith(b"\n"):
                    damaged += 1
                else:
                    warn(f"{path} is cut short after {counted(len(timeline.events), 'operation')}")
        if damaged:
            warn(f"skipped {counted(damaged, 'damaged line')} of {path}")


def trace_files(directory: Path) -> list[Path]:
    shown = plain(str(directory))
    try:
        paths = [p for p in directory.iterdir() if p.name.endswith(SUFFIX) and p.is_file()]
    except OSError as error:
        raise CommandError(f"cannot read the directory {shown}: {error.strerror}") from None
    if not paths:
        raise CommandError(f"no traces in {shown}; run the job with AIOCOLL_TRACE={shown}")
    return sorted(paths)


def read_worlds(paths: list[Path], prefix: str, warn: Callable[[str], None]) -> list[World]:
    """Those whose id starts with `prefix`, oldest first."""
    worlds: dict[str, World] = {}
    for path in paths:
        try:
            _read_file(path, prefix, worlds, warn)
        except OSError as error:
            warn(f"cannot read {path}: {error.strerror}")
    for world in worlds.values():
        world.timelines = dict(sorted(world.timelines.items()))
        for timeline in world.timelines.values():
            timeline.events.sort(key=lambda event: event.started)
            timeline.steps.sort(key=lambda step: step.started)
    return sorted(worlds.values(), key=World.span)
