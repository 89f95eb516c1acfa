"""The report of `aiocoll status`, as text and as JSON."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from aiocoll._cli.status.blame import Findings, Holder, Wait
from aiocoll._cli.status.reading import Job, Operation, Rank, Stage, State
from aiocoll._cli.text import counted, duration
from aiocoll._errors import name_ranks
from aiocoll._faults.members import WORLD_CONTEXT

FORMAT_VERSION = 1
_WAITS_SHOWN = 5
_REASONS = {
    State.RUNNING: "running: computing, or stuck in a loop",
    State.SLEEPING: "sleeping, or blocked on something other than a rank",
    State.STOPPED: "stopped by a signal or a debugger",
    State.GONE: "gone: killed, exited, or closed its groups",
    State.NOT_VISIBLE: "not visible here: on another host, or gone",
}


def _group_label(rank: Rank, operation: Operation) -> str | None:
    group = rank.groups.get(operation.context)
    return group.label if group else "world" if operation.context == WORLD_CONTEXT else None


def _describe(rank: Rank, operation: Operation) -> str:
    label = _group_label(rank, operation)
    group = "a closed group" if label is None else f'group "{label}"'
    place = "in" if operation.number is None else f"collective {operation.number} of"
    return f"{operation.text}, {place} {group}"


def _at(operation: Operation) -> str:
    return f" at {operation.site}" if operation.site else ""


def _whom(wait: Wait) -> str:
    names = [name_ranks(wait.ranks)] if wait.ranks else []
    if wait.unplaced:
        names.append(f"the group's {name_ranks(wait.unplaced)} (not visible)")
    if wait.operation.stage == Stage.DIAGNOSING:
        return "has failed, and is finding out why"
    if not names:
        return "transferring" if wait.operation.stage == Stage.MATCHED else "no rank is missing"
    has_choice = wait.needs_one and len(wait.ranks) + len(wait.unplaced) > 1
    return f"needs {'any of ' * has_choice}{' and '.join(names)}"


def _last(operations: list[Operation], count: int) -> list[Operation]:
    return operations[::-1][:count]


def _rank_lines(rank: Rank, waits: list[Wait], recent: int) -> Iterator[str]:
    where = "" if rank.address is None else f", tcp at {rank.address}"
    yield f"  rank {rank.rank}, pid {rank.pid}{where}: {rank.state}"
    for wait in waits[:_WAITS_SHOWN]:
        what = _describe(rank, wait.operation)
        since = f"{_at(wait.operation)} for {duration(wait.operation.age)}"
        yield f"    waiting{since}: {what}: {_whom(wait)}"
    if len(waits) > _WAITS_SHOWN:
        unrecorded = ", and perhaps others that its history has no room for" * rank.is_overflowing
        yield f"    waiting: {len(waits) - _WAITS_SHOWN:,} more{unrecorded}"
    for operation in _last(rank.finished, recent):
        ending = operation.outcome.name.lower().replace("_", " ") if operation.outcome else ""
        yield (
            f"    {f'failed ({ending})' if ending else 'finished'}: {_describe(rank, operation)}, "
            f"started{_at(operation)} {duration(operation.age)} ago"
        )


def _chain(ranks: list[int]) -> str:
    return f"rank {ranks[0]} waits for " + ", which waits for ".join(f"rank {r}" for r in ranks[1:])


def _verdict_lines(job: Job, findings: Findings) -> Iterator[str]:
    for cycle in findings.deadlocks:
        yield f"  Deadlock: {_chain([*cycle, cycle[0]])}."
    alike: dict[tuple[State, tuple[int, ...]], list[Holder]] = defaultdict(list)
    for holder in findings.holders:
        alike[job.ranks[holder.rank].state, tuple(holder.holds_up)].append(holder)
    for (state, held_up), holders in alike.items():
        who = name_ranks(holder.rank for holder in holders)
        yield f"  Holding up {name_ranks(held_up)}: {who} ({_REASONS[state]})."
        if len(holders[0].chain) > 2:
            yield f"    {_chain(holders[0].chain)}"
    if not findings.deadlocks and not findings.holders:
        is_waiting = any(w.is_long for waits in findings.waits.values() for w in waits)
        yield f"  No rank {'can be seen to hold' if is_waiting else 'is holding'} the others up."


def job_lines(job: Job, findings: Findings, recent: int) -> Iterator[str]:
    programs = ", ".join(dict.fromkeys(rank.program for rank in job.ranks if rank.program))
    yield f"job {job.world}: {programs or 'python'}, {counted(len(job.ranks), 'rank')}"
    for rank in job.ranks:
        if rank.pid is not None:
            yield from _rank_lines(rank, findings.waits[rank.rank], recent)
    for state in (State.GONE, State.NOT_VISIBLE):
        if unseen := [rank.rank for rank in job.ranks if rank.pid is None and rank.state == state]:
            yield f"  {name_ranks(unseen)}: {_REASONS[state]}"
    yield from _verdict_lines(job, findings)


def job_document(job: Job, findings: Findings, recent: int) -> dict[str, Any]:
    def described(rank: Rank, operation: Operation) -> dict[str, Any]:
        return {
            "verb": operation.op_type.name,
            "call": operation.text,
            "site": operation.site,
            "group": _group_label(rank, operation),
            "number": operation.number,
            "name": operation.name,
            "age_s": operation.age / 1e9,
        }

    ranks = [
        {
            "rank": rank.rank,
            "pid": rank.pid,
            "program": rank.program or None,
            "transports": rank.transports,
            "address": rank.address,
            "state": rank.state,
            "overflowing": rank.is_overflowing,
            "waiting": [
                described(rank, wait.operation)
                | {
                    "stage": wait.operation.stage.name.lower(),
                    "needs": wait.ranks,
                    "needs_group_ranks": wait.unplaced,
                    "needs_only_one": wait.needs_one,
                }
                for wait in findings.waits[rank.rank]
            ],
            "recent": [
                described(rank, operation) | {"outcome": operation.outcome.name.lower()}
                for operation in _last(rank.finished, recent)
                if operation.outcome is not None
            ],
        }
        for rank in job.ranks
    ]
    return {
        "world": job.world,
        "ranks": ranks,
        "holders": [holder._asdict() for holder in findings.holders],
        "deadlocks": findings.deadlocks,
    }
