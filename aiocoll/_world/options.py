"""The options of a world, which its subgroups inherit."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypedDict

from aiocoll import _settings
from aiocoll._core.native import parse_duration
from aiocoll._cuda import choice, seam
from aiocoll._rendezvous.foreign import KeyValueStore


class Serializer(Protocol):
    """Replaces pickle. A module such as `msgpack` fits as it is."""

    def dumps(self, obj: Any, /) -> bytes | str:
        """Return `obj` as a message. An exception refuses the call."""

    def loads(self, data: bytes, /) -> Any:
        """Return the object in `data`. An exception is raised by the operation's Work."""


class _Behaviour(TypedDict, total=False):
    timeout: float
    device: Any
    check: bool
    sync_op: bool | None
    serializer: Serializer | None


class GroupOptions(_Behaviour, total=False):
    transport: str


class JoinOptions(_Behaviour, total=False):
    rendezvous: str | None
    address: str | None
    store: KeyValueStore | None
    secret: str | bytes | None
    rank: int | None
    size: int | None


class InitOptions(GroupOptions, JoinOptions):
    pass


class Place(NamedTuple):
    """Where a rank is told to meet the others. By default, its launcher says."""

    rendezvous: Any = None
    address: Any = None
    store: Any = None
    secret: Any = None
    rank: Any = None
    size: Any = None


@dataclass
class Options:
    transport: str = "auto"
    timeout: float = _settings.DEFAULT_TIMEOUT
    device: Any = None
    check: bool = True
    sync_op: bool | None = None
    serializer: Serializer | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.transport, str):
            raise TypeError(f"transport must be a string, not {self.transport!r}")
        if self.transport == "auto":
            self.transport = os.environ.get("AIOCOLL_TRANSPORT") or "auto"
        parse_duration(self.timeout)
        if (index := choice.parse_device(self.device)) is not None and self.transport != "nccl":
            seam.gpu(index)  # With "nccl", all ranks check together.
        methods = (getattr(self.serializer, name, None) for name in ("dumps", "loads"))
        if self.serializer is not None and not all(map(callable, methods)):
            raise TypeError(f"a serializer needs dumps and loads, which {self.serializer!r} lacks")
        # A mistake in these should show now, not in the middle of a failure.
        _settings.grace()
        _settings.host_timeout()
        _settings.ports()
        _settings.spin()
        _settings.warn_after()
