"""torch's arguments as aiocoll's.

As on gloo, ranks need only agree on the number of elements, so every tensor travels flat.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aiocoll._lowlevel import (
    Descriptor,
    call_in_default_float_mode,
    describe,
    joined,
    one_per_rank,
    require_alike,
)


def listed(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def only(tensors: Any, op_type: str) -> Any:
    """torch's methods take lists, from the days of several devices in one process."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"{op_type} takes one tensor, not {len(tensors)}; make a call for each")
    return tensors[0]


def as_array(tensor: Any) -> Descriptor:
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # The lazy result of a functional collective.
    return describe(tensor)


def each(tensors: Sequence[Tensor], size: int) -> list[Descriptor]:
    return [as_array(tensor) for tensor in one_per_rank(tensors, size, "the list")]


def _end_to_end(arrays: Sequence[Descriptor], shape: Sequence[int]) -> Descriptor:
    if len(arrays) == 1:
        return arrays[0].reshaped(shape)
    require_alike(arrays, "the list", from_axis=None)
    return joined(arrays, shape, arrays[0].dtype)


def flat(tensors: Sequence[Tensor]) -> Any:
    """The elements of all of them, end to end."""
    if len(tensors) == 1 and type(tensors[0]) is Tensor:
        if tensors[0].ndim == 1:
            return tensors[0]
        array = describe(tensors[0])
        return array.reshaped((array.size,))
    arrays = [as_array(tensor) for tensor in tensors]
    return _end_to_end(arrays, (sum([array.size for array in arrays]),))


def shares(whole: Tensor | Sequence[Tensor], size: int, model: Tensor, *, stacked: bool) -> Any:
    """One tensor or a list, which holds as many elements as `model` for each rank."""
    count = model.numel()
    if isinstance(whole, Tensor):
        arrays, expected = [as_array(whole)], [size * count]
    else:
        arrays, expected = each(whole, size), [count] * size
    if (found := [array.size for array in arrays]) != expected:
        raise ValueError(
            f"each of {size} ranks has a share of {count} elements, so the whole must have "
            f"{expected}, not {found}"
        )
    return _end_to_end(arrays, (size, count) if stacked else (size * count,))


def own_share(output: Tensor, inputs: Sequence[Tensor], rank: int, size: int) -> Any:
    """Room for all of `inputs`, of which only this rank's place is `output`."""
    counts = [tensor.numel() for tensor in one_per_rank(inputs, size, "the list")]
    own = as_array(output)
    if own.size != counts[rank]:
        raise ValueError(f"the output must have {counts[rank]} elements, not {own.size}")
    before, after = (np.empty(sum(c), own.dtype) for c in (counts[:rank], counts[rank + 1 :]))
    return _end_to_end([describe(before), own, describe(after)], (sum(counts),))


def pack_sparse(tensor: Tensor) -> Tensor:
    """A row of bytes for each entry: its indices, and then its value."""
    entries = tensor.detach().coalesce()
    width = math.prod(tensor.shape[tensor.sparse_dim() :])
    halves = (entries.indices().T, entries.values().reshape(entries._nnz(), width))
    return torch.cat([_dense_copy(half).view(torch.uint8) for half in halves], dim=1)


def sum_sparse(tensor: Tensor, packed: list[Tensor]) -> None:
    rows, axes = torch.cat(packed), tensor.sparse_dim()
    edge = axes * torch.int64.itemsize
    indices = _dense_copy(rows[:, :edge].flatten()).view(torch.int64).view(len(rows), axes).T
    values = _dense_copy(rows[:, edge:]).view(tensor.dtype).view(len(rows), *tensor.shape[axes:])
    total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=True)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():  # This is another thread.
        tensor.copy_(call_in_default_float_mode(total.coalesce))


def _dense_copy(tensor: Tensor) -> Tensor:
    """`contiguous()` keeps the strides of axes of length 0 or 1, which `view(dtype)` refuses."""
    return tensor.clone(memory_format=torch.contiguous_format)
