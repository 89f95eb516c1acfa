"""The device side of one group: its streams, and the programs of calls that need more than one."""

import functools
import os
import threading
import weakref
from typing import Any

from aiocoll._arrays import Descriptor, descriptor, torch_tensors
from aiocoll._core.call import Command
from aiocoll._core.native import Device, DeviceCall, Side
from aiocoll._cuda import arrays, choice, seam
from aiocoll._cuda.program import Program
from aiocoll._cuda.seam import Gpu, Stream
from aiocoll._device import staging, uneven
from aiocoll._optypes import Data
from aiocoll._world.options import Options
from aiocoll._world.routing import AUTOMATIC, Network
from aiocoll.transports.nccl import _lowering as lowering
from aiocoll.transports.nccl._binding import Binding

_devices = weakref.WeakKeyDictionary[Gpu, tuple[Binding, Device]]()
_lock = threading.Lock()


def _device_of(gpu: Gpu, network: Network) -> tuple[Binding, Device]:
    """All groups on a GPU share it, of whichever world."""
    with _lock:
        if gpu not in _devices:
            binding = Binding(seam.driver(), gpu.index)
            needs_events = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") != "1"
            pairing = network.tuning.pairing_milliseconds / 1000
            _devices[gpu] = binding, Device(binding.capsule, needs_events, pairing)
        return _devices[gpu]


class DeviceSide(Side):
    """It does not refer to its group, so that a group that is dropped still closes."""

    def __init__(self, network: Network, options: Options, rank: int, size: int) -> None:
        gpu = choice.gpu_for(options.device, network.local_rank)
        self._binding, device = _device_of(gpu, network)
        self._rank, self._size = rank, size
        stages = options.transport not in AUTOMATIC
        checks = options.check or stages
        stream = gpu.new_stream(urgent=True)
        # Unchecked collectives have no place in the order, so the rest keep out of their way.
        ordered_stream = stream if checks else gpu.new_stream(urgent=True)
        super().__init__(
            device,
            gpu,
            stream,
            ordered_stream,
            stages,
            checks,
            network.tuning.eager_bytes,
            str(network.world_id),
        )

    def identity(self) -> str:
        self.require_nccl()
        return choice.identity_for_nccl(self.gpu)

    def new_id(self) -> bytes:
        return self._binding.new_id()

    # The compiled core calls the rest, on the caller's thread.

    def require_nccl(self) -> None:
        if not self._binding.has_nccl:
            self._binding.add_nccl(seam.nccl())
        self.has_nccl = True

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
            return self.current_stream(None if array is None else array.owner)
        return self.gpu.as_stream(stream)

    def current_stream(self, owner: Any) -> Stream:
        return arrays.current_stream(self.gpu, owner)

    def setting(self, call: DeviceCall) -> Any:
        stream, in_torch = call.calc_stream, torch_tensors.is_tensor(call.owner)
        stream = self.gpu.for_any_thread(stream)
        return functools.partial(arrays.continuing, self.gpu, stream, in_torch=in_torch)

    def allocate(self, model: Descriptor, shape: tuple[int, ...], stream: Stream) -> Descriptor:
        as_tensor = torch_tensors.is_tensor(model.owner)
        return arrays.allocate(self.gpu, stream, shape, model.dtype, as_tensor=as_tensor)

    def buffer_like(self, model: Descriptor, stream: Stream) -> Descriptor:
        memory = self.gpu.allocate_bytes(model.nbytes, stream)
        return descriptor.at_address(
            memory.data.ptr, model.shape, None, model.dtype, memory, None, self.gpu.index
        )

    def new_program(self, stream: Stream) -> Program:
        return Program(self.gpu, self.gpu.for_any_thread(stream))

    def one_command(self, call: DeviceCall) -> tuple[Command, int] | None:
        return lowering.one_command(call, call.source, self._size)

    def message_command(self) -> Command:
        return lowering.send(0, 0, 0)

    def must_copy_input(self, call: DeviceCall) -> bool:
        return lowering.must_copy_input(call, self._rank)

    def lower(self, call: DeviceCall, program: Program) -> None:
        launch = lowering.Lowering(program, self._rank, self._size)
        (launch.dense if call.request.tree is None else launch.tree)(call)

    def steps_for(self, call: DeviceCall) -> list[staging.Step]:
        """Each makes one launch's program, when that launch is due."""
        if self.stages:
            return staging.steps_for(call, self._rank, self._size)
        assert call.op_type.data is Data.UNEVEN
        return [self._lower_uneven]

    def _lower_uneven(self, call: DeviceCall, program: Program) -> None:
        place = self._rank, self._size
        sources, targets = (
            uneven.sources_of(call, *place),
            uneven.targets_of(call, self.gpu, *place),
        )
        lowering.Lowering(program, *place).uneven(sources, targets, call.overlaps)
