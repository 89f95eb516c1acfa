"""Collectives on packets, whose sizes only their senders know: objects and uneven arrays."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from aiocoll._arrays.dtypes import Array
from aiocoll._optypes import Request
from aiocoll._plans import slots, trees
from aiocoll._plans.one_host import others
from aiocoll._plans.select import FEW_RANKS, Topology
from aiocoll._plans.steps import Inlining, Step, encode, local, remote


def _share_across_hosts(rank: int, hosts: trees.Hosts) -> list[Step]:
    """Every rank's packet goes to each host once."""
    steps = [Step([local(0)], trees.star(hosts, rank).spread(rank, local(1 + rank), rank))]
    for source in others(rank, len(hosts.of)):
        steps += trees.star(hosts, source).pass_down(rank, local(1 + source), source)
    return steps


@lru_cache(256)
def _plan(topology: Topology, targets: range, sources: range, shared: bool) -> bytes:
    """The inputs are a packet for each target, or one `shared` by all; the outputs, one from each
    source. A rank's packet for itself is copied."""
    rank, first_output = topology.rank, 1 if shared else len(targets)
    inlining = Inlining(sources, first_output, packets=True) if shared else None
    if shared and topology.hosts is not None and len(targets) == topology.size:
        return encode([_share_across_hosts(rank, trees.Hosts(topology.hosts))], inlining)
    kept = [local(first_output + sources.index(rank))] if rank in sources else []
    ports = [kept[0] if peer == rank else remote(peer) for peer in targets]
    if shared:
        steps = [Step([local(0)], ports)]
    else:
        steps = [Step([local(view)], [port]) for view, port in enumerate(ports)]
    arrivals = (peer for peer in others(rank, topology.size) if peer in sources)
    steps += [Step([remote(p)], [local(first_output + sources.index(p))]) for p in arrivals]
    return encode([steps], inlining)


def exchange(
    signature: str,
    topology: Topology,
    packets: Sequence[Array],
    *,
    targets: range,
    sources: range,
    finish: Callable[[list[memoryview]], Any],
    root: int | None = None,
) -> Request:
    """Send `packets`, one for each target or one for all. `finish` gets one from each source."""
    rank, shared = topology.rank, len(packets) == 1
    if topology.hosts is not None and FEW_RANKS < topology.size == len(packets) and root is None:
        return slots.all_to_all(signature, topology, packets, finish)
    outputs: list[Array | None] = [None] * len(sources)
    own = None
    if rank in sources:
        own = np.empty(packets[0 if shared else targets.index(rank)].size, np.uint8)
        outputs[sources.index(rank)] = own

    def with_own(arrived: list[memoryview]) -> Any:
        place = 0 if own is None else sources.index(rank)
        return finish(arrived if own is None else [*arrived[:place], own.data, *arrived[place:]])

    plan = _plan(topology, targets, sources, shared)
    return Request(signature, root, packets, outputs, plan, with_own)


def only(rank: int) -> range:
    return range(rank, rank + 1)
