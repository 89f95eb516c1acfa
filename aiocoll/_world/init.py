"""Joining a world: which way the ranks meet, and from there to a running engine."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

from aiocoll._core.native import parse_integer
from aiocoll._cuda import choice, seam
from aiocoll._errors import CommunicationError, GroupClosedError
from aiocoll._rendezvous.bootstrap import Deadline, Rendezvous, StoreBootstrap, together
from aiocoll._rendezvous.local import open_store
from aiocoll._world import launchers, routing, service, shutdown
from aiocoll._world.options import Options
from aiocoll._world.runtime import Runtime
from aiocoll.transports.mpi import _bootstrap as mpi_bootstrap
from aiocoll.transports.mpi import _library as mpi
from aiocoll.transports.mpi._shutdown import MpiJob

_rank_pid: int | None = None
_world_numbers = itertools.count()
_last_join_over_mpi = threading.Event()
_last_join_over_mpi.set()


def restart_world_numbers(first: int) -> None:
    """Ranks match their worlds by counting them. This puts ranks that have lost count in step."""
    global _world_numbers
    _world_numbers = itertools.count(first)


def _require_nccl(bootstrap: Rendezvous, device: Any, local_rank: int) -> None:
    def identify() -> str:
        seam.nccl()
        return choice.identity_for_nccl(choice.gpu_for(device, local_rank))

    choice.require_own_gpus(dict(enumerate(together(bootstrap, identify, "the nccl transport"))))


def _join(meet: Callable[[], Rendezvous], options: Options) -> Runtime:
    try:
        bootstrap = meet()
    finally:
        if mpi.is_running():
            shutdown.watch_job(MpiJob)
    with contextlib.ExitStack() as on_failure:
        with contextlib.closing(bootstrap):
            network = routing.connect(bootstrap, options.transport)
            for link in network.links:
                on_failure.callback(service.close_link, link)
            if options.transport == "nccl":
                _require_nccl(bootstrap, options.device, network.local_rank)
        runtime = Runtime(network)
        on_failure.pop_all()
    return runtime


def _prepare(options: Options) -> None:
    shutdown.watch_process()
    if options.transport not in routing.AUTOMATIC:
        routing.find_transport(options.transport)


def join_communicator(comm: Any, options: Options) -> Runtime:
    _prepare(options)
    return _join(lambda: mpi_bootstrap.meet(comm, Deadline(options.timeout)), options)


def _over_mpi(
    launcher: launchers.Launcher | None, options: Options, deadline: Deadline
) -> Callable[[], Runtime]:
    """MPI matches collectives by their order, so these joins take place in the order asked for."""
    global _last_join_over_mpi
    previous, own = _last_join_over_mpi, threading.Event()
    _last_join_over_mpi = own
    name, size = ("", None) if launcher is None else (launcher.name, launcher.size)

    def join() -> Runtime:
        try:
            previous.wait()
            return _join(lambda: mpi_bootstrap.meet_world(name, size, deadline), options)
        finally:
            own.set()

    return join


def _parse_rendezvous(name: Any, rank: Any, size: Any) -> tuple[str, int, int]:
    if not isinstance(name, str):
        raise TypeError(f"rank= and size= need a string as rendezvous=, not {name!r}")
    if rank is None or size is None:
        raise TypeError("rendezvous= needs rank= and size=")
    rank, size = parse_integer(rank, "rank"), parse_integer(size, "size")
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to size - 1, but rank={rank} and size={size}")
    return f"named {name}", rank, size


def _own_launcher() -> launchers.Launcher | None:
    global _rank_pid
    launcher = launchers.detect_launcher()
    if launcher is not None and (_rank_pid := _rank_pid or os.getpid()) != os.getpid():
        raise GroupClosedError(
            f"this is a forked child of rank {launcher.rank}, and cannot join the job in its "
            "place. Children may meet each other with init(rendezvous=...)"
        )
    return launcher


def plan_join(
    options: Options, deadline: Deadline, rendezvous: str | None, rank: int | None, size: int | None
) -> Callable[[], Runtime]:
    """Checks the arguments and takes this join's place in line. The returned function blocks."""
    _prepare(options)
    exited: Callable[[], list[int]] = list
    if (rendezvous, rank, size) != (None, None, None):
        place = _parse_rendezvous(rendezvous, rank, size)
    elif (launcher := _own_launcher()) is None:
        # Under a launcher unknown here, a program that has started MPI itself knows better.
        if options.transport == "mpi" or mpi.world_size() > 1:
            return _over_mpi(None, options, deadline)
        place = "", 0, 1
    elif launcher.job is None and launcher.name == launchers.TORCHRUN:
        raise CommunicationError(
            "this torchrun job has several nodes, but between hosts aiocoll uses MPI, which "
            "torchrun does not start. Use mpirun or srun in its place"
        )
    elif launcher.job is None or (options.transport == "mpi" and launcher.name == launchers.SRUN):
        return _over_mpi(launcher, options, deadline)
    else:
        place = f"job {launcher.job} world {next(_world_numbers)}", launcher.rank, launcher.size
        exited = launchers.exited_ranks

    def meet() -> Rendezvous:
        return StoreBootstrap(open_store(*place), *place[1:], deadline, exited)

    return functools.partial(_join, meet, options)
