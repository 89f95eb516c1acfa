"""TCP sockets. None outlives a fork, or a child would hide its parent's death from the peers."""

import errno
import socket
import weakref

from aiocoll import _settings
from aiocoll._os import addresses, fork
from aiocoll._os.addresses import Address

_BACKLOG = 4096
_LONGEST_KEEPALIVE = 3600
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


@fork.in_child
def _close_inherited() -> None:
    for each in list(_open):
        each.close()


def prepared(connection: socket.socket) -> socket.socket:
    """It does not block or delay, and it fails if it is idle while the other host is gone."""
    _open.add(connection)
    connection.setblocking(False)
    timeout = min(_settings.host_timeout(), _LONGEST_KEEPALIVE)
    interval = max(1, int(timeout / 5))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A restart needs its port.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, interval),
        (socket.TCP_KEEPINTVL, interval),
        (socket.TCP_KEEPCNT, int(timeout / interval)),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def taken_from(connection: socket.socket) -> socket.socket:
    """The same connection, which closing the other object no longer ends."""
    _open.add(taken := socket.socket(fileno=connection.detach()))
    return taken


def limit_resending(connection: socket.socket, seconds: float) -> None:
    """0 lifts the limit, as a connection must whose reader may be stopped with its buffer full."""
    milliseconds = int(1000 * min(seconds, _LONGEST_KEEPALIVE))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def listen_at(ip: str, port: int) -> socket.socket:
    """An empty `ip` is every address of the host."""
    is_dual = ip in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else addresses.family_of(ip)
    listener = socket.create_server(
        (ip, port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual
    )
    _open.add(listener)
    listener.setblocking(False)
    return listener


def listen(address: Address, *, everywhere: bool = False) -> socket.socket:
    """A name may mean another address to other hosts, so for one it listens on all."""
    ip = "127.0.0.1" if address.host == "localhost" else address.host
    if not addresses.is_loopback(ip) and (everywhere or not addresses.is_numeric(ip)):
        ip = ""
    try:
        return listen_at(ip, address.port)
    except OSError as error:
        advice = {
            errno.EADDRINUSE: "the port is in use. End what holds it, or choose another",
            errno.EADDRNOTAVAIL: "it is not an address of this host. Behind a forwarded port, "
            f'give this process "0.0.0.0:{address.port}"',
        }.get(error.errno or 0, error.strerror)
        raise OSError(error.errno, f"cannot listen at {address}: {advice}") from None
