"""The pytest plugin: markers, fixtures and the reuse of ranks."""

import pytest


@pytest.mark.thorough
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
    # Hypothesis draws at random on a desk, and not where it finds CI set.
    suite.environment.pop("CI", None)
    suite.environment |= {"CI": "true"} if mode == "auto" else {}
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
@pytest.mark.thorough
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
