"""Streams as queues of operations, and the happens-before order among those.

Each operation has a vector clock: for each queue, the last of its operations that is sure to come
before. A queue's `known` is how far the host has seen it get, which precedes all that is enqueued
later. Neither depends on what has really run, so no verdict depends on timing.
"""

import collections
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from simulation import _errors, _process, _scheduler
from simulation._errors import CUDARuntimeError
from simulation._process import lock, state, thread

NULL, LEGACY, PER_THREAD = 0, 1, 2

_handles = itertools.count(0x5000_0000, 0x100)
_by_handle = weakref.WeakValueDictionary()
_null_queues = {}
_unsettled = {}  # The queues that have work which the host has not seen finish, as ordered keys.
capturing = set()


@dataclass
class Task:
    """`run` may be a generator function, which yields the conditions that it waits for."""

    name: str
    run: Callable | None = None
    accesses: Sequence = ()
    communicators: Sequence = ()  # Each runs one task at a time.
    on_replay: Callable | None = None
    site: str = field(default_factory=_process.call_site)


class Queue:
    def __init__(self, device, *, is_blocking, handle=None):
        self.device, self.is_blocking = device, is_blocking
        self.handle = next(_handles) if handle is None else handle
        self.pending = collections.deque()
        self.last = None
        self.ticks = self.known = 0
        self.priority = 0  # It promises nothing, so the scheduler ignores it.
        self.capture = None
        self.is_destroyed = False
        if handle is None:
            _by_handle[self.handle] = self

    def __str__(self):
        special = {NULL: "the null stream", PER_THREAD: "a per-thread stream"}
        return special.get(self.handle, f"stream {self.handle:#x}")


class Operation:
    def __init__(self, queue, task, after):
        queue.ticks += 1
        self.queue, self.tick = queue, queue.ticks
        self.name, self.site, self.run = task.name, task.site, task.run
        self.after = after
        self.clock = clock_after(after) | {queue: self.tick}
        self.is_done = False
        self.when_done = []

    def __str__(self):
        return f"{self.name} on {self.queue} ({self.site})"

    @property
    def is_known(self):
        return self.tick <= self.queue.known

    def precedes(self, clock):
        return self.is_known or self.tick <= clock.get(self.queue, 0)


def clock_after(operations):
    clock = {}
    for operation in operations:
        for queue, tick in operation.clock.items():
            if tick > queue.known and tick > clock.get(queue, 0):
                clock[queue] = tick
    return clock


def queue_of(handle, device=None):
    """The special handles mean a stream of `device`, by default the thread's."""
    if handle in (NULL, LEGACY, PER_THREAD):
        device = thread.device if device is None else device
        queues, handle = (thread.own_queues, handle) if handle > LEGACY else (_null_queues, NULL)
        if device not in queues:
            queues.setdefault(device, Queue(device, is_blocking=True, handle=handle))
        return queues[device]
    queue = _by_handle.get(handle)
    if queue is None or queue.is_destroyed:
        raise _process.fatal("usage", f"{handle:#x} is not a stream, or no longer one")
    return queue


def frontier(queue):
    """What the next operation on `queue` would wait for."""
    if queue.handle == NULL:
        queues = [q for q in _unsettled if q.is_blocking and q.device == queue.device]
    else:
        queues = [queue, queue_of(NULL, queue.device)] if queue.is_blocking else [queue]
    return [q.last for q in queues if q.known < q.ticks]


def frontier_of_device(device):
    return [queue.last for queue in _unsettled if queue.device == device]


def check_implicit_capture(queue):
    if queue.handle == NULL:
        for other in capturing:
            if other.is_blocking and other.device == queue.device:
                raise other.capture.invalidate(_errors.CAPTURE_IMPLICIT)


def submit(queue, task, after=()):
    """Returns the operation, or in a capture its node. A race is raised after enqueueing."""
    with lock:
        _process.settle()
        _process.check_device(queue.device)
        check_implicit_capture(queue)
        captured = [each for each in after if not isinstance(each, Operation)]
        if capture := queue.capture or (captured and captured[0].capture):
            return capture.add(queue, task, after)
        earlier = [each.last for each in task.communicators if each.last is not None]
        operation = Operation(queue, task, [*frontier(queue), *after, *earlier])
        for communicator in task.communicators:
            communicator.last = operation
        queue.last = operation
        _unsettled[queue] = None
        faults = [access.block.admit(access, operation) for access in task.accesses]
        _scheduler.add(operation)
        if fault := next(filter(None, faults), None):
            _process.violate(*fault)
        return operation


def _learn(operations):
    _process.settle()
    for queue, tick in clock_after(operations).items():
        queue.known = tick
        if tick == queue.ticks:
            del _unsettled[queue]


def query(device, operations):
    """A CUDA status."""
    with lock:
        if status := state.device_errors.get(device):
            return status
        if not all(operation.is_done for operation in operations):
            return _errors.NOT_READY
        _learn(operations)
        return 0


def wait(name, device, operations):
    _process.about_to_block(name)
    with lock:
        while (status := query(device, operations)) == _errors.NOT_READY:
            _process.progress.wait()
    if status:
        raise CUDARuntimeError(status)


def awaited_by_host(queue):
    """What a query or a synchronization of `queue` is about."""
    with lock:
        if queue.capture is not None:
            raise queue.capture.invalidate(_errors.CAPTURE_UNSUPPORTED)
        check_implicit_capture(queue)
        return frontier(queue) if queue.handle == NULL else [queue.last] * bool(queue.last)


def reset():
    _scheduler.reset()
    for queue in _unsettled:
        queue.known = queue.ticks
    for queue in capturing:
        queue.capture = None
    _unsettled.clear()
    capturing.clear()
