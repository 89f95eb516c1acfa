"""aiocoll over TCP against Open MPI and gloo, on two hosts that are namespaces. Needs root.

    python benchmarks/across_hosts.py .venv-openmpi [--ranks-per-host 2] [--rate 1gbit]

This Python needs torch. Each library runs in a job of its own, in turn, and is timed as by
`aiocoll bench`. Each host has one core, or with --unbound all share them.
"""

import argparse
import asyncio
import atexit
import functools
import itertools
import json
import os
import shlex
import statistics
import sys
from pathlib import Path

import numpy as np

import aiocoll
from aiocoll._cli.bench import report, turns
from aiocoll._cli.bench.command import parse_sizes
from aiocoll._cli.bench.measure import measure
from aiocoll._cli.bench.operations import OPERATIONS
from aiocoll._cli.bench.teams import AiocollTeam, MpiTeam

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import MPI_ENVIRONMENT
from support.hosts import Hosts

SIZES = "8,256,4K,16K,50000,128K,400000,1M,3000000,16M,64M"


def with_aiocoll():
    world = aiocoll.init()
    return AiocollTeam(world), lambda op: functools.partial(OPERATIONS[op].aiocoll_loop, world)


def with_mpi():
    import mpi4py

    mpi4py.rc.thread_level = "single"
    from mpi4py import MPI

    async def loop(op, arrays, calls):
        OPERATIONS[op].mpi_loop(MPI.COMM_WORLD, arrays, calls)

    return MpiTeam(MPI.COMM_WORLD), lambda op: functools.partial(loop, op)


def with_gloo():
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)  # Or its threads may abort the process.

    class Team:
        rank, size = dist.get_rank(), dist.get_world_size()

        async def barrier(self):
            dist.barrier()

        async def keep_largest(self, values):
            dist.all_reduce(torch.from_numpy(values), dist.ReduceOp.MAX)

    async def loop(op, arrays, calls):
        x, out = torch.from_numpy(arrays.x), torch.from_numpy(arrays.out).view(-1)
        call = {
            "all_reduce": lambda _: dist.all_reduce(x),
            "broadcast": lambda root: dist.broadcast(x, root),
            "all_gather": lambda _: dist.all_gather_single(out, x),
        }[op]
        for root in itertools.islice(itertools.cycle(range(Team.size)), calls):
            arrays.write(0)
            call(root)
            arrays.read()

    return Team(), lambda op: functools.partial(loop, op)


# "aiocoll-mpi" is aiocoll under mpirun, which then uses its MPI link.
LIBRARIES = {"aiocoll": with_aiocoll, "openmpi": with_mpi, "gloo": with_gloo}
LIBRARIES["aiocoll-mpi"] = with_aiocoll


async def be_a_rank(team, contender_for, arguments):
    seconds = []
    for op, nbytes in itertools.product(arguments.ops.split(","), parse_sizes(arguments.sizes)):
        timed = team, [contender_for(op)], OPERATIONS[op], np.dtype("float32")
        measurement = await measure(*timed, nbytes, arguments.duration)
        assert measurement.correct
        seconds.append(measurement.aiocoll.seconds)
    if team.rank == 0:
        print(json.dumps(seconds))


def run_job(hosts, library, arguments):
    each, size = arguments.ranks_per_host, 2 * arguments.ranks_per_host
    script = [Path(__file__).resolve(), *sys.argv[1:], f"--as={library}"]
    cores = sorted(os.sched_getaffinity(0))

    def bound(host):
        return [] if arguments.unbound else ["taskset", "-c", str(cores[host % len(cores)])]

    if library.endswith("mpi"):
        agent, tools = hosts.folder / "agent", arguments.environment.resolve() / "bin"
        entering = shlex.join([*hosts.enter(1), *bound(1)])
        agent.write_text(f'#!/bin/sh\nshift\nexec {entering} sh -c "$*"\n')
        agent.chmod(0o700)
        options = f"--bind-to none --host {hosts.ip(0)}:{each},{hosts.ip(1)}:{each} --mca pml ob1"
        options += f" --mca btl self,sm,tcp --mca mpi_yield_when_idle {int(size > len(cores))}"
        launcher = [tools / "mpirun", "--prtemca", "plm_ssh_agent", agent, *options.split()]
        ranks = [hosts.spawn(0, *bound(0), *launcher, tools / "python", *script, **MPI_ENVIRONMENT)]
    else:
        job = {"MASTER_ADDR": hosts.ip(0), "MASTER_PORT": 29500, "WORLD_SIZE": size}
        job |= {"GLOO_SOCKET_IFNAME": "net0", "AIOCOLL_SECRET": "benchmark"}
        ranks = [
            hosts.spawn(
                rank // each, *bound(rank // each), sys.executable, *script, RANK=rank, **job
            )
            for rank in range(size)
        ]
    outputs = [rank.communicate(timeout=900) for rank in ranks]
    if any(rank.returncode for rank in ranks):
        sys.exit("".join(itertools.chain(*outputs)))
    return json.loads(outputs[0][0].splitlines()[-1])


def compare(arguments):
    libraries = arguments.libraries.split(",")
    jobs = [[] for _ in libraries]
    with Hosts(2) as hosts:
        if arguments.rate:
            hosts.limit_rate(arguments.rate)
        for index in turns.schedule(len(libraries), arguments.turns):
            jobs[index].append(run_job(hosts, libraries[index], arguments))
    ops, sizes = arguments.ops.split(","), parse_sizes(arguments.sizes)
    seconds = np.median(jobs, axis=1).T.reshape(len(ops), len(sizes), len(libraries))
    for op, table in zip(ops, seconds, strict=True):
        print(f"\n{op + ', µs':>16}" + "".join(f"{name:>12}" for name in libraries), " speed-ups")
        speedups = table[:, 1:] / table[:, :1]
        for nbytes, row, ratios in zip(sizes, table, speedups, strict=True):
            cells = [f"{each * 1e6:12.1f}" for each in row] + [f"{each:7.2f}" for each in ratios]
            print(f"{report.format_size(nbytes):>16}{''.join(cells)}")
        for name, ratios in zip(libraries[1:], speedups.T, strict=True):
            mean = statistics.geometric_mean(ratios)
            print(f"against {name}: geometric mean {mean:.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("environment", type=Path, help="one with aiocoll and Open MPI")
    parser.add_argument("--libraries", default="aiocoll,openmpi,gloo", help=", ".join(LIBRARIES))
    parser.add_argument("--ops", default="all_reduce,broadcast,all_gather")
    parser.add_argument("--sizes", default=SIZES)
    parser.add_argument("--ranks-per-host", type=int, default=1)
    parser.add_argument("--rate", help="of the link, as tc takes it")
    parser.add_argument("--unbound", action="store_true")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--duration", type=float, default=0.05, help="seconds for each size")
    parser.add_argument("--as", dest="library", choices=LIBRARIES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.library is None:
        compare(arguments)
    else:
        asyncio.run(be_a_rank(*LIBRARIES[arguments.library](), arguments))
