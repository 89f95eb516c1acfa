"""`aiocoll status` on real jobs that hang in different ways."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from support import MPI_ENVIRONMENT, MPIRUN

from aiocoll._cli.status.reading import RECORD, decode_ring
from aiocoll._core.native import RECORD_BYTES
from aiocoll._os import memory_files
from aiocoll._world import history

DEADLINE = 60
AIOCOLL = [sys.executable, "-m", "aiocoll"]
PREAMBLE = """\
import asyncio, ctypes, os, signal, time
import numpy as np
import aiocoll

signal.alarm(120)
world = aiocoll.init()
rank, x = world.rank, np.zeros(4, "float32")
"""


def status(*arguments):
    command = [*AIOCOLL, "status", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)


class Job:
    def __init__(self, launcher):
        self.launcher = launcher

    def text(self, *options):
        result = status(self.launcher.pid, *options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def until(self, condition):
        """The report on this job, once the job has got as far as `condition` says."""
        deadline, jobs = time.monotonic() + DEADLINE, None
        while time.monotonic() < deadline and self.launcher.poll() is None:
            jobs = json.loads(status(self.launcher.pid, "--json").stdout)["jobs"]
            if jobs and condition(jobs[0]):
                return jobs[0]
        pytest.fail(f"the last report was {json.dumps(jobs, indent=1)[:5000]}")

    def until_waiting(self, *counts):
        """Until each rank has so many unfinished operations, all old enough to cast blame."""

        def condition(job):
            ages = [[wait["age_s"] for wait in rank["waiting"]] for rank in job["ranks"]]
            return tuple(map(len, ages)) == counts and all(min([1, *a]) > 0.3 for a in ages)

        return self.until(condition)


@pytest.fixture
def start(tmp_path):
    launchers = []

    def start(ranks, body, *options, name="job.py", mpirun=False):
        script = tmp_path / name
        script.write_text(PREAMBLE + textwrap.dedent(body) + "\ntime.sleep(120)\n")
        command = [*AIOCOLL, "run", "-n", str(ranks), "--grace=0", *options, script]
        if mpirun:
            command = [MPIRUN, "-n", str(ranks), "env", "AIOCOLL_TRANSPORT=mpi", sys.executable]
            command.append(script)
        environment = os.environ | MPI_ENVIRONMENT
        launchers.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL))
        return Job(launchers[-1])

    yield start
    for launcher in launchers:
        launcher.terminate()
    for launcher in launchers:
        launcher.wait(DEADLINE)


def needs(job):
    return [[wait["needs"] for wait in rank["waiting"]] for rank in job["ranks"]]


def test_it_names_a_rank_that_is_stuck_in_c(start):
    job = start(
        3,
        """
        world.broadcast(x, 1)
        world.barrier()
        if rank == 2:
            ctypes.PyDLL(None).sleep(120)  # With the GIL held.
        world.all_reduce(x)
        """,
    )
    report = job.until_waiting(1, 1, 0)
    assert report["holders"] == [{"rank": 2, "holds_up": [0, 1], "chain": [1, 2]}]
    assert report["deadlocks"] == []
    assert [op["verb"] for op in report["ranks"][2]["recent"]] == ["barrier", "broadcast"]
    text = job.text()
    assert text.startswith(f"job {report['world']}: job.py, 3 ranks\n")
    wait = r'waiting .*s: all_reduce\(float32\[4\]\), collective 3 of group "world": needs rank 2\n'
    assert len(re.findall(wait, text)) == 2
    assert "finished: broadcast(float32[4], src=1)" in text
    assert "Holding up ranks 0, 1: rank 2 (sleeping" in text
    assert "broadcast" not in job.text("--recent=1")


def test_it_shows_device_operations(start, simulation):
    job = start(
        2,
        """
        import cupy
        unchecked = aiocoll.init(check=False)
        world.device.use()
        x = cupy.zeros(4, "float32")
        for group in (world, unchecked, unchecked):
            group.all_reduce(x, use_calc_stream=True).synchronize()
        world.close()
        if rank == 0:
            unchecked.all_reduce(x).result()
        """,
    )
    report = job.until(lambda job: needs(job) == [[[1]], []])
    assert [op["verb"] for op in report["ranks"][1]["recent"]] == ["all_reduce"] * 2
    assert 'all_reduce(float32[4]), in group "world": needs rank 1\n' in job.text()


def test_it_follows_a_chain_through_a_subgroup(start):
    job = start(
        3,
        """
        pair = world.new_group([2, 1]).wait()
        if rank == 0:
            world.recv(x, src=1, tag=7)
        elif rank == 1:
            pair.send(np.zeros(10**6), dst=0)
        """,
    )
    report = job.until_waiting(1, 1, 0)
    assert report["holders"] == [{"rank": 2, "holds_up": [0, 1], "chain": [0, 1, 2]}]
    text = job.text()
    assert 'recv(float32[4], src=1, tag=7), in group "world": needs rank 1\n' in text
    assert 'send(float64[1000000], dst=0), in group "world/1": needs rank 2\n' in text
    assert "rank 0 waits for rank 1, which waits for rank 2\n" in text


def test_a_group_of_a_mesh_shows_its_axis(start):
    body = """
        from aiocoll.parallel import mesh
        axes = mesh(world, tp=2).wait()
        if rank == 0:
            axes.tp.barrier()
        """
    job = start(2, body)
    job.until(lambda _report: 'of group "world/1:tp": needs rank 1' in job.text())


def test_it_shows_both_halves_of_a_sendrecv_with_their_line(start):
    body = "world.barrier()\nif rank == 0: world.sendrecv(np.zeros(10**6), 1, x, 2)"
    job = start(3, body, name=f"{'long_' * 9}naïve.py")
    report, file = job.until_waiting(2, 0, 0), f"{'long_' * 9}naïve.py"[-35:]
    assert [(wait["call"], wait["site"]) for wait in report["ranks"][0]["waiting"]] == [
        ("sendrecv(float32[4], src=2)", f"{file}:9"),
        ("send(float64[1000000], dst=1)", f"{file}:9"),
    ]
    text = job.text()
    assert f"waiting at {file}:9 for " in text and f"started at {file}:8 " in text


def test_it_shows_trees_probes_and_any_tag(start):
    body = "world.all_reduce([x, 1.5]) if rank else world.probe(1, aiocoll.ANY, timeout=100)"
    report = start(2, body).until_waiting(1, 1)
    calls = [rank["waiting"][0]["call"] for rank in report["ranks"]]
    assert calls == ["probe(src=1, tag=ANY)", "all_reduce(tree[2])"]
    assert needs(report) == [[[1]], [[0]]]


def test_a_rank_with_no_room_for_a_history_runs_without_one(job):
    result = job(
        """
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with aiocoll.init() as world:
            print(world.split(0).result().all_reduce(7).result())
        """,
        launcher="python",
    )
    assert (result.stdout, result.stderr) == ("7\n", "")


def test_it_names_a_cycle_as_a_deadlock(start):
    job = start(4, "world.barrier() if rank == 3 else world.recv(x, (rank + 1) % 3, timeout=100)")
    report = job.until_waiting(1, 1, 1, 1)
    assert (report["deadlocks"], report["holders"]) == ([[0, 1, 2]], [])
    assert "Deadlock: rank 0 waits for rank 1, which waits for rank 2, which waits" in job.text()


@pytest.mark.thorough
def test_a_cycle_that_a_third_rank_can_break_is_no_deadlock(start):
    job = start(3, "if rank < 2: world.recv(x, src=0 if rank else aiocoll.ANY)")
    report = job.until_waiting(1, 1, 0)
    assert report["deadlocks"] == []
    assert report["holders"] == [{"rank": 2, "holds_up": [0, 1], "chain": [1, 0, 2]}]
    assert "needs any of ranks 1, 2\n" in job.text()


def test_a_rank_that_computes_beside_its_receive_is_no_deadlock(start):
    job = start(
        2,
        """
        work = world.recv(x, src=1 - rank, sync_op=rank == 0)
        sum(range(10**12))
        """,
    )
    report = job.until(lambda job: needs(job) == [[[1]], [[0]]] and job["holders"])
    assert report["ranks"][1]["state"] == "running"
    assert (report["deadlocks"], report["holders"][0]["rank"]) == ([], 1)


def test_a_stopped_rank_is_blamed_even_if_it_has_called(start, tmp_path):
    job = start(
        2,
        f"""
        while rank == 0 and not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.01)
        world.all_reduce(np.zeros(10**7))
        """,
    )
    os.kill(job.until_waiting(0, 1)["ranks"][1]["pid"], signal.SIGSTOP)
    (tmp_path / "go").touch()
    report = job.until_waiting(1, 1)
    assert report["ranks"][1]["state"] == "stopped"
    assert report["holders"] == [{"rank": 1, "holds_up": [0], "chain": [0, 1]}]
    assert "Holding up rank 0: rank 1 (stopped" in job.text()


def test_dead_ranks_are_gone_even_if_a_forked_child_lives(start):
    job = start(
        3,
        """
        if rank < 2 and os.fork() == 0:
            time.sleep(120)
        if rank > 0:
            world.recv(x, 0)
            os.kill(os.getpid(), signal.SIGKILL)
        world.send(x, 1)
        world.send(x, 2)
        try:
            world.barrier()
        except aiocoll.PeerFailedError:
            pass
        """,
        "--keep-going",
    )

    def has_failed(job):
        outcomes = [op["outcome"] for op in job["ranks"][0]["recent"]]
        # A look that began before the fork has not seen the child.
        is_settled = "peer_gone" in outcomes and job["ranks"][1]["recent"]
        return is_settled and all(r["state"] == "gone" for r in job["ranks"][1:])

    ranks = job.until(has_failed)["ranks"]
    assert ranks[0]["state"] != "gone"
    assert [op["verb"] for op in ranks[1]["recent"]] == ["recv"]  # Its child holds the history.
    text = job.text()
    assert "failed (peer gone): barrier()" in text
    assert "rank 2: gone" in text


@pytest.mark.mpi
@pytest.mark.skipif(not MPIRUN.exists(), reason="no mpirun in this environment")
@pytest.mark.mpich_will_do
def test_under_mpi_a_rank_that_is_not_found_may_be_on_another_host(start):
    job = start(
        2,
        """
        if rank == 1:  # From here, it now looks as a rank on another host does.
            os.dup2(os.open(os.devnull, os.O_RDONLY), world._runtime._history.descriptor)
        world.barrier()
        if rank == 0:
            world.all_reduce(x)
        """,
        mpirun=True,
    )
    report = job.until(lambda job: job["holders"] and job["ranks"][0]["recent"])
    assert report["ranks"][1]["state"] == "not visible"
    assert "Holding up rank 0: rank 1 (not visible here: on another host" in job.text()


def test_names_match_in_order_and_stay_plain_text(start):
    job = start(
        3,
        r"""
        names = ["\x1b[2J\x9b\n\u202e", "é" * 100, "é" * 100][: 3 - rank]
        works = [world.barrier(name=name, sync_op=False) for name in names if rank < 2]
        """,
        name="\x1b]0;title\a.py",
    )
    report = job.until_waiting(3, 2, 0)
    assert needs(report) == [[[2], [2], [1, 2]], [[2], [2]], []]
    assert report["ranks"][0]["waiting"][1]["name"] == "é" * 24 + "..."
    text = job.text()
    assert r"name='\x1b[2J\x9b\n\u202e'" in text
    assert r"\x1b]0;title\x07.py" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.thorough
def test_a_full_history_is_not_taken_for_a_missing_call(start):
    job = start(
        3,
        """
        if rank == 1:
            receives = [world.recv_object(2, sync_op=False) for _ in range(1100)]
        if rank < 2:
            world.barrier()
        """,
    )
    report = job.until_waiting(1, history.RING_RECORDS - 32, 0)
    assert [rank["overflowing"] for rank in report["ranks"]] == [False, True, False]
    assert needs(report)[0] == [[2]]
    assert "987 more, and perhaps others" in job.text()


@pytest.mark.thorough
def test_a_job_at_full_speed_is_read_without_errors(start):
    job = start(2, "while True: world.all_reduce(x), world.barrier(name='b')")
    for _ in range(3):
        report = job.until(lambda job: all(rank["recent"] for rank in job["ranks"]))
        assert report["deadlocks"] == []
        calls = {op["call"] for rank in report["ranks"] for op in rank["recent"]}
        assert calls <= {"all_reduce(float32[4])", "barrier(name='b')"}


@pytest.mark.thorough
def test_filters(start):
    first, second = (start(1, "world.barrier()", name=name) for name in ("one.py", "two.py"))
    report = first.until(lambda job: job["ranks"][0]["recent"])
    second.until(lambda job: job["ranks"][0]["recent"])
    for chosen in ([report["ranks"][0]["pid"]], [os.getpid(), "--job", report["world"][:12]]):
        text = status(*chosen).stdout
        assert "one.py, 1 rank\n" in text
        assert "two.py" not in text
        assert "No rank is holding the others up." in text

    result = status(second.launcher.pid, "--job", report["world"], "--json")
    assert (result.returncode, json.loads(result.stdout)) == (1, {"format_version": 1, "jobs": []})
    result = status("--recent=-1")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("description", "complaint"),
    [(b'{"format_version": 3}', "it has format version 3"), (b"\xff{", "it is damaged")],
)
def test_a_history_that_cannot_be_read_is_a_warning(description, complaint, tmp_path):
    os.mkfifo(tmp_path / history.FILE_NAME)
    pipe = os.open(tmp_path / history.FILE_NAME, os.O_RDONLY | os.O_NONBLOCK)  # To be passed over.
    file = memory_files.create(history.FILE_NAME)
    os.pwrite(file, description.ljust(history.RANK_BYTES), history.RING_BYTES)
    with subprocess.Popen(["sleep", str(DEADLINE)], pass_fds=[pipe, file]) as holder:
        os.close(pipe)
        os.close(file)
        try:
            result = status(holder.pid)
        finally:
            holder.kill()
    assert result.returncode == 1
    assert f"history of process {holder.pid}: {complaint}" in result.stderr
    assert result.stdout == "No matching job of this user is running on this host.\n"


def test_torn_records_are_left_out():
    def record(serial, key=1, verb=0, state=0, name_bytes=0):
        return RECORD.pack(serial, 1, key, 0, 0, 0, -1, verb, 0, state, name_bytes, b"", 0, b"")

    assert RECORD.size == RECORD_BYTES
    steady = record(9) + record(0) + record(3, verb=200) + record(4, state=9) + record(2)
    steady += record(5, name_bytes=49)
    operations = decode_ring(steady + record(6), steady + record(6, key=2), now=0)
    assert [operation.serial for operation in operations] == [2, 9]
