"""IP addresses: those that users write, and this host's own."""

import contextlib
import fcntl
import ipaddress
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_SIOCGIFADDR = 0x8915
# Reserved for documentation, so only a default route leads there. Nothing is sent.
_FAR_AWAY = ("203.0.113.1", "2001:db8::1")
_FORM = re.compile(r"(?:\[(?P<six>[^\s\[\]]+)\]|(?P<host>[^\s:/@\[\]]+)):(?P<port>[0-9]{1,5})")


class Address(NamedTuple):
    host: str  # A name or an IP address.
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def looks_like_address(text: str) -> bool:
    return _FORM.fullmatch(text.removeprefix("tcp://")) is not None


def parse(text: Any, *, may_pick_port: bool = False) -> Address:
    if not isinstance(text, str):
        raise TypeError(f'address must be a string such as "10.0.0.1:29600", not {text!r}')
    match = _FORM.fullmatch(text.strip().removeprefix("tcp://"))
    if match is None or (match["six"] and not is_numeric(match["six"])):
        raise ValueError(f'address must be "host:port", or "[::1]:port" for IPv6; not {text!r}')
    if not (not may_pick_port) <= int(match["port"]) < 1 << 16:
        raise ValueError(f"the port of {text!r} must be from {int(not may_pick_port)} to 65535")
    return Address(match["six"] or match["host"], int(match["port"]))


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def is_numeric(host: str) -> bool:
    return _as_ip(host) is not None


def is_loopback(host: str) -> bool:
    """By its text alone. Many hosts resolve their own name to a loopback address."""
    return host == "localhost" or ((ip := _as_ip(host)) is not None and ip.is_loopback)


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def resolve(address: Address) -> list[Address]:
    """It blocks, and raises `OSError` for an unknown name."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"it is no host name: {error}") from None
    hosts = [address.host] if is_numeric(address.host) else [str(each[4][0]) for each in found]
    return [Address(host, address.port) for host in dict.fromkeys(hosts)]


def own_end(connection: socket.socket) -> str | None:
    """This host's address on a connection, unless other hosts could not use it."""
    if connection.family == socket.AF_UNIX:
        return None
    ip = _as_ip(connection.getsockname()[0])
    return None if ip is None or ip.is_loopback else str(ip)


def toward(host: str) -> str | None:
    """This host's address on its route to another."""
    with contextlib.suppress(OSError):
        for ip, port in resolve(Address(host, 9)):
            with contextlib.suppress(OSError), socket.socket(family_of(ip), socket.SOCK_DGRAM) as s:
                s.connect((ip, port))
                return own_end(s)
    return None


def interfaces() -> Iterator[tuple[str, str]]:
    """Names with addresses, IPv4 first. Link-local ones mean nothing to another host."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no such address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                yield name, socket.inet_ntoa(answer[20:24])
    with contextlib.suppress(OSError):  # A kernel without IPv6.
        for line in Path("/proc/self/net/if_inet6").read_text().splitlines():
            if not (ip := ipaddress.IPv6Address(int(line.split()[0], 16))).is_link_local:
                yield line.split()[-1], str(ip)


def likeliest() -> str | None:
    """With nothing to go by: that of the default route, or else of the first interface."""
    candidates = [*map(toward, _FAR_AWAY), *(ip for _, ip in interfaces())]
    return next((ip for ip in candidates if ip and not is_loopback(ip)), None)
