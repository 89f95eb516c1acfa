"""`group.to_mpi`: a group's members as a communicator, for libraries that need one."""

from typing import TYPE_CHECKING, Unpack

from aiocoll._core.native import Work
from aiocoll._errors import CommunicationError
from aiocoll._group.membership import Membership
from aiocoll._group.rounds import Rounds, in_rounds
from aiocoll._optypes import CollectiveOptions
from aiocoll._rendezvous.bootstrap import together

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_NO_MPI = (
    "to_mpi needs a world whose ranks all met through one MPI job, and these met without MPI. "
    "Start the job with mpirun. Under srun or flux on one node, make the world with "
    'init(transport="mpi") or ProcessGroup.from_mpi(MPI.COMM_WORLD)'
)


class Communicators(Membership):
    def to_mpi(self, **options: Unpack[CollectiveOptions]) -> "Work[Intracomm]":
        """Make an mpi4py communicator of the members, in their order. Every member calls.

        Returns:
            A Work for a new communicator. It outlives the group, and is the caller's to free.

        Raises:
            CommunicationError: The world's ranks did not meet through MPI, or MPI has been
                finalized or lacks `THREAD_MULTIPLE`. From the Work, on every member: MPI could not
                make the communicator on one of them.

        Cancelling ends only the wait, but closing the group fails the call. `ProcessGroup` lists
        the keywords and the Work's other errors.
        """
        with self._refusing("to_mpi", **options):
            if (parent := self._runtime.mpi_parent) is None:
                raise CommunicationError(_NO_MPI)
            parent.require_usable()

        def make(rounds: Rounds) -> "Intracomm":
            made: list[Intracomm] = []

            def create() -> None:
                made.append(parent.create(self._members, rounds.token, rounds.cannot_finish))

            try:
                together(rounds, create, f"to_mpi on {self._title}")
            except CommunicationError:
                for communicator in made:
                    parent.discard(communicator)
                raise
            return made[0]

        return in_rounds(self, "to_mpi", make, options)
