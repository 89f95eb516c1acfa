"""The bootstrap: collectives for ranks that have no links yet. MPI's own is in its transport."""

import json
import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from aiocoll._errors import CommunicationError, OperationTimeout, PeerFailedError, name_ranks
from aiocoll._rendezvous.store import Store
from aiocoll.contract import Bootstrap

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")
_LOOK_INTERVAL = 0.05  # For a cancellation, or a rank that has exited.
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
    """A bootstrap, as its owner sees it."""

    has_mpi: bool

    def close(self) -> None: ...


def together(bootstrap: Bootstrap, step: Callable[[], T], subject: str) -> list[T]:
    """Every rank's result of `step`, which must be fit for JSON; or else an error on every rank."""
    result = failure = None
    try:
        result = step()
    except (OSError, ValueError, CommunicationError) as error:
        if type(error) is not CommunicationError and isinstance(error, CommunicationError):
            raise  # The rendezvous itself has broken up.
        failure = error
    results, complaints = zip(
        *bootstrap.all_gather([result, failure and str(failure)]), strict=True
    )
    if failed := [rank for rank, complaint in enumerate(complaints) if complaint is not None]:
        message = f"{subject} failed on {name_ranks(failed)}: {complaints[failed[0]]}"
        raise CommunicationError(message) from failure
    return list(results)


def _left(ranks: Iterable[int]) -> PeerFailedError:
    message = f"init failed: {name_ranks(ranks)} left before the group was made; see its output"
    return PeerFailedError(message, ranks=ranks)


class StoreBootstrap:
    """In each round every rank sets its value, and rank 0 sets the list, or why there is none.

    `exited` gives the ranks that a launcher has seen exit.
    """

    has_mpi = False

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        deadline: Deadline,
        exited: Callable[[], Iterable[int]] = tuple,
    ) -> None:
        self.rank, self.size = rank, size
        self._store, self._deadline, self._exited = store, deadline, exited
        self._round = 0

    def _set(self, key: object, value: Any) -> None:
        self._store.set(f"{self._round}/{key}", json.dumps(value))

    def _get(self, key: object) -> Any:
        text = self._store.get(f"{self._round}/{key}")
        return None if text is None else json.loads(text)

    def all_gather(self, value: Any) -> list[Any]:
        self._round += 1
        if self.rank:
            self._set(self.rank, [value])
            return self._follow()
        try:
            values = [value, *self._collect()]
        except PeerFailedError as error:
            self._set("all", {"left": error.ranks})
            raise
        except OperationTimeout as error:
            self._set("all", {"late": error.missing})
            raise
        self._set("all", {"values": values})
        return values

    def _collect(self) -> list[Any]:
        published: list[int] = []
        while True:
            found = {rank: self._get(rank) for rank in range(1, self.size)}
            if not (missing := [rank for rank, boxed in found.items() if boxed is None]):
                return [boxed[0] for boxed in found.values()]
            # Until the first round is whole, a rank that has given up may try again.
            gone = {*self._exited(), *(self._store.left if self._round > 1 else ())}
            if gone.intersection(missing):
                raise _left(gone.intersection(missing))
            if self._deadline.is_spent():
                raise self._timeout(sorted(set(missing) - self._store.left) or missing)
            if missing != published:
                self._set("missing", published := missing)
            self._store.wait(_LOOK_INTERVAL)

    def _follow(self) -> list[Any]:
        while True:
            has_exited = 0 in self._exited()  # First, so that its last words are read.
            self._store.wait(_LOOK_INTERVAL)
            if (news := self._get("all")) is not None:
                break
            if has_exited or 0 in self._store.left:
                raise _left([0])
            if self._deadline.is_spent():
                raise self._timeout(self._absent())
        if "left" in news:
            raise _left(news["left"])
        if "late" in news:
            message = f"init failed: rank 0 gave up waiting for {name_ranks(news['late'])}"
            raise OperationTimeout(message, missing=news["late"])
        return list(news["values"])

    def _absent(self) -> list[int]:
        """As far as a rank other than 0 can tell."""
        if (missing := self._get("missing")) is None and self._store.is_shared:
            missing = [rank for rank in range(self.size) if self._get(rank) is None]
        return [rank for rank in missing or () if rank != self.rank] or [0]

    def _timeout(self, missing: list[int]) -> OperationTimeout:
        return OperationTimeout(
            f"init on rank {self.rank} gave up after {self._deadline.seconds:g} s: "
            f"{name_ranks(missing)} did not join. Every rank must call init",
            missing=missing,
        )

    def new_communicator(self) -> "Intracomm":
        raise CommunicationError(
            "the mpi transport needs ranks that MPI started; use mpirun or srun in place of "
            'aiocoll run or rendezvous=, or use transport="shm"'
        )

    def close(self) -> None:
        self._store.close()
