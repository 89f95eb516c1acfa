"""Softmax cross-entropy of logits that are split by token. Three numbers a position travel."""

import numbers
import operator
from typing import NamedTuple

import numpy as np

from aiocoll import ProcessGroup
from aiocoll.parallel._arrays import Array, module_of, require_beside, require_floats, widened
from aiocoll.parallel._passes import COST_OF_ELEMENT, Pass, Result, Steps
from aiocoll.parallel._together import require_group
from aiocoll.parallel._tokens import locate, require_known, require_tokens

_COST_OF_LOGIT = 4 * COST_OF_ELEMENT


class _Softmax(NamedTuple):
    """One value for each position, in flat arrays."""

    counted: Array  # Its target is not the one to ignore.
    is_here: Array  # This rank has the target's logit,
    place: Array  # in this column.
    peak: Array  # The largest logit on any rank.
    total: Array  # The sum of exp(logit - peak).
    chosen: Array  # The target's logit.


class ParallelCrossEntropy:
    """Each rank has the logits of a range of tokens, of any length, in the order of the ranks.

    A position whose target is `ignore_index` has no loss and no gradient.
    """

    __module__ = "aiocoll.parallel"

    def __init__(self, group: ProcessGroup, *, ignore_index: int = -100) -> None:
        require_group(group)
        self.group = group
        self.ignore_index = operator.index(ignore_index)

    def forward(self, logits: Array, targets: Array, *, name: str | None = None) -> Result[Array]:
        """Await it for the loss at each position, in at least float32, on every rank.

        Args:
            logits: The shape of `targets`, with this rank's tokens along one more axis.
            targets: Tokens, the same on all ranks.
            name: Calls that run at the same time on one group need different names.

        Raises:
            TypeError, ValueError: A bad argument. Peers get a `MismatchError` from the call's next
                collective, if it has one.
            CommunicationError: That of one of its collectives.

        If it is cancelled, the pass goes on in the background, since the other ranks need it.
        """
        call = Pass(self.group, name, logits)
        return call.perform(self._forward, logits, targets, collectives=2)

    def backward(
        self, logits: Array, targets: Array, dy: Array | float = 1.0, *, name: str | None = None
    ) -> Result[Array]:
        """Await it for the gradient of this rank's logits. All ranks call it.

        Args:
            logits, targets: What `forward` got.
            dy: That of the losses, or one number for all: 1 for their sum, 1 / count for the mean.
            name: Calls that run at the same time on one group need different names.

        Raises:
            TypeError, ValueError: A bad argument. Peers get a `MismatchError` from the call's next
                collective, if it has one.
            CommunicationError: That of one of its collectives.

        If it is cancelled, the pass goes on in the background, since the other ranks need it.
        """
        call = Pass(self.group, name, logits)
        return call.perform(self._backward, logits, targets, dy, collectives=2)

    def _forward(self, call: Pass, logits: Array, targets: Array) -> Steps[Array]:
        _check(logits, targets)
        softmax = yield from self._softmax(call, logits, targets)
        with np.errstate(divide="ignore", invalid="ignore"):  # Ignored positions may hold anything.
            losses = call.xp.log(softmax.total) - (softmax.chosen - softmax.peak)
        return call.xp.where(softmax.counted, losses, 0).reshape(targets.shape)

    def _backward(self, call: Pass, logits: Array, targets: Array, dy: Array) -> Steps[Array]:
        _check(logits, targets)
        if isinstance(dy, numbers.Real):
            dy = float(dy)
        else:
            require_beside(dy, "dy", logits, "logits")
            require_floats(dy, "dy")
            if dy.shape not in ((), targets.shape):
                raise ValueError(f"dy must have shape {targets.shape} or (), not {dy.shape}")
            dy = dy.reshape(-1, 1).astype(widened(logits.dtype))
        softmax = yield from self._softmax(call, logits, targets)
        cost = logits.size * _COST_OF_LOGIT
        return (yield from call.compute(cost, _gradient, logits, softmax, dy))

    def _softmax(self, call: Pass, logits: Array, targets: Array) -> Steps[_Softmax]:
        xp = call.xp
        widths = (yield call.start(self.group.all_gather, logits.shape[-1])).tolist()
        start = sum(widths[: self.group.rank])
        counted = targets.reshape(-1).astype("int64") != self.ignore_index
        known = xp.where(counted, targets.reshape(-1), 0)
        yield from require_known(call, known, "targets", sum(widths))
        is_here, place = locate(call, known, slice(start, start + logits.shape[-1]))
        own = yield from call.compute(
            logits.size * _COST_OF_LOGIT, _summarize, logits, is_here, place
        )
        everyone = yield call.start(self.group.all_gather, own)
        peaks, totals, chosen = everyone[:, 0], everyone[:, 1], everyone[:, 2]
        peak = peaks.max(axis=0)
        with np.errstate(invalid="ignore"):
            total = (totals * xp.exp(peaks - peak)).sum(axis=0)
        return _Softmax(counted, is_here, place, peak, total, chosen.sum(axis=0))


def _check(logits: Array, targets: Array) -> None:
    module_of(logits, "logits")
    require_floats(logits, "logits")
    require_tokens(targets, "targets", logits, "logits")
    if not logits.ndim or logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"logits must have the shape of targets, {targets.shape}, and one more axis; "
            f"not {logits.shape}"
        )


def _as_new_rows(logits: Array, count: int) -> Array:
    return logits.astype(widened(logits.dtype), order="C").reshape(count, logits.shape[-1])


def _summarize(logits: Array, is_here: Array, place: Array) -> Array:
    """The `peak`, `total` and `chosen` of this rank's logits alone."""
    xp, count = module_of(logits), place.size
    summary = xp.zeros((3, count), widened(logits.dtype))
    if not logits.size:
        summary[0] = -np.inf
        return summary
    rows = _as_new_rows(logits, count)
    summary[2] = xp.where(is_here, rows[xp.arange(count), place], 0)
    summary[0] = peak = rows.max(axis=1)
    with np.errstate(invalid="ignore"):
        rows -= xp.where(peak == -np.inf, 0, peak)[:, None]  # A mask may cover a whole shard.
    summary[1] = xp.exp(rows, out=rows).sum(axis=1)
    return summary


def _gradient(logits: Array, softmax: _Softmax, dy: Array) -> Array:
    xp, count = module_of(logits), softmax.place.size
    rows = _as_new_rows(logits, count)
    if rows.size:
        with np.errstate(divide="ignore", invalid="ignore"):
            rows -= softmax.peak[:, None]
            xp.exp(rows, out=rows)
            rows /= softmax.total[:, None]
            rows[xp.arange(count), softmax.place] -= softmax.is_here.astype(rows.dtype)
            rows *= dy
        xp.copyto(rows, 0, where=~softmax.counted[:, None])
    return rows.reshape(logits.shape).astype(logits.dtype, copy=False)
