"""From a rendezvous to links: which transport reaches which peer."""

import contextlib
import dataclasses
import importlib
import logging
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from aiocoll import _tuning
from aiocoll._errors import CommunicationError, MismatchError, name_ranks
from aiocoll._os import processes
from aiocoll._rendezvous.bootstrap import Rendezvous
from aiocoll._tuning import KIB, MIB, Tuning
from aiocoll._world import service
from aiocoll.contract import Connect, Link, NativeLink

AUTOMATIC = ("auto", "nccl")  # Both choose the host's links, and use NCCL for device arrays.
_ENTRY_POINTS = "aiocoll.transports"
_BUILT_IN = ("mpi", "shm")
_logger = logging.getLogger("aiocoll")
_found: dict[str, Connect] = {}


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


def _connect_all(bootstrap: Rendezvous, name: str, peers: Sequence[int]) -> Link | NativeLink:
    """Every rank gets its link, or else every rank raises."""
    link = failure = None
    try:
        link = find_transport(name)(bootstrap, peers)
    except (OSError, CommunicationError) as error:
        if type(error) is not CommunicationError and isinstance(error, CommunicationError):
            raise  # The rendezvous itself has broken up.
        failure = error
    try:
        complaints = bootstrap.all_gather(failure and str(failure))
        if failed := [rank for rank, complaint in enumerate(complaints) if complaint is not None]:
            raise CommunicationError(
                f"the {name} transport failed on {name_ranks(failed)}: {complaints[failed[0]]}"
            ) from failure
    except BaseException:
        if link is not None:
            service.close_link(link)
        raise
    assert link is not None
    return link


def _require_one_transport(transports: Sequence[str]) -> None:
    if len(set(transports)) > 1:
        choices = (
            f"{name_ranks(r for r, chosen in enumerate(transports) if chosen == name)}: {name!r}"
            for name in sorted(set(transports))
        )
        raise MismatchError(f"ranks disagree on the transport of init ({'; '.join(choices)})")


def connect(bootstrap: Rendezvous, transport: str) -> Network:
    rank, size, tuning = bootstrap.rank, bootstrap.size, _tuning.current()
    host = processes.host_identity()
    if tuning.ranks_per_host:
        host += f" {rank // tuning.ranks_per_host}"
    own: list[object] = [transport, host, sorted(os.sched_getaffinity(0)), secrets.token_hex(8)]
    own.append(processes.process_identity())
    transports, identities, cores, nonces, pids = zip(*bootstrap.all_gather(own), strict=True)
    _require_one_transport(transports)
    lowest = {identity: peer for peer, identity in reversed(list(enumerate(identities)))}
    hosts = [lowest[identity] for identity in identities]
    others = [peer for peer in range(size) if peer != rank]
    near = [peer for peer in others if hosts[peer] == hosts[rank]]
    if transport == "shm" and len(lowest) > 1:
        raise CommunicationError(
            f'transport="shm" needs one host and one user, but this job has {len(lowest)}; '
            'use "auto", which adds MPI between hosts'
        )

    routes: list[Link | NativeLink | None] = [None] * size
    links: list[Link | NativeLink] = []
    with contextlib.ExitStack() as on_failure:

        def route(name: str, peers: Sequence[int]) -> None:
            links.append(_connect_all(bootstrap, name, peers))
            on_failure.callback(service.close_link, links[-1])
            for peer in peers:
                routes[peer] = links[-1]

        if transport not in AUTOMATIC:
            if others:
                route(transport, others)
        elif others:
            far = [peer for peer in others if hosts[peer] != hosts[rank]]
            try:
                if len(lowest) < size:
                    route("shm", near)
            except CommunicationError as error:
                if type(error) is not CommunicationError or not bootstrap.has_mpi:
                    raise
                _logger.warning("%s. Rank %d uses MPI in its place", error, rank)
                far = others
            if far:
                route("mpi", far)
        smallest_frame = min([tuning.chunk_bytes, *(link.frame_bytes for link in links)])
        chunk_bytes = min(bootstrap.all_gather(smallest_frame))
        on_failure.pop_all()

    credit = tuning.credit_bytes or max(256 * KIB, 8 * MIB // max(1, size - 1))
    tuning = dataclasses.replace(tuning, chunk_bytes=chunk_bytes, credit_bytes=credit)
    # A pretended host shares its cores all the same, as a container does.
    machine = [p for p in range(size) if identities[p].split()[1:2] == host.split()[1:2]]
    oversubscribed = len(machine) > len({core for peer in machine for core in cores[peer]})
    return Network(nonces[0], rank, hosts, routes, links, tuning, oversubscribed, pids)
