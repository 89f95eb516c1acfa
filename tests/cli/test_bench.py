"""`aiocoll bench` on real ranks, at sizes too small to mean anything."""

import json
import math
import os
import pty
import re
import select
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import MPI_ENVIRONMENT, MPIRUN, ROOT, TESTS

from aiocoll._cli.main import main
from aiocoll._errors import CommandError
from aiocoll._launch.mpirun import exec_mpirun

DEADLINE = 120
AIOCOLL = [sys.executable, "-m", "aiocoll"]
BENCH = [*AIOCOLL, "bench", "--duration", "0.005", "--sizes", "8,3K"]
# For 3 ranks: the factor from nccl-tests, and the bytes that a request for 8 turns into.
OPERATIONS = {
    "all_reduce": (4 / 3, 8),
    "broadcast": (1, 8),
    "all_gather": (2 / 3, 12),
    "reduce_scatter": (2 / 3, 12),
    "all_to_all": (2 / 3, 12),
    "sendrecv": (1, 8),
    "round_trip": (2, 8),
}
SAVED = TESTS / "data" / "bench-v1.json"


@pytest.fixture
def run(tmp_path):
    def run(*command, exit_code=0, **environment):
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def measure_on_these_ranks(world, tmp_path):
    """The command joins the job of the test's ranks, which spares starting others."""

    def measure(*options):
        assert main([*BENCH[len(AIOCOLL) :], *options, f"--json={tmp_path / 'out.json'}"]) == 0
        text = None if world.rank else (tmp_path / "out.json").read_text()
        return json.loads(world.broadcast_object(text, 0).result())

    return measure


@pytest.mark.ranks(3)
@pytest.mark.parametrize("world_options", [{}], ids=["shm"])
@pytest.mark.parametrize("op", OPERATIONS)
def test_bandwidths_follow_nccl_tests(measure_on_these_ranks, op):
    bus_factor, smallest = OPERATIONS[op]
    document = measure_on_these_ranks("--op", op)
    assert (document["format_version"], document["op"], document["ranks"]) == (1, op, 3)
    assert document["correct"] is True
    assert [result["bytes"] for result in document["results"]] == [smallest, 3072]
    for result in document["results"]:
        timing = result["aiocoll"]
        assert timing["algbw_gb_per_s"] == pytest.approx(result["bytes"] / timing["time_us"] / 1e3)
        assert timing["busbw_gb_per_s"] == pytest.approx(timing["algbw_gb_per_s"] * bus_factor)
        assert result["mpi"] is None


def test_a_json_file_comes_with_a_plain_table(run, tmp_path):
    table = run(*BENCH, "--dtype", "bfloat16", "--json", "out.json").stdout
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["dtype"], document["ranks"]) == ("bfloat16", 2)
    rows = [line.split() for line in table.splitlines()[2:]]
    times = [f"{result['aiocoll']['time_us']:.2f}" for result in document["results"]]
    assert [[*row[:3], row[-1]] for row in rows] == [
        ["8", "B", times[0], "ok"],
        ["3", "KiB", times[1], "ok"],
    ]
    assert table.replace("\n", "").isprintable()


@pytest.mark.mpi
@pytest.mark.mpich_will_do
@pytest.mark.ranks(2, launcher="mpirun")
@pytest.mark.parametrize("world_options", [{}], ids=["shm"])
@pytest.mark.parametrize("op", OPERATIONS)
def test_compare_times_both(measure_on_these_ranks, op):
    document = measure_on_these_ranks("--compare", "--op", op)
    assert (document["ranks"], document["correct"]) == (2, True)
    assert "MPI" in document["mpi_library"]
    ratios = [r["mpi"]["time_us"] / r["aiocoll"]["time_us"] for r in document["results"]]
    assert [result["speedup"] for result in document["results"]] == pytest.approx(ratios)
    assert document["geometric_mean_speedup"] == pytest.approx(math.sqrt(ratios[0] * ratios[1]))


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_under_a_launcher_it_joins_that_job(run):
    command = [MPIRUN, "-n", "2", *BENCH, "--compare", "--transport", "mpi"]
    title, library, _columns, *rows, mean = run(*command, **MPI_ENVIRONMENT).stdout.splitlines()
    assert title == "awaited all_reduce, float32, 2 ranks, transport mpi"
    assert "MPI" in library and "in the same job" in library
    assert [row.split()[-1] for row in rows] == ["ok", "ok"]
    assert mean.startswith("geometric mean speedup: ")


def words_in(picture):
    texts = ElementTree.parse(picture).iter("{http://www.w3.org/2000/svg}text")
    return {text.text for text in texts}


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_compare_starts_mpirun_and_the_plot_shows_what_it_measured(run, tmp_path):
    options = ["--compare", "--turns=2", "--json", "--plot", "speed.svg"]
    document = json.loads(run(*BENCH, *options).stdout)
    assert re.fullmatch("in a job of its own, at THREAD_SINGLE, .* 2 turns", document["mpi_setup"])
    speedups = {f"{result['speedup']:.2f}x" for result in document["results"]}
    legend = {"aiocoll", f"blocking {document['mpi_library']}"}
    assert {"8 B", "3 KiB"} | speedups | legend <= words_in(tmp_path / "speed.svg")


def test_version_1_results_are_read_and_their_text_stays_text(run, tmp_path):
    document = json.loads(SAVED.read_text()) | {"mpi_library": "<b>$\\x$ & \x1b[2J"}
    (tmp_path / "old.json").write_text(json.dumps(document))
    table = run(*BENCH, "--load", "old.json", "--plot", "old.svg").stdout
    times = [f"{result['mpi']['time_us']:.2f}" for result in document["results"]]
    assert [row.split()[5] for row in table.splitlines()[3:-1]] == times
    assert table.replace("\n", "").isprintable()
    assert r"blocking <b>$\x$ & \x1b[2J" in words_in(tmp_path / "old.svg")

    (tmp_path / "new.json").write_text(json.dumps(document | {"format_version": 2}))
    assert "format version 2" in run(*BENCH, "--load", "new.json", exit_code=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_are_read_as_windows_saves_them(run, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(SAVED.read_text(), encoding, newline="\r\n")
    assert run(*BENCH, "--load", "saved.json").stdout == run(*BENCH, "--load", SAVED).stdout


def test_the_surroundings_cause_no_traceback(run):
    result = run(*BENCH, "-n", "1", exit_code=2, AIOCOLL_TRACE=os.devnull)
    assert "error: AIOCOLL_TRACE" in result.stderr and "Traceback" not in result.stderr
    load = [*AIOCOLL, "bench", "--load", SAVED]
    result = run("sh", "-c", '"$@" --json > /dev/full', "sh", *load, exit_code=2)
    assert result.stderr.count("\n") == 1
    run(*load, "--plot", "a.svg", MPLBACKEND="absent")


def test_a_terminal_gets_progress():
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "wb") as terminal:
        subprocess.run(BENCH, stdin=subprocess.DEVNULL, stdout=terminal, timeout=DEADLINE)
        shown = b""
        while shown.count(b" ok") < 2 and select.select([screen], [], [], 10)[0]:
            shown += screen.read(4096)
    assert b"measuring 3 KiB (2 of 2)\r\n\x1b[A\x1b[K      3 KiB" in shown


def test_a_checkout_in_the_current_directory_is_not_taken_for_the_package(run, tmp_path):
    (tmp_path / "aiocoll").mkdir()
    (tmp_path / "aiocoll" / "__init__.py").write_text("raise ImportError('not built')")
    assert " ok" in run(Path(sys.executable).with_name("aiocoll"), *BENCH[len(AIOCOLL) :]).stdout


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_the_other_comparisons_run(run):
    script = ROOT / "benchmarks" / "variants.py"
    command = [MPIRUN, "-n", "2", sys.executable, script, "--sizes=1K", "--duration=0.005"]
    tables = run(*command, **MPI_ENVIRONMENT).stdout.strip().split("\n\n")
    # Both times, and not their ratio: on a busy machine that can round to 0.
    assert [min(map(float, table.split()[-4:-2])) > 0 for table in tables] == [True] * 6


@pytest.mark.mpi
@pytest.mark.mpich_will_do
def test_the_benchmarks_against_mpi_run(run):
    folder, briefly = ROOT / "benchmarks", "--duration=0.002"
    shapes = ["late_ranks", "halo", "axis_orders", "objects", "uneven"]
    command = [MPIRUN, "-n", "2", sys.executable, folder / "programs.py", briefly, *shapes]
    _heading, *rows = run(*command, **MPI_ENVIRONMENT).stdout.splitlines()
    assert [float(row.split()[-1]) > 0 for row in rows] == [True] * 15
    options = [briefly, "--ops=broadcast", "--sizes=8", "--turns=1"]
    table = run(sys.executable, folder / "against_mpi.py", sys.prefix, *options).stdout
    assert re.search(r"geometric mean ([\d.]+), worst \1", table)


def test_one_wrong_element_on_one_rank_fails_the_run(run, tmp_path):
    (tmp_path / "faulty.py").write_text("""
import dataclasses, sys
from aiocoll._cli.bench.operations import OPERATIONS
from aiocoll._cli.main import main

sound = OPERATIONS["all_reduce"]

async def faulty(world, arrays, calls):
    await sound.aiocoll_loop(world, arrays, calls)
    if world.rank == 1 and arrays.x.size > 2:
        arrays.x[-1] *= 2

OPERATIONS["all_reduce"] = dataclasses.replace(sound, aiocoll_loop=faulty)
sys.exit(main())
""")
    result = run(*AIOCOLL, "run", "-n", "2", "faulty.py", *BENCH[len(AIOCOLL) :], exit_code=1)
    assert [row.split()[-1] for row in result.stdout.splitlines()[2:]] == ["ok", "WRONG"]
    assert "results differ from NumPy's at 3 KiB" in result.stderr


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--sizes 8,1X", "'1X' is not a size"),
        ("--sizes 0", "'0' is not a size"),
        ("--compare --dtype float16", "float16 is not one"),
        ("--json missing/out.json", "cannot write missing/out.json"),
        ("--sizes 8,100000G", "100000 GiB is too large"),
        ("--json .", "it is a directory"),
        ("--plot out.gif", "ends in .svg, .png, .pdf"),
        ("--transport pigeon", "transport must be one of"),
        ("--op round_trip -n 1", "needs 2 ranks"),
        ("--load /dev/null", "is not what `aiocoll bench --json` writes"),
    ],
)
def test_a_mistake_gets_one_line(options, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main([*BENCH[len(AIOCOLL) :], *options.split()]))
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_a_rank_count_must_agree_with_the_launcher(run):
    result = run(*AIOCOLL, "run", "-n", "2", *BENCH[1:], "-n", "3", exit_code=2)
    assert "-n is 3, but the launcher's job has size 2" in result.stderr


def test_a_missing_mpirun_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CommandError, match=r"no mpirun .* aiocoll\[mpich\]"):
        exec_mpirun(["true"], 2)
