"""torch's arguments as aiocoll's.

As on gloo, ranks need only agree on the number of elements, so every tensor travels flat. Operands
are put together inside the call, where a refusal takes its turn and reaches the other ranks.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aiocoll._arrays import adapters, dtypes
from aiocoll._arrays.adapters import Assembled, Joined
from aiocoll._arrays.dtypes import Array
from aiocoll._core.native import parse_integer
from aiocoll._errors import MismatchError
from aiocoll._optypes import Request
from aiocoll._plans.select import Topology
from aiocoll._plans.uneven import exchange


def listed(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def as_array(tensor: Any, writes: bool) -> Array:
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # The lazy result of a functional collective.
    return adapters.adapt(tensor, writes)


def each(tensors: Sequence[Tensor], size: int, writes: bool) -> list[Array]:
    return [as_array(tensor, writes) for tensor in adapters.one_per_rank(tensors, size, "the list")]


def _end_to_end(arrays: Sequence[Array], shape: Sequence[int]) -> Array:
    if len(arrays) == 1:
        return adapters.reshaped(arrays[0], shape)
    _require_one_dtype(arrays)
    return Joined(arrays, shape, arrays[0].dtype)


def _require_one_dtype(arrays: Sequence[Array]) -> None:
    names = {dtypes.name_of(dtype) for dtype in {array.dtype for array in arrays}}
    if len(names) != 1:
        raise TypeError(f"expected tensors of one dtype, not of {sorted(names)}")


def flat(tensors: Sequence[Tensor]) -> Any:
    """The elements of all of them, end to end."""
    if len(tensors) == 1 and type(tensors[0]) is Tensor and tensors[0].ndim == 1:
        return tensors[0]

    def build(writes: bool) -> Array:
        arrays = [as_array(tensor, writes) for tensor in tensors]
        return _end_to_end(arrays, (sum([array.size for array in arrays]),))

    return Assembled(None, build)


def shares(whole: Tensor | Sequence[Tensor], size: int, model: Tensor, *, stacked: bool) -> Any:
    """One tensor or a list, which holds as many elements as `model` for each rank."""

    def build(writes: bool) -> Array:
        count = model.numel()
        if isinstance(whole, Tensor):
            arrays, expected = [as_array(whole, writes)], [size * count]
        else:
            arrays, expected = each(whole, size, writes), [count] * size
        if (found := [array.size for array in arrays]) != expected:
            raise ValueError(
                f"each of {size} ranks has a share of {count} elements, so the whole must have "
                f"{expected}, not {found}"
            )
        return _end_to_end(arrays, (size, count) if stacked else (size * count,))

    return Assembled(None, build)


def own_share(output: Tensor, inputs: Sequence[Tensor], rank: int, size: int) -> Any:
    """Room for all of `inputs`, of which only this rank's place is `output`."""

    def build(writes: bool) -> Array:
        counts = [tensor.numel() for tensor in adapters.one_per_rank(inputs, size, "the list")]
        own = as_array(output, writes)
        if own.size != counts[rank]:
            raise ValueError(f"the output must have {counts[rank]} elements, not {own.size}")
        before, after = (np.empty(sum(c), own.dtype) for c in (counts[:rank], counts[rank + 1 :]))
        return _end_to_end([before, own, after], (sum(counts),))

    return Assembled(None, build)


def refused(error: Exception) -> Any:
    def build(writes: bool) -> Array:
        raise error

    return Assembled(None, build)


def cut_rows(array: Array, sizes: Sequence[int], size: int, role: str) -> list[Array]:
    rows = len(array) if array.ndim else 0
    given = adapters.one_per_rank(sizes, size, role) if len(sizes) else [rows // size] * size
    counts = [parse_integer(count, f"each of {role}") for count in given]
    if array.ndim == 0 or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(f"{role} {counts} do not add up to the rows of shape {array.shape}")
    edges = itertools.accumulate(counts, initial=0)
    return [array[start:stop] for start, stop in itertools.pairwise(edges)]


def swap(topology: Topology, parts: list[Array], targets: list[Array]) -> Request:
    """Part `j` goes to rank `j`, and target `j` comes from it, whatever their sizes.

    Each packet ends in the counts that its sender sends and expects, so all reach one verdict.
    """
    _require_one_dtype([*parts, *targets])
    everyone = range(len(parts))
    counts = np.array([array.size for array in (*parts, *targets)], np.int64).view(np.uint8)

    def finish(packets: list[memoryview]) -> None:
        table = np.array([np.frombuffer(packet[-counts.size :], np.int64) for packet in packets])
        sent, expected = np.hsplit(table, 2)
        for source, target in np.argwhere(sent != expected.T):
            raise MismatchError(
                f"ranks disagree on the sizes of tensors: rank {source} sends "
                f"{sent[source, target]} elements to rank {target}, which expects "
                f"{expected[target, source]}. No tensor was changed"
            )
        for array, packet in zip(targets, packets, strict=True):
            array[...] = np.ndarray(array.shape, array.dtype, packet)

    packets = [Joined([p, counts], [p.nbytes + counts.size], counts.dtype) for p in parts]
    signature = f"{dtypes.name_of(parts[0].dtype)}[*]"
    request = exchange(
        signature, topology, packets, targets=everyone, sources=everyone, finish=finish
    )
    return request._replace(outputs=[*request.outputs, *targets])  # Only so that they are claimed.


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
        tensor.copy_(total.coalesce())


def _dense_copy(tensor: Tensor) -> Tensor:
    """`contiguous()` keeps the strides of axes of length 0 or 1, which `view(dtype)` refuses."""
    return tensor.clone(memory_format=torch.contiguous_format)
