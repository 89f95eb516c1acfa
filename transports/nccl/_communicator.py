"""An NCCL communicator, which is made at its first launch."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiocoll._core.native import Future
from aiocoll._cuda import seam
from aiocoll._cuda.seam import Stream
from aiocoll._device.communicators import Breakdown, Communicator
from aiocoll._errors import CommunicationError

if TYPE_CHECKING:
    from aiocoll._device.side import DeviceSide

_logger = logging.getLogger("aiocoll")
_POLL_SECONDS = 0.05
_SET_UP_SECONDS = 60.0
_HEAD_START = 0.05  # For the news, over the garbage that aborted kernels may pass on.
_PATIENCE = 1.0  # Both abort and destroy can hang.


class NcclCommunicator(Communicator):
    advice = " Its NCCL communicator is aborted: make a new group with shrink()."

    def __init__(self, side: "DeviceSide", name: str, members: Sequence[int]) -> None:
        super().__init__(side, name, members)
        self.unique_id: bytes | None = None
        self.handle: Any = None
        # Of its last operation that has no event. NCCL runs the earlier ones before it.
        self.untracked_stream: Stream | None = None
        self._aborted = Future()
        self._lock = threading.Lock()

    @property
    def least_seconds(self) -> float:
        return _SET_UP_SECONDS if self.handle is None else super().least_seconds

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

    def _abort(self) -> None:
        with self._lock:
            handle, self.handle = self.handle, None

        def abort() -> None:
            try:
                if handle is not None:
                    time.sleep(_HEAD_START)
                    with contextlib.suppress(RuntimeError):  # After a CUDA error, abort anyway.
                        self._side.gpu.adopt_thread()
                    handle.abort()
            finally:
                self._aborted.finish()

        try:
            threading.Thread(target=abort, name="aiocoll abort", daemon=True).start()
        except RuntimeError:  # The interpreter is ending. Collecting it would call destroy.
            _kept_for_good.append(handle)
            self._aborted.finish()

    async def wait_for_untracked(self) -> None:
        """At the close. Nobody may ever ask how these operations ended, so a failure is logged."""
        if self.untracked_stream is None:
            return
        try:
            await self._reach_end_of(self._side.gpu.for_any_thread(self.untracked_stream))
        except RuntimeError as error:
            self.break_down(Breakdown.of(error, self._side.rank))
        breakdown = self.breakdown
        if breakdown is not None and breakdown.kind != "closed" and not self.failure_was_seen:
            _logger.warning(
                "operations with use_calc_stream=True may have given wrong results, because "
                "their NCCL communicator was aborted: %s",
                breakdown.summary(),
            )

    async def _reach_end_of(self, stream: Stream) -> None:
        if self.breakdown is not None:
            return
        side, deadline = self._side, time.monotonic() + self._side.timeout
        end = side.station.watcher.watch(stream, side.gpu.record(stream), stream)
        while self.breakdown is None and not end.is_done:
            if time.monotonic() > deadline:
                self.break_down(Breakdown("timeout"))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(end, _POLL_SECONDS)
        if end.error is not None:
            raise end.error

    async def close(self) -> None:
        side = self._side
        with contextlib.suppress(TimeoutError, RuntimeError):  # The second is CUDA's.
            if self.breakdown is not None:
                await asyncio.wait_for(self._aborted, _PATIENCE)
            elif self.handle is not None:
                handle, self.handle = self.handle, None
                _kept_for_good.append(handle)
                await asyncio.wait_for(side.station.launcher.run(handle.destroy), _PATIENCE)
                _kept_for_good.remove(handle)


_kept_for_good: list[Any] = []
