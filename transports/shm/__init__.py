"""Shared memory between the ranks of one host."""

from aiocoll.transports.shm._connect import connect

__all__ = ["connect"]
