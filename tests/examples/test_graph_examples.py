"""The Hogwild example learns, and the pipeline's timelines show what they claim to."""

import importlib.util
import re
import subprocess
import sys

import pytest
from support import ROOT

EXAMPLES = ROOT / "examples"


def run(*arguments):
    command = [sys.executable, *arguments]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(not importlib.util.find_spec("sklearn"), reason="it needs scikit-learn")
@pytest.mark.thorough
def test_hogwild_learns():
    output = run(EXAMPLES / "hogwild_digits.py")
    assert float(re.search(r"accuracy with 2 replicas: (\S+)%", output)[1]) >= 94


def test_the_pipeline():
    output = run("-m", "aiocoll", "run", "-n", "2", EXAMPLES / "graph_pipeline.py")
    rows = re.findall(r"rank \d  (.*)", output)
    orders = ["".join(re.findall("[A-Z]", row)) for row in rows]
    assert orders == ["EEEELLLL", "DDDD", "LLLLEEEE", "DDDD", "EEEELLLL", "DDDD"]
