"""torch's own tests of `torch.distributed`, on aiocoll."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

DRIVER = Path(__file__).with_name("torchs_cases.py")


@pytest.mark.thorough
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["torch", "expecttest"])), reason="needs WITH=trainers"
)
def test_what_passes_on_gloo_passes(tmp_path):
    command = [sys.executable, DRIVER]
    driver = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200)
    assert driver.returncode == 0, driver.stderr
    verdicts = [json.loads(line) for line in driver.stdout.splitlines()]
    failed = [f"{v['name']}: {v['output']}" for v in verdicts if v["outcome"] == "failed"]
    assert not failed, "\n".join(failed)
    assert sum(v["outcome"] == "passed" for v in verdicts) > 80  # Most of the rest need GPUs.
