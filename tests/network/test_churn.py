import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("options", ["--faults=24 --seed=1", "--faults=12 --rejoins"])
def test_seeded_faults_among_six_hosts(make_hosts, options):
    driver = ["timeout", "170", sys.executable, Path(__file__).with_name("churn.py")]
    finished = subprocess.run([*driver, *options.split()], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "no hang, and no wrong sum" in finished.stdout
