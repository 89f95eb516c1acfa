"""Plans for collectives whose parts have sizes that only their senders know.

The ranks exchange slots of one size, by the plan of the dense collective. A slot holds a part's
label and, if it is small, the part. The larger parts follow. engine/uneven.c fills and reads slots.
"""

from collections.abc import Sequence

from aiocoll._optypes import OpType
from aiocoll._plans import trees
from aiocoll._plans.one_host import others
from aiocoll._plans.steps import INPUT, OUTPUT, Action, Phases, Port, Step, Topology, local, remote

# These mirror engine.h. The first byte of a slot says whether its part follows.
_SLOT_BYTES = 288
_VERDICT, _FIRST_PART = 2, 3  # Views. INPUT and OUTPUT hold the slots.
_VERDICTS, _PARTS = 32, 64  # The first channels of each, above those of the slots.


def _pool_verdicts(rank: int, size: int) -> Phases:
    """The view's first byte says if any rank has something to check, and its second if it failed.

    Or is idempotent, so rounds of doubling distance do for any number of ranks.
    """
    failed, is_needed, phases = local(_VERDICT, 1, 2), (_VERDICT, 0), []
    for bit in range((size - 1).bit_length()):
        to, source = (remote((rank + hop) % size, _VERDICTS + bit) for hop in (1 << bit, -1 << bit))
        fold = Step([failed, source], [failed], trails=True, guard=is_needed)
        phases.append([Step([failed], [to], guard=is_needed), fold])
    return phases


def _broadcast(slots: Phases, is_root: bool) -> list[Step]:
    """The part takes the way that its slot took."""

    def moved(ports: Sequence[Port]) -> list[Port]:
        return [remote(p.peer, _PARTS) if p.peer >= 0 else local(_FIRST_PART) for p in ports]

    guard = (INPUT if is_root else OUTPUT, 0)
    return [Step(moved(step.inputs), moved(step.outputs), guard=guard) for step in slots[0]]


def _all_gather_across_hosts(rank: int, hosts: trees.Hosts) -> list[Step]:
    """Every rank's part goes to each host once."""
    steps = []
    for source in [rank, *others(rank, len(hosts.of))]:
        tree, channel = trees.once_to_each(hosts, source), _PARTS + source
        parent, output = tree.parent(rank), local(_FIRST_PART + 1 + source)
        origin = local(_FIRST_PART) if parent is None else remote(parent, channel)
        guard = (OUTPUT, source * _SLOT_BYTES)
        steps.append(Step([origin], tree.spread(rank, output, channel), guard=guard))
    return steps


def _direct(op_type: OpType, topology: Topology, root: int) -> list[Step]:
    """Each part goes straight to the ranks that take it. A rank's part for itself is copied."""
    rank, size, _ = topology
    sources, targets = op_type.sources(rank, size, root), op_type.targets(rank, size, root)
    first_output = _FIRST_PART + (len(targets) if op_type.deals else min(len(targets), 1))

    def towards(peer: int) -> Port:
        return local(first_output + sources.index(rank)) if peer == rank else remote(peer, _PARTS)

    receivers = [peer for peer in [*others(rank, size), rank] if peer in targets]
    if op_type.deals:
        steps = [
            Step([local(_FIRST_PART + peer)], [towards(peer)], guard=(INPUT, peer * _SLOT_BYTES))
            for peer in receivers
        ]
    else:
        steps = [Step([local(_FIRST_PART)], [*map(towards, receivers)], guard=(INPUT, 0))]
    for peer in filter(sources.__contains__, others(rank, size)):
        index = sources.index(peer)
        output, guard = local(first_output + index), (OUTPUT, index * _SLOT_BYTES)
        steps.append(Step([remote(peer, _PARTS)], [output], guard=guard))
    return steps


def around(slots: Phases, op_type: OpType, topology: Topology, root: int) -> Phases:
    """The whole plan, given the phases that exchange the slots."""
    if op_type.pattern == "broadcast":
        parts = _broadcast(slots, topology.rank == root)
    elif op_type.pattern == "all_gather" and topology.hosts is not None:
        parts = _all_gather_across_hosts(topology.rank, trees.Hosts(topology.hosts))
    else:
        parts = _direct(op_type, topology, root)
    return [
        *slots,
        [Step([], [], action=Action.CHECK_LABELS)],
        *_pool_verdicts(topology.rank, topology.size),
        [Step([], [], action=Action.SIZE_OUTPUTS)],
        parts,
    ]
