"""The ways in which ranks meet without MPI. Each gives a bootstrap over some store."""

import datetime
import functools
import logging
import os
import secrets
import sys

from aiocoll._errors import CommunicationError
from aiocoll._os import addresses, processes
from aiocoll._os.addresses import Address
from aiocoll._rendezvous import local
from aiocoll._rendezvous.bootstrap import Deadline, Missing, Rendezvous, StoreBootstrap
from aiocoll._rendezvous.foreign import ForeignStore, KeyValueStore
from aiocoll._world.launchers import Launcher

_logger = logging.getLogger("aiocoll")
_LONGEST_STORE_WAIT = 1e8


def on_this_host(
    name: str, rank: int, size: int, deadline: Deadline, secret: bytes, exited: Missing = tuple
) -> Rendezvous:
    return StoreBootstrap(local.open_store(name, rank, size), rank, size, deadline, secret, exited)


def at_address(
    address: Address,
    rank: int,
    size: int,
    deadline: Deadline,
    secret: bytes,
    *,
    everywhere: bool = False,
) -> Rendezvous:
    from aiocoll._rendezvous import remote  # Jobs on one host need none of it.

    store = remote.open_store(address, secret, rank, size, everywhere=everywhere)
    return StoreBootstrap(store, rank, size, deadline, secret)


def hosts_at_store(store: KeyValueStore, rank: int, size: int, deadline: Deadline) -> list[str]:
    """Each rank's host. It takes no part in making a world."""
    adapter = ForeignStore(store, "aiocoll/hosts/", rank, size, deadline)
    bootstrap = StoreBootstrap(adapter, rank, size, deadline)
    bootstrap.all_gather(None)  # Only a later round is safe from rank 0's next use of these keys.
    return bootstrap.all_gather(processes.host_identity())


def at_store(
    store: KeyValueStore,
    rank: int,
    size: int,
    deadline: Deadline,
    secret: bytes,
    prefix: str = "aiocoll/",
) -> Rendezvous:
    adapter = ForeignStore(store, prefix, rank, size, deadline)
    bootstrap = StoreBootstrap(adapter, rank, size, deadline, secret)
    told = bootstrap.all_gather([processes.host_identity(), secrets.token_hex(16)])
    if any(host != told[0][0] for host, _ in told):
        return bootstrap
    return on_this_host(told[0][1], rank, size, deadline, secret)  # It tells when a rank dies.


def _master(launcher: Launcher) -> Address:
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if not (host and port):
        raise CommunicationError(
            f"this job ({launcher.evidence}) has several hosts, so its ranks need MASTER_ADDR and "
            "MASTER_PORT: an address of rank 0's host, and a free port there"
        )
    try:
        return addresses.parse(f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}")
    except ValueError:
        raise ValueError(
            f"MASTER_ADDR={host!r} and MASTER_PORT={port!r} are not a host and a port"
        ) from None


def _store_of_torch(master: Address, rank: int, size: int, seconds: float) -> KeyValueStore | None:
    """The one that holds MASTER_PORT, if any does: torchrun's, or `init_process_group`'s."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:
            from torch._C._distributed_c10d import TCPStore

            timeout = datetime.timedelta(seconds=min(seconds, _LONGEST_STORE_WAIT))
            store: KeyValueStore = TCPStore(*master, is_master=False, timeout=timeout)
        except (ImportError, RuntimeError) as error:
            raise CommunicationError(
                f"init failed on rank {rank}: it needs torch, and torchrun's store at {master}: "
                f"{error}"
            ) from error
        return store
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    is_same = (dist.get_rank(), dist.get_world_size()) == (rank, size)
    return dist.distributed_c10d._get_default_store() if is_same else None


@functools.cache
def _warn_of_no_secret(master: Address) -> None:
    _logger.warning(
        "rank 0 listens at port %d of every interface with no secret, so whoever can reach it may "
        "join this job and run code in it. Set AIOCOLL_SECRET to one random text on every rank",
        master.port,
    )


def at_master(launcher: Launcher, era: int, deadline: Deadline, secret: bytes) -> Rendezvous:
    """By MASTER_ADDR and MASTER_PORT."""
    assert launcher.size is not None
    master, rank, size = _master(launcher), launcher.rank, launcher.size
    if (store := _store_of_torch(master, rank, size, deadline.seconds)) is not None:
        return at_store(store, rank, size, deadline, secret, f"aiocoll/era {era}/")
    if not secret and rank == 0:
        _warn_of_no_secret(master)
    return at_address(master, rank, size, deadline, secret, everywhere=True)
