"""One plan for each collective on arrays of agreed size.

Every reduction folds the ranks from left to right, as the shortcuts do, so a result's bits depend
on neither the size of the array nor the timing.
"""

from collections.abc import Callable
from functools import lru_cache

from aiocoll._plans.steps import Port, Shortcut, Step, encode, local, remote

_INPUT, _OUTPUT = 0, 1
_RESULTS = 1  # The channel of reduced pieces.
_Plan = tuple[list[Step], Shortcut]


def others(rank: int, size: int) -> list[int]:
    """Starting at the next rank, so that ranks do not all turn to the same peer at once."""
    return [(rank + distance) % size for distance in range(1, size)]


def _contributions(rank: int, ranks: int, own: Port) -> list[Port]:
    return [own if peer == rank else remote(peer) for peer in range(ranks)]


def _deal(rank: int, size: int) -> list[Step]:
    return [Step([local(_INPUT, peer, size)], [remote(peer)]) for peer in others(rank, size)]


def _collect(rank: int, size: int, view: int, channel: int = 0) -> list[Step]:
    return [Step([remote(p, channel)], [local(view, p, size)]) for p in others(rank, size)]


def _all_reduce(rank: int, size: int, output: int) -> _Plan:
    """Each rank reduces one piece and hands it to all the others.

    In place is safe: a chunk of the result cannot arrive before that chunk of the input has left.
    """
    everyone = [local(output, rank, size), *(remote(p, _RESULTS) for p in others(rank, size))]
    fold = Step(_contributions(rank, size, local(_INPUT, rank, size)), everyone)
    steps = [*_deal(rank, size), fold, *_collect(rank, size, output, _RESULTS)]
    return steps, Shortcut(range(size), output, reduces=True)


def _reduce(rank: int, size: int, root: int) -> _Plan:
    shortcut = Shortcut(range(size), _INPUT, reduces=True) if rank == root else Shortcut()
    if size <= 2:  # Sharing the arithmetic would move more than it saves.
        whole = local(_INPUT)
        if rank == root:
            return [Step(_contributions(rank, size, whole), [whole])], shortcut
        return [Step([whole], [remote(root)])], shortcut
    piece = local(_INPUT, rank, size)
    result = piece if rank == root else remote(root, _RESULTS)
    steps = [*_deal(rank, size), Step(_contributions(rank, size, piece), [result])]
    return steps + (_collect(rank, size, _INPUT, _RESULTS) if rank == root else []), shortcut


def broadcast_steps(rank: int, size: int, root: int) -> list[Step]:
    """A pipelined binary tree."""
    place = (rank - root) % size
    children = [remote((root + c) % size) for c in (2 * place + 1, 2 * place + 2) if c < size]
    if rank == root:
        return [Step([local(0)], children)] if children else []
    return [Step([remote((root + (place - 1) // 2) % size)], [local(0), *children])]


def _broadcast(rank: int, size: int, root: int) -> _Plan:
    uses = range(0) if rank == root else range(root, root + 1)
    return broadcast_steps(rank, size, root), Shortcut(uses, _INPUT, root=root)


def _all_gather(rank: int, size: int, _variant: int) -> _Plan:
    share = Step([local(_INPUT)], [local(_OUTPUT, rank, size), *map(remote, others(rank, size))])
    return [share, *_collect(rank, size, _OUTPUT)], Shortcut(range(size), _OUTPUT)


def _gather(rank: int, size: int, root: int) -> _Plan:
    if rank != root:
        return [Step([local(_INPUT)], [remote(root)])], Shortcut()
    keep = Step([local(_INPUT)], [local(_OUTPUT, rank, size)])
    return [keep, *_collect(rank, size, _OUTPUT)], Shortcut(range(size), _OUTPUT)


def _scatter(rank: int, size: int, root: int) -> _Plan:
    shortcut = Shortcut(range(root, root + 1), _OUTPUT, part=rank, root=root)
    if rank != root:
        return [Step([remote(root)], [local(_OUTPUT)])], shortcut
    return [*_deal(rank, size), Step([local(_INPUT, rank, size)], [local(_OUTPUT)])], shortcut


def _reduce_scatter(rank: int, size: int, _variant: int) -> _Plan:
    fold = Step(_contributions(rank, size, local(_INPUT, rank, size)), [local(_OUTPUT)])
    return [*_deal(rank, size), fold], Shortcut(range(size), _OUTPUT, reduces=True, part=rank)


def _all_to_all(rank: int, size: int, _variant: int) -> _Plan:
    keep = Step([local(_INPUT, rank, size)], [local(_OUTPUT, rank, size)])
    steps = [*_deal(rank, size), keep, *_collect(rank, size, _OUTPUT)]
    return steps, Shortcut(range(size), _OUTPUT, part=rank)


def _scan(rank: int, size: int, needs_originals: int) -> _Plan:
    """A pipelined chain; or, where partial results will not do, each input to each later rank."""
    own, later = local(_INPUT), [remote(peer) for peer in range(rank + 1, size)]
    if not needs_originals:
        steps = [Step([remote(rank - 1), own] if rank else [own], [own, *later[:1]])]
    else:
        steps = [Step([own], later)] if later else []
        steps.append(Step(_contributions(rank, rank + 1, own), [own], after=len(steps) - 1))
    return steps, Shortcut(range(rank + 1), _INPUT, reduces=True)


def _barrier(_rank: int, _size: int, _variant: int) -> _Plan:
    return [], Shortcut()  # The opening exchange is all there is to it.


_PLANNERS: dict[str, Callable[[int, int, int], _Plan]] = {
    "all_reduce": _all_reduce,
    "reduce": _reduce,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "gather": _gather,
    "scatter": _scatter,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "scan": _scan,
    "barrier": _barrier,
}


@lru_cache(256)
def plan_for(verb: str, rank: int, size: int, variant: int) -> bytes:
    """`variant` is the root where there is one; otherwise see the verb's planner."""
    return encode(*_PLANNERS[verb](rank, size, variant))
