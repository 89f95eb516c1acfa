"""torch's collectives and messages, as calls of an aiocoll group. Every version uses these."""

import functools
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.distributed import AllreduceOptions
from torch.distributed import Work as AnyWork

import aiocoll
from aiocoll._lowlevel import Descriptor, refusing, split_rows
from aiocoll.torch import _operands, _reductions
from aiocoll.torch._operands import as_array, each, flat, listed, only, shares
from aiocoll.torch._options import read
from aiocoll.torch._work import (
    FINISHED,
    NO_TIMEOUT,
    Backlog,
    Message,
    Part,
    Work,
    add_timeout_hint,
)

NAME = "aiocoll"
_PLAIN_OPTIONS: type[Any] = AllreduceOptions  # Its stub lacks fields.

Tensors = Sequence[Tensor]


def _nested(tensors: Any) -> Sequence[Tensors]:
    """torch passes a list for each tensor of a call, but a direct caller may pass just the one."""
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else tensors


def _is_uneven(tensors: Tensor | Tensors) -> bool:
    return not isinstance(tensors, Tensor) and len({tensor.numel() for tensor in tensors}) > 1


class Operations:
    """The methods that torch's `ProcessGroup` and `Backend` have in common."""

    def __init__(self, group: aiocoll.ProcessGroup, timeout: timedelta) -> None:
        self.group, self._seconds = group, timeout.total_seconds()
        self._backlog = Backlog()

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._backlog.total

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

    def _issue(self, title: str, work: Work) -> Work:
        """Every call ends here. The titles are gloo's, for tools that read profiles."""
        if _profiler_enabled():
            work.profile(f"{NAME}:{title}")
        self._hand_over(work)
        return work

    def _hand_over(self, work: AnyWork) -> AnyWork:
        return work

    def _started(self, title: str, parts: list[Part], outputs: Tensors) -> Work:
        return self._issue(title, self._backlog.add(Work(parts, outputs)))

    def _only(self, op_type: str, tensors: Any) -> Any:
        with refusing(self.group, op_type):
            return only(tensors, op_type)

    def _flat(self, op_type: str, tensors: Tensors) -> Any:
        with refusing(self.group, op_type):
            return flat(tensors)

    def _all_reduce(self, tensors: Tensors, opts: Any) -> Part:
        def start(inputs: Tensors, outputs: Tensors, op: str) -> Part:
            x = self._flat("all_reduce", inputs)
            out = None if outputs is inputs else self._flat("all_reduce", outputs)
            return self.group.all_reduce(x, op, out=out, **self._keywords(opts))

        return _reductions.run(self.group, "all_reduce", start, tensors, tensors, opts)

    def _all_reduce_sparse(self, tensor: Tensor, opts: Any) -> Part:
        with refusing(self.group, "all_reduce"):
            if (op := _reductions.name_of(opts)) != "sum":
                raise ValueError(f"sparse tensors can be summed, but have no {op}")
            x = _operands.pack_sparse(tensor)
        gathered = self.group.all_gather_v(x, **self._keywords(opts))
        return gathered.then(functools.partial(_operands.sum_sparse, tensor))

    def _all_reduce_any(self, tensors: Tensor | Tensors, opts: Any) -> Work:
        tensor = self._only("all_reduce", tensors)
        if tensor.is_sparse:
            part = self._all_reduce_sparse(tensor, opts)
        else:
            part = self._all_reduce([tensor], opts)
        return self._started("all_reduce", [part], [tensor])

    def allreduce(self, tensors: Any, opts: Any = None, *rest: Any, **named: Any) -> AnyWork:
        """The common call is spelt out here, which halves its time."""
        if type(opts) is not _PLAIN_OPTIONS or type(tensors) is not list or len(tensors) != 1:
            return self._all_reduce_any(tensors, read(opts, *rest, **named))
        x, op = tensors[0], _reductions.NAMES[hash(opts.reduceOp)]
        is_ours = op != "premul_sum" and (op != "avg" or x.is_floating_point())
        if not is_ours or type(x) is not Tensor or x.is_sparse:
            return self._all_reduce_any(tensors, opts)
        if x.ndim != 1:
            x = self._flat("all_reduce", tensors)
        if opts.asyncOp or opts.timeout > NO_TIMEOUT or _profiler_enabled():
            part = self.group.all_reduce(x, op, **self._keywords(opts))
            return self._started("all_reduce", [part], tensors)
        # torch would wait at once. Doing that here saves making a Work.
        part = self.group.all_reduce(x, op, timeout=self._seconds)
        self._backlog.total += 1
        try:
            part.wait()
        except aiocoll.OperationTimeout as error:
            add_timeout_hint(error)
            raise
        return self._hand_over(FINISHED)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
        parts = [self._all_reduce(alike, read(opts)) for alike in by_dtype.values()]
        return self._started("all_reduce", parts, tensors)

    def reduce(self, tensors: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        tensors, opts = [self._only("reduce", tensors)], read(*rest, **named)

        def start(inputs: Tensors, outputs: Tensors, op: str) -> Part:
            x = self._flat("reduce", inputs)
            out = self._flat("reduce", outputs) if outputs and outputs is not inputs else None
            return self.group.reduce(x, opts.rootRank, op, out=out, **self._keywords(opts))

        outputs = tensors if opts.rootRank == self.group.rank else []
        part = _reductions.run(self.group, "reduce", start, tensors, outputs, opts)
        return self._started("reduce", [part], tensors)

    def broadcast(self, tensors: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        tensors, opts = [self._only("broadcast", tensors)], read(*rest, **named)
        x = self._flat("broadcast", tensors)
        part = self.group.broadcast(x, opts.rootRank, **self._keywords(opts))
        return self._started("broadcast", [part], tensors)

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
        output, x = self._only("all_gather", _nested(outputs)), self._only("all_gather", inputs)
        parts = self._all_gather([output], [x], read(*rest, **named))
        return self._started("all_gather", parts, output)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Here `outputs` has a list for each rank, not for each input."""
        parts = self._all_gather(zip(*outputs, strict=True), inputs, read(opts))
        return self._started("all_gather", parts, [x for output in outputs for x in output])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._started("all_gather", self._all_gather(outputs, inputs, read(opts)), outputs)

    def _gather(self, whole: Tensor | Tensors, tensor: Tensor, opts: Any) -> Work:
        is_root = opts.rootRank == self.group.rank
        with refusing(self.group, "gather"):
            x = flat([tensor])
            out = shares(whole, self.group.size, tensor, stacked=True) if is_root else None
        part = self.group.gather(x, opts.rootRank, out=out, **self._keywords(opts))
        return self._started("gather", [part], listed(whole))

    def gather(self, outputs: Any, inputs: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        whole = self._only("gather", _nested(outputs)) if outputs else []
        return self._gather(whole, self._only("gather", inputs), read(*rest, **named))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._gather(output, input, read(opts))

    def scatter(self, outputs: Tensor | Tensors, inputs: Any, *rest: Any, **named: Any) -> Work:
        output, opts = self._only("scatter", outputs), read(*rest, **named)
        with refusing(self.group, "scatter"):
            x, out = None, flat([output])
            if opts.rootRank == self.group.rank:
                whole = only(_nested(inputs), "scatter") if inputs else []
                x = shares(whole, self.group.size, output, stacked=True)
        part = self.group.scatter(x, opts.rootRank, out=out, **self._keywords(opts))
        return self._started("scatter", [part], [output])

    def _reduce_scatter(self, output: Tensor, whole: Tensor | Tensors, opts: Any) -> Part:
        group, keywords, is_uneven = self.group, self._keywords(opts), _is_uneven(whole)
        op_type = "all_reduce" if is_uneven else "reduce_scatter"

        def start(inputs: Tensors, outputs: Tensors, op: str) -> Part:
            with refusing(group, op_type):
                if is_uneven:
                    x = flat(inputs)
                    out = _operands.own_share(outputs[0], inputs, group.rank, group.size)
                else:
                    given = inputs[0] if isinstance(whole, Tensor) else inputs
                    x, out = shares(given, group.size, outputs[0], stacked=False), flat(outputs)
            if is_uneven:
                return group.all_reduce(x, op, out=out, **keywords)
            return group.reduce_scatter(x, op, out=out, **keywords)

        return _reductions.run(group, op_type, start, listed(whole), [output], opts)

    def reduce_scatter(
        self, outputs: Tensor | Tensors, inputs: Any, *rest: Any, **named: Any
    ) -> Work:
        output, whole = (self._only("reduce_scatter", x) for x in (outputs, _nested(inputs)))
        part = self._reduce_scatter(output, whole, read(*rest, **named))
        return self._started("reduce_scatter", [part], [output])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        parts = [self._reduce_scatter(output, x, read(opts)) for output, x in pairs]
        return self._started("reduce_scatter", parts, outputs)

    def _swap(self, parts: list[Descriptor], targets: list[Descriptor], opts: Any) -> Part:
        """Part `j` goes to rank `j`, and target `j` comes from it, whatever their sizes."""
        parts, targets = ([x.reshaped([x.size]) for x in side] for side in (parts, targets))
        return self.group.all_to_all_v(parts, out=targets, **self._keywords(opts))

    def _swap_lists(self, inputs: Tensors, outputs: Tensors, opts: Any) -> Part:
        with refusing(self.group, "all_to_all_v"):
            parts, targets = each(inputs, self.group.size), each(outputs, self.group.size)
        return self._swap(parts, targets, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._started("all_to_all", [self._swap_lists(inputs, outputs, read(opts))], outputs)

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
        return self._started("all_to_all", [self._swap(parts, targets, opts)], [output])

    def barrier(self, *rest: Any, **named: Any) -> Work:
        own = self.group.barrier(**self._keywords(read(*rest, **named)))
        work = Work([*self._backlog.take_parts(), own], [])
        return self._issue("barrier", self._backlog.add(work))

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier names all the ranks that are missing."""
        self.barrier(opts).wait()

    def _message(self, title: str, part: Part, tensors: Tensors) -> Work:
        return self._issue(title, Message(part, tensors, self._seconds))

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        part = self.group.send(flat([only(tensors, "send")]), dstRank, tag)
        return self._message("send", part, tensors)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        part = self.group.recv(flat([only(tensors, "recv")]), srcRank, tag)
        return self._message("recv", part, tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        part = self.group.recv(flat([only(tensors, "recv")]), aiocoll.ANY, tag)
        return self._message("recvAnySource", part, tensors)

    # Their older names, which torch still has.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
