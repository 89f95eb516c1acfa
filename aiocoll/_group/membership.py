"""Making a group: a world's first, and others from it."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar, Unpack

import numpy as np

from aiocoll._arrays.dtypes import Array
from aiocoll._core.native import Operation, Work, future_of, parse_integer, parse_rank
from aiocoll._faults.members import WORLD_CONTEXT
from aiocoll._optypes import CollectiveOptions
from aiocoll._plans.select import Planner
from aiocoll._plans.steps import Topology
from aiocoll._world.options import Options
from aiocoll._world.routing import NetworkLink
from aiocoll._world.runtime import OpenGroup, Runtime

T = TypeVar("T")
# Between hosts a message costs more than one more round does.
_RADIX_ON_ONE_HOST, _RADIX_ACROSS_HOSTS = 8, 4
_DEEPEST_LABEL = 4  # Below it, a group's subgroups are numbered with its siblings.


def new_context() -> int:
    """What each member proposes as the number of a new group. The first member's counts."""
    return secrets.randbits(62) + WORLD_CONTEXT + 1


def _settle(work: "Work[Any]") -> None:
    if (future := future_of(work)).is_done:
        future.evaluate()


class Membership(OpenGroup):
    _runtime: Runtime
    _options: Options
    _unsettled: "set[Work[Any]]"
    _subgroup_labels: Iterator[str]
    _shrink_numbers: "itertools.count[int]"
    _is_made = False

    def _make(
        self,
        runtime: Runtime,
        options: Options,
        context: int,
        members: Sequence[int],
        labels: Iterator[str],
        *,
        passes_labels_on: bool = False,
    ) -> Self:
        """Of a blank group. If Ctrl-C interrupts it, another call finishes it."""
        if self._is_made:
            return self
        network = runtime.network
        self._closed = True  # Until it is whole.
        self._runtime, self._options, self._serializer = runtime, options, options.serializer
        self._label, self._unsettled, self._shrink_numbers = next(labels), set(), itertools.count()
        if not passes_labels_on and self._label.count("/") < _DEEPEST_LABEL:
            labels = map(f"{self._label}/{{}}".format, itertools.count(1))
        self._subgroup_labels = labels
        tuning, hosts = network.tuning, tuple(network.hosts_for_plans[peer] for peer in members)
        spans_hosts = len(set(hosts)) > 1
        radix = tuning.radix or (_RADIX_ACROSS_HOSTS if spans_hosts else _RADIX_ON_ONE_HOST)
        topology = Topology(
            members.index(network.rank), len(members), hosts if spans_hosts else None
        )
        planner = Planner(topology, tuning.inline_bytes)
        self._open(
            runtime.engine, context, members, planner, radix, options.timeout, options.sync_op
        )
        runtime.add_group(self, options.timeout, is_world=context == WORLD_CONTEXT)
        self._is_made, self._closed = True, False
        return self

    @classmethod
    def _blank(cls) -> Self:
        return cls.__new__(cls)

    @classmethod
    def _world(cls, runtime: Runtime, options: Options) -> Self:
        everyone = range(len(runtime.network.routes))
        return cls._blank()._make(runtime, options, WORLD_CONTEXT, everyone, iter(["world"]))

    def _subgroup(self, context: int, members: Sequence[int], blank: Self | None = None) -> Self:
        group = self._blank() if blank is None else blank
        return group._make(self._runtime, self._options, context, members, self._subgroup_labels)

    def _shrunk(self, context: int, members: Sequence[int]) -> Self:
        """Its subgroups are numbered with this group's, so labels do not grow at each shrink."""
        parts = self._runtime, self._options, context, members, self._subgroup_labels
        return self._blank()._make(*parts, passes_labels_on=True)

    def _is_over_network(self, member: int) -> bool:
        return isinstance(self._runtime.network.routes[self._members[member]], NetworkLink)

    @property
    def local_rank(self) -> int:
        """This rank's place among the members on its host."""
        return self._neighbours.index(self.rank)

    @property
    def _neighbours(self) -> list[int]:
        """The members on this host."""
        hosts = [self._runtime.network.hosts[peer] for peer in self._members]
        return [member for member, host in enumerate(hosts) if host == hosts[self.rank]]

    def split(
        self, color: int | None, key: int = 0, **options: Unpack[CollectiveOptions]
    ) -> "Work[Self | None]":
        """Divide the group into subgroups. Every member calls.

        Args:
            color: Members with the same integer form a group. None joins no group.
            key: An integer that orders the new group. Ties keep this group's order.

        Returns:
            A Work for this rank's new group, or for None.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait, and the group is made all the same. `ProcessGroup` lists the
        keywords and the Work's errors.
        """

        def choose(table: Array) -> list[int]:
            alike = np.flatnonzero((table[:, 0] == 1) & (table[:, 1] == color)).tolist()
            return sorted(alike, key=lambda member: table[member, 2]) if color is not None else []

        with self._refusing("split", **options):
            row = [color is not None, 0 if color is None else parse_integer(color, "color")]
            row.append(parse_integer(key, "key"))
            if any(not -(2**63) <= number < 2**63 for number in row):
                raise ValueError("color and key must fit in 64 bits")
        return self._regroup("split", "", row, choose, options)

    def new_group(
        self, ranks: Iterable[int], **options: Unpack[CollectiveOptions]
    ) -> "Work[Self | None]":
        """Make one subgroup. Every member calls, with the same list.

        Args:
            ranks: Ranks of this group, in the order that they are to have.

        Returns:
            A Work for the new group on those ranks, and for None on the others.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait, and the group is made all the same. `ProcessGroup` lists the
        keywords and the Work's errors.
        """
        with self._refusing("new_group", **options):
            chosen = [parse_rank(rank, self.size, "each of ranks") for rank in ranks]
            if len(set(chosen)) < len(chosen):
                raise ValueError(f"ranks names a rank twice: {chosen}")
        return self._regroup("new_group", str(chosen), [], lambda _table: chosen, options)

    def _regroup(
        self,
        op_type: str,
        signature: str,
        row: list[int],
        choose: Callable[[Array], list[int]],
        options: CollectiveOptions,
    ) -> "Work[Self | None]":
        blank = self._blank()

        def finish(table: Array) -> Any:
            if self.rank not in (chosen := choose(table)):
                return None
            members = [self._members[member] for member in chosen]
            return self._subgroup(int(table[chosen[0], -1]), members, blank)

        return self._agree(op_type, signature, [*row, new_context()], finish, options)

    def _agree(
        self,
        op_type: str,
        signature: str,
        row: Sequence[int],
        finish: Callable[[Array], T],
        options: CollectiveOptions,
    ) -> "Work[T]":
        """Gathers each member's `row`. The effects of `finish` come about even if nobody waits.

        `finish` is called again if Ctrl-C interrupts it.
        """
        own, table = np.array(row, np.int64), np.empty((self.size, len(row)), np.int64)
        work = self._gather_table(op_type, signature, own, table, lambda: finish(table), **options)

        def settle() -> None:
            _settle(work)
            self._unsettled.discard(work)

        self._unsettled.add(work)
        future_of(work).when_done(settle)
        return work

    def _settle_all(self) -> None:
        for work in list(self._unsettled):
            _settle(work)

    def shrink(
        self,
        *,
        min_size: int = 1,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        timeout: float | None = None,
        stream: Any = None,
    ) -> "Work[Self]":
        """Make a group of the members that are still there. All of them must call.

        It works on a group whose collectives have failed.

        Args:
            min_size: The fewest that may go on. A majority rules out two groups after a partition.
            timeout: Members that have not called when the first caller's is over are left out.

        Returns:
            A Work for the new group, which is the same on each survivor and keeps their order. On a
            rank that was left out, it raises `OperationTimeout`. With fewer than `min_size`, it
            raises `PeerFailedError` on all of them.

        Raises:
            TypeError, ValueError: `min_size` is not a positive integer.
            GroupClosedError: This rank has closed the group.

        Cancelling ends only the wait. `ProcessGroup` lists the other keywords.
        """
        if (least := parse_integer(min_size, "min_size")) < 1:
            raise ValueError(f"min_size must be at least 1, not {least}")

        def start(operation: Operation, seconds: float) -> None:
            self._runtime.shrinking.begin(operation, next(self._shrink_numbers), seconds, least)

        return self._manual(
            "shrink", start, sync_op=sync_op, use_calc_stream=use_calc_stream, timeout=timeout
        )
