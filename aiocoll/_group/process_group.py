"""ProcessGroup: its device, how it ends, and what it tells the compiled base."""

import contextlib
import logging
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

from aiocoll._core.call import Call, Outcome
from aiocoll._core.native import Operation, Work, future_of, parse_rank, sweep, unreceived
from aiocoll._cuda import choice
from aiocoll._errors import CommunicationError
from aiocoll._faults import error_text
from aiocoll._group import folding, then  # noqa: F401  (The second gives Work its `then`.)
from aiocoll._group.accept import Accepting
from aiocoll._group.communicators import Communicators
from aiocoll._group.messages import Messages
from aiocoll._group.partial import PartialOperations
from aiocoll._group.shared import SharedArrays
from aiocoll._optypes import ANY, AnySource, Kind, check_keywords
from aiocoll._world import service, shutdown
from aiocoll._world.init import join_communicator
from aiocoll._world.options import GroupOptions, Options

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from aiocoll._device.side import DeviceSide

_logger = logging.getLogger("aiocoll")


class ProcessGroup(SharedArrays, Communicators, Accepting, PartialOperations):
    """Ranks that communicate. Get one from `aiocoll.run`, `aiocoll.init` or `from_mpi`.

    Every operation starts when it is called, and returns a `Work`. Any thread, task or loop may
    use a group. Leave an operation's arrays alone until it has finished.

    The end of a `with` or `async with` block closes the group, or aborts it on an exception.

    Keywords of every operation:
        sync_op: True blocks until it has finished, and False returns at once. By default a call
            blocks unless an event loop is running in its thread.
        timeout: Seconds, or `math.inf`. Collectives default to the group's; messages have none.
        name: For collectives. Named ones match by name, and the rest in the order of the calls.
        stream: For arrays on a GPU, the CUDA stream of your kernels. By default, the current one.
        use_calc_stream: True implies `sync_op`. On a GPU, the operation then runs on `stream`.

    Errors of every Work:
        MismatchError: The ranks' calls differ, or a message does not fit. No array was changed.
        OperationTimeout: The deadline has passed. `missing` has the ranks that were late.
        PeerFailedError: A rank that was needed has failed or left. `ranks` says which.
        DeadlockError: Ranks are blocked waiting for each other.
        GroupClosedError: This rank has closed the group. The call itself raises it afterwards.

    Attributes:
        rank: This rank's number in the group, from 0.
        size: The number of members.
    """

    __module__ = "aiocoll"

    _closer: "Work[None] | None" = None
    _is_aborted = False
    _fences: "Sequence[Work[None]]" = ()

    def __init__(self) -> None:
        raise TypeError("get a ProcessGroup from aiocoll.run, aiocoll.init or from_mpi")

    @classmethod
    def from_mpi(cls, comm: "Intracomm", **options: Unpack[GroupOptions]) -> "ProcessGroup":
        """Make a world over the ranks of an mpi4py communicator. All of them must call.

        Args:
            comm: An intracommunicator. The world works on a duplicate, so it is left as it is.
            options: Those of `aiocoll.init`, which also has the errors.

        It blocks, and Ctrl-C ends it.
        """
        check_keywords("from_mpi", options, GroupOptions.__annotations__)
        parsed = Options(**options)
        return ProcessGroup._world(join_communicator(comm, parsed), parsed)

    @property
    def device(self) -> Any:
        """The `cupy.cuda.Device` that the group's device arrays are on; None without a GPU."""
        try:
            return choice.gpu_for(self._options.device, self._runtime.network.local_rank).device
        except CommunicationError:
            return None

    @property
    def stream(self) -> Any:
        """The group's own CUDA stream; None without a GPU."""
        if self._side is None and (self._closed or self.device is None):
            return None
        return self._open_side().stream

    def _open_side(self) -> "DeviceSide":
        from aiocoll._device.side import DeviceSide  # Programs without a GPU need none of it.

        with self._runtime.lock:
            if self._side is None:
                self._side = DeviceSide(self._runtime.network, self._options, self.rank, self.size)
            side: DeviceSide = self._side
            return side

    def _may_be_sent_device_arrays(self) -> bool:
        return self._side is not None or (choice.program_uses_cuda() and self.device is not None)

    def _gpu_to_offer(self) -> "DeviceSide | None":
        with self._runtime.lock, contextlib.suppress(CommunicationError):
            if self._side is not None or (not self._closed and self._may_be_sent_device_arrays()):
                side = self._open_side()
                side.require_nccl()
                return side
        return None

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"<ProcessGroup {self._label}, rank {self.rank} of {self.size}{state}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        """A group is this rank's place among the others, so the copies of a model share it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle {self!r}: a group works only in the process that joined it. Save or "
            "send the arrays without it, or leave it out in its holder's __getstate__, and give "
            "the loaded object a group of the process that loads it"
        )

    def messages(self, src: int | AnySource = ANY, tag: int | AnySource = 0) -> Messages:
        """Iterate, with `async for`, over the objects that are sent here.

        Args:
            src: The sender, or `aiocoll.ANY`.
            tag: That of the sends, or `aiocoll.ANY`.

        Returns:
            An iterator of `Message`, which ends once its sources have closed. It raises
            `PeerFailedError` once for each source that fails, and may be used again after that.

        Raises:
            TypeError, ValueError: `src` is no rank of the group.

        Cancelling a step loses no message, and the iterator goes on.
        """
        return Messages(self, src if src is ANY else parse_rank(src, self.size, "src"), tag)

    def close(self) -> None:
        """Let started operations finish, withdraw unmatched receives, and free everything.

        Not collective. Subgroups stay open. Closing twice is harmless. An operation's error goes
        to its own Work, and is not raised here. Ctrl-C turns the closing into an abort.
        """
        if not self._is_inherited():
            try:
                self._start_closing().wait()
            except BaseException as error:
                self._abort_for(error)
                raise
            self._finish_closing()
            service.join_if_idle()

    async def aclose(self) -> None:
        """`close` without blocking the loop. It raises no operation's error.

        If this is cancelled, the closing goes on.
        """
        if not self._is_inherited():
            await self._start_closing()
            self._finish_closing()

    def abort(self) -> None:
        """Leave at once. It neither waits nor raises.

        Pending operations raise `GroupClosedError` here, and peers that need this rank get
        `PeerFailedError`.
        """
        self._abort_for(None)

    def _start_closing(self, timeout: float = math.inf) -> "Work[None]":
        if (closer := self._closer) is None:
            if not self._closed:  # Or else it is aborted.
                self._report_unreceived()
                self._fences = self._follow_untracked()
            closer = self._closer = self._leave(timeout)
            if not future_of(closer).is_done:
                self._runtime.watch_closing(self)
            future_of(closer).when_done(self._finish_closing)
        return closer

    def _report_unreceived(self) -> None:
        if messages := unreceived(self, None):
            _logger.warning(
                "rank %d is closing %s, and drops what it never received: messages %s",
                self.rank,
                self._title,
                error_text.name_messages(messages),
            )

    def _finish_closing(self) -> None:
        self._settle_all()
        with self._runtime.lock:
            if self._side is not None:
                self._close_side(self._side)
            self._runtime.remove_group(self)

    def _close_side(self, side: "DeviceSide") -> None:
        """Nobody may ever ask how the operations with no event ended, so a failure is logged."""
        fences, self._fences = self._fences, ()
        for fence in map(future_of, fences):
            assert isinstance(fence, Operation)
            call = fence.call()
            is_news = call.communicator not in side.failures_seen
            if is_news and call.outcome not in (Outcome.SUCCESS, Outcome.CLOSED):
                _logger.warning(
                    "operations with use_calc_stream=True may have given wrong results, because "
                    "their NCCL communicator was aborted: %s",
                    error_text.why_aborted(self, call),
                )
        sweep()  # Eager sends are traced, and their loss is logged, as they go.
        side.close()

    def _abort_for(self, error: BaseException | None) -> None:
        if self._is_inherited() or self._is_aborted:  # Again would cut the goodbye short.
            return
        if self._closer is None or not future_of(self._closer).is_done:
            self._closer = None  # Aborting finishes it, perhaps with the goodbye still to be sent.
            self._abort(error_text.goodbye_for(error).encode())
        self._start_closing(shutdown.FLUSH_SECONDS)
        self._is_aborted = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if shutdown.is_failure(error):
            self._abort_for(error)
        else:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if shutdown.is_failure(error):
            self._abort_for(error)
        else:
            await self.aclose()

    def __del__(self) -> None:
        # A finalizer can run in the middle of anything, so the service thread does the closing.
        if hasattr(self, "_runtime") and not self._closed and not self._is_inherited():
            service.call_soon(self._start_closing)

    # The compiled base calls these.

    def _explain(self, call: Call) -> Exception:
        is_late_send = call.outcome == Outcome.TIMEOUT and call.op_type.kind is Kind.SEND
        if is_late_send and call.partner is not None and not self._is_inherited():
            self._runtime.notices.ping(self._members[call.partner])  # For the closing's sake.
        return error_text.explain(self, call)

    def _fold_in_rounds(
        self, operation: Operation, load: Callable[[], Any], fn: folding.Function, seconds: float
    ) -> None:
        folding.start(self, operation, load, fn, seconds)

    def _wait_timed_out(self, call: Call, seconds: float) -> Exception:
        return error_text.wait_timeout(self, call, seconds)

    def _warn_unawaited(self, call: Call) -> None:
        consequence = ", so it was withdrawn" if call.op_type.kind is Kind.RECEIVE else ""
        message = f"{call} was never awaited or waited for{consequence}"
        warnings.warn_explicit(message, RuntimeWarning, call.file, call.line)

    def _report_late_failure(self, call: Call) -> None:
        reason = error_text.why_aborted(self, call)
        # NumPy cannot name a dtype once Python has begun to drop its modules.
        what = f"the call at {call.site}" if sys.is_finalizing() else call
        _logger.warning("an operation failed after its call: %s: %s", what, reason)

    def _report_lost_message(self, reason: str) -> None:
        _logger.error("a receive was dropped, and its message is lost: %s", reason)

    def _report_lost_send(self, call: Call) -> None:
        _logger.warning("nobody waited for a send that failed: %s", self._explain(call))
