"""The functions of `paddle.distributed.stream`, so that code moves over by changing an import.

`group=None` is the oldest open world group. As in Paddle, `src` and `dst` are world ranks.
"""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from aiocoll._arrays import adapters
from aiocoll._arrays.adapters import Assembled, Joined
from aiocoll._arrays.dtypes import Array
from aiocoll._core.native import Work, parse_integer
from aiocoll._group.process_group import ProcessGroup
from aiocoll._group.uneven import all_to_all_into
from aiocoll._optypes import CollectiveOptions, ReduceOp, Request
from aiocoll._world import runtime

__all__ = [
    "all_gather",
    "all_reduce",
    "alltoall",
    "alltoall_single",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]


class _Member:
    """A world rank. It becomes a group rank inside the call, where a refusal takes its turn."""

    def __init__(self, group: ProcessGroup, world_rank: Any, role: str) -> None:
        self._members, self._world_rank, self._role = group._members, world_rank, role

    def __index__(self) -> int:
        world_rank = parse_integer(self._world_rank, self._role)
        if world_rank not in self._members:
            raise ValueError(
                f"{self._role} must be the world rank of a member, one of {list(self._members)}; "
                f"not {world_rank}"
            )
        return self._members.index(world_rank)


def _member(group: ProcessGroup, world_rank: Any, role: str) -> Any:
    return None if world_rank is None else _Member(group, world_rank, role)


def _or_world(group: ProcessGroup | None) -> ProcessGroup:
    return runtime.oldest_world() if group is None else group


def _is_list(x: Any) -> bool:
    return isinstance(x, list | tuple)


def _fill_if_empty(outputs: Any, models: Sequence[Any]) -> None:
    if isinstance(outputs, list) and not outputs:
        outputs.extend(map(adapters.empty_like, models))


@contextlib.contextmanager
def _unfilled_on_failure(outputs: Any) -> Iterator[None]:
    was_empty = isinstance(outputs, list) and not outputs
    try:
        yield
    except BaseException:
        if was_empty:
            outputs.clear()
        raise


def _stacked(x: Any, size: int, model: Any, role: str, *, cut: bool = False) -> Any:
    """A list of arrays like `model`, or one array of them joined along axis 0, as one argument.

    Its shape is `(size, *model.shape)`, or with `cut`, the joined one.
    """

    def build(writes: bool) -> Array:
        part = adapters.adapt(model, False).shape
        stacked, joined = (size, *part), (size * (part[0] if part else 1), *part[1:])
        shape = joined if cut else stacked
        if not _is_list(x):
            array = adapters.adapt(x, writes)
            if array.shape not in (stacked, joined):
                raise ValueError(f"{role} must have shape {joined}, not {array.shape}")
            return adapters.reshaped(array, shape)
        if writes:
            _fill_if_empty(x, [model] * size)
        arrays = [adapters.adapt(item, writes) for item in adapters.one_per_rank(x, size, role)]
        adapters.require_alike(arrays, role)
        if arrays[0].shape != part:
            raise ValueError(f"the arrays in {role} must have shape {part}, not {arrays[0].shape}")
        return Joined(arrays, shape, arrays[0].dtype)

    return Assembled(x, build)


def all_reduce(
    tensor: Any,
    op: ReduceOp | str = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Reduce `tensor` over all ranks, in place."""
    group = _or_world(group)
    return group.all_reduce(tensor, op, sync_op=sync_op, use_calc_stream=use_calc_stream)


def reduce(
    tensor: Any,
    dst: int = 0,
    op: ReduceOp | str = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Reduce `tensor` over all ranks, in place on `dst`."""
    group = _or_world(group)
    root = _member(group, dst, "dst")
    return group.reduce(tensor, root, op, sync_op=sync_op, use_calc_stream=use_calc_stream)


def broadcast(
    tensor: Any,
    src: int,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Fill `tensor` from that of `src`."""
    group = _or_world(group)
    root = _member(group, src, "src")
    return group.broadcast(tensor, root, sync_op=sync_op, use_calc_stream=use_calc_stream)


def all_gather(
    tensor_or_tensor_list: Any,
    tensor: Any,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Put every rank's `tensor` in an array (joined along axis 0) or a list, which may be empty."""
    group = _or_world(group)
    out = _stacked(tensor_or_tensor_list, group.size, tensor, "tensor_or_tensor_list")
    with _unfilled_on_failure(tensor_or_tensor_list):
        return group.all_gather(tensor, out=out, sync_op=sync_op, use_calc_stream=use_calc_stream)


def gather(
    tensor: Any,
    gather_list: list[Any] | None = None,
    dst: int = 0,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Put every rank's `tensor` in `gather_list` on `dst`. Elsewhere the list is left alone."""
    group = _or_world(group)
    out = _stacked([] if gather_list is None else gather_list, group.size, tensor, "gather_list")
    root = _member(group, dst, "dst")
    with _unfilled_on_failure(gather_list):
        return group.gather(tensor, root, out=out, sync_op=sync_op, use_calc_stream=use_calc_stream)


def scatter(
    tensor: Any,
    tensor_or_tensor_list: Any = None,
    src: int = 0,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Fill `tensor` with this rank's part of the list, or of the array's axis 0, on `src`."""
    group = _or_world(group)
    x = _stacked(tensor_or_tensor_list, group.size, tensor, "tensor_or_tensor_list")
    root = _member(group, src, "src")
    return group.scatter(x, root, out=tensor, sync_op=sync_op, use_calc_stream=use_calc_stream)


def reduce_scatter(
    tensor: Any,
    tensor_or_tensor_list: Any,
    op: ReduceOp | str = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Reduce the list, or the array cut along axis 0, and put this rank's part in `tensor`."""
    group = _or_world(group)
    x = _stacked(tensor_or_tensor_list, group.size, tensor, "tensor_or_tensor_list", cut=True)
    out = Assembled(tensor, lambda writes: np.atleast_1d(adapters.adapt(tensor, writes)))
    return group.reduce_scatter(x, op, out=out, sync_op=sync_op, use_calc_stream=use_calc_stream)


def alltoall(
    out_tensor_or_tensor_list: Any,
    in_tensor_or_tensor_list: Any,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Send part `j` to rank `j`. Takes two arrays, or two lists; an empty output list is filled."""
    group, out, x = _or_world(group), out_tensor_or_tensor_list, in_tensor_or_tensor_list
    if _is_list(x) and x:
        out = _stacked(out, group.size, x[0], "out_tensor_or_tensor_list", cut=True)
        x = _stacked(x, group.size, x[0], "in_tensor_or_tensor_list", cut=True)
    with _unfilled_on_failure(out_tensor_or_tensor_list):
        return group.all_to_all(x, out=out, sync_op=sync_op, use_calc_stream=use_calc_stream)


def _cut_rows(array: Array, sizes: Sequence[int] | None, size: int, role: str) -> list[Array]:
    rows = len(array) if array.ndim else 0
    is_given = sizes is not None and len(sizes) > 0
    listed = adapters.one_per_rank(sizes, size, role) if is_given else [rows // size] * size
    counts = [parse_integer(count, f"each of {role}") for count in listed]
    if array.ndim == 0 or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(f"{role} {counts} do not add up to the rows of shape {array.shape}")
    return [array[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


def alltoall_single(
    out_tensor: Any,
    in_tensor: Any,
    out_split_sizes: Sequence[int] | None = None,
    in_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Send `in_split_sizes[j]` rows to rank `j`. With no sizes, the parts are equal."""
    members = _or_world(group)

    def build() -> Request:
        source, target = adapters.adapt(in_tensor, False), adapters.adapt(out_tensor, True)
        parts = _cut_rows(source, in_split_sizes, members.size, "in_split_sizes")
        targets = _cut_rows(target, out_split_sizes, members.size, "out_split_sizes")
        adapters.require_alike([source, target], "in_tensor and out_tensor", from_axis=1)
        return all_to_all_into(members._topology, parts, targets, out_tensor)

    options: CollectiveOptions = {"sync_op": sync_op, "use_calc_stream": use_calc_stream}
    return members._eager_collective("all_to_all_v", build, options)


def send(
    tensor: Any,
    dst: int | None = 0,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[None]":
    """Send `tensor` to `dst`."""
    group = _or_world(group)
    peer = _member(group, dst, "dst")
    return group.send(tensor, peer, sync_op=sync_op, use_calc_stream=use_calc_stream)


def recv(
    tensor: Any,
    src: int | None = 0,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Fill `tensor` from the next message of `src`."""
    group = _or_world(group)
    peer = _member(group, src, "src")
    return group.recv(tensor, peer, sync_op=sync_op, use_calc_stream=use_calc_stream)
