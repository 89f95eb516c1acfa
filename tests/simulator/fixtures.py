"""Puts the simulator in CuPy's place for the length of one test. tests/conftest.py uses it."""

import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

import pytest

from aiocoll._cuda import seam
from aiocoll._world import launchers

HOME = str(Path(__file__).parent)
IS_REAL = os.environ.get("AIOCOLL_TEST_GPU") == "1"

_modules = {}  # The simulator's, while they are out of `sys.modules`.


def _rank():
    launcher = launchers.detect_launcher()
    return launcher.rank if launcher else 0


def _swap_cupy(modules):
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "cupy"]
    former = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    seam._gpus.clear()
    return former


def _import_simulator():
    sys.path.insert(0, HOME)
    try:
        importlib.import_module("cupy.cuda.nccl")
    finally:
        sys.path.remove(HOME)
    _modules.update(_swap_cupy({}))


@contextlib.contextmanager
def real_cupy():
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(_rank() % cupy.cuda.runtime.getDeviceCount()):
        yield cupy


@contextlib.contextmanager
def simulated_cupy(test_name):
    former = _swap_cupy({})
    if not _modules:
        _import_simulator()
    _swap_cupy(_modules)
    cupy, simulation = sys.modules["cupy"], sys.modules["simulation"]
    seed = f"{os.environ.get('SIMULATOR_SEED', '0')} {test_name} {_rank()}"
    simulation.reset(seed)
    if cupy.cuda.is_available():
        cupy.cuda.Device(_rank() % cupy.cuda.runtime.getDeviceCount()).use()
    simulation.clear_calls()
    try:
        with tempfile.NamedTemporaryFile("r") as report, pytest.MonkeyPatch.context() as patch:
            paths = filter(None, [HOME, os.environ.get("PYTHONPATH")])
            patch.setenv("PYTHONPATH", os.pathsep.join(paths))
            patch.setenv("SIMULATOR_SEED", seed)
            patch.setenv("SIMULATOR_REPORT", report.name)
            yield cupy
            simulation.check()
            if text := report.read():
                raise AssertionError(f"violations in a subprocess:\n{text}")
    finally:
        simulation.reset()
        _swap_cupy(former)
