"""Joining a world: which way the ranks meet, and from there to a running engine."""

import contextlib
import functools
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from aiocoll._core.native import parse_integer
from aiocoll._cuda import choice, seam
from aiocoll._errors import CommunicationError
from aiocoll._os import addresses, fork
from aiocoll._rendezvous.arrivals import Arrival, announced
from aiocoll._rendezvous.authentication import find_secret, require_secret
from aiocoll._rendezvous.bootstrap import Deadline, Rendezvous, together
from aiocoll._rendezvous.foreign import check_store
from aiocoll._world import launchers, meetings, place, routing, service, shutdown
from aiocoll._world.launchers import Launcher
from aiocoll._world.options import Options, Place
from aiocoll._world.runtime import Runtime
from aiocoll.transports.mpi import _bootstrap as mpi_bootstrap
from aiocoll.transports.mpi import _library as mpi
from aiocoll.transports.mpi._shutdown import MpiJob

_Meet = Callable[[], Rendezvous]
_MPI, _NAMED = "MPI", "named"
_LONGEST_NAME = 120
_UNSEEN = "MPI does not say who is late, so only ranks of this host can be named."

_era = 0
_line: dict[Deadline, str] = {}  # The joins under way, each with where it meets.
fork.in_child(_line.clear)


def restart_world_numbers(first: int) -> None:
    """Joins from here on meet only those of ranks that have made this call too."""
    global _era
    _era = first


def _require_nccl(bootstrap: Rendezvous, device: Any, local_rank: int) -> None:
    def identify() -> str:
        seam.nccl()
        return choice.identity_for_nccl(choice.gpu_for(device, local_rank))

    choice.require_own_gpus(dict(enumerate(together(bootstrap, identify, "the nccl transport"))))


def join(meet: Callable[[], Rendezvous], options: Options) -> Runtime:
    try:
        bootstrap = meet()
    finally:
        if mpi.is_own():
            shutdown.watch_job(MpiJob)
    with contextlib.ExitStack() as on_failure:
        with contextlib.closing(bootstrap):
            network = routing.connect(bootstrap, options.transport)
            for link in network.links:
                on_failure.callback(service.close_link, link)
            if options.transport == "nccl":
                _require_nccl(bootstrap, options.device, network.local_rank)
            parent = bootstrap.keep() if isinstance(bootstrap, mpi_bootstrap.MpiBootstrap) else None
        runtime = Runtime(network)
        runtime.mpi_parent = parent
        on_failure.pop_all()
    return runtime


def _refuse_monkey_patches() -> None:
    """The service thread never yields to a greenlet. eventlet's I/O also lacks calls we need."""
    if threading.get_ident.__module__.startswith("gevent"):
        library, cure = "gevent", "patch_all(thread=False)"
    elif any(
        each.__module__.startswith("eventlet")
        for each in (threading.get_ident, socket.socket, select.select)
    ):
        library, cure = "eventlet", "monkey_patch(thread=False, socket=False, select=False)"
    else:
        return
    raise CommunicationError(
        f"{library} has patched this process to use greenlets, and aiocoll cannot work with that: "
        f"it needs real threads. Use {cure}, or keep what needs {library} in another process"
    )


def prepare(options: Options) -> None:
    _refuse_monkey_patches()
    shutdown.watch_process()
    if options.transport not in routing.AUTOMATIC:
        routing.find_transport(options.transport)


def _arrival(job: str, rank: int, size: int | None, reason: str, *, one_host: bool) -> Arrival:
    program = os.path.basename(sys.argv[0] if sys.argv else "")[:_LONGEST_NAME]
    return Arrival(job, rank, size, one_host, reason, program, os.getpid(), time.monotonic())


def _launched_arrival(launcher: Launcher, *, over_mpi: bool) -> Arrival:
    reason = f"It takes itself for a rank of {launcher.name}, because of {launcher.evidence}."
    if launcher.name == launchers.BY_VARIABLES:
        reason = f"It waits because of {launcher.evidence}."
        reason += " Only ranks of this host can join." * (launcher.job is not None)
    reason += f" {_UNSEEN}" * over_mpi
    identity = launcher.identity, launcher.rank, launcher.size
    arrival = _arrival(*identity, reason, one_host=launcher.job is not None)
    return arrival._replace(least_size=_least_size(launcher), lineage=place.lineage(launcher))


def _in_line(
    where: str, arrival: Arrival, meet: _Meet, options: Options, deadline: Deadline
) -> Callable[[], Runtime]:
    """Ranks match their joins by order, so they make them one at a time, in the order asked for.

    Under a name of the user's, a join waits only for a cancelled one to let go of that name.
    """
    ahead = [other for other, at in list(_line.items()) if at == where]
    is_ordered, _line[deadline] = not where.startswith(_NAMED), where
    deadline.rank, deadline.reason = arrival.rank, arrival.reason

    def join_in_turn() -> Runtime:
        try:
            while any(other in _line and (is_ordered or other.cancelled) for other in ahead):
                if deadline.is_spent():
                    raise deadline.timeout()
                time.sleep(0.002)
            with announced(arrival):
                return join(meet, options)
        finally:
            del _line[deadline]

    return join_in_turn


def _require_same_job(launcher: Launcher, least: int) -> None:
    """An MPI library that does not know the launcher makes each rank a job of its own."""
    if mpi.world_size() < least or launcher.size not in (None, mpi.world_size()):
        fix = "its own mpirun"
        if launcher.name == launchers.SRUN:
            fix = "the --mpi= option that it needs"
        started = f"{least} or more" if launcher.size is None else str(launcher.size)
        raise mpi_bootstrap.wrong_launcher(launcher.name, started, fix)


def _least_size(launcher: Launcher) -> int:
    return launcher.size or 1 + max([launcher.rank, *launchers.sibling_ranks(launcher)])


def join_communicator(comm: Any, options: Options) -> Runtime:
    prepare(options)
    mpi_bootstrap.check_communicator(comm)
    reason = f"It waits for the ranks of the communicator that from_mpi was given. {_UNSEEN}"
    deadline = Deadline(options.timeout, comm.rank, reason)
    members = mpi_bootstrap.world_ranks_of(comm)
    job = f"{_MPI} from {os.getppid()}"
    if (launcher := place.own_launcher()) is not None:
        place.hold(launcher)
        job = launcher.identity
        if mpi_bootstrap.is_alone_by_chance(comm):
            _require_same_job(launcher, _least_size(launcher))
    if members != list(range(mpi.world_size())):
        job += f" with {hash(tuple(members))}"
    if launcher is not None:
        deadline.missing = lambda: place.absent_siblings(launcher, job, members)
    with announced(_arrival(job, comm.rank, comm.size, reason, one_host=False)):
        return join(lambda: mpi_bootstrap.MpiBootstrap(comm, deadline), options)


def _meet_over_mpi(launcher: Launcher | None, deadline: Deadline) -> Rendezvous:
    if launcher is None:
        mpi.start(None, deadline)
    else:
        if not mpi.is_own():
            place.require_way_to_mpi(launcher)
        place.take(launcher, deadline)
        least = _least_size(launcher)  # Now, before those that find themselves alone have left.
        mpi.start(launcher.size, deadline)
        _require_same_job(launcher, least)
    return mpi_bootstrap.meet_world(deadline)


def _meet_as_launched(
    launcher: Launcher, name: str | None, deadline: Deadline, secret: bytes
) -> Rendezvous:
    """At the local socket of that name, or else at MASTER_ADDR."""
    assert launcher.size is not None
    place.take(launcher, deadline)
    if name is None:
        return meetings.at_master(launcher, _era, deadline, secret)
    exited = launchers.exited_ranks if launcher.name == launchers.AIOCOLL_RUN else tuple
    return meetings.on_this_host(name, launcher.rank, launcher.size, deadline, secret, exited)


def _parse_place(given: Place) -> tuple[str, int, int]:
    """Which way in it is, the rank and the size."""
    ways = [way for way in ("rendezvous", "address", "store") if getattr(given, way) is not None]
    if len(ways) > 1:
        raise TypeError(f"{ways[0]}= and {ways[1]}= are two ways to meet; give one")
    if not ways or not isinstance(given.rendezvous, str | None):
        raise TypeError(
            f"rank= and size= need a string as rendezvous=, not {given.rendezvous!r}; or else "
            "address= or store="
        )
    if given.rank is None or given.size is None:
        raise TypeError(f"{ways[0]}= needs rank= and size=")
    rank, size = parse_integer(given.rank, "rank"), parse_integer(given.size, "size")
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to size - 1, but rank={rank} and size={size}")
    return ways[0], rank, size


def _plan_as_told(given: Place, options: Options, deadline: Deadline) -> Callable[[], Runtime]:
    way, rank, size = _parse_place(given)
    secret, hint = find_secret(given.secret), ""
    if way == "address":
        address, secret = addresses.parse(given.address), require_secret(secret, "address=")
        job, shown = f"{_NAMED} at {address}", repr(str(address))
        meet = functools.partial(meetings.at_address, address, rank, size, deadline, secret)
    elif way == "store":
        check_store(given.store)
        job, shown = f"store {size}", f"<{type(given.store).__name__}>"
        meet = functools.partial(meetings.at_store, given.store, rank, size, deadline, secret)
    else:
        job, shown = f"{_NAMED} {given.rendezvous}", repr(given.rendezvous[:_LONGEST_NAME])
        meet = functools.partial(meetings.on_this_host, job, rank, size, deadline, secret)
        if addresses.looks_like_address(given.rendezvous):
            hint = " That is only a name, which other hosts do not see: use address= for them."
    reason = f"It was given {way}={shown} and size={size}.{hint}"
    arrival = _arrival(job[: 2 * _LONGEST_NAME], rank, size, reason, one_host=way == "rendezvous")
    return _in_line(f"{job} {rank} {id(given.store)}", arrival, meet, options, deadline)


def _own_launcher(options: Options) -> Launcher | None:
    launcher = launchers.detect_launcher()
    if launcher is not None and place.is_taken(launcher):
        if launcher.size == 1 and options.transport != "mpi":
            return None  # The child of a rank that is alone is as right to be alone.
        raise place.not_the_rank(launcher)
    return launcher


def _needs_mpi(launcher: Launcher | None, options: Options) -> bool:
    if launcher is None or launcher.name == launchers.BY_VARIABLES:
        # Under a launcher unknown here, a program that has started MPI itself knows better.
        return options.transport == "mpi" or mpi.world_size() > 1
    return launcher.can_start_mpi and (launcher.job is None or options.transport == "mpi")


def plan_join(options: Options, deadline: Deadline, given: Place) -> Callable[[], Runtime]:
    """Checks the arguments and takes this join's place in line. The returned function blocks."""
    prepare(options)
    if any(value is not None for value in given._replace(secret=None)):
        return _plan_as_told(given, options, deadline)

    launcher, secret = _own_launcher(options), find_secret(given.secret)
    if over_mpi := _needs_mpi(launcher, options):
        where, meet = _MPI, functools.partial(_meet_over_mpi, launcher, deadline)
    elif launcher is None:
        return lambda: join(lambda: meetings.on_this_host("", 0, 1, deadline, secret), options)
    else:
        where = f"job {launcher.identity} era {_era}"
        name = None if launcher.job is None else where
        meet = functools.partial(_meet_as_launched, launcher, name, deadline, secret)
    if launcher is None:
        reason = f"It waits for the ranks of MPI's COMM_WORLD. {_UNSEEN}"
        job = f"{_MPI} from {os.getppid()}"
        arrival = _arrival(job, mpi.world_rank(), None, reason, one_host=False)
    else:
        arrival = _launched_arrival(launcher, over_mpi=over_mpi)
        deadline.missing = functools.partial(place.absent_siblings, launcher, launcher.identity)
    return _in_line(where, arrival, meet, options, deadline)
