"""The device side of one group: its stream, and the tasks that carry out its operations."""

import asyncio
import contextlib
import dataclasses
import importlib
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol

from aiocoll._arrays import Descriptor, torch_tensors
from aiocoll._core.call import Presence
from aiocoll._core.native import DeviceCall, Future, Work
from aiocoll._cuda import arrays, choice
from aiocoll._cuda.packing import Scratch
from aiocoll._cuda.seam import Stream
from aiocoll._device.communicators import Breakdown, Communicator
from aiocoll._device.conductor import Conductor
from aiocoll._device.diagnose import Diagnoses
from aiocoll._device.messages import Arrival, Messenger, SendReceive
from aiocoll._device.operation import Operation
from aiocoll._device.staging import Staging
from aiocoll._device.transfers import Even, Uneven
from aiocoll._errors import PeerFailedError
from aiocoll._optypes import Kind
from aiocoll._world import service
from aiocoll._world.routing import AUTOMATIC

if TYPE_CHECKING:
    from aiocoll._group.process_group import ProcessGroup

_logger = logging.getLogger("aiocoll")
_CONTROL_CONTEXT = 1 << 63
_DIAGNOSIS_SECONDS = 2.0


class Transport(Protocol):
    """Moves the data of matched operations. Its coroutines run on the conductor."""

    @property
    def ordered_stream(self) -> Stream:
        """For all but unchecked collectives."""

    def check(self) -> None:
        """Raises if it cannot work here."""

    @property
    def start(self) -> Callable[[DeviceCall], Operation]:
        """A collective. It may raise only before it submits the handshake."""

    def communicator_between(self, source: int, target: int, number: int) -> Communicator:
        """For the source's message of that number."""

    async def send(
        self, send: Operation, peer: int, number: int, pack: Callable[[Scratch], int], nbytes: int
    ) -> None: ...

    async def fetch(self, arrival: Arrival) -> None: ...

    def has_called(self, instance: str) -> bool: ...

    def hear(self, peer: int, fields: dict[str, Any]) -> None: ...

    def break_all(self, breakdown: Breakdown) -> None: ...

    async def close(self) -> None: ...


class DeviceSide:
    """It does not refer to its group, so that a group that is dropped still closes."""

    def __init__(self, group: "ProcessGroup") -> None:
        runtime, options = group._runtime, group._options
        self.gpu = choice.gpu_for(options.device, runtime.network.local_rank)
        self.rank, self.size, self.check = group.rank, group.size, options.check
        self.timeout, self.eager_bytes = options.timeout, runtime.network.tuning.eager_bytes
        self.identity = f"{runtime.network.world_id} {group._context}"
        self.stream = self.gpu.new_stream(urgent=True)
        self.closed = Future()
        # What follows the match has a group of its own, which outlasts the user's as it closes.
        self.control = group._make(
            runtime,
            dataclasses.replace(options, sync_op=False, serializer=json, timeout=math.inf),
            group._context ^ _CONTROL_CONTEXT,
            group._members,
            f"{group._label}:device",
            hidden=True,
        )
        self.conductor, self.station = Conductor.join(self.gpu)
        self._operations: set[Operation] = set()
        self._chores: set[asyncio.Task[None]] = set()
        self._unreported: list[Operation] = []
        self._held_up: set[str] = set()  # Failed instances, which others may still ask about.
        self._is_closing = self._is_aborted = False
        self._messenger, self._diagnoses = Messenger(self), Diagnoses(self)
        self.staging = Staging(self)
        self.transport: Transport = self.staging
        if options.transport in AUTOMATIC:
            self.transport = importlib.import_module("aiocoll.transports.nccl").connect(self)
        self.start = self.transport.start
        self._notices, self._topic = runtime.notices, f"device {self.control._context}"
        self._notices.listeners[self._topic] = self._hear_soon

    # At the call, on the user's thread. The compiled core calls these, and `start`.

    def require_own_device(self, array: Descriptor) -> None:
        if (index := arrays.device_of(array)) not in (self.gpu.index, None):
            raise ValueError(
                f"this array is on device {index}, but the group uses device {self.gpu.index}. "
                "Call group.device.use() before you make arrays, or pass device= to init"
            )

    def calculation_stream(self, array: Descriptor | None, stream: Any) -> Stream:
        if array is not None:
            self.require_own_device(array)
        if stream is None:
            return arrays.current_stream(self.gpu, None if array is None else array.owner)
        return self.gpu.as_stream(stream)

    def allocate(self, model: Descriptor, shape: tuple[int, ...], stream: Stream) -> Descriptor:
        as_tensor = torch_tensors.is_tensor(model.owner)
        return arrays.allocate(self.gpu, stream, shape, model.dtype, as_tensor=as_tensor)

    def start_messages(
        self, receive: DeviceCall | None, send: DeviceCall | None, out: Any, *, is_pair: bool
    ) -> Operation:
        for call in filter(None, (receive, send)):
            self._refuse_capture(call)
        halves = self._messenger.start(receive, send)
        return SendReceive(halves, out) if is_pair else halves[0]

    def _refuse_capture(self, call: DeviceCall) -> None:
        with self.gpu.using():
            is_capturing = call.stream.is_capturing()
        if is_capturing:
            raise RuntimeError(
                "a CUDA graph can capture only an unnamed collective with use_calc_stream=True, "
                "in a group with check=False on NCCL. Make the same call once before the capture"
            )

    def prepare(self, call: DeviceCall, stream: Stream) -> Operation:
        self._refuse_capture(call)
        operation = Operation(call, stream)
        operation.follow_calculation()
        return operation

    def hand_over(self, operation: Operation, steps: Coroutine[Any, Any, None]) -> Operation:
        self.spawn(operation, steps)
        return operation

    def is_present(self, member: int) -> bool:
        return bool(self.control._presence(member)[0] == Presence.PRESENT)

    def spawn(self, operation: Operation, steps: Coroutine[Any, Any, None]) -> None:
        """Tasks start in the order of these calls."""

        def begin() -> None:
            self._operations.add(operation)
            operation.task = asyncio.create_task(steps)
            operation.task.add_done_callback(lambda task: self._retire(operation, task))
            if self._is_aborted:
                operation.task.cancel()

        if not self.call_soon(begin):
            steps.close()
            operation.finish(
                error=Breakdown("closed").error_for(operation.handshake, operation.communicator)
            )

    def track_late(self, operation: Operation) -> None:
        """An operation on the calculation stream has been given an event."""
        if self.closed.is_done:  # Closing has waited for it.
            operation.finish(error=operation.failure())
            return
        duration = operation.call.deadline - operation.handshake.call().started / 1e9
        operation.deadline = time.monotonic() + duration

        async def follow() -> None:
            async with self.guarding(operation):
                await self.finish(operation, operation.watch())

        self.spawn(operation, follow())
        if self._is_closing:  # The conductor may stop before it gets to this.
            self.closed.when_done(lambda: operation.finish(error=operation.failure()))

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """On the conductor. False if it is too late for that."""
        with contextlib.suppress(RuntimeError):
            if not self.closed.is_done:
                self.conductor.loop.call_soon_threadsafe(callback)
                return True
        return False

    # The steps of an operation, on the conductor.

    async def match(self, operation: Operation) -> Even | Uneven | None:
        """What there is to move, once all ranks have called it. None if that has ended it."""
        if not operation.call.is_submitted:
            return Even.of(operation.call)
        arrived = await operation.handshake
        matched = operation.handshake.call()
        operation.instance = operation.instance or f"{matched.key:x}.{matched.clock:x}"
        if (request := operation.call.uneven) is None:
            return Even.of(operation.call)
        if arrived and not isinstance(arrived[0], tuple):  # A scatter_v has brought a host array.
            operation.value = arrived[0]
            operation.finish()
            return None
        return Uneven(request, self.rank, self.size, arrived)

    def control_options(self, operation: Operation) -> dict[str, Any]:
        """The diagnosis comes first: this timeout only clears up after it."""
        seconds = max(0.0, operation.deadline - time.monotonic()) + _DIAGNOSIS_SECONDS
        return {"name": operation.instance, "timeout": seconds}

    @contextlib.asynccontextmanager
    async def guarding(self, operation: Operation) -> AsyncIterator[None]:
        """Peers may be inside NCCL by now, so a failure breaks the communicator."""
        communicator, timer = operation.communicator, None
        if operation.deadline < math.inf:
            timer = self.conductor.loop.call_at(
                operation.deadline, lambda: self.start_chore(self._diagnoses.time_out(operation))
            )
        try:
            if communicator.breakdown is not None:
                raise communicator.breakdown.error_for(operation.handshake, communicator)
            communicator.operations.add(operation)
            try:
                yield
            except PeerFailedError:
                if communicator.breakdown is None:
                    await self._hear_last_words()
                raise
            finally:
                communicator.operations.discard(operation)
        except (Exception, asyncio.CancelledError) as error:
            communicator.break_down(
                Breakdown("closed") if self._is_aborted else Breakdown.of(error, self.rank)
            )
            assert communicator.breakdown is not None
            cause = None if communicator.breakdown.kind != "fault" else error
            raise communicator.breakdown.error_for(operation.handshake, communicator) from cause
        finally:
            if timer is not None:
                timer.cancel()

    async def run(self, operation: Operation, job: Callable[[], None]) -> Future | None:
        """`job` launches the operation. Gives what to wait for, if it has an event."""
        await self.station.launcher.run(job)
        return operation.watch()

    async def launch(self, operation: Operation, job: Callable[[Scratch], None]) -> Future | None:
        def launch() -> None:
            with operation.launching() as scratch:
                job(scratch)

        return await self.run(operation, launch)

    async def wait_for_device(self, launch: Future | None) -> None:
        if launch is not None:
            await launch

    async def finish(self, operation: Operation, launch: Future | None) -> None:
        operation.launched.finish()
        await self.wait_for_device(launch)
        # A kernel that another rank has aborted may end, over garbage.
        operation.communicator.inspect()
        if (breakdown := operation.communicator.breakdown) is not None:
            raise breakdown.error_for(operation.handshake, operation.communicator)
        if launch is not None:
            operation.kept.clear()
            operation.finish()

    def _retire(self, operation: Operation, task: "asyncio.Task[None]") -> None:
        if operation.task is task:
            self._operations.discard(operation)
            operation.task = None
        operation.watch()  # If it failed, the device may still be using its arrays.
        error = task.exception() if not task.cancelled() else None
        if task.cancelled():
            error = Breakdown("closed").error_for(operation.handshake, operation.communicator)
        if error is not None and not operation.calculation_is_done():
            self._held_up.add(operation.instance)
        was_launched = operation.launched.is_done
        if error is not None and operation.finish(error=error) and not self._is_aborted:
            is_send = operation.call.op_type.kind is Kind.SEND
            if (was_launched or is_send) and len(self._unreported) < 8:
                self._unreported.append(operation)

    def start_chore(self, steps: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(steps)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    # Notices between the device sides of the members.

    def tell(self, member: int, **fields: Any) -> None:
        if not self.control._closed:
            self._notices.tell(self.control._members[member], self._topic, **fields)

    def _hear_soon(self, peer: int, fields: dict[str, Any]) -> None:
        listener = self._diagnoses if "number" in fields else self.transport
        self.call_soon(lambda: listener.hear(self.control._members.index(peer), fields))

    async def _hear_last_words(self) -> None:
        """A peer's goodbye takes a shorter way here than its notice of what made it leave."""
        heard = Future()

        def read() -> None:
            try:
                self._notices.read()
            finally:
                self.call_soon(heard.finish)

        if not self._is_aborted:  # Or else the service thread may be gone.
            service.call_soon(read)
            await heard

    def has_reached(self, instance: str) -> bool:
        """Whether this rank has done all that it can. It may be waiting for another."""
        operations = [each for each in self._operations if each.instance == instance]
        is_ready = self.transport.has_called(instance) and instance not in self._held_up
        return is_ready and all(operation.calculation_is_done() for operation in operations)

    # Future.

    def close(self, goodbye: "Work[None]") -> None:
        """Let the operations finish, then free everything and open `closed`."""
        if not self._is_closing:
            self._is_closing = True
            self.call_soon(lambda: self.start_chore(self._close(goodbye)))

    def abort(self, error: BaseException | None) -> None:
        if not self.closed.is_done:
            self._is_aborted = True
            self.control._abort_for(error)
            self.call_soon(self._fail_everything)

    def _fail_everything(self) -> None:
        self.transport.break_all(Breakdown("closed"))
        for operation in list(self._operations):
            if operation in operation.communicator.operations:
                operation.communicator.break_down(Breakdown("closed"))
            elif operation.task is not None:
                operation.task.cancel()

    async def _drain(self) -> None:
        while tasks := [each.task for each in self._operations if each.task is not None]:
            await asyncio.wait(tasks)
            await asyncio.sleep(0)  # They retire in a callback.

    async def _close(self, goodbye: "Work[None]") -> None:
        try:
            await goodbye
            try:
                await asyncio.wait_for(self._drain(), min(self.timeout, 1e9))
            except TimeoutError:
                self.abort(None)
                await self._drain()
            await self.transport.close()
            if self.control._unfinished([Kind.COLLECTIVE, Kind.SEND]):  # Left by a failure.
                self.control.abort()
            await self.control.aclose()
        finally:
            for operation in self._unreported:
                if not operation.error_was_seen:
                    _logger.warning("an operation failed after its call: %s", operation.error)
            for chore in self._chores - {asyncio.current_task()}:
                chore.cancel()
            del self._notices.listeners[self._topic]
            self._messenger = Messenger(self)  # Drops the messages that were never taken.
            self.conductor.leave()
            self.closed.finish()
