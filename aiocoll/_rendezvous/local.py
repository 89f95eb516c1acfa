"""The way to rank 0's store on one host: an abstract socket, for one user."""

import errno
import socket
import time

from aiocoll._errors import CommunicationError
from aiocoll._os import sockets
from aiocoll._rendezvous.served import Client, Server
from aiocoll._rendezvous.store import Store


class _Door:
    def __init__(self, address: str, size: int) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(address)
            self._listener.listen(size)
        except OSError as error:
            self._listener.close()
            if error.errno != errno.EADDRINUSE:
                raise
            raise CommunicationError(
                "init failed: another process is already rank 0 of this rendezvous"
            ) from None

    def fileno(self) -> int:
        return self._listener.fileno()

    def take(self) -> list[socket.socket]:
        connection, _ = self._listener.accept()
        if sockets.is_same_user(connection):
            return [connection]
        connection.close()
        return []

    def close(self) -> None:
        self._listener.close()


class _Dialler:
    def __init__(self, address: str) -> None:
        self._address, self._pause = address, 0.001

    def poll(self, seconds: float) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        is_connected = not connection.connect_ex(self._address)
        if is_connected and sockets.is_same_user(connection):
            return connection
        connection.close()
        if is_connected:
            raise CommunicationError("init failed: another user holds this rendezvous's address")
        self._pause = min(1.5 * self._pause, seconds)
        time.sleep(self._pause)
        return None

    def finding(self) -> str:
        return ""

    def close(self) -> None:
        """It keeps nothing open between two polls."""


def open_store(name: str, rank: int, size: int) -> Store:
    if size == 1:
        return Store()
    address = sockets.address_for(name)
    return Client(_Dialler(address), rank, size) if rank else Server(_Door(address, size), size)
