"""The process group that `torch.distributed` calls."""

import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import aiocoll
from aiocoll import _arrays
from aiocoll._calls import Request
from aiocoll._dtypes import Array
from aiocoll.torch import _joining, _operands
from aiocoll.torch._operands import as_array, flat, listed, shares
from aiocoll.torch._work import NO_TIMEOUT, Backlog, Message, Work

NAME = "aiocoll"
_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, aiocoll))

Tensors = Sequence[Tensor]


def _note_call_site(parts: "list[aiocoll.Work[Any]]") -> None:
    """Errors should quote the user's line, not torch's."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back is not None:
        frame = frame.f_back
    for part in parts:
        part._set_site(frame.f_code, frame.f_lasti)


def _reduction(opts: Any) -> str:
    """In place of options, a direct caller may pass the operation itself, or nothing."""
    return "sum" if opts is None else _operands.reduction(getattr(opts, "reduceOp", opts))


def _root(opts: Any) -> Any:
    return 0 if opts is None else getattr(opts, "rootRank", opts)


def _is_uneven(tensors: Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) > 1


class Group(dist.ProcessGroup):
    """torch's Python calls these methods directly, and its C++ calls them by name."""

    def __init__(self, group: aiocoll.ProcessGroup, store: dist.Store, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)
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

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend_name(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    def shutdown(self) -> None:
        parts = self._backlog.take_parts()
        self.group.close()
        Work(parts, []).is_completed()  # On gloo too, a collective need not be waited for.

    def abort(self) -> None:
        self.group.abort()

    def _options(self, opts: Any) -> Any:
        timeout = getattr(opts, "timeout", NO_TIMEOUT)
        seconds = timeout.total_seconds() if timeout > NO_TIMEOUT else self._seconds
        if getattr(opts, "asyncOp", True):
            return {
                "timeout": seconds,
                "sync_op": False,
            }  # Said outright, it starts a thread on it.
        return {"timeout": seconds}  # torch is about to wait, and then this thread moves the data.

    def _started(self, parts: "list[aiocoll.Work[Any]]", outputs: Tensors) -> Work:
        _note_call_site(parts)
        work = Work(parts, list(outputs))
        self._backlog.add(work)
        return work

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        tensors, op, options = listed(tensors), _reduction(opts), self._options(opts)
        if len(tensors) != 1:
            x = _operands.refused(ValueError(f"allreduce takes one tensor, not {len(tensors)}"))
        elif not tensors[0].is_sparse:
            x = flat(tensors)
        elif op != "sum":
            x = _operands.refused(ValueError(f"sparse tensors can be summed, but have no {op}"))
        else:
            gathered = self.group.all_gather_v(_operands.pack_sparse(tensors[0]), **options)
            _note_call_site([gathered])
            summed = gathered.then(lambda packed: _operands.sum_sparse(tensors[0], packed))
            return self._started([summed], tensors)
        return self._started([self.group.all_reduce(x, op, **options)], tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
        op, options = _reduction(opts), self._options(opts)
        parts = [self.group.all_reduce(flat(alike), op, **options) for alike in by_dtype.values()]
        return self._started(parts, tensors)

    def reduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        tensors, op = listed(tensors), _reduction(opts)
        work = self.group.reduce(flat(tensors), _root(opts), op, **self._options(opts))
        return self._started([work], tensors)

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        tensors = listed(tensors)
        work = self.group.broadcast(flat(tensors), _root(opts), **self._options(opts))
        return self._started([work], tensors)

    def _all_gather(self, output: Tensor | Tensors, x: Tensor, opts: Any) -> "aiocoll.Work[Any]":
        size = self.group.size
        if not isinstance(output, Tensor) and _is_uneven(output):
            return self._swap(
                lambda: (self._each([x] * size, False), self._each(output, True)), opts
            )
        out = shares(output, size, x, stacked=True)
        return self.group.all_gather(flat([x]), out=out, **self._options(opts))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        parts = [self._all_gather(out, x, opts) for out, x in zip(outputs, inputs, strict=True)]
        return self._started(parts, [tensor for out in outputs for tensor in out])

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Here `outputs` has a list for each rank, not for each input."""
        by_input = zip(zip(*outputs, strict=True), inputs, strict=True)
        parts = [self._all_gather(out, x, opts) for out, x in list(by_input)]
        return self._started(parts, [tensor for out in outputs for tensor in out])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._started([self._all_gather(output, input, opts)], [output])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        parts = [self._all_gather(out, x, opts) for out, x in zip(outputs, inputs, strict=True)]
        return self._started(parts, outputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        gathered = outputs[0] if outputs else []
        out = shares(gathered, self.group.size, inputs[0], stacked=True)
        work = self.group.gather(flat(inputs), _root(opts), out=out, **self._options(opts))
        return self._started([work], gathered)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        x = shares(inputs[0] if inputs else [], self.group.size, outputs[0], stacked=True)
        work = self.group.scatter(x, _root(opts), out=flat(outputs), **self._options(opts))
        return self._started([work], outputs)

    def _reduce_scatter(
        self, output: Tensor, x: Tensor | Tensors, opts: Any
    ) -> "aiocoll.Work[Any]":
        group, op, options = self.group, _reduction(opts), self._options(opts)
        if not isinstance(x, Tensor) and _is_uneven(x):
            out = _operands.own_share(output, x, group.rank, group.size)
            return group.all_reduce(flat(x), op, out=out, **options)
        whole = shares(x, group.size, output, stacked=False)
        return group.reduce_scatter(whole, op, out=flat([output]), **options)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensor | Tensors], opts: Any = None
    ) -> Work:
        parts = [self._reduce_scatter(out, x, opts) for out, x in zip(outputs, inputs, strict=True)]
        return self._started(parts, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._started([self._reduce_scatter(output, input, opts)], [output])

    def _each(self, tensors: Tensors, writes: bool) -> list[Array]:
        each = _arrays.one_per_rank(tensors, self.group.size, "the list")
        return [as_array(tensor, writes) for tensor in each]

    def _swap(
        self, arrays: Callable[[], tuple[list[Array], list[Array]]], opts: Any
    ) -> "aiocoll.Work[Any]":
        def build() -> Request:
            return _operands.swap(self.group.rank, *arrays())

        return self.group._collective("all_to_all_v", build, **self._options(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work = self._swap(lambda: (self._each(inputs, False), self._each(outputs, True)), opts)
        return self._started([work], outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        def cut() -> tuple[list[Array], list[Array]]:
            source, target, size = as_array(input, False), as_array(output, True), self.group.size
            return (
                _operands.cut_rows(source, input_split_sizes, size, "input_split_sizes"),
                _operands.cut_rows(target, output_split_sizes, size, "output_split_sizes"),
            )

        return self._started([self._swap(cut, opts)], [output])

    def barrier(self, opts: Any = None) -> Work:
        own = self.group.barrier(**self._options(opts))
        _note_call_site([own])
        work = Work([*self._backlog.take_parts(), own], [])
        self._backlog.add(work)
        return work

    def _message(self, part: "aiocoll.Work[Any]", tensors: Tensors) -> Work:
        _note_call_site([part])
        return Message(part, list(tensors), self._seconds)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._message(self.group.send(flat(tensors), dstRank, tag), tensors)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._message(self.group.recv(flat(tensors), srcRank, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._message(self.group.recv(flat(tensors), aiocoll.ANY, tag), tensors)

    reduce_scatter_single_coalesced = reduce_scatter

    # Their names before torch 2.13, which still has them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter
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


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
