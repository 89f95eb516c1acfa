"""`torch.distributed` on aiocoll and on gloo, taking turns in one job.

aiocoll run -n 2 benchmarks/torch_against_gloo.py
python benchmarks/torch_against_gloo.py --two-hosts    # They are namespaces, so it needs root.
"""

import argparse
import inspect
import os
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aiocoll.torch  # noqa: F401
from aiocoll.torch._versions import CAN_SUBCLASS_BACKEND

KIB, MIB = 1 << 10, 1 << 20
SIZES = {
    "8 B": 8,
    "1 KiB": KIB,
    "32 KiB": 32 * KIB,
    "256 KiB": 256 * KIB,
    "1 MiB": MIB,
    "4 MiB": 4 * MIB,
    "16 MiB": 16 * MIB,
}
MODEL_WIDTHS = (64, 256, 1024)
LAYERS, BATCH = 4, 32
ROUNDS, SECONDS_PER_TURN = 7, 0.08


def slowest(seconds):
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def turn(step, count):
    """The mean and the median time of a step, each on the rank where it is greatest."""
    dist.barrier()
    times = []
    for _ in range(count):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return slowest(statistics.fmean(times)), slowest(statistics.median(times))


def compare(label, *steps):
    """gloo's calls now and then stall for milliseconds, so its median is far below its mean."""
    counts = [max(3, round(SECONDS_PER_TURN / turn(step, 5)[1])) for step in steps]
    rounds = [[turn(*pair) for pair in zip(steps, counts, strict=True)] for _ in range(ROUNDS)]
    ours, theirs = torch.tensor(rounds).median(dim=0).values * 1e6
    cells = (f"{a:10.1f} {b:10.1f} {b / a:6.1f}x" for a, b in zip(ours, theirs, strict=True))
    report(f"{label:28}", *cells)


def report(*cells):
    if dist.get_rank() == 0:
        print(*cells, sep="  ", flush=True)


def all_reduce_step(size, group):
    x = torch.zeros(size // 4)
    return lambda: dist.all_reduce(x, group=group)


def training_step(width, group):
    layers = [m for _ in range(LAYERS) for m in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(BATCH, width)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


class Finished(dist.Work):
    def wait(self, timeout=None):
        return True


class Idle(torch._C._distributed_c10d.Backend if CAN_SUBCLASS_BACKEND else dist.ProcessGroup):
    """A back end that does nothing, in the place where aiocoll's is on this torch."""

    work = Finished()

    def allreduce(self, tensors, opts):
        return self.work

    def setGroupName(self, name):
        pass

    setGroupDesc = setGroupName


def compare_with_idle():
    dist.Backend.register_backend("idle", lambda _, *place: Idle(*place[:2]), devices=["cpu"])
    ours, idle = (all_reduce_step(8, group) for group in (None, dist.new_group(backend="idle")))
    unwrapped = inspect.unwrap(vars(dist.ProcessGroup)["allreduce"])  # The wrapper is our cost.
    rounds = []
    for _ in range(3 * ROUNDS):
        seconds = turn(ours, 1000)[1]
        with mock.patch.object(dist.ProcessGroup, "allreduce", unwrapped):
            rounds.append([seconds, turn(idle, 1000)[1]])
    ours, idle = torch.tensor(rounds).median(dim=0).values * 1e6
    report(f"all_reduce, 8 B: {ours:.1f} µs, or {ours - idle:.1f} more than an idle back end\n")


def start_on_two_hosts():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support.hosts import Hosts

    cores = sorted(os.sched_getaffinity(0))
    program = [sys.executable, Path(__file__).resolve()]
    with Hosts(2) as hosts:
        job = {"MASTER_ADDR": hosts.ip(0), "MASTER_PORT": 29500, "WORLD_SIZE": 2}
        job |= {"GLOO_SOCKET_IFNAME": "net0", "AIOCOLL_SECRET": "benchmark"}
        ranks = [
            hosts.spawn(rank, "taskset", "-c", cores[rank % len(cores)], *program, RANK=rank, **job)
            for rank in (0, 1)
        ]
        sys.exit(any(rank.returncode for rank in hosts.finish(*ranks, deadline=600)))


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("aiocoll")
    compare_with_idle()
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    report(
        f"{dist.get_world_size()} ranks, microseconds".ljust(28),
        f"{'mean':^29}",
        "median".center(29),
    )
    report(" " * 28, *[f"{'aiocoll':>10} {'gloo':>10} {'ratio':>7}"] * 2)
    for label, size in SIZES.items():
        compare(f"all_reduce, {label}", *(all_reduce_step(size, group) for group in groups))
    for width in MODEL_WIDTHS:
        label = f"DDP step, {LAYERS * (width + 1) * width:,} weights"
        compare(label, *(training_step(width, group) for group in groups))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--two-hosts", action="store_true", help="start a rank on each")
    if parser.parse_args().two_hosts:
        start_on_two_hosts()
    else:
        main()
