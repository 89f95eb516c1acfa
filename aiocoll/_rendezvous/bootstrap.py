"""What the ways of meeting have in common."""

import math
import time
from typing import TYPE_CHECKING, Any, Protocol

from aiocoll._errors import CommunicationError
from aiocoll.contract import Bootstrap

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# Ranks never start at quite the same time, however short a timeout their operations should have.
_LEAST_SECONDS = 2.0


class Deadline:
    """How long start-up may take. Another thread may call it off."""

    def __init__(self, seconds: float) -> None:
        self.seconds = max(seconds, _LEAST_SECONDS)
        self.cancelled = False
        self._end = math.inf
        self.renew()

    def renew(self, extra: float = 0.0) -> None:
        self._end = time.monotonic() + self.seconds + extra

    def is_spent(self) -> bool:
        if self.cancelled:
            raise CommunicationError("init was cancelled")
        return time.monotonic() > self._end


class Rendezvous(Bootstrap, Protocol):
    has_mpi: bool

    def close(self) -> None: ...


class RendezvousWithoutMpi:
    rank = 0
    size = 1
    has_mpi = False

    def new_communicator(self) -> "Intracomm":
        raise CommunicationError(
            "the mpi transport needs ranks that MPI started; use mpirun or srun in place of "
            'aiocoll run or rendezvous=, or use transport="shm"'
        )


class Alone(RendezvousWithoutMpi):
    def all_gather(self, value: Any) -> list[Any]:
        return [value]

    def close(self) -> None:
        """There is nobody to take leave of."""
