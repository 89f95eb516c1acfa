"""Joining a job: `run`, `init` and `init_async`."""

import asyncio
import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar, Unpack

from aiocoll._core.native import parse_integer
from aiocoll._cuda import choice
from aiocoll._errors import CommunicationError, GroupClosedError
from aiocoll._group.process_group import ProcessGroup
from aiocoll._rendezvous import local as rendezvous
from aiocoll._rendezvous.bootstrap import Alone, Deadline, Rendezvous
from aiocoll._world import launchers, routing, service, shutdown
from aiocoll._world.options import DEFAULT_TIMEOUT, InitOptions, JoinOptions, Options, Serializer
from aiocoll._world.runtime import Runtime
from aiocoll.transports.mpi import _bootstrap as mpi

T = TypeVar("T")

_rank_pid: int | None = None
_world_numbers = itertools.count()
_last_join_over_mpi = threading.Event()
_last_join_over_mpi.set()


def restart_world_numbers(first: int) -> None:
    """Ranks match their worlds by counting them. This puts ranks that have lost count in step."""
    global _world_numbers
    _world_numbers = itertools.count(first)


def _join(meet: Callable[[], Rendezvous], options: Options) -> ProcessGroup:
    try:
        bootstrap = meet()
    finally:
        if mpi.is_running():
            shutdown.watch_mpi()
    with contextlib.ExitStack() as on_failure:
        with contextlib.closing(bootstrap):
            network = routing.connect(bootstrap, options.transport)
            for link in network.links:
                on_failure.callback(service.close_link, link)
            if options.transport == "nccl":
                choice.require_nccl(bootstrap, options.device, network)
        runtime = Runtime(network)
        on_failure.pop_all()
    return ProcessGroup._world(runtime, options)


def _prepare(options: Options) -> None:
    shutdown.watch_process()
    if options.transport not in routing.AUTOMATIC:
        routing.find_transport(options.transport)


def join_communicator(comm: Any, options: Options) -> ProcessGroup:
    _prepare(options)
    return _join(lambda: mpi.meet(comm, Deadline(options.timeout)), options)


def _at_rendezvous(name: Any, rank: Any, size: Any, deadline: Deadline) -> Callable[[], Rendezvous]:
    if not isinstance(name, str):
        raise TypeError(f"rank= and size= need a string as rendezvous=, not {name!r}")
    if rank is None or size is None:
        raise TypeError("rendezvous= needs rank= and size=")
    rank, size = parse_integer(rank, "rank"), parse_integer(size, "size")
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to size - 1, but rank={rank} and size={size}")
    return Alone if size == 1 else lambda: rendezvous.meet(f"named {name}", rank, size, deadline)


def _over_mpi(
    launcher: launchers.Launcher | None, options: Options, deadline: Deadline
) -> Callable[[], ProcessGroup]:
    """MPI matches collectives by their order, so these joins take place in the order asked for."""
    global _last_join_over_mpi
    previous, own = _last_join_over_mpi, threading.Event()
    _last_join_over_mpi = own

    def join() -> ProcessGroup:
        try:
            previous.wait()
            return _join(lambda: mpi.meet_world(launcher, deadline), options)
        finally:
            own.set()

    return join


def _plan_join(
    *,
    rendezvous: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    **group_options: Any,
) -> tuple[Callable[[], ProcessGroup], Deadline]:
    """Checks the arguments and takes this join's place in line. The returned function blocks."""
    options = Options(**group_options)
    _prepare(options)
    deadline = Deadline(options.timeout)
    meet: Callable[[], Rendezvous]
    if (rendezvous, rank, size) != (None, None, None):
        meet = _at_rendezvous(rendezvous, rank, size, deadline)
    elif (launcher := _own_launcher()) is None:
        # Under a launcher unknown here, a program that has started MPI itself knows better.
        if options.transport == "mpi" or (mpi.is_running() and _mpi_world_size() > 1):
            return _over_mpi(None, options, deadline), deadline
        meet = Alone
    elif launcher.job is None and launcher.name == launchers.TORCHRUN:
        raise CommunicationError(
            "this torchrun job has several nodes, but between hosts aiocoll uses MPI, which "
            "torchrun does not start. Use mpirun or srun in its place"
        )
    elif launcher.job is None or (options.transport == "mpi" and launcher.name == launchers.SRUN):
        return _over_mpi(launcher, options, deadline), deadline
    else:
        meet = _at_launchers_rendezvous(launcher, deadline)
    return lambda: _join(meet, options), deadline


def _own_launcher() -> launchers.Launcher | None:
    global _rank_pid
    launcher = launchers.detect_launcher()
    if launcher is not None and (_rank_pid := _rank_pid or os.getpid()) != os.getpid():
        raise GroupClosedError(
            f"this is a forked child of rank {launcher.rank}, and cannot join the job in its "
            "place. Children may meet each other with init(rendezvous=...)"
        )
    return launcher


def _mpi_world_size() -> int:
    return int(sys.modules["mpi4py.MPI"].COMM_WORLD.size)


def _at_launchers_rendezvous(
    launcher: launchers.Launcher, deadline: Deadline
) -> Callable[[], Rendezvous]:
    name = f"job {launcher.job} world {next(_world_numbers)}"
    if launcher.size == 1:
        return Alone
    return lambda: rendezvous.meet(
        name, launcher.rank, launcher.size, deadline, launchers.exited_ranks
    )


def init(
    transport: str = "auto",
    *,
    timeout: float = DEFAULT_TIMEOUT,
    device: Any = None,
    check: bool = True,
    sync_op: bool | None = None,
    serializer: Serializer | None = None,
    rendezvous: str | None = None,
    rank: int | None = None,
    size: int | None = None,
) -> ProcessGroup:
    """Join the job, and return a new world group. Every rank must call it.

    With no launcher the world has one rank. `rendezvous`, `rank` and `size` instead join processes
    of one host and one user that no common launcher started.
    """
    join, _ = _plan_join(
        transport=transport,
        timeout=timeout,
        device=device,
        check=check,
        sync_op=sync_op,
        serializer=serializer,
        rendezvous=rendezvous,
        rank=rank,
        size=size,
    )
    return join()


def _abort_if_joined(joined: Future[ProcessGroup]) -> None:
    if joined.exception() is None:
        joined.result().abort()


async def init_async(transport: str = "auto", **options: Unpack[JoinOptions]) -> ProcessGroup:
    """`init` without blocking the loop. If this is cancelled, the other ranks get an error."""
    join, deadline = _plan_join(transport=transport, **options)
    joined: Future[ProcessGroup] = Future()
    joined.set_running_or_notify_cancel()

    def join_and_report() -> None:
        try:
            joined.set_result(join())
        except BaseException as error:
            joined.set_exception(error)

    # Not the loop's executor, whose threads must end before the process can.
    threading.Thread(target=join_and_report, name="aiocoll init", daemon=True).start()
    try:
        return await asyncio.wrap_future(joined)
    except asyncio.CancelledError:
        deadline.cancelled = True
        joined.add_done_callback(_abort_if_joined)
        raise


def run(main: Callable[[ProcessGroup], Awaitable[T]], **options: Unpack[InitOptions]) -> T:
    """Join the job, run `main(world)` on a new event loop, close, and return its value.

    If `main` raises, the ranks that need this one get `PeerFailedError`, with the traceback.
    """
    if not callable(main):
        raise TypeError(f"pass the function itself, as in aiocoll.run(main); not {main!r}")
    if asyncio._get_running_loop() is not None:
        raise RuntimeError("a loop is already running here; use `await aiocoll.init_async()`")
    world, pid = init(**options), os.getpid()

    def abort_all(error: BaseException) -> None:
        if shutdown.is_failure(error):
            for group in world._runtime.groups():
                group._abort_for(error)

    async def telling_peers() -> T:
        try:
            return await main(world)
        except Exception as error:
            abort_all(error)  # Now: the loop's other tasks may be slow to wind down.
            raise

    try:
        return asyncio.run(telling_peers())
    except BaseException as error:
        abort_all(error)
        raise
    finally:
        while os.getpid() == pid and (groups := world._runtime.groups()):
            shutdown.close_all(groups)  # A split that finishes meanwhile adds one.
