"""Small test suites, run by a pytest of their own."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from aiocoll._launch.mpirun import find_mpirun

PYTHON = [sys.executable]
AIOCOLL_RUN = [sys.executable, "-m", "aiocoll", "run", "-n", "2"]
INI = """\
[pytest]
addopts = -p no:anyio
asyncio_default_fixture_loop_scope = function
filterwarnings = error
"""
IMPORTS = """\
import asyncio, ctypes, logging, os, signal, sys, time, warnings
from pathlib import Path
import numpy as np, pytest, aiocoll
ranks = pytest.mark.ranks
def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\\n")
"""


@dataclass
class Run:
    code: int
    output: str
    outcomes: dict[str, str]  # By test name: passed, failure, error, skipped or xfail.
    details: dict[str, str]

    def __repr__(self):
        return self.output

    def not_passed(self):
        return {name: outcome for name, outcome in self.outcomes.items() if outcome != "passed"}


class Suite:
    def __init__(self, directory):
        self.directory = directory
        self.environment = {**os.environ, "COLUMNS": "200", "PY_COLORS": "0"}
        for name in ("PYTEST_ADDOPTS", "AIOCOLL_TRANSPORT"):
            self.environment.pop(name, None)
        (directory / "pytest.ini").write_text(INI)

    def write(self, source, name="test_it.py"):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(IMPORTS + textwrap.dedent(source))

    def start(self, *arguments, launcher=PYTHON):
        return subprocess.Popen(
            [*launcher, "-m", "pytest", "--junitxml=report.xml", "--basetemp=tmp", *arguments],
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, launcher=PYTHON):
        with self.start(*arguments, launcher=launcher) as process:
            try:
                output = process.communicate(timeout=120)[0]
            finally:
                process.terminate()
        run = Run(process.returncode, output, {}, {})
        assert (self.directory / "report.xml").exists(), output
        for case in ElementTree.parse(self.directory / "report.xml").iter("testcase"):
            name = case.get("name")
            run.outcomes[name] = "passed"
            for child in case:
                if child.tag in ("failure", "error", "skipped"):
                    is_xfail = child.get("type") == "pytest.xfail"
                    run.outcomes[name] = "xfail" if is_xfail else child.tag
                    run.details[name] = f"{child.get('message')}\n{child.text}"
        return run

    def notes(self):
        path = self.directory / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def processes(self):
        """Every process of a run works in the suite's directory."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "cwd").readlink() == self.directory:
                    found.append(int(entry.name))
        return found


def under_mpirun():
    return [*find_mpirun(), "-n", "2", *PYTHON]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
