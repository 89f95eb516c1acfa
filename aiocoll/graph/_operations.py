"""An operation of a group as a step: which values it reads and changes, and how it is matched."""

import collections
import hashlib
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aiocoll import ANY, ProcessGroup, Work
from aiocoll._lowlevel import OP_TYPES, Kind, OpType

_NO_STEPS = (
    *("split", "split_by_host", "new_group", "shrink", "accept", "close"),
    *("empty", "shared", "to_mpi", "probe"),
)
_DATA = ("x", "obj", "objs", "parts", "out")
_LONGEST_PART = 400  # Bytes. A collective's whole name may have 1,024.


@dataclass
class Operation:
    method: Callable[..., "Work[Any]"]
    group: ProcessGroup
    op_type: OpType
    constants: dict[str, Any]
    reads: dict[str, str]  # From parameter to name.
    updates: dict[str, str]
    match_name: str = ""

    @property
    def sends(self) -> bool:
        return self.op_type.kind is Kind.SEND or self.op_type.name == "sendrecv"

    @property
    def receives(self) -> bool:
        return self.op_type.kind is Kind.RECEIVE

    @property
    def is_collective(self) -> bool:
        return not self.op_type.is_message

    @property
    def source(self) -> Any:
        return self.constants.get("src", ANY)

    @property
    def tag(self) -> Any:
        return self.constants.get("tag", 0)

    @property
    def allocates(self) -> bool:
        return not (self.updates or self.op_type.in_place or self.op_type.pattern == "broadcast")

    @property
    def has_only_a_result(self) -> bool:
        """Whether all that it brings this rank is lost unless the result gets a name."""
        if self.op_type.root == "dst" and self.op_type.gathers:
            return not self.updates and self.constants["dst"] == self.group.rank
        if self.op_type.name == "broadcast_object":
            return bool(self.source != self.group.rank)
        return self.allocates and not self.sends and self.op_type.name != "barrier"

    def start(self, values: Sequence[Any], **options: Any) -> "Work[Any]":
        data = dict(zip((*self.reads, *self.updates), values, strict=True))
        return self.method(**self.constants, **data, **options, sync_op=False)


def _bind(op_type: str, arguments: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    words = OP_TYPES[op_type].parameters.split()
    positional = [
        word.rstrip("?") for word in OP_TYPES[op_type].parameters.partition("*")[0].split()
    ]
    if len(arguments) > len(positional):
        raise TypeError(
            f"{op_type} takes {len(positional)} arguments by place, not {len(arguments)}"
        )
    bound = dict(zip(positional, arguments, strict=False))
    for keyword, value in options.items():
        if keyword in bound:
            raise TypeError(f"{op_type} got {keyword} twice")
        if keyword != "timeout" and keyword not in words and f"{keyword}?" not in words:
            raise TypeError(f"{op_type} takes no {keyword}= as a step of a graph")
        bound[keyword] = value
    for word in words:
        if word.isalpha() and word not in bound:
            raise TypeError(f"{op_type} needs {word}")
    return bound


def op_type_of(method: Any) -> str:
    op_type = getattr(method, "__name__", "")
    if (
        not isinstance(getattr(method, "__self__", None), ProcessGroup)
        or op_type not in OP_TYPES
        or op_type in _NO_STEPS
    ):
        raise TypeError(
            f"expected a group's collective, send or receive, such as world.all_reduce; "
            f"not {method!r}"
        )
    return op_type


def parse_operation(method: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Operation:
    op_type, group = op_type_of(method), method.__self__
    constants = _bind(op_type, arguments, options)
    reads = {role: constants.pop(role) for role in _DATA if constants.get(role) is not None}
    for role, name in reads.items():
        if not isinstance(name, str):
            raise TypeError(
                f"{role} of {op_type} must be the name of a value, not {type(name).__name__}; "
                "pass the value itself to run()"
            )
    for role in ("src", "dst", "tag"):
        value = constants.get(role)
        if not (value is None or value is ANY or hasattr(value, "__index__")):
            raise TypeError(f"{role} of {op_type} must be an integer, not {value!r}")
    if constants.get("tag") is ANY:
        raise TypeError("a graph orders its messages by tag, so a step cannot have tag=ANY")
    only_reads = (op_type == "broadcast" and constants["src"] == group.rank) or (
        op_type == "reduce" and constants["dst"] != group.rank
    )
    changed = "x" if OP_TYPES[op_type].in_place and "out" not in reads and not only_reads else "out"
    updates = {changed: reads.pop(changed)} if changed in reads else {}
    return Operation(method, group, OP_TYPES[op_type], constants, reads, updates)


def _short(text: str) -> str:
    encoded = ascii(text).encode()
    return (
        encoded.decode() if len(encoded) <= _LONGEST_PART else hashlib.sha256(encoded).hexdigest()
    )


_Counts = weakref.WeakKeyDictionary[ProcessGroup, collections.Counter[str | None]]
_counts_of_unnamed_graphs = _Counts()
_lock = threading.Lock()


class MatchNames:
    """Names a graph's collectives by the order in which they are added, which ranks agree on."""

    def __init__(self, graph_name: str | None) -> None:
        self._prefix = "graph" if graph_name is None else f"graph {_short(graph_name)}"
        self._counts = _counts_of_unnamed_graphs if graph_name is None else _Counts()

    def next(self, group: ProcessGroup, step_name: str | None) -> str:
        with _lock:
            counts = self._counts.setdefault(group, collections.Counter())
            counts[step_name] += 1
            what = "collective" if step_name is None else _short(step_name)
            return f"{self._prefix} {what} {counts[step_name]}"
