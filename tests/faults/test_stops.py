"""Ranks that are stopped: a whole job, which must carry on, and one alone, which is left behind."""

import os
import signal
import time

import numpy as np
import pytest
from support import process_state, without_slow_start

import aiocoll


def test_a_job_that_is_stopped_for_longer_than_its_timeouts_carries_on(any_job):
    source = """
        import subprocess
        world = aiocoll.init(sync_op=False)
        pids = " ".join(map(str, world.all_gather(os.getpid()).result()))
        old = world.split(0).result()
        if world.rank == 1:
            world.recv_object(0, tag=1).wait()
            subprocess.run(["sh", "-c", f"kill -STOP {pids}; sleep 2; kill -CONT {pids}"])
            time.sleep(0.2)
        total, shrunk = world.all_reduce(1, timeout=1.5), old.shrink(timeout=1.5)
        if world.rank == 0:
            world.send_object("they have started", 1, tag=1)
        assert total.wait(1.5) == 2 and shrunk.wait().size == 2
    """
    finished = any_job(source, AIOCOLL_WARN_AFTER="1.5")
    assert (finished.returncode, without_slow_start(finished.stderr)) == (0, "")


@pytest.fixture
def world_options():
    return {}


def stop_rank(world, victim):
    """Returns its process id, on the others, once it has stopped."""
    pid = int(world.all_gather(os.getpid()).result()[victim])
    if world.rank == victim:
        os.kill(pid, signal.SIGSTOP)
        return None
    while process_state(pid) != "T":
        time.sleep(0.005)
    return pid


def fill_the_link(group, peer):
    for _ in range(300):
        group.send(np.ones(1), peer)
    return group.send(np.ones(1_000_000), peer, sync_op=False)


@pytest.mark.parametrize("sign", ["shrink", "collective", "send", "none"])
@pytest.mark.ranks(2)
def test_closing_gives_up_on_a_rank_that_does_not_answer(world, sign, caplog, monkeypatch):
    group = world.split(0).result()
    if (pid := stop_rank(world, 1)) is None:
        group.abort()
        return
    try:
        unmatched = fill_the_link(group, 1)
        if sign == "shrink":
            group.shrink(timeout=0).result().close()
        elif sign == "none":
            monkeypatch.setattr(world._runtime, "_timeout", 0.1)
        else:
            with pytest.raises(aiocoll.OperationTimeout):
                if sign == "send":
                    group.send(np.ones(1_000_000), 1, timeout=0.01)
                else:
                    group.barrier(name="late", timeout=0.01)
        group.close()
        with pytest.raises(aiocoll.PeerFailedError, match="Rank 1 is stopped or out of reach"):
            unmatched.wait(0)
        assert "without waiting for rank 1" in caplog.text
    finally:
        os.kill(pid, signal.SIGCONT)


def test_closing_waits_for_a_late_rank_that_only_holds_the_gil(job):
    source = """
        import ctypes
        world = aiocoll.init(timeout=0.1)
        world.barrier(timeout=30)
        if world.rank == 0:
            world.send(np.ones(1_000_000), 1, sync_op=False)
        else:
            ctypes.PyDLL(None).usleep(1_500_000)
            print(world.recv(np.zeros(1_000_000), 0).result().sum())
    """
    assert job(source).stdout == "1000000.0\n"


@pytest.mark.mpi
@pytest.mark.parametrize(
    "sign",
    [
        "world.shrink(timeout=0.9).result().close()",
        "world.rank == 1 and world.send(np.ones(10**6), 0, timeout=0)",
    ],
    ids=["shrink", "only one rank knows"],
)
def test_an_mpi_job_ends_without_a_rank_that_stays_stopped(job, sign):
    source = f"""
        import contextlib
        world = aiocoll.init(timeout=0.5)
        pid = world.broadcast(os.getpid(), 0, timeout=30).result()
        world.barrier(timeout=30)
        if world.rank == 0:
            os.kill(pid, signal.SIGSTOP)
        while world.rank and ") T " not in open(f"/proc/{{pid}}/stat").read():
            time.sleep(0.005)
        with contextlib.suppress(aiocoll.OperationTimeout):
            {sign}
        world.close()
        time.sleep(1.5 * (world.rank == 2))
        world.rank and os.write(1, b"done\\n")  # Open MPI wakes rank 0 to end it.
    """
    finished = job(source, 3, launcher="mpirun", AIOCOLL_TRANSPORT="mpi", AIOCOLL_WARN_AFTER="0")
    assert finished.returncode != 0 and finished.stdout.count("done\n") == 2
    assert "without world rank 0, which did not answer" in finished.stderr
