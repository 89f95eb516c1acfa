"""Plans for one host, where every rank is as near as any other.

Every reduction folds the ranks from left to right, as inline payloads are folded, so a result's
bits depend on neither the size of the array nor the timing.
"""

from collections.abc import Callable

from aiocoll._plans.steps import INPUT, OUTPUT, Port, Step, local, remote

_RESULTS = 1  # The channel of reduced pieces.


def others(rank: int, size: int) -> list[int]:
    """Starting at the next rank, so that ranks do not all turn to the same peer at once."""
    return [(rank + distance) % size for distance in range(1, size)]


def _contributions(rank: int, size: int, own: Port) -> list[Port]:
    return [own if peer == rank else remote(peer) for peer in range(size)]


def _deal(rank: int, size: int, *, answered: bool = False) -> list[Step]:
    peers = others(rank, size)
    return [Step([local(INPUT, p, size)], [remote(p, answered=answered)]) for p in peers]


def _collect(rank: int, size: int, view: int, channel: int = 0) -> list[Step]:
    return [Step([remote(p, channel)], [local(view, p, size)]) for p in others(rank, size)]


def fold_at(rank: int, size: int, root: int, outputs: list[Port]) -> list[Step]:
    """All the inputs, whole, go straight to the root."""
    if rank == root:
        return [Step(_contributions(rank, size, local(INPUT)), outputs)]
    return [Step([local(INPUT)], [remote(root)])]


def _all_reduce(rank: int, size: int, _root: int) -> list[Step]:
    """Each rank reduces one piece and hands it to all the others.

    In place is safe: a chunk of the result cannot arrive before that chunk of the input has left.
    """
    everyone = [local(INPUT, rank, size), *(remote(p, _RESULTS) for p in others(rank, size))]
    fold = Step(_contributions(rank, size, local(INPUT, rank, size)), everyone)
    deal = _deal(rank, size, answered=True)
    return [*deal, fold, *_collect(rank, size, INPUT, _RESULTS)]


def _reduce(rank: int, size: int, root: int) -> list[Step]:
    if size <= 2:  # Sharing the arithmetic would move more than it saves.
        return fold_at(rank, size, root, [local(INPUT)])
    piece = local(INPUT, rank, size)
    result = piece if rank == root else remote(root, _RESULTS)
    steps = [*_deal(rank, size), Step(_contributions(rank, size, piece), [result])]
    return steps + (_collect(rank, size, INPUT, _RESULTS) if rank == root else [])


def _broadcast(rank: int, size: int, root: int) -> list[Step]:
    """A pipelined binary tree."""
    place = (rank - root) % size
    children = [remote((root + c) % size) for c in (2 * place + 1, 2 * place + 2) if c < size]
    if rank == root:
        return [Step([local(INPUT)], children)] if children else []
    return [Step([remote((root + (place - 1) // 2) % size)], [local(INPUT), *children])]


def _all_gather(rank: int, size: int, _root: int) -> list[Step]:
    share = Step([local(INPUT)], [*map(remote, others(rank, size)), local(OUTPUT, rank, size)])
    return [share, *_collect(rank, size, OUTPUT)]


def _gather(rank: int, size: int, root: int) -> list[Step]:
    if rank != root:
        return [Step([local(INPUT)], [remote(root)])]
    return [Step([local(INPUT)], [local(OUTPUT, rank, size)]), *_collect(rank, size, OUTPUT)]


def _scatter(rank: int, size: int, root: int) -> list[Step]:
    if rank != root:
        return [Step([remote(root)], [local(OUTPUT)])]
    return [*_deal(rank, size), Step([local(INPUT, rank, size)], [local(OUTPUT)])]


def _reduce_scatter(rank: int, size: int, _root: int) -> list[Step]:
    fold = Step(_contributions(rank, size, local(INPUT, rank, size)), [local(OUTPUT)])
    return [*_deal(rank, size), fold]


def _all_to_all(rank: int, size: int, _root: int) -> list[Step]:
    keep = Step([local(INPUT, rank, size)], [local(OUTPUT, rank, size)])
    return [*_deal(rank, size), keep, *_collect(rank, size, OUTPUT)]


def _scan(rank: int, size: int, _root: int) -> list[Step]:
    """A pipelined chain."""
    own = local(INPUT)
    later = [remote(rank + 1, partial=rank > 0)] if rank + 1 < size else []
    earlier = [remote(rank - 1, partial=rank > 1)] if rank else []
    return [Step([*earlier, own], [own, *later], terms=rank + 1)]


def _exclusive_scan(rank: int, size: int, _root: int) -> list[Step]:
    """Each rank's input moves up by one, into a chain. The engine gives rank 0 the identity."""
    own, is_last = local(INPUT), rank + 1 == size
    steps = [] if is_last else [Step([own], [remote(rank + 1)])]
    if rank:
        earlier = [remote(rank - 1, _RESULTS, partial=rank > 2)] if rank > 1 else []
        later = [] if is_last else [remote(rank + 1, _RESULTS, partial=rank > 1)]
        steps.append(Step([*earlier, remote(rank - 1)], [own, *later], rank, trails=not is_last))
    return steps


# From the rank, the size and the root. Those that can work in place do.
PLANNERS: dict[str, Callable[[int, int, int], list[Step]]] = {
    "all_reduce": _all_reduce,
    "reduce": _reduce,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "gather": _gather,
    "scatter": _scatter,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "scan": _scan,
    "exclusive_scan": _exclusive_scan,
    "barrier": lambda _rank, _size, _root: [],  # The handshake is all there is to it.
}
