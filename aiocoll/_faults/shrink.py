"""Agrees on the survivors of a group, while more of them may die. It runs on the service thread.

Each rank says "here" to all, and then "follow" to its leader: the lowest member that it does not
suspect. A leader waits for every member that it does not suspect, and decides. Whoever has the
decision passes it to all, and takes it only from its own leader, so a new leader always learns of
a decision that a live rank has acted on, and repeats it.

A rank that was only slow may have been left out meanwhile, and decide otherwise. So each waits to
hear the decision of those that it counts in. All keep to the earliest deadline, so that none gives
up on a leader that is still waiting for its own.

A partition can cut a leader off just after it has decided, and its followers then decide again. So
only ranks that have repeated a decision count towards `min_size`. Each does that once, and so two
groups cannot both have a majority.
"""

import collections
import contextlib
import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from aiocoll._core.call import Outcome, Presence
from aiocoll._core.native import Operation, collectives_called, running_time
from aiocoll._errors import CommunicationError, OperationTimeout, name_ranks
from aiocoll._faults.error_text import too_few
from aiocoll._faults.members import Members
from aiocoll._faults.notices import Notices

_LOOK_INTERVAL = 0.005  # Departures do not wake this thread, so poll.
_ANSWER_SECONDS = 1.0  # For a rank that has said "here" to say the next thing.
_KEEP_SECONDS = 10.0  # What is heard of a group that is not open here: it may be about to be made.
_TIDY_INTERVAL = 0.5


@dataclass
class _Heard:
    """By world rank."""

    here: dict[int, float] = field(default_factory=dict)  # With its deadline.
    followers: dict[int, list[int]] = field(default_factory=dict)  # With those that it has lost.
    decisions: dict[int, tuple[int, list[int]]] = field(default_factory=dict)  # Leader, survivors.
    since: float = field(default_factory=running_time)


@dataclass
class _Attempt:
    operation: Operation
    heard: _Heard
    min_size: int
    leader: int | None = None
    leader_since: float = 0.0
    echo_deadline: float = math.inf  # For the others to repeat the decision.
    suspects: set[int] = field(default_factory=set)
    survivors: list[int] | None = None


@dataclass
class _Aborted:
    """A shrink that this rank has left, while others may still count it in."""

    group: Members
    undecided: set[int]  # World ranks.
    declined: set[int] = field(default_factory=set)  # Contexts.


def _new_context(group: Members, number: int, survivors: list[int]) -> int:
    seed = f"{group._context} {number} {survivors}".encode()
    return int.from_bytes(hashlib.blake2b(seed, digest_size=8).digest())


def _all_connected(candidates: list[int], lost: dict[int, list[int]]) -> list[int]:
    """A network may part two ranks that both reach the leader. Those with most losses go."""
    kept = list(candidates)
    while breaks := [(a, b) for a in kept for b in lost[a] if b in kept]:
        ends = collections.Counter(rank for pair in breaks for rank in pair)
        accused = collections.Counter(b for _, b in breaks)
        kept.remove(max(reversed(kept), key=lambda rank: (ends[rank], accused[rank])))
    return kept


class Shrinking:
    def __init__(
        self,
        notices: Notices,
        groups: Callable[[], Iterable[Members]],
        call_soon: Callable[[Callable[[], None]], None],
    ) -> None:
        """`call_soon` runs a function on the service thread."""
        self._notices, self._groups, self._call_soon = notices, groups, call_soon
        notices.listeners["shrink"] = lambda peer, fields: self._note(peer, **fields)
        # All by context, and by which of its shrinks it is.
        self._early: dict[tuple[int, int], _Heard] = {}
        self._attempts: dict[tuple[int, int], _Attempt] = {}
        self._aborted: dict[tuple[int, int], _Aborted] = {}
        self._next_tidy = 0.0

    def begin(self, operation: Operation, number: int, seconds: float, min_size: int) -> None:
        """On the caller's thread, so that peers hear of it before they hear of a later close."""
        group: Members = operation.group
        own = self._notices.rank

        def take_up() -> None:
            heard = self._early.pop((group._context, number), None) or _Heard()
            self._attempts[group._context, number] = _Attempt(operation, heard, min_size)
            group._shrinks_begun += 1
            self._say(group, number, [own], says="here", seconds=seconds)
            for peer in set(group._members) - heard.here.keys():
                self._notices.ping(peer)  # Early, so that no closing waits for a silent one.

        try:
            # After a failure, whatever collective this rank calls from now on fails.
            called = collectives_called(group) if group.failed_ranks else None
            others = set(group._members) - {own}
            self._say(group, number, others, says="here", seconds=seconds, called=called)
        finally:  # After Ctrl-C too, since some may have heard.
            self._call_soon(take_up)

    def _say(self, group: Members, number: int, peers: Any, **fields: Any) -> None:
        counted_in = fields["decision"][1] if "decision" in fields else ()
        for peer in peers:
            if peer == self._notices.rank:
                self._note(peer, group._context, number, **fields)
            elif (
                peer in counted_in or group._presence(group._members.index(peer))[0] < Presence.LEFT
            ):
                self._notices.tell(peer, "shrink", context=group._context, number=number, **fields)

    def _note(self, peer: int, context: int, number: int, says: str, **fields: Any) -> None:
        if (aborted := self._aborted.get((context, number))) is not None:
            if says == "decided":
                self._decline(aborted, number, peer, fields["decision"][1])
            return
        attempt = self._attempts.get((context, number))
        heard = attempt.heard if attempt else self._early.setdefault((context, number), _Heard())
        if says == "decided":
            heard.decisions[peer] = tuple(fields["decision"])
        elif says == "here":
            heard.here[peer] = running_time() + fields["seconds"]
            if attempt is None and fields.get("called") is not None:
                for group in (each for each in self._groups() if each._context == context):
                    group._end_grace(fields["called"])  # This rank may be waiting for that one.
        else:
            heard.followers[peer] = fields["lost"]

    def _decline(self, aborted: _Aborted, number: int, peer: int, survivors: list[int]) -> None:
        """This rank has aborted, and those that counted it in must not wait for it."""
        aborted.undecided.discard(peer)
        context = _new_context(aborted.group, number, survivors)
        if self._notices.rank in survivors and context not in aborted.declined:
            aborted.declined.add(context)
            with contextlib.suppress(CommunicationError):
                aborted.group._shrunk(context, survivors).abort()

    def advance(self, now: float) -> float:
        for (context, number), attempt in list(self._attempts.items()):
            if attempt.operation.is_done:
                del self._attempts[context, number]
                group: Members = attempt.operation.group
                others = set(group._members) - {self._notices.rank}
                aborted = self._aborted[context, number] = _Aborted(group, others)
                for peer, (_, survivors) in attempt.heard.decisions.items():
                    self._decline(aborted, number, peer, survivors)
            elif self._step(attempt, number, now):
                del self._attempts[context, number]
        if (self._aborted or self._early) and now >= self._next_tidy:
            self._next_tidy = now + _TIDY_INTERVAL
            self._tidy(now)
        return now + _LOOK_INTERVAL if self._attempts else math.inf

    def _tidy(self, now: float) -> None:
        for key, aborted in list(self._aborted.items()):
            group = aborted.group
            gone = {
                p for m, p in enumerate(group._members) if group._presence(m)[0] >= Presence.LEFT
            }
            self._notices.read()  # Second, so that it has the last words of the departed.
            if aborted.undecided <= gone:
                del self._aborted[key]
        begun = {group._context: group._shrinks_begun for group in self._groups()}
        for (context, number), heard in list(self._early.items()):
            if number < begun[context] if context in begun else now > heard.since + _KEEP_SECONDS:
                del self._early[context, number]

    def _step(self, attempt: _Attempt, number: int, now: float) -> bool:
        group: Members = attempt.operation.group
        presences = {peer: group._presence(rank)[0] for rank, peer in enumerate(group._members)}
        self._notices.read()  # Second, so that it has the last words of the departed.
        heard = attempt.heard
        gone = {
            peer
            for peer, presence in presences.items()
            # A rank that is closing still finishes a shrink that it had started.
            if presence > (Presence.LEAVING if peer in heard.here else Presence.PRESENT)
        }
        if attempt.survivors is None:
            attempt.suspects |= gone
            self._try_to_decide(attempt, number, gone, now)
        if (survivors := attempt.survivors) is None:
            return False
        for peer in heard.decisions.keys() & survivors:
            if self._notices.rank not in heard.decisions[peer][1]:
                survivors = heard.decisions[peer][1]
        unheard = set(survivors) - gone - heard.decisions.keys()
        sure = [p for p in survivors if p in heard.decisions and heard.decisions[p][1] == survivors]
        deadline = attempt.echo_deadline
        if len(sure) < attempt.min_size <= len(sure) + len(unheard):
            deadline = max(deadline, heard.here[self._notices.rank])
        if unheard and self._notices.rank in survivors and now < deadline:
            return False
        self._conclude(attempt, number, survivors, sure)
        return True

    def _try_to_decide(self, attempt: _Attempt, number: int, gone: set[int], now: float) -> None:
        group: Members = attempt.operation.group
        members, own, heard = group._members, self._notices.rank, attempt.heard
        deadline = min(heard.here[peer] for peer in (own, *heard.here.keys() - attempt.suspects))
        if now >= deadline:
            attempt.suspects.update(set(members) - heard.here.keys())
        # A leader must get to give up on others before its followers give up on it.
        allowance = _ANSWER_SECONDS * (1 if attempt.leader == own else 3)
        if attempt.leader is not None and now >= max(attempt.leader_since, deadline) + allowance:
            waited_for = [attempt.leader] if attempt.leader != own else members
            attempt.suspects.update(set(waited_for) - heard.followers.keys())
        attempt.suspects.discard(own)

        floor = 0 if attempt.leader is None else members.index(attempt.leader)
        leader = next(
            p for p in members[floor:] if p not in attempt.suspects or p in heard.decisions
        )
        if leader != attempt.leader:
            attempt.leader, attempt.leader_since = leader, now
            self._say(group, number, [leader], says="follow", lost=sorted(gone))

        if leader != own:
            decision = heard.decisions.get(leader)
        elif set(members) - attempt.suspects <= heard.followers.keys() | heard.decisions.keys():
            survivors = [p for p in members if p in heard.followers and p not in attempt.suspects]
            survivors = _all_connected(survivors, heard.followers)
            decision = max(heard.decisions.values(), default=(group.rank, survivors))
            decision = (max(group.rank, decision[0]), decision[1])
        else:
            decision = None
        if decision is not None:
            self._say(group, number, members, says="decided", decision=decision)
            attempt.survivors, attempt.echo_deadline = decision[1], now + _ANSWER_SECONDS

    def _conclude(
        self, attempt: _Attempt, number: int, survivors: list[int], sure: list[int]
    ) -> None:
        operation = attempt.operation
        group: Members = operation.group
        try:
            if self._notices.rank not in survivors:
                kept = name_ranks(map(group._members.index, survivors))
                lost = {group._members[member] for member in group.failed_ranks}
                why = "is cut off" if lost.intersection(survivors) else "came too late"
                raise OperationTimeout(
                    f"{operation.call()} on rank {group.rank} of {group._title} {why}: "
                    f"{kept} went on without this rank, which should now close the group",
                    missing=[group.rank],
                )
            for peer in set(group._members) - set(survivors):
                self._notices.ping(peer)
            new = group._shrunk(_new_context(group, number, survivors), survivors)
            if max(len(sure), 1) < attempt.min_size:
                error = too_few(group, operation.call(), sure, attempt.min_size)
                new._abort_for(error)  # Others may have a lower limit, or have heard more.
                raise error
            operation.finish(new)
            if operation.call().outcome != Outcome.SUCCESS:  # An abort came first, after all.
                new.abort()
        except CommunicationError as failure:
            operation.finish(error=failure)
