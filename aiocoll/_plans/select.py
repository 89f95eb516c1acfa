"""Which plan a collective gets, by its operation, its size and where its ranks are."""

from functools import lru_cache
from typing import NamedTuple

from aiocoll._plans import multi_host, one_host
from aiocoll._plans.multi_host import Size
from aiocoll._plans.steps import INPUT, OUTPUT, Phases, Shortcut, encode
from aiocoll._plans.trees import Hosts

_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
FEW_RANKS = 4  # So few that a message from each to each costs less than more hops do.


class Seat(NamedTuple):
    """A rank's place in its group."""

    rank: int
    size: int
    hosts: tuple[int, ...] | None = None  # Each member's, if the group has several.


def _shortcut(verb: str, rank: int, size: int, variant: int) -> Shortcut:
    everyone, only_root = range(size), range(variant, variant + 1)
    return {
        "all_reduce": Shortcut(everyone, variant, reduces=True),
        "reduce": Shortcut(everyone, INPUT, reduces=True) if rank == variant else Shortcut(),
        "broadcast": Shortcut(range(0) if rank == variant else only_root, INPUT, root=variant),
        "all_gather": Shortcut(everyone, OUTPUT),
        "gather": Shortcut(everyone, OUTPUT) if rank == variant else Shortcut(),
        "scatter": Shortcut(only_root, OUTPUT, part=rank, root=variant),
        "reduce_scatter": Shortcut(everyone, OUTPUT, reduces=True, part=rank),
        "all_to_all": Shortcut(everyone, OUTPUT, part=rank),
        "scan": Shortcut(range(rank + 1), INPUT, reduces=True),
        "barrier": Shortcut(),
    }[verb]


def small_limit(verb: str, size: int, ride_bytes: int) -> int:
    """The largest input that counts as small across hosts."""
    if verb in ("all_reduce", "reduce", "broadcast"):
        return ride_bytes
    piece = ride_bytes // 16 if size > FEW_RANKS else 0
    return piece if verb == "all_gather" else piece * size


def phases_for(verb: str, seat: Seat, variant: int, size: Size) -> Phases:
    if seat.hosts is not None and verb in multi_host.PLANNERS:
        return multi_host.PLANNERS[verb](seat.rank, Hosts(seat.hosts), variant, size)
    return [one_host.PLANNERS[verb](seat.rank, seat.size, variant)]


@lru_cache(256)
def plan_for(verb: str, seat: Seat, variant: int = 0, size: int = Size.SMALL) -> bytes:
    """`variant` is the root where there is one, and for all_reduce the view of the output."""
    if verb == "broadcast_object":  # Its size is the root's secret, so it goes in one piece.
        shortcut = _shortcut("broadcast", seat.rank, seat.size, variant)._replace(packets=True)
        return encode(phases_for("broadcast", seat, variant, Size.SMALL), shortcut)
    return encode(
        phases_for(verb, seat, variant, Size(size)),
        _shortcut(verb, seat.rank, seat.size, variant),
        has_partials=verb == "scan" or (verb in _REDUCTIONS and seat.hosts is not None),
    )
