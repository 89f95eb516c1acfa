"""What an array is, whichever library made it."""

from aiocoll._arrays import adapters
from aiocoll._arrays.descriptor import Descriptor, describe, joined, set_adapter

__all__ = ["Descriptor", "describe", "joined"]

set_adapter(adapters.adapt)
