"""A table of token vectors, split by token."""

from typing import Any, Self

from aiocoll import ProcessGroup
from aiocoll.parallel._arrays import HOST, Array, computable, widened
from aiocoll.parallel._layer import (
    Layer,
    check_parameters,
    cut,
    join_sequence,
    share,
    vocabulary_share,
)
from aiocoll.parallel._linear import ColumnParallelLinear
from aiocoll.parallel._passes import COST_OF_ELEMENT, Pass, Result, Steps
from aiocoll.parallel._products import add_into
from aiocoll.parallel._tokens import locate, require_known, require_tokens

_COST_OF_SCATTERING = 16 * COST_OF_ELEMENT


class VocabParallelEmbedding(Layer):
    """An embedding of which each rank of `group` holds the vectors of some tokens.

    Args:
        weight: This rank's rows. They are not copied, and are an attribute too.
        vocab_size: The number of tokens on all ranks together.
        switches: As for `ColumnParallelLinear`.
    """

    __module__ = "aiocoll.parallel"

    def __init__(
        self, group: ProcessGroup, weight: Array, *, vocab_size: int, **switches: bool
    ) -> None:
        super().__init__(group, weight, None, **switches)
        self.vocab_size = vocab_size
        self._held = vocabulary_share(vocab_size, group, weight.shape[0])

    @classmethod
    def from_full(
        cls, group: ProcessGroup, weight: Array, bias: None = None, **options: bool
    ) -> Self:
        """Return a layer with a copy of this rank's rows of `weight`, `[vocabulary, features]`.

        `group` and `options` are those of the constructor. It involves no other rank.

        Raises:
            TypeError, ValueError: A bad argument. `bias` must be None.
        """
        if bias is not None:
            raise ValueError("an embedding has no bias")
        check_parameters(group, weight, None)
        rows = share(weight.shape[0], group.size, group.rank)
        return cls(group, cut(weight, rows), vocab_size=weight.shape[0], **options)

    @property
    def vocab_range(self) -> range:
        """The tokens that this rank holds."""
        return range(self._held.start, self._held.stop)

    def tied_output(self, **options: bool) -> ColumnParallelLinear:
        """Return the layer that turns features into logits with this one's weight and gradient.

        `options` are the keywords of `ColumnParallelLinear`. An unknown one is a `TypeError`.
        """
        return _TiedOutput(self, options)

    def forward(self, x: Array, *, name: str | None = None) -> Result[Array]:
        """Await it for the vector of each token, along a new last axis. All ranks call it.

        Args:
            x: Tokens, the same on all ranks.
            name: Calls that run at the same time on one group need different names.

        Raises:
            TypeError, ValueError: A bad argument. Peers get a `MismatchError` from the call's next
                collective, if it has one.
            CommunicationError: That of one of its collectives.

        If it is cancelled, the pass goes on in the background, since the other ranks need it.
        """
        call = Pass(self.group, name, self.weight)
        return call.perform(self._forward, x, collectives=1)

    def backward(self, x: Array, dy: Array, *, name: str | None = None) -> Result[None]:
        """Await it to add to `weight_grad`. Tokens have no gradient, so it gives None.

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
        return call.perform(self._backward, x, dy, collectives=bool(self.sequence_parallel))

    def _check_tokens(self, call: Pass, x: Array) -> Steps[tuple[int, ...]]:
        """Gives the leading axes of this rank's output."""
        require_tokens(x, "x", self._weight, "the weight")
        yield from require_known(call, x, "x", self.vocab_size)
        return self._own_sequence(x.shape)

    def _forward(self, call: Pass, x: Array) -> Steps[Array]:
        yield from self._check_tokens(call, x)
        shape = (*x.shape, self.weight.shape[1])

        def look_up() -> Array:
            if not self.vocab_range:
                return call.xp.zeros(shape, self._weight.dtype)
            is_here, places = locate(call, x, self._held)
            zero = call.xp.zeros((), self._weight.dtype)
            return call.xp.where(is_here[:, None], self._weight[places], zero).reshape(shape)

        partial_y = yield from call.compute(x.size * shape[-1] * 2 * COST_OF_ELEMENT, look_up)
        return (yield call.start(self._sum, partial_y))

    def _backward(self, call: Pass, x: Array, dy: Array) -> Steps[None]:
        leading = yield from self._check_tokens(call, x)
        self._check(dy, "dy", self.weight.shape[1], leading)
        if self.sequence_parallel:
            dy = join_sequence((yield call.start(self.group.all_gather, dy)))
        else:
            dy = yield from self._identity(call, dy)
        if x.size and self.vocab_range:
            yield from call.compute(dy.size * _COST_OF_SCATTERING, self._add_rows, call, x, dy)

    def _add_rows(self, call: Pass, x: Array, dy: Array) -> None:
        xp, total = call.xp, computable(self.weight_grad)
        is_here, places = locate(call, x, self._held)
        if call.place is HOST:
            places, rows = places[is_here], dy[is_here.reshape(x.shape)]
        else:  # Selecting would wait for the device, so the other tokens add zeros to row 0.
            zero = xp.zeros((), dy.dtype)
            rows = xp.where(is_here.reshape(*x.shape, 1), dy, zero).reshape(x.size, dy.shape[-1])
        working = widened(total.dtype)
        rows = rows.astype(working, copy=False)
        if total.dtype == working:
            with self._gradients.changing(call.place):
                xp.add.at(total, places, rows)
        else:  # Added one at a time in 16 bits, a frequent token's rows would soon be lost.
            term = xp.zeros(total.shape, working)
            xp.add.at(term, places, rows)
            with self._gradients.changing(call.place):
                add_into(total, term)


class _TiedOutput(ColumnParallelLinear):
    """Its weight and gradient are the embedding's, transposed, even after they are replaced."""

    def __init__(self, embedding: VocabParallelEmbedding, options: dict[str, Any]) -> None:
        self._embedding = embedding
        group, weight = embedding.group, embedding.weight
        super().__init__(group, weight.T, vocab_size=embedding.vocab_size, **options)
        embedding.weight = weight  # The setter has put an equal view in its place.
        self._gradients = embedding._gradients

    @property
    def weight(self) -> Array:
        return self._embedding.weight.T

    @weight.setter
    def weight(self, weight: Array) -> None:
        self._embedding.weight = weight.T

    @property
    def weight_grad(self) -> Array:
        return self._embedding.weight_grad.T

    @weight_grad.setter
    def weight_grad(self, total: Array | None) -> None:
        self._embedding.weight_grad = None if total is None else total.T
