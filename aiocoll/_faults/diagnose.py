"""Finds out whom to blame, by asking the other ranks. All of it runs on the service thread."""

import functools
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from aiocoll import _settings
from aiocoll._arrays import trees
from aiocoll._core.call import Call, Outcome, Presence
from aiocoll._core.native import Operation, running_time
from aiocoll._faults import error_text
from aiocoll._faults.members import Members
from aiocoll._faults.notices import Notices
from aiocoll._optypes import Kind

_logger = logging.getLogger("aiocoll")
_ANSWER_SECONDS = 1.0
_SECONDS_PER_LEAF = 50e-6  # For the peers to describe their trees.
_GOODBYE_SECONDS = 0.4
_LOOK_INTERVAL = 0.005  # Departures do not wake this thread, so poll.
_KEEP_EARLY_SECONDS = 60.0

_Subject = tuple[str, int, int, int]  # Topic, context, key, and which use of that key.


@dataclass
class _Diagnosis:
    operation: Operation
    call: Call
    subject: _Subject
    deadline: float
    answers: dict[int, Any] = field(default_factory=dict)  # By world rank.
    only_warns: bool = False


class Diagnoses:
    def __init__(self, notices: Notices, groups: Callable[[], Iterable[Members]]) -> None:
        self._notices, self._groups = notices, groups
        for topic in ("call", "called", "answer"):
            notices.listeners[topic] = functools.partial(self._hear, topic)
        self._open: dict[int, _Diagnosis] = {}  # By number.
        self._count = 0
        # What ranks say unasked, perhaps before this one knows that it needs it. Oldest first.
        self._volunteered: dict[_Subject, tuple[float, dict[int, Any]]] = {}
        self._warn_after = _settings.warn_after()
        self._next_look = 0.0

    def _begin(self, operation: Operation, topic: str, deadline: float) -> _Diagnosis:
        call = operation.call()
        use = call.clock if topic == "call" else call.turn
        self._count += 1
        diagnosis = _Diagnosis(
            operation, call, (topic, operation.group._context, call.key, use), deadline
        )
        self._open[self._count] = diagnosis
        return diagnosis

    def _tell_members(self, diagnosis: _Diagnosis, **fields: Any) -> None:
        topic, *subject = diagnosis.subject
        for peer in diagnosis.operation.group._members:
            if peer != self._notices.rank:
                self._notices.tell(peer, topic, subject=subject, **fields)

    def diagnose(self, operation: Operation, now: float) -> None:
        outcome = operation.call().outcome
        if outcome == Outcome.SUCCESS:
            operation.take_over()
        elif outcome == Outcome.MISMATCH:
            outline = {} if operation.tree is None else trees.outline(operation.tree.nodes())
            patience = _ANSWER_SECONDS + len(outline) * _SECONDS_PER_LEAF
            diagnosis = self._begin(operation, "call", now + patience)
            call = diagnosis.call
            text = [f"{call.text}  {call.site}", call.misfit, outline]
            diagnosis.answers[self._notices.rank] = text
            self._tell_members(diagnosis, says=text)
        elif outcome == Outcome.TIMEOUT:
            self._ask_who_called(operation, now, only_warns=False)
            for peer in operation.group._members:
                self._notices.ping(peer)
        else:
            self._begin(operation, "goodbye", now + _GOODBYE_SECONDS)

    def _ask_who_called(self, operation: Operation, now: float, *, only_warns: bool) -> None:
        diagnosis = self._begin(operation, "called", now + _ANSWER_SECONDS)
        diagnosis.only_warns = only_warns
        has_come = diagnosis.answers[self._notices.rank] = not diagnosis.call.is_behind
        # A rank that has timed out may be gone before others ask, so its question is its answer.
        self._tell_members(
            diagnosis,
            number=self._count,
            says=None if only_warns else has_come,
            on_device=diagnosis.call.is_on_device,
        )

    def _hear(self, topic: str, peer: int, fields: dict[str, Any]) -> None:
        if topic == "answer":
            if (diagnosis := self._open.get(fields["number"])) is not None:
                diagnosis.answers[peer] = fields["has_called"]
            return
        context, key, use = fields["subject"]
        if fields["says"] is not None:
            subject = (topic, context, key, use)
            _, said = self._volunteered.setdefault(subject, (running_time(), {}))
            said[peer] = fields["says"]
        if topic == "called":
            has_called = self._notices.engine.has_called(context, key, use, fields["on_device"])
            self._notices.tell(peer, "answer", number=fields["number"], has_called=has_called)

    def advance(self, now: float) -> float:
        if now >= self._next_look:
            self._next_look = now + _settings.look_interval(self._warn_after)
            self._look_for_long_waits(now)
            while self._volunteered:
                oldest = next(iter(self._volunteered))
                if self._volunteered[oldest][0] > now - _KEEP_EARLY_SECONDS:
                    break
                del self._volunteered[oldest]
        if self._open:
            engine = self._notices.engine
            lost = {p for p in range(self._notices.size) if engine.is_lost(p)}
            self._notices.read()  # The last words of the lost.
            for number, diagnosis in list(self._open.items()):
                if self._settle(diagnosis, lost, overdue=now >= diagnosis.deadline):
                    del self._open[number]
                    self._volunteered.pop(diagnosis.subject, None)
        return min(self._next_look, now + _LOOK_INTERVAL if self._open else math.inf)

    def _look_for_long_waits(self, now: float) -> None:
        if not self._notices.engine.in_flight:
            return
        for group in self._groups():
            self._look_for_wrong_tags(group, now)
            for operation in group._unfinished([Kind.COLLECTIVE], 1):
                started = operation.call().started
                if running_time(started) >= self._warn_after and started > group._warned_until:
                    group._warned_until = time.monotonic_ns()
                    self._ask_who_called(operation, now, only_warns=True)

    def _look_for_wrong_tags(self, group: Members, now: float) -> None:
        """Only a message that stays queued counts: others are on their way to their receives."""
        seen_before, group._queued_since = group._queued_since, {}
        half = self._warn_after / 2
        for operation in group._unfinished([Kind.RECEIVE]):
            call = operation.call()
            if (age := running_time(call.started)) < half:
                break
            if call.started <= group._tags_warned_until or call.was_matched:
                continue
            queued = error_text.under_other_tags(group, call) if operation.is_awaited else []
            since = {number: seen_before.get(number, now) for _, _, number in queued}
            group._queued_since = {**group._queued_since, **since}
            old = [message for message in queued if now - since[message[2]] > half]
            if old and age >= self._warn_after:
                group._tags_warned_until = call.started
                waited = error_text.long_wait(group, call)
                _logger.warning("%s, while %s", waited, error_text.is_tag_wrong(old))

    def _settle(self, diagnosis: _Diagnosis, lost: set[int], *, overdue: bool) -> bool:
        """Ends the diagnosis if there is no more to wait for."""
        operation, call, topic = diagnosis.operation, diagnosis.call, diagnosis.subject[0]
        group: Members = operation.group
        if operation.is_done:
            return True
        if topic == "goodbye":
            if not overdue and group._presence(call.culprit)[0] == Presence.PRESENT:
                return False
            operation.finish()
            return True

        _, volunteered = self._volunteered.get(diagnosis.subject, (0, {}))
        heard = (
            diagnosis.answers | volunteered
            if call.is_on_device
            else volunteered | diagnosis.answers
        )
        if not overdue and any(p not in heard and p not in lost for p in group._members):
            return False
        answers = {m: heard[peer] for m, peer in enumerate(group._members) if peer in heard}
        if topic == "call":
            operation.finish(error=error_text.disagreement(group, call, answers))
            return True
        silent = [member for member in range(group.size) if member not in answers]
        all_have_come = call.was_matched and not call.is_on_device
        absent = [
            member
            for member, has_called in answers.items()
            if not (has_called or all_have_come or volunteered.get(group._members[member]))
        ]
        if not diagnosis.only_warns:
            group._note_missing(call, [*absent, *silent])
            operation.finish(error=error_text.collective_timeout(group, call, absent, silent))
        elif absent or silent:
            whom = error_text.whom_it_waits_for(call, absent, silent)
            _logger.warning("%s: %s", error_text.long_wait(group, call), whom)
        return True
