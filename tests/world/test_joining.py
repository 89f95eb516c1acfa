"""The wait in `init`: what it says, and what is left when it is given up."""

import asyncio
import json
import uuid
from importlib.util import find_spec

import pytest
from aiocoll.transports.mpi._library import thread_level_advice
from support import AIOCOLL

import aiocoll

LAUNCHERS = pytest.mark.parametrize(
    "launcher", ["aiocoll", pytest.param("mpirun", marks=pytest.mark.mpi)]
)
RANK = """
        from aiocoll._world.launchers import detect_launcher
        rank = detect_launcher().rank

        def wait_for(file):
            while not os.path.exists(file):
                time.sleep(0.01)
"""


@LAUNCHERS
def test_the_log_and_status_name_a_late_rank(job, launcher):
    source = f"""
        import logging, subprocess
        if rank == 1:
            wait_for("warned")
            for options in ([], ["--json"]):
                subprocess.run([{str(AIOCOLL)!r}, "status", str(os.getppid()), *options])
        logging.getLogger("aiocoll").addFilter(lambda _: not open("warned", "w").close())
        aiocoll.init().close()
    """
    finished = job(RANK + source, launcher=launcher, AIOCOLL_WARN_AFTER="0.1")
    (warning,) = (line for line in finished.stderr.splitlines() if "init on rank 0" in line)
    assert " s for rank 1. " in warning and "_RANK=0, " in warning and "_SIZE=2" in warning
    text, brace, rest = finished.stdout.partition("{")
    assert "job in init: job.py, 2 ranks" in text
    assert "Holding up rank 0: rank 1 (not in init" in text
    (join,) = json.loads(brace + rest)["joining"]
    assert ([each["rank"] for each in join["ranks"]], join["needs"]) == ([0], [1])


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_a_timeout_in_from_mpi_names_the_rank_and_can_be_made_good(job):
    source = """
        from mpi4py import MPI
        reverse = MPI.COMM_WORLD.Split(0, -rank)
        if rank == 0:
            try:
                aiocoll.ProcessGroup.from_mpi(reverse, timeout=0.1)
            except aiocoll.OperationTimeout as error:
                print("missing", error.missing)
            open("gave up", "w").close()
        wait_for("gave up")
        assert aiocoll.ProcessGroup.from_mpi(reverse).all_reduce(1).result() == 2
    """
    finished = job(RANK + source, launcher="mpirun")
    assert (finished.returncode, finished.stdout) == (0, "missing [0]\n")


@pytest.mark.parametrize("quitter", [0, 1])
def test_a_cancelled_join_may_be_tried_again_while_others_wait_on(quitter):
    name = uuid.uuid4().hex

    def join(rank):
        joining = aiocoll.init_async(rendezvous=name, rank=rank, size=3, timeout=20)
        return asyncio.ensure_future(joining)

    async def main():
        patient = join(1 - quitter)
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(join(quitter), 0.1)
        worlds = await asyncio.gather(join(quitter), join(2), patient)
        assert await asyncio.gather(*(each.all_reduce(1) for each in worlds)) == [3] * 3
        await asyncio.gather(*(each.aclose() for each in worlds))

    asyncio.run(main())


@LAUNCHERS
def test_a_launched_rank_may_give_up_and_try_again(job, launcher):
    source = """
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def cancel():
            asyncio.run(asyncio.wait_for(aiocoll.init_async(), 0.2))

        def interrupt():
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            aiocoll.init()

        for turn, quitter in enumerate([1, 0, 1]):  # Under mpirun, the first is in MPI_Init.
            if rank == quitter:
                for give_up in (cancel, interrupt):
                    try:
                        give_up()
                    except (TimeoutError, KeyboardInterrupt):
                        continue
                    os._exit(3)
                open(f"gave up {turn}", "w").close()
            wait_for(f"gave up {turn}")
            with aiocoll.init(timeout=20) as world:
                assert world.all_reduce(1).result() == 2
    """
    assert job(RANK + source, launcher=launcher).returncode == 0


def test_time_for_which_the_job_was_stopped_does_not_count(job):
    source = """
        from aiocoll._rendezvous.arrivals import arrivals
        if rank == 1:
            own = detect_launcher().identity
            while not (waiting := [each.pid for each in arrivals() if each.job == own]):
                time.sleep(0.01)
            os.kill(waiting[0], signal.SIGSTOP)
            time.sleep(2.2)
            os.kill(waiting[0], signal.SIGCONT)
            time.sleep(0.1)
        aiocoll.init(timeout=2).close()
    """
    assert job(RANK + source).returncode == 0


def test_ranks_that_differ_only_in_host_name_use_tcp_or_are_told_so(job):
    source = """
        import socket
        socket.gethostname = lambda: f"box{rank}"
        with aiocoll.init() as world:
            print(world._runtime.network.address, world.all_reduce(1).result())
        aiocoll.init("shm")
    """
    finished = job(RANK + source, AIOCOLL_GRACE="20")
    assert finished.stdout == "127.0.0.1 2\n" * 2
    assert "differ only in host name, 'box0' and 'box1'" in finished.stderr


@pytest.mark.parametrize(
    ("library", "patch", "cure"),
    [
        ("gevent", "from gevent.monkey import patch_all as patch", "thread=False"),
        (
            "eventlet",
            "from eventlet import monkey_patch as patch",
            "thread=False, socket=False, select=False",
        ),
    ],
)
def test_greenlets_in_place_of_threads_are_refused_and_the_advice_works(job, library, patch, cure):
    if find_spec(library) is None:
        pytest.skip(f"needs {library}")
    source = f"""
        {patch}
        patch({cure})
        with aiocoll.init() as world:
            time.sleep(0.01)
            print(world.all_reduce(1).result())
        patch()
        aiocoll.init()
    """
    finished = job(source, AIOCOLL_GRACE="20")
    assert finished.stdout == "2\n2\n"
    assert f"CommunicationError: {library} has patched" in finished.stderr
    assert f"({cure})" in finished.stderr


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_another_library_that_has_started_mpi_with_too_few_threads(job):
    source = """
        import mpi4py
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
        MPI.Init_thread(MPI.THREAD_FUNNELED)
        sys.modules["petsc4py"] = mpi4py
        aiocoll.init("mpi")
    """
    errors = job(source, launcher="mpirun").stderr
    assert "import mpi4py.MPI before petsc4py" in errors and "thread_level" not in errors


def test_the_advice_on_threads_for_mvapich(monkeypatch):
    assert "MV2_ENABLE_AFFINITY=0" in thread_level_advice("MVAPICH 2.3.7")
    monkeypatch.setenv("MV2_ENABLE_AFFINITY", "0")
    assert "MV2_ENABLE_AFFINITY" not in thread_level_advice("MVAPICH 2.3.7")
