"""Each rank finds its address, listens there, and calls the peers that it is sure to need."""

import contextlib
import errno
import socket
from collections.abc import Sequence

from aiocoll import _settings
from aiocoll._os import addresses, processes, tcp_sockets
from aiocoll._os.addresses import Address
from aiocoll._rendezvous.bootstrap import Rendezvous, together

from ._connector import TcpLink

# Up to here every pair connects at once. Then no port stays open, and no first call waits.
_FULL_MESH_RANKS = 16


def _chosen_address() -> str | None:
    if not (wanted := _settings.interfaces()):
        return None
    own = list(addresses.interfaces())
    for choice in wanted:
        for name, ip in own:
            if choice in (name, ip):
                return ip
    listing = ", ".join(f"{name} ({ip})" for name, ip in own)
    raise ValueError(f"AIOCOLL_INTERFACE is {','.join(wanted)!r}, but this host has {listing}")


def _find_address(bootstrap: Rendezvous) -> str | None:
    """Collective. Never what the host's name resolves to, which is often a loopback address."""
    network = processes.network_of(processes.host_identity())
    told = together(
        bootstrap, lambda: (_chosen_address() or bootstrap.address, network), "its set-up"
    )
    if (own := told[bootstrap.rank][0]) is not None:
        return own
    if known := [ip for ip, _ in told if ip is not None and not addresses.is_loopback(ip)]:
        return next(filter(None, map(addresses.toward, known)), None)
    return "127.0.0.1" if all(other == network for _, other in told) else addresses.likeliest()


def _listen(ip: str | None) -> socket.socket:
    if ip is None:
        raise OSError("it has no address that the others could reach. Set AIOCOLL_INTERFACE")
    for port in (ports := _settings.ports()):
        try:
            return tcp_sockets.listen_at(ip, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise OSError(f"cannot listen at {ip}: {error.strerror}") from None
    raise OSError(
        f"every port from {ports[0]} to {ports[-1]} is in use. AIOCOLL_PORTS needs one for each "
        "rank of the host, in each world that is open"
    )


def _is_needed_at_once(rank: int, peer: int, size: int) -> bool:
    """Handshakes use these pairs, and rumours of a death spread over them."""
    distances = (rank - peer) % size, (peer - rank) % size
    return size <= _FULL_MESH_RANKS or any(each.bit_count() == 1 for each in distances)


def _first_calls(rank: int, peers: Sequence[int], size: int) -> list[int]:
    needed = [peer for peer in peers if _is_needed_at_once(rank, peer, size)]
    if peers and not needed:  # With no connection at all, it would hear no rumour.
        return [peers[rank % len(peers)]]
    return [peer for peer in needed if peer > rank]


def connect(bootstrap: Rendezvous, peers: Sequence[int]) -> TcpLink:
    rank, size = bootstrap.rank, bootstrap.size
    key, ip = bootstrap.share_key(), _find_address(bootstrap)
    with contextlib.ExitStack() as on_failure:
        made: list[TcpLink] = []

        def listen() -> Address:
            made.append(link := TcpLink(rank, size, peers, key, _listen(ip)))
            on_failure.callback(link.discard)
            return Address(link.ip, link.port)

        everyone = [Address(*each) for each in together(bootstrap, listen, "its set-up")]
        first = _first_calls(rank, peers, size)
        together(
            bootstrap, lambda: made[0].start(everyone, first, bootstrap.patience), "its set-up"
        )
        on_failure.pop_all()
    return made[0]
