"""Which GPU a rank uses, and whether NCCL can work with that choice."""

import operator
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from aiocoll._cuda import arrays, seam
from aiocoll._errors import CommunicationError, name_ranks
from aiocoll._os import processes


def parse_device(device: Any) -> int | None:
    """From an index, a CuPy or torch device, or "cuda:1". None is the default, as is "cuda"."""
    if device is None:
        return None
    if hasattr(device, "__index__") and not isinstance(device, bool):
        return operator.index(device)
    if isinstance(getattr(device, "id", None), int):
        return int(device.id)
    if match := re.fullmatch(r"cuda(?::(\d+))?", str(device)):
        return None if match[1] is None else int(match[1])
    raise TypeError(f'device must be an index, a CUDA device or "cuda:N"; not {device!r}')


def gpu_for(device: Any, local_rank: int) -> seam.Gpu:
    if (index := parse_device(device)) is None:
        index = local_rank % seam.count_gpus()
    return seam.gpu(index)


def program_uses_cuda() -> bool:
    return "cupy" in sys.modules or arrays.uses_torch_cuda()


def identity_for_nccl(gpu: seam.Gpu) -> str:
    """Two ranks with the same one cannot share a communicator."""
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        # Ranks of one process would still share a launcher, and wait for each other on it.
        return f"{processes.host_identity()} {os.getpid()} {gpu.bus_id}"
    machine = os.environ.get("NCCL_HOSTID") or processes.host_identity().split()[:2]
    return f"{machine} {gpu.bus_id}"


def require_own_gpus(identities: Mapping[int, str]) -> None:
    holders: dict[str, list[int]] = {}
    for rank, identity in identities.items():
        holders.setdefault(identity, []).append(rank)
    if clashes := [ranks for ranks in holders.values() if len(ranks) > 1]:
        raise CommunicationError(
            f"{name_ranks(clashes[0])} use the same GPU, which NCCL does not allow. Give each rank "
            'its own with device=, or use transport="mpi" or "shm", which go through the host'
        )
