"""Gradients reduced while the backward pass goes on, small ones several at a time."""

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aiocoll import ProcessGroup, ReduceOp, Work
from aiocoll._lowlevel import can_reduce, describe, is_tensor
from aiocoll.parallel._arrays import HOST, Array, Place
from aiocoll.parallel._together import after_all, require_group


@dataclass
class _Bucket:
    """Its gradients are reduced as one tree, where they lie."""

    place: Place
    gradients: list[Array] = field(default_factory=list)
    nbytes: int = 0


class GradientBuckets:
    """Reduces each step's gradients in place. All ranks add the same shapes in the same order.

    It belongs to one task or thread.

    Args:
        group, op: As for `all_reduce`.
        bucket_bytes: Gradients smaller than this are packed into buckets of this size.
        name: For its collectives. Give one if other tasks or threads share the group.
    """

    __module__ = "aiocoll.parallel"

    def __init__(
        self,
        group: ProcessGroup,
        *,
        op: ReduceOp | str = "avg",
        bucket_bytes: int = 1 << 20,
        name: str | None = None,
    ) -> None:
        require_group(group)
        if op not in list(ReduceOp):
            raise ValueError(f"op must be one of {', '.join(ReduceOp)}; not {op!r}")
        self._op = ReduceOp(op)
        self._bucket_bytes = operator.index(bucket_bytes)
        if bucket_bytes < 1:
            raise ValueError(f"bucket_bytes must be positive, not {bucket_bytes}")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {name!r}")
        self._group, self._name = group, name
        self._begin_step()

    def _begin_step(self) -> None:
        self._filling: dict[object, _Bucket] = {}  # One for each dtype and stream.
        self._works: list[Work[Any]] = []
        self._added: dict[int, Array] = {}  # By id, since tied weights have one gradient.

    def add(self, grad: Array) -> None:
        """Add a gradient to this step. It never waits.

        Args:
            grad: A writable array or tensor. Leave it alone until the Work of `flush` has finished.

        Raises:
            TypeError, ValueError: It cannot be reduced in place. The step goes on without it.
        """
        if id(given := grad) in self._added:
            return
        if is_tensor(grad) and not grad.is_cuda:
            grad = describe(grad, True).to_numpy()
        if (place := Place.of(grad, "a gradient")) is HOST:
            if not grad.flags.writeable:
                raise ValueError("a gradient is reduced in place, and this one is read-only")
            if type(grad) is not np.ndarray or not grad.flags.c_contiguous:
                describe(grad, True)
        key = (grad.dtype.num, grad.dtype.names, place.gpu, getattr(place.stream, "ptr", 0))
        # Checked here, because a refused bucket would take other gradients with it.
        if (bucket := self._filling.get(key)) is None and not can_reduce(grad.dtype, self._op):
            raise TypeError(f"{self._op} is not defined for a gradient of {grad.dtype}")
        if grad.nbytes >= self._bucket_bytes:
            self._start(_Bucket(place, [grad]))
        else:
            if bucket is None:
                bucket = self._filling[key] = _Bucket(place)
            bucket.gradients.append(grad)
            bucket.nbytes += grad.nbytes
            if bucket.nbytes >= self._bucket_bytes:
                self._start(self._filling.pop(key))
        self._added[id(given)] = given

    def flush(self, *, sync_op: bool | None = None) -> Work[None]:
        """End the step. The next step's gradients may be added at once.

        Args:
            sync_op: As for the group's operations.

        Returns:
            A Work. Once it has finished, every gradient of the step holds the reduction.

        Raises:
            MismatchError: From the Work, if the ranks added different gradients.
            CommunicationError: From the Work, that of the first bucket to fail.

        Cancelling ends only the wait.
        """
        try:
            for bucket in self._filling.values():
                self._start(bucket)
            # A rank that has more buckets meets this with one of them, and so all hear of it.
            works = [*self._works, self._group.barrier(sync_op=False, name=self._name)]
        finally:
            self._begin_step()
        return after_all(self._group, works, works.clear, sync_op)

    def _start(self, bucket: _Bucket) -> None:
        x = bucket.gradients if len(bucket.gradients) > 1 else bucket.gradients[0]
        work = self._group.all_reduce(
            x, self._op, sync_op=False, name=self._name, stream=bucket.place.stream
        )
        self._works.append(work)
