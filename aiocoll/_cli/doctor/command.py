"""`aiocoll doctor`: what this environment offers, whether a job works in it, and what to mend."""

import argparse
import os
import re
import socket
import sys
from collections import defaultdict
from typing import Any

import numpy as np

from aiocoll._cli.arguments import Subparsers, own_launcher, seconds
from aiocoll._cli.doctor import addresses, mpi
from aiocoll._cli.doctor.probes import PYTHON, Result, probe
from aiocoll._cli.doctor.report import Report, ranges
from aiocoll._cli.text import counted
from aiocoll._core.native import select_kernels
from aiocoll._errors import CommandError
from aiocoll._launch.mpirun import open_mpi_options
from aiocoll._world.launchers import AIOCOLL_RUN, BY_VARIABLES, SRUN, TORCHRUN, Launcher
from aiocoll._world.options import Options
from aiocoll._world.routing import AUTOMATIC, find_transport

_LONGEST_TIMEOUT = 86400.0
_PROBES_OF_RANK_0 = 4  # The other ranks wait for it in the last of them.
_RANKS_SHOWN = 4
_FIXES = {
    AIOCOLL_RUN: "check the limits of ulimit -a and the free memory, or allow more with --timeout",
    SRUN: "give srun the --mpi= option that your MPI speaks, such as pmix for Open MPI or pmi2 for "
    "MPICH; srun --mpi=list shows the choices",
    TORCHRUN: f"run this on every node. Between nodes, {addresses.ADVICE}",
    BY_VARIABLES: "run this on every rank, or unset WORLD_SIZE if there is no job. Between hosts, "
    + addresses.ADVICE,
}
_MEND_MPI = "mend MPI until its launcher can run python -m mpi4py.bench helloworld"
_GET_CUPY = "pip install 'aiocoll[cuda12]' or 'aiocoll[cuda13]', whichever fits the driver"


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check the installation, and say how to fix it",
        description="Show the launcher, MPI, CUDA, NCCL and cores that a job would get, run a "
        "small all_reduce, and give the fix for each problem. The exit code is 1 if there is one.",
        epilog="Under a launcher it checks that job, as in: srun -N 2 aiocoll doctor",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long each check may take (default: %(default)g)",
    )
    ends = parser.add_mutually_exclusive_group()
    ends.add_argument(
        "--address",
        metavar="HOST:PORT",
        help="only test whether this host reaches that address, and has the same AIOCOLL_SECRET",
    )
    ends.add_argument(
        "--listen",
        metavar="HOST:PORT",
        help="only answer one --address from another host, within the timeout",
    )
    parser.set_defaults(execute=execute)


def installed_version() -> str:
    from importlib import metadata  # Slow to import, and every launch passes through this module.

    try:
        return metadata.version("aiocoll")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def execute(arguments: argparse.Namespace) -> int:
    timeout, launcher = arguments.timeout, own_launcher()
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        raise CommandError(f"--timeout must be above 0, and at most {_LONGEST_TIMEOUT:g}")
    is_for_address = (arguments.address, arguments.listen) != (None, None)
    if launcher is not None and launcher.rank != 0 and not is_for_address:
        if launcher.job is None:  # In step with rank 0, since an abort in MPI_Init may end it.
            probe("library", timeout)
        probe("job", timeout * _PROBES_OF_RANK_0)
        return 0  # A failure here would make mpirun end rank 0 before its report.

    report = Report()
    versions = f"Python {sys.version.split()[0]}, NumPy {np.__version__}"
    report.fact("aiocoll", f"{installed_version()}, {versions}, on {socket.gethostname()}")
    if (mistake := _mistake_in_settings()) is not None:
        report.problem(
            f"an AIOCOLL_ variable keeps every job from starting\n{mistake}",
            "correct it, or unset it",
        )
    elif arguments.address is not None:
        addresses.examine(report, arguments.address, timeout)
    elif arguments.listen is not None:
        addresses.answer(report, arguments.listen, timeout)
    elif launcher is None:
        _examine_host(report, timeout)
    else:
        _examine_job(report, launcher, timeout)
    return report.conclude()


def _mistake_in_settings() -> str | None:
    try:
        if (transport := Options().transport) not in AUTOMATIC:
            find_transport(transport)
    except ValueError as error:
        return str(error)
    return None


def _examine_host(report: Report, timeout: float) -> None:
    mpirun = mpi.users_mpirun(timeout)
    report.fact("launcher", f"aiocoll run; {'no mpirun' if mpirun is None else f'or {mpirun}'}")
    found = probe("mpi", timeout)
    library = mpi.examine_library(report, found, None if mpirun is None else mpirun.path)
    mpi.examine_thread_level(report, found, "unknown")
    has_nccl = _examine_hardware(report, timeout)
    cores, all_cores = os.sched_getaffinity(0), os.cpu_count()
    binding = "not bound" if len(cores) == all_cores else "bound"
    report.fact("cores", f"{binding}: {ranges(cores)}, of {counted(all_cores or 0, 'core')}")

    chosen = os.environ.get("AIOCOLL_TRANSPORT") or "auto"
    if chosen == "auto":
        between = "tcp" if library is None else "mpi or tcp"
        devices = ", nccl for device arrays" if has_nccl else ""
        report.fact("transport", f"shm within a host, {between} between hosts{devices}")
    else:
        report.fact("transport", f"{chosen}, because AIOCOLL_TRANSPORT is set")
    addresses.list_interfaces(report)
    if chosen != "mpi":
        _judge(report, AIOCOLL_RUN, probe("job", timeout, [*PYTHON, "aiocoll", "run", "-n2", "-m"]))
    if library is not None and mpirun is not None:
        if mpi.check_pairing(report, str(mpirun), mpirun.family, library) and library.starts:
            options = open_mpi_options() if mpirun.family == "Open MPI" else []
            # Through MPI itself, as between hosts.
            transport = f"AIOCOLL_TRANSPORT={'mpi' if chosen == 'auto' else chosen}"
            command = [mpirun.path, *options, "-n", "2", "env", transport, *PYTHON]
            _judge(report, "mpirun", probe("job", timeout, command))
    elif chosen == "mpi":
        report.problem("the mpi transport needs MPI and its mpirun", "unset AIOCOLL_TRANSPORT")


def _examine_job(report: Report, launcher: Launcher, timeout: float) -> None:
    size = "" if launcher.size is None else f", {counted(launcher.size, 'rank')}"
    report.fact("launcher", f"{launcher.name}{size}")
    needs_mpi = launcher.job is None and launcher.can_start_mpi
    if needs_mpi:  # Said first: an abort has the launcher kill every process, this one too.
        fix = _FIXES.get(launcher.name, _MEND_MPI)
        report.fact("if cut short", f"by an abort in MPI_Init: {fix}")
    # Only the job's own probe may start MPI: a launcher lets each rank do so once.
    found = probe("library", timeout)
    library = mpi.examine_library(report, found, launcher.name if needs_mpi else None)
    _examine_hardware(report, timeout)
    job = probe("job", timeout)
    family = mpi.family_of_launcher(launcher.name)
    is_explained = needs_mpi and not (
        library and mpi.check_pairing(report, launcher.name, family, library)
    )
    why_unknown = "unknown" if needs_mpi else "none: this job does not start MPI"
    mpi.examine_thread_level(report, job, why_unknown)
    if ranks := job.facts.get("ranks"):
        _examine_binding(report, ranks)
        hosts = counted(len({rank["host"] for rank in ranks}), "host")
        report.fact("transport", f"{_transports(ranks)}, on {hosts}")
        if ips := list(dict.fromkeys(filter(None, (rank["address"] for rank in ranks)))):
            report.fact(
                "addresses", ", ".join(ips[:_RANKS_SHOWN] + ["..."] * (len(ips) > _RANKS_SHOWN))
            )
    _judge(report, launcher.name, job, is_explained=is_explained)


def _examine_hardware(report: Report, timeout: float) -> bool:
    """Whether there is a GPU, and NCCL for it."""
    found = probe("cuda", timeout)
    facts = found.facts
    if "no_cupy" in facts:
        report.fact("CUDA", "none: CuPy is not installed" if facts["is_absent"] else "broken")
        report.fact("NCCL", "none")
        if not facts["is_absent"]:
            report.problem(
                f"CuPy cannot be imported\n{facts['no_cupy']}", f"reinstall it: {_GET_CUPY}"
            )
        elif os.path.exists("/dev/nvidiactl"):
            report.note("this host has a GPU driver, but device arrays need CuPy", _GET_CUPY)
    else:
        gpus = counted(facts["gpus"], "GPU") if "gpus" in facts else "no GPU"
        report.fact("CUDA", f"CuPy {facts['cupy']}, {gpus}" if "cupy" in facts else "broken")
        report.fact("NCCL", _nccl_version(facts["nccl"]) if "nccl" in facts else "none")
    if found.failure is not None:
        report.problem(
            f"asking CuPy about CUDA and NCCL {found.failure}",
            "check the driver with nvidia-smi, and install the one CuPy that fits it",
        )
    if "no_gpu" in facts:
        report.note(facts["no_gpu"], "run where there is a GPU, or use host arrays")
    if "no_nccl" in facts:
        wheel = f"nvidia-nccl-cu{facts['cuda_major']}"
        (report.problem if "gpus" in facts else report.note)(
            "CuPy did not find libnccl, which the nccl transport needs",
            f"pip install {wheel}, or add the directory of libnccl.so.2 to LD_LIBRARY_PATH. With "
            'transport="shm" or "mpi", device arrays go through the host and need no NCCL',
        )
    report.fact("vectors", str(select_kernels()))
    return "gpus" in facts and "nccl" in facts


def _nccl_version(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def _examine_binding(report: Report, ranks: list[dict[str, Any]]) -> None:
    shown = [f"rank {number}: {ranges(rank['cores'])}" for number, rank in enumerate(ranks)]
    report.fact("cores", "; ".join(shown[:_RANKS_SHOWN] + ["..."] * (len(shown) > _RANKS_SHOWN)))
    by_host = defaultdict(list)
    for rank in ranks:
        by_host[rank["host"]].append(rank["cores"])
    for host, bindings in by_host.items():
        if len(bindings) > len(cores := set().union(*bindings)):
            report.note(
                f"{len(bindings)} ranks share {counted(len(cores), 'core')} on {host}, and will "
                "be slow",
                "start fewer ranks there, or give them more cores",
            )
            return
    if len(ranks) > 1 and all(len(rank["cores"]) == 1 for rank in ranks):
        report.note(
            "each rank is bound to one core, so its transfers take turns with its computing",
            "if there are cores to spare, give each rank more: mpirun --bind-to none, or "
            "srun --cpus-per-task 2",
        )


def _transports(ranks: list[dict[str, Any]]) -> str:
    return " and ".join(sorted({name for rank in ranks for name in rank["transports"]})) or "none"


def _judge(report: Report, launcher: str, job: Result, *, is_explained: bool = False) -> None:
    """`is_explained`: a problem that has been reported already would make this job fail."""
    ranks = job.facts.get("ranks")
    if ranks and job.failure is None and all(rank["correct"] for rank in ranks):
        size = counted(len(ranks), "rank")
        report.fact("all_reduce", f"ok under {launcher}: {size}, transport {_transports(ranks)}")
        return
    report.fact("all_reduce", f"FAILED under {launcher}")
    if is_explained:
        return
    fix = _FIXES.get(launcher, _MEND_MPI)
    if "error" in job.facts:
        trouble = f"failed: {job.facts['error']}"
        if variable := re.match(r"AIOCOLL_[A-Z_]+", job.facts["error"]):
            fix = f"correct or unset {variable[0]}"
    elif job.failure is not None:
        trouble = job.failure
    else:
        trouble = "gave a wrong answer" if ranks else "did not run"
        fix = "reinstall aiocoll. If that does not help, it is a bug: report it with this output"
    report.problem(f"a small job under {launcher} {trouble}", fix)
