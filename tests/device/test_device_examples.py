import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.gpu


def run_on_two_ranks(program, *arguments):
    command = ["-m", "aiocoll", "run", "-n", "2", ROOT / program, *arguments]
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_overlap_example(cupy):
    output = run_on_two_ranks("examples/gpu_overlap.py", "--side=16", "--steps=2")
    assert output.count("average 0.5, product 16") == 3


def test_the_benchmark_of_communicators(cupy):
    assert run_on_two_ranks("benchmarks/communicators.py").count(" MiB") == 15


def test_the_overhead_benchmark_still_fits_the_seam():
    assert run_on_two_ranks("benchmarks/device_overhead.py", "1").count("µs a call") == 5
