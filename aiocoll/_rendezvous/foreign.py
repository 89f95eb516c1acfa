"""The user's store: anything with `set(key, value)`, and a `get(key)` that waits or gives None.

Such a store outlives a job, so it may hold the keys of ranks that are gone, and it has no way to
delete or to count. So each rank keeps one record, which it overwrites, with a random name for its
attempt. Rank 0 lists the attempts that it sees. A rank believes that roster only if it is on it,
and then quotes it. Rank 0 believes only those that quote its latest, which a dead rank cannot.
"""

import concurrent.futures
import hashlib
import json
import secrets
import threading
import time
from collections.abc import Callable, Set
from typing import Any, Protocol

from aiocoll._errors import CommunicationError
from aiocoll._os import addresses
from aiocoll._rendezvous.bootstrap import LOOK_INTERVAL, Deadline
from aiocoll._rendezvous.store import Store

_SHORTEST_PAUSE = 0.0005


class KeyValueStore(Protocol):
    def set(self, key: str, value: str, /) -> object: ...

    def get(self, key: str, /) -> bytes | str | None: ...


def check_store(store: Any) -> None:
    if not all(callable(getattr(store, name, None)) for name in ("set", "get")):
        raise TypeError(f"a store needs set(key, value) and get(key), which {store!r} lacks")


def _way_to(store: Any) -> str | None:
    """torch's stores tell their server. Of others, nothing is known."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host = getattr(store, "host", None)
    return addresses.toward(host) if isinstance(host, str) else None


def _digest(roster: list[Any]) -> str:
    return hashlib.sha256(json.dumps(roster).encode()).hexdigest()


class ForeignStore(Store):
    def __init__(
        self, store: KeyValueStore, prefix: str, rank: int, size: int, deadline: Deadline
    ) -> None:
        super().__init__()
        self._store, self._prefix, self._deadline = store, prefix, deadline
        self._rank, self._size, self.address = rank, size, _way_to(store)
        self._attempt = secrets.token_hex(8)
        self._own: dict[str, str] = {}
        self._roster: list[Any] = []
        self._left: Set[int] = set()
        self._gives_none = False
        self._written: dict[str, str] = {}
        self._pause, self._is_settled = _SHORTEST_PAUSE, False
        self._publish()

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"  # Redis leaves the text out of its repr.
            message = f"init failed on rank {self._rank}: its store raised {cause}"
            raise CommunicationError(message) from error

    def _write(self, key: object, record: Any) -> None:
        name, text = f"{self._prefix}{key}", json.dumps(record)
        if self._written.get(name) != text:
            self._call(self._store.set, name, text)
            self._written[name], self._pause = text, _SHORTEST_PAUSE

    def _wait_for(self, name: str, writer: int) -> Any:
        """`get` may wait for ever, so another thread calls it."""
        answer: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def ask() -> None:
            try:
                answer.set_result(self._call(self._store.get, name))
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=ask, name="aiocoll store", daemon=True).start()
        while not concurrent.futures.wait([answer], LOOK_INTERVAL).done:
            if self._deadline.is_spent([writer].copy):
                raise self._deadline.timeout([writer].copy)
        return answer.result()

    def _read(self, key: object, writer: int) -> Any:
        name = f"{self._prefix}{key}"
        if type(self._store).__module__.startswith("torch."):  # Its `get` holds up other users.
            is_there = self._call(self._store.check, [name])  # type: ignore[attr-defined]
            text = self._call(self._store.get, name) if is_there else None
        else:
            text = self._wait_for(name, writer)
        self._gives_none |= text is None
        try:
            return None if text is None else dict(json.loads(text))
        except (TypeError, ValueError):
            raise CommunicationError(
                f"init failed on rank {self._rank}: its store's get({name!r}) gave a "
                f"{type(text).__name__} that is not the text of any set"
            ) from None

    def _publish(self) -> None:
        record = {"attempt": self._attempt, "size": self._size}
        if self._rank:
            self._write(self._rank, record | {"quotes": _digest(self._roster), "values": self._own})
        else:  # Under a key of its own, since its next init must not overwrite its last words.
            self._write(self._attempt, self._own)
            self._write(0, record | {"roster": self._roster})

    def set(self, key: str, value: str) -> None:
        self._own[key] = value
        self._publish()

    def unseen(self) -> list[int]:
        ranks = range(self._size) if self._gives_none else ()  # Or else asking would wait.
        return [rank for rank in ranks if self._read(rank, rank) is None]

    def settle(self) -> None:
        self._is_settled = True

    @property
    def left(self) -> Set[int]:
        return self._left

    def wait(self, seconds: float) -> None:
        """No store is sure to have a way to wait for a change, so this polls."""
        time.sleep(self._pause)
        self._pause = min(1.5 * self._pause, seconds)
        if self._rank:
            self._hear_rank_0()
        else:
            self._hear_others()
        self._deadline.raise_if_cancelled()
        self._publish()

    def _hear_rank_0(self) -> None:
        record = self._read(0, 0)
        if self._is_settled:
            self._left = {0} if record and record["attempt"] != self._roster[0] else set()
        elif record and self._attempt in record["roster"]:
            if record["size"] != self._size:
                raise CommunicationError(
                    f"init failed: rank 0 has size={record['size']}, but this rank has "
                    f"size={self._size}"
                )
            self._roster = record["roster"]
        if self._roster:
            self._values = self._read(self._roster[0], 0) or {}

    def _hear_others(self) -> None:
        records = {rank: self._read(rank, rank) or {} for rank in range(1, self._size)}
        attempts = [self._attempt, *(record.get("attempt") for record in records.values())]
        if not self._is_settled:
            self._roster = attempts
        self._left = {rank for rank in records if attempts[rank] != self._roster[rank]}
        current = _digest(self._roster)
        believed = (record for record in records.values() if record.get("quotes") == current)
        self._values = {key: text for each in believed for key, text in each["values"].items()}
