"""The vocabulary of operations, shared by Python and the compiled core."""

import enum
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypedDict

from aiocoll._arrays import dtypes
from aiocoll._arrays.dtypes import Array

if TYPE_CHECKING:
    from aiocoll._device.transfers import Uneven

MAX_NAME_BYTES = 1024
MAX_TAG = 2**62 - 1
NAMED_KEY = 1 << 63
ON_DEVICE = " on the device"

# An op type's place here is its code in the engine and in the history.
OP_TYPES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter", "reduce_scatter"),
    *("all_to_all", "scan", "barrier", "send", "recv"),
    *("all_gather_v", "gather_v", "scatter_v", "all_to_all_v", "send_object", "recv_object"),
    *("broadcast_object", "all_gather_object", "gather_object", "scatter_object"),
    *("split", "new_group", "shrink", "close", "sendrecv", "empty"),
)
SENDS = ("send", "send_object")
RECEIVES = ("recv", "recv_object", "sendrecv")  # The other half of a sendrecv is a "send".


class ReduceOp(enum.StrEnum):
    """How a reduction combines values. Its lower-case name does as well."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"
    PROD = "prod"
    AVG = "avg"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


class AnySource(enum.Enum):
    """Not an integer, so that no arithmetic on ranks arrives at it by accident."""

    ANY = "any"

    def __repr__(self) -> str:
        return "aiocoll.ANY"


ANY: Final = AnySource.ANY


class MessageOptions(TypedDict, total=False):
    sync_op: bool | None
    use_calc_stream: bool
    timeout: float | None
    stream: Any


class CollectiveOptions(MessageOptions, total=False):
    name: str | None


# The next three mirror engine.h.
Kind = enum.IntEnum("Kind", "COLLECTIVE SEND RECEIVE CLOSE MANUAL", start=0)
Presence = enum.IntEnum("Presence", "PRESENT LEAVING LEFT FAILED LOST", start=0)
Outcome = enum.IntEnum(
    "Outcome",
    "SUCCESS MISMATCH TIMEOUT TOO_LATE BROKEN PEER_GONE ALL_GONE CLOSED WITHDRAWN NO_MEMORY",
    start=0,
)


class Request(NamedTuple):
    """A collective that Python describes. The plan numbers the inputs first, then the outputs."""

    signature: str  # What the ranks must agree on.
    root: int | None
    inputs: Sequence[Array]
    outputs: Sequence[Array | None]  # None: the sender decides the size.
    plan: bytes
    finish: Callable[[list[memoryview]], Any]  # From what arrived for each None, the result.
    on_device: "Uneven | None" = None  # The data, if all the above only exchanges its sizes.


@dataclass(frozen=True)
class Call:
    """What is known of one operation. Times are nanoseconds on the monotonic clock."""

    op_type: str
    subject: Array | str | None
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
    partner: int | None = None  # `peer`, or the source that an any-source receive has matched.

    @property
    def is_message(self) -> bool:
        return self.op_type in SENDS or self.op_type in RECEIVES

    @property
    def tag(self) -> int:
        return self.key & MAX_TAG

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
            place = ON_DEVICE if getattr(self.subject, "on_device", False) else ""
            shape = list(self.subject.shape)
            arguments.append(f"{dtypes.name_of(self.subject.dtype)}{shape}{place}")
        if self.reduce_op is not None:
            arguments.append(self.reduce_op.value)
        if self.peer is not None or self.op_type in RECEIVES:
            is_target = self.op_type in SENDS or self.op_type.startswith(("reduce", "gather"))
            role = "dst" if is_target else "src"
            arguments.append(f"{role}={'ANY' if self.peer is None else self.peer}")
        if self.is_message and self.tag:
            arguments.append(f"tag={self.tag}")
        if self.name is not None:
            arguments.append(f"name={self.name!r}")
        return f"{self.op_type}({', '.join(filter(None, arguments))})"

    def __str__(self) -> str:
        return f"{self.text} at {self.site}"
