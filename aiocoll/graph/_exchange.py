"""The communication of one run. Whatever becomes of the run, its peers stay in step.

A collective that is skipped is refused, which its peers get as an error. A send that is skipped
sends a notice in its place, and a receive that is skipped discards its message.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
import weakref
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

import numpy as np

from aiocoll import ANY, CommunicationError, MismatchError, ProcessGroup, _lowlevel
from aiocoll.graph._operations import Operation
from aiocoll.graph._plan import Plan
from aiocoll.graph._steps import add_note

# No message of a user's has this dtype, so a notice fits no receive but the one that expects it.
_NOTICE = np.dtype([("notice of a skipped step", "S1024")])
_NOTICE_SECONDS = 1.0  # It has arrived already, unless another receive has taken it meanwhile.
_Over = concurrent.futures.Future[None]

_last_positions = weakref.WeakKeyDictionary[ProcessGroup, dict[Hashable, _Over]]()
_lock = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


class _Position:
    """A place among the messages of one direction, peer and tag: by run, then as written."""

    def __init__(self, group: ProcessGroup, channel: Hashable) -> None:
        self._channel, self._over = channel, _Over()
        self._over.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        with _lock:
            self._last = _last_positions.setdefault(group, {})
            self._previous = self._last.get(channel)
            self._last[channel] = self._over

    async def wait(self) -> None:
        if self._previous is not None and not self._previous.done():
            await asyncio.wrap_future(self._previous)

    def end(self) -> None:
        with _lock:
            if self._last.get(self._channel) is self._over:
                del self._last[self._channel]
        self._over.set_result(None)


class SkippedStep(Exception):
    """Never seen on this rank. Peers' errors quote it."""


def refuse(operation: Operation, run_name: str, reason: str) -> None:
    name = f"{operation.match_name}, {run_name}"
    _lowlevel.refuse(operation.group, operation.op_type.name, SkippedStep(reason), name)


async def _take_notice(operation: Operation) -> str | None:
    """After a message did not fit: the sender and its reason, if that was a notice."""
    notice = np.zeros((), _NOTICE)
    try:
        work = operation.group.recv(
            notice, operation.source, operation.tag, sync_op=False, timeout=_NOTICE_SECONDS
        )
        await work
    except CommunicationError:
        return None
    reason = notice.tobytes().rstrip(b"\0").decode(errors="replace")
    name = operation.op_type.name
    return f"rank {work.source} skipped the send that this {name} waited for: {reason}"


async def _send_notice(operation: Operation, reason: str) -> None:
    notice = np.array((reason.encode(errors="backslashreplace"),), _NOTICE)
    # Not awaited: the next message need not wait for this one to be received.
    tag = _lowlevel.OwnTag(operation.tag)
    operation.group.send(notice, operation.constants["dst"], tag, sync_op=False)


async def _discard(operation: Operation, scratch: Sequence[Any]) -> None:
    constants = {key: value for key, value in operation.constants.items() if key != "timeout"}
    try:
        if operation.op_type.name == "sendrecv":
            await operation.group.recv(scratch[0], operation.source, operation.tag, sync_op=False)
        else:
            await operation.method(*scratch, **constants, sync_op=False)
    except MismatchError:
        await _take_notice(operation)


def _scratch_like(value: Any) -> Any:
    """None if the value is no array."""
    with contextlib.suppress(TypeError, ValueError):
        return _lowlevel.empty_like(value)
    return None


def _in_order(
    group: ProcessGroup, position: _Position, duty: Callable[[], Awaitable[None]]
) -> None:
    """In the background, as the peer may be far behind."""

    async def perform() -> None:
        await position.wait()
        try:
            await duty()
        except asyncio.CancelledError:
            if task.cancelling():  # Otherwise closing the group has withdrawn the receive.
                raise
        except Exception:  # The peer has gone, or the step's own arguments are bad.
            pass

    def finished(_: object) -> None:
        _tasks.discard(task)
        if task.cancelled():  # The loop is ending. A later run would take the wrong message.
            group.abort()
        position.end()

    task = asyncio.create_task(perform())
    _tasks.add(task)
    task.add_done_callback(finished)


class Exchange:
    """Used on the loop only."""

    def __init__(self, plan: Plan, run_name: str, replica: int | None) -> None:
        self._plan, self._run_name = plan, run_name
        self._uncalled: set[int] = set()  # Collectives.
        self._send_positions: dict[int, _Position] = {}
        self._receive_positions: dict[int, _Position] = {}
        for index in plan.communications:
            operation: Operation = plan.steps[index].action
            group, tag = operation.group, operation.tag
            if operation.is_collective:
                self._uncalled.add(index)
            if operation.sends and (dst := operation.constants["dst"]) is not None:
                self._send_positions[index] = _Position(group, ("to", dst, tag, replica))
            if operation.receives and (src := operation.source) is not None:
                self._receive_positions[index] = _Position(group, ("from", src, tag, replica))

    def can_interrupt(self, index: int) -> bool:
        """Whether cancelling the step leaves its arrays alone."""
        return (
            index in self._uncalled
            or index in self._send_positions
            or index in self._receive_positions
        )

    async def perform(self, index: int, values: Sequence[Any], stream: Any) -> Any:
        step = self._plan.steps[index]
        operation: Operation = step.action
        for positions in (self._send_positions, self._receive_positions):
            if index in positions:
                await positions[index].wait()
        options = {} if stream is None else {"stream": stream}
        if operation.is_collective:
            options["name"] = f"{operation.match_name}, {self._run_name}"
            self._uncalled.remove(index)  # It takes its turn even if it is refused.
        work = operation.start(values, **options)
        _lowlevel.set_site(work, *step.site)
        if index in self._send_positions:
            self._send_positions.pop(index).end()
        try:
            result = await work
        except MismatchError:
            if not operation.receives or (notice := await _take_notice(operation)) is None:
                raise
            self._receive_positions.pop(index).end()
            raise MismatchError(notice) from None
        except Exception as error:
            if index in self._receive_positions and not isinstance(error, CommunicationError):
                self._receive_positions.pop(
                    index
                ).end()  # The message came, and could not be loaded.
            raise
        if index in self._receive_positions:
            self._receive_positions.pop(index).end()
        return result

    def settle(self, index: int, values: Sequence[Any], error: BaseException, reason: str) -> None:
        """Makes up for whatever the step has left undone. `values` is by slot."""
        operation: Operation = self._plan.steps[index].action
        group = operation.group
        if index in self._uncalled:
            self._uncalled.remove(index)
            refuse(operation, self._run_name, reason)
        if (position := self._send_positions.pop(index, None)) is not None:
            _in_order(group, position, functools.partial(_send_notice, operation, reason))
        if (position := self._receive_positions.pop(index, None)) is None:
            return
        slots = self._plan.arguments[index][len(operation.reads) :]
        scratch = [_scratch_like(values[slot]) for slot in slots]
        if operation.source is ANY:  # No message is this run's own.
            _in_order(group, position, functools.partial(asyncio.sleep, 0))
        elif all(array is not None for array in scratch):
            _in_order(group, position, functools.partial(_discard, operation, scratch))
        else:  # Nothing tells the size of the message, and a later run must not take it.
            add_note(error, f"{group} was aborted: {self._plan.steps[index]} had no array yet")
            group.abort()
            position.end()
