"""Whole programs under real launchers: how they start, fail and end."""

import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import IS_OPEN_MPI

import aiocoll

SUM = """
    async def main(world):
        # Or else development mode would report a step that had to wait for a core.
        asyncio.get_running_loop().slow_callback_duration = float("inf")
        return await world.all_reduce(np.ones(100_000))
    os.write(1, b"sum %d\\n" % aiocoll.run(main)[-1])
"""


def test_one_script_runs_under_every_launcher(any_job):
    finished = any_job(SUM, 3, PYTHONDEVMODE="1", PYTHONWARNINGS="error")
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "sum 3\n" * 3, "")


def test_with_no_launcher_the_world_has_one_rank(job):
    assert job(SUM, launcher="python", SLURM_NTASKS="4").stdout == "sum 1\n"


def test_ranks_of_one_slurm_node_meet_without_mpi(job):
    step = {"SLURM_JOB_ID": uuid.uuid4().hex, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    source = SUM + '    assert "mpi4py" not in sys.modules\n'

    def task(rank):
        return job(source, launcher="python", SLURM_PROCID=rank, SLURM_STEP_NUM_NODES="1", **step)

    with ThreadPoolExecutor(2) as pool:
        assert [(each.returncode, each.stdout) for each in pool.map(task, "01")] == [
            (0, "sum 2\n")
        ] * 2


def test_import_starts_nothing(job):
    source = """
        import threading
        assert threading.active_count() == 1 and "mpi4py" not in sys.modules
        before = os.listdir("/proc/self/task")
        aiocoll.init().close()
        while os.listdir("/proc/self/task") != before:
            time.sleep(0.01)
    """
    assert job(source, launcher="python").returncode == 0


@pytest.mark.mpi
def test_a_launcher_of_another_mpi_is_an_error(job):
    foreign = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    if IS_OPEN_MPI:
        foreign = {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}
    finished = job(SUM, launcher="python", **foreign)
    assert finished.returncode == 1
    assert "started 2 ranks, but the MPI library in use" in finished.stderr


@pytest.mark.parametrize(
    ("launcher", "environment", "advice"),
    [
        ("aiocoll", {"AIOCOLL_TRANSPORT": "mpi"}, "use mpirun or srun"),
        ("python", {"AIOCOLL_TRANSPORT": "mpi", "MPI4PY_LIBMPI": "/absent"}, "aiocoll[mpich]"),
        ("python", {"AIOCOLL_TRANSPORT": "udp"}, "must be one of auto, nccl, mpi, shm, tcp"),
        ("python", {"AIOCOLL_GRACE": "soon"}, "AIOCOLL_GRACE must be a number"),
    ],
)
def test_a_bad_setting_says_what_to_do(job, launcher, environment, advice):
    finished = job(SUM, launcher=launcher, **environment)
    assert finished.returncode == 1 and advice in finished.stderr


RAISES = """
    async def work(world):
        if world.rank == 1:
            {failure}
        try:
            await world.all_reduce(np.ones(3))
        except aiocoll.PeerFailedError as error:
            os.write(1, f"rank {{world.rank}} blames {{error.ranks}}\\n".encode())
            raise
    {start}
"""
WITH_RUN, WITH_INIT = "aiocoll.run(work)", "asyncio.run(work(aiocoll.init()))"


@pytest.mark.parametrize(
    ("failure", "start", "cause"),
    [
        ("raise ValueError('first cause')", WITH_RUN, "Rank 1 raised ValueError"),
        ("raise ValueError('first cause')", WITH_INIT, "Rank 1 raised ValueError"),
        ("sys.exit(3)", WITH_RUN, "Rank 1 exited with sys.exit(3)"),
        ("sys.exit(3)", WITH_INIT, "Rank 1 exited with sys.exit(3)"),
    ],
)
def test_a_failed_rank_ends_the_job_and_is_named(any_job, failure, start, cause):
    finished = any_job(RAISES.format(failure=failure, start=start), 3)
    assert finished.returncode != 0
    assert sorted(finished.stdout.splitlines())[-2:] == ["rank 0 blames [1]", "rank 2 blames [1]"]
    assert cause in finished.stderr


@pytest.mark.parametrize("failure", ["raise ValueError('first cause')", "sys.exit('first cause')"])
def test_a_failed_rank_ends_ranks_that_do_not_need_it(any_job, failure):
    source = f"""
        world = aiocoll.init()
        if world.rank == 0:
            time.sleep(600)
        world.send(np.ones(100_000), 0, sync_op=False)
        {failure}
    """
    finished = any_job(source, AIOCOLL_GRACE="0.3")
    assert finished.returncode != 0 and "first cause" in finished.stderr


@pytest.mark.mpi
def test_an_exit_that_was_caught_ends_nothing(job):
    source = """
        world = aiocoll.init()
        try:
            with world.split(world.rank).result():
                sys.exit(2)
        except SystemExit:
            time.sleep(world.rank)
    """
    assert job(source, launcher="mpirun", AIOCOLL_GRACE="0.1").returncode == 0


def test_a_failure_before_init_ends_the_job(any_job):
    source = """
        from aiocoll._world.launchers import detect_launcher
        if detect_launcher().rank == 1:
            time.sleep(3)  # Open MPI's launcher can deadlock if it kills a rank that is connecting.
            raise ValueError("first cause")
        aiocoll.init()
    """
    finished = any_job(source)
    assert finished.returncode != 0 and "ValueError: first cause" in finished.stderr


def test_what_a_rank_sent_before_leaving_is_delivered(any_job):
    source = """
        async def main(world):
            if world.rank == 0:
                for number in range(20):
                    world.send(np.full((10, 100_000)[number % 2], number), 1)
                return
            await asyncio.sleep(0.5)
            for number in range(20):
                assert (await world.recv(np.empty((10, 100_000)[number % 2], int)) == number).all()
            print("all there")
        aiocoll.run(main)
    """
    finished = any_job(source)
    assert (finished.returncode, finished.stdout) == (0, "all there\n")


def test_exiting_with_work_pending_warns_and_ends(any_job):
    source = """
        world = aiocoll.init(sync_op=False)
        receive = world.recv(np.ones(3), 1 - world.rank, tag=7)
        unmatched = world.barrier(name=str(world.rank))
        world.barrier().wait()
    """
    finished = any_job(source)
    assert finished.returncode == 0
    assert "recv(float64[3], src=0, tag=7) at job.py" in finished.stderr


def test_forks_and_pools_do_no_harm(any_job):
    source = """
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about threads.
        world = aiocoll.init()
        pending = world.recv(np.zeros(1), 1 - world.rank, sync_op=False)
        if (child := os.fork()) == 0:
            for use in (world.barrier, pending.wait, aiocoll.init):
                try:
                    use()
                except aiocoll.GroupClosedError:
                    continue
                os._exit(1)
            world.close()
            del world, pending, use
            sys.exit(0) if "mpi4py" not in sys.modules else os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
        world.send(np.ones(1), 1 - world.rank)
        assert pending.wait() == [1] and world.all_reduce(1).result() == 2
    """
    assert any_job(source).returncode == 0


@pytest.mark.parametrize("wait", ["await world.recv(x, 1)", "world.recv(x, 1, sync_op=True)"])
def test_ctrl_c_interrupts_a_wait_and_loses_nothing(any_job, wait):
    source = f"""
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        async def main():
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            {wait}
        world, x = aiocoll.init(), np.zeros(1)
        if world.rank == 0:
            try:
                asyncio.run(main())
            except KeyboardInterrupt:
                print("interrupted")
        world.barrier()
        world.send(x + 1, 0) if world.rank else print(world.recv(x, 1).result())
    """
    finished = any_job(source)
    assert (finished.returncode, finished.stdout) == (0, "interrupted\n[1.]\n")


@pytest.mark.mpi
def test_a_program_may_start_and_finalize_mpi_itself(job):
    source = """
        from mpi4py import MPI
        world = aiocoll.init("mpi")
        assert world.all_reduce(1).result() == MPI.COMM_WORLD.allreduce(1) == 2
        MPI.Finalize()
    """
    finished = job(source, launcher="mpirun")
    assert (finished.returncode, finished.stderr) == (0, "")


def test_too_little_shared_memory_is_an_error_or_falls_back_on_mpi(any_job, request):
    source = """
        from aiocoll._os import memory_files
        memory_files._available_bytes = lambda: 1000
    """
    finished = any_job(source + SUM.replace("\n    ", "\n        "))
    if "aiocoll-run" in request.node.name:
        assert finished.returncode == 1
        assert finished.stderr.count("bytes of shared memory are needed, and 1000 are free") >= 2
    else:
        assert (finished.returncode, finished.stdout) == (0, "sum 2\n" * 2)


def test_shared_memory_has_no_name_and_a_fixed_size(job):
    source = """
        def shared():
            lines = [line.split() for line in open("/proc/self/maps") if "aiocoll-rings" in line]
            return [(line[5], eval("-0x" + line[0].replace("-", "+0x"))) for line in lines]
        with aiocoll.init() as world:
            at_first = shared()
            world.all_reduce(np.ones(10_000_000))
            [(name, size)] = shared()
            assert at_first == [(name, size)] and size < 16 << 20 and name.startswith("/memfd:")
        assert shared() == []
    """
    assert job(source).returncode == 0


def test_a_rendezvous_joins_unrelated_processes():
    name = uuid.uuid4().hex
    source = f"""if True:
        import aiocoll
        with aiocoll.init(rendezvous={name!r}, rank=0, size=2) as world:
            world.send_object("hello", 1)
    """
    with subprocess.Popen([sys.executable, "-c", source]) as other:
        try:
            with aiocoll.init(rendezvous=name, rank=1, size=2, timeout=60) as world:
                assert world.recv_object(timeout=60).result() == "hello"
            assert other.wait(60) == 0
        finally:
            other.kill()


def test_a_rendezvous_names_who_did_not_come():
    name = uuid.uuid4().hex

    def missing(rank):
        with pytest.raises(aiocoll.OperationTimeout) as timeout:
            aiocoll.init(rendezvous=name, rank=rank, size=4, timeout=0.1)
        return timeout.value.missing

    descriptors = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(missing, [0, 2])) == [[1, 3]] * 2
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_groups_and_worlds_leave_nothing_behind(any_job):
    source = """
        def resources():
            gc.collect()
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
        async def use():
            async with await aiocoll.init_async() as world:
                for _ in range(10):
                    async with await world.split(0) as group:
                        await group.all_reduce(np.ones(20_000))
        asyncio.run(use())
        time.sleep(0.2)
        descriptors, threads = resources()
        for _ in range(15):
            asyncio.run(use())
        while (now := resources())[0] > descriptors or now[1] > threads:
            time.sleep(0.05)
    """
    assert any_job(source).returncode == 0


def test_the_limit_on_operations_in_flight_is_a_clear_error(job):
    source = """
        world, empty = aiocoll.init(sync_op=False), np.empty(0)
        works = [world.recv(empty, 0, tag) for tag in range(262_144)]
        try:
            world.send(empty, 0)
        except aiocoll.CommunicationError as error:
            print(error)
        assert all([work.cancel() for work in works])
        world.barrier().wait()
    """
    finished = job(source, launcher="python")
    assert finished.returncode == 0 and "262144 unfinished operations" in finished.stdout


def test_the_public_names():
    public = {name for name in dir(aiocoll) if name[0].isalpha() and hasattr(aiocoll, name)}
    subpackages = {"contract", "graph", "parallel", "testing", "torch", "transports"}
    assert public - subpackages == set(aiocoll.__all__)


def test_the_launcher_imports_neither_numpy_nor_asyncio(job):
    source = """
        import subprocess
        program = "import aiocoll._cli.main, aiocoll._cli.run, sys; print(*sys.modules)"
        subprocess.run([sys.executable, "-P", "-c", program], check=True)
        print(aiocoll.contract.Link.__name__, aiocoll.stream.all_reduce.__name__)
    """
    *modules, link, function = job(source, launcher="python").stdout.split()
    assert "aiocoll._launch.job" in modules and not {"numpy", "asyncio"} & set(modules)
    assert (link, function) == ("Link", "all_reduce")
