"""Where jobs wait to be let into a group."""

import struct
import threading
import weakref
from types import TracebackType
from typing import NamedTuple, NoReturn, Self

from aiocoll._errors import CommunicationError
from aiocoll._os import addresses, tcp_sockets
from aiocoll._rendezvous.authentication import Purpose, read_exactly, require_secret
from aiocoll._rendezvous.connections import Connection, Entrance
from aiocoll._rendezvous.lines import Line, readable

REQUEST = struct.Struct("!I")  # How many ranks the job has.
STEP_SECONDS = 2.0  # For each step of an admission. A job that takes longer must come again.


class Newcomer(NamedTuple):
    """A job, by its first rank's connection."""

    line: Line
    size: int
    shared: bytes


class Queue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: list[Newcomer] = []
        self.is_closed = False
        self.singles = 0  # So many are taken one at a time, in case one of them fails the rest.

    async def add(self, connection: Connection) -> None:
        (size,) = REQUEST.unpack(await read_exactly(connection.socket, REQUEST.size))
        with self._changed:
            self._drop_departed()
            if size and not self.is_closed:
                line = Line(tcp_sockets.taken_from(connection.socket), STEP_SECONDS)
                self._jobs.append(Newcomer(line, size, connection.shared))
                self._changed.notify_all()

    def _drop_departed(self) -> None:
        """A job says nothing while it waits, so its socket is readable only once it has gone."""
        ended = readable((job.line.socket.fileno() for job in self._jobs), 0)
        for job in [job for job in self._jobs if job.line.socket.fileno() in ended]:
            self._jobs.remove(job)
            job.line.socket.close()

    def count(self, seconds: float = 0.0) -> int:
        if not (self._jobs or seconds):
            return 0
        with self._changed:
            self._drop_departed()
            self._changed.wait_for(lambda: self._jobs, seconds)
            return len(self._jobs)

    def take(self) -> list[Newcomer]:
        with self._changed:
            count = 1 if self.singles and not self.is_closed else len(self._jobs)
            jobs, self._jobs = self._jobs[:count], self._jobs[count:]
            self.singles = max(0, self.singles - len(jobs))
        return jobs

    def close(self) -> None:
        self.is_closed = True
        for job in self.take():
            job.line.socket.close()


def _close(entrance: Entrance, queue: Queue, *, wait: bool = False) -> None:
    entrance.close(wait=wait)
    queue.close()


class Listener:
    """A port at which other jobs wait to join. Get one from `aiocoll.listen`.

    It belongs to no group: pass it to any group's `accept`. It closes at the end of a `with`
    block, or when it is dropped.
    """

    __module__ = "aiocoll"

    _address: str
    _queue: Queue
    _entrance: Entrance

    def __init__(self) -> None:
        raise TypeError("get a Listener from aiocoll.listen")

    @property
    def address(self) -> str:
        """The address that it was given, with the port that it has."""
        return self._address

    @property
    def waiting(self) -> int:
        """How many jobs wait here."""
        return self._queue.count()

    def close(self) -> None:
        """Free the port. Jobs that wait here try their addresses again. Twice is harmless."""
        _close(self._entrance, self._queue, wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._queue.is_closed else f"{self.waiting} waiting"
        return f"<Listener at {self._address}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle {self!r}: send its address")


def listen(address: str, *, secret: str | bytes | None = None) -> Listener:
    """Open a port at which other jobs can wait, with `connect`, for a group's `accept`.

    Args:
        address: "host:port". Port 0 picks a free one. With a name, it listens on every interface.
        secret: What newcomers must know. By default, `AIOCOLL_SECRET`.

    Raises:
        TypeError, ValueError: It is no address, or there is no secret.
        CommunicationError: The port is in use, or the address is not this host's.

    It is not collective, and does not block.
    """
    parsed, key = addresses.parse(address, may_pick_port=True), require_secret(secret, "listen")
    try:
        port = tcp_sockets.listen(parsed)
    except OSError as error:
        raise CommunicationError(error.strerror) from None
    listener = Listener.__new__(Listener)
    listener._queue = queue = Queue()
    listener._entrance = entrance = Entrance(port, key, Purpose.LISTENER, queue.add)
    listener._address = str(parsed._replace(port=entrance.port))
    weakref.finalize(listener, _close, entrance, queue)
    return listener
