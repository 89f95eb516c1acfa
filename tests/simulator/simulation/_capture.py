"""Stream capture: tasks are written down, and submitted at each launch of the graph."""

from dataclasses import dataclass

from simulation import _errors, _streams
from simulation._errors import CUDARuntimeError
from simulation._process import lock
from simulation._streams import Queue, Task


@dataclass(eq=False)
class Node:
    capture: "Capture"
    queue: Queue
    task: Task
    after: list
    work: frozenset  # The nodes that do something, among this one and all before it.


class Capture:
    def __init__(self, origin):
        if origin.capture is not None:
            raise CUDARuntimeError(_errors.ILLEGAL_STATE)
        self._origin = origin
        self._nodes = []
        self._last = {}
        self._is_valid = self.is_open = True
        self.add(origin, Task("graph"), ())

    def invalidate(self, status):
        self._is_valid = False
        return CUDARuntimeError(status)

    def add(self, queue, task, after):
        """A stream that waits for a captured event joins the capture."""
        if not self.is_open:
            raise CUDARuntimeError(_errors.INVALID_VALUE)
        if not self._is_valid:
            raise CUDARuntimeError(_errors.CAPTURE_INVALIDATED)
        if any(getattr(each, "capture", None) is not self for each in after):
            raise self.invalidate(_errors.CAPTURE_ISOLATION)
        if queue.handle == _streams.NULL:
            raise self.invalidate(_errors.CAPTURE_IMPLICIT)
        queue.capture = self
        _streams.capturing.add(queue)
        after = [*after, self._last[queue]] if queue in self._last else list(after)
        own = [len(self._nodes)] if task.run else []
        work = frozenset(own).union(*(node.work for node in after))
        self._last[queue] = node = Node(self, queue, task, after, work)
        self._nodes.append(node)
        return node

    def end(self):
        self.is_open = False
        for queue in self._last:
            queue.capture = None
            _streams.capturing.discard(queue)
        if not self._is_valid:
            raise CUDARuntimeError(_errors.CAPTURE_INVALIDATED)
        if any(node.work - self._last[self._origin].work for node in self._last.values()):
            raise CUDARuntimeError(_errors.CAPTURE_UNJOINED)

    def launch(self, queue):
        """Each branch gets a queue of its own, so that races inside a graph are found too."""
        with lock:
            branches = {each: Queue(queue.device, is_blocking=False) for each in self._last}
            branches[self._origin] = queue
            made = {}
            for node in self._nodes:
                if node.task.on_replay is not None and queue.capture is None:
                    node.task.on_replay()
                after = [made[each] for each in node.after]
                made[node] = _streams.submit(branches[node.queue], node.task, after)
