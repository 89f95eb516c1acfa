"""all_reduce on GPUs: aiocoll against raw NCCL, and against torch.distributed if it has CUDA.

    aiocoll run -n 2 benchmarks/gpu.py [BYTES ...]

Each figure is the median over interleaved rounds of the time for a batch of calls and one
synchronization, divided by the calls. Ranks that share a GPU take turns on it, and then the
figures say little.
"""

import asyncio
import contextlib
import importlib.util
import statistics
import sys
import tempfile
import time

import cupy
from cupy.cuda import nccl

import aiocoll

SIZES = [8, 1 << 10, 1 << 15, 1 << 20, 1 << 24, 1 << 26]
ROUNDS, CALLS = 7, 10


@contextlib.contextmanager
def raw_nccl(world):
    unique_id = world.broadcast_object(nccl.get_unique_id() if world.rank == 0 else None, 0).wait()
    comm = nccl.NcclCommunicator(world.size, unique_id, world.rank)
    yield lambda x: comm.allReduce(
        x.data.ptr, x.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0
    )
    comm.destroy()


@contextlib.contextmanager
def torch_nccl(world):
    if importlib.util.find_spec("torch") is None:
        yield None
        return
    import torch.distributed

    if not torch.cuda.is_available():
        yield None
        return
    torch.cuda.set_device(world.device.id)
    with tempfile.TemporaryDirectory() as own:
        store = f"file://{world.broadcast_object(own, 0).wait()}/store"
        torch.distributed.init_process_group("nccl", store, rank=world.rank, world_size=world.size)
        tensors = {}

        def all_reduce(x):
            if x.size not in tensors:
                tensors[x.size] = torch.zeros(x.size, device="cuda")
            torch.distributed.all_reduce(tensors[x.size])

        yield all_reduce
        torch.distributed.destroy_process_group()
        world.barrier()


def awaiting(runner, group):
    async def all_reduce(x):
        await group.all_reduce(x, sync_op=False)

    return lambda x: runner.run(all_reduce(x))


def microseconds(world, call, x):
    world.barrier()
    started = time.perf_counter()
    for _ in range(CALLS):
        call(x)
    cupy.cuda.Device().synchronize()
    return (time.perf_counter() - started) / CALLS * 1e6


def main(sizes):
    with contextlib.ExitStack() as stack:
        world = stack.enter_context(aiocoll.init("nccl"))
        unchecked = stack.enter_context(aiocoll.init("nccl", check=False))
        world.device.use()
        cases = {
            "raw NCCL": stack.enter_context(raw_nccl(world)),
            "torch": stack.enter_context(torch_nccl(world)),
            "unchecked": lambda x: unchecked.all_reduce(x, use_calc_stream=True),
            "checked": lambda x: world.all_reduce(x, use_calc_stream=True),
            "awaited": awaiting(stack.enter_context(asyncio.Runner()), world),
        }
        cases = {label: call for label, call in cases.items() if call is not None}
        lines = ["µs a call".rjust(12) + "".join(label.rjust(12) for label in cases)]
        for size in sizes:
            x = cupy.zeros(max(1, size // 4), "float32")
            rounds = [
                [microseconds(world, call, x) for call in cases.values()] for _ in range(ROUNDS)
            ]
            medians = (statistics.median(column) for column in zip(*rounds, strict=True))
            lines.append(f"{size:10} B" + "".join(f"{median:12.1f}" for median in medians))
        if world.rank == 0:
            print(*lines, sep="\n")


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or SIZES)
