"""What a collective on device arrays moves, in the terms that both transports take."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from aiocoll._arrays import Descriptor
from aiocoll._arrays.parts import split_rows
from aiocoll._cuda import arrays
from aiocoll._optypes import ReduceOp

if TYPE_CHECKING:
    from aiocoll._core.native import DeviceCall, Request
    from aiocoll._device.operation import Operation


class Even(NamedTuple):
    """A collective whose sizes every rank knows. In place, `source` is `target`."""

    op_type: str
    source: Descriptor | None
    target: Descriptor | None
    op: ReduceOp
    root: int

    @classmethod
    def of(cls, call: "DeviceCall") -> "Even":
        return cls(call.op_type.name, call.source, call.target, call.reduce_op, call.peer)


class Uneven:
    """A collective whose handshake has carried the sizes. Each array goes from one rank to one."""

    def __init__(self, request: "Request", rank: int, size: int, arrived: Sequence[Any]) -> None:
        """`arrived` has the shape and dtype of each part, and whether it is a tensor."""
        op_type, self._request = request.op_type, request
        targets = op_type.targets(rank, size, request.root)
        self.sends = dict(zip(targets, itertools.cycle(request.parts)))
        self._arrived = dict(zip(op_type.sources(rank, size, request.root), arrived, strict=True))

    def allocate(self, operation: "Operation") -> dict[int, Descriptor]:
        """Just before the launch. New results belong to the calculation stream's pool."""
        targets, parts = self._request.outputs, self._arrived.values()
        if targets is not None and self._request.fills:
            targets = split_rows(targets[0], [shape[0] for shape, _, _ in parts], len(parts), "")
        elif targets is None:
            gpu, stream = operation.gpu, operation.calc_stream
            targets = [
                arrays.allocate(gpu, stream, shape, dtype, as_tensor=as_tensor)
                for shape, dtype, as_tensor in parts
            ]
            if targets:  # Their memory may have been freed since the call, and still be in use.
                operation.follow_calculation()
                operation.kept.append(made := [target.value for target in targets])
                operation.value = made if self._request.op_type.gathers else made[0]
        return dict(zip(self._arrived, targets, strict=True))
