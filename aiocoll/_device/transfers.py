"""What a collective on device arrays moves, in the terms that both transports take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from aiocoll._arrays.dtypes import Array, Dtype
from aiocoll._cuda import arrays as shadows
from aiocoll._optypes import ReduceOp

if TYPE_CHECKING:
    from aiocoll._core.native import DeviceCall
    from aiocoll._device.operation import Operation


class Even(NamedTuple):
    """A collective whose sizes every rank knows. In place, `source` is `target`."""

    op_type: str
    source: Array | None
    target: Array | None
    op: ReduceOp
    root: int

    @classmethod
    def of(cls, call: "DeviceCall") -> "Even":
        return cls(call.op_type, call.source, call.target, call.reduce_op, call.peer)


class Wanted(NamedTuple):
    """An array that is still to be allocated."""

    shape: Sequence[int]
    dtype: Dtype
    as_tensor: bool


@dataclass
class Uneven:
    """A collective whose handshake carries the sizes. Each array goes from one rank to one rank."""

    sends: Mapping[int, Array]
    # From the handshake's packets: what comes from whom; or None if the data was on the host.
    expect: Callable[[list[memoryview]], Mapping[int, Array | Wanted] | None]
    arrange: Callable[[list[Any]], Any]  # From the new arrays, the result.
    unpack: Callable[[list[memoryview]], Any] = list  # The result, if the packets had the data.
    writes: Sequence[Array] = ()
    expected: Mapping[int, Array | Wanted] = field(default_factory=dict)

    def allocate(self, operation: "Operation") -> dict[int, Array]:
        """Just before the launch. The results belong to the calculation stream's pool."""
        targets, made = {}, []
        for peer, target in self.expected.items():
            if isinstance(target, Wanted):
                target, array = shadows.allocate(
                    operation.gpu, operation.calc_stream, *target[:2], as_tensor=target.as_tensor
                )
                made.append(array)
            targets[peer] = target
        if made:  # Their memory may have been freed since the call, and still be in use there.
            operation.follow_calculation()
        operation.kept.append(made)
        operation.result = self.arrange(made)
        return targets
