"""TCP, between hosts whose ranks MPI did not start."""

from ._connect import connect

__all__ = ["connect"]
