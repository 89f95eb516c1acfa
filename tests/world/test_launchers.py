"""A process joins the job that it was meant for, or fails with the reason."""

import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import IS_OPEN_MPI, MPIRUN

import aiocoll
from aiocoll._world import launchers

SAY = """
        with aiocoll.init(timeout=30) as world:
            os.write(1, b"%d of %d\\n" % (world.rank, world.all_reduce(1).result()))
"""
STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1"
MASTER = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"


def variables(text):
    return dict(each.split("=") for each in text.split())


@pytest.fixture
def given(monkeypatch):
    def set_all(text):
        for name, value in variables(text).items():
            monkeypatch.setenv(name, value)
        return launchers.detect_launcher()

    return set_all


def lines(finished):
    return sorted(finished.stdout.splitlines())


@pytest.mark.parametrize(
    ("text", "name", "size", "is_local"),
    [
        ("PMIX_RANK=1 PMIX_NAMESPACE=n", "a PMIx launcher", None, False),
        ("PMI_RANK=1", "a PMI launcher", None, False),
        ("PMI_ID=1 PMI_PORT=host:9", "a PMI launcher", None, False),
        ("PALS_RANKID=1 PMIX_RANK=1 PALS_LOCAL_SIZE=2", "PALS's mpiexec", None, False),
        ("ALPS_APP_PE=1", "aprun", None, False),
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=4 PMIX_RANK=1", "jsrun", 4, False),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=4", "MVAPICH's mpirun_rsh", 4, False),
        ("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4 FLUX_JOB_ID=f FLUX_JOB_NNODES=2", "flux run", 4, False),
        ("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4 FLUX_JOB_ID=f FLUX_JOB_NNODES=1", "flux run", 4, True),
        (f"{STEP} SLURM_PROCID=1 PMIX_RANK=1 PMI_RANK=1 PMI_SIZE=4", "srun", 4, True),
        (f"{STEP} SLURM_PROCID=0 PMIX_RANK=1 PRTE_LAUNCHED=1", "prterun", None, False),
        (f"{STEP} SLURM_PROCID=1 RANK=1 WORLD_SIZE=4", "srun", 4, True),
        ("PALS_RANKID=1 RANK=1 WORLD_SIZE=4", "PALS's mpiexec", None, False),
        ("PMI_RANK=0 PMI_SIZE=1 RANK=1 WORLD_SIZE=4", launchers.BY_VARIABLES, 4, True),
        (f"RANK=1 WORLD_SIZE=4 LOCAL_SIZE=2 {MASTER}", launchers.BY_VARIABLES, 4, False),
    ],
)
def test_each_launcher_is_known_by_its_variables(given, text, name, size, is_local):
    found = given(text)
    assert (found.name, found.rank, found.size, bool(found.job)) == (name, 1, size, is_local)


@pytest.mark.parametrize(
    "text",
    [
        "RANK=-1 WORLD_SIZE=1",
        "WORLD_SIZE=4",
        "RANK=captain WORLD_SIZE=large",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7",
        f"{STEP} SLURM_PROCID=0 SLURM_PTY_PORT=9 PMIX_RANK=0 PMI_RANK=0 PMI_SIZE=4",
    ],
)
def test_variables_that_make_no_job(given, text):
    assert given(text) is None


@pytest.mark.parametrize("text", ["RANK=4 WORLD_SIZE=4", "RANK=-1 WORLD_SIZE=2", "PMIX_RANK=x"])
def test_a_rank_that_cannot_be_is_an_error(given, text):
    with pytest.raises(ValueError, match="is no rank"):
        given(text)


@pytest.mark.parametrize("text", ["MASTER_ADDR=192.0.2.77", "LOCAL_WORLD_SIZE=1"])
def test_rank_and_world_size_across_hosts_need_the_masters_address_and_port(given, text):
    given(f"RANK=1 WORLD_SIZE=2 {text}")
    with pytest.raises(aiocoll.CommunicationError, match=r"WORLD_SIZE=2.*several hosts.*_PORT"):
        aiocoll.init(timeout=5)


def test_rank_and_world_size_join_on_one_host_and_ports_keep_jobs_apart(job):
    source = """
        with aiocoll.init(timeout=30) as world:
            print(*world.all_gather_object(os.environ["MASTER_PORT"]).result())
    """
    ports = [str(uuid.uuid4().int) for _ in range(2)]

    def start(index):
        own = {"RANK": str(index % 2), "WORLD_SIZE": "2", "MASTER_PORT": ports[index // 2]}
        return job(source, launcher="python", MASTER_ADDR="127.0.0.1", **own).stdout.split()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(start, range(4))) == [[port] * 2 for port in ports for _ in range(2)]


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        ("SLURM_TASK_PID=$$ exec sh <typed", "None"),
        ("SLURM_TASK_PID=$$ exec {python}", "srun"),
        ("SLURM_TASK_PID=$$ exec sh -c '{python}; true'", "srun"),
    ],
    ids=["typed into its shell", "a step from that shell", "such a step through a wrapper"],
)
def test_srun_with_a_terminal(job, tmp_path, shell, expected):
    (tmp_path / "ask.py").write_text(
        "from aiocoll._world.launchers import detect_launcher\n"
        "print(detect_launcher() and detect_launcher().name)"
    )
    (tmp_path / "typed").write_text(f"{sys.executable} ask.py; true")
    script = shell.format(python=f"{sys.executable} ask.py")
    step = variables(f"{STEP} SLURM_PROCID=0 SLURM_PTY_PORT=9")
    finished = job(f"os.execlp('sh', 'sh', '-c', {script!r})", launcher="python", **step)
    assert finished.stdout == f"{expected}\n"


@pytest.mark.mpi
def test_a_launcher_that_gives_no_size(job):
    start = [MPIRUN.with_name("prterun")] if IS_OPEN_MPI else [MPIRUN, "-pmi-port"]
    source = f"""
        if len(sys.argv) == 1:
            command = {list(map(str, start))} + ["-n", "2", sys.executable, __file__, "rank"]
            os.execv(command[0], command)
    """
    root = {"PRTE_ALLOW_RUN_AS_ROOT": "1", "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    assert lines(job(source + SAY, launcher="python", **root)) == ["0 of 2", "1 of 2"]


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_a_launcher_that_gives_no_size_and_that_mpi_does_not_know(job):
    finished = job(SAY, launcher="python", ALPS_APP_PE="2")
    assert finished.returncode == 1 and "aprun started 3 or more ranks" in finished.stderr


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_from_mpi_under_a_launcher_that_mpi_does_not_know(job):
    source = """
        from mpi4py import MPI
        for comm in (MPI.COMM_WORLD, MPI.COMM_WORLD.Dup(), MPI.COMM_SELF):
            try:
                print(aiocoll.ProcessGroup.from_mpi(comm).size)
            except aiocoll.CommunicationError as error:
                print(str(error)[:27])
    """
    assert lines(job(source)) == ["1"] * 2 + ["aiocoll run started 2 ranks"] * 4


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_a_rank_may_start_a_job_of_its_own(any_job):
    source = f"""
        import subprocess
        if len(sys.argv) == 1:
            with aiocoll.init() as world:
                if world.rank == 0:
                    inner = [{str(MPIRUN)!r}, "-n", "2", sys.executable, __file__, "inner"]
                    subprocess.run(inner, check=True, stdin=subprocess.DEVNULL)
                sys.exit(world.barrier().result())
    """
    if IS_OPEN_MPI:
        pytest.skip("its mpirun refuses to run inside itself")
    assert lines(any_job(source + SAY)) == ["0 of 2", "1 of 2"]


def test_aiocoll_run_gives_torchruns_variables_whatever_it_inherited(job):
    source = """
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK NODE_RANK MASTER_ADDR"
        world = aiocoll.init()
        assert len({*world.all_gather_object(os.environ["MASTER_PORT"]).result()} - {"1"}) == 1
        print(world.rank, *map(os.getenv, names.split()))
    """
    outer = "RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 GROUP_RANK=1 NODE_RANK=1"
    finished = job(source, **variables(f"{outer} MASTER_ADDR=192.0.2.77 MASTER_PORT=1"))
    assert lines(finished) == [f"{k} {k} {k} 2 2 0 None 127.0.0.1" for k in range(2)]


CHILDREN = """
        import multiprocessing, subprocess, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about threads.

        def attempt(way):
            try:
                outcome = f"joined {aiocoll.init(timeout=20).size}"
            except aiocoll.GroupClosedError as error:
                outcome = "refused" if "cannot join the job in its place" in str(error) else error
                aiocoll.init(rendezvous="alone", rank=0, size=1).barrier()
            os.write(1, f"{way} {outcome}\\n".encode())

        def start(way):
            command = [sys.executable, __file__, way]
            if way == "subprocess":
                subprocess.run(command, env=AT_START)
            elif way == "system":
                os.system(" ".join(command))
            elif way == "orphan":  # The pipe ends when it does.
                line = " ".join([*command, "3>&1 1>&2 &"])
                subprocess.run(line, shell=True, stdout=subprocess.PIPE, close_fds=False)
            else:
                child = multiprocessing.get_context(way).Process(target=attempt, args=[way])
                child.start()
                child.join()

        AT_START = dict(os.environ)
        if __name__ == "__main__" and len(sys.argv) > 1:
            sys.exit(attempt(sys.argv[1]))
"""


@pytest.mark.parametrize("launcher", ["aiocoll", pytest.param("mpirun", marks=pytest.mark.mpi)])
def test_a_child_never_takes_its_parents_place(job, launcher):
    source = """
        if __name__ == "__main__":
            from aiocoll._world.launchers import detect_launcher
            is_parent = detect_launcher().rank == 0
            for way in ["system", "fork"] * is_parent:
                start(way)
            with aiocoll.init(timeout=30) as world:
                for way in ["subprocess", "orphan", "fork", "forkserver"] * is_parent:
                    start(way)
                os.write(1, b"sum %d\\n" % world.all_reduce(1).result())
    """
    finished = job(CHILDREN + source, launcher=launcher)
    refused = [f"{way} refused" for way in ("fork", "fork", "forkserver", "subprocess", "system")]
    assert lines(finished) == sorted([*refused, "sum 2", "sum 2"])
    assert "orphan refused" in finished.stderr


@pytest.mark.parametrize("launcher", ["aiocoll", pytest.param("mpirun", marks=pytest.mark.mpi)])
def test_wrappers_lead_to_the_rank(job, launcher):
    source = """
        import subprocess
        from aiocoll._world.launchers import detect_launcher
        if len(sys.argv) == 1:
            command = [sys.executable, __file__, "rank"]
            if detect_launcher().rank:  # They need not be the same for all.
                command = ["sh", "-c", '"$@"; exit', "wrapper", *command]
            sys.exit(subprocess.run(command, close_fds=False).returncode)
    """
    assert lines(job(source + SAY, launcher=launcher)) == ["0 of 2", "1 of 2"]


def test_a_rank_stays_one_through_exec_and_the_child_of_a_lone_rank_is_alone(job):
    again = """
        if len(sys.argv) == 1:
            os.execv(sys.executable, [sys.executable, __file__, "again"])
    """
    assert lines(job(SAY + again)) == ["0 of 2", "0 of 2", "1 of 2", "1 of 2"]
    source = "        aiocoll.init().close()\n        start('fork')\n"
    assert job(CHILDREN + source, 1).stdout == "fork joined 1\n"
