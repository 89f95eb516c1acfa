"""The ranks of a host get one memory file, and each other's doorbells and lifelines.

The lowest rank makes the file and passes descriptors round through a socket. The file has no name,
so only these ranks can reach it, it is outside the size limit of /dev/shm, and it goes with them.
"""

import array
import contextlib
import functools
import os
import secrets
import socket
from collections.abc import Sequence

from aiocoll import _tuning
from aiocoll._os import fork, memory_files, sockets
from aiocoll._rendezvous.bootstrap import Rendezvous, together
from aiocoll._tuning import KIB
from aiocoll.contract import NativeLink

from ._ring import RingLink, doors_bytes, memory_bytes, own_spans

MAX_RANKS = 256
# A rank's share of the memory is about 22 frames for each peer, so frames shrink as peers multiply.
_FRAMES_TO_ALL_PEERS = 256 * KIB
_SMALLEST_FRAME, _LARGEST_FRAME = 4 * KIB, 128 * KIB
_DESCRIPTORS_PER_MESSAGE = 200  # The kernel takes 253.


def _frame_bytes(count: int) -> int:
    share = 1 << (_FRAMES_TO_ALL_PEERS // max(1, count - 1)).bit_length() - 1
    return _tuning.current().frame_bytes or min(max(share, _SMALLEST_FRAME), _LARGEST_FRAME)


@functools.cache
def _lifeline_pipe(_pid: int) -> int:
    readable, writable = os.pipe()
    unclosed = [writable]

    def close_in_child() -> None:
        while unclosed:
            os.close(unclosed.pop())

    fork.in_child(close_in_child)
    return readable


def _new_lifeline() -> int:
    """A descriptor that becomes readable when this process ends."""
    try:
        return os.pidfd_open(os.getpid())
    except (AttributeError, OSError):  # Before Linux 5.3, or in a sandbox.
        return os.dup(_lifeline_pipe(os.getpid()))


def _send(connection: socket.socket, descriptors: Sequence[int]) -> None:
    for start in range(0, len(descriptors), _DESCRIPTORS_PER_MESSAGE):
        socket.send_fds(connection, [b"+"], descriptors[start : start + _DESCRIPTORS_PER_MESSAGE])


class _SetUp:
    def __init__(
        self, rank: int, members: list[int], cleanup: contextlib.ExitStack, patience: float
    ) -> None:
        self._rank, self._members, self._cleanup, self._patience = rank, members, cleanup, patience
        self._is_leader = rank == members[0]
        self._frame_bytes = _frame_bytes(len(members))
        self._descriptors: set[int] = set()
        cleanup.callback(self._close_descriptors)

    def _own(self, descriptor: int) -> int:
        self._descriptors.add(descriptor)
        return descriptor

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _receive(self, connection: socket.socket, count: int) -> list[int]:
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(_DESCRIPTORS_PER_MESSAGE * descriptors.itemsize)
        while len(descriptors) < count:
            data, extras, flags, _ = connection.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
            for _level, _kind, packed in extras:
                descriptors.extend(map(self._own, array.array("i", packed)))
            if flags & socket.MSG_CTRUNC:
                raise OSError("too many open files; raise the limit with ulimit -n")
            if not data:
                raise OSError("another rank of this host gave up connecting")
        return list(descriptors)

    def prepare(self) -> str:
        """Returns the address to come to, if this rank is the leader."""
        if len(self._members) > MAX_RANKS:
            raise OSError(f"it takes {MAX_RANKS} ranks on a host, not {len(self._members)}")
        doorbell = self._own(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self._signals = [doorbell, self._own(_new_lifeline())]
        self._socket = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.settimeout(self._patience)
        if not self._is_leader:
            return ""
        self._memory = self._own(memory_files.create("aiocoll-rings"))
        needed = memory_bytes(len(self._members), self._frame_bytes)
        memory_files.resize(self._memory, needed)
        memory_files.allocate(self._memory, [(0, doors_bytes(len(self._members)))])
        address = f"\0aiocoll/{secrets.token_hex(16)}"
        self._socket.bind(address)
        self._socket.listen(MAX_RANKS)
        return address

    def call_leader(self, address: str) -> None:
        if not self._is_leader:
            self._socket.connect(address)
            if not sockets.is_same_user(self._socket):
                raise OSError("the lowest rank of this host belongs to another user")
            self._socket.sendall(self._rank.to_bytes(4))
            _send(self._socket, self._signals)

    def _lead(self) -> list[int]:
        connections: dict[int, socket.socket] = {}
        signals = {self._rank: self._signals}
        while len(signals) < len(self._members):
            connection = self._cleanup.enter_context(self._socket.accept()[0])
            connection.settimeout(self._patience)
            if sockets.is_same_user(connection):
                rank = int.from_bytes(connection.recv(4))
                connections[rank], signals[rank] = connection, self._receive(connection, 2)
        descriptors = [self._memory, *(each for rank in self._members for each in signals[rank])]
        for connection in connections.values():
            _send(connection, descriptors)
            connection.recv(1)  # One at a time: descriptors in transit count against a limit.
        return descriptors

    def finish(self, world_size: int) -> RingLink:
        if self._is_leader:
            memory, *signals = self._lead()
        else:
            memory, *signals = self._receive(self._socket, 1 + 2 * len(self._members))
            self._socket.close()
        neighbours = list(zip(self._members, signals[::2], signals[1::2], strict=True))
        own_index = self._members.index(self._rank)
        # Pages lie on the NUMA node of whoever allocates them. No link is used until all have.
        memory_files.allocate(memory, own_spans(len(self._members), self._frame_bytes, own_index))
        self._descriptors.difference_update(signals)
        return RingLink(memory, self._frame_bytes, neighbours, own_index, world_size)


def connect(bootstrap: Rendezvous, peers: Sequence[int]) -> NativeLink:
    members = sorted([bootstrap.rank, *peers])
    with contextlib.ExitStack() as cleanup:
        set_up = _SetUp(bootstrap.rank, members, cleanup, bootstrap.patience)
        address = together(bootstrap, set_up.prepare, "its set-up")[members[0]]
        together(bootstrap, lambda: set_up.call_leader(address), "its set-up")
        return set_up.finish(bootstrap.size)
