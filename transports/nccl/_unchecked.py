"""Unnamed collectives of a group with `check=False`, which are launched in the order of the calls.

The first of each kind is matched all the same: NCCL makes it wait for every rank in any case.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from aiocoll._core.native import DeviceCall, DirectLaunches
from aiocoll._cuda.packing import Scratch
from aiocoll._device.communicators import Breakdown
from aiocoll._device.operation import Launched, Operation
from aiocoll._device.transfers import Even

from ._communicator import NcclCommunicator
from ._lowering import Lowering, must_copy_input, native_call

if TYPE_CHECKING:
    from aiocoll._device.side import DeviceSide

_PREFIX = "unchecked "


class Backlog(set[Operation]):
    """Those of all groups on one device that the conductor has yet to launch."""


class Unchecked(DirectLaunches):
    def __init__(
        self,
        side: "DeviceSide",
        communicator: NcclCommunicator,
        backlog: Backlog,
        hand_over: Callable[[DeviceCall], Operation],
    ) -> None:
        super().__init__(communicator, backlog, side.station.launcher.lock, side.gpu, Launched)
        self._side, self._gpu, self._hand_over = side, side.gpu, hand_over
        self._totals: dict[int, int] = {}  # Of the members that have closed.
        self._in_graphs: list[object] = []  # Temporaries, which each replay uses again.

    # The compiled base calls these three.

    def _must_copy_input(self, call: DeviceCall) -> bool:
        return must_copy_input(Even.of(call), self._side.rank)

    def _fail(self, launched: Launched, error: Exception) -> Operation:
        launched.fail(error)
        launched.may_be_unlaunched = True  # So that the call raises.
        return launched

    def _lower(self, call: DeviceCall, comm: Any) -> None:
        side, stream = self._side, call.stream
        with self._gpu.using(stream):
            scratch = Scratch(self._gpu, stream)
            Lowering(comm, side.rank, side.size, scratch).even(Even.of(call))
            if scratch.temporaries and stream.is_capturing():
                self._in_graphs.append(scratch.temporaries)

    def enlist(self, operation: Operation) -> bool:
        """Gives it to the conductor. Says whether it must be matched."""
        call = operation.call
        operation.communicator = self._communicator
        self._backlog.add(operation)
        if call.uneven is not None:
            return True
        if call.kind in self._kinds:
            self._count += 1
            operation.instance = f"{_PREFIX}{self._count}"
            return False
        self._kinds[call.kind] = native_call(Even.of(call), self._side.size)
        return True

    @contextlib.contextmanager
    def waiting(self, operation: Operation) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if operation.call.uneven is None and self._communicator.breakdown is None:
                self._forget_kind_of(operation)
            raise
        finally:
            self._backlog.discard(operation)

    def _forget_kind_of(self, unmatched: Operation) -> None:
        """Other ranks may not have seen it, so its next call must be matched too."""
        kind = unmatched.call.kind
        self._kinds.pop(kind, None)
        others = self._backlog - {unmatched}
        if any(
            each.communicator is self._communicator and each.call.kind == kind for each in others
        ):
            text = (
                "with check=False, a call skipped matching although the first call of its kind "
                "did not match. Make a new group with shrink()"
            )
            self._communicator.break_down(Breakdown("fault", text=text))

    def has_called(self, instance: str) -> bool:
        return not instance.startswith(_PREFIX) or int(instance[len(_PREFIX) :]) <= self._count

    def tell_total(self) -> None:
        for member in range(self._side.size):
            self._side.tell(member, total=self._count)

    def hear_total(self, member: int, total: int) -> None:
        self._totals[member] = total

    def inspect(self) -> None:
        if absent := [member for member, total in self._totals.items() if total < self._count]:
            self._communicator.break_down(Breakdown("peer", absent))
