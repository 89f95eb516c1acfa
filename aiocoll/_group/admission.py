"""What a group and the jobs that join it share: a bootstrap over all of their ranks.

Each side talks within itself on a private subgroup. Between the sides there is one connection for
each job: from its first rank to the member whose listener it waits at. On that go, in turn:

    member: "invited"       job: "ready", once all its ranks have answered
    member: the job's place in the new world, the key of its links, and whether it comes alone
    job: its ranks' values  member: everyone's, for each round of the bootstrap
    member: "admitted"
"""

import abc
import copy
from typing import TYPE_CHECKING, Any

from aiocoll._errors import PeerFailedError
from aiocoll._group.membership import Membership
from aiocoll._rendezvous.authentication import derive
from aiocoll._rendezvous.bootstrap import no_mpi
from aiocoll._rendezvous.listener import STEP_SECONDS
from aiocoll._world import runtime
from aiocoll._world.init import join
from aiocoll._world.options import Options

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# MPI cannot reach a newcomer, and shared memory may not.
_FOR_NEWCOMERS = {"mpi": "tcp", "shm": "auto"}


class BrokenUpError(PeerFailedError):
    """The other side has gone or stalled. This side's ranks all raise it, and stay in step."""


def masked(key: str, shared: bytes) -> str:
    """And back again."""
    return bytes(a ^ b for a, b in zip(bytes.fromhex(key), shared, strict=True)).hex()


def known_to(group: Membership | None, nonce: str) -> bytes:
    """32 bytes that the members can work out, and that whoever reads their TCP links cannot."""
    link = None if group is None else group._runtime.network.over_tcp
    return derive(b"" if link is None else link.key, nonce.encode())


def options_for_growth(options: Options, group: Membership | None) -> Options:
    options = copy.copy(options)
    options.transport = _FOR_NEWCOMERS.get(options.transport, options.transport)
    if options.device is None and group is not None and group._side is not None:
        options.device = group._side.gpu.device  # Its local rank may change, but not its GPU.
    return options


class Meeting(abc.ABC):
    """One side's bootstrap. A subclass sets the attributes, and supplies `all_gather`."""

    has_mpi, patience = False, STEP_SECONDS
    rank: int
    size: int
    key: str
    address: str | None = None

    @abc.abstractmethod
    def all_gather(self, value: Any) -> list[Any]: ...

    def share_key(self) -> bytes:
        return bytes.fromhex(self.key)

    def new_communicator(self) -> "Intracomm":
        raise no_mpi()

    def close(self) -> None:  # noqa: B027
        """Its connections are needed until the world is admitted."""

    def make_world(self, kind: type[Membership], options: Options) -> Any:
        world = kind._world(join(lambda: self, options), options)
        runtime.pass_over(world)  # So that it closes when the next one takes its place.
        try:
            self.all_gather(None)
        except BaseException:
            world._start_closing()
            raise
        return world
