"""Makes the link's connections, when it asks for them or a peer calls.

After the proofs, the caller says which rank it is and whom it wants, and the callee answers with
one byte. If two ranks call each other at once, the lower one's call stands.
"""

import asyncio
import logging
import math
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Iterable, Sequence

from aiocoll import _settings
from aiocoll._errors import name_ranks
from aiocoll._os import fork, tcp_sockets
from aiocoll._os.addresses import Address
from aiocoll._rendezvous import background
from aiocoll._rendezvous.authentication import Purpose, RefusedError, StrangerError, read_exactly
from aiocoll._rendezvous.connections import Connection, Entrance, dial, why_failed
from aiocoll._tuning import KIB, MIB

from ._link import CLOSED, UNREACHABLE, Sockets

_FRAME_BYTES, _WINDOW_BYTES = 512 * KIB, 4 * MIB
_RANKS = struct.Struct("!II")
_TAKEN, _CROSSED, _GONE, _OTHER = b"+", b"=", b"-", b"?"
_RETRY_SECONDS = 0.02
_logger = logging.getLogger("aiocoll")
_links: "weakref.WeakSet[TcpLink]" = weakref.WeakSet()


@fork.in_child
def _forget_parent() -> None:
    for link in list(_links):
        link._sockets.forget_parent()


class TcpLink:
    """Its coroutines run on the thread for connections, and so does all that they share."""

    def __init__(
        self, rank: int, size: int, peers: Sequence[int], key: bytes, listener: socket.socket
    ) -> None:
        self._rank, self.key, self._unsettled = rank, key, set(peers)
        self.ip, self.port = listener.getsockname()[:2]
        self._addresses: Sequence[Address] = ()
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._failures: dict[int, str] = {}  # Of the peers that are settled, with no connection.
        self._setbacks: dict[int, str] = {}  # Of calls that go on.
        self._news, self._lock = threading.Event(), threading.RLock()
        self._give_up_at = self._warn_at = math.inf
        self._bell = -1
        try:
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            timeout = _settings.host_timeout()
            self._sockets = Sockets(size, _FRAME_BYTES, _WINDOW_BYTES, self._bell, timeout)
        except OSError:
            listener.close()
            if self._bell >= 0:
                os.close(self._bell)
            raise
        self._size = size
        _links.add(self)
        self._entrance = Entrance(listener, key, Purpose.LINK, self._answer)
        self._main = background.Task(self._serve(), lambda: os.close(self._bell))

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._bell, self._hear_bell)
        try:
            await loop.create_future()
        finally:
            loop.remove_reader(self._bell)
            await background.end_all(list(self._calls.values()))

    def _hear_bell(self) -> None:
        os.eventfd_read(self._bell)
        self._call_each(filter(self._sockets.wants, self._unsettled))

    def _call_each(self, peers: Iterable[int]) -> None:
        for peer in self._unsettled.intersection(peers) - self._calls.keys():
            self._calls[peer] = asyncio.create_task(self._call(peer))

    def _settle(self, peer: int, offer: int, *, has_dialled: bool) -> None:
        if not self._sockets.offer(peer, offer, has_dialled) and offer >= 0:
            os.close(offer)
        self._unsettled.remove(peer)
        self._news.set()

    def _take(self, peer: int, connection: socket.socket, *, has_dialled: bool) -> None:
        tcp_sockets.limit_resending(connection, 0)
        self._settle(peer, connection.detach(), has_dialled=has_dialled)

    def _fail(self, peer: int, offer: int, reason: str) -> None:
        self._failures[peer] = reason
        self._settle(peer, offer, has_dialled=False)

    async def _call(self, peer: int) -> None:
        timeout, unanswered = _settings.host_timeout(), 0.0
        while peer in self._unsettled:
            began = time.monotonic()
            try:
                await self._call_once(peer, timeout / 2)
                unanswered = 0.0
            except (RefusedError, StrangerError) as error:  # Another process has its port now.
                self._fail(peer, CLOSED, str(error))
            except ConnectionRefusedError as error:
                self._fail(peer, CLOSED, why_failed(error))
            except ConnectionError:  # It was too busy, or is closing. The next call will tell.
                unanswered = 0.0
            except OSError as error:
                self._setbacks[peer] = why_failed(error)
                # This process may have been stopped, so one attempt is never enough.
                unanswered += min(time.monotonic() - began + _RETRY_SECONDS, timeout / 2)
                if unanswered >= timeout:
                    self._fail(peer, UNREACHABLE, why_failed(error))
            if peer in self._unsettled:
                await asyncio.sleep(_RETRY_SECONDS)
        self._close_port_if_done()

    async def _call_once(self, peer: int, seconds: float) -> None:
        connection, _ = await dial(self._addresses[peer], self.key, Purpose.LINK, seconds)
        with connection:
            connection.send(_RANKS.pack(self._rank, peer), socket.MSG_NOSIGNAL)
            if (answer := await read_exactly(connection, 1)) == _TAKEN:
                self._take(peer, connection, has_dialled=True)
            elif answer == _GONE:
                self._fail(peer, UNREACHABLE, "it has given this rank up")
            elif answer == _OTHER:
                self._fail(
                    peer, UNREACHABLE, "another rank is there, so two hosts have that address"
                )

    async def _answer(self, call: Connection) -> None:
        peer, callee = _RANKS.unpack(await read_exactly(call.socket, _RANKS.size))
        with self._lock:  # A connection that is taken must get a farewell.
            if not self.busy:
                return
            if callee != self._rank:
                answer = _OTHER
            elif peer not in self._unsettled:
                answer = _GONE
            elif peer in self._calls and self._rank < peer:
                answer = _CROSSED
            else:
                answer = _TAKEN
            call.socket.send(answer, socket.MSG_NOSIGNAL)
            if answer == _TAKEN:
                if peer in self._calls:
                    self._calls[peer].cancel()
                self._take(peer, call.socket, has_dialled=False)
        self._close_port_if_done()

    def _close_port_if_done(self) -> None:
        if not (self._unsettled or self._failures):
            self._stop(wait=False)

    def _stop(self, *, wait: bool) -> None:
        self._entrance.close(wait=wait)
        if not self._sockets.busy:  # Until then the link may ring the bell.
            self._main.cancel()

    def start(self, addresses: Sequence[Address], peers: Sequence[int], patience: float) -> None:
        """Blocks until these peers are connected, or raises `OSError`."""
        self._addresses, deadline = addresses, time.monotonic() + patience
        self._main.call(lambda: self._call_each(peers))
        self._main.call(self._close_port_if_done)
        while (waiting := self._unsettled.intersection(peers)) and not self._failures:
            if not self._news.wait(deadline - time.monotonic()):
                break
            self._news.clear()
        if (peer := min(list(self._failures) or waiting, default=None)) is not None:
            reason = self._failures.get(peer) or self._setbacks.get(peer, "it does not answer")
            advice = (
                ". Name the network that the hosts share in AIOCOLL_INTERFACE, and the ports that "
                "a firewall lets through in AIOCOLL_PORTS"
            )
            raise OSError(
                f"it cannot reach rank {peer} at {addresses[peer]}: {reason}"
                + advice * ("secret" not in reason)
            )

    def discard(self) -> None:
        """Of a link that no engine has had."""
        self._sockets.close()
        self.limit_closing(range(self._size), 0.0)
        while self.busy:
            self.poll(None)

    # What the runtime and the service thread use.

    @property
    def capsule(self) -> object:
        return self._sockets.capsule

    @property
    def frame_bytes(self) -> int:
        return self._sockets.frame_bytes

    @property
    def busy(self) -> bool:
        return self._sockets.busy

    def tend(self, now: float) -> float:
        return math.inf

    def limit_closing(self, silent: Iterable[int], seconds: float) -> None:
        self._give_up_at = time.monotonic() + seconds
        self._warn_at = time.monotonic() + _settings.warn_after()
        for peer in silent:
            self._sockets.give_up(peer)

    def close(self) -> None:
        self._sockets.close()
        self.poll(None)

    def poll(self, inbox: object) -> bool:
        with self._lock:
            moved = self._sockets.drain()
        if (now := time.monotonic()) >= min(self._give_up_at, self._warn_at):
            self._warn_at, gives_up = math.inf, now >= self._give_up_at
            if slow := list(filter(self._sockets.is_open_to, range(self._size))):
                what = "gives up" if gives_up else "has closed its world, and is still"
                _logger.warning("rank %d %s sending to %s", self._rank, what, name_ranks(slow))
            if gives_up:
                self.limit_closing(slow, 0.0)
        if not self.busy:
            self._stop(wait=False)
        return moved
