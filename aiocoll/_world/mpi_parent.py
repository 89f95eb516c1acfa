"""What a world that met through MPI keeps of it, whichever transport carries its data."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class MpiParent(Protocol):
    """Makes communicators of world ranks. Its errors are `CommunicationError`."""

    def require_usable(self) -> None: ...

    def create(self, ranks: Sequence[int], token: int, give_up: Callable[[], bool]) -> "Intracomm":
        """It blocks. Just those ranks call, all with the same random `token`."""

    def discard(self, communicator: "Intracomm") -> None:
        """One that it made, and that the program will never see."""
