"""For torch 2.14: the CPU's part of one of torch's own process groups, behind its dispatcher."""

from datetime import timedelta

from torch._C import _distributed_c10d as c10d

import aiocoll
from aiocoll.torch import _dispatch, _joining
from aiocoll.torch._operations import NAME, Operations

# Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch keeps only the C++ half of a back end alive.
_open: set["Backend"] = set()


class Backend(Operations, c10d.Backend):
    # Each must be given: to read one that is not, torch's C++ and Python call each other for ever.
    supports_splitting = True
    supports_coalescing = supports_shrinking = supports_time_estimate = False
    supports_reconfigure = supports_window = False

    def __init__(self, group: aiocoll.ProcessGroup, timeout: timedelta) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        Operations.__init__(self, group, timeout)
        _open.add(self)

    def shutdown(self) -> None:
        _open.discard(self)
        Operations.shutdown(self)

    def abort(self) -> None:
        _open.discard(self)
        Operations.abort(self)

    def _hand_over(self, work: c10d.Work) -> c10d.Work:
        if (works := _dispatch.call.works) is not None:
            works.append(work)
        return work

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options(NAME, timedelta(seconds=self._seconds))

    def split(self, store: c10d.Store, ranks: list[int], opts: c10d.Backend.Options) -> "Backend":
        if not all(0 <= rank < self.group.size for rank in ranks):
            raise ValueError(f"a group of {self.group.size} ranks cannot be split into {ranks}")
        # torch would crash on None, so a rank that is left out gets a group of its own.
        members = ranks if self.group.rank in ranks else [self.group.rank]
        return Backend(_joining.join_subgroup(self.group, members, opts._timeout), opts._timeout)
