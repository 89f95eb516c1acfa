"""Trees over the ranks of several hosts, in which one rank speaks for each host."""

from collections.abc import Sequence

from aiocoll._plans.steps import Port, Step, remote

_FAN_WITHIN_A_HOST = 8
_MOST_HOSTS_IN_A_STAR = 16


class Hosts:
    """`placement` has, for each member, any number that stands for its host."""

    def __init__(self, placement: Sequence[int]) -> None:
        numbers = {host: index for index, host in enumerate(dict.fromkeys(placement))}
        self.of = [numbers[host] for host in placement]
        self.members: list[list[int]] = [[] for _ in numbers]
        for rank, host in enumerate(self.of):
            self.members[host].append(rank)

    def local_rank(self, rank: int) -> int:
        return self.members[self.of[rank]].index(rank)


class Tree:
    """`order` lays the hosts out as a heap in which each has `fan` children. If a `root` is given,
    its host stands above that heap. The `stripe` chooses each host's speaker."""

    def __init__(
        self, hosts: Hosts, order: Sequence[int], fan: int, stripe: int, root: int | None = None
    ) -> None:
        self._hosts, self._fan, self._lane, self._root = hosts, fan, stripe, root
        self._top = None if root is None else hosts.of[root]
        self._order = [host for host in order if host != self._top]

    def _speaker(self, host: int) -> int:
        members = self._hosts.members[host]
        if self._root is not None and host == self._top:
            return self._root
        return members[self._lane % len(members)]

    def _within_host(self, rank: int) -> list[int]:
        host = self._hosts.of[rank]
        speaker = self._speaker(host)
        return [speaker, *(member for member in self._hosts.members[host] if member != speaker)]

    def _host_above(self, host: int) -> int | None:
        if host == self._top:
            return None
        place = self._order.index(host)
        return self._top if place == 0 or not self._fan else self._order[(place - 1) // self._fan]

    def _hosts_below(self, host: int) -> Sequence[int]:
        if host == self._top:
            return self._order[:1] if self._fan else self._order
        first = self._order.index(host) * self._fan + 1
        return self._order[first : first + self._fan]

    def parent(self, rank: int) -> int | None:
        local_order = self._within_host(rank)
        if place := local_order.index(rank):
            return local_order[(place - 1) // _FAN_WITHIN_A_HOST]
        above = self._host_above(self._hosts.of[rank])
        return None if above is None else self._speaker(above)

    def children(self, rank: int) -> list[int]:
        local_order = self._within_host(rank)
        place = local_order.index(rank)
        first = place * _FAN_WITHIN_A_HOST + 1
        far = [] if place else map(self._speaker, self._hosts_below(self._hosts.of[rank]))
        return [*far, *local_order[first : first + _FAN_WITHIN_A_HOST]]

    def fold(self, rank: int, piece: Port, channel: int, outputs: Sequence[Port]) -> Step:
        """This rank's part in a reduction towards the top, which puts the result in `outputs`."""
        children, parent = self.children(rank), self.parent(rank)
        inputs = [piece, *(remote(c, channel, partial=bool(self.children(c))) for c in children)]
        if parent is None:
            return Step(inputs, outputs, terms=len(self._hosts.of))
        return Step(inputs, [remote(parent, channel, partial=bool(children))])

    def spread(self, rank: int, piece: Port, channel: int) -> list[Port]:
        """Where this rank puts what comes from above."""
        return [*(remote(child, channel) for child in self.children(rank)), piece]

    def pass_down(self, rank: int, piece: Port, channel: int) -> list[Step]:
        """Nothing at the top, where the data is already."""
        if (parent := self.parent(rank)) is None:
            return []
        return [Step([remote(parent, channel)], self.spread(rank, piece, channel))]


def once_to_each(hosts: Hosts, root: int) -> Tree:
    """For one of as many pieces as there are ranks. Among few hosts the root speaks to each itself.
    Among many that would connect every pair, so the piece goes round a ring."""
    count, stripe = len(hosts.members), hosts.local_rank(root)
    if count <= _MOST_HOSTS_IN_A_STAR:
        return Tree(hosts, range(count), 0, stripe, root)
    return Tree(hosts, [(hosts.of[root] + hop) % count for hop in range(count)], 1, stripe, root)


def binary(hosts: Hosts, stripes: int, root: int | None = None, *, double: bool) -> list[Tree]:
    """One for each stripe; or two, such that a host that has children in one has none in the other,
    and so all send alike."""
    forward = range(len(hosts.members))
    orders = [forward, forward[::-1]] if double else [forward]
    return [Tree(hosts, order, 2, stripe, root) for stripe in range(stripes) for order in orders]
