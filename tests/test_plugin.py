"""The pytest plugin, tried by running pytest on small suites."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from aiocoll._cli.mpirun import find_mpirun

PYTHON = [sys.executable]
AIOCOLL_RUN = [sys.executable, "-m", "aiocoll", "run", "-n", "2"]
INI = "[pytest]\nasyncio_default_fixture_loop_scope = function\nfilterwarnings = error\n"
IMPORTS = """\
import asyncio, ctypes, logging, os, signal, sys, time, warnings
from pathlib import Path
import numpy as np, pytest, aiocoll
ranks = pytest.mark.ranks
def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\\n")
"""


@dataclass
class Run:
    code: int
    output: str
    outcomes: dict[str, str]  # By test name: passed, failure, error, skipped or xfail.
    details: dict[str, str]

    def __repr__(self):
        return self.output

    def not_passed(self):
        return {name: outcome for name, outcome in self.outcomes.items() if outcome != "passed"}


class Suite:
    def __init__(self, directory):
        self.directory = directory
        self.environment = {**os.environ, "COLUMNS": "200", "PY_COLORS": "0"}
        for name in ("PYTEST_ADDOPTS", "AIOCOLL_TRANSPORT"):
            self.environment.pop(name, None)
        (directory / "pytest.ini").write_text(INI)

    def write(self, source, name="test_it.py"):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(IMPORTS + textwrap.dedent(source))

    def start(self, *arguments, launcher=PYTHON):
        return subprocess.Popen(
            [*launcher, "-m", "pytest", "--junitxml=report.xml", "--basetemp=tmp", *arguments],
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, launcher=PYTHON):
        with self.start(*arguments, launcher=launcher) as process:
            try:
                output = process.communicate(timeout=120)[0]
            finally:
                process.terminate()
        run = Run(process.returncode, output, {}, {})
        assert (self.directory / "report.xml").exists(), output
        for case in ElementTree.parse(self.directory / "report.xml").iter("testcase"):
            name = case.get("name")
            run.outcomes[name] = "passed"
            for child in case:
                if child.tag in ("failure", "error", "skipped"):
                    is_xfail = child.get("type") == "pytest.xfail"
                    run.outcomes[name] = "xfail" if is_xfail else child.tag
                    run.details[name] = f"{child.get('message')}\n{child.text}"
        return run

    def notes(self):
        path = self.directory / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def processes(self):
        """Every process of a run works in the suite's directory."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "cwd").readlink() == self.directory:
                    found.append(int(entry.name))
        return found


def under_mpirun():
    return [*find_mpirun(), "-n", "2", *PYTHON]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def suite(tmp_path):
    suite = Suite(tmp_path.resolve())
    yield suite
    assert eventually(lambda: not suite.processes())


def test_markers_make_items_and_combine(suite):
    suite.write("""
        pytestmark = ranks(2, transport="shm")

        def test_module(world):
            assert world.size == 2

        @ranks(1, 3)
        class TestClass:
            def test_inherited(self, world, request):
                assert f"[{world.size}rank" in request.node.name

            @ranks(2, transport=["shm", "auto"])
            def test_own(self, world):
                assert world.size == 2

        @pytest.fixture(params=[pytest.param("slow", marks=ranks(timeout=0.3)), "plain"])
        def speed(request):
            return request.param

        @ranks(timeout=50)
        def test_parameter(speed):
            time.sleep(50 if speed == "slow" else 0.4)

        @pytest.mark.parametrize("n", [pytest.param(1, marks=ranks(3))])
        def test_count_on_parameter(n): ...
    """)
    run = suite.run()
    assert run.outcomes == {
        "test_module[2ranks]": "passed",
        "test_inherited[1rank]": "passed",
        "test_inherited[3ranks]": "passed",
        "test_own[2ranks-shm]": "passed",
        "test_own[2ranks-auto]": "passed",
        "test_parameter[slow-2ranks]": "failure",
        "test_parameter[plain-2ranks]": "passed",
        "test_count_on_parameter[1-2ranks]": "error",
    }, run
    assert "within 0.3 s" in run.details["test_parameter[slow-2ranks]"]
    assert "only keywords" in run.details["test_count_on_parameter[1-2ranks]"]


def test_bad_markers_are_explained(suite):
    complaints = {
        "0": "positive integer",
        "[2, 3]": "as in ranks(2, 3)",
        "2, timout=1": "not timout",
        "2, timeout=-1": "timeout must be",
        "2, transport=[]": "transport must be",
        "2, launcher='srun'": "launcher must be",
        "2, may_die=1": "may_die must be a list",
        "2, may_die=[2]": "the last rank is 1",
    }
    for number, arguments in enumerate(complaints):
        suite.write(f"@ranks({arguments})\ndef test(world): ...", f"test_{number}.py")
    run = suite.run()
    assert run.code == pytest.ExitCode.INTERRUPTED
    for number, complaint in enumerate(complaints.values()):
        assert complaint in run.details[f"test_{number}"]


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_pytest_features_work_on_ranks(suite, mode):
    suite.write(
        """
        import pytest_asyncio

        def lasting(scope):
            @pytest.fixture(scope=scope, name=f"per_{scope}")
            def fixture():
                rank = os.environ.get("AIOCOLL_RANK")
                note(f"{scope} up {rank}")
                yield
                note(f"{scope} down {rank}")
            return fixture

        session, module = lasting("session"), lasting("module")

        @pytest_asyncio.fixture
        async def total(world):
            yield await world.all_reduce(1)
            await world.barrier()

        def pytest_collection_modifyitems(items):
            for item in items:
                if "marked_late" in item.name:
                    item.add_marker(pytest.mark.xfail(strict=True))
        """,
        "tests/conftest.py",
    )
    suite.write(
        "@ranks(2)\nasync def test_imported(world, per_session, per_module): await world.barrier()",
        "tests/shared.py",
    )
    suite.write("from shared import *", "tests/test_b.py")
    suite.write(
        """
        from hypothesis import HealthCheck, given, settings, strategies
        pytestmark = ranks(2)

        async def test_unmarked_coroutine(world, total, per_session, per_module):
            assert total == await world.all_reduce(1) == 2

        @pytest.mark.asyncio
        @pytest.mark.parametrize("n", [1, 2])
        async def test_marked_coroutine(world, n, per_module):
            assert await world.all_reduce(n) == 2 * n

        def test_builtin_fixtures(world, tmp_path, caplog, capsys, record_property):
            logging.getLogger().warning("rank %d", world.rank)
            print("said")
            assert (caplog.messages, capsys.readouterr().out) == ([f"rank {world.rank}"], "said\\n")
            assert len(set(world.all_gather_object(tmp_path).result())) == 2
            record_property("colour", "blue")
            with pytest.warns(UserWarning):
                warnings.warn("expected")

        @settings(suppress_health_check=list(HealthCheck), deadline=None, max_examples=20)
        @given(strategies.integers())
        def test_hypothesis(world, n):
            assert world.all_gather_object(n).result() == [n, n]

        def test_warning_is_error(world):
            warnings.warn("unexpected")

        @pytest.mark.filterwarnings("default")
        def test_warning_is_shown():
            warnings.warn("take care")

        def test_one_rank_skips(world):
            if world.rank == 1:
                pytest.importorskip("no_such_module")
            world.barrier()

        @ranks(500)
        @pytest.mark.skipif(True, reason="launches nothing")
        def test_skip_mark(world): ...

        @pytest.mark.xfail(strict=True, raises=KeyError)
        @pytest.mark.parametrize("waits", [False, True])
        def test_one_rank_xfails(world, waits):
            if world.rank == 1:
                raise KeyError
            if waits:
                world.barrier()

        def test_marked_late(world):
            assert world.rank == 0

        @pytest.mark.xfail(strict=True)
        def test_xpass(world): ...
        """,
        "tests/test_a.py",
    )
    run = suite.run(f"--asyncio-mode={mode}")
    assert run.not_passed() == {
        "test_warning_is_error[2ranks]": "failure",
        "test_one_rank_skips[2ranks]": "skipped",
        "test_skip_mark[500ranks]": "skipped",
        "test_one_rank_xfails[False-2ranks]": "xfail",
        "test_one_rank_xfails[True-2ranks]": "xfail",
        "test_marked_late[2ranks]": "xfail",
        "test_xpass[2ranks]": "failure",
    }, run
    assert len(run.outcomes) == 14
    assert "UserWarning: take care" in run.output
    assert 'name="colour" value="blue"' in (suite.directory / "report.xml").read_text()
    for rank in "01":
        steps = [note[:-2] for note in suite.notes() if note.endswith(rank)]
        assert steps == ["session up", *["module up", "module down"] * 2, "session down"]
    assert len(suite.notes()) == 12


def test_ranks_are_reused_and_groups_are_not(suite):
    suite.write("""
        pytestmark = ranks(2)
        kept = []

        @pytest.fixture
        def world_options():
            return {"timeout": 0.05}

        @pytest.fixture(scope="module")
        def lasting():
            with aiocoll.init() as group:
                yield group

        @pytest.mark.parametrize("n", range(3))
        def test_leaves_a_mess(world, lasting, n):
            note(os.getpid())
            assert all("closed" in repr(group) for group in kept)
            lasting.barrier()
            kept.extend([world, aiocoll.init()])
            kept.append(kept[-1].split(0).result())
            for group in kept[-3:]:
                group.send(np.zeros(1 << 20), 1 - world.rank, sync_op=False)
            time.sleep(0.1 * world.rank)

        def test_options(world, lasting):
            if world.rank == 0:
                with pytest.raises(aiocoll.OperationTimeout):
                    world.barrier()
            lasting.barrier()
    """)
    run = suite.run()
    assert list(run.outcomes.values()) == ["passed"] * 4, run
    assert len(set(suite.notes())) == 2


@pytest.mark.parametrize("launcher", ["auto", pytest.param("mpirun", marks=pytest.mark.mpi)])
def test_idle_ranks_sleep_and_are_replaced_if_they_die(suite, launcher):
    suite.write(f"""
        on_ranks = ranks(2, launcher={launcher!r})

        @on_ranks
        def test_before(world):
            note(os.getpid())

        def test_between():
            pids = Path("notes").read_text().split()
            def states():
                time.sleep(0.02)
                return "".join(Path("/proc", pid, "stat").read_text().split()[2] for pid in pids)
            assert any(states() == "SS" for _ in range(500))
            os.kill(int(pids[0]), signal.SIGKILL)
            while Path("/proc", pids[0]).exists():
                time.sleep(0.01)
            time.sleep(0.2)

        @on_ranks
        def test_after(world):
            note(os.getpid())
    """)
    run = suite.run()
    assert list(run.outcomes.values()) == ["passed"] * 3, run
    assert len(set(suite.notes())) == 4


def test_unmarked_tests_stay_in_the_process(suite):
    suite.write(
        """
        @pytest.fixture(scope="module")
        def resource():
            yield
            note("released")

        async def test_alone(world, resource):
            assert await world.all_reduce(1) == 1
            assert "AIOCOLL_RANK" not in os.environ

        @ranks(2)
        def test_last_of_module(): ...
        """,
        "test_a.py",
    )
    suite.write(
        """
        @pytest.fixture
        def world():
            return "another kind"

        def test_own_fixture(world):
            assert Path("notes").read_text() == "released\\n"
            assert world == "another kind"
        """,
        "test_b.py",
    )
    run = suite.run()
    assert list(run.outcomes.values()) == ["passed"] * 3, run


def test_a_failure_gives_one_report_with_its_cause_first(suite):
    suite.write("""
        @ranks(3)
        async def test_assertion(world):
            print(f"output of {world.rank}")
            other = await aiocoll.init_async()
            assert world.rank != 1
            await (world if world.rank else other).barrier()

        @ranks(3)
        def test_two_causes(world):
            if world.rank == 2:
                raise KeyError("first")
            with pytest.raises(aiocoll.PeerFailedError):
                world.recv_object(2)
            time.sleep(0.1)
            raise ValueError("second")

        @pytest.fixture
        def fragile(request):
            is_chosen = os.environ["AIOCOLL_RANK"] == "1"
            assert not (is_chosen and request.param == "setup")
            yield
            assert not is_chosen

        @ranks(3)
        @pytest.mark.parametrize("fragile", ["setup", "teardown"], indirect=True)
        def test_fixture(fragile, world): ...

        @ranks(3)
        def test_next(world):
            world.barrier()
    """)
    run = suite.run()
    assert run.not_passed() == {
        "test_assertion[3ranks]": "failure",
        "test_two_causes[3ranks]": "failure",
        "test_fixture[setup-3ranks]": "error",
        "test_fixture[teardown-3ranks]": "error",
    }, run
    assert "2 failed, 2 passed, 2 errors" in run.output
    assert "did not finish" not in run.output
    report = run.details["test_assertion[3ranks]"]
    assert report.startswith("rank 1: assert 1 != 1")
    assert report.count("def test_assertion") == 1
    assert report.count("then got aiocoll.PeerFailedError") == 2
    assert re.search("Captured stdout on rank 1 -+\noutput of 1", run.output)
    report = run.details["test_two_causes[3ranks]"]
    assert re.search("(?s)^rank 2: KeyError.*ranks 0, 1 failed too.*ValueError: second", report)


def test_crashes_and_deaths(suite):
    suite.write("""
        pytestmark = ranks(2)
        ENDS = {
            "abort": os.abort,
            "_exit": lambda: os._exit(0),
            "exit": lambda: sys.exit(3),
            "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        }

        @pytest.fixture(autouse=True)
        def no_core():
            import resource
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        @pytest.mark.parametrize("end", ["abort", "_exit"])
        def test_crash(world, end):
            if world.rank == 1:
                print("last words")
                ENDS[end]()
            world.barrier()

        @ranks(may_die=[1])
        @pytest.mark.parametrize("end", ["_exit", "exit", "stop"])
        def test_allowed(world, end):
            if world.rank == 1:
                ENDS[end]()
            with pytest.raises(aiocoll.CommunicationError):
                world.recv_object(1, timeout=0.2)

        @ranks(may_die=[1])
        def test_survivor_fails(world):
            if world.rank == 1:
                os._exit(1)
            world.barrier()

        def test_next(world):
            world.barrier()
    """)
    run = suite.run()
    assert run.not_passed() == {
        "test_crash[abort-2ranks]": "failure",
        "test_crash[_exit-2ranks]": "failure",
        "test_survivor_fails[2ranks]": "failure",
    }, run
    assert len(run.outcomes) == 7
    assert run.details["test_crash[abort-2ranks]"].startswith("rank 1 was killed by SIGABRT")
    assert run.details["test_crash[_exit-2ranks]"].startswith("rank 1 exited with code 0")
    assert "PeerFailedError" in run.details["test_survivor_fails[2ranks]"].splitlines()[0]
    assert run.output.count("last words") == 2
    assert re.search(r"line \d+ in test_crash", run.output)


def test_a_hang_says_where_each_rank_is(suite):
    suite.write("""
        async def wait_for_news(world):
            await world.recv(np.zeros(3), 1, tag=7)

        def hold_the_gil():
            ctypes.PyDLL(None).sleep(100)

        def stop():
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(100)

        @ranks(4)
        async def test_hang(world):
            if world.rank == 0:
                await wait_for_news(world)
            elif world.rank < 3:
                (hold_the_gil if world.rank == 1 else stop)()

        @ranks(1)
        def test_next(world): ...
    """)
    run = suite.run("-o", "aiocoll_timeout=2")
    assert run.outcomes == {"test_hang[4ranks]": "failure", "test_next[1rank]": "passed"}, run
    head, *ranks = re.split(r"\nrank \d:\n", run.details["test_hang[4ranks]"])[-4:]
    assert "ranks 0-2 did not finish within 2 s\nrank 3 had finished" in head
    assert re.search(r"(?s)recv\(float64\[3\], src=1, tag=7\).*in wait_for_news", ranks[0])
    assert re.search("(?s)holding the GIL.*in hold_the_gil", ranks[1])
    assert re.search("(?s)stopped.*in stop", ranks[2])


def test_endless_output_is_cut_in_the_middle(suite):
    suite.write("""
        @ranks(1)
        def test():
            print("the", "beginning")
            for _ in range(200):
                print("x" * 99_999)
            print("the", "end")
            os._exit(1)
    """)
    output = suite.run().output
    assert len(output) < 4 << 20
    assert -1 < output.find("the beginning") < output.find("left out]") < output.find("the end")


def test_command_line_options(suite):
    (suite.directory / "pytest.ini").rename(suite.directory / "other.ini")
    suite.write("@pytest.fixture\ndef extra(): return 5", "extra_plugin.py")
    suite.write("""
        @ranks(2)
        @pytest.mark.parametrize("n", [1, 2, 3, 4])
        def test_n(world, extra, n):
            print(f"<{n} on {world.rank}>")
            assert n != 3
    """)
    common = ["-c", "other.ini", "--rootdir=.", "-p", "extra_plugin"]
    run = suite.run(*common, "-x", "-s", "-k", "not 1", "test_it.py::test_n")
    assert run.outcomes == {"test_n[2-2ranks]": "passed", "test_n[3-2ranks]": "failure"}, run
    assert run.output.count("<2 on 1>") == run.output.count("test session starts") == 1
    assert suite.run(*common, "--lf").outcomes == {"test_n[3-2ranks]": "failure"}


def test_without_pytest_asyncio(suite):
    (suite.directory / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    suite.write("@ranks(2)\nasync def test(world): note(await world.all_reduce(1))")
    run = suite.run("-p", "no:asyncio")
    assert (run.code, suite.notes()) == (0, ["2", "2"]), run


def test_ranks_that_cannot_start_or_find_the_test(suite):
    suite.write("assert os.environ.get('AIOCOLL_SIZE') != '1', 'no start'", "conftest.py")
    suite.write("""
        @ranks(1)
        def test_start(): ...

        @ranks(2)
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_find(pid): ...
    """)
    run = suite.run()
    assert list(run.outcomes.values()) == ["error", "error"], run
    start, find = run.details.values()
    assert re.search("(?s)could not be started.*no start", start)
    assert "the same in every process" in find


@pytest.mark.parametrize(
    ("signum", "launcher"),
    [
        (signal.SIGINT, "auto"),
        (signal.SIGKILL, "auto"),
        pytest.param(signal.SIGKILL, "mpirun", marks=pytest.mark.mpi),
    ],
)
def test_ranks_end_with_pytest(suite, signum, launcher):
    suite.write("signal.signal(signal.SIGINT, signal.default_int_handler)", "conftest.py")
    suite.write(f"""
        @ranks(2, launcher={launcher!r})
        def test(world):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            note("running")
            time.sleep(1000)
    """)
    with suite.start() as process:
        try:
            assert eventually(lambda: len(suite.notes()) == 2)
            assert len(suite.processes()) > 2
            process.send_signal(signum)
            process.communicate(timeout=60)
        finally:
            process.kill()
    assert eventually(lambda: not suite.processes())


@pytest.mark.mpi
def test_ranks_started_by_mpirun(suite):
    for name in [name for name in suite.environment if name.startswith(("OMPI_", "PRTE_"))]:
        del suite.environment[name]
    suite.write("""
        pytestmark = ranks(3)

        @pytest.fixture(params=[pytest.param("mpi", marks=ranks(transport="mpi")), "shm"])
        def route(request):
            return request.param

        def test_route(route, world):
            assert ("mpi4py.MPI" in sys.modules) == (route == "mpi")
            assert world.all_reduce(1).result() == 3

        @ranks(transport="mpi")
        def test_failure(world):
            assert world.rank != 2
            world.barrier()

        @ranks(launcher="mpirun")
        def test_crash(world):
            if world.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            world.barrier()

        @ranks(launcher="mpirun")
        def test_next(world):
            from mpi4py import MPI
            assert MPI.COMM_WORLD.allreduce(1) == 3
    """)
    run = suite.run()
    assert run.not_passed() == {
        "test_failure[3ranks]": "failure",
        "test_crash[3ranks]": "failure",
    }, run
    assert len(run.outcomes) == 5
    assert run.details["test_failure[3ranks]"].startswith("rank 2: assert 2 != 2")
    assert run.details["test_crash[3ranks]"].startswith("rank 1 was killed by SIGKILL")


def test_no_mpirun_means_a_skip(suite):
    suite.write("import shutil\nshutil.which = lambda *_, **__: None", "conftest.py")
    suite.write("@ranks(2, transport='mpi')\ndef test(world): ...")
    run = suite.run()
    assert run.outcomes == {"test[2ranks]": "skipped"}, run
    assert "there is no mpirun" in run.details["test[2ranks]"]


@pytest.fixture(params=[pytest.param("mpirun", marks=pytest.mark.mpi), "aiocoll run"])
def launcher(request):
    return under_mpirun() if request.param == "mpirun" else AIOCOLL_RUN


def test_under_a_launcher(suite, launcher):
    suite.write("""
        @ranks(2, 3)
        async def test_fails(world):
            print(f"output of {world.rank}")
            assert world.rank != 1
            await world.barrier()

        @ranks(2, timeout=1)
        async def test_hangs(world):
            await (world.barrier() if world.rank else asyncio.sleep(1000))

        @ranks(2, may_die=[1])
        def test_would_die(world): ...

        def test_takes_all_ranks(world, tmp_path):
            x = np.ones(1)
            aiocoll.stream.all_reduce(x)
            assert x == world.size == len(set(world.all_gather_object(tmp_path).result())) == 2
            assert aiocoll._runtime.oldest_world() is world
    """)
    run = suite.run(launcher=launcher)
    assert run.outcomes == {
        "test_fails[2ranks]": "failure",
        "test_fails[3ranks]": "skipped",
        "test_hangs[2ranks]": "failure",
        "test_would_die[2ranks]": "skipped",
        "test_takes_all_ranks": "passed",
    }, run
    assert run.code == 1
    assert run.output.count("test session starts") == run.output.count("2 failed, 1 passed") == 1
    assert "output of 1" in run.output
    assert run.details["test_fails[2ranks]"].startswith("rank 1: assert 1 != 1")
    assert "started 2 ranks" in run.details["test_fails[3ranks]"]
    assert "waiting for barrier()" in run.details["test_hangs[2ranks]"]


@pytest.mark.mpi
@pytest.mark.parametrize("stuck", [0, 1])
def test_a_rank_stuck_in_mpi_ends_the_job_with_a_report(suite, stuck):
    suite.write(f"""
        @ranks(2, timeout=1)
        def test_fails(world):
            from mpi4py import MPI
            assert world.rank == {stuck}
            MPI.COMM_WORLD.Barrier()

        @ranks(2)
        def test_not_reached(world): ...
    """)
    run = suite.run(launcher=under_mpirun())
    assert run.outcomes == {"test_fails[2ranks]": "failure"}, run
    assert run.code != 0
    assert re.search(f"(?s)^rank {1 - stuck}: assert.*Barrier", run.details["test_fails[2ranks]"])
    assert "1 failed" in run.output


def test_a_launched_suite_without_the_marker_is_left_alone(suite):
    suite.write("def test(): note('ran')")
    with suite.start("--junitxml=", launcher=AIOCOLL_RUN) as process:
        output = process.communicate(timeout=120)[0]
    assert output.count("test session starts") == output.count("1 passed") == 2
    assert suite.notes() == ["ran", "ran"]
