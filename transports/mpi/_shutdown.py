"""The end of a process that MPI started: all ranks leave together, or a failed one ends the job."""

import contextlib
import ctypes
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from aiocoll.transports.mpi._library import dead_ranks, finalize_if_ours, is_running, wait
from aiocoll.transports.mpi._parent import stop_creating

from aiocoll import _settings
from aiocoll._core.native import running_time
from aiocoll._errors import CommunicationError, OperationTimeout, name_ranks
from aiocoll._os import processes

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_farewell: "Intracomm | None" = None


def prepare_farewell(new_communicator: Callable[[], "Intracomm"]) -> None:
    """Collective over the world. Only the first call counts."""
    global _farewell
    if _farewell is None:
        _farewell = new_communicator()


def _wait_for_all_to_exit(give_up: Callable[[], bool]) -> bool:
    """MPI_Finalize would wait too, but with no deadline. False if they may not have."""
    global _farewell
    from mpi4py import MPI

    farewell, _farewell = _farewell, None
    if farewell is None:
        return MPI.COMM_WORLD.size == 1
    _spare_finalize_the_dead()
    with contextlib.suppress(MPI.Exception):
        if not dead_ranks(farewell):
            all_came = wait(farewell.Ibarrier(), lambda: give_up() or bool(dead_ranks(farewell)))
            return all_came and not dead_ranks(farewell)
    return False


def _spare_finalize_the_dead() -> None:
    """Told to outlive deaths, Open MPI 5 still waits for the dead in MPI_Finalize, now and then."""
    from mpi4py import MPI

    library = ctypes.CDLL(MPI.__file__)
    with contextlib.suppress(ValueError):  # Another MPI.
        if ctypes.c_bool.in_dll(library, "ompi_ftmpi_enabled"):
            ctypes.c_bool.in_dll(library, "ompi_async_mpi_finalize").value = True


class _Survivors:
    """MPI ends only with all its ranks. If one has left some behind, all tell each other when they
    are through, so that a rank that stays silent does not keep the job for ever."""

    def __init__(self, farewell: "Intracomm", silent: Mapping[int, tuple[int, float]]) -> None:
        self._farewell, self._silent = farewell, dict(silent)
        self._through: set[int] = set()
        self._waited, self._looked_at, self._has_warned = 0.0, running_time(), False

    def _tell_all(self) -> None:
        farewell, own = self._farewell, processes.process_identity()
        self._through.add(own)
        others = set(range(farewell.size)) - {farewell.rank} - dead_ranks(farewell)
        self._sends = [farewell.isend(own, rank) for rank in others]

    def overdue(self) -> OperationTimeout | None:
        """Call it often."""
        from mpi4py import MPI

        with contextlib.suppress(MPI.Exception):  # A rank has died, and the leaving sees to that.
            if not self._through and (self._silent or self._farewell.iprobe()):
                self._tell_all()
            while self._through and (message := self._farewell.improbe()) is not None:
                self._through.add(message.recv())
        before, self._looked_at = self._looked_at, running_time()
        absent = [self._silent[process] for process in self._silent.keys() - self._through]
        alive = self._farewell.size - len(dead_ranks(self._farewell))
        if not absent or len(self._through) + len(absent) < alive:
            return None
        self._waited += self._looked_at - before
        ranks, timeout = sorted(rank for rank, _ in absent), max(each for _, each in absent)
        text = f"MPI cannot end without world {name_ranks(ranks)}, which did not answer"
        if self._waited > _settings.warn_after() and not self._has_warned:
            self._has_warned = True
            logging.getLogger("aiocoll").warning("%s; waiting %g s more", text, timeout)
        is_late = self._waited > _settings.warn_after() + timeout
        return OperationTimeout(text, missing=ranks) if is_late else None


class MpiJob:
    """`close_groups` is called if the program finalizes MPI itself."""

    def __init__(self, close_groups: Callable[[], bool]) -> None:
        from mpi4py import MPI

        self._close_groups, self._is_over = close_groups, False
        self._timer: threading.Timer | None = None
        self._ending = threading.Lock()
        self._survivors: _Survivors | None = None
        # MPI_Finalize begins by freeing these attributes.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=self._before_finalize), None)

    def _before_finalize(self, *_attribute: object) -> None:
        if not self._is_over and self._close_groups():
            self._is_over = True
            _wait_for_all_to_exit(lambda: self._is_past(math.inf))
            self._end_if_stuck()

    def _end_if_stuck(self) -> None:
        from mpi4py import MPI

        if stop_creating():
            return
        reason = "MPI cannot be finalized, since a to_mpi that failed is still waiting in it"
        if dead_ranks(MPI.COMM_WORLD):  # Several calls of MPI_Abort can then hang mpirun.
            self._announce(CommunicationError(reason))
            ctypes.CDLL(None)._exit(1)  # os._exit would run the exit hook again.
        self.end(CommunicationError(reason))

    def do_without(self, silent: Mapping[int, tuple[int, float]]) -> None:
        if _farewell is not None and self._survivors is None:
            self._survivors = _Survivors(_farewell, silent)

    def check(self) -> None:
        if self._survivors is not None and (timeout := self._survivors.overdue()) is not None:
            self.end(timeout)

    def _is_past(self, deadline: float) -> bool:
        self.check()
        return time.monotonic() > deadline

    @property
    def is_running(self) -> bool:
        return not self._is_over and is_running()

    def end_after_grace(self, failure: BaseException) -> None:
        # A timer, because a thread that never ends would keep the exit hook from running.
        if self._timer is None and _settings.grace() < math.inf:
            self._timer = threading.Timer(_settings.grace(), self.end, [failure])
            self._timer.daemon = True
            with contextlib.suppress(RuntimeError):  # Too late for threads: `leave` does it.
                self._timer.start()

    def end(self, failure: BaseException) -> None:
        from mpi4py import MPI

        self._announce(failure)
        MPI.COMM_WORLD.Abort(processes.exit_code(failure))

    def _announce(self, failure: BaseException) -> None:
        from mpi4py import MPI

        self._ending.acquire()  # For good: the timer and the exit hook may both get here.
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            who = f"rank {MPI.COMM_WORLD.rank}"
            sys.stderr.write(f"aiocoll: {who} failed with {failure!r}, and is ending the job\n")
            sys.stderr.flush()
        time.sleep(0.05)  # The launcher drops output that it has not forwarded yet.

    def leave(self, failure: BaseException | None, deadline: float) -> None:
        all_left = _wait_for_all_to_exit(lambda: self._is_past(deadline))
        if failure is not None and not all_left and deadline < math.inf:
            time.sleep(max(0.0, min(deadline - time.monotonic(), 1e6)))
            self.end(failure)
        self._end_if_stuck()
        if self._timer is not None:
            self._timer.cancel()
        self._is_over = True
        finalize_if_ours()

    def finalize(self) -> None:
        from mpi4py import MPI

        if is_running():
            MPI.Finalize()
