"""`group.empty`: arrays in memory that the other ranks of a host map too."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from aiocoll._arrays import dtypes
from aiocoll._arrays.dtypes import Array
from aiocoll._core.native import Work
from aiocoll._group.membership import Membership
from aiocoll._optypes import CollectiveOptions
from aiocoll._world import shared_memory


class SharedArrays(Membership):
    def empty(
        self, shape: int | Sequence[int], dtype: Any, **options: Unpack[CollectiveOptions]
    ) -> "Work[Array]":
        """Make a NumPy array that the ranks of this host reach without a copy. Every member calls.

        Args:
            shape, dtype: As for `numpy.empty`. Each rank may give its own.

        Returns:
            A Work for an array of this rank's own. It outlives the group, and works in any.

        Raises:
            TypeError, ValueError, MemoryError: The other ranks then get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        neighbours = self._neighbours
        with self._refusing("empty", **options):
            model = np.broadcast_to(np.empty((), np.dtype(dtype).base), shape)
            dtypes.describe(model.dtype)
            shape = model.shape + np.dtype(dtype).shape
            array, offer = shared_memory.offer_array(shape, model.dtype, len(neighbours) - 1)

        def finish(addresses: Array) -> Array:
            offer.start_clock()
            for member in neighbours:
                if member != self.rank:
                    pid, file, identity = addresses[member].tolist()
                    shared_memory.join(pid, file, identity, local_rank=neighbours.index(self.rank))
            return array

        return self._agree("empty", "", offer.address, finish, options)
