"""The digits example learns, and gets the same weights however the work is shared."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest
from support import MPI_ENVIRONMENT, MPIRUN, ROOT

DEADLINE = 180
EXAMPLE = ROOT / "examples" / "train_digits.py"
AIOCOLL_RUN = [sys.executable, "-m", "aiocoll", "run"]

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("sklearn") is None, reason="the example needs scikit-learn"
)


def run(command, directory):
    return subprocess.run(
        command,
        cwd=directory,
        env=os.environ | MPI_ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        pytest.param([sys.executable], 1, id="alone", marks=pytest.mark.thorough),
        pytest.param([*AIOCOLL_RUN, "-n", "3"], 3, id="uneven-shares", marks=pytest.mark.thorough),
        pytest.param(
            [MPIRUN, "-n", "2", sys.executable],
            2,
            id="mpirun",
            marks=[pytest.mark.mpi, pytest.mark.mpich_will_do],
        ),
    ],
)
def test_it_learns_and_matches_training_alone(launcher, ranks, tmp_path):
    result = run([*launcher, EXAMPLE], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"ranks: {ranks}\n" in result.stdout
    assert result.stdout.count("epoch  1/") == 1
    assert float(re.search(r"final held-out accuracy: (\S+)%", result.stdout)[1]) >= 95
    assert float(re.search(r"from training alone: (\S+)", result.stdout)[1]) < 1e-9


@pytest.mark.thorough
def test_it_fails_when_a_rank_contributes_nothing(tmp_path):
    source = EXAMPLE.read_text()
    faulty = source.replace("add(gradient)", "add(gradient := gradient * (world.rank == 0))")
    assert faulty != source
    (tmp_path / "faulty.py").write_text(faulty)
    result = run([*AIOCOLL_RUN, "-n", "2", "faulty.py"], tmp_path)
    assert result.returncode == 1
    assert "FAILED" in result.stderr
