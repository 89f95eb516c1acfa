"""torch's reductions as aiocoll's. Those that it lacks are sums, with a step before or after."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

import aiocoll
from aiocoll._lowlevel import refusing
from aiocoll.torch._work import Part

Tensors = Sequence[Tensor]
Start = Callable[[Tensors, Tensors, str], Part]

# A ReduceOp's hash is the number of its type, and the quickest way to that.
NAMES = {
    hash(op): "prod" if name == "PRODUCT" else name.lower()
    for name, op in ReduceOp.RedOpType.__members__.items()
}
_INTEGERS = {
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
} - {torch.uint64}


def name_of(opts: Any) -> str:
    return NAMES[hash(opts.reduceOp)]


def run(
    group: aiocoll.ProcessGroup,
    op_type: str,
    start: Start,
    inputs: Tensors,
    outputs: Tensors,
    opts: Any,
) -> Part:
    """`start(inputs, outputs, op)` makes aiocoll's call. If that fails, no tensor is changed."""
    op = name_of(opts)
    if op == "premul_sum":
        with refusing(group, op_type):
            scaled = [_scaled(x, opts.reduceOp) for x in inputs]
        return start(scaled, outputs, "sum")
    if (
        op == "avg"
        and len(dtypes := {x.dtype for x in (*inputs, *outputs)}) == 1
        and dtypes <= _INTEGERS
    ):
        return _average_integers(start, inputs, outputs, group.size)
    return start(inputs, outputs, op)


def _scaled(x: Tensor, op: Any) -> Tensor:
    if not isinstance(op, ReduceOp):
        raise TypeError("PREMUL_SUM needs a factor, as in ReduceOp.PREMUL_SUM(0.5)")
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"PREMUL_SUM is for floating-point tensors, not {x.dtype}")
    factor = op.factor
    if isinstance(factor, Tensor) and factor.numel() != 1:
        raise ValueError(f"the factor of PREMUL_SUM is one number, not {factor.numel()}")
    return x.detach() * (factor.item() if isinstance(factor, Tensor) else factor)


def _average_integers(start: Start, inputs: Tensors, outputs: Tensors, size: int) -> Part:
    """Rounds toward zero, as NCCL does, and as Lightning does on gloo."""
    sums = [torch.empty_like(x, dtype=torch.int64) for x in outputs]

    def divide(_result: object) -> None:
        for output, total in zip(outputs, sums, strict=True):
            with torch.inference_mode(output.is_inference()):  # This is another thread.
                output.copy_(total.div(size, rounding_mode="trunc"))

    return start([x.to(torch.int64) for x in inputs], sums, "sum").then(divide)
