"""The pytest plugin: what it reports when a rank fails, crashes or hangs."""

import re

import pytest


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


@pytest.mark.thorough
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


@pytest.mark.thorough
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
