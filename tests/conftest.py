"""A test that takes `world` runs on each fabric, unless it overrides `world_options`."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from plugin_suites import Suite, eventually
from support import MPI_ENVIRONMENT, MPIRUN, TINY

FABRICS = [
    pytest.param("", id="shm"),
    pytest.param(TINY, id="tiny"),
    pytest.param("", id="mpi", marks=[pytest.mark.mpi, pytest.mark.ranks(transport="mpi")]),
    pytest.param(
        f"{TINY},ranks_per_host=2",
        id="mixed",
        marks=[pytest.mark.mpi, pytest.mark.ranks(launcher="mpirun")],
    ),
]


@pytest.fixture(params=FABRICS)
def world_options(request, monkeypatch):
    monkeypatch.setenv("_AIOCOLL_TUNING", request.param)
    return {}


@pytest.fixture
def suite(tmp_path):
    suite = Suite(tmp_path.resolve())
    yield suite
    assert eventually(lambda: not suite.processes())


@pytest.fixture
def job(tmp_path):
    """Runs a program as a user would, and returns the finished process."""

    def run(source, ranks=2, *, launcher="aiocoll", options=(), deadline=40, **environment):
        script = Path(tempfile.mkdtemp(dir=tmp_path), "job.py")
        imports = "import asyncio, os, signal, sys, time\nimport numpy as np\nimport aiocoll\n"
        script.write_text(imports + textwrap.dedent(source))
        command = {
            "python": [sys.executable],
            "aiocoll": [Path(sys.executable).with_name("aiocoll"), "run", *options, "-n", ranks],
            "mpirun": [MPIRUN, *options, "-n", ranks, sys.executable, "-u"],
        }[launcher]
        process = subprocess.Popen(
            [*map(str, command), script],
            cwd=tmp_path,
            env=os.environ | MPI_ENVIRONMENT | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        try:
            stdout, stderr = process.communicate(timeout=deadline)
        except subprocess.TimeoutExpired:
            process.terminate()  # A killed mpirun would leave its ranks behind.
            pytest.fail(f"the job hung:\n{''.join(process.communicate(timeout=30))}")
        print(stdout, stderr, sep="\n")  # Shown if the test fails.
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    return run


@pytest.fixture(
    params=[
        pytest.param({"launcher": "aiocoll"}, id="aiocoll-run"),
        pytest.param({"launcher": "mpirun"}, id="mpirun-shm", marks=pytest.mark.mpi),
        pytest.param(
            {"launcher": "mpirun", "AIOCOLL_TRANSPORT": "mpi"},
            id="mpirun-mpi",
            marks=pytest.mark.mpi,
        ),
    ]
)
def any_job(request, job):
    """`job`, under each launcher and transport."""
    return lambda *arguments, **options: job(*arguments, **request.param, **options)
