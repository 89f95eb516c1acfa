"""Device arrays through pinned host memory and the host's own operations.

It needs no NCCL, and lets ranks share a GPU.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiocoll._arrays import Descriptor, describe
from aiocoll._core.native import DeviceCall
from aiocoll._cuda.packing import Scratch
from aiocoll._device.communicators import Breakdown, Communicator
from aiocoll._device.operation import Operation
from aiocoll._device.transfers import Even, Uneven
from aiocoll._optypes import OP_TYPES

if TYPE_CHECKING:
    from aiocoll._device.messages import Arrival
    from aiocoll._device.side import DeviceSide

_BYTE = np.dtype(np.uint8)


class Staging:
    def __init__(self, side: "DeviceSide") -> None:
        self._side = side
        self.ordered_stream = side.stream
        # Without NCCL, each operation counts as a communicator of its own, and fails alone.
        self._communicators: weakref.WeakValueDictionary[str, Communicator] = (
            weakref.WeakValueDictionary()
        )
        self._early_news: dict[str, Breakdown] = {}

    def check(self) -> None:
        """It needs nothing that the side lacks."""

    def _communicator(self, name: str, members: Sequence[int]) -> Communicator:
        communicator = Communicator(self._side, name, members)
        communicator.breakdown = self._early_news.pop(name, None)
        return self._communicators.setdefault(
            name, communicator
        )  # A message to oneself has both ends here.

    def communicator_between(self, source: int, target: int, number: int) -> Communicator:
        return self._communicator(f"{source} to {target}, {number}", [source, target])

    def start(self, call: DeviceCall) -> Operation:
        operation = self._side.prepare(call, self._side.stream)
        operation.is_tracked = True  # Only an event says when pinned memory may be touched.
        call.submit()
        return self._side.hand_over(operation, self._collective(operation))

    async def _collective(self, operation: Operation) -> None:
        side = self._side
        # One may read what the last has written, so it waits for that one's upload.
        with side.station.join_line(side, operation.call.name) as place:
            if (transfer := await side.match(operation)) is None:
                return
            operation.communicator = self._communicator(operation.instance, range(side.size))
            async with side.guarding(operation):
                await place.reach()
                if isinstance(transfer, Even):
                    upload = await self._even(operation, transfer)
                else:
                    upload = await self._uneven(operation, transfer)
                launch = await side.run(operation, upload)
                place.leave()
                await side.finish(operation, launch)

    async def _download(self, operation: Operation, job: Callable[[Scratch], None]) -> None:
        await self._side.wait_for_device(await self._side.launch(operation, job))

    def _pinned_copy(self, operation: Operation, scratch: Scratch, array: Descriptor) -> Descriptor:
        pinned = self._pinned_like(operation, array)
        scratch.copy(pinned.address, scratch.packed(array), array.nbytes)
        return pinned

    def _pinned_like(self, operation: Operation, array: Descriptor) -> Descriptor:
        pinned = describe(operation.gpu.allocate_pinned(array.shape, array.dtype))
        operation.kept.append(pinned)
        return pinned

    async def _even(self, operation: Operation, call: Even) -> Callable[[], None]:
        op_type, source, target, op, root = call
        host: dict[str, Descriptor | None] = {"x": None, "out": None}

        def download(scratch: Scratch) -> None:
            if source is not None and (op_type != "broadcast" or target is None):
                host["x"] = self._pinned_copy(operation, scratch, source)
            elif source is not None:
                host["x"] = self._pinned_like(operation, source)
            if target is not None:
                host["out"] = (
                    host["x"] if target is source else self._pinned_like(operation, target)
                )

        await self._download(operation, download)
        arguments: list[Any] = [host["x"], *([root] if root >= 0 else [])]
        options = self._side.control_options(operation)
        if OP_TYPES[op_type].reduces:
            arguments.append(op)
        if host["out"] not in (None, host["x"]):
            options["out"] = host["out"]
        await getattr(self._side.control, op_type)(*arguments, **options)

        def upload() -> None:
            with operation.launching() as scratch:
                if target is not None and host["out"] is not None:
                    scratch.fill(target, host["out"])

        return upload

    async def _uneven(self, operation: Operation, transfer: Uneven) -> Callable[[], None]:
        parts = [np.empty(0, _BYTE)] * self._side.size

        def download(scratch: Scratch) -> None:
            copies: dict[int, Descriptor] = {}  # One array may go to many.
            for peer, array in transfer.sends.items():
                if id(array) not in copies:
                    copies[id(array)] = self._pinned_copy(operation, scratch, array)
                parts[peer] = copies[id(array)].to_numpy().reshape(-1).view(_BYTE)

        await self._download(operation, download)
        options = self._side.control_options(operation)
        arrived = await self._side.control.all_to_all_v(parts, **options)

        def upload() -> None:
            targets = transfer.allocate(operation)
            with operation.launching() as scratch:
                for peer, target in targets.items():
                    pinned = self._pinned_like(operation, describe(arrived[peer]))
                    pinned.to_numpy()[:] = arrived[peer]
                    scratch.fill(target, pinned)

        return upload

    async def send(
        self, send: Operation, peer: int, number: int, pack: Callable[[Scratch], int], nbytes: int
    ) -> None:
        pinned = await self._allocate(nbytes)
        send.is_tracked = True
        send.kept.append(pinned)
        await self._download(
            send, lambda scratch: scratch.copy(pinned.address, pack(scratch), nbytes)
        )
        await self._side.control.send(pinned, peer, 2 * number)
        send.kept.clear()
        send.finish()

    async def fetch(self, arrival: "Arrival") -> None:
        pinned = await self._allocate(arrival.nbytes)
        await self._side.control.recv(pinned, arrival.peer, 2 * arrival.number)
        arrival.buffer = pinned
        arrival.finish()

    async def _allocate(self, nbytes: int) -> Descriptor:
        side = self._side
        pinned: Descriptor = await side.station.launcher.run(
            lambda: describe(side.gpu.allocate_pinned([nbytes], _BYTE))
        )
        return pinned

    def has_called(self, instance: str) -> bool:
        return True

    def hear(self, peer: int, fields: dict[str, Any]) -> None:
        name, breakdown = fields["communicator"], Breakdown(*fields["breakdown"])
        if (communicator := self._communicators.get(name)) is not None:
            communicator.hear(breakdown)
        else:
            self._early_news[name] = breakdown

    def break_all(self, _breakdown: object) -> None:
        """It has no communicators but those of its operations."""

    async def close(self) -> None:
        """It holds nothing."""
