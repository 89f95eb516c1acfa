"""Shared memory between the ranks of one host."""

from ._connect import connect

__all__ = ["connect"]
