"""The scientific examples, the task farm and the resilient training get the right answers."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest
from support import MPI_ENVIRONMENT, MPIRUN, ROOT

DEADLINE = 120
EXAMPLES = ROOT / "examples"
PRIMES_BELOW_200_000 = 17984

needs_mpirun = pytest.mark.skipif(not MPIRUN.exists(), reason="no mpirun in this environment")
needs_matplotlib = pytest.mark.skipif(
    importlib.util.find_spec("matplotlib") is None, reason="the example needs matplotlib"
)


def aiocoll_run(ranks, *options):
    return [sys.executable, "-m", "aiocoll", "run", "-n", str(ranks), *options]


def mpirun(ranks):
    return [MPIRUN, "-n", str(ranks), "env", "AIOCOLL_TRANSPORT=mpi", sys.executable]


def run(command, directory):
    with subprocess.Popen(
        command,
        cwd=directory,
        env=os.environ | MPI_ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=DEADLINE)
        finally:
            launcher.terminate()  # Not SIGKILL, after which mpirun would leave its ranks behind.
    return launcher.returncode, output


def altered(example, directory, old, new):
    source = (EXAMPLES / example).read_text()
    assert source.count(old) == 1
    (directory / example).write_text(source.replace(old, new))
    return directory / example


@needs_matplotlib
@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        pytest.param([sys.executable], 1, id="alone"),
        pytest.param(aiocoll_run(5), 5, id="uneven-strips"),
        pytest.param(
            mpirun(2),
            2,
            id="mpirun",
            marks=[pytest.mark.mpi, pytest.mark.openmpi_will_do, needs_mpirun],
        ),
    ],
)
def test_heat_equation_equals_the_one_rank_result(launcher, ranks, tmp_path):
    code, output = run([*launcher, EXAMPLES / "heat_equation.py", "plate.png"], tmp_path)
    assert code == 0, output
    assert f"ranks: {ranks}, hottest point: 61.75\n" in output
    assert "largest difference from solving alone: 0.0\n" in output
    assert (tmp_path / "plate.png").read_bytes().startswith(b"\x89PNG")


@needs_matplotlib
@pytest.mark.thorough
def test_heat_equation_notices_a_wrong_halo(tmp_path):
    faulty = altered("heat_equation.py", tmp_path, "(strip[:, -2],", "(strip[:, -3],")
    code, output = run([*aiocoll_run(2), faulty], tmp_path)
    assert code == 1
    assert "FAILED" in output


@pytest.mark.parametrize(
    ("launcher", "ranks", "hosts"),
    [
        pytest.param([sys.executable], 1, 1, id="alone"),
        pytest.param(aiocoll_run(4), 4, 1, id="uneven-parts"),
        pytest.param(
            ["env", "_AIOCOLL_TUNING=ranks_per_host=2", *mpirun(3)],
            3,
            2,
            id="two-hosts",
            marks=[pytest.mark.mpi, pytest.mark.openmpi_will_do, needs_mpirun],
        ),
    ],
)
def test_poisson_equation_finds_the_deepest_well(launcher, ranks, hosts, tmp_path):
    code, output = run([*launcher, EXAMPLES / "poisson_equation.py"], tmp_path)
    assert code == 0, output
    assert f"ranks: {ranks}, copies of the table: {hosts}\n" in output
    assert f"deepest point: -11.458 at row 58, column 31, on rank {ranks - 1}\n" in output
    assert float(re.search(r"from solving alone: (\S+)", output)[1]) < 1e-9


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        pytest.param([sys.executable], 1, id="alone"),
        pytest.param(aiocoll_run(4), 4, id="four"),
        pytest.param(
            mpirun(2),
            2,
            id="mpirun",
            marks=[pytest.mark.mpi, pytest.mark.openmpi_will_do, needs_mpirun],
        ),
    ],
)
def test_task_farm_does_every_task_once(launcher, ranks, tmp_path):
    code, output = run([*launcher, EXAMPLES / "task_farm.py"], tmp_path)
    assert code == 0, output
    assert f"{PRIMES_BELOW_200_000} primes" in output
    shares = [int(share) for share in re.findall(r"rank \d+ did (\d+) tasks", output)]
    assert len(shares) == ranks
    assert sum(shares) == 40
    assert min(shares) >= 1


def train(ranks, script, kills, directory):
    options = [f"--kill={kill}" for kill in kills]
    code, output = run([*aiocoll_run(ranks, "--keep-going"), script, *options], directory)
    assert code == 0, output
    assert float(re.search(r"from training alone: (\S+)", output)[1]) < 1e-9
    return output


@pytest.mark.parametrize(
    ("ranks", "kills", "survivors"),
    [
        pytest.param(1, [], [0], id="alone"),
        pytest.param(3, [], [0, 1], id="default"),
        pytest.param(3, ["0:0", "2:59"], [1], id="first-and-last-step"),
        pytest.param(4, ["1:30", "0:recovery"], [2, 3], id="death-in-recovery"),
    ],
)
def test_training_survives_deaths(ranks, kills, survivors, tmp_path):
    output = train(ranks, EXAMPLES / "resilient_training.py", kills, tmp_path)
    assert f"finished 60 steps on world ranks {survivors}\n" in output
    assert output.count("killed by SIGKILL") == ranks - len(survivors)


def test_training_catches_up_a_survivor_that_is_a_step_behind(tmp_path):
    # Timing decides whether survivors differ, so rank 0 is made to miss the end of step 19.
    call = "                maybe_die(str(step))\n"
    script = altered(
        "resilient_training.py",
        tmp_path,
        call,
        f"{call}"
        "                if (group.size, group.rank, step) == (3, 0, 19):\n"
        "                    await work\n"
        "                    await group.barrier(name='until the death')\n",
    )
    output = train(3, script, ["2:20"], tmp_path)
    assert "were at steps [19, 20]; going on from 20\n" in output
