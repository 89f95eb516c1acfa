"""The store that rank 0 serves while it waits, at a local socket or a TCP port.

Messages are lines of JSON: first a client's rank and size, and then keys with their values.
"""

import contextlib
import socket
from collections.abc import Set
from typing import Any, Protocol

from aiocoll._errors import CommunicationError
from aiocoll._os import addresses
from aiocoll._rendezvous.lines import Line, readable
from aiocoll._rendezvous.store import Store

_REFUSAL, _ADMITTED = "refused", "admitted"  # Keys.


class Door(Protocol):
    """The server's source of connections, from those who may join."""

    def fileno(self) -> int:
        """Readable when there are some to take. -1 once it is closed."""

    def take(self) -> list[socket.socket]: ...

    def close(self) -> None: ...


class Dialler(Protocol):
    def poll(self, seconds: float) -> socket.socket | None:
        """A connection to the server, if one can be had within about that time."""

    def finding(self) -> str: ...

    def close(self) -> None: ...


class Server(Store):
    def __init__(self, door: Door, size: int) -> None:
        super().__init__()
        self._size = size
        self._published: dict[str, str] = {}
        self._clients: dict[int, Line] = {}
        self._keys: dict[int, list[str]] = {}  # Those that each client has set.
        self._strangers: list[Line] = []
        self._left: set[int] = set()
        self._withdraws = False
        self._door = door

    def set(self, key: str, value: str) -> None:
        self._published[key] = value
        for client in self._clients.values():
            client.send([key, value])

    @property
    def left(self) -> Set[int]:
        return self._left

    def wait(self, seconds: float) -> None:
        lines = [*self._clients.values(), *self._strangers]
        ready = readable([self._door.fileno(), *(line.socket.fileno() for line in lines)], seconds)
        for line in lines:
            if line.socket.fileno() in ready:
                line.read()
        for connection in self._door.take() if self._door.fileno() in ready else ():
            self._strangers.append(Line(connection))
        for rank in list(self._clients):
            self._hear(rank)
        for line in [line for line in self._strangers if line.received or line.ended]:
            self._strangers.remove(line)
            self._admit(line)
        if len(self._keys) == self._size - 1:  # All are in, and the name is free for another world.
            self._door.close()

    def _admit(self, line: Line) -> None:
        rank, size = line.received.pop(0) if line.received else (0, 0)
        if size != self._size:
            line.send([_REFUSAL, f"rank 0 has size={self._size}, but this rank has size={size}"])
        elif rank in self._clients:
            line.send([_REFUSAL, f"another process is already rank {rank} of this rendezvous"])
        else:
            self._clients[rank] = line
            self._left.discard(rank)
            self.address = self.address or addresses.own_end(line.socket)
            for item in [(_ADMITTED, True), *self._published.items()]:
                line.send(item)
            return self._hear(rank)
        line.socket.close()

    def _hear(self, rank: int) -> None:
        client = self._clients[rank]
        while client.received:
            key, value = client.received.pop(0)
            self._values[key] = value
            self._keys.setdefault(rank, []).append(key)
        if client.ended:  # Its values go with it, so that it may come again.
            self._clients.pop(rank).socket.close()
            self._left.add(rank)
            for key in self._keys.pop(rank, ()):
                del self._values[key]

    def withdraw(self) -> None:
        self._withdraws = True

    def close(self) -> None:
        self._door.close()
        for line in (*self._clients.values(), *self._strangers):
            if self._withdraws:
                line.send([_ADMITTED, False])
            line.socket.close()


class Client(Store):
    def __init__(self, dialler: Dialler, rank: int, size: int) -> None:
        super().__init__()
        self._dialler = dialler
        self._messages: list[Any] = [[rank, size]]
        self._server: Line | None = None
        self._sent = 0

    def set(self, key: str, value: str) -> None:
        self._messages.append([key, value])

    @property
    def left(self) -> Set[int]:
        has_ended = self._server is not None and self._server.ended
        return {0} if has_ended and self._values.get(_ADMITTED) else frozenset()

    def finding(self) -> str:
        return self._dialler.finding()

    def wait(self, seconds: float) -> None:
        if (server := self._server) is not None and server.ended and not self.left:
            server.socket.close()
            server = self._server = None
            self._values.clear()
        if server is None:
            if (connection := self._dialler.poll(seconds)) is None:  # Rank 0 has yet to come.
                return
            server = self._server = Line(connection)
            self._sent, self.address = 0, addresses.own_end(connection)
        for message in self._messages[self._sent :]:
            server.send(message)
        self._sent = len(self._messages)
        while not server.ended and readable([server.socket.fileno()], seconds):
            server.read()
            seconds = 0
        self._values.update(server.received)
        server.received.clear()
        if _REFUSAL in self._values:
            raise CommunicationError(f"init failed: {self._values[_REFUSAL]}")

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):  # It is closed.
            if (server := self._server) is not None:
                server.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._dialler.close()
        if self._server is not None:
            self._server.socket.close()
