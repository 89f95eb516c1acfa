"""The text of errors and warnings. Each names the operation, the ranks and what to do next."""

import json
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aiocoll._arrays import Descriptor, dtypes, trees
from aiocoll._core.call import ON_DEVICE, Call, Outcome, Presence
from aiocoll._core.native import MAX_OPERATIONS, running_time, unreceived
from aiocoll._errors import (
    CommunicationError,
    GroupClosedError,
    MismatchError,
    OperationTimeout,
    PeerFailedError,
    name_ranks,
)
from aiocoll._faults.members import Members
from aiocoll._optypes import ANY, Kind

_LONGEST_TRACEBACK = 16_000
_ABORTED = "Its NCCL communicator is aborted: make a new group with shrink()."


class Goodbye(NamedTuple):
    """What an aborting rank tells its peers."""

    text: str
    causes: Sequence[int] = ()  # The world ranks whose failure led to this one.
    awaited: Sequence[int] = ()  # Or those that it gave up waiting for.

    def encode(self) -> bytes:
        return json.dumps(self).encode()


def goodbye_for(error: BaseException | None) -> Goodbye:
    if error is None:
        return Goodbye("called abort()")
    if isinstance(error, SystemExit):
        return Goodbye(f"exited with sys.exit({error.code!r})")
    text = "".join(traceback.format_exception(error)).rstrip()
    if len(text) > _LONGEST_TRACEBACK:
        text = f"{text[: _LONGEST_TRACEBACK // 2]}\n[...]\n{text[-_LONGEST_TRACEBACK // 2 :]}"
    quoted = "\n".join(f"  | {line}" for line in text.splitlines())
    causes = error._world_ranks if isinstance(error, PeerFailedError) else ()
    awaited = error._world_ranks if isinstance(error, OperationTimeout) else ()
    return Goodbye(f"raised {type(error).__name__}:\n{quoted}", causes, awaited)


def _departure(group: Members, member: int) -> Goodbye:
    presence, reason = group._presence(member)
    if reason:
        try:
            return Goodbye(*json.loads(reason))
        except (ValueError, TypeError):
            return Goodbye("left with a goodbye that was damaged on its way.")
    if presence in (Presence.LEAVING, Presence.LEFT):
        return Goodbye("closed the group, or reached the end of its program.")
    cause = "it was killed, crashed or called os._exit"
    if group._is_over_network(member):
        cause += ", or its host has been out of reach for AIOCOLL_HOST_TIMEOUT"
    return Goodbye(f"died without a goodbye: {cause}.")


def in_group(group: Members, call: Call) -> str:
    return f"{call} on rank {group.rank} of {group._title}"


def _name_world_ranks(group: Members, peers: Sequence[int]) -> str:
    if all(peer in group._members for peer in peers):
        return name_ranks(map(group._members.index, peers))
    return f"world {name_ranks(peers)}"


def _what_lay_behind(group: Members, member: int) -> str:
    """Logs and clients often get only an error's first line, so it must not blame a victim."""
    goodbye, own = _departure(group, member), group._members[group.rank]
    if goodbye.causes:
        return f", which failed because of {_name_world_ranks(group, goodbye.causes)}"
    # This rank may have been missing only because it was held up by the same one.
    if awaited := [peer for peer in goodbye.awaited if peer != own] or goodbye.awaited:
        return f", which timed out waiting for {_name_world_ranks(group, awaited)}"
    return ""


def peer_failure(group: Members, call: Call) -> PeerFailedError:
    blamed = [call.culprit]
    if call.outcome == Outcome.ALL_GONE:
        blamed = [member for member in range(group.size) if member != group.rank]
        return PeerFailedError(
            f"{in_group(group, call)} failed: no message can come, because "
            f"{name_ranks(blamed)} closed the group or failed",
            ranks=blamed,
        )
    quoted = blamed
    if not call.is_message:  # Ranks that left because of a failure are not its cause.
        causes = [m for m in group.failed_ranks if not _departure(group, m).causes]
        # The first cause's own goodbye may still be on its way.
        reported = _departure(group, call.culprit).causes
        hearsay = [m for m, peer in enumerate(group._members) if peer in reported]
        quoted = causes or blamed
        blamed = causes or [m for m in hearsay if m != group.rank] or blamed
    behind = {_what_lay_behind(group, member) for member in blamed}
    needed = name_ranks(blamed) + (behind.pop() if len(behind) == 1 else "")
    lines = [f"{in_group(group, call)} failed, because it needs {needed}."]
    lines += [f"Rank {member} {_departure(group, member).text}" for member in quoted[:3]]
    lines.append("Messages between live ranks still work. For collectives, use shrink().")
    error = PeerFailedError("\n".join(lines), ranks=blamed)
    error._world_ranks = [group._members[member] for member in blamed]
    return error


def too_few(group: Members, call: Call, left: Sequence[int], least: int) -> PeerFailedError:
    """`left` has world ranks."""
    gone = [member for member, peer in enumerate(group._members) if peer not in left]
    why = f", without {name_ranks(gone)}" if gone else ""
    error = PeerFailedError(
        f"{in_group(group, call)} failed: min_size is {least}, but {len(left)} would go on{why}. "
        "Others may have gone on where this rank cannot reach them",
        ranks=gone,
    )
    error._world_ranks = [group._members[member] for member in gone]
    return error


def _listing(texts: Mapping[int, str]) -> list[str]:
    """A line for each of the texts that the ranks have."""
    ranks_by_text: dict[str, list[int]] = {}
    for member, text in sorted(texts.items()):
        ranks_by_text.setdefault(text, []).append(member)
    labels = {text: f"{name_ranks(ranks)}:" for text, ranks in ranks_by_text.items()}
    width = max(map(len, labels.values()))
    return [f"  {label:{width}} {text}" for text, label in labels.items()]


def _tree_difference(outlines: Mapping[int, Mapping[str, str]]) -> list[str]:
    if (path := trees.first_difference([*map(outlines.__getitem__, sorted(outlines))])) is None:
        return []
    found = {member: outline.get(path, "nothing") for member, outline in outlines.items()}
    return [f"The trees first differ at {path}:", *_listing(found)]


def disagreement(group: Members, call: Call, calls: Mapping[int, Sequence[Any]]) -> MismatchError:
    """`calls` has each rank's call, how the parts that it was sent do not fit its `out`, and the
    outline of its tree."""
    listing = _listing({m: calls.get(m, ["(did not say)"])[0] for m in range(group.size)})
    which = f"collective {call.key if call.name is None else repr(call.name)}"
    advice = "No array was changed."
    misfits = [misfit for _, (_, misfit, _) in sorted(calls.items()) if misfit][:3]
    misfits += _tree_difference({m: outline for m, (_, _, outline) in calls.items() if outline})
    if call.name is None and not misfits:
        advice += " If several tasks share this group, give each collective a name=."
    lines = [f"ranks disagree on {which} of {group._title}", *listing, *misfits, advice]
    return MismatchError("\n".join(lines))


def _misfit(group: Members, call: Call) -> MismatchError:
    name = dtypes.name_from_code(call.found_dtype)
    message = f"{call.found_bytes} bytes of {name or 'another dtype'}"
    if call.found_dtype == dtypes.OBJECT_CODE:
        message = "an object, for recv_object"
    elif dtypes.is_tree(call.found_dtype):
        message = f"a tree{call.misfit}"
    elif dtypes.has_unit(call.found_dtype):
        message = f"{call.found_bytes} bytes with a unit. Their dtypes, units or sizes differ"
    elif (count := dtypes.count_from_code(call.found_dtype)) is not None:
        message = f"{name or 'another dtype'}[{count}]{ON_DEVICE}"
    elif isinstance(call.subject, Descriptor) and name == dtypes.name_of(call.subject.dtype):
        itemsize = dtypes.describe(call.subject.dtype).itemsize
        message = f"{name}[{call.found_bytes // itemsize}]"
    elif name in np.sctypeDict and np.dtype(name).itemsize:
        message = f"{name}[{call.found_bytes // np.dtype(name).itemsize}]"
    if getattr(call.subject, "on_device", False) and not message.endswith(ON_DEVICE):
        message += " on the host"
    return MismatchError(
        f"{in_group(group, call)} does not fit the message from rank {call.culprit}, which is "
        f"{message}. No array was changed, and the message stays queued for a receive that fits"
    )


def timeout(group: Members, message: str, missing: Sequence[int]) -> OperationTimeout:
    error = OperationTimeout(message, missing=missing)
    error._world_ranks = [group._members[member] for member in missing]
    return error


def _after_timeout(call: Call) -> str:
    if call.is_aborted:
        return _ABORTED
    if call.is_on_device:
        return "Only this operation has failed."
    if call.name is not None:
        return "Only this use of the name has failed."
    return "Later collectives on this group will fail: make a new one with shrink()."


def whom_it_waits_for(call: Call, absent: Sequence[int], silent: Sequence[int]) -> str:
    lack = "had not reached it" if call.is_on_device else "had not called it"
    findings = [f"{name_ranks(absent)} {lack}"] if absent else []
    findings += [f"{name_ranks(silent)} did not answer (stopped, or stuck?)"] if silent else []
    if call.is_on_device and not findings:
        return "every rank is ready for it, so an earlier operation or NCCL is stuck"
    return ", and ".join(findings) or "every rank has called it by now"


def collective_timeout(
    group: Members, call: Call, absent: Sequence[int], silent: Sequence[int]
) -> OperationTimeout:
    whose = "" if call.culprit == group.rank else f" (rank {call.culprit} gave up first)"
    where = ON_DEVICE if call.is_on_device else ""
    finding = whom_it_waits_for(call, absent, silent)
    message = f"{in_group(group, call)} timed out{where}{whose}: {finding}"
    return timeout(group, f"{message}. {_after_timeout(call)}", [*absent, *silent])


def _partners(group: Members, call: Call) -> list[int]:
    if call.peer is not None:
        return [call.peer]
    return [member for member in range(group.size) if member != group.rank] or [group.rank]


def name_messages(messages: Sequence[Sequence[int]]) -> str:
    """Such as "from rank 0 under tag 11", of what `unreceived` gives."""
    named = [f"from rank {source} under tag {tag}" for source, tag, _ in messages[:5]]
    return ", ".join(named) + ", and more" * (len(messages) > len(named))


def under_other_tags(group: Members, call: Call) -> list[tuple[int, int, int]]:
    if call.op_type.kind is not Kind.RECEIVE or call.tag is ANY:
        return []
    return [message for message in unreceived(group, call.peer) if message[1] != call.tag]


def is_tag_wrong(messages: Sequence[Sequence[int]]) -> str:
    return f"a message {name_messages(messages)} lies queued. Is the tag right?"


def _queued_elsewhere(group: Members, call: Call) -> str:
    messages = under_other_tags(group, call)
    return f". But {is_tag_wrong(messages)}" if messages else ""


def long_wait(group: Members, call: Call) -> str:
    seconds = running_time(call.started)
    return f"rank {group.rank} of {group._title} has waited {seconds:.0f} s in {call}"


def deadlock(group: Members, call: Call, ranks: Sequence[int], listing: str) -> str:
    who = "wait for each other" if len(ranks) > 1 else "waits for itself"
    after = _after_timeout(call).rstrip(".")
    if call.is_message:
        after = "It is withdrawn. Use sendrecv, or start a send before you wait for a receive"
    return (
        f"{in_group(group, call)} can never finish, because world {name_ranks(ranks)} {who}:\n"
        f"{listing}\n{after}{_queued_elsewhere(group, call) or '.'}"
    )


def _message_timeout(group: Members, call: Call) -> OperationTimeout:
    missing = _partners(group, call)
    if call.is_aborted:
        missing = missing if call.partner is None else [call.partner]
        what = f"its transfer with {name_ranks(missing)} was stuck on the device. {_ABORTED}"
    elif call.op_type.kind is Kind.RECEIVE:
        what = f"no whole message came from {name_ranks(missing)}. The receive is withdrawn"
        what += _queued_elsewhere(group, call)
    else:
        what = f"{name_ranks(missing)} did not receive it. The message is withdrawn"
    return timeout(group, f"{in_group(group, call)} timed out: {what}", missing)


def wait_timeout(group: Members, call: Call, seconds: float) -> OperationTimeout:
    return timeout(
        group,
        f"{in_group(group, call)} has not finished after a wait of {seconds:g} s. It goes on, "
        "and may be waited for again",
        _partners(group, call) if call.is_message else [],
    )


def why_aborted(group: Members, call: Call) -> str:
    match call.outcome:
        case Outcome.FAULT:
            return f"the device of rank {call.culprit} reported {group._fault_of(call.culprit)}"
        case Outcome.UNUSABLE:
            return group._fault_of(call.culprit)
        case Outcome.PEER_GONE:
            return f"rank {call.culprit} failed or left"
    return "an operation timed out on the device"


def _fault(group: Members, call: Call) -> Exception:
    # An error from NCCL may be only the effect of a death.
    failed = [m for m in group.failed_ranks if not call.is_message or m == call.partner]
    if failed and call.is_aborted:
        return peer_failure(group, replace(call, outcome=Outcome.PEER_GONE, culprit=failed[0]))
    advice = f". {_ABORTED}" if call.is_aborted else ""
    return CommunicationError(f"{in_group(group, call)} failed: {why_aborted(group, call)}{advice}")


def explain(group: Members, call: Call) -> Exception:
    """For the outcomes that need no question put to other ranks."""
    subject = in_group(group, call)
    match call.outcome:
        case Outcome.PEER_GONE | Outcome.ALL_GONE:
            return peer_failure(group, call)
        case Outcome.MISMATCH:
            return _misfit(group, call)
        case Outcome.TIMEOUT:
            return _message_timeout(group, call)
        case Outcome.TOO_LATE:
            group._note_missing(call, [group.rank])
            return timeout(
                group,
                f"{subject} came too late: rank {call.culprit} had already timed out waiting for "
                f"it. {_after_timeout(call)}",
                [group.rank],
            )
        case Outcome.BROKEN:
            missing = group._last_missing
            waiting = f" waiting for {name_ranks(missing)}" if missing else ""
            return timeout(
                group,
                f"{subject} cannot run: an earlier collective timed out{waiting}, which left the "
                "ranks out of step. Make a new group with shrink()",
                missing,
            )
        case Outcome.FAULT:
            return _fault(group, call)
        case Outcome.UNUSABLE:
            return CommunicationError(f"{subject} failed: {why_aborted(group, call)}")
        case Outcome.ABORTED:
            missing = _partners(group, call) if call.is_message else group._last_missing
            waiting = f", waiting for {name_ranks(missing)}" if missing else ""
            message = f"{subject} failed: {why_aborted(group, call)}{waiting}. {_ABORTED}"
            return timeout(group, message, missing)
        case Outcome.AT_LIMIT:
            return MismatchError(
                f"{subject} failed: rank {call.culprit} refused its call, because it has "
                f"{MAX_OPERATIONS} unfinished operations, which is the limit. No array was changed"
            )
        case Outcome.NO_MEMORY:
            return MemoryError(f"{subject} failed: rank {call.culprit} has no memory for the data")
    return GroupClosedError(f"{subject} did not finish: this rank closed or aborted the group")
