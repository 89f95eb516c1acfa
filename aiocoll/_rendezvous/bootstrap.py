"""The bootstrap: collectives for ranks that have no links yet. MPI's own is in its transport."""

import json
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from aiocoll import _settings
from aiocoll._errors import CommunicationError, OperationTimeout, PeerFailedError, name_ranks
from aiocoll._rendezvous.authentication import derive
from aiocoll._rendezvous.store import Store
from aiocoll.contract import Bootstrap

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")
LOOK_INTERVAL = 0.05  # For a cancellation, or a rank that has exited.
# Ranks never start at quite the same time, however short a timeout their operations should have.
_LEAST_SECONDS = 2.0
_LEAST_TO_WARN = 1.0
_LONGEST_GAP = 0.5  # Between two looks. After a longer one, this process must have been stopped.
PATIENCE = 30.0
_logger = logging.getLogger("aiocoll")

Missing = Callable[[], Iterable[int]]


class Deadline:
    """How long start-up may take. It warns once on the way. Another thread may call it off.

    Time counts only while the rank runs, so a job that is stopped and continued carries on.
    """

    verb, unnamed = "init", "ranks that it cannot name"

    def __init__(self, seconds: float, rank: int | None = None, reason: str = "") -> None:
        self.seconds = max(seconds, _LEAST_SECONDS)
        self.cancelled = False
        self.on_cancel: Callable[[], None] = lambda: None
        self.rank = rank
        self.reason = reason  # Sentences: what makes this rank wait for others.
        self.finding: Callable[[], str] = str  # More of them, on how the wait is going.
        self.missing: Missing = tuple  # For a wait that cannot tell. It may know only of some.
        self._warn_after: float | None = max(_settings.warn_after(), _LEAST_TO_WARN)
        self._waited, self._looked_at = 0.0, time.monotonic()
        self.renew()

    def renew(self, extra: float = 0.0) -> None:
        self._end = self._waited + self.seconds + extra

    def cancel(self) -> None:
        self.cancelled = True
        self.on_cancel()

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise CommunicationError(f"{self.verb} was cancelled")

    def is_spent(self, missing: Missing | None = None) -> bool:
        self.raise_if_cancelled()
        before, self._looked_at = self._looked_at, time.monotonic()
        self._waited += min(self._looked_at - before, _LONGEST_GAP)
        if self._warn_after is not None and self._waited > self._warn_after:
            self._warn_after, ranks = None, list((missing or self.missing)())
            whom = name_ranks(ranks) if ranks else self.unnamed
            _logger.warning(
                "%s has waited %.3g s for %s. %s", self._subject, self._waited, whom, self.why()
            )
        return self._waited > self._end

    def why(self) -> str:
        return f"{self.reason} {self.finding()}".strip()

    @property
    def _subject(self) -> str:
        return self.verb if self.rank is None else f"{self.verb} on rank {self.rank}"

    def timeout(self, missing: Missing | None = None) -> OperationTimeout:
        ranks = list((missing or self.missing)())
        return OperationTimeout(
            f"{self._subject} gave up after {self.seconds:g} s: "
            f"{name_ranks(ranks) if ranks else 'some rank'} did not join. Every rank must call "
            f"init. {self.why()}",
            missing=ranks,
        )


class Rendezvous(Bootstrap, Protocol):
    """A bootstrap, as its owner sees it."""

    has_mpi: bool
    patience: float  # Seconds for a step between two ranks that are both known to be there.

    @property
    def address(self) -> str | None:
        """This host's, by which it reached the others, if other hosts can use it."""

    def share_key(self) -> bytes:
        """Collective. A new key that only these ranks know."""

    def close(self) -> None: ...


def key_from(bootstrap: Bootstrap, secret: bytes) -> bytes:
    """It is as closed as the bootstrap is, and with a secret also to those who can read that."""
    return derive(secret, bootstrap.all_gather(secrets.token_hex(32))[0].encode())


class _Gatherer(Protocol):
    def all_gather(self, value: Any) -> list[Any]: ...


def together(bootstrap: _Gatherer, step: Callable[[], T], subject: str) -> list[T]:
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


def no_mpi() -> CommunicationError:
    return CommunicationError(
        "the mpi transport needs ranks that MPI started; use mpirun or srun in place of "
        'aiocoll run, torchrun or rendezvous=. transport="auto" needs no MPI'
    )


def _left(ranks: Iterable[int]) -> PeerFailedError:
    message = f"init failed: {name_ranks(ranks)} left before the group was made; see its output"
    return PeerFailedError(message, ranks=ranks)


class StoreBootstrap:
    """In each round every rank sets its value, and rank 0 sets the list, or why there is none.

    `exited` gives the ranks that a launcher has seen exit.
    """

    has_mpi, patience = False, PATIENCE

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        deadline: Deadline,
        secret: bytes = b"",
        exited: Missing = tuple,
    ) -> None:
        self.rank, self.size, self._secret = rank, size, secret
        self._store, self._deadline, self._exited = store, deadline, exited
        self._round, self._have_met = 0, False
        deadline.on_cancel, deadline.finding = self._withdraw, store.finding

    @property
    def address(self) -> str | None:
        return self._store.address

    def share_key(self) -> bytes:
        return key_from(self, self._secret)

    def _withdraw(self) -> None:
        """Until the first round is whole, a rank that has given up may try again."""
        if not self._have_met:
            self._store.withdraw()

    def _set(self, key: object, value: Any) -> None:
        self._store.set(f"{self._round}/{key}", json.dumps(value))

    def _get(self, key: object) -> Any:
        text = self._store.get(f"{self._round}/{key}")
        return None if text is None else json.loads(text)

    def all_gather(self, value: Any) -> list[Any]:
        self._round += 1
        if self.rank:
            self._set(self.rank, [value])
            values = self._follow()
        else:
            values = self._lead(value)
        self._have_met = True
        self._store.settle()
        return values

    def _lead(self, value: Any) -> list[Any]:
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
            self._deadline.raise_if_cancelled()
            found = {rank: self._get(rank) for rank in range(1, self.size)}
            if not (missing := [rank for rank, boxed in found.items() if boxed is None]):
                return [boxed[0] for boxed in found.values()]
            gone = {*self._exited(), *(self._store.left if self._have_met else ())}
            if gone.intersection(missing):
                raise _left(gone.intersection(missing))
            awaited = (sorted(set(missing) - self._store.left) or missing).copy
            if self._deadline.is_spent(awaited):
                raise self._deadline.timeout(awaited)
            if missing != published:
                self._set("missing", published := missing)
            self._store.wait(LOOK_INTERVAL)

    def _follow(self) -> list[Any]:
        while True:
            has_exited = 0 in self._exited()  # First, so that its last words are read.
            self._store.wait(LOOK_INTERVAL)
            if (news := self._get("all")) is not None:
                break
            if has_exited or 0 in self._store.left:
                raise _left([0])
            if self._deadline.is_spent(self._absent):
                raise self._deadline.timeout(self._absent)
        if "left" in news:
            raise _left(news["left"])
        if "late" in news:
            message = f"init failed: rank 0 gave up waiting for {name_ranks(news['late'])}"
            raise OperationTimeout(message, missing=news["late"])
        return list(news["values"])

    def _absent(self) -> list[int]:
        """As far as a rank other than 0 can tell."""
        missing = self._get("missing") or {0, *self._store.unseen()}
        return sorted(rank for rank in missing if rank != self.rank) or [0]

    def new_communicator(self) -> "Intracomm":
        raise no_mpi()

    def close(self) -> None:
        self._withdraw()
        self._store.close()
