"""Authenticated TCP connections: the one way to take them, and the one way to make them."""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from aiocoll import _settings
from aiocoll._errors import CommunicationError
from aiocoll._os import addresses, tcp_sockets
from aiocoll._os.addresses import Address
from aiocoll._rendezvous import authentication, background
from aiocoll._rendezvous.authentication import Purpose, RefusedError

_logger = logging.getLogger("aiocoll")
# Beyond this many unproven connections the oldest goes. A member that this hits calls again.
_MOST_STRANGERS = 128
_ACCEPTS_PER_PASS = 16  # So that a flood cannot push a member out between two of its messages.
_PROOF_SECONDS = 10.0
_FIRST_ATTEMPT_SECONDS = 1.5  # A lost SYN is sent again after 1 s.
_LONGEST_PAUSE = 0.1
_Pair = tuple[Address, Address]  # As it was given, and with an IP for its name.


class Connection(NamedTuple):
    socket: socket.socket
    shared: bytes  # Known only to the two ends.


class Entrance:
    """Takes connections at a listening socket, and runs `admit` for each that knows the secret.

    The connection is closed when `admit` returns, unless that has detached it.
    """

    def __init__(
        self,
        listener: socket.socket,
        secret: bytes,
        purpose: Purpose,
        admit: Callable[[Connection], Awaitable[None]],
    ) -> None:
        self._listener, self._secret, self._purpose, self._admit = listener, secret, purpose, admit
        self.port: int = listener.getsockname()[1]
        self._strangers: dict[asyncio.Task[None], None] = {}  # Oldest first.
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_warned = False
        self._main = background.Task(self._serve(), listener.close)

    async def _serve(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        try:
            while True:
                loop.add_reader(self._listener, readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(self._listener)
                readable.clear()
                if not self._accept():
                    await asyncio.sleep(0.01)  # Nothing tells when there are descriptors again.
        finally:
            self._listener.close()
            await background.end_all(list(self._tasks))

    def _accept(self) -> bool:
        for _ in range(_ACCEPTS_PER_PASS):
            try:
                connection, (ip, *_) = self._listener.accept()
            except BlockingIOError:
                break
            except OSError:
                self._drop_oldest_stranger()
                return False
            if len(self._strangers) >= _MOST_STRANGERS:
                self._drop_oldest_stranger()
            task = asyncio.create_task(self._greet(connection, ip))
            self._strangers[task] = None
            self._tasks.add(task)
            task.add_done_callback(functools.partial(self._forget, connection))
        return True

    def _drop_oldest_stranger(self) -> None:
        if (oldest := next(iter(self._strangers), None)) is not None:
            del self._strangers[oldest]
            oldest.cancel()

    def _forget(self, connection: socket.socket, task: "asyncio.Task[None]") -> None:
        connection.close()
        self._strangers.pop(task, None)
        self._tasks.discard(task)

    async def _greet(self, connection: socket.socket, ip: str) -> None:
        try:
            tcp_sockets.limit_resending(tcp_sockets.prepared(connection), _settings.host_timeout())
            async with asyncio.timeout(_PROOF_SECONDS):
                shared = await authentication.prove_as_callee(
                    connection, self._secret, self._purpose
                )
            self._strangers.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            await self._admit(Connection(connection, shared))
        except RefusedError as error:
            if not self._has_warned and self._purpose != Purpose.LINK:
                self._has_warned = True
                _logger.warning("port %d has refused a caller from %s: %s", self.port, ip, error)
        except OSError:
            pass

    def close(self, *, wait: bool = True) -> None:
        self._main.cancel()
        if wait:
            self._main.wait()


async def dial(address: Address, secret: bytes, purpose: Purpose, seconds: float) -> Connection:
    """`seconds` is for the host to answer. Its process may be stopped, and take any time."""
    connection = socket.socket(addresses.family_of(address.host))
    try:
        tcp_sockets.limit_resending(tcp_sockets.prepared(connection), _settings.host_timeout())
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_connect(connection, address)
        if connection.getsockname() == connection.getpeername():  # TCP lets it call itself.
            raise ConnectionRefusedError(errno.ECONNREFUSED, "")
        shared = await authentication.prove_as_caller(connection, secret, purpose)
    except BaseException:
        connection.close()
        raise
    return Connection(connection, shared)


def why_failed(error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    if isinstance(error, TimeoutError):
        return "no answer came, as behind a firewall or at a wrong address"
    if isinstance(error, socket.gaierror):
        return f"the name is not known ({error.strerror})"
    return os.strerror(error.errno).lower() if error.errno else str(error)


class Caller:
    """Calls addresses in turn, over and over, for a thread that has a deadline to watch."""

    def __init__(self, targets: Sequence[Address], secret: bytes, purpose: Purpose) -> None:
        self._targets, self._secret, self._purpose = targets, secret, purpose
        self._failures: dict[Address, str] = {}
        self._task: background.Task[Connection | None] | None = None
        self._pause, self._seconds = 0.002, _FIRST_ATTEMPT_SECONDS
        self._order: list[_Pair] = []  # From the one that answered last.

    def finding(self) -> str:
        """A sentence on why it has no connection, if it has tried."""
        reasons = [f"at {address} {reason}" for address, reason in list(self._failures.items())]
        return f"It has tried to connect, but {'; '.join(reasons)}." if reasons else ""

    def _resolve(self) -> list[_Pair]:
        pairs = []
        for target in self._targets:
            try:
                pairs += [(target, each) for each in addresses.resolve(target)]
            except OSError as error:  # A pod's name comes to be known only once it runs.
                self._failures[target] = why_failed(error)
        return pairs

    async def _try_each(self, pairs: list[_Pair]) -> Connection | None:
        for pair in pairs:
            if (connection := await self._try(pair, pairs)) is not None:
                return connection
        return None

    async def _try(self, pair: _Pair, pairs: list[_Pair]) -> Connection | None:
        target, address = pair
        try:
            async with asyncio.timeout(self._seconds):
                connection = await dial(address, self._secret, self._purpose, self._seconds)
        except RefusedError as error:
            raise CommunicationError(f"{target} refused this process: {error}") from None
        except OSError as error:
            self._failures[target] = why_failed(error)
            if isinstance(error, TimeoutError):  # The way may be long, or the process busy.
                self._seconds = min(self._seconds + 0.5, _PROOF_SECONDS)
            return None
        self._failures.clear()
        self._order = pairs[pairs.index(pair) :] + pairs[: pairs.index(pair)]
        return connection

    async def _try_others(self, others: list[_Pair], pause: float) -> Connection:
        while True:
            await asyncio.sleep(pause)
            for pair in others:
                with contextlib.suppress(CommunicationError):  # It may have a secret of its own.
                    if (connection := await self._try(pair, self._order)) is not None:
                        return connection

    def look_further(self, pause: float) -> bool:
        """Calls the addresses after the last that answered, once in each `pause`, if there are any.

        Until one answers, `poll(0)` does not block: no name is looked up again.
        """
        target, address = self._order[0]
        family = addresses.family_of(address.host)

        def is_same(name: Address, each: Address) -> bool:  # A host may have an IP of each family.
            return each == address or (name == target and addresses.family_of(each.host) != family)

        if others := [pair for pair in self._order if not is_same(*pair)]:
            self._task = background.Task(self._try_others(others, pause))
        return bool(others)

    def poll(self, seconds: float) -> Connection | None:
        """Raises `CommunicationError` for a wrong secret or version."""
        task = self._task = self._task or background.Task(self._try_each(self._resolve()))
        if not task.wait(seconds):
            return None
        self._task = None
        if (connection := task.outcome.result()) is None:
            self._pause = min(1.5 * self._pause, _LONGEST_PAUSE)
            time.sleep(self._pause)
        return connection

    def close(self) -> None:
        if (task := self._task) is not None:
            self._task = None
            task.cancel()
            task.wait()
            with contextlib.suppress(Exception):
                if (connection := task.outcome.result(0)) is not None:
                    connection.socket.close()
