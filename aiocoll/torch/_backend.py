"""The process group that `torch.distributed` calls."""

# torch's stubs give each method several overloads, whose parameters have different names.
# mypy: disable-error-code="override, assignment"

import functools
import os
import sys
import types
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch._C._dynamo import eval_frame

import aiocoll
from aiocoll._lowlevel import Descriptor, refusing, set_site, split_rows
from aiocoll.torch import _joining, _operands
from aiocoll.torch._operands import as_array, each, flat, listed, shares
from aiocoll.torch._options import read, reduction
from aiocoll.torch._work import NO_TIMEOUT, Backlog, Message, Part, Work

NAME = "aiocoll"
_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, aiocoll))

Tensors = Sequence[Tensor]


def _note_call_site(parts: list[Part]) -> None:
    """Errors should quote the user's line, not torch's."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back is not None:
        frame = frame.f_back
    for part in parts:
        set_site(part, frame.f_code, frame.f_lasti)


def _nested(tensors: Any) -> Sequence[Tensors]:
    """torch passes a list for each tensor of a call, but a direct caller may pass just the one."""
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else tensors


def _is_uneven(tensors: Tensor | Tensors) -> bool:
    return not isinstance(tensors, Tensor) and len({tensor.numel() for tensor in tensors}) > 1


class Group(dist.ProcessGroup):
    """torch's Python calls these methods directly, and its C++ calls them by name."""

    def __init__(self, group: aiocoll.ProcessGroup, store: Store, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.group, self._store, self._seconds = group, store, timeout.total_seconds()
        self._backlog = Backlog()
        self._name = self._description = ""

    # torch keeps all these in a C++ back end, which a group written in Python does not have.

    def getBackendName(self) -> str:
        return NAME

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

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    def shutdown(self) -> None:
        self.group.close()
        self._backlog.sweep()

    def abort(self) -> None:
        self.group.abort()

    def _keywords(self, opts: Any) -> Any:
        timeout = opts.timeout
        seconds = timeout.total_seconds() if timeout > NO_TIMEOUT else self._seconds
        if opts.asyncOp:
            return {"timeout": seconds, "sync_op": False}  # Said outright, this wakes a thread.
        return {"timeout": seconds}  # torch is about to wait, and then this thread moves the data.

    def _started(self, parts: list[Part], outputs: Tensors) -> Work:
        _note_call_site(parts)
        return self._backlog.add(Work(parts, outputs))

    def allreduce(self, tensors: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        tensors, opts = listed(tensors), read(*rest, **named)
        op, keywords = reduction(opts), self._keywords(opts)
        with refusing(self.group, "all_reduce"):
            if len(tensors) != 1:
                raise ValueError(f"allreduce takes one tensor, not {len(tensors)}")
            if (is_sparse := tensors[0].is_sparse) and op != "sum":
                raise ValueError(f"sparse tensors can be summed, but have no {op}")
            x = _operands.pack_sparse(tensors[0]) if is_sparse else flat(tensors)
        if not is_sparse:
            return self._started([self.group.all_reduce(x, op, **keywords)], tensors)
        gathered = self.group.all_gather_v(x, **keywords)
        _note_call_site([gathered])
        summed = gathered.then(functools.partial(_operands.sum_sparse, tensors[0]))
        return self._started([summed], tensors)

    def _flat(self, op_type: str, tensors: Tensors) -> Any:
        with refusing(self.group, op_type):
            return flat(tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
        opts = read(opts)
        op, keywords = reduction(opts), self._keywords(opts)
        arrays = (self._flat("all_reduce", alike) for alike in by_dtype.values())
        return self._started([self.group.all_reduce(x, op, **keywords) for x in arrays], tensors)

    def reduce(self, tensors: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        tensors, opts = listed(tensors), read(*rest, **named)
        op, x = reduction(opts), self._flat("reduce", tensors)
        work = self.group.reduce(x, opts.rootRank, op, **self._keywords(opts))
        return self._started([work], tensors)

    def broadcast(self, tensors: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        tensors, opts = listed(tensors), read(*rest, **named)
        x = self._flat("broadcast", tensors)
        work = self.group.broadcast(x, opts.rootRank, **self._keywords(opts))
        return self._started([work], tensors)

    def _all_gather(self, outputs: Iterable[Any], inputs: Tensors, opts: Any) -> list[Part]:
        """Each output is a tensor or a list."""
        size, keywords = self.group.size, self._keywords(opts)

        def start(output: Any, x: Tensor) -> Part:
            if _is_uneven(output):
                return self._swap_lists([x] * size, output, opts)
            with refusing(self.group, "all_gather"):
                own, out = flat([x]), shares(output, size, x, stacked=True)
            return self.group.all_gather(own, out=out, **keywords)

        return [start(*pair) for pair in list(zip(outputs, inputs, strict=True))]

    def allgather(self, outputs: Any, inputs: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        outputs = _nested(outputs)
        parts = self._all_gather(outputs, listed(inputs), read(*rest, **named))
        return self._started(parts, [tensor for output in outputs for tensor in output])

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Here `outputs` has a list for each rank, not for each input."""
        parts = self._all_gather(zip(*outputs, strict=True), inputs, read(opts))
        return self._started(parts, [tensor for output in outputs for tensor in output])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._started(self._all_gather(outputs, inputs, read(opts)), outputs)

    def gather(self, outputs: Any, inputs: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        inputs, opts = listed(inputs), read(*rest, **named)
        gathered = _nested(outputs)[0] if outputs else []
        with refusing(self.group, "gather"):
            x, out = flat(inputs), None
            if opts.rootRank == self.group.rank:
                out = shares(gathered, self.group.size, inputs[0], stacked=True)
        work = self.group.gather(x, opts.rootRank, out=out, **self._keywords(opts))
        return self._started([work], gathered)

    def scatter(self, outputs: Tensor | Tensors, inputs: Any, *rest: Any, **named: Any) -> Work:
        outputs, opts = listed(outputs), read(*rest, **named)
        with refusing(self.group, "scatter"):
            x, out = None, flat(outputs)
            if opts.rootRank == self.group.rank:
                parts = _nested(inputs)[0] if inputs else []
                x = shares(parts, self.group.size, outputs[0], stacked=True)
        work = self.group.scatter(x, opts.rootRank, out=out, **self._keywords(opts))
        return self._started([work], outputs)

    def reduce_scatter(
        self, outputs: Tensor | Tensors, inputs: Any, *rest: Any, **named: Any
    ) -> Work:
        opts = read(*rest, **named)
        return self.reduce_scatter_single_coalesced(listed(outputs), _nested(inputs), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Sequence[Any], opts: Any = None
    ) -> Work:
        """Each input is a tensor or a list."""
        opts = read(opts)
        group, op, keywords = self.group, reduction(opts), self._keywords(opts)

        def start(output: Tensor, x: Any) -> Part:
            if _is_uneven(x):
                with refusing(group, "all_reduce"):
                    whole, out = flat(x), _operands.own_share(output, x, group.rank, group.size)
                return group.all_reduce(whole, op, out=out, **keywords)
            with refusing(group, "reduce_scatter"):
                whole, out = shares(x, group.size, output, stacked=False), flat([output])
            return group.reduce_scatter(whole, op, out=out, **keywords)

        parts = [start(*pair) for pair in list(zip(outputs, inputs, strict=True))]
        return self._started(parts, outputs)

    def _swap(self, parts: list[Descriptor], targets: list[Descriptor], opts: Any) -> Part:
        """Part `j` goes to rank `j`, and target `j` comes from it, whatever their sizes."""
        parts, targets = ([x.reshaped([x.size]) for x in side] for side in (parts, targets))
        return self.group.all_to_all_v(parts, out=targets, **self._keywords(opts))

    def _swap_lists(self, inputs: Tensors, outputs: Tensors, opts: Any) -> Part:
        with refusing(self.group, "all_to_all_v"):
            parts, targets = each(inputs, self.group.size), each(outputs, self.group.size)
        return self._swap(parts, targets, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._started([self._swap_lists(inputs, outputs, read(opts))], outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *rest: Any,
        **named: Any,
    ) -> Work:
        opts, size = read(*rest, **named), self.group.size
        with refusing(self.group, "all_to_all_v"):
            parts = split_rows(as_array(input), input_split_sizes, size, "input_split_sizes")
            targets = split_rows(as_array(output), output_split_sizes, size, "output_split_sizes")
        return self._started([self._swap(parts, targets, opts)], [output])

    def barrier(self, *rest: Any, **named: Any) -> Work:
        own = self.group.barrier(**self._keywords(read(*rest, **named)))
        _note_call_site([own])
        return self._backlog.add(Work([*self._backlog.take_parts(), own], []))

    def _message(self, part: Part, tensors: Tensors) -> Work:
        _note_call_site([part])
        return Message(part, tensors, self._seconds)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._message(self.group.send(flat(tensors), dstRank, tag), tensors)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._message(self.group.recv(flat(tensors), srcRank, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message(self.group.recv(flat(tensors), aiocoll.ANY, tag), tensors)

    # Their names before torch 2.13, which still has them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _create(options: Any, backend_options: object) -> Group:
    if backend_options is not None:
        raise TypeError(f'the "{NAME}" back end takes no pg_options, but got {backend_options!r}')
    store, timeout, members = options.store, options.timeout, options.global_ranks_in_group
    place = options.group_rank, options.group_size
    if not members:
        group = _joining.join_world(store, *place, timeout)
    elif isinstance(default := dist.group.WORLD, Group):
        group = _joining.join_subgroup(default.group, members, timeout)
    else:
        group = _joining.join_at_store(store, *place, timeout)
    return Group(group, store, timeout)


def _hide_from_compiler(*classes: type) -> None:
    """torch.compile would trace these methods, where those of a C++ back end are opaque to it.

    `torch.compiler.disable` does the same, but takes seconds to import and slows every call.
    """
    skip = eval_frame._FrameAction.SKIP
    for member in (member for kind in classes for member in vars(kind).values()):
        if isinstance(member, types.FunctionType):
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(member.__code__, strategy)


def register() -> None:
    _hide_from_compiler(Group, Work, Message)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
