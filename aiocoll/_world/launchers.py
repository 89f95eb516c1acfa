"""Which launcher started this process, by the variables that it set.

Variables are inherited, so a process may have those of several launchers. The innermost launcher is
the one whose variables the fewest ancestors have too.
"""

import itertools
import os
import signal
from collections.abc import Mapping
from typing import NamedTuple

from aiocoll._os import addresses, processes, sockets

AIOCOLL_RUN = "aiocoll run"
SRUN = "srun"
TORCHRUN = "torchrun"
BY_VARIABLES = "whatever set RANK and WORLD_SIZE"  # DeepSpeed, Kubeflow, or a user's script.
_HYDRA = "MPICH's mpiexec"
_FLUX = "flux run"
_MASTER = ("MASTER_ADDR", "MASTER_PORT")
_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_TORCHRUN_JOB = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", *_MASTER)
# Hydra does not name its jobs, so one inside another can have the very same variables.
_HYDRA_PROXY = "hydra_pmi_proxy"


class _Kind(NamedTuple):
    name: str
    rank: str
    size: str = ""  # Many leave it to MPI to tell.
    needs: tuple[str, ...] = ()  # Without these, the others are some other launcher's.
    job: tuple[str, ...] = ()  # Those that tell one job from another.


# Where several sets of variables appear at once, the first counts: many launchers speak PMI or
# PMIx as well, and srun starts mpirun's daemons.
_KINDS = (
    # Run ids are "none" by default, so it takes the port to tell one job from another.
    _Kind(TORCHRUN, "RANK", "WORLD_SIZE", _TORCHRUN_JOB, _TORCHRUN_JOB),
    _Kind(
        "Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", (), ("PMIX_NAMESPACE",)
    ),
    _Kind(_HYDRA, "PMI_RANK", "PMI_SIZE", ("MPI_LOCALNRANKS",)),  # Intel's and MVAPICH's too.
    _Kind(AIOCOLL_RUN, "AIOCOLL_RANK", "AIOCOLL_SIZE", ("AIOCOLL_JOB",), ("AIOCOLL_JOB",)),
    _Kind(_HYDRA, "PMI_ID", "", ("MPI_LOCALNRANKS",), ("PMI_PORT",)),  # With -pmi-port.
    _Kind("prterun", "PMIX_RANK", "", ("PRTE_LAUNCHED",), ("PMIX_NAMESPACE",)),
    _Kind("MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    _Kind("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", (), ("PMIX_NAMESPACE",)),
    _Kind(_FLUX, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", (), ("FLUX_JOB_ID",)),
    # SLURM_NTASKS would not do: a batch script, which is one process, has it too.
    _Kind(SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", _SLURM_STEP, _SLURM_STEP),
    _Kind("a PMI launcher", "PMI_RANK", "PMI_SIZE"),
    _Kind("PALS's mpiexec", "PALS_RANKID", "", (), ("PALS_APID",)),
    _Kind("aprun", "ALPS_APP_PE", "", (), ("ALPS_APP_ID",)),
    _Kind("a PMIx launcher", "PMIX_RANK", "", (), ("PMIX_NAMESPACE",)),
    _Kind("a PMI launcher", "PMI_RANK"),
    _Kind("a PMI launcher", "PMI_ID", "", ("PMI_PORT",), ("PMI_PORT",)),
    _Kind(BY_VARIABLES, "RANK", "WORLD_SIZE"),
)


class Launcher(NamedTuple):
    name: str
    rank: int
    size: int | None  # None if only MPI can tell.
    job: str | None  # Set if the job is on one host, where its ranks can meet without MPI.
    identity: str  # The same for the job's ranks on this host, and for no other job's.
    variables: dict[str, str]  # The rank's comes first.
    wrappers: list[int]  # The ancestors that have them too, the nearest first.
    starter: int  # The ancestor above those.

    @property
    def can_start_mpi(self) -> bool:
        return self.name not in (AIOCOLL_RUN, TORCHRUN, BY_VARIABLES)

    @property
    def evidence(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.variables.items())


class _Found(NamedTuple):
    kind: _Kind
    variables: dict[str, str]
    wrappers: list[int]

    @property
    def rank(self) -> str:
        return self.variables[self.kind.rank]

    @property
    def size(self) -> str | None:
        return self.variables.get(self.kind.size)


def _is_present(kind: _Kind) -> bool:
    get = os.environ.get
    if not all(get(name) for name in (kind.rank, kind.size, *kind.needs) if name):
        return False
    if kind.name == TORCHRUN:  # `aiocoll run` sets its variables too.
        return get("TORCHELASTIC_RUN_ID") != get("AIOCOLL_JOB")
    if kind.name == BY_VARIABLES:  # Scripts set 1, 0 or -1 to say that there is no job.
        return os.environ[kind.size].isdecimal() and int(os.environ[kind.size]) > 1
    return True


def _given(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def _trace(kind: _Kind, ancestors: Mapping[int, Mapping[str, str]]) -> _Found:
    variables = _given(kind.rank, kind.size, *kind.job)

    def has_them(pid: int) -> bool:
        is_proxy = kind.name == _HYDRA and processes.name_and_parent(pid)[0] == _HYDRA_PROXY
        return variables.items() <= ancestors[pid].items() and not is_proxy

    return _Found(kind, variables, list(itertools.takewhile(has_them, ancestors)))


def _is_interactive_shell(pid: int) -> bool:
    program, *arguments = processes.command_line(pid) or [""]
    return program.endswith("sh") and all(each.startswith("-") for each in arguments)


def _is_typed_into_a_step(step: _Found) -> bool:
    """After `srun --pty bash`, the other tasks do not run what is typed.

    The variable does not settle it: steps that are started from that shell inherit it.
    """
    if "SLURM_PTY_PORT" not in os.environ or step.rank != "0":
        return False
    task = [os.getpid(), *step.wrappers][-1]
    # In a container, the task has another number.
    is_task = str(task) == os.environ.get("SLURM_TASK_PID") or task == 1
    return not is_task or any(map(_is_interactive_shell, step.wrappers))


def _all_on_this_host(size: str | None) -> bool | None:
    """By torchrun's or DeepSpeed's count. None without one."""
    here = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
    return here == size if here else None


def _innermost(found: list[_Found]) -> _Found | None:
    bare = found.pop() if found[-1].kind.name == BY_VARIABLES else None
    for index, step in enumerate(found):
        if step.kind.name == SRUN and _is_typed_into_a_step(step):  # Its PMI variables go with it.
            found[index:] = [k for k in found[index:] if len(k.wrappers) < len(step.wrappers)]
    inner = min(found, key=lambda each: len(each.wrappers), default=None)
    if bare is None or inner is None:
        return bare or inner
    # Scripts often copy a launcher's rank and size into torch's variables.
    if inner.size is None:
        is_copy = bare.rank == inner.rank and not _all_on_this_host(bare.size)
    else:
        is_copy = bare.size == inner.size
    is_newer = len(bare.wrappers) < len(inner.wrappers) + (inner.size == "1")
    return bare if is_newer and not is_copy else inner


def _is_on_one_host(found: _Found) -> bool:
    """As far as the variables tell."""
    if found.kind.name == BY_VARIABLES:
        if (is_counted := _all_on_this_host(found.size)) is not None:
            return is_counted
        master = os.environ.get("MASTER_ADDR", "").strip().strip("[]")
        if not master or addresses.is_loopback(master):
            return True
        return not os.environ.get("MASTER_PORT") and sockets.is_this_host(master)
    return {
        AIOCOLL_RUN: True,
        SRUN: os.environ.get("SLURM_STEP_NUM_NODES") == "1",
        _FLUX: os.environ.get("FLUX_JOB_NNODES") == "1" and "FLUX_JOB_ID" in found.variables,
        TORCHRUN: _all_on_this_host(found.size) is True,
    }.get(found.kind.name, False)


def detect_launcher() -> Launcher | None:
    """The one whose variables count here. This process may have inherited them from a rank."""
    if not (kinds := list(filter(_is_present, _KINDS))):
        return None
    ancestors = {pid: processes.environment(pid) for pid in processes.ancestors(os.getpid())}
    if (found := _innermost([_trace(kind, ancestors) for kind in kinds])) is None:
        return None
    kind, variables, wrappers = found
    rank, size = found.rank, found.size
    if not rank.isdecimal() or not (size is None or (size.isdecimal() and int(rank) < int(size))):
        of_what = "" if size is None else f" of {kind.size}={size!r}"
        raise ValueError(f"{kind.rank}={rank!r} is no rank{of_what}")
    starter = [*ancestors, 0][len(wrappers)]
    if kind.name == BY_VARIABLES:
        variables = variables | _given(*_MASTER)
    identity = " ".join([kind.name, *list(variables.values())[1:]])
    if kind.name != BY_VARIABLES and not _given(*kind.job):
        identity += f" from {starter}"
    job = identity if _is_on_one_host(found) else None
    count = None if size is None else int(size)
    return Launcher(kind.name, int(rank), count, job, identity, variables, wrappers, starter)


def sibling_ranks(launcher: Launcher) -> set[int]:
    """The job's other ranks that can be seen running on this host."""
    (rank_variable, _), *common = launcher.variables.items()
    environments = map(processes.environment, processes.children(launcher.starter))
    ranks = (each.get(rank_variable, "") for each in environments if set(common) <= each.items())
    return {int(rank) for rank in ranks if rank.isdecimal()} - {launcher.rank}


def _exits_file() -> int | None:
    """`aiocoll run`'s. It has a byte for each rank that says it has exited. After those, a rank
    may write one with the code that it is failing with."""
    descriptor = os.environ.get("AIOCOLL_EXITS_FD", "")
    try:
        # A rank's child inherits the variable, but seldom the file.
        is_open = os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:aiocoll-exits")
    except OSError:
        return None
    return int(descriptor) if is_open else None


def exited_ranks() -> list[int]:
    """Those that `aiocoll run` has seen exit."""
    if (file := _exits_file()) is None:
        return []
    flags = os.pread(file, int(os.environ.get("AIOCOLL_SIZE", 0)), 0)
    return [rank for rank, exited in enumerate(flags) if exited]


def announce_failure(code: int) -> None:
    """Tell `aiocoll run` now. This process may exit after the peers that fail of it, or never."""
    # Only the launcher's own child leads a session. A script round this one may try again.
    if (file := _exits_file()) is None or os.getsid(0) != os.getpid():
        return
    rank, size = (int(os.environ.get(name, 0)) for name in ("AIOCOLL_RANK", "AIOCOLL_SIZE"))
    if size > 1:
        os.pwrite(file, bytes([code]), size + rank)
        os.kill(os.getppid(), signal.SIGCHLD)
