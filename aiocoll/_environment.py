"""What the environment says: the launcher, this host, and the user's settings."""

import functools
import os
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

DEFAULT_GRACE = 3.0
_DEFAULT_WARN_AFTER = 30.0

AIOCOLL_RUN = "aiocoll run"
SRUN = "srun"
TORCHRUN = "torchrun"
_OPEN_MPI = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_HYDRA = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
# Run ids are "none" by default, so it takes the port to tell one job from another.
_TORCHRUN_JOB = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
MPIRUN_VARIABLES = (*_OPEN_MPI, *_HYDRA, _TORCHRUN_JOB[0])  # `aiocoll run` hides these.

# Innermost first: any launcher may start torchrun, `aiocoll run` hides an mpirun or torchrun that
# started it, and srun starts mpirun's daemons.
_LAUNCHERS = (
    (TORCHRUN, ("RANK", "WORLD_SIZE", *_TORCHRUN_JOB)),
    ("Open MPI's mpirun", _OPEN_MPI),
    ("MPICH's mpiexec", _HYDRA),
    (AIOCOLL_RUN, ("AIOCOLL_RANK", "AIOCOLL_SIZE", "AIOCOLL_JOB")),
    # SLURM_NTASKS would not do: a batch script, which is one process, has it too.
    (SRUN, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("a PMI launcher", _HYDRA[:2]),
)


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    job: str | None  # Set if the job is on one host, where its ranks can meet without MPI.


def detect_launcher() -> Launcher | None:
    for name, variables in _LAUNCHERS:
        values = [os.environ.get(variable, "") for variable in variables]
        if not all(values):
            continue
        rank, size, *job = values
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise ValueError(f"{variables[0]}={rank!r} is no rank of {variables[1]}={size!r}")
        on_one_host = (
            name == AIOCOLL_RUN
            or (name == SRUN and os.environ.get("SLURM_STEP_NUM_NODES") == "1")
            or (name == TORCHRUN and os.environ.get("LOCAL_WORLD_SIZE") == size)
        )
        return Launcher(name, int(rank), int(size), ".".join(job) if on_one_host else None)
    return None


def exited_ranks() -> list[int]:
    """Those that `aiocoll run` has seen exit. It keeps a byte for each in an inherited file."""
    descriptor = os.environ.get("AIOCOLL_EXITS_FD", "")
    try:
        if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:aiocoll"):
            return []  # A rank's child inherits the variable, but seldom the file.
        flags = os.pread(int(descriptor), os.fstat(int(descriptor)).st_size, 0)
    except OSError:
        return []
    return [rank for rank, exited in enumerate(flags) if exited]


def host_identity() -> str:
    """The same for processes that can meet at an abstract socket and share memory."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = os.readlink("/proc/self/ns/net")
    except OSError:
        boot = network = ""
    return f"{socket.gethostname()} {boot} {network} {os.geteuid()}"


@functools.cache
def _identity_of(_pid: int) -> int:
    return secrets.randbits(62) + 1


def process_identity() -> int:
    """Unlike a process id, it means the same in every namespace and on every host."""
    return _identity_of(os.getpid())


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{variable} must be a number of seconds, or inf; not {text!r}")


def grace() -> float:
    """How long a failed rank lets the others run before it ends the job."""
    return _seconds("AIOCOLL_GRACE", DEFAULT_GRACE)


def warn_after() -> float:
    """How long a collective waits before a warning says for whom."""
    return _seconds("AIOCOLL_WARN_AFTER", _DEFAULT_WARN_AFTER)
