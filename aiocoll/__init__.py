"""Collective communication for asyncio, over shared memory and MPI."""

from aiocoll import stream
from aiocoll._calls import ANY, ReduceOp
from aiocoll._core.native import Work
from aiocoll._errors import (
    CommunicationError,
    GroupClosedError,
    MismatchError,
    OperationTimeout,
    PeerFailedError,
)
from aiocoll._group import ProcessGroup
from aiocoll._objects import Message, Serializer
from aiocoll._startup import init, init_async, run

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
