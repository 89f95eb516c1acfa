"""Messages between the ranks of a communicator, over Unix sockets. Sending never blocks."""

import collections
import contextlib
import hashlib
import os
import pickle
import select
import socket
import struct
import threading
import time

from simulation import _errors, _process
from simulation._process import lock, state

_LENGTH = struct.Struct("Q")
_CREDENTIALS = struct.Struct("3i")
_PATIENCE = 0.05

_links = {}
_poller = None


class Link:
    """The end of the connection is silent, as a peer's death may be in NCCL."""

    def __init__(self, connection, on_message):
        global _poller
        self._socket, self._on_message = connection, on_message
        self._incoming, self._outgoing = bytearray(), collections.deque()
        self._descriptor = connection.fileno()
        connection.setblocking(False)
        if _poller is None:
            _poller = select.epoll()
            threading.Thread(target=_serve, name="simulator network", daemon=True).start()
        _links[self._descriptor] = self
        _poller.register(connection, select.EPOLLIN)

    @property
    def is_open(self):
        return self._socket.fileno() >= 0

    @property
    def is_flushed(self):
        return not self._outgoing

    def send(self, message):
        with lock:
            if self.is_open:
                self._outgoing.append(memoryview(_frame(message)))
                if len(self._outgoing) == 1 and not self._flush():
                    _poller.modify(self._socket, select.EPOLLIN | select.EPOLLOUT)

    def _flush(self):
        try:
            while self._outgoing:
                sent = self._socket.send(self._outgoing[0], socket.MSG_NOSIGNAL)
                self._outgoing[0] = self._outgoing[0][sent:]
                if not self._outgoing[0]:
                    self._outgoing.popleft()
        except BlockingIOError:
            return False
        except ConnectionError:
            self._outgoing.clear()
        return True

    def serve(self, events):
        if events & select.EPOLLOUT and self._flush():
            _poller.modify(self._socket, select.EPOLLIN)
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.close()
        self._incoming += data
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            message = pickle.loads(self._incoming[_LENGTH.size : end])
            del self._incoming[:end]
            self._on_message(*message)

    def close(self):
        if self.is_open:
            _poller.unregister(self._socket)
            del _links[self._descriptor]
            self._outgoing.clear()
            self._socket.close()


def _frame(message):
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def _serve():
    while True:
        ready = _poller.poll()
        with lock:
            for descriptor, events in ready:
                if descriptor in _links:
                    _links[descriptor].serve(events)
            _process.wake_all()


class Meeting:
    """Connects one rank with all the others. Like NCCL's, it waits for ever; a reset ends it."""

    def __init__(self, unique_id, rank, size):
        self._name = f"\0aiocoll-simulator-{hashlib.sha256(unique_id).hexdigest()[:32]}"
        self._rank, self._size, self._epoch = rank, size, state.epoch

    def hold(self, greeting):
        """Returns each other rank's greeting and socket."""
        with contextlib.ExitStack() as on_failure, socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(f"{self._name}-{self._rank}")
            except OSError:
                raise _process.fatal("usage", f"two callers both claim rank {self._rank}") from None
            listener.listen(self._size)
            listener.settimeout(_PATIENCE)
            connections = []
            for other in range(self._size - 1):
                if other < self._rank:
                    connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                    self._retry(connection.connect, f"{self._name}-{other}")
                else:
                    connection = on_failure.enter_context(self._retry(listener.accept)[0])
                self._check_user(connection)
                connection.settimeout(_PATIENCE)
                self._retry(connection.sendall, _frame(greeting))
                connections.append(connection)
            met = [(self._read_greeting(connection), connection) for connection in connections]
            on_failure.pop_all()
            return met

    def _retry(self, action, *arguments):
        pause = 0.0005
        while state.epoch == self._epoch:
            try:
                return action(*arguments)
            except TimeoutError:
                pass
            except ConnectionRefusedError:
                time.sleep(pause)
                pause = min(1.5 * pause, _PATIENCE)
            except ConnectionError:
                break
        raise _errors.NcclError(_errors.NCCL_REMOTE)

    def _check_user(self, connection):
        """Anyone can reach an abstract socket, and the messages are pickles."""
        answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(answer)[1] != os.geteuid():
            raise _errors.NcclError(_errors.NCCL_SYSTEM)

    def _read(self, connection, size):
        data = b""
        while len(data) < size:
            if not (more := self._retry(connection.recv, size - len(data))):
                raise _errors.NcclError(_errors.NCCL_REMOTE)
            data += more
        return data

    def _read_greeting(self, connection):
        (size,) = _LENGTH.unpack(self._read(connection, _LENGTH.size))
        return pickle.loads(self._read(connection, size))
