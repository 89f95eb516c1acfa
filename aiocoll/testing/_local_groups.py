"""A whole world inside one process."""

import contextlib
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

from aiocoll import ProcessGroup, _lowlevel, init
from aiocoll._lowlevel import GroupOptions, parse_integer


@contextlib.contextmanager
def local_groups(n: int, **options: Unpack[GroupOptions]) -> Iterator[list[ProcessGroup]]:
    """The `n` ranks of a new world, in order, connected by shared memory within this process.

    `options` are those of `aiocoll.init`, except that `sync_op` defaults to False: a blocking call
    on one group would keep this thread from making the others' calls. Leaving the block closes the
    groups and their subgroups, or aborts them on an exception. It raises the errors of `init`, and
    `ValueError` if `n` is below 1.
    """
    size = parse_integer(n, "n")
    if size < 1:
        raise ValueError(f"n must be at least 1, not {size}")
    chosen: dict[str, Any] = {"transport": "shm", "sync_op": False, **options}
    name = f"local_groups {secrets.token_hex(16)}"
    with ThreadPoolExecutor(size, "aiocoll local_groups") as threads:
        joins = [
            threads.submit(init, rendezvous=name, rank=rank, size=size, **chosen)
            for rank in range(size)
        ]
    worlds = [join.result() for join in joins if join.exception() is None]

    def open_groups() -> list[ProcessGroup]:
        return [group for world in worlds for group in _lowlevel.open_groups(world)]

    try:
        yield [join.result() for join in joins]
    except BaseException as error:
        for group in open_groups():
            _lowlevel.abort(group, error)
        raise
    finally:
        _lowlevel.close_all(open_groups())
