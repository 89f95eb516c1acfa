"""Which plan a collective gets, by its operation, its size and where its ranks are."""

from functools import lru_cache
from typing import NamedTuple

from aiocoll._plans import multi_host, one_host
from aiocoll._plans.multi_host import Size
from aiocoll._plans.steps import INPUT, OUTPUT, Inlining, Phases, encode
from aiocoll._plans.trees import Hosts

_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
FEW_RANKS = 4  # So few that a message from each to each costs less than more hops do.


class Topology(NamedTuple):
    """A rank's place in its group."""

    rank: int
    size: int
    hosts: tuple[int, ...] | None = None  # Each member's, if the group has several.


def _inlining(op_type: str, rank: int, size: int, variant: int) -> Inlining:
    everyone, only_root = range(size), range(variant, variant + 1)
    return {
        "all_reduce": Inlining(everyone, variant, reduces=True),
        "reduce": Inlining(everyone, INPUT, reduces=True) if rank == variant else Inlining(),
        "broadcast": Inlining(range(0) if rank == variant else only_root, INPUT, root=variant),
        "all_gather": Inlining(everyone, OUTPUT),
        "gather": Inlining(everyone, OUTPUT) if rank == variant else Inlining(),
        "scatter": Inlining(only_root, OUTPUT, part=rank, root=variant),
        "reduce_scatter": Inlining(everyone, OUTPUT, reduces=True, part=rank),
        "all_to_all": Inlining(everyone, OUTPUT, part=rank),
        "scan": Inlining(range(rank + 1), INPUT, reduces=True),
        "barrier": Inlining(),
    }[op_type]


def small_limit(op_type: str, size: int, inline_bytes: int) -> int:
    """The largest input that counts as small across hosts."""
    if op_type in ("all_reduce", "reduce", "broadcast"):
        return inline_bytes
    piece = inline_bytes // 16 if size > FEW_RANKS else 0
    return piece if op_type == "all_gather" else piece * size


def phases_for(op_type: str, topology: Topology, variant: int, size: Size) -> Phases:
    if topology.hosts is not None and op_type in multi_host.PLANNERS:
        return multi_host.PLANNERS[op_type](topology.rank, Hosts(topology.hosts), variant, size)
    return [one_host.PLANNERS[op_type](topology.rank, topology.size, variant)]


@lru_cache(256)
def plan_for(op_type: str, topology: Topology, variant: int = 0, size: int = Size.SMALL) -> bytes:
    """`variant` is the root where there is one, and for all_reduce the view of the output."""
    if op_type == "broadcast_object":  # Its size is the root's secret, so it goes in one piece.
        inlining = _inlining("broadcast", topology.rank, topology.size, variant)._replace(
            packets=True
        )
        return encode(phases_for("broadcast", topology, variant, Size.SMALL), inlining)
    return encode(
        phases_for(op_type, topology, variant, Size(size)),
        _inlining(op_type, topology.rank, topology.size, variant),
        has_partials=op_type == "scan" or (op_type in _REDUCTIONS and topology.hosts is not None),
    )
