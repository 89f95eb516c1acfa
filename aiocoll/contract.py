"""What a transport must do. Provisional: this module may change in any release.

A transport is a function `connect(bootstrap, peers) -> Link`, published under the entry point
group `aiocoll.transports`. Every rank of a new world calls it, each with the ranks that it is to
reach this way, which may be none. It only moves frames: order, names, agreement, deadlines and
failures are the engine's business.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

from aiocoll._core.native import Frame

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__all__ = ["Bootstrap", "Connect", "Frame", "Inbox", "Link", "NativeLink", "TendedLink"]


class Bootstrap(Protocol):
    """How ranks talk before they have links. Its methods are collective, and block."""

    rank: int
    size: int

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which must be fit for JSON."""

    def new_communicator(self) -> "Intracomm":
        """A communicator of these ranks, for the caller to free. Raises if MPI started none."""


class Inbox(Protocol):
    """Where a link's `poll` delivers frames, and reports lost peers."""

    def deliver(self, peer: int, frame: Frame) -> None:
        """Take a `Frame(nbytes)` that has been filled with one frame from `peer`."""

    def lose(self, peer: int) -> None:
        """`peer` is gone, and all that will ever arrive from it has been delivered."""


class Link(Protocol):
    """Reliable frames, in order for each peer. No method blocks, and no two run at once."""

    frame_bytes: int
    """The largest payload, a multiple of 64. A frame is a little longer."""
    window_bytes: int
    """How much should be under way to one peer to keep the wire busy."""

    @property
    def busy(self) -> bool:
        """Whether frames are on their way, so that `poll` must be called soon."""

    def send(self, peer: int, frame: Frame) -> None:
        """Keep a reference to `frame`, a buffer, until it is sent, and no longer."""

    def poll(self, inbox: Inbox) -> bool:
        """Do a bounded amount of work, and say whether there was any."""

    def close(self) -> None:
        """Nothing more will be sent. Polling goes on while `busy`; then peers lose this rank."""


@runtime_checkable
class NativeLink(Protocol):
    """A compiled link, which the engine calls without the GIL. See `link.h` in the sources."""

    @property
    def capsule(self) -> object:
        """A capsule named `aiocoll.Link`."""

    @property
    def frame_bytes(self) -> int: ...

    def close(self) -> None: ...


@runtime_checkable
class TendedLink(NativeLink, Protocol):
    """A compiled link with chores for Python. Once closed, it is polled while it is `busy`."""

    def tend(self, now: float) -> float:
        """Says by when, on the clock of `time.monotonic`, to call again."""

    @property
    def busy(self) -> bool: ...

    def poll(self, inbox: Inbox) -> bool: ...


Connect: TypeAlias = Callable[[Bootstrap, Sequence[int]], Link | NativeLink]
"""The type of a transport: `connect(bootstrap, peers)` gives a link."""
