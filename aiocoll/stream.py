"""The functions of `paddle.distributed.stream`, so that code moves over by changing an import.

`group=None` is the oldest open world group. As in Paddle, `src` and `dst` are world ranks.
`sync_op` and `use_calc_stream` are those of `ProcessGroup`, but a call blocks by default.

Each function stands for one method of the group. It returns that method's Work, and has its errors.
Cancelling ends only the wait, except that it withdraws a `recv` that has no message yet.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

from aiocoll._arrays import Descriptor, describe, joined
from aiocoll._arrays.parts import one_per_rank, require_alike, split_rows
from aiocoll._core.native import Work, parse_integer
from aiocoll._cuda.arrays import empty_like
from aiocoll._group.process_group import ProcessGroup
from aiocoll._optypes import ReduceOp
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


def _member(group: ProcessGroup, world_rank: Any, role: str) -> Any:
    if world_rank is None:
        return None
    if parse_integer(world_rank, role) not in group._members:
        raise ValueError(
            f"{role} must be the world rank of a member, one of {group.ranks}; not {world_rank}"
        )
    return group._members.index(parse_integer(world_rank, role))


def _resolve(
    group: ProcessGroup | None, sync_op: bool, use_calc_stream: bool
) -> tuple[ProcessGroup, Any]:
    """The group, and the keywords for its method."""
    group = cast(ProcessGroup, runtime.oldest_world()) if group is None else group
    return group, {"sync_op": sync_op, "use_calc_stream": use_calc_stream}


def _is_list(x: Any) -> bool:
    return isinstance(x, list | tuple)


@contextlib.contextmanager
def _unfilled_on_failure(outputs: Any) -> Iterator[None]:
    was_empty = isinstance(outputs, list) and not outputs
    try:
        yield
    except BaseException:
        if was_empty:
            outputs.clear()
        raise


def _stacked(
    x: Any, size: int, model: Any, role: str, *, writes: bool = False, cut: bool = False
) -> Descriptor:
    """A list of arrays like `model`, or one array of them joined along axis 0, as one argument.

    Its shape is `(size, *model.shape)`, or with `cut`, the joined one.
    """
    part = describe(model).shape
    stacked, end_to_end = (size, *part), (size * (part[0] if part else 1), *part[1:])
    shape = end_to_end if cut else stacked
    if not _is_list(x):
        array = describe(x, writes)
        if array.shape not in (stacked, end_to_end):
            raise ValueError(f"{role} must have shape {end_to_end}, not {array.shape}")
        return array.reshaped(shape)
    if writes and isinstance(x, list) and not x:
        x.extend(empty_like(model) for _ in range(size))
    arrays = [describe(item, writes) for item in one_per_rank(x, size, role)]
    require_alike(arrays, role)
    if arrays[0].shape != part:
        raise ValueError(f"the arrays in {role} must have shape {part}, not {arrays[0].shape}")
    return joined(arrays, shape, arrays[0].dtype, x)


def all_reduce(
    tensor: Any,
    op: ReduceOp | str = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Reduce `tensor` over all ranks with `op`, in place.

    `ProcessGroup.all_reduce` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    return group.all_reduce(tensor, op, **options)


def reduce(
    tensor: Any,
    dst: int = 0,
    op: ReduceOp | str = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Reduce `tensor` over all ranks with `op`, in place on world rank `dst`.

    `ProcessGroup.reduce` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    with group._refusing("reduce", **options):
        root = _member(group, dst, "dst")
    return group.reduce(tensor, root, op, **options)


def broadcast(
    tensor: Any,
    src: int,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Fill `tensor` from that of world rank `src`.

    `ProcessGroup.broadcast` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    with group._refusing("broadcast", **options):
        root = _member(group, src, "src")
    return group.broadcast(tensor, root, **options)


def all_gather(
    tensor_or_tensor_list: Any,
    tensor: Any,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Give every rank each rank's `tensor`.

    Args:
        tensor_or_tensor_list: An array for them, joined along axis 0, or a list with an array for
            each rank. An empty list is filled.

    `ProcessGroup.all_gather` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    with _unfilled_on_failure(out := tensor_or_tensor_list):
        with group._refusing("all_gather", **options):
            out = _stacked(out, group.size, tensor, "tensor_or_tensor_list", writes=True)
        return group.all_gather(tensor, out=out, **options)


def gather(
    tensor: Any,
    gather_list: list[Any] | None = None,
    dst: int = 0,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Put every rank's `tensor` in `gather_list` on world rank `dst`. An empty list is filled.

    `ProcessGroup.gather` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    out: Any = [] if gather_list is None else gather_list
    with _unfilled_on_failure(out):
        with group._refusing("gather", **options):
            if (root := _member(group, dst, "dst")) == group.rank:
                out = _stacked(out, group.size, tensor, "gather_list", writes=True)
        return group.gather(tensor, root, out=out, **options)


def scatter(
    tensor: Any,
    tensor_or_tensor_list: Any = None,
    src: int = 0,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Fill `tensor` with this rank's part of what world rank `src` has.

    Args:
        tensor_or_tensor_list: On `src`, a list with an array for each rank, or one array to cut
            along axis 0.

    `ProcessGroup.scatter` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    x = None
    with group._refusing("scatter", **options):
        if (root := _member(group, src, "src")) == group.rank:
            x = _stacked(tensor_or_tensor_list, group.size, tensor, "tensor_or_tensor_list")
    return group.scatter(x, root, out=tensor, **options)


def reduce_scatter(
    tensor: Any,
    tensor_or_tensor_list: Any,
    op: ReduceOp | str = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Reduce over all ranks with `op`, and put this rank's part in `tensor`.

    Args:
        tensor_or_tensor_list: A list with an array for each rank, or one to cut along axis 0.

    `ProcessGroup.reduce_scatter` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    with group._refusing("reduce_scatter", **options):
        x = _stacked(tensor_or_tensor_list, group.size, tensor, "tensor_or_tensor_list", cut=True)
        out = describe(tensor, True)
    return group.reduce_scatter(x, op, out=out if out.ndim else out.reshaped([1]), **options)


def alltoall(
    out_tensor_or_tensor_list: Any,
    in_tensor_or_tensor_list: Any,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Send part `j` to rank `j`.

    Args:
        out_tensor_or_tensor_list: For the parts that arrive. An empty list is filled.
        in_tensor_or_tensor_list: The parts to send. Both are arrays, or both are lists.

    `ProcessGroup.all_to_all` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    out, x, size = out_tensor_or_tensor_list, in_tensor_or_tensor_list, group.size
    with _unfilled_on_failure(out):
        if _is_list(x) and x:
            with group._refusing("all_to_all", **options):
                model, x = x[0], _stacked(x, size, x[0], "in_tensor_or_tensor_list", cut=True)
                out = _stacked(out, size, model, "out_tensor_or_tensor_list", writes=True, cut=True)
        return group.all_to_all(x, out=out, **options)


def alltoall_single(
    out_tensor: Any,
    in_tensor: Any,
    out_split_sizes: Sequence[int] | None = None,
    in_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Send rows of `in_tensor` to each rank, and put the rows that arrive in `out_tensor`.

    Args:
        out_split_sizes: The rows from each rank. By default, equal parts.
        in_split_sizes: The rows for each rank, likewise.

    `ProcessGroup.all_to_all_v` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    with group._refusing("all_to_all_v", **options):
        source, target = describe(in_tensor), describe(out_tensor, True)
        parts = split_rows(source, in_split_sizes, group.size, "in_split_sizes")
        outputs = split_rows(target, out_split_sizes, group.size, "out_split_sizes")
        require_alike(
            [source, target.in_unit(source.unit)], "in_tensor and out_tensor", from_axis=1
        )
    return group._all_to_all_into(parts, outputs, out_tensor, **options)


def send(
    tensor: Any,
    dst: int | None = 0,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[None]":
    """Send `tensor` to world rank `dst`, or with None, to nobody.

    `ProcessGroup.send` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    return group.send(tensor, _member(group, dst, "dst"), **options)


def recv(
    tensor: Any,
    src: int | None = 0,
    group: ProcessGroup | None = None,
    sync_op: bool = True,
    use_calc_stream: bool = False,
) -> "Work[Any]":
    """Fill `tensor` from the next message of world rank `src`. With None, leave it alone.

    `ProcessGroup.recv` has the result, the errors and what cancelling does.
    """
    group, options = _resolve(group, sync_op, use_calc_stream)
    return group.recv(tensor, _member(group, src, "src"), **options)
