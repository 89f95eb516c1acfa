"""A transport over Unix sockets that uses nothing but the public contract."""

import secrets
import socket
from collections import deque

from aiocoll.contract import Frame


class SocketLink:
    frame_bytes, window_bytes = 32 * 1024, 128 * 1024

    def __init__(self, sockets):
        self.sockets, self.closed = sockets, False
        self.unsent = {peer: deque() for peer in sockets}
        self.buffer = memoryview(bytearray(2 * self.frame_bytes))

    @property
    def busy(self):
        return bool(self.sockets) if self.closed else any(self.unsent.values())

    def send(self, peer, frame):
        if peer in self.sockets:
            self.unsent[peer].append(frame)
            self.flush(peer)

    def flush(self, peer):
        queue, before = self.unsent[peer], len(self.unsent[peer])
        try:
            while queue:
                self.sockets[peer].send(queue[0], socket.MSG_NOSIGNAL)
                queue.popleft()
            if self.closed:
                self.sockets[peer].shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:  # The peer is gone, which reading will report.
            queue.clear()
        return len(queue) < before

    def poll(self, inbox):
        moved = False
        for peer, connection in list(self.sockets.items()):
            moved |= self.flush(peer)
            try:
                length = connection.recv_into(self.buffer)
            except (BlockingIOError, ConnectionResetError):  # A reset overtakes the last frames.
                continue
            moved = True
            if length:
                frame = Frame(length)
                memoryview(frame)[:] = self.buffer[:length]
                inbox.deliver(peer, frame)
            else:
                self.sockets.pop(peer).close()
                del self.unsent[peer]
                inbox.lose(peer)
        return moved

    def close(self):
        self.closed = True


def connect(bootstrap, peers):
    sockets = {}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        address = f"\0{secrets.token_hex(16)}"
        listener.bind(address)
        listener.listen(bootstrap.size)
        addresses = bootstrap.all_gather(address)
        for peer in sorted(peers):
            if peer < bootstrap.rank:
                sockets[peer] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                sockets[peer].connect(addresses[peer])
                sockets[peer].send(b"%d" % bootstrap.rank)
            else:
                connection, _ = listener.accept()
                sockets[int(connection.recv(16))] = connection
    for connection in sockets.values():
        connection.setblocking(False)
    return SocketLink(sockets)
