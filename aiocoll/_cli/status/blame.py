"""Works out, from the histories of a job's ranks, who waits for whom and where that ends."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from aiocoll._cli.status.reading import Job, Operation, Rank, Stage, State
from aiocoll._faults import cycles
from aiocoll._faults.members import WORLD_CONTEXT
from aiocoll._optypes import ANY_TAG_KEY, Kind

# Nanoseconds. A younger operation is part of a job's ordinary running, and blames nobody.
_LONG_WAIT = 250_000_000


@dataclass
class Wait(cycles.Need):
    operation: Operation

    @property
    def is_long(self) -> bool:
        return self.operation.age >= _LONG_WAIT


class Holder(NamedTuple):
    """A rank that others wait for, and that waits for nobody in turn."""

    rank: int
    holds_up: list[int]
    chain: list[int]  # The longest way by which a rank comes to wait for it, ending with it.


class Findings(NamedTuple):
    waits: dict[int, list[Wait]]  # By rank, oldest first.
    holders: list[Holder]
    deadlocks: list[list[int]]  # Each rank waits for the next, and the last for the first.


class _Calls:
    """What one rank's history says that it has called."""

    def __init__(self, rank: Rank) -> None:
        self.latest: dict[int, int] = defaultdict(int)  # Unnamed collective, by context.
        self.unchecked: dict[int, int] = defaultdict(int)  # The same, of those that skip matching.
        for operation in (*rank.finished, *rank.unfinished):
            context = operation.context
            self.unchecked[context] = max(self.unchecked[context], operation.unchecked_number)
            self.latest[context] = max(self.latest[context], operation.number or 0)
        self.open = Counter((op.context, op.key) for op in rank.unfinished if not op.is_message)
        self.messages = {
            (op.context, key, op.op_type.kind is Kind.SEND, op.peer)
            for op in rank.unfinished
            if op.is_message
            for key in (op.key, ANY_TAG_KEY if op.op_type.kind is Kind.SEND else op.key)
        }

    def answer(self, operation: Operation, caller: int, use: int) -> bool:
        """Whether it has made the call that `operation`, of group rank `caller`, needs."""
        context, key = operation.context, operation.key
        if operation.unchecked_number:
            return self.unchecked[context] >= operation.unchecked_number
        if operation.stage != Stage.PENDING:
            return True
        if operation.op_type.kind is Kind.RECEIVE:
            return (context, key, True, caller) in self.messages
        if operation.op_type.kind is Kind.SEND:
            return any(
                (context, wanted, False, peer) in self.messages
                for wanted in (key, ANY_TAG_KEY)
                for peer in (caller, None)
            )
        if operation.number is not None:
            return self.latest[context] >= operation.number
        return self.open[context, key] > use


class _Waits:
    def __init__(self, job: Job) -> None:
        self._ranks = job.ranks
        self._calls = [_Calls(rank) for rank in job.ranks]
        self._world_rank = {
            (context, group.rank): rank.rank
            for rank in job.ranks
            for context, group in rank.groups.items()
        }
        self._world_rank.update({(WORLD_CONTEXT, rank.rank): rank.rank for rank in job.ranks})

    def of(self, rank: Rank) -> Iterator[Wait]:
        uses: Counter[tuple[int, int]] = Counter()  # Uses of one name match in order.
        for operation in rank.unfinished:
            wait = Wait(operation)
            if operation.context in rank.groups and operation.stage != Stage.DIAGNOSING:
                self._blame(wait, rank, uses[operation.context, operation.key])
            uses[operation.context, operation.key] += 1
            yield wait

    def _blame(self, wait: Wait, rank: Rank, use: int) -> None:
        operation = wait.operation
        group = rank.groups[operation.context]
        members = [member for member in range(group.size) if member != group.rank]
        if operation.is_message and operation.peer is not None:
            members = [operation.peer]
        wait.needs_one = operation.op_type.kind is Kind.RECEIVE and operation.peer is None
        gone_is_excused = wait.needs_one or operation.op_type.name == "shrink"

        certain, possible, unplaced = [], [], []
        for member in members:
            if (number := self._world_rank.get((operation.context, member))) is None:
                unplaced.append(member)
                continue
            other = self._ranks[number]
            if other.state == State.GONE and gone_is_excused:
                continue
            if other.state in (State.STOPPED, State.GONE):  # Having called is not enough.
                certain.append(number)
            elif other.state == State.NOT_VISIBLE:
                possible.append(number)
            elif not self._calls[number].answer(operation, group.rank, use):
                (possible if other.is_overflowing else certain).append(number)
        if certain and not wait.needs_one:
            wait.ranks = sorted(certain)
        else:
            wait.ranks, wait.unplaced = sorted(certain + possible), unplaced


def _holders(edges: Mapping[int, set[int]]) -> Iterator[Holder]:
    waiters = cycles.reverse(edges)
    for end in sorted(waiters.keys() - edges.keys()):
        reached = cycles.search(end, waiters)
        yield Holder(end, sorted(reached), cycles.way_back(next(reversed(reached)), end, reached))


def examine(job: Job) -> Findings:
    finder = _Waits(job)
    waits = {rank.rank: list(finder.of(rank)) for rank in job.ranks}
    blocking = {}
    for rank in job.ranks:
        long = [wait for wait in waits[rank.rank] if wait.is_long and (wait.ranks or wait.unplaced)]
        # A stopped rank would not go on even if it got what it waits for.
        if long and rank.state not in (State.STOPPED, State.GONE):
            blocking[rank.rank] = long
    # A rank that computes beside its unfinished operations is what the rest of its cycle awaits.
    for number in cycles.on_cycles(cycles.edges_of(blocking)):
        if job.ranks[number].state == State.RUNNING:
            del blocking[number]

    edges, stuck = cycles.edges_of(blocking), cycles.deadlocked(blocking)
    deadlocks = cycles.knots({rank: edges[rank] & stuck for rank in stuck})
    return Findings(waits, list(_holders(edges)), list(deadlocks))
