"""Computation and communication, written in order and overlapped where that is safe."""

from aiocoll.graph._executor import AsyncExecutor, EndOfData
from aiocoll.graph._graph import Graph
from aiocoll.graph._reader import BufferedReader

__all__ = ["AsyncExecutor", "BufferedReader", "EndOfData", "Graph"]
