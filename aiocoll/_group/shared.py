"""The members of one host: their group, and arrays in memory that they all map."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self, Unpack, cast

import numpy as np

from aiocoll._arrays import dtypes
from aiocoll._arrays.dtypes import Array
from aiocoll._core.native import Work
from aiocoll._errors import CommunicationError, MismatchError, name_ranks
from aiocoll._group.membership import Membership
from aiocoll._group.rounds import Rounds, in_rounds
from aiocoll._optypes import CollectiveOptions, check_keywords
from aiocoll._rendezvous.bootstrap import together
from aiocoll._world import shared_memory


def _model(shape: int | Sequence[int], dtype: Any) -> Array:
    """What `numpy.empty` would give, or raise, but with no memory behind it."""
    base, inner = np.dtype(dtype).base, np.dtype(dtype).shape
    model = np.broadcast_to(np.empty((), base), shape)
    dtypes.describe(model.dtype)
    return np.broadcast_to(np.empty((), base), model.shape + inner)


class SharedArrays(Membership):
    @property
    def local_size(self) -> int:
        """The number of members on this rank's host, itself included."""
        return len(self._neighbours)

    def split_by_host(self, **options: Unpack[CollectiveOptions]) -> "Work[Self]":
        """Divide the group into one subgroup for each host. Every member calls.

        Returns:
            A Work for the group of the members on this host, in this group's order. A member's
            rank there is its `local_rank` here.

        Cancelling ends only the wait, and the group is made all the same. `ProcessGroup` lists the
        keywords and the Work's errors.
        """
        check_keywords("split_by_host", options, CollectiveOptions.__annotations__)
        work = self._regroup("split_by_host", "", [], lambda _table: self._neighbours, options)
        return cast("Work[Self]", work)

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
            model = _model(shape, dtype)
            array, offer = shared_memory.offer_array(model.shape, model.dtype, len(neighbours) - 1)

        def finish(addresses: Array) -> Array:
            offer.start_clock()
            for member in neighbours:
                if member != self.rank:
                    pid, file, identity = addresses[member].tolist()
                    shared_memory.join(pid, file, identity, local_rank=neighbours.index(self.rank))
            return array

        return self._agree("empty", "", offer.address, finish, options)

    def shared(
        self, shape: int | Sequence[int], dtype: Any, **options: Unpack[CollectiveOptions]
    ) -> "Work[Array]":
        """Make one zeroed NumPy array for each host, which its members share. Every member calls.

        Args:
            shape, dtype: As for `numpy.zeros`. Each host may give its own.

        Returns:
            A Work for the array. What a member writes before a `barrier`, the others of its host
            read after it. It outlives the group, and is freed when the last of them drops it.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.
            MismatchError: From the Work, on every member: those of one host disagree.
            MemoryError: From the Work, on every member: a host cannot give the memory.
            CommunicationError: From the Work, on every member: one cannot map the memory.

        Cancelling ends only the wait, but closing the group fails the call. `ProcessGroup` lists
        the keywords and the Work's other errors.
        """
        with self._refusing("shared", **options):
            model = _model(shape, dtype)
        return in_rounds(self, "shared", lambda rounds: self._share(rounds, model), options)

    def _share(self, rounds: Rounds, model: Array) -> Array:
        """Each host's first member makes a file, and keeps it open until all have mapped it."""
        self._require_hosts_agree(rounds.all_gather(f"{model.dtype}{list(model.shape)}"))
        subject, owner = f"shared on {self._title}", self._neighbours[0]
        arrays: list[Array] = []
        with contextlib.ExitStack() as stack:

            def allocate() -> tuple[int, int] | None:
                if self.rank != owner:
                    return None
                return stack.enter_context(shared_memory.zeroed_file(model.nbytes, rounds.token))

            def attach() -> None:
                place = pid, file, rounds.token
                arrays.append(shared_memory.map_array(*place, model.shape, model.dtype))

            try:
                address = together(rounds, allocate, subject)[owner]
            except CommunicationError as error:
                if type(error) is CommunicationError:  # Not a timeout or a death.
                    raise MemoryError(str(error)) from None
                raise
            assert address is not None
            pid, file = address
            try:
                together(rounds, attach, subject)
                return arrays[0]
            finally:
                arrays.clear()  # Or an error's traceback would hold the memory.

    def _require_hosts_agree(self, arrays: Sequence[str]) -> None:
        hosts: dict[int, dict[str, list[int]]] = {}
        for member, (peer, array) in enumerate(zip(self._members, arrays, strict=True)):
            host = hosts.setdefault(self._runtime.network.hosts[peer], {})
            host.setdefault(array, []).append(member)
        for host in hosts.values():
            if len(host) > 1:
                calls = [f"  {name_ranks(ranks)}: shared({array})" for array, ranks in host.items()]
                title = f"ranks of one host disagree on a shared array of {self._title}"
                advice = "The members of a host must give the same shape and dtype."
                raise MismatchError("\n".join([title, *calls, advice]))
