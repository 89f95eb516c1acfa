"""Meeting on one host without MPI, at an abstract socket of rank 0. Messages are lines of JSON."""

import contextlib
import errno
import hashlib
import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from aiocoll._errors import CommunicationError, OperationTimeout, PeerFailedError, name_ranks
from aiocoll._os import sockets
from aiocoll._rendezvous.bootstrap import Deadline, RendezvousWithoutMpi

_LOOK_INTERVAL = 0.05


def _readable(sockets: Iterable[socket.socket], seconds: float) -> set[int]:
    poller = select.poll()
    for each in sockets:
        poller.register(each, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.received: list[Any] = []
        self.ended = False
        self._partial = b""

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # Reading will tell.
            self.socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def read(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        self.ended = not data
        *lines, self._partial = (self._partial + data).split(b"\n")
        self.received += map(json.loads, lines)


class _Rendezvous(RendezvousWithoutMpi):
    def __init__(
        self, name: str, rank: int, size: int, deadline: Deadline, exited: Callable[[], list[int]]
    ) -> None:
        self.rank, self.size = rank, size
        self._deadline, self._exited = deadline, exited
        digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
        self._address = f"\0aiocoll/{os.geteuid()}/{digest}"

    def _check(self, missing: Iterable[int]) -> None:
        """Raises if it is no use waiting for these ranks any longer."""
        missing = set(missing)
        if gone := missing.intersection(self._exited()):
            raise _left(gone)
        if self._deadline.is_spent():
            raise OperationTimeout(
                f"init on rank {self.rank} gave up after {self._deadline.seconds:g} s: "
                f"{name_ranks(missing)} did not join. Every rank must call init",
                missing=missing,
            )


def _left(ranks: Iterable[int]) -> PeerFailedError:
    message = f"init failed: {name_ranks(ranks)} left before the group was made; see its output"
    return PeerFailedError(message, ranks=ranks)


class Server(_Rendezvous):
    """Rank 0."""

    def open(self) -> None:
        self._clients: dict[int, _Line] = {}
        self._strangers: list[_Line] = []
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self._address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                raise CommunicationError(
                    "init failed: another process is already rank 0 of this rendezvous"
                ) from None
            listener.listen(self.size)
            self._telling_clients(lambda: self._admit_all(listener))

    def _telling_clients(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (PeerFailedError, OperationTimeout) as error:
            news = {"left": error.ranks} if isinstance(error, PeerFailedError) else {"late": True}
            for client in self._clients.values():
                client.send(news)
            raise

    def _listen(self, *others: socket.socket) -> set[int]:
        lines = [line for line in (*self._clients.values(), *self._strangers) if not line.ended]
        ready = _readable([*others, *(line.socket for line in lines)], _LOOK_INTERVAL)
        for line in lines:
            if line.socket.fileno() in ready:
                line.read()
        return ready

    def _admit_all(self, listener: socket.socket) -> None:
        gave_up: set[int] = set()
        while missing := set(range(1, self.size)) - self._clients.keys():
            if gone := gave_up.intersection(missing, self._exited()):
                raise _left(gone)
            self._check(missing - gave_up or missing)
            if listener.fileno() in self._listen(listener):
                connection, _ = listener.accept()
                if sockets.is_same_user(connection):
                    self._strangers.append(_Line(connection))
                else:
                    connection.close()
            for line in [line for line in self._strangers if line.received or line.ended]:
                self._strangers.remove(line)
                self._admit(line)
            for rank in [rank for rank, client in self._clients.items() if client.ended]:
                self._clients.pop(rank).socket.close()  # It may try again.
                gave_up.add(rank)

    def _admit(self, line: _Line) -> None:
        rank, size = line.received.pop(0) if line.received else (0, 0)
        if size != self.size:
            line.send({"refused": f"rank 0 has size={self.size}, but this rank has size={size}"})
        elif rank in self._clients:
            line.send({"refused": f"another process is already rank {rank} of this rendezvous"})
        else:
            self._clients[rank] = line
            missing = [rank for rank in range(1, self.size) if rank not in self._clients]
            for client in self._clients.values():
                client.send({"missing": missing})
            return
        line.socket.close()

    def _hear_all(self) -> None:
        while missing := [rank for rank, client in self._clients.items() if not client.received]:
            if gone := [rank for rank in missing if self._clients[rank].ended]:
                raise _left(gone)
            self._check(missing)
            self._listen()

    def all_gather(self, value: Any) -> list[Any]:
        self._telling_clients(self._hear_all)
        values = [value, *(self._clients[rank].received.pop(0) for rank in range(1, self.size))]
        for client in self._clients.values():
            client.send({"values": values})
        return values

    def close(self) -> None:
        for line in (*self._clients.values(), *self._strangers):
            line.socket.close()


class Client(_Rendezvous):
    """Any other rank."""

    def open(self) -> None:
        self._server = _Line(socket.socket(socket.AF_UNIX))
        self._missing = [0]
        pause = 0.001
        while self._server.socket.connect_ex(self._address):
            self._check([0])
            time.sleep(pause := min(1.5 * pause, _LOOK_INTERVAL))
        if not sockets.is_same_user(self._server.socket):
            raise CommunicationError("init failed: another user holds this rendezvous's address")
        self._server.send([self.rank, self.size])

    def all_gather(self, value: Any) -> list[Any]:
        self._server.send(value)
        while True:
            while self._server.received:
                if (values := self._take_news(self._server.received.pop(0))) is not None:
                    return values
            if self._server.ended:
                raise _left([0])
            if _readable([self._server.socket], _LOOK_INTERVAL):
                self._server.read()
            else:
                self._check(self._missing)

    def _take_news(self, news: dict[str, Any]) -> list[Any] | None:
        if "refused" in news:
            raise CommunicationError(f"init failed: {news['refused']}")
        if "left" in news:
            raise _left(news["left"])
        if "late" in news:
            message = f"init failed: rank 0 gave up waiting for {name_ranks(self._missing)}"
            raise OperationTimeout(message, missing=self._missing)
        self._missing = news.get("missing") or [0]
        return news.get("values")

    def close(self) -> None:
        self._server.socket.close()


def meet(
    name: str, rank: int, size: int, deadline: Deadline, exited: Callable[[], list[int]] = list
) -> Server | Client:
    bootstrap = (Client if rank else Server)(name, rank, size, deadline, exited)
    try:
        bootstrap.open()
    except BaseException:
        bootstrap.close()
        raise
    return bootstrap
