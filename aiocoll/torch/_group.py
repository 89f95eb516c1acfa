"""For torch 2.13, where Python cannot be a `Backend`, and so must be the whole process group."""

# torch's stubs give each method several overloads, whose parameters have different names.
# mypy: disable-error-code="misc"

from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

import aiocoll
from aiocoll.torch._operations import NAME, Operations


class Group(Operations, dist.ProcessGroup):
    """torch's Python calls the operations directly, and its C++ calls them by name."""

    def __init__(self, group: aiocoll.ProcessGroup, store: Store, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)  # type: ignore[call-arg]
        Operations.__init__(self, group, timeout)
        self._store = store
        self._name = self._description = ""

    # torch keeps all these in a C++ back end, which a group written in Python does not have.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend_name(self) -> str:
        return NAME
