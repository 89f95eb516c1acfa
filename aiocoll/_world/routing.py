"""From a rendezvous to links: which transport reaches which peer."""

import contextlib
import dataclasses
import importlib
import logging
import os
import secrets
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from aiocoll import _tuning
from aiocoll._errors import CommunicationError, MismatchError, name_ranks
from aiocoll._os import processes
from aiocoll._rendezvous.authentication import PROTOCOL_VERSION
from aiocoll._rendezvous.bootstrap import Rendezvous, together
from aiocoll._tuning import KIB, MIB, Tuning
from aiocoll._world import service
from aiocoll.contract import Connect, Link, NativeLink

AUTOMATIC = ("auto", "nccl")  # Both choose the host's links, and use NCCL for device arrays.
_ENTRY_POINTS = "aiocoll.transports"
_BUILT_IN = ("shm", "mpi", "tcp")
_logger = logging.getLogger("aiocoll")
_found: dict[str, Connect] = {}


@runtime_checkable
class NetworkLink(Protocol):
    """What the TCP link has beyond the contract."""

    ip: str
    key: bytes  # What its connections prove that they know.

    def limit_closing(self, silent: Iterable[int], seconds: float) -> None:
        """Once closed, it waits for no silent peer, and for the others no longer than that."""


@dataclass(frozen=True)
class Network:
    """One rank's view of a connected world."""

    world_id: str
    rank: int
    hosts: Sequence[int]  # For each rank, the lowest rank on its host.
    routes: Sequence[Link | NativeLink | None]
    links: Sequence[Link | NativeLink]
    tuning: Tuning
    oversubscribed: bool
    processes: Sequence[int]  # For each rank, a number that stands for its process.
    may_span_hosts: bool

    @property
    def local_rank(self) -> int:
        return self.hosts[: self.rank].count(self.hosts[self.rank])

    @property
    def over_tcp(self) -> NetworkLink | None:
        """Either every rank of a world has one, or none has."""
        return next((link for link in self.links if isinstance(link, NetworkLink)), None)

    @property
    def address(self) -> str | None:
        return None if (link := self.over_tcp) is None else link.ip

    @property
    def transports(self) -> list[str]:
        """The packages that this rank's links come from."""
        modules = {type(link).__module__ for link in self.routes if link is not None}
        return sorted(each.removeprefix(f"{_ENTRY_POINTS}.").split(".")[0] for each in modules)

    @property
    def hosts_for_plans(self) -> Sequence[int]:
        if not self.tuning.placement:
            return self.hosts
        return [int(digit) for digit in str(self.tuning.placement) * len(self.hosts)]


def find_transport(name: str) -> Connect:
    if name in _BUILT_IN:  # The search reads every installed package's metadata, on every rank.
        connect: Connect = importlib.import_module(f"{_ENTRY_POINTS}.{name}").connect
        return connect
    if name not in _found:
        from importlib import metadata

        published = metadata.entry_points(group=_ENTRY_POINTS)
        if name not in published.names:
            known = ", ".join([*AUTOMATIC, *sorted(published.names)])
            raise ValueError(f"transport must be one of {known}; not {name!r}")
        _found[name] = published[name].load()
    return _found[name]


def _reaches(
    bootstrap: Rendezvous, transport: str, hosts: Sequence[int]
) -> dict[str, Sequence[int]]:
    """For each transport to try, in order: a number for each rank, equal for those it joins."""
    everyone = [0] * len(hosts)
    if transport not in AUTOMATIC:
        return {transport: hosts if transport == "shm" else everyone}
    if bootstrap.has_mpi:
        return {"shm": hosts, "mpi": everyone}
    return {"shm": hosts} | ({"tcp": everyone} if any(hosts) else {})  # One host opens no port.


def _unreachable(bootstrap: Rendezvous, hosts: Sequence[int]) -> CommunicationError:
    """Collective."""
    identities = bootstrap.all_gather(processes.host_identity())
    far = [rank for rank, host in enumerate(hosts) if host != hosts[0]]
    between = "MPI" if bootstrap.has_mpi else "TCP"
    cure = f'transport="shm" cannot join them: use "auto", which adds {between} between hosts'
    return CommunicationError(
        f"rank 0 has another host or user than {name_ranks(far)}: ranks 0 and {far[0]} "
        f"{processes.host_difference(identities[0], identities[far[0]])}. {cure}"
    )


def _link(bootstrap: Rendezvous, name: str, peers: Sequence[int]) -> Link | NativeLink:
    """Every rank gets its link, or else every rank raises."""
    made: list[Link | NativeLink] = []
    try:
        together(
            bootstrap,
            lambda: made.append(find_transport(name)(bootstrap, peers)),
            f"the {name} transport",
        )
    except BaseException:
        for link in made:
            service.close_link(link)
        raise
    return made[0]


def _route(
    bootstrap: Rendezvous, transport: str, hosts: Sequence[int], on_failure: contextlib.ExitStack
) -> tuple[list[Link | NativeLink | None], list[Link | NativeLink]]:
    """Each peer gets the best transport that reaches it and works."""
    rank, reaches = bootstrap.rank, _reaches(bootstrap, transport, hosts)
    last = list(reaches)[-1]
    if len(set(reaches[last])) > 1:
        raise _unreachable(bootstrap, hosts)
    routes: list[Link | NativeLink | None] = [None] * len(hosts)
    links, islands = [], len(hosts)
    for name, reach in reaches.items():
        if len(set(reach)) == islands:  # It would join no ranks that are not joined already.
            continue
        peers = [p for p, route in enumerate(routes) if route is None and reach[p] == reach[rank]]
        peers.remove(rank)
        try:
            links.append(link := _link(bootstrap, name, peers))
        except CommunicationError as error:
            if type(error) is not CommunicationError or name == last:
                raise
            _logger.warning("%s. Rank %d uses %s in its place", error, rank, last.upper())
            continue
        on_failure.callback(service.close_link, link)
        islands = len(set(reach))
        for peer in peers:
            routes[peer] = link
    return routes, links


def _require_alike(what: str, values: Sequence[str]) -> None:
    if len(set(values)) > 1:
        choices = (
            f"{name_ranks(r for r, chosen in enumerate(values) if chosen == name)}: {name!r}"
            for name in sorted(set(values))
        )
        raise MismatchError(f"ranks disagree on {what} ({'; '.join(choices)})")


def connect(bootstrap: Rendezvous, transport: str) -> Network:
    rank, size, tuning = bootstrap.rank, bootstrap.size, _tuning.current()
    host = processes.host_identity()
    if tuning.ranks_per_host:
        host += f" {rank // tuning.ranks_per_host}"
    own: list[object] = [transport, host, sorted(os.sched_getaffinity(0)), secrets.token_hex(8)]
    own.append(processes.process_identity())
    protocol = f"protocol {PROTOCOL_VERSION}, {sys.byteorder}-endian, {tuning.shared()}"
    protocols, rest = zip(*bootstrap.all_gather([protocol, own]), strict=True)
    _require_alike("their version of aiocoll, which must be the same", protocols)
    transports, identities, cores, nonces, pids = zip(*rest, strict=True)
    _require_alike("the transport of init", transports)
    lowest = {identity: peer for peer, identity in reversed(list(enumerate(identities)))}
    hosts = [lowest[identity] for identity in identities]
    with contextlib.ExitStack() as on_failure:
        routes, links = _route(bootstrap, transport, hosts, on_failure)
        smallest_frame = min([tuning.chunk_bytes, *(link.frame_bytes for link in links)])
        chunk_bytes = min(bootstrap.all_gather(smallest_frame))
        on_failure.pop_all()

    credit = tuning.credit_bytes or max(256 * KIB, 8 * MIB // max(1, size - 1))
    tuning = dataclasses.replace(tuning, chunk_bytes=chunk_bytes, credit_bytes=credit)
    # A pretended host shares its cores all the same, as a container does.
    machine = [p for p in range(size) if identities[p].split()[1:2] == host.split()[1:2]]
    oversubscribed = len(machine) > len({core for peer in machine for core in cores[peer]})
    may_span = bootstrap.has_mpi or any(hosts)
    return Network(nonces[0], rank, hosts, routes, links, tuning, oversubscribed, pids, may_span)
