"""A test that takes `world` runs on each fabric, unless it overrides `world_options`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest
from simulator import fixtures as gpu
from support import AIOCOLL, MPI_ENVIRONMENT, MPIRUN, TINY
from support.plugin_suites import Suite, eventually

from aiocoll import _settings
from aiocoll._faults import deadlocks
from aiocoll._os import threads

FABRICS = [
    pytest.param("", id="shm"),
    pytest.param(TINY, id="tiny"),
    pytest.param(
        "",
        id="mpi",
        marks=[pytest.mark.mpi, pytest.mark.mpich_will_do, pytest.mark.ranks(transport="mpi")],
    ),
    pytest.param(
        f"{TINY},ranks_per_host=2",
        id="mixed",
        marks=[pytest.mark.mpi, pytest.mark.openmpi_will_do, pytest.mark.ranks(launcher="mpirun")],
    ),
    pytest.param(
        "", id="tcp", marks=[pytest.mark.tcp_mixed_will_do, pytest.mark.ranks(transport="tcp")]
    ),
    pytest.param(f"{TINY},ranks_per_host=2", id="tcp-mixed"),
]

# Freezing them spares each rank a fifth of its time, at its exit.
JOB_IMPORTS = """\
import asyncio, gc, os, signal, sys, time
import numpy as np, aiocoll
gc.freeze()
"""

_GPU_IN_USE = pytest.StashKey[contextlib.ExitStack]()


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
        script.write_text(JOB_IMPORTS + textwrap.dedent(source))
        command = {
            "python": [sys.executable],
            "aiocoll": [AIOCOLL, "run", *options, "-n", ranks],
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
        pytest.param(
            {"launcher": "mpirun"},
            id="mpirun-shm",
            marks=[pytest.mark.mpi, pytest.mark.mpich_will_do],
        ),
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


@pytest.fixture
def eager_searches(monkeypatch):
    """For deadlocks. The simulator's threads, which outlive a test, stand for hardware."""

    def at_work(all_at_work=threads.at_work):
        return all_at_work() - {t.ident for t in threading.enumerate() if "simulator" in t.name}

    monkeypatch.setattr(threads, "at_work", at_work)
    monkeypatch.setattr(deadlocks, "_STALL_SECONDS", 0.01)
    monkeypatch.setattr(deadlocks, "_SEARCH_INTERVAL", 0.01)
    monkeypatch.setattr(_settings, "look_interval", lambda _: 0.01)


@pytest.fixture
def cupy(request):
    """The simulator of tests/simulator, here and in subprocesses, or else the real thing."""
    stack = request.node.stash[_GPU_IN_USE] = contextlib.ExitStack()
    source = gpu.real_cupy() if gpu.IS_REAL else gpu.simulated_cupy(request.node.name)
    return stack.enter_context(source)


@pytest.fixture
def simulation(cupy):
    if gpu.IS_REAL:
        pytest.skip("it needs the simulator's controls")
    return sys.modules["simulation"]


@pytest.fixture(autouse=True)
def _cupy_before_world(request):
    if "cupy" in request.fixturenames:
        request.getfixturevalue("cupy")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """CuPy stays until the plugin has closed the test's groups, which is after every fixture."""
    with item.stash.get(_GPU_IN_USE, contextlib.nullcontext()):
        return (yield)
