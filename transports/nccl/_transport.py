"""When each operation of a group is launched, and on which communicator."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from aiocoll._core.native import DeviceCall
from aiocoll._cuda import arrays, choice, seam
from aiocoll._cuda.packing import Scratch
from aiocoll._cuda.seam import Stream
from aiocoll._device.communicators import Breakdown
from aiocoll._device.conductor import Place
from aiocoll._device.operation import Operation
from aiocoll._device.transfers import Even, Uneven

from ._communicator import NcclCommunicator
from ._lowering import Lowering
from ._order import Order, Slot
from ._unchecked import Backlog, Unchecked

if TYPE_CHECKING:
    from aiocoll._device.messages import Arrival
    from aiocoll._device.side import DeviceSide

_INSPECTION_SECONDS = 0.05


class Nccl:
    """Collectives share one communicator. Messages have one for each direction of each pair, so
    that those between live ranks outlast a third rank's failure."""

    def __init__(self, side: "DeviceSide") -> None:
        self._side = side
        self._order: Order = side.station.shared.setdefault(Order, Order())
        self._communicators: dict[str, NcclCommunicator] = {}
        self._introductions: dict[str, asyncio.Task[None]] = {}
        self._inspector: asyncio.Task[None] | None = None
        self._matched = self._communicator("collectives", range(side.size))
        self._unchecked: Unchecked | None = None
        self.ordered_stream: Stream = side.stream
        if not side.check:
            # Unchecked collectives have no place in the order, so the rest keep out of their way.
            self.ordered_stream = side.gpu.new_stream(urgent=True)
            backlog = side.station.shared.setdefault(Backlog, Backlog())
            communicator = self._communicator("unchecked", range(side.size))
            self._unchecked = Unchecked(side, communicator, backlog, self._hand_over)
        self.start = self._hand_over if self._unchecked is None else self._unchecked.start

    @functools.cached_property
    def _nccl(self) -> Any:
        return seam.nccl()

    def check(self) -> None:
        self._nccl  # noqa: B018

    def _communicator(self, name: str, members: Sequence[int]) -> NcclCommunicator:
        communicator = self._communicators.get(name)
        return communicator or self._communicators.setdefault(
            name, NcclCommunicator(self._side, name, members)
        )

    def communicator_between(self, source: int, target: int, number: int = 0) -> NcclCommunicator:
        return self._communicator(f"{source} to {target}", [source, target])

    # Collectives.

    def _hand_over(self, call: DeviceCall) -> Operation:
        side, unchecked = self._side, self._unchecked if call.name is None else None
        if call.owner is not None:  # Off the root, a scatter_v may yet bring a host array.
            self.check()
        operation = side.prepare(call, self.ordered_stream if unchecked is None else side.stream)
        operation.communicator = self._matched
        needs_match = unchecked is None or unchecked.enlist(operation)
        earlier = (
            operation.communicator.breakdown
        )  # Now: a later one may be an effect of this very call.
        if needs_match:
            call.submit()
        return side.hand_over(operation, self._collective(operation, unchecked, earlier))

    async def _collective(
        self, operation: Operation, unchecked: Unchecked | None, earlier: Breakdown | None
    ) -> None:
        side, handshake, communicator = self._side, operation.handshake, operation.communicator
        assert isinstance(communicator, NcclCommunicator)
        # Each takes its time after the last of its line has, and so is launched after it.
        line = (side, operation.call.name) if unchecked is None else ("unchecked",)
        with contextlib.ExitStack() as until_launch:
            deciding = until_launch.enter_context(side.station.join_line("deciding", *line))
            launching = until_launch.enter_context(side.station.join_line("launching", *line))
            if unchecked is not None:
                until_launch.enter_context(unchecked.waiting(operation))
            if earlier is not None and operation.call.owner is not None:
                raise earlier.error_for(handshake, communicator)
            if (transfer := await side.match(operation)) is None:
                return
            async with side.guarding(operation):
                if operation.call.is_submitted:
                    await self._take_turn(operation, communicator, deciding, until_launch)
                deciding.leave()
                await launching.reach()
                launch = await side.run(operation, lambda: self._launch(operation, transfer))
                until_launch.close()
                await side.finish(operation, launch)

    async def _take_turn(
        self,
        operation: Operation,
        communicator: NcclCommunicator,
        place: Place,
        held: contextlib.ExitStack,
    ) -> None:
        side = self._side
        if communicator.name not in self._introductions:
            task = self._introductions[communicator.name] = side.start_chore(
                self._introduce(communicator)
            )
            # The communicator may break first, and then nobody asks for its error.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(self._introductions[communicator.name])
        await place.reach()
        slot = held.enter_context(self._propose(operation))
        slot.decide(
            await side.control.all_reduce(slot.time, "max", **side.control_options(operation))
        )
        place.leave()
        await slot.is_first.wait()

    def _propose(self, operation: Operation) -> Slot:
        if self._inspector is None:
            self._inspector = self._side.start_chore(self._inspect())
        return self._order.propose(f"{self._side.identity} {operation.instance}")

    async def _introduce(self, communicator: NcclCommunicator) -> None:
        side = self._side
        own = [self._gpu_identity, self._nccl.get_unique_id().hex() if side.rank == 0 else None]
        told = await side.control.all_gather_object(own, name=f"introduce {communicator.name}")
        choice.require_own_gpus({rank: identity for rank, (identity, _) in enumerate(told)})
        communicator.unique_id = bytes.fromhex(told[0][1])

    @functools.cached_property
    def _gpu_identity(self) -> str:
        return choice.identity_for_nccl(self._side.gpu)

    def _launch(self, operation: Operation, transfer: Even | Uneven) -> None:
        targets = transfer.allocate(operation) if isinstance(transfer, Uneven) else {}
        with operation.launching() as scratch:
            lowering = Lowering(self._connect(operation), self._side.rank, self._side.size, scratch)
            if isinstance(transfer, Even):
                lowering.even(transfer)
            else:
                lowering.uneven(transfer.sends, targets, operation.call.overlaps)

    def _connect(self, operation: Operation) -> Any:
        communicator = operation.communicator
        assert isinstance(communicator, NcclCommunicator)
        if not operation.is_tracked:
            communicator.untracked_stream = operation.stream
        return communicator.connect()

    # Messages. The receiver proposes a time, and the sender, who has the id, decides.

    async def send(
        self, send: Operation, peer: int, number: int, pack: Callable[[Scratch], int], nbytes: int
    ) -> None:
        side, communicator = self._side, self.communicator_between(self._side.rank, peer)
        proposal, identity = await side.control.recv_object(peer, 2 * number)
        communicator.unique_id = communicator.unique_id or self._nccl.get_unique_id()

        def launch_send(scratch: Scratch) -> None:
            comm = self._connect(send)
            if nbytes:
                comm.send(pack(scratch), nbytes, self._nccl.NCCL_UINT8, 1, scratch.stream.ptr)

        choice.require_own_gpus({side.rank: self._gpu_identity, peer: identity})
        with self._propose(send) as slot:
            slot.decide(max(slot.time, proposal))
            await side.control.send_object(
                [slot.time, communicator.unique_id.hex()], peer, 2 * number + 1
            )
            await slot.is_first.wait()
            launch = await side.launch(send, launch_send)
        await side.finish(send, launch)

    async def fetch(self, arrival: "Arrival") -> None:
        side, peer, nbytes = self._side, arrival.peer, arrival.nbytes

        def receive(operation: Operation, target: Any) -> None:
            with operation.launching() as scratch:
                comm, room = self._connect(operation), scratch.room_for(target)
                if nbytes:
                    comm.recv(room, nbytes, self._nccl.NCCL_UINT8, 0, scratch.stream.ptr)
                scratch.unpack(target, room)

        def launch_receive() -> None:
            if arrival.taker is not None and arrival.taker.take_message():
                receive(arrival.taker, arrival.taker.call.target)
            else:
                arrival.buffer = arrays.new_bytes(side.gpu, arrival.stream, nbytes)
                receive(arrival, arrival.buffer)

        with self._propose(arrival) as slot:
            await side.control.send_object(
                [slot.time, self._gpu_identity], peer, 2 * arrival.number
            )
            decision, unique_id = await side.control.recv_object(peer, 2 * arrival.number + 1)
            self.communicator_between(peer, side.rank).unique_id = bytes.fromhex(unique_id)
            slot.decide(decision)
            await slot.is_first.wait()
            launch = await side.run(arrival, launch_receive)
        await side.finish(arrival, launch)

    # Failures, and the end.

    async def _inspect(self) -> None:
        while True:
            await asyncio.sleep(_INSPECTION_SECONDS)
            for communicator in list(self._communicators.values()):
                communicator.inspect()
            if self._unchecked is not None:
                self._unchecked.inspect()

    def has_called(self, instance: str) -> bool:
        return self._unchecked is None or self._unchecked.has_called(instance)

    def hear(self, peer: int, fields: dict[str, Any]) -> None:
        if "communicator" in fields:
            ends = fields["communicator"].split(" to ")
            communicator = (
                self.communicator_between(*map(int, ends))
                if ends[1:]
                else self._communicators.get(ends[0])
            )
            if communicator is not None:
                communicator.hear(Breakdown(*fields["breakdown"]))
        elif self._unchecked is not None:
            self._unchecked.hear_total(peer, fields["total"])

    def break_all(self, breakdown: Breakdown) -> None:
        for communicator in list(self._communicators.values()):
            communicator.break_down(breakdown)

    async def close(self) -> None:
        if self._unchecked is not None:
            self._unchecked.tell_total()
        communicators = sorted(
            self._communicators.values(), key=lambda communicator: communicator.name
        )  # As the peers do.
        for communicator in communicators:
            await communicator.wait_for_untracked()
        if self._inspector is not None:
            self._inspector.cancel()
        for communicator in communicators:
            await communicator.close()
