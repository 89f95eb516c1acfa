"""What is known of one operation, for errors, warnings and traces."""

import enum
import os
from dataclasses import dataclass
from typing import NamedTuple

from aiocoll._arrays import Descriptor, dtypes
from aiocoll._optypes import ANY, AnySource, Data, Kind, OpType, ReduceOp, tag_in

ON_DEVICE = " on the device"

# These mirror engine.h, task.h and offload.h.
Presence = enum.IntEnum("Presence", "PRESENT LEAVING LEFT FAILED LOST", start=0)
Outcome = enum.IntEnum(
    "Outcome",
    "SUCCESS MISMATCH TIMEOUT TOO_LATE BROKEN PEER_GONE ALL_GONE CLOSED WITHDRAWN NO_MEMORY "
    "FAULT UNUSABLE ABORTED AT_LIMIT",
    start=0,
)
Communicator = enum.IntEnum("Communicator", "NONE COLLECTIVES UNCHECKED MESSAGES PAIRS", start=-1)
CommandKind = enum.IntEnum(
    "CommandKind",
    "CALL_BACK COPY GROUP_START GROUP_END SEND RECEIVE ALL_REDUCE REDUCE REDUCE_SCATTER ALL_GATHER "
    "BROADCAST",
    start=0,
)


class Command(NamedTuple):
    kind: int
    source: int = 0
    target: int = 0
    count: int = 0  # type: ignore[assignment]  # It hides tuple.count.
    datatype: int = 0
    reduction: int = 0
    peer: int = 0


@dataclass(frozen=True)
class Envelope:
    """What `ProcessGroup.probe` tells of a message.

    Attributes:
        source: The rank that sent it.
        tag: That of the send.
        shape: That of its array; None for an object or a tree.
        dtype: Likewise.
    """

    __module__ = "aiocoll"

    source: int
    tag: int
    shape: tuple[int, ...] | None
    dtype: dtypes.Dtype | None


@dataclass(frozen=True)
class Call:
    """Times are nanoseconds on the monotonic clock."""

    op_type: OpType
    subject: Descriptor | str | None
    reduce_op: ReduceOp | None
    peer: int | None
    name: str | None
    key: int
    file: str
    line: int
    started: int
    outcome: int = Outcome.SUCCESS
    culprit: int = -1
    clock: int = 0
    turn: int = 0
    was_matched: bool = False
    found_dtype: int = 0
    found_bytes: int = 0
    matched_at: int = 0
    finished_at: int = 0
    misfit: str = ""  # How a part or a tree that was sent here does not fit this rank's `out`.
    partner: int | None = None  # `peer`, or the source that an any-source receive has matched.
    is_on_device: bool = False  # And matched, so that the device has had its part in it.
    is_behind: bool = False  # The calculation stream has not reached it.
    communicator: int = Communicator.NONE
    is_aborted: bool = False  # That communicator is.

    @property
    def is_message(self) -> bool:
        return self.op_type.is_message

    @property
    def tag(self) -> int | AnySource:
        return tag_in(self.key)

    @property
    def site(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        """Such as "all_reduce(float32[1024], sum)"."""
        arguments = []
        if isinstance(self.subject, str):
            arguments.append(self.subject)
        elif self.subject is not None:
            axes = [*map(str, self.subject.shape)]
            if self.op_type.data is Data.UNEVEN:  # Only what the ranks must agree on.
                axes = ["*"] if self.op_type.deals else ["*", *axes[1:]]
            place = ON_DEVICE if self.subject.on_device else ""
            if self.subject.unit is not None:
                place = f" in {self.subject.unit.name}{place}"
            arguments.append(f"{dtypes.name_of(self.subject.dtype)}[{', '.join(axes)}]{place}")
        if self.reduce_op is not None:
            arguments.append(self.reduce_op.value)
        if self.peer is not None or self.op_type.kind is Kind.RECEIVE:
            arguments.append(f"{self.op_type.root}={'ANY' if self.peer is None else self.peer}")
        if self.is_message and self.tag:
            arguments.append(f"tag={'ANY' if self.tag is ANY else self.tag}")
        if self.name is not None:
            arguments.append(f"name={self.name!r}")
        return f"{self.op_type.name}({', '.join(filter(None, arguments))})"

    def __str__(self) -> str:
        return f"{self.text} at {self.site}"
