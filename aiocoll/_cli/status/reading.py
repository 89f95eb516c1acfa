"""Finds the histories of this user's ranks through /proc, and decodes them.

Nothing here needs a rank's help, so it works on ranks that are stopped or stuck.
"""

import enum
import json
import os
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiocoll._arrays import dtypes
from aiocoll._cli.text import plain
from aiocoll._core.call import Outcome
from aiocoll._optypes import ANY, NAMED_KEY, OP_TYPE_LIST, UNCHECKED_KEY, Kind, OpType, tag_in
from aiocoll._os import memory_files, processes
from aiocoll._world import history

# These two mirror Record and OpState in engine.h.
RECORD = struct.Struct("=4Q2qi4B48si36s")
Stage = enum.IntEnum("Stage", "PENDING MATCHED DIAGNOSING FINISHED", start=0)

_NAME_BYTES = 48
_LARGEST_FILE = 64 * 2**20
_NEARLY_FULL = history.RING_RECORDS - 32
_LOOKS, _LOOK_INTERVAL = 6, 0.01


class State(enum.StrEnum):
    RUNNING = "running"
    SLEEPING = "sleeping"
    STOPPED = "stopped"
    GONE = "gone"
    NOT_VISIBLE = "not visible"


class Operation(NamedTuple):
    serial: int
    context: int
    key: int
    op_type: OpType
    subject: str | None
    peer: int | None  # Within the group.
    name: str | None
    age: int  # Nanoseconds from its start to the reading of the history.
    stage: Stage
    outcome: Outcome | None  # Once it has finished.
    site: str | None

    @property
    def is_message(self) -> bool:
        return self.op_type.is_message

    @property
    def number(self) -> int | None:
        """Its place among the unnamed collectives of its group."""
        has_none = self.is_message or self.key & (NAMED_KEY | UNCHECKED_KEY)
        return None if has_none else self.key or None

    @property
    def unchecked_number(self) -> int:
        """Its place among the group's collectives that skip matching, or 0."""
        is_unchecked = (
            not self.is_message and self.key & (NAMED_KEY | UNCHECKED_KEY) == UNCHECKED_KEY
        )
        return self.key - UNCHECKED_KEY if is_unchecked else 0

    @property
    def text(self) -> str:
        arguments = [self.subject] if self.subject else []
        if self.peer is not None or self.op_type.kind is Kind.RECEIVE:
            arguments.append(f"{self.op_type.root}={'ANY' if self.peer is None else self.peer}")
        if self.is_message and (tag := tag_in(self.key)):
            arguments.append(f"tag={'ANY' if tag is ANY else tag}")
        if self.name is not None:
            arguments.append(f"name='{self.name}'")
        return f"{self.op_type.name}({', '.join(arguments)})"


class Membership(NamedTuple):
    label: str
    rank: int
    size: int


@dataclass
class Rank:
    rank: int
    state: State
    pid: int | None = None
    program: str = ""
    transports: list[str] = field(default_factory=list)
    address: str | None = None  # At which its peers reach it over TCP.
    groups: dict[int, Membership] = field(default_factory=dict)  # By context.
    unfinished: list[Operation] = field(default_factory=list)  # Both oldest first.
    finished: list[Operation] = field(default_factory=list)

    @property
    def is_overflowing(self) -> bool:
        """Whether it may have unfinished operations that found no room in its history."""
        return len(self.unfinished) >= _NEARLY_FULL


@dataclass
class Job:
    world: str
    ranks: list[Rank]


class _Found(NamedTuple):
    world: str
    size: int
    one_host: bool
    rank: Rank


def _decode_record(fields: tuple[Any, ...], now: int) -> Operation | None:
    serial, context, key, dtype, count, started, peer, op_type, outcome, stage = fields[:10]
    length, name, line, file = fields[10:]
    in_range = op_type < len(OP_TYPE_LIST) and outcome < len(Outcome) and stage < len(Stage)
    if not (serial and in_range and length <= _NAME_BYTES and count >= 0 and peer >= -1):
        return None
    subject = label = None
    if dtype and dtype != dtypes.OBJECT_CODE:
        subject = f"{plain(dtypes.name_from_code(dtype) or 'elements')}[{count}]"
    if key & NAMED_KEY:
        is_cut = length == _NAME_BYTES  # Perhaps in the middle of a character.
        label = plain(name[:length].decode("utf-8", "ignore" if is_cut else "backslashreplace"))
        label += "..." * is_cut
    return Operation(
        serial,
        context,
        key,
        OP_TYPE_LIST[op_type],
        subject,
        None if peer < 0 else peer,
        label,
        max(0, now - started),
        Stage(stage),
        Outcome(outcome) if stage == Stage.FINISHED else None,
        plain(file.rstrip(b"\0").decode("utf-8", "ignore")) + f":{line}" if line else None,
    )


def decode_ring(first: bytes, second: bytes, now: int) -> list[Operation]:
    """From two readings. The engine takes no lock, so a record that differs may be torn."""
    pairs = zip(RECORD.iter_unpack(first), RECORD.iter_unpack(second), strict=True)
    decoded = (_decode_record(fields, now) for fields, again in pairs if fields == again)
    return sorted(filter(None, decoded), key=lambda operation: operation.serial)


def _decode_groups(slots: bytes) -> dict[int, Membership]:
    groups = {}
    for start in range(0, len(slots), history.SLOT_BYTES):
        try:
            slot = json.loads(slots[start : start + history.SLOT_BYTES])
            group = Membership(plain(str(slot["label"])), int(slot["rank"]), int(slot["size"]))
            groups[int(slot["context"])] = group
        except (ValueError, TypeError, KeyError):  # Free, or being written.
            continue
    return groups


def _read_history(descriptor: int, pid: int) -> _Found | None:
    text = os.pread(descriptor, history.RANK_BYTES, history.RING_BYTES)
    if not text.strip(b"\0"):  # The rank is just starting.
        return None
    description = json.loads(text)
    if (version := description["format_version"]) != history.FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this aiocoll reads {history.FORMAT_VERSION}; "
            "use the aiocoll that the job runs"
        )
    number, size = int(description["rank"]), int(description["size"])
    if not 0 <= number < size <= 2**24:
        raise ValueError(f"it describes rank {number} of {size}")

    # A forked child holds its parent's history. In a container, a rank knows only its inner pid.
    is_own = description["pid"] == processes.inner_pid(pid)
    rank = Rank(number, State.SLEEPING if is_own else State.GONE)
    rank.pid = pid if is_own else int(description["pid"])
    rank.program = plain(str(description["program"]))
    rank.transports = [plain(str(name)) for name in description.get("transports", [])]
    rank.address = plain(str(address)) if (address := description.get("address")) else None
    first, second = (os.pread(descriptor, history.RING_BYTES, 0) for _ in range(2))
    for operation in decode_ring(first, second, time.monotonic_ns()):
        (rank.finished if operation.stage == Stage.FINISHED else rank.unfinished).append(operation)
    slots_start = history.RING_BYTES + history.RANK_BYTES
    slots_bytes = min(os.fstat(descriptor).st_size - slots_start, _LARGEST_FILE)
    rank.groups = _decode_groups(os.pread(descriptor, slots_bytes, slots_start))
    return _Found(plain(str(description["world"])), size, bool(description["one_host"]), rank)


def _histories_of(pid: int, problems: dict[int, str]) -> Iterator[_Found]:
    for descriptor in memory_files.held_by(pid, history.FILE_NAME):
        try:
            found = _read_history(descriptor, pid)
        except OSError:
            continue
        except (ValueError, TypeError, KeyError, OverflowError, struct.error) as error:
            problems[pid] = str(error) if type(error) is ValueError else "it is damaged"
            continue
        if found is not None:
            yield found


def _note_states(ranks: list[Rank]) -> None:
    """It takes several looks to tell a rank that computes from one that wakes to poll."""
    letters: dict[int, str] = {rank.pid: "" for rank in ranks if rank.pid is not None}
    for look in range(_LOOKS if letters else 0):
        time.sleep(_LOOK_INTERVAL if look else 0)
        for pid in letters:
            letters[pid] += processes.status(pid).get("State", ["X"])[0]
    for rank in ranks:
        seen = letters[rank.pid or 0]
        if seen[-1] in "XZ":
            rank.state = State.GONE
        elif set(seen) <= set("Tt") or seen[-1] == "T":  # strace, too, stops a process in passing.
            rank.state = State.STOPPED
        elif set(seen) == {"R"}:
            rank.state = State.RUNNING


def find_jobs() -> tuple[list[Job], dict[int, str]]:
    """The jobs that have a live rank here, and by pid, why some histories could not be read."""
    jobs: dict[tuple[str, int], Job] = {}
    problems: dict[int, str] = {}
    for pid in processes.all_pids():
        for world, size, one_host, rank in _histories_of(pid, problems):
            if (world, size) not in jobs:
                missing = State.GONE if one_host else State.NOT_VISIBLE
                jobs[world, size] = Job(world, [Rank(number, missing) for number in range(size)])
            ranks = jobs[world, size].ranks
            if not _is_here(ranks[rank.rank]):
                ranks[rank.rank] = rank
    _note_states([rank for job in jobs.values() for rank in job.ranks if _is_here(rank)])
    return [job for job in jobs.values() if any(map(_is_here, job.ranks))], problems


def _is_here(rank: Rank) -> bool:
    return rank.state not in (State.GONE, State.NOT_VISIBLE)
