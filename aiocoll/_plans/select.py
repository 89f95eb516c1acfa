"""Which plan a collective gets, by its op type, its size and where its ranks are."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from aiocoll._optypes import OP_TYPES, Data, OpType
from aiocoll._plans import multi_host, one_host, uneven
from aiocoll._plans.multi_host import Size
from aiocoll._plans.steps import (
    EVERY_RANK,
    INPUT,
    OUTPUT,
    Inlining,
    Phases,
    Topology,
    encode,
    into_output,
)
from aiocoll._plans.trees import Hosts

_FEW_RANKS = 4  # So few that a message from each to each costs less than more hops do.


def phases_for(op_type: OpType, topology: Topology, root: int, size: Size) -> Phases:
    """In place, for the op types that can be."""
    rank, count, hosts = topology
    if op_type.data is not Data.DENSE:
        dense = OP_TYPES[op_type.pattern]
        size = Size.SMALL if count > _FEW_RANKS or dense.in_place else Size.LARGE
        slots = phases_for(dense, topology, root, size)
        return uneven.around(
            into_output(slots) if dense.in_place else slots, op_type, topology, root
        )
    if hosts is not None and op_type.pattern in multi_host.PLANNERS:
        return multi_host.PLANNERS[op_type.pattern](rank, Hosts(hosts), root, size)
    return [one_host.PLANNERS[op_type.pattern](rank, count, root)]


@lru_cache(256)
def _plan(op_type: OpType, topology: Topology, root: int, in_place: bool, size: int) -> bytes:
    rank, count, hosts = topology
    phases = phases_for(op_type, topology, root, Size(size))
    # Any rank of a scatter_v may have an output array, of which the others must hear.
    only_root_speaks = op_type.root == "src" and op_type.data is not Data.UNEVEN
    inlining = Inlining(
        op_type.sources(rank, count, root),
        INPUT if in_place else OUTPUT,
        op_type.reduces,
        rank if op_type.deals else 0,
        root if only_root_speaks else EVERY_RANK,
    )
    return encode(
        into_output(phases) if op_type.in_place and not in_place else phases,
        inlining,
        has_partials=op_type.name.endswith("scan") or (op_type.reduces and hosts is not None),
    )


class Planner(NamedTuple):
    """What a group's compiled base asks about plans. It keeps the answers."""

    topology: Topology
    inline_bytes: int

    def size_limits(self, op_type: OpType) -> tuple[int, int] | None:
        """The largest inputs of `Size.INLINE` and `Size.SMALL`; None if one plan serves all."""
        _, count, hosts = self.topology
        if hosts is None or op_type.data is not Data.DENSE:
            return None
        small = self.inline_bytes
        if not op_type.in_place:
            piece = self.inline_bytes // 16 if count > _FEW_RANKS else 0
            small = piece * count if op_type.deals else piece
        inline = self.inline_bytes // count
        return inline, max(inline, small)

    def handshake_ring(self) -> tuple[Sequence[int], int]:
        """The members in the handshake's order, and how many its first rounds cover.

        If all hosts have as many ranks, they take turns. A rank then hears of one rank of each host
        over the network, and of all the others from its neighbours.
        """
        _, count, hosts = self.topology
        by_host = [] if hosts is None else Hosts(hosts).members
        if len(set(map(len, by_host))) != 1:
            return range(count), count
        return [member for turn in zip(*by_host, strict=True) for member in turn], len(by_host)

    def plan(self, op_type: OpType, root: int, in_place: bool, size: int) -> bytes:
        return _plan(op_type, self.topology, root, in_place, size)
