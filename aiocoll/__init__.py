"""Collective communication for asyncio, over shared memory, TCP, MPI and NCCL."""

import importlib as _importlib
import typing as _typing

from aiocoll._errors import (
    CommunicationError,
    DeadlockError,
    GroupClosedError,
    MismatchError,
    OperationTimeout,
    PeerFailedError,
)

if _typing.TYPE_CHECKING:
    from aiocoll import stream
    from aiocoll._core.call import Envelope
    from aiocoll._core.native import Work
    from aiocoll._group.messages import Message
    from aiocoll._group.process_group import ProcessGroup
    from aiocoll._init import connect, init, init_async, run
    from aiocoll._optypes import ANY, ReduceOp
    from aiocoll._rendezvous.listener import Listener, listen
    from aiocoll._world.options import Serializer

__all__ = [
    "ANY",
    "CommunicationError",
    "DeadlockError",
    "Envelope",
    "GroupClosedError",
    "Listener",
    "Message",
    "MismatchError",
    "OperationTimeout",
    "PeerFailedError",
    "ProcessGroup",
    "ReduceOp",
    "Serializer",
    "Work",
    "connect",
    "init",
    "init_async",
    "listen",
    "run",
    "stream",
]

# These load at the first use of one, so that the launcher needs neither NumPy nor asyncio.
_HOMES = {
    "_group.process_group": ["ProcessGroup"],
    "_core.call": ["Envelope"],
    "_core.native": ["Work"],
    "_group.messages": ["Message"],
    "_init": ["connect", "init", "init_async", "run"],
    "_rendezvous.listener": ["Listener", "listen"],
    "_optypes": ["ANY", "ReduceOp"],
    "_world.options": ["Serializer"],
}

if not _typing.TYPE_CHECKING:  # Or a checker would accept any name.

    def __getattr__(name: str) -> object:
        if name in ("stream", "contract", "transports"):
            return _importlib.import_module(f"aiocoll.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'aiocoll' has no attribute {name!r}")
        for home, names in _HOMES.items():
            module = _importlib.import_module(f"aiocoll.{home}")
            globals().update({each: getattr(module, each) for each in names})
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
