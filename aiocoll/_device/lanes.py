"""Lanes: sets of device operations that fail together, because they share a communicator."""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from aiocoll import _explaining
from aiocoll._calls import Outcome
from aiocoll._core.native import Work
from aiocoll._errors import CommunicationError, OperationTimeout, PeerFailedError, name_ranks

if TYPE_CHECKING:
    from aiocoll._device.operation import Operation

_KERNEL_EXIT_SECONDS = 1.0


class Breakdown(NamedTuple):
    """Why a lane broke. It is fit for JSON."""

    kind: Literal["peer", "timeout", "fault", "closed"]
    ranks: Sequence[int] = ()  # Who failed, was missing, or met the fault.
    text: str = ""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Breakdown":
        if isinstance(error, PeerFailedError):
            return cls("peer", error.ranks)
        if isinstance(error, OperationTimeout):
            return cls("timeout", error.missing)
        if isinstance(error, CommunicationError):
            return cls("fault", text=str(error))
        return cls("fault", [rank], f"{type(error).__name__}: {error}")

    def error_for(self, opening: "Work[Any]", lane: "Lane") -> Exception:
        group, call = opening._group, opening._call()
        subject = _explaining.in_group(group, call)
        # An error from NCCL may be only the effect of a death.
        failed = [member for member in group.failed_ranks if member in lane.members]
        if self.kind == "peer" or (self.kind == "fault" and self.ranks and failed):
            culprit = (self.ranks if self.kind == "peer" else failed)[0]
            blamed = dataclasses.replace(call, outcome=Outcome.PEER_GONE, culprit=culprit)
            return _explaining.peer_failure(group, blamed)
        if self.kind == "closed":
            return _explaining.explain(group, dataclasses.replace(call, outcome=Outcome.CLOSED))
        if self.kind == "timeout":
            finding = "every rank is ready for it, so an earlier operation or NCCL is stuck"
            if self.ranks:
                finding = f"{name_ranks(self.ranks)} had not reached it (stopped, or stuck?)"
            which = f"{subject} timed out on the device"
            if self.text and self.text != call.text:
                which = f"{subject} failed, because {self.text} timed out on the device"
            return OperationTimeout(f"{which}: {finding}.{lane.advice}", missing=self.ranks)
        if not self.ranks:
            return CommunicationError(f"{subject} failed: {self.text}")
        return CommunicationError(
            f"{subject} failed: the device of {name_ranks(self.ranks)} reported {self.text}."
            + lane.advice
        )


class Lane:
    """Only the conductor changes it. Once broken, it stays so."""

    advice = ""

    def __init__(self, members: Sequence[int]) -> None:
        self.members = members
        self.breakdown: Breakdown | None = None
        self.operations: set[Operation] = set()

    def break_down(self, breakdown: Breakdown) -> None:
        if self.breakdown is not None:
            return
        # First: once the communicator is aborted, events happen over garbage.
        self.breakdown = breakdown
        loop = asyncio.get_running_loop()
        for operation in self.operations:
            assert operation.task is not None
            if operation.launched.is_open:  # Its arrays are free once its kernels have exited.
                loop.call_later(_KERNEL_EXIT_SECONDS, operation.task.cancel)
            else:
                operation.task.cancel()
        self._abort(breakdown)

    def inspect(self) -> None:
        """Break down if there is a reason to. Only a communicator can give one."""

    def _abort(self, breakdown: Breakdown) -> None:
        """A lane with a communicator has more to do."""
