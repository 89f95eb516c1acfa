"""Collective communication for asyncio, over shared memory and MPI."""

from aiocoll import stream
from aiocoll._core.native import Work
from aiocoll._errors import (
    CommunicationError,
    GroupClosedError,
    MismatchError,
    OperationTimeout,
    PeerFailedError,
)
from aiocoll._group.messages import Message
from aiocoll._group.process_group import ProcessGroup
from aiocoll._init import init, init_async, run
from aiocoll._optypes import ANY, ReduceOp
from aiocoll._world.options import Serializer

__all__ = [
    "ANY",
    "CommunicationError",
    "GroupClosedError",
    "Message",
    "MismatchError",
    "OperationTimeout",
    "PeerFailedError",
    "ProcessGroup",
    "ReduceOp",
    "Serializer",
    "Work",
    "init",
    "init_async",
    "run",
    "stream",
]
