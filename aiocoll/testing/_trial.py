"""One test on its ranks, as the reporting process follows it.

to a rank      run, join (the answer), describe, interrupt, quit
from a rank    started, join, report, warning, stack_dump, finished, gone
"""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import pytest

Message = dict[str, Any]

_START_SECONDS = 300.0  # For importing the test's module, which the deadline leaves out.
# Once the test has failed, ranks that cannot learn of it are not worth the whole deadline.
_SECONDS_AFTER_FAILURE = 5.0
_SECONDS_AFTER_DEATH = 2.0
_ANSWER_SECONDS = 1.0
_TICK = 0.05


class Ranks(Protocol):
    size: int

    def send(self, rank: int, message: Message) -> None:
        """Does nothing if the rank is gone."""

    def receive(self, seconds: float) -> list[tuple[int, Message]]:
        """What ranks have said, after waiting at most this long for something."""

    def is_stopped(self, rank: int) -> bool: ...

    def inspect(self, rank: int) -> str:
        """What can be found out about a rank that does not answer."""


@dataclass
class RankRecord:
    reports: list[Message] = field(default_factory=list)
    output: dict[str, str] = field(default_factory=dict)  # By the name of the stream.
    started: bool = False
    joining: bool = False
    finished: bool = False
    death: str | None = None  # Such as "was killed by SIGSEGV".
    stack_dump: str | None = None  # Of a rank that did not finish in time.

    @property
    def is_running(self) -> bool:
        return not self.finished and self.death is None

    @property
    def phase(self) -> str:
        if not self.reports:
            return "setup"
        last = self.reports[-1]["report"]
        return "call" if (last["when"], last["outcome"]) == ("setup", "passed") else "teardown"


def address_of(item: pytest.Item | None) -> list[str] | None:
    """The same in every process. A node's id may not be: plugins change it."""
    if item is None:
        return None
    chain = item.listchain()
    file = max((i for i, node in enumerate(chain) if isinstance(node, pytest.File)), default=0)
    return [str(chain[file].path), *(node.name for node in chain[file + 1 :])]


class Trial:
    def __init__(self, ranks: Ranks, timeout: float, may_die: frozenset[int]) -> None:
        self._ranks, self._timeout, self.may_die = ranks, timeout, may_die
        self.records = [RankRecord() for _ in range(ranks.size)]
        self.warnings: list[Message] = []
        self.seed = secrets.randbits(32)
        self.began = self.ended = time.time()
        self.overdue: str | None = None  # Why the waiting was given up.
        self._deadline = time.monotonic() + _START_SECONDS
        self._patience = math.inf
        self._out_of_step = False

    @property
    def running(self) -> list[int]:
        return [rank for rank, record in enumerate(self.records) if record.is_running]

    @property
    def ranks_are_reusable(self) -> bool:
        return not self._out_of_step and all(record.finished for record in self.records)

    def run(self, item: pytest.Item, successor: pytest.Item | None) -> None:
        """Returns when every rank has finished or died, or has been described as overdue."""
        order = {"test": address_of(item), "next": address_of(successor), "seed": self.seed}
        for rank in range(self._ranks.size):
            self._ranks.send(rank, {"kind": "run", **order})
        while self.running and self.overdue is None:
            self._listen()
            self._answer_joins()
            self._give_up_stopped_ranks()
            self.overdue = self._why_overdue()
        self.ended = time.time()
        if self.overdue is not None:
            self._find_stack_dump()

    def interrupt(self, seconds: float) -> None:
        """Make overdue ranks leave the test. What they report from here on is an effect of that."""
        heard = [len(record.reports) for record in self.records]
        for rank in self.running:
            self._ranks.send(rank, {"kind": "interrupt"})
        self._listen_while(lambda: bool(self.running), seconds)
        for record, count in zip(self.records, heard, strict=True):
            del record.reports[count:]

    def _listen_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while condition() and time.monotonic() < deadline:
            self._listen()

    def _listen(self) -> None:
        for rank, message in self._ranks.receive(_TICK):
            self._hear(rank, message)

    def _hear(self, rank: int, message: Message) -> None:
        record = self.records[rank]
        match message["kind"]:
            case "started":
                record.started = True
                if all(each.started or not each.is_running for each in self.records):
                    self.began, self._deadline = time.time(), time.monotonic() + self._timeout
            case "join":
                record.joining = True
            case "report":
                record.reports.append(message)
                if message["is_error"] and not (message["is_exit"] and rank in self.may_die):
                    self._lose_patience(_SECONDS_AFTER_FAILURE)
            case "warning" if message not in self.warnings:
                self.warnings.append(message)
            case "stack_dump" if self.overdue is not None:
                record.stack_dump = message["text"]
            case "finished":
                record.finished = True
                self._out_of_step |= message["out_of_step"]
            case "gone":
                self._out_of_step = True
                if record.is_running:
                    record.death = message["how"]
                    if not self.is_excused(rank):
                        self._lose_patience(_SECONDS_AFTER_DEATH)

    def is_excused(self, rank: int) -> bool:
        return rank in self.may_die and self.records[rank].started

    def _lose_patience(self, seconds: float) -> None:
        self._patience = min(self._patience, time.monotonic() + seconds)

    def _answer_joins(self) -> None:
        """No rank enters `init` unless all will: it could not be called back out."""
        joining = [rank for rank in self.running if self.records[rank].joining]
        all_came = len(joining) == len(self.records)
        if all_came or any(not r.is_running or r.phase == "teardown" for r in self.records):
            for rank in joining:
                self.records[rank].joining = False
                self._ranks.send(rank, {"kind": "join", "all_came": all_came})

    def _give_up_stopped_ranks(self) -> None:
        running = self.running
        if len(running) < len(self.records) and self.may_die.issuperset(running):
            for rank in filter(self._ranks.is_stopped, running):
                self._hear(rank, {"kind": "gone", "how": "was stopped"})

    def _why_overdue(self) -> str | None:
        now, running = time.monotonic(), [self.records[rank] for rank in self.running]
        if running and now > self._deadline:
            if not all(record.started for record in running):
                return f"did not start the test within {_START_SECONDS:g} s"
            return f"did not finish within {self._timeout:g} s"
        if now > self._patience and any(record.phase != "teardown" for record in running):
            return "did not finish after that"
        return None

    def _find_stack_dump(self) -> None:
        overdue = self.running
        for rank in overdue:
            self._ranks.send(rank, {"kind": "describe"})

        def silent() -> list[int]:
            return [rank for rank in self.running if self.records[rank].stack_dump is None]

        self._listen_while(lambda: bool(silent()), _ANSWER_SECONDS)
        for rank in silent():
            self.records[rank].stack_dump = self._ranks.inspect(rank)
        for rank in overdue:
            if self.records[rank].stack_dump is None:
                self.records[rank].stack_dump = "It ended just after the deadline."
