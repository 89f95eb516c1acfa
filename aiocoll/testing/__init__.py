"""Help for testing programs that use aiocoll. pytest finds the plugin here by itself."""

from aiocoll.testing._local_groups import local_groups

__all__ = ["local_groups"]
