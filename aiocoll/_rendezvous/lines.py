"""Lines of JSON over a connection whose other end has been checked. None of it is a pickle."""

import json
import select
import socket
import time
from collections.abc import Iterable
from typing import Any

_LONGEST_LINE = 1 << 26
_SEND_SECONDS = 30.0


def readable(descriptors: Iterable[int], seconds: float) -> set[int]:
    poller = select.poll()
    for descriptor in descriptors:
        if descriptor >= 0:
            poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}


class Line:
    def __init__(self, connection: socket.socket, send_seconds: float = _SEND_SECONDS) -> None:
        connection.settimeout(send_seconds)
        self.socket = connection
        self.received: list[Any] = []
        self.ended = False
        self._partial = b""

    def send(self, message: Any) -> None:
        try:
            self.socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)
        except ConnectionError:  # Reading will tell, after the other end's last words.
            pass
        except OSError:
            self.ended = True

    def read(self) -> None:
        """Once the socket is readable."""
        try:
            data = self.socket.recv(1 << 16)
            *lines, self._partial = (self._partial + data).split(b"\n")
            self.received += map(json.loads, lines)
        except (OSError, ValueError):
            data = b""
        self.ended |= not data or len(self._partial) > _LONGEST_LINE

    def wait(self, until: float) -> bool:
        """Whether there is a message, by a time of `time.monotonic`."""
        while not (self.received or self.ended):
            if not readable([self.socket.fileno()], max(0.0, until - time.monotonic())):
                break
            self.read()
        return bool(self.received)
