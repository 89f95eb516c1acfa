"""Mends what is lost between torch 2.14's `ProcessGroup` and a `Backend` written in Python.

torch's C++ wraps our Work in one that passes on only `wait` and `get_future`: it never says that it
is complete, and knows no source rank. It does not pass `gather_single` on at all. torch makes the
groups itself, and they take no attributes, so the methods of their class are wrapped. For other
back ends the wrappers change nothing.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._dynamo import eval_frame

from aiocoll.torch._operations import Operations

_Method = Callable[..., Any]
_CPU = torch.device("cpu")
_GIVING_WORK = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "all_to_all_single", "send", "recv", "recv_anysource"),
    *("_allgather_base", "allgather_into_tensor_coalesced", "alltoall_base"),
    *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)


class _Call(threading.local):
    works: list[dist.Work] | None = None  # For the back end to leave its Work in.


call = _Call()


def operations_of(group: dist.ProcessGroup | None) -> Operations | None:
    """What serves the group's CPU tensors, if that is aiocoll."""
    if group is None or isinstance(group, Operations):
        return group
    if _CPU not in group._device_types:
        return None
    backend = group._get_backend(_CPU)
    backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return backend if isinstance(backend, Operations) else None


def hide_from_compiler(function: _Method) -> None:
    """torch.compile would trace it, where the methods of a C++ back end are opaque.

    `torch.compiler.disable` does the same, but takes seconds to import and slows every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def _giving_own_work(method: _Method) -> _Method:
    def give(*arguments: Any, **keywords: Any) -> Any:
        works: list[dist.Work] = []
        outer, call.works = call.works, works
        try:
            wrapped = method(*arguments, **keywords)
        finally:
            call.works = outer
        return works[0] if len(works) == 1 else wrapped

    return give


def _gathering(method: _Method) -> _Method:
    def gather(
        self: dist.ProcessGroup, output: Tensor, input: Tensor, *rest: Any, **named: Any
    ) -> Any:
        if input.is_cpu and (operations := operations_of(self)) is not None:
            return operations.gather_single(output, input, *rest, **named)
        return method(self, output, input, *rest, **named)

    return gather


def _splitting(method: _Method) -> _Method:
    def split(self: dist.ProcessGroup, ranks: list[int], *rest: Any, **named: Any) -> Any:
        group = method(self, ranks, *rest, **named)
        if self.rank() in ranks or operations_of(group) is None:
            return group
        group.shutdown()  # It is the stand-in that `Backend.split` gives a rank that is left out.
        return None

    return split


@functools.cache
def mend_process_group() -> None:
    wrappers = dict.fromkeys(_GIVING_WORK, _giving_own_work)
    wrappers |= {"gather_single": _gathering, "gather_into_tensor": _gathering}
    for name, wrap in (wrappers | {"split_group": _splitting}).items():
        if (method := vars(dist.ProcessGroup).get(name)) is not None:
            wrapper = functools.wraps(method)(wrap(method))
            hide_from_compiler(wrapper)
            setattr(dist.ProcessGroup, name, wrapper)
