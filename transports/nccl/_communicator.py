"""A lane with an NCCL communicator, which is made at the lane's first launch."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiocoll._device import seam
from aiocoll._device.lanes import Breakdown, Lane
from aiocoll._device.seam import Stream
from aiocoll._errors import CommunicationError
from aiocoll._promises import Latch

if TYPE_CHECKING:
    from aiocoll._device.side import DeviceSide

_HEAD_START = 0.05  # For the news, over the garbage that aborted kernels may pass on.
_PATIENCE = 1.0  # Both abort and destroy can hang.


class Communicator(Lane):
    advice = " Its NCCL communicator is aborted: make a new group with shrink()."

    def __init__(self, side: "DeviceSide", name: str, members: Sequence[int]) -> None:
        super().__init__(members)
        self.name, self._side = name, side
        self.unique_id: bytes | None = None
        self.handle: Any = None
        # Of its last operation that has no event. NCCL runs the earlier ones before it.
        self.untracked_stream: Stream | None = None
        self._aborted = Latch()
        self._was_told = False
        self._lock = threading.Lock()

    def connect(self) -> Any:
        """On the launcher. The first time, it blocks until every member has come."""
        if self.handle is None and self.breakdown is None:
            rank = self.members.index(self._side.rank)
            handle = seam.nccl().NcclCommunicator(len(self.members), self.unique_id, rank)
            with self._lock:
                if self.breakdown is None:
                    self.handle = handle
            if self.handle is not handle:
                handle.abort()
        if (handle := self.handle) is None:
            raise CommunicationError("its NCCL communicator is aborted")
        return handle

    def inspect(self) -> None:
        """NCCL may never notice a death on its own host, so the engine's word comes first."""
        if self.breakdown is not None:
            return
        if dead := [member for member in self._side.control.failed_ranks if member in self.members]:
            self.break_down(Breakdown("peer", dead))
        elif self.handle is not None:
            try:
                self.handle.check_async_error()
            except Exception as error:
                self.break_down(Breakdown.of(error, self._side.rank))

    def hear(self, breakdown: Breakdown) -> None:
        self._was_told = True
        self.break_down(breakdown)

    def _abort(self, breakdown: Breakdown) -> None:
        if breakdown.kind in ("timeout", "fault") and not self._was_told:  # All see the others.
            for member in self.members:
                if member != self._side.rank:
                    self._side.tell(member, lane=self.name, breakdown=breakdown)
        with self._lock:
            handle, self.handle = self.handle, None

        def abort() -> None:
            try:
                if handle is not None:
                    time.sleep(_HEAD_START)
                    with self._side.gpu.using():
                        handle.abort()
            finally:
                self._aborted.open()

        try:
            threading.Thread(target=abort, name="aiocoll abort", daemon=True).start()
        except RuntimeError:  # The interpreter is ending. Collecting it would call destroy.
            _kept_for_good.append(handle)
            self._aborted.open()

    async def close(self) -> None:
        side = self._side
        with contextlib.suppress(TimeoutError):
            if self.breakdown is not None:
                await asyncio.wait_for(self._aborted, _PATIENCE)
            elif self.handle is not None:
                handle, self.handle = self.handle, None

                def destroy() -> None:
                    with side.gpu.using():
                        handle.destroy()

                _kept_for_good.append(handle)
                await asyncio.wait_for(side.station.launcher.run(destroy), _PATIENCE)
                _kept_for_good.remove(handle)


_kept_for_good: list[Any] = []
