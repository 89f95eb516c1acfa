"""The host time that aiocoll adds to an NCCL call. It needs no GPU: CuPy's place is taken by a
binding that does nothing, and whose events have always happened.

    aiocoll run -n 2 benchmarks/device_overhead.py [ROUNDS]
"""

import asyncio
import statistics
import sys
import time
from types import ModuleType, SimpleNamespace

import numpy as np

import aiocoll

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 31


class Inert:
    """A stream, an event or a communicator."""

    ptr, device_id = 16, -1

    def __init__(self, *arguments, **options): ...
    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream): ...
    def is_capturing(self): ...
    def use(self, *arguments): ...

    record = wait_event = check_async_error = destroy = use


class Array:
    shape, strides, dtype = (1024,), (4,), np.dtype("float32")

    def __init__(self, device):
        self.data = SimpleNamespace(ptr=1 << 40, device_id=device)


def install_binding(device):
    cupy, nccl, stream = ModuleType("cupy"), ModuleType("cupy.cuda.nccl"), Inert()
    runtime = SimpleNamespace(
        getDevice=lambda: device,
        getDeviceCount=lambda: 1024,
        deviceGetPCIBusId=str,
        eventQuery=lambda pointer: 0,
    )
    cupy.ndarray = Array
    cupy.cuda = SimpleNamespace(runtime=runtime, get_current_stream=lambda device_id: stream)
    cupy.cuda.Device = cupy.cuda.Stream = cupy.cuda.Event = nccl.NcclCommunicator = Inert
    nccl.available, nccl.get_unique_id = True, lambda: bytes(128)
    nccl.NCCL_UINT8, nccl.NCCL_FLOAT32, nccl.NCCL_SUM = 1, 7, 0
    sys.modules.update({"cupy": cupy, "cupy.cuda.nccl": nccl})


async def main(checked):
    install_binding(checked.local_rank)
    x, comm, stream = Array(checked.local_rank), Inert(), Inert()

    async def bare(calls):
        for _ in range(calls):
            comm.allReduce(x.data.ptr, x.data.ptr, 1024, 7, 0, stream.ptr)

    def called(group):
        async def repeat(calls):
            for _ in range(calls):
                group.all_reduce(x, use_calc_stream=True)

        return repeat

    def awaited(group):
        async def repeat(calls):
            for _ in range(calls):
                await group.all_reduce(x)

        return repeat

    async with await aiocoll.init_async(check=False) as unchecked:
        cases = {
            "the binding alone": (bare, 2000),
            "check=False, use_calc_stream=True": (called(unchecked), 2000),
            "check=False, awaited": (awaited(unchecked), 20),
            "check=True, use_calc_stream=True": (called(checked), 20),
            "check=True, awaited": (awaited(checked), 20),
        }
        times = {label: [] for label in cases}
        for _ in range(ROUNDS):
            for label, (repeat, calls) in cases.items():
                await asyncio.sleep(0.002)
                await checked.barrier()
                started = time.perf_counter()
                await repeat(calls)
                times[label].append((time.perf_counter() - started) / calls * 1e6)
    if checked.rank == 0:
        for label, samples in times.items():
            print(f"{label:36} {statistics.median(samples):8.2f} µs a call")


if __name__ == "__main__":
    aiocoll.run(main)
