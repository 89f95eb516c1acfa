"""Communicators: sets of device operations that fail together, on all their ranks."""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from aiocoll._core import native
from aiocoll._core.call import Outcome
from aiocoll._errors import CommunicationError, OperationTimeout, PeerFailedError, name_ranks
from aiocoll._faults import error_text

if TYPE_CHECKING:
    from aiocoll._device.operation import Operation
    from aiocoll._device.side import DeviceSide

_KERNEL_EXIT_SECONDS = 1.0
_MATCHED_SECONDS = 5.0


class Breakdown(NamedTuple):
    """Why a communicator broke. It is fit for JSON."""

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

    def summary(self) -> str:
        if self.kind == "peer":
            return f"{name_ranks(self.ranks)} failed"
        if self.kind == "timeout":
            return f"{self.text or 'an operation'} timed out on the device"
        if self.ranks:
            return f"the device of {name_ranks(self.ranks)} reported {self.text}"
        return self.text

    def error_for(self, handshake: native.Operation, communicator: "Communicator") -> Exception:
        group, call = handshake.group, handshake.call()
        subject = error_text.in_group(group, call)
        # An error from NCCL may be only the effect of a death.
        failed = [member for member in group.failed_ranks if member in communicator.members]
        if self.kind == "peer" or (self.kind == "fault" and self.ranks and failed):
            culprit = (self.ranks if self.kind == "peer" else failed)[0]
            blamed = dataclasses.replace(call, outcome=Outcome.PEER_GONE, culprit=culprit)
            return error_text.peer_failure(group, blamed)
        if self.kind == "closed":
            return error_text.explain(group, dataclasses.replace(call, outcome=Outcome.CLOSED))
        if self.kind == "timeout":
            finding = "every rank is ready for it, so an earlier operation or NCCL is stuck"
            if self.ranks:
                finding = f"{name_ranks(self.ranks)} had not reached it (stopped, or stuck?)"
            which = f"{subject} timed out on the device"
            if self.text and self.text != call.text:
                which = f"{subject} failed, because {self.summary()}"
            return error_text.timeout(
                group, f"{which}: {finding}.{communicator.advice}", self.ranks
            )
        advice = f".{communicator.advice}" if self.ranks else ""
        return CommunicationError(f"{subject} failed: {self.summary()}{advice}")


class Communicator:
    """Only the conductor changes it. Once broken, it stays so."""

    advice = ""

    def __init__(self, side: "DeviceSide", name: str, members: Sequence[int]) -> None:
        """`name` is the same on all the members."""
        self._side, self.name, self.members = side, name, members
        self.breakdown: Breakdown | None = None
        self.operations: set[Operation] = set()
        self.failure_was_seen = False

    @property
    def least_seconds(self) -> float:
        """A matched message can only be aborted, so it gets this long, whatever its timeout."""
        return _MATCHED_SECONDS

    def break_down(self, breakdown: Breakdown) -> None:
        if self.breakdown is None and breakdown.kind in ("timeout", "fault"):  # All see the rest.
            for member in self.members:
                if member != self._side.rank:
                    self._side.tell(member, communicator=self.name, breakdown=breakdown)
        self.hear(breakdown)

    def hear(self, breakdown: Breakdown) -> None:
        """Break down, and tell nobody."""
        if self.breakdown is not None:
            return
        # First: once the communicator is aborted, events happen over garbage.
        self.breakdown = breakdown
        loop = asyncio.get_running_loop()
        for operation in self.operations:
            assert operation.task is not None
            if operation.launched.is_done:  # Its arrays are free once its kernels have exited.
                loop.call_later(_KERNEL_EXIT_SECONDS, operation.task.cancel)
            else:
                operation.task.cancel()
        self._abort()

    def inspect(self) -> None:
        """Break down if there is a reason to. Only NCCL can give one."""

    def _abort(self) -> None:
        """NCCL's has more to do."""
