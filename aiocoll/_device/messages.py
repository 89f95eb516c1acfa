"""Sends and receives of device arrays.

The engine matches a ticket in place of the array, which gives tags, any-source receives, order and
withdrawal as on the host. The data follows once a receive has the ticket. It lands in a buffer that
outlives a withdrawn receive, unless the receive is synchronous, and so cannot be withdrawn.
"""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiocoll._arrays import Descriptor
from aiocoll._core.native import DeviceCall, Future
from aiocoll._cuda import arrays
from aiocoll._cuda.packing import Scratch
from aiocoll._cuda.seam import Stream
from aiocoll._device.operation import Operation

if TYPE_CHECKING:
    from aiocoll._device.side import DeviceSide, Transport

_EAGER_SENDS = 128


class Arrival(Operation):
    """The data of one ticket, on its way into a buffer."""

    peer: int
    number: int
    nbytes: int
    buffer: Descriptor | None = None  # Device or pinned memory. None if `taker` has it.
    taker: "Receive | None" = None


class Receive(Operation):
    _forget_arrival: Callable[[], object] | None = None

    def take_message(self) -> bool:
        """Consume the message, unless this has been withdrawn."""
        with self.lock:
            if not self.consumed and not self.handshake.cancelled():
                self.consumed = True
                self.handshake.consume()
                if self._forget_arrival is not None:
                    self._forget_arrival()
            return self.consumed

    def consume(self) -> None:
        if self.failure() is None:
            self.take_message()

    def withdraw(self) -> bool:
        with self.lock:
            if self.consumed or not self.handshake.cancel():
                return False
            if self.is_tracked:  # A copy into `out` may be under way, and must not come later.
                self.order_before(self.calc_stream)
                self.order_before(self.current_stream())
            error = asyncio.CancelledError(f"{self.handshake.call()} was withdrawn")
            self.finish(error=error)
            self.error = error  # Even if it had finished.
        return True


class SendReceive(Operation):
    """Both halves of a sendrecv. Either's failure ends it."""

    def __init__(self, halves: list[Operation], result: Any) -> None:
        super().__init__(halves[0].call, halves[0].stream, internal=True)
        self.value, self._halves = result, halves
        for half in halves:
            half.launched.when_done(functools.partial(self._follow, half))

    def _follow(self, half: Operation) -> None:
        if half.is_tracked:  # Or else it may never end, and would hold this in a cycle.
            half.when_done(self._review)
        self._review()

    def _review(self) -> None:
        if errors := [half.error for half in self._halves if half.error is not None]:
            for half in self._halves[1:]:  # The send has a copy.
                half.release_arrays()
            if self.finish(error=errors[0]):
                self._halves[0].withdraw()
        elif all(half.is_done for half in self._halves):
            self.finish()
        elif all(half.launched.is_done for half in self._halves):
            self.launched.finish()

    def track(self) -> None:
        for half in self._halves:
            if half.launched.is_done:
                half.track()
                self._follow(half)

    def failure(self) -> BaseException | None:
        failures = [half.failure() for half in self._halves]
        return self.error or next((error for error in failures if error is not None), None)

    def order_before(self, stream: Stream) -> None:
        for half in self._halves:
            if half.launched.is_done:
                half.order_before(stream)

    def consume(self) -> None:
        if self.failure() is None:
            self._halves[0].consume()
            self.consumed = True

    def withdraw(self) -> bool:
        if withdrawn := self._halves[0].withdraw():
            self._review()
            self.error = self._halves[0].error  # Even if it had finished.
        return withdrawn


class Messenger:
    def __init__(self, side: "DeviceSide") -> None:
        self._side = side
        self._numbers = itertools.count()
        self._eager: set[Operation] = set()
        self._arrivals: dict[tuple[int, int], Arrival] = {}

    def start(self, receive: DeviceCall | None, send: DeviceCall | None) -> list[Operation]:
        """The receive, if there is one, comes first in the list."""
        side = self._side
        side.transport.check()
        # The send first, so that its input is copied before `out` is written.
        halves = [] if send is None else [self._start_send(send, in_pair=receive is not None)]
        if receive is not None:
            operation = Receive(receive, side.transport.ordered_stream)
            operation.follow_calculation()
            receive.submit()
            side.spawn(operation, self._receive(operation))
            halves.insert(0, operation)
        return halves

    def _transport_to(self, peer: int) -> "Transport":
        # NCCL would need both halves of a message to oneself in one call.
        return self._side.staging if peer == self._side.rank else self._side.transport

    def _start_send(self, call: DeviceCall, *, in_pair: bool) -> Operation:
        side, source, peer = self._side, call.source, call.peer
        assert source is not None
        transport, stream = self._transport_to(peer), side.transport.ordered_stream
        number = call.ticket[0] = next(self._numbers)
        communicator = transport.communicator_between(side.rank, peer, number)
        send = carrier = Operation(call, stream)
        if in_pair:  # The receive may overwrite the input, or end the Work while the send goes on.
            source = self._snapshot(source, call.stream)
            send.kept.append(source)
        send.follow_calculation()
        copier = None
        if self._may_be_eager(send, source.nbytes) and communicator.breakdown is None:
            # The user's operation only makes a copy, which another sends, on the same stream.
            copier, carrier = send, Operation(call, stream, internal=True)
            original, source = source, arrays.new_bytes(side.gpu, stream, source.nbytes)
            carrier.kept.append(source)
            side.spawn(copier, self._copy(copier, original, source))
            self._eager.add(carrier)
            carrier.when_done(lambda: self._eager.discard(carrier))
        carrier.communicator, carrier.instance = communicator, f"message {side.rank} {number}"

        def pack(scratch: Scratch) -> int:
            if copier is not None and copier.error is not None:
                raise copier.error
            return scratch.packed(source)

        async def carry() -> None:
            await call.handshake
            _extend_deadline(carrier)
            async with side.guarding(carrier):
                await transport.send(carrier, peer, number, pack, source.nbytes)

        call.submit()
        side.spawn(carrier, carry())
        return send

    def _may_be_eager(self, send: Operation, nbytes: int) -> bool:
        return (
            nbytes <= self._side.eager_bytes
            and len(self._eager) < _EAGER_SENDS
            and not send.on_calc_stream
            and send.deadline == float("inf")
            and self._side.is_present(send.call.peer)
        )

    def _snapshot(self, source: Descriptor, stream: Stream) -> Descriptor:
        gpu = self._side.gpu
        copy = arrays.new_bytes(gpu, stream, source.nbytes)
        with gpu.using(stream):
            Scratch(gpu, stream).pack(source, copy.address)
        return copy

    async def _copy(self, copier: Operation, source: Descriptor, copy: Descriptor) -> None:
        async with self._side.guarding(copier):
            launch = await self._side.launch(
                copier, lambda scratch: scratch.pack(source, copy.address)
            )
            await self._side.finish(copier, launch)

    async def _receive(self, receive: Receive) -> None:
        side, ticket, matched = self._side, receive.handshake, Future()
        ticket.follow(matched.finish)
        await matched
        with receive.lock:
            if receive.is_done:  # Withdrawn.
                receive.recycle_events()
                return
            if (error := ticket.evaluate()) is not None:
                raise error
            source = ticket.source()
            assert source is not None
            key = (source, int(receive.call.ticket[0]))
            receive._forget_arrival = lambda: self._arrivals.pop(key, None)
        if (arrival := self._arrivals.get(key)) is None:
            arrival = self._arrivals[key] = self._fetch(receive, *key)
        if not arrival.is_done or arrival.error is not None:  # Or else no peer can spoil it.
            receive.communicator = arrival.communicator
        receive.instance = arrival.instance
        _extend_deadline(receive)
        try:
            async with side.guarding(receive):
                await self._deliver(arrival, receive)
        except BaseException:
            receive.take_message()  # The message is lost, and must not hold up those behind it.
            raise

    def _fetch(self, receive: Receive, peer: int, number: int) -> Arrival:
        side, target, transport = self._side, receive.call.target, self._transport_to(peer)
        assert target is not None
        arrival = Arrival(receive.call, side.transport.ordered_stream, internal=True)
        arrival.peer, arrival.number, arrival.nbytes = peer, number, target.nbytes
        arrival.communicator = transport.communicator_between(peer, side.rank, number)
        arrival.instance, arrival.deadline = f"message {peer} {number}", float("inf")
        arrival.error_was_seen = True  # Its receive reports it.
        arrival.taker = receive if receive.handshake.is_sync() else None

        async def fetch() -> None:
            async with side.guarding(arrival):
                await transport.fetch(arrival)

        side.spawn(arrival, fetch())
        return arrival

    async def _deliver(self, arrival: Arrival, receive: Receive) -> None:
        await arrival.launched
        if arrival.error is not None:
            raise arrival.error
        if arrival.buffer is None:
            await self._side.finish(receive, receive.watch())
            return
        target, buffer = receive.call.target, arrival.buffer
        assert target is not None

        def copy_out() -> None:
            with receive.lock:
                if receive.is_done:
                    return
                receive.is_tracked = True  # The buffer must outlive the copy.
                receive.kept.append(buffer)
                with receive.launching() as scratch:
                    arrival.order_before(receive.stream)
                    scratch.fill(target, buffer)

        await self._side.finish(receive, await self._side.run(receive, copy_out))


def _extend_deadline(operation: Operation) -> None:
    operation.deadline = max(
        operation.deadline, time.monotonic() + operation.communicator.least_seconds
    )
