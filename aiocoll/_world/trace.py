"""Writes a rank's timeline when AIOCOLL_TRACE names a directory.

The file is JSON lines, so that one cut short is whole up to its last newline: a description of
the rank, then one line for each operation and each step of a graph. Times are nanoseconds since
the epoch.
"""

import json
import logging
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

from aiocoll._core.call import Call, Outcome
from aiocoll._faults.members import Members
from aiocoll._os import fork

FORMAT_VERSION = 2  # Version 1 had no steps.
SUFFIX = ".aiocoll-trace.jsonl"
_logger = logging.getLogger("aiocoll")
_of_open_worlds: list["Trace"] = []  # Oldest first.
_without_world: dict[str, "Trace"] = {}  # By directory.
fork.in_child(_of_open_worlds.clear)
fork.in_child(_without_world.clear)


class Trace:
    def __init__(self, directory: Path, world_id: str, rank: int, size: int, **links: Any) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._path = directory / f"{world_id}-rank{rank}{SUFFIX}"
        self._path.touch()
        self._to_epoch = time.time_ns() - time.monotonic_ns()
        self._lock = threading.RLock()
        self._closed = False
        description = {"format_version": FORMAT_VERSION, "world": world_id, "rank": rank}
        description |= {"size": size, "host": socket.gethostname(), "pid": os.getpid()}
        description["program"] = os.path.basename(sys.argv[0] if sys.argv else "")
        self._lines = [json.dumps(description | links)]
        self.flush()

    @classmethod
    def if_asked_for(cls, world_id: str, rank: int, size: int, **links: Any) -> Self | None:
        if (trace := cls._from_environment(world_id, rank, size, **links)) is not None:
            _of_open_worlds.append(trace)
        return trace

    @classmethod
    def _from_environment(cls, world_id: str, rank: int, size: int, **links: Any) -> Self | None:
        if not (directory := os.environ.get("AIOCOLL_TRACE")):
            return None
        try:
            return cls(Path(directory).absolute(), world_id, rank, size, **links)
        except OSError as error:
            message = f"AIOCOLL_TRACE: cannot write in {directory!r}: {error.strerror}"
            raise ValueError(message) from None

    def record(self, group: Members, call: Call) -> None:
        event: dict[str, Any] = {
            "verb": call.op_type.name,
            "call": call.text,
            "site": call.site,
            "name": call.name,
            "group": group._label,
            "group_size": group.size,
            "peer": None if call.partner is None else group._members[call.partner],  # A world rank.
            "context": f"{group._context:016x}",
            # With the context, the same on all the ranks of one collective.
            "instance": None if call.is_message else f"{call.key:x}.{call.clock:x}",
            "outcome": Outcome(call.outcome).name.lower(),
            "started": call.started + self._to_epoch,
            "matched": call.matched_at + self._to_epoch if call.matched_at else None,
            "finished": call.finished_at + self._to_epoch,
        }
        self._add(event)

    def record_step(
        self,
        name: str,
        kind: str,
        site: str,
        graph: str | None,
        replica: int | None,
        outcome: str,
        started: int,
        finished: int,
    ) -> None:
        """The times are those of `time.monotonic_ns`."""
        what = {"step": name, "kind": kind, "site": site, "graph": graph, "replica": replica}
        times = {"started": started + self._to_epoch, "finished": finished + self._to_epoch}
        self._add({**what, "outcome": outcome, **times})

    def run_ended(self) -> None:
        if self not in _of_open_worlds:  # No service thread writes it.
            self.flush()

    def _add(self, event: dict[str, Any]) -> None:
        self._lines.append(json.dumps(event))
        if self._closed or len(self._lines) >= 1000:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            lines = self._lines[:]
            del self._lines[: len(lines)]
            try:
                if lines:
                    with self._path.open("a") as file:
                        file.write("\n".join(lines) + "\n")
            except OSError as error:  # A full disk must not fail an operation.
                _logger.warning("%d lines of the trace are lost: %s", len(lines), error)

    def close(self) -> None:
        """An operation is recorded when its result is taken, which may be later still."""
        self._closed = True
        if self in _of_open_worlds:
            _of_open_worlds.remove(self)
        self.flush()


def for_steps() -> Trace | None:
    """That of the oldest open world. A process that has none counts as a job of one rank."""
    for trace in _of_open_worlds:
        return trace
    directory = os.environ.get("AIOCOLL_TRACE", "")
    is_new = directory and directory not in _without_world
    if is_new and (own := Trace._from_environment(secrets.token_hex(8), 0, 1)):
        _without_world[directory] = own
    return _without_world.get(directory)
