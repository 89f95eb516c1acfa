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
from aiocoll._os import fork
from aiocoll._rendezvous.arrivals import Arrival, announced
from aiocoll._rendezvous.bootstrap import Deadline, Missing, Rendezvous, StoreBootstrap, together
from aiocoll._rendezvous.local import open_store
from aiocoll._world import launchers, place, routing, service, shutdown
from aiocoll._world.launchers import Launcher
from aiocoll._world.options import Options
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


def _join(meet: Callable[[], Rendezvous], options: Options) -> Runtime:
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


def _prepare(options: Options) -> None:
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
        reason = f"It waits because of {launcher.evidence}. Only ranks of this host can join."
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

    def join() -> Runtime:
        try:
            while any(other in _line and (is_ordered or other.cancelled) for other in ahead):
                if deadline.is_spent():
                    raise deadline.timeout()
                time.sleep(0.002)
            with announced(arrival):
                return _join(meet, options)
        finally:
            del _line[deadline]

    return join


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
    _prepare(options)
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
        return _join(lambda: mpi_bootstrap.MpiBootstrap(comm, deadline), options)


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


def _meet_at_store(
    name: str, rank: int, size: int, deadline: Deadline, exited: Missing = tuple
) -> Rendezvous:
    return StoreBootstrap(open_store(name, rank, size), rank, size, deadline, exited)


def _meet_on_this_host(launcher: Launcher, name: str, deadline: Deadline) -> Rendezvous:
    assert launcher.size is not None
    if (master := launchers.foreign_master(launcher)) is not None:
        raise _several_hosts(launcher, f"{master} is not an address of this host")
    place.take(launcher, deadline)
    exited = launchers.exited_ranks if launcher.name == launchers.AIOCOLL_RUN else tuple
    return _meet_at_store(name, launcher.rank, launcher.size, deadline, exited)


def _several_hosts(launcher: Launcher, sign: str) -> CommunicationError:
    return CommunicationError(
        f"this job ({launcher.evidence}) has several nodes: {sign}. Between hosts aiocoll uses "
        f"MPI, which {launcher.name} does not start. Use mpirun or srun in its place"
    )


def _parse_rendezvous(name: Any, rank: Any, size: Any) -> tuple[str, int, int]:
    if not isinstance(name, str):
        raise TypeError(f"rank= and size= need a string as rendezvous=, not {name!r}")
    if rank is None or size is None:
        raise TypeError("rendezvous= needs rank= and size=")
    rank, size = parse_integer(rank, "rank"), parse_integer(size, "size")
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to size - 1, but rank={rank} and size={size}")
    return name, rank, size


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


def plan_join(
    options: Options, deadline: Deadline, rendezvous: str | None, rank: int | None, size: int | None
) -> Callable[[], Runtime]:
    """Checks the arguments and takes this join's place in line. The returned function blocks."""
    _prepare(options)
    if (rendezvous, rank, size) != (None, None, None):
        name, rank, size = _parse_rendezvous(rendezvous, rank, size)
        reason = f"It was given rendezvous={name[:_LONGEST_NAME]!r} and size={size}."
        job = f"{_NAMED} {name}"
        meet = functools.partial(_meet_at_store, job, rank, size, deadline)
        arrival = _arrival(job[: 2 * _LONGEST_NAME], rank, size, reason, one_host=True)
        return _in_line(f"{job} {rank}", arrival, meet, options, deadline)

    launcher = _own_launcher(options)
    if over_mpi := _needs_mpi(launcher, options):
        where, meet = _MPI, functools.partial(_meet_over_mpi, launcher, deadline)
    elif launcher is None:
        return functools.partial(_join, lambda: _meet_at_store("", 0, 1, deadline), options)
    elif launcher.job is None:
        raise _several_hosts(launcher, "not all of its ranks are counted as local")
    else:
        where = f"job {launcher.job} era {_era}"
        meet = functools.partial(_meet_on_this_host, launcher, where, deadline)
    if launcher is None:
        reason = f"It waits for the ranks of MPI's COMM_WORLD. {_UNSEEN}"
        job = f"{_MPI} from {os.getppid()}"
        arrival = _arrival(job, mpi.world_rank(), None, reason, one_host=False)
    else:
        arrival = _launched_arrival(launcher, over_mpi=over_mpi)
        deadline.missing = functools.partial(place.absent_siblings, launcher, launcher.identity)
    return _in_line(where, arrival, meet, options, deadline)
