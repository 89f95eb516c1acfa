"""Plans for groups that span hosts. Large collectives cross each link as few times as they can,
and small ones take few messages, in logarithmically many hops."""

import enum
from collections.abc import Callable, Iterator

from aiocoll._plans import one_host, trees
from aiocoll._plans.steps import INPUT, OUTPUT, SCRATCH, Phases, Step, local, remote
from aiocoll._plans.trees import Hosts, Tree, once_to_each

_MOST_STRIPES = 8
_DOWN = 1  # A channel, beside 0.


class Size(enum.IntEnum):
    # Small enough to inline, but the inline budget is spent. Reduce in the same order, so that the
    # result is bit-identical.
    INLINE = 0
    SMALL = 1
    LARGE = 2


def _trees(hosts: Hosts, size: Size, root: int | None) -> list[Tree]:
    """One for each piece of the array."""
    if size < Size.LARGE:
        return trees.binary(hosts, 1, root, double=False)
    stripes = min(max(map(len, hosts.members)), _MOST_STRIPES)
    return trees.binary(hosts, stripes, root, double=True)


def _all_reduce(rank: int, hosts: Hosts, _root: int, size: Size) -> Phases:
    """Up a tree and down again. Two ranks just swap their arrays: as many bytes, in one hop."""
    if len(hosts.of) == 2:
        both = [local(INPUT), remote(1 - rank)][:: -1 if rank else 1]
        return [[Step([local(INPUT)], [remote(1 - rank)]), Step(both, [local(INPUT)], trails=True)]]
    forest, up, down = _trees(hosts, size, None), list[Step](), list[Step]()
    for index, tree in enumerate(forest):
        piece = local(INPUT, index, len(forest))
        outputs = tree.spread(rank, piece, 2 * index + _DOWN)
        if size == Size.INLINE:
            up += one_host.fold_at(rank, len(hosts.of), 0, outputs)
        else:
            up.append(tree.fold(rank, piece, 2 * index, outputs))
        down += tree.pass_down(rank, piece, 2 * index + _DOWN)
    return [[*sorted(up, key=lambda step: len(step.inputs)), *down]]  # Sends first.


def _reduce(rank: int, hosts: Hosts, root: int, size: Size) -> Phases:
    if size == Size.INLINE:
        return [one_host.fold_at(rank, len(hosts.of), root, [local(INPUT)])]
    forest = _trees(hosts, size, root)
    pieces = [local(INPUT, index, len(forest)) for index in range(len(forest))]
    return [[tree.fold(rank, pieces[i], i, [pieces[i]]) for i, tree in enumerate(forest)]]


def _broadcast(rank: int, hosts: Hosts, root: int, size: Size) -> Phases:
    forest, steps = _trees(hosts, size, root), []
    for index, tree in enumerate(forest):
        piece = local(INPUT, index, len(forest))
        if rank == root:
            steps.append(Step([piece], [remote(child, index) for child in tree.children(rank)]))
        steps += tree.pass_down(rank, piece, index)
    return [steps]


def _ranges_below(rank: int, count: int) -> Iterator[tuple[int, int]]:
    """In a binomial tree, in rank order: each child, and how many ranks it stands for."""
    span = 1
    while span < (rank & -rank or count) and rank + span < count:
        yield rank + span, min(span, count - rank - span)
        span *= 2


def _range_above(rank: int, count: int) -> tuple[int, int]:
    """The parent, and how many ranks this one stands for."""
    return rank - (rank & -rank), min(rank & -rank, count - rank)


def _all_gather(rank: int, hosts: Hosts, _root: int, size: Size) -> Phases:
    count, steps = len(hosts.of), []
    own = local(OUTPUT, rank, count)
    if size == Size.LARGE:  # Each piece goes to each host once.
        steps.append(Step([local(INPUT)], once_to_each(hosts, rank).spread(rank, own, rank)))
        for source in one_host.others(rank, count):
            piece = local(OUTPUT, source, count)
            steps += once_to_each(hosts, source).pass_down(rank, piece, source)
        return [steps]
    below = list(_ranges_below(rank, count))
    gather = [Step([remote(child)], [local(OUTPUT, child, count, span)]) for child, span in below]
    gather.append(Step([local(INPUT)], [own]))
    children = [remote(child, _DOWN) for child, _ in below]
    if rank == 0:
        return [gather, [Step([local(OUTPUT)], children)]]
    parent, span = _range_above(rank, count)
    up = Step([local(OUTPUT, rank, count, span)], [remote(parent)])
    return [gather, [up], [Step([remote(parent, _DOWN)], [*children, local(OUTPUT)])]]


def _reduce_scatter(rank: int, hosts: Hosts, _root: int, size: Size) -> Phases:
    count = len(hosts.of)
    if size == Size.LARGE:  # Each host sends one sum of each piece.
        targets = [*one_host.others(rank, count), rank]
        forest = [(target, once_to_each(hosts, target)) for target in targets]
        return [[tree.fold(rank, local(INPUT, t, count), t, [local(OUTPUT)]) for t, tree in forest]]
    if size == Size.INLINE:
        fold = one_host.fold_at(rank, count, 0, [local(SCRATCH)])
    else:
        fold = [_trees(hosts, size, None)[0].fold(rank, local(INPUT), 0, [local(SCRATCH)])]
    if rank:
        parent, span = _range_above(rank, count)
        fold.append(Step([remote(parent, _DOWN)], [local(SCRATCH, rank, count, span)]))
    scatter = [
        Step([local(SCRATCH, child, count, span)], [remote(child, _DOWN)])
        for child, span in _ranges_below(rank, count)
    ]
    return [fold, [*scatter, Step([local(SCRATCH, rank, count)], [local(OUTPUT)])]]


def _bruck(rank: int, count: int) -> list[list[Step]]:
    """An all_to_all. In round k, each piece whose distance has bit k moves on by that much. The
    piece that travels a distance d waits, on every rank, where the one from d ranks below belongs.
    """
    held = [local(OUTPUT, (rank - distance) % count, count) for distance in range(count)]
    phases = [[Step([local(INPUT, (rank + d) % count, count)], [held[d]]) for d in range(count)]]
    for bit in range((count - 1).bit_length()):
        moving = [held[distance] for distance in range(count) if distance >> bit & 1]
        hop, span = 1 << bit, len(moving)
        send = Step([local(SCRATCH, 0, count, span)], [remote((rank + hop) % count, bit)])
        receive = Step([remote((rank - hop) % count, bit)], [local(SCRATCH, span, count, span)])
        phases.append([Step([piece], [local(SCRATCH, i, count)]) for i, piece in enumerate(moving)])
        phases.append([send, receive])
        phases.append(
            [Step([local(SCRATCH, span + i, count)], [piece]) for i, piece in enumerate(moving)]
        )
    return phases


def _all_to_all(rank: int, hosts: Hosts, root: int, size: Size) -> Phases:
    if size == Size.LARGE:  # Each byte must cross once whatever the plan.
        return [one_host.PLANNERS["all_to_all"](rank, len(hosts.of), root)]
    return _bruck(rank, len(hosts.of))


# The rest keep their plans for one host: gather and scatter move each byte once, and scan talks
# only to the next rank.
PLANNERS: dict[str, Callable[[int, Hosts, int, Size], Phases]] = {
    "all_reduce": _all_reduce,
    "reduce": _reduce,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
}
