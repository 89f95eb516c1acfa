"""The communicator that a world keeps, from which `to_mpi` makes those of its groups.

It is private because Open MPI makes them with ordinary messages on the parent, which a receive of
the program's might take.
"""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from aiocoll.transports.mpi._library import is_own, library_name, thread_level_advice, wait

from aiocoll._errors import CommunicationError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# A world may end on any thread, and even after MPI has. So its communicator is freed later, by a
# thread that is about to call MPI anyway.
_unused: "collections.deque[Intracomm]" = collections.deque()

_LAST_SECONDS = 1.0  # For a call whose members are all there, but which nobody waited for.
_starting, _is_ending = threading.Lock(), False


def free_unused() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _unused.popleft().Free()


class _Creation(threading.Thread):
    """MPI_Comm_create_group as a request.

    Only that call leaves the parent's other ranks out, and it has no nonblocking form. So it gets
    a thread, which is left behind if a member never comes.
    """

    def __init__(self, create: Callable[[], "Intracomm"]) -> None:
        super().__init__(name="aiocoll MPI_Comm_create_group", daemon=True)
        self._create = create
        self.outcome: Intracomm | Exception | None = None

    def run(self) -> None:
        try:
            self.outcome = self._create()
        except Exception as error:
            self.outcome = error

    def Test(self) -> bool:
        return self.outcome is not None


def stop_creating() -> bool:
    """Before MPI_Finalize, which crashes a thread that is inside MPI. False if one still is."""
    global _is_ending
    with _starting:
        _is_ending = True
    deadline = time.monotonic() + _LAST_SECONDS
    creations = [thread for thread in threading.enumerate() if isinstance(thread, _Creation)]
    for creation in creations:
        creation.join(max(0.0, deadline - time.monotonic()))
    return all(creation.Test() for creation in creations)


class MpiParent:
    """Its ranks are the world's."""

    def __init__(self, communicator: "Intracomm") -> None:
        self._communicator = communicator
        weakref.finalize(self, _unused.append, communicator)

    def require_usable(self) -> None:
        from mpi4py import MPI

        if _is_ending or not is_own():
            raise CommunicationError("to_mpi needs MPI, which has been finalized")
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise CommunicationError(
                "to_mpi calls MPI from a thread of its own, so MPI must be started with "
                f"THREAD_MULTIPLE; {thread_level_advice(library_name())}"
            )

    def create(self, ranks: Sequence[int], token: int, give_up: Callable[[], bool]) -> "Intracomm":
        creation = _Creation(lambda: self._create(ranks, token))
        with _starting:
            self.require_usable()
            free_unused()
            try:
                creation.start()
            except RuntimeError as error:
                raise CommunicationError(f"there is no thread to call MPI: {error}") from None
        if not wait(creation, give_up):
            raise CommunicationError("MPI_Comm_create_group did not return in time")
        if isinstance(outcome := creation.outcome, Exception):
            raise CommunicationError(f"MPI reports {outcome}") from outcome
        assert outcome is not None
        return outcome

    def _create(self, ranks: Sequence[int], token: int) -> "Intracomm":
        from mpi4py import MPI

        # Calls that run at the same time on one parent are told apart by their tags.
        tag = token % int(MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767)
        everyone = self._communicator.Get_group()
        members = everyone.Incl(ranks)
        try:
            return self._communicator.Create_group(members, tag)
        finally:
            members.free()
            everyone.free()

    def discard(self, communicator: "Intracomm") -> None:
        _unused.append(communicator)
