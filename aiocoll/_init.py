"""Joining a job: `run`, `init`, `init_async` and `connect`."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, Unpack

from aiocoll._group.admission import options_for_growth
from aiocoll._group.connect import join_group
from aiocoll._group.process_group import ProcessGroup
from aiocoll._optypes import check_keywords
from aiocoll._os import addresses
from aiocoll._rendezvous.authentication import require_secret
from aiocoll._rendezvous.bootstrap import Deadline
from aiocoll._rendezvous.foreign import KeyValueStore
from aiocoll._settings import DEFAULT_TIMEOUT
from aiocoll._world import shutdown
from aiocoll._world.init import plan_join, prepare
from aiocoll._world.options import (
    GroupOptions,
    InitOptions,
    JoinOptions,
    Options,
    Place,
    Serializer,
)

T = TypeVar("T")


def init(
    transport: str = "auto",
    *,
    timeout: float = DEFAULT_TIMEOUT,
    device: Any = None,
    check: bool = True,
    sync_op: bool | None = None,
    serializer: Serializer | None = None,
    rendezvous: str | None = None,
    address: str | None = None,
    store: KeyValueStore | None = None,
    secret: str | bytes | None = None,
    rank: int | None = None,
    size: int | None = None,
) -> ProcessGroup:
    """Join the job, and return a new world group. Every rank must call it.

    Args:
        transport: "shm", "tcp", "mpi", "nccl", or "auto" for the best that reaches each rank.
        timeout: Seconds for each collective, and for this call. By default 1,800; `math.inf` sets
            no limit.
        device: This rank's GPU. By default, the one that goes with its `local_rank`.
        check: Whether ranks compare their calls on device arrays. On the host they always do.
        sync_op: What operations do by default. None blocks unless an event loop is running.
        serializer: Replaces pickle in the object operations.
        rank, size: For processes that no common launcher started, with `rendezvous`, `address` or
            `store`. With neither these nor a launcher, the world has one rank.
        rendezvous: A name under which processes of one host and one user meet.
        address: "host:port", at which rank 0 listens for the others.
        store: Any object with `set(key, value)`, and a `get(key)` that waits or gives None.
        secret: What ranks must know to connect over TCP. By default, `AIOCOLL_SECRET`. `address`
            needs one.

    Raises:
        OperationTimeout, PeerFailedError: A rank did not come in time, or left.
        CommunicationError: The ranks cannot be connected. All of them raise it.

    It blocks, and Ctrl-C ends it. `init_async` leaves the loop running.
    """
    options = Options(transport, timeout, device, check, sync_op, serializer)
    place = Place(rendezvous, address, store, secret, rank, size)
    return ProcessGroup._world(plan_join(options, Deadline(timeout), place)(), options)


def _abort_if_joined(joined: Future[ProcessGroup]) -> None:
    if joined.exception() is None:
        joined.result().abort()


async def init_async(transport: str = "auto", **options: Unpack[JoinOptions]) -> ProcessGroup:
    """`init` without blocking the loop, with the same `transport`, `options`, result and errors.

    If this is cancelled before all ranks have come, the others wait on, and it may be called again.
    Later, they get an error.
    """
    check_keywords("init_async", options, JoinOptions.__annotations__)
    rest: dict[str, Any] = dict(options)
    place = Place(*(rest.pop(name, None) for name in Place._fields))
    parsed = Options(transport, **rest)
    join = plan_join(parsed, deadline := Deadline(parsed.timeout), place)
    return await _on_a_thread(lambda: ProcessGroup._world(join(), parsed), deadline.cancel)


async def connect(
    address: str | Sequence[str],
    *,
    secret: str | bytes | None = None,
    group: ProcessGroup | None = None,
    **options: Unpack[GroupOptions],
) -> ProcessGroup:
    """Wait at another job's listener until its `accept` lets this one in, and return the new world.

    Args:
        address: That of the listener, or several to try in turn. None need be open yet.
        secret: The listener's. By default, `AIOCOLL_SECRET`.
        group: Its members all call, and get in together or not at all. It stays valid.
        options: Those of `init`, and by default those of `group`. `timeout` is also for this call.
            The transport is by default the members'.

    Raises:
        TypeError, ValueError: It is no address, or there is no secret.
        OperationTimeout: Nobody let it in. The message says how far it got.
        PeerFailedError: A member of `group` has gone, or has given up.
        CommunicationError: The secret or version is wrong, or the ranks cannot reach each other.

    Cancelling gives up its place, and that of its group.
    """
    check_keywords("connect", options, GroupOptions.__annotations__)
    if not isinstance(group, ProcessGroup | None):
        raise TypeError(f"group must be a ProcessGroup, not {group!r}")
    with contextlib.nullcontext() if group is None else group._refusing("split"):
        listed = address if isinstance(address, list | tuple) else [address]
        if not (targets := [addresses.parse(each) for each in listed]):
            raise ValueError("connect needs at least one address")
        key = require_secret(secret, "connect")
        chosen: dict[str, Any] = {} if group is None else vars(group._options).copy()
        chosen.update({"transport": "auto"}, **options)
        prepare(parsed := options_for_growth(Options(**chosen), group))
    deadline = Deadline(parsed.timeout, reason=f"It was given {', '.join(map(str, targets))}.")
    deadline.verb, deadline.unnamed = "connect", "a group to let it in"
    private = group and await group.split(0, sync_op=False, timeout=deadline.seconds)

    def cancel() -> None:
        deadline.cancel()
        if private is not None:
            private.abort()

    return await _on_a_thread(lambda: join_group(targets, key, private, parsed, deadline), cancel)


async def _on_a_thread(
    join: Callable[[], ProcessGroup], cancel: Callable[[], None]
) -> ProcessGroup:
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
        cancel()
        joined.add_done_callback(_abort_if_joined)
        raise


def run(main: Callable[[ProcessGroup], Awaitable[T]], **options: Unpack[InitOptions]) -> T:
    """Join the job, run `main(world)` on a new event loop, close, and return its value.

    The options and errors are those of `init`. If `main` raises or is cancelled, as by Ctrl-C, the
    ranks that need this one get `PeerFailedError`, with the traceback.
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
