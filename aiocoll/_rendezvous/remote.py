"""The way to rank 0's store from other hosts: a TCP port, for those who know the secret."""

import collections
import os
import socket

from aiocoll._errors import CommunicationError
from aiocoll._os import tcp_sockets
from aiocoll._os.addresses import Address
from aiocoll._rendezvous.authentication import Purpose
from aiocoll._rendezvous.connections import Caller, Connection, Entrance
from aiocoll._rendezvous.served import Client, Server
from aiocoll._rendezvous.store import Store


class _Door:
    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self._admitted: collections.deque[socket.socket] = collections.deque()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._entrance = Entrance(listener, secret, Purpose.RENDEZVOUS, self._admit)

    async def _admit(self, connection: Connection) -> None:
        self._admitted.append(tcp_sockets.taken_from(connection.socket))
        os.eventfd_write(self._bell, 1)

    def fileno(self) -> int:
        return self._bell

    def take(self) -> list[socket.socket]:
        return [self._admitted.popleft() for _ in range(os.eventfd_read(self._bell))]

    def close(self) -> None:
        if self._bell >= 0:
            self._entrance.close()
            bell, self._bell = self._bell, -1
            os.close(bell)
            while self._admitted:
                self._admitted.pop().close()


class _Dialler:
    def __init__(self, address: Address, secret: bytes) -> None:
        self._caller = Caller([address], secret, Purpose.RENDEZVOUS)
        self.finding, self.close = self._caller.finding, self._caller.close

    def poll(self, seconds: float) -> socket.socket | None:
        connection = self._caller.poll(seconds)
        return None if connection is None else connection.socket


def open_store(
    address: Address, secret: bytes, rank: int, size: int, *, everywhere: bool = False
) -> Store:
    if size == 1:
        return Store()
    if rank:
        return Client(_Dialler(address, secret), rank, size)
    try:
        return Server(_Door(tcp_sockets.listen(address, everywhere=everywhere), secret), size)
    except OSError as error:
        raise CommunicationError(f"init failed: rank 0 {error.strerror}") from None
