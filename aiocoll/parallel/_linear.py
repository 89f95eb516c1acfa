"""`y = x @ weight + bias`, with the weight split by columns or by rows."""

import abc
import functools
from typing import Any, Self

from aiocoll import ProcessGroup
from aiocoll.parallel._arrays import Array, computable, widened
from aiocoll.parallel._layer import (
    Layer,
    check_parameters,
    cut,
    even_share,
    join_sequence,
    share,
    vocabulary_share,
)
from aiocoll.parallel._passes import COST_OF_ELEMENT, Pass, Pending, Result, Steps
from aiocoll.parallel._products import add_into, add_product, cost_of_product, product


class Linear(Layer, abc.ABC):
    def forward(self, x: Array, *, name: str | None = None) -> Result[Array]:
        """Await it for y. All ranks of the group call it.

        Args:
            x: Floats, with the input features along the last axis.
            name: Calls that run at the same time on one group need different names.

        Raises:
            TypeError, ValueError: A bad argument. Peers get a `MismatchError` from the call's next
                collective, if it has one.
            CommunicationError: That of one of its collectives.

        If it is cancelled, the pass goes on in the background, since the other ranks need it.
        """
        call = Pass(self.group, name, self.weight)
        return call.perform(self._forward, x, collectives=self._collectives[0])

    def backward(self, x: Array, dy: Array, *, name: str | None = None) -> Result[Array]:
        """Await it for dx. It adds to `weight_grad` and `bias_grad`. All ranks call it.

        Args:
            x: What `forward` got.
            dy: The gradient of what `forward` gave.
            name: Calls that run at the same time on one group need different names.

        Raises:
            TypeError, ValueError: A bad argument. Peers get a `MismatchError` from the call's next
                collective, if it has one.
            CommunicationError: That of one of its collectives.

        If it is cancelled, the pass goes on in the background, since the other ranks need it.
        """
        call = Pass(self.group, name, self.weight)
        return call.perform(self._backward, x, dy, collectives=self._collectives[1])

    @property
    @abc.abstractmethod
    def _collectives(self) -> tuple[int, int]:
        """How many a forward pass calls, and a backward pass."""

    @abc.abstractmethod
    def _forward(self, call: Pass, x: Array) -> Steps[Array]: ...

    @abc.abstractmethod
    def _backward(self, call: Pass, x: Array, dy: Array) -> Steps[Array]: ...

    def _multiply(
        self, call: Pass, x: Array, weight: Array, bias: Array | None = None
    ) -> Steps[Array]:
        return call.compute(cost_of_product(x, weight), product, x, weight, bias)

    def _begin(self, call: Pass, collective: Any, x: Array) -> Steps[Pending]:
        """Starts a collective that the next steps hide, or finishes it if they are not to."""
        if self.async_allreduce:
            return call.start(collective, x)
        finished = call.in_line(collective, x)
        yield finished
        return finished

    def _add_gradients(self, call: Pass, x: Array, dy: Array) -> Steps[None]:
        adding = functools.partial(self._gradients.changing, call.place)

        def add() -> None:
            add_product(
                computable(self.weight_grad), x, dy, in_tiles=self.fused_grad_add, adding=adding
            )
            if (total := computable(self.bias_grad)) is not None:
                term = dy.sum(axis=tuple(range(dy.ndim - 1)), dtype=widened(total.dtype))
                with adding():
                    add_into(total, term)

        cost = cost_of_product(x, self._weight) + self._weight.size * COST_OF_ELEMENT
        return call.compute(cost, add)

    def _join_features(self, call: Pass, stack: Array, total: int) -> Steps[Array]:
        """From what all_gather gives, where a rank with fewer features has padded them."""
        shares = (share(total, len(stack), rank) for rank in range(len(stack)))
        parts = [stack[rank, ..., : own.stop - own.start] for rank, own in enumerate(shares)]
        return call.compute(stack.size * COST_OF_ELEMENT, call.xp.concatenate, parts, -1)


class ColumnParallelLinear(Linear):
    """A linear layer of which each rank of `group` holds some output features.

    Args:
        weight, bias: This rank's shard. It is not copied, and is an attribute too.
        gather_output: Whether y is whole. Otherwise a rank has its own part of the last axis.
        vocab_size: The outputs are that many tokens, which need not divide among the ranks.
        switches: `sequence_parallel`, `async_allreduce`, `skip_identity` and `fused_grad_add`. The
            manual's page on parallelism describes them.
    """

    __module__ = "aiocoll.parallel"

    def __init__(
        self,
        group: ProcessGroup,
        weight: Array,
        bias: Array | None = None,
        *,
        gather_output: bool = True,
        vocab_size: int | None = None,
        **switches: bool,
    ) -> None:
        super().__init__(group, weight, bias, **switches)
        self.gather_output = gather_output
        self._outputs = weight.shape[1] * group.size if vocab_size is None else vocab_size
        self._columns = vocabulary_share(self._outputs, group, weight.shape[1])

    @classmethod
    def from_full(
        cls, group: ProcessGroup, weight: Array, bias: Array | None = None, **options: Any
    ) -> Self:
        """Return a layer with a copy of this rank's columns of `weight`, `[in, out]`, and `bias`.

        `group` and `options` are those of the constructor. It involves no other rank.

        Raises:
            TypeError, ValueError: A bad argument, or outputs that do not divide among the ranks.
        """
        check_parameters(group, weight, bias)
        outputs, vocab_size = weight.shape[1], options.get("vocab_size")
        if vocab_size is None:
            even_share(outputs, group, "output features", "; for a vocabulary, pass vocab_size")
        elif vocab_size != outputs:
            raise ValueError(f"vocab_size is {vocab_size!r}, but the weight has {outputs} outputs")
        columns = share(outputs, group.size, group.rank)
        return cls(group, cut(weight, (..., columns)), cut(bias, columns), **options)

    @property
    def _collectives(self) -> tuple[int, int]:
        gathers_x = bool(self.sequence_parallel)
        return gathers_x + bool(self.gather_output), gathers_x + 1

    def _forward(self, call: Pass, x: Array) -> Steps[Array]:
        self._check(x, "x", self.weight.shape[0])
        self._whole_sequence(x.shape[:-1])
        if self.sequence_parallel:
            x = join_sequence((yield call.start(self.group.all_gather, x)))
        else:
            x = yield from self._identity(call, x)
        y = yield from self._multiply(call, x, self._weight, computable(self.bias))
        if not self.gather_output:
            return y
        if y.shape[-1] < (widest := -(-self._outputs // self.group.size)):
            padded = [y, call.xp.zeros((*y.shape[:-1], widest - y.shape[-1]), y.dtype)]
            y = yield from call.compute(y.size * COST_OF_ELEMENT, call.xp.concatenate, padded, -1)
        stack = yield call.start(self.group.all_gather, y)
        return (yield from self._join_features(call, stack, self._outputs))

    def _backward(self, call: Pass, x: Array, dy: Array) -> Steps[Array]:
        self._check(x, "x", self.weight.shape[0])
        outputs = self._outputs if self.gather_output else self.weight.shape[1]
        self._check(dy, "dy", outputs, self._whole_sequence(x.shape[:-1]))
        if self.gather_output:
            dy = dy[..., self._columns]
        if self.sequence_parallel:
            gathering = yield from self._begin(call, self.group.all_gather, x)
        partial_dx = yield from self._multiply(call, dy, self._weight.T)
        if self.sequence_parallel:
            x = join_sequence((yield gathering))
        summing = yield from self._begin(call, self._sum, partial_dx)
        yield from self._add_gradients(call, x, dy)
        return (yield summing)


class RowParallelLinear(Linear):
    """A linear layer of which each rank of `group` holds some input features.

    Args:
        weight: This rank's shard. It is not copied, and is an attribute too.
        bias: Likewise, but whole, and the same on every rank.
        input_is_parallel: Whether a rank's x is only its own part of the last axis.
        switches: As for `ColumnParallelLinear`.
    """

    __module__ = "aiocoll.parallel"

    def __init__(
        self,
        group: ProcessGroup,
        weight: Array,
        bias: Array | None = None,
        *,
        input_is_parallel: bool = False,
        **switches: bool,
    ) -> None:
        super().__init__(group, weight, bias, **switches)
        self.input_is_parallel = input_is_parallel
        self._inputs = weight.shape[0] * group.size
        self._rows = share(self._inputs, group.size, group.rank)

    @classmethod
    def from_full(
        cls, group: ProcessGroup, weight: Array, bias: Array | None = None, **options: Any
    ) -> Self:
        """Return a layer with a copy of this rank's rows of `weight`, `[in, out]`, and of `bias`.

        `group` and `options` are those of the constructor. It involves no other rank.

        Raises:
            TypeError, ValueError: A bad argument, or inputs that do not divide among the ranks.
        """
        check_parameters(group, weight, bias)
        rows = even_share(weight.shape[0], group, "input features")
        return cls(group, cut(weight, rows), cut(bias, ...), **options)

    @property
    def _collectives(self) -> tuple[int, int]:
        return 1, bool(self.sequence_parallel) + (not self.input_is_parallel)

    def _own_features(self, x: Array) -> Array:
        self._check(x, "x", self.weight.shape[0] if self.input_is_parallel else self._inputs)
        return x if self.input_is_parallel else x[..., self._rows]

    def _forward(self, call: Pass, x: Array) -> Steps[Array]:
        x = self._own_features(x)
        self._own_sequence(x.shape[:-1])
        bias = computable(self.bias) if self.group.rank == 0 else None  # The sum must have it once.
        partial_y = yield from self._multiply(call, x, self._weight, bias)
        return (yield call.start(self._sum, partial_y))

    def _backward(self, call: Pass, x: Array, dy: Array) -> Steps[Array]:
        x = self._own_features(x)
        self._check(dy, "dy", self.weight.shape[1], self._own_sequence(x.shape[:-1]))
        if self.sequence_parallel:
            dy = join_sequence((yield call.start(self.group.all_gather, dy)))
        else:
            dy = yield from self._identity(call, dy)
        dx = yield from self._multiply(call, dy, self._weight.T)
        if self.input_is_parallel:
            yield from self._add_gradients(call, x, dy)
            return dx
        gathering = yield from self._begin(call, self.group.all_gather, dx)
        yield from self._add_gradients(call, x, dy)
        return (yield from self._join_features(call, (yield gathering), self._inputs))
