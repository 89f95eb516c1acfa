"""The thread that plays every device: it runs operations late, and streams in random order."""

import inspect
import random
import threading
import time
import traceback

import numpy as np

from simulation import _process
from simulation._process import lock, state

_MEAN_LATENESS = 200e-6  # From enqueueing, so it does not add up along a stream.

_busy = {}  # The queues with pending work, as ordered keys.
_lateness, _choices = random.Random(state.seed), random.Random(state.seed)
_thread = None


def add(operation):
    global _thread
    if _thread is None or not _thread.is_alive():
        _thread = threading.Thread(target=_serve, name="simulator streams", daemon=True)
        _thread.start()
    operation.due = time.monotonic() + _lateness.expovariate(1 / _MEAN_LATENESS)
    operation.steps = operation.condition = None
    operation.queue.pending.append(operation)
    if operation.queue not in _busy:
        _busy[operation.queue] = None
        _process.work.notify()


def _can_go(operation):
    if operation.queue.device in state.device_errors:
        return False
    if operation.condition is not None:
        return operation.condition()
    return all(earlier.is_done for earlier in operation.after)


def _choose():
    while True:
        _process.settle()
        heads = [queue.pending[0] for queue in _busy if _can_go(queue.pending[0])]
        now = time.monotonic()
        if ripe := [head for head in heads if head.due <= now]:
            return _choices.choice(ripe) if len(ripe) > 1 else ripe[0]
        _process.work.wait(min(head.due for head in heads) - now if heads else None)


def _step(operation, run, steps):
    """Returns what the operation now waits for, if it has not finished."""
    try:
        if steps is None and run is not None and inspect.isgenerator(result := run()):
            steps = operation.steps = result
        return None if steps is None else next(steps, None)
    except Exception:
        if not operation.is_done:
            _process.note("kernel", f"{operation} failed:\n{traceback.format_exc()}")
        return None


def _finish(operation):
    operation.is_done = True
    operation.after, operation.run, operation.steps, operation.condition = (), None, None, None
    while operation.when_done:
        operation.when_done.pop()()


def _serve_one():
    with lock:
        operation = _choose()
        run, steps = operation.run, operation.steps
    condition = _step(operation, run, steps)  # Unlocked: a long kernel delays no CUDA call.
    with lock:
        if operation.is_done:  # By a reset.
            return
        operation.condition = condition
        if condition is None:
            _finish(operation.queue.pending.popleft())
            if not operation.queue.pending:
                del _busy[operation.queue]
            _process.progress.notify_all()


def _serve():
    with np.errstate(all="ignore"):
        while True:
            _serve_one()


def reset():
    for queue in _busy:
        while queue.pending:
            _finish(queue.pending.popleft())
    _busy.clear()
    _lateness.seed(state.seed)
    _choices.seed(state.seed)
