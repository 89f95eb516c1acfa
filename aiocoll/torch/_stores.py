"""`env://` under launchers that do not set torch's variables.

torch wants a rank, a size and a store before it turns to any back end, and has no hook for one to
supply them. So this stands in front of torch's handler, and acts only where that one would raise.
"""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlencode, urlparse

from torch._C._distributed_c10d import FileStore, HashStore, PrefixStore, Store
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import _rendezvous_handlers

import aiocoll
from aiocoll._lowlevel import mpi_world_size, place, spans_hosts
from aiocoll.torch._joining import own_launcher

_Rendezvous = Iterator[tuple[Store, int, int]]
_uses = itertools.count()
_job_store: Store | None = None


class _NoStore(Store):
    """The back end itself needs none under a launcher."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise aiocoll.CommunicationError(
            "this needs torch's store, and these ranks share no file that could hold one. Set "
            "MASTER_ADDR and MASTER_PORT to an address of rank 0's host"
        )

    set = get = add = check = compare_set = delete_key = num_keys = wait = _refuse

    def clone(self) -> Store:
        return self


def _open_store(timeout: timedelta) -> Store:
    """On one host, a file that has lost its name: it needs no port, and leaves nothing behind."""
    with aiocoll.init(timeout=timeout.total_seconds(), sync_op=True) as world:
        if spans_hosts(world):
            return _NoStore()
        descriptor, path = tempfile.mkstemp(prefix="aiocoll-") if world.rank == 0 else (-1, "")
        try:
            path = world.broadcast_object(path, 0).wait()
            if world.rank:
                with contextlib.suppress(OSError):  # It may have a /tmp of its own.
                    descriptor = os.open(path, os.O_RDWR)
            is_shared = world.all_reduce(descriptor >= 0, "min").wait()
        finally:
            if world.rank == 0:
                os.unlink(path)
    # The descriptor stays open for good: a FileStore writes to its path even as it is destroyed.
    return FileStore(f"/proc/self/fd/{descriptor}", -1) if is_shared else _NoStore()


def _users_variables(has_launcher: bool) -> dict[str, str]:
    """Without those that `aiocoll run` has set: its ranks need no port, and in a rank's child, or
    under a launcher that a rank has started, they are not true."""
    get = os.environ.get
    given = {name: get(name, "") for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")}
    if get("AIOCOLL_JOB") and (has_launcher or place.own_launcher() is None):
        if (given["RANK"], given["WORLD_SIZE"]) == (get("AIOCOLL_RANK"), get("AIOCOLL_SIZE")):
            given["RANK"] = given["WORLD_SIZE"] = ""
        if given["MASTER_PORT"] == get("_AIOCOLL_MASTER_PORT"):
            given["MASTER_PORT"] = ""
    return given


def _meet(
    torch_handler: Callable[..., _Rendezvous],
    url: str,
    timeout: timedelta = default_pg_timeout,
    **options: Any,
) -> _Rendezvous:
    global _job_store
    query, launcher = dict(parse_qsl(urlparse(url).query)), own_launcher()
    given = _users_variables(launcher is not None)
    rank, size = query.get("rank") or given["RANK"], query.get("world_size") or given["WORLD_SIZE"]
    has_master = given["MASTER_ADDR"] and given["MASTER_PORT"]
    if launcher is None:
        if has_master or rank or size:
            return torch_handler(url, timeout=timeout, **options)
        return iter([(HashStore(), 0, 1)])
    if launcher.size is None and not (size and has_master):
        aiocoll.init(timeout=timeout.total_seconds()).close()  # So that MPI can tell.
        count = mpi_world_size()
    else:
        count = launcher.size or int(size)
    if size and int(size) != count:
        return torch_handler(url, timeout=timeout, **options)
    query |= {"rank": rank or str(launcher.rank), "world_size": str(count)}
    if has_master:
        return torch_handler(f"env://?{urlencode(query)}", timeout=timeout, **options)
    if _job_store is None:
        _job_store = _open_store(timeout)
    store = PrefixStore(str(next(_uses)), _job_store)
    return iter([(store, int(query["rank"]), count)])


def register() -> None:
    _rendezvous_handlers["env"] = functools.partial(_meet, _rendezvous_handlers["env"])
