"""The one table of operations, and the words that their arguments use."""

import enum
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import Any, Final, TypedDict

MAX_NAME_BYTES = 1024
MAX_TAG = 2**62 - 1
NAMED_KEY = 1 << 63
UNCHECKED_KEY = 1 << 61
ANY_TAG_KEY = UNCHECKED_KEY - 1

Kind = enum.IntEnum("Kind", "COLLECTIVE SEND RECEIVE CLOSE MANUAL", start=0)  # As in engine.h.
# DENSE: every rank knows every size. Otherwise only the sender does.
Data = enum.IntEnum("Data", "DENSE UNEVEN OBJECTS", start=0)


@dataclass(frozen=True)
class OpType:
    name: str
    # The method's own. Those after the star are by keyword only, and "?" may be left out.
    parameters: str
    kind: Kind = Kind.COLLECTIVE
    data: Data = Data.DENSE
    pattern: str = ""  # The dense collective that moves data as it does.
    in_place: bool = False  # Without `out`, the result replaces `x`.
    deals: bool = False  # The input has a part for each rank.
    gathers: bool = False  # The output has a part from each rank.

    @property
    def reduces(self) -> bool:
        return "op?" in self.parameters.split()

    @property
    def folds(self) -> bool:
        """Whether it reduces objects, by a function."""
        return "fn" in self.parameters.split()

    @property
    def root(self) -> str:
        """What a collective calls its root, or a message its peer: "src", "dst" or nothing."""
        if self.kind is Kind.RECEIVE:
            return "src"
        return next((word for word in self.parameters.split() if word in ("src", "dst")), "")

    @property
    def is_message(self) -> bool:
        return self.kind in (Kind.SEND, Kind.RECEIVE)

    def sources(self, rank: int, size: int, root: int) -> range:
        """The ranks whose data this rank's output takes."""
        if self.folds:  # So that every rank learns whether the function raises.
            return range(size)
        if self.root == "src":
            return range(0) if rank == root and not self.deals else range(root, root + 1)
        if self.name == "barrier" or (self.root == "dst" and rank != root):
            return range(0)
        return range({"scan": rank + 1, "exclusive_scan": rank}.get(self.name, size))

    def targets(self, rank: int, size: int, root: int) -> range:
        """The ranks that this rank has parts for, in an uneven collective."""
        if self.root == "dst" and not self.folds:
            return range(root, root + 1)
        return range(0 if self.root == "src" and rank != root else size)


def _dense(name: str, parameters: str, **traits: Any) -> OpType:
    return OpType(name, parameters, pattern=name, **traits)


def _like(dense: OpType, name: str, parameters: str, data: Data = Data.DENSE) -> OpType:
    return replace(dense, name=name, parameters=parameters, data=data, in_place=False)


# An op type's place here is its code in the engine and in a rank's history, so only add at the end.
OP_TYPE_LIST = (
    _dense("all_reduce", "x op? * out?", in_place=True),
    _dense("reduce", "x dst op? * out?", in_place=True),
    _broadcast := _dense("broadcast", "x src", in_place=True),
    _all_gather := _dense("all_gather", "x * out?", gathers=True),
    _gather := _dense("gather", "x dst * out?", gathers=True),
    _scatter := _dense("scatter", "x src * out", deals=True),
    _dense("reduce_scatter", "x op? * out?", deals=True),
    _all_to_all := _dense("all_to_all", "x * out?", deals=True, gathers=True),
    _dense("scan", "x op? * out? exclusive?", in_place=True),
    _dense("barrier", ""),
    OpType("send", "x dst tag?", Kind.SEND),
    OpType("recv", "out src? tag?", Kind.RECEIVE),
    _like(_all_gather, "all_gather_v", "x * out?", Data.UNEVEN),
    _like(_gather, "gather_v", "x dst * out?", Data.UNEVEN),
    _like(_scatter, "scatter_v", "parts src * out?", Data.UNEVEN),
    _like(_all_to_all, "all_to_all_v", "parts * out?", Data.UNEVEN),
    OpType("send_object", "obj dst tag?", Kind.SEND, Data.OBJECTS),
    OpType("recv_object", "src? tag?", Kind.RECEIVE, Data.OBJECTS),
    _like(_broadcast, "broadcast_object", "obj src", Data.OBJECTS),
    _like(_all_gather, "all_gather_object", "obj", Data.OBJECTS),
    _like(_gather, "gather_object", "obj dst", Data.OBJECTS),
    _like(_scatter, "scatter_object", "objs src", Data.OBJECTS),
    _like(_all_gather, "split", "color key?"),
    _like(_all_gather, "new_group", "ranks"),
    OpType("shrink", "", Kind.MANUAL),
    OpType("close", "", Kind.CLOSE),
    OpType("sendrecv", "x dst out src tag?", Kind.RECEIVE),  # Its other half is a "send".
    _like(_all_gather, "empty", "shape dtype"),
    # These reach the engine as the operation on a piece of their array.
    _like(_all_gather, "all_gather_partial", "out x num id"),
    OpType("send_partial", "x dst num id * tag?", Kind.SEND),
    OpType("recv_partial", "out src num id * tag?", Kind.RECEIVE),
    _like(_all_gather, "accept", "listener * wait?"),
    _like(_all_gather, "shared", "shape dtype"),
    _like(_all_gather, "to_mpi", ""),
    _like(_all_gather, "split_by_host", ""),
    _dense("exclusive_scan", "x op? * out?", in_place=True),  # It is scan(exclusive=True).
    _like(_all_to_all, "all_to_all_object", "objs", Data.OBJECTS),
    _like(_all_gather, "all_reduce_object", "obj fn", Data.OBJECTS),
    _like(_all_gather, "reduce_object", "obj dst fn", Data.OBJECTS),
    OpType("probe", "src? tag?", Kind.RECEIVE),
)
OP_TYPES = {op_type.name: op_type for op_type in OP_TYPE_LIST}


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
    ANY = "any"
    ALL = "all"


# Not an integer, so that no arithmetic on ranks arrives at it by accident.
class AnySource(enum.Enum):
    """As a receive's `src`, any rank. As its `tag`, any tag."""

    ANY = "any"

    def __repr__(self) -> str:
        return "aiocoll.ANY"


ANY: Final = AnySource.ANY


class OwnTag(int):
    """The tag of a message that the library sends for itself, which `tag=ANY` never matches."""


def tag_in(key: int) -> int | AnySource:
    """Of a message's key in the engine."""
    return ANY if key == ANY_TAG_KEY else key & MAX_TAG


class MessageOptions(TypedDict, total=False):
    sync_op: bool | None
    use_calc_stream: bool
    timeout: float | None
    stream: Any


class CollectiveOptions(MessageOptions, total=False):
    name: str | None


def check_keywords(function: str, given: Iterable[str], known: Container[str]) -> None:
    """For one that passes `**options` on. Python's own error would name where they end up."""
    for keyword in given:
        if keyword not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument {keyword!r}")
