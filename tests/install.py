"""Installs aiocoll in each way that users do, into empty environments that have no MPI.

    make test-install OLDEST_PYTHON=python3.11 NEWEST_PYTHON=python3.15

| Installed from | Python | NumPy  |
| git+file://    | oldest | newest |
| a wheel        | oldest | oldest |
| an sdist       | newest | newest |

The commands are tried in each, and a part of the test suite runs in the last two.

Then each example runs by the commands in its docstring, in an environment that they alone make.
"""

import argparse
import ast
import collections
import http.client
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BEGAN = time.monotonic()
DEADLINE = 600
INHERITED = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
TESTS = ["transports/test_conformance.py", "arrays/test_data.py", "core/test_work.py"]
TEST_PACKAGES = ["pytest", "pytest-asyncio", "hypothesis", "ml_dtypes", "uvloop"]
# One needs a GPU. The other needs torch, which is gigabytes from PyPI, and has tests of its own.
LEFT_OUT = {"gpu_overlap.py", "train.py"}
ADDED_OPTIONS = {
    "serve.py": "--port 0",
    "benchmark.py": "--rounds 1 --tokens 2 --streams 1",
    "benchmark_http.py": "--rounds 1 --tokens 2 --clients 1",
}
JOB = """
import sys, numpy as np, aiocoll
async def main(world):
    x = await world.all_reduce(np.full(300_000, world.rank + 1))
    print(set(x.tolist()), aiocoll.__file__.startswith(sys.prefix), "mpi4py" in sys.modules)
aiocoll.run(main)
"""


def run(*command, cwd, **environment):
    finished = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=INHERITED | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    if finished.returncode:
        sys.exit(f"{finished.stdout}{finished.stderr}failed: {' '.join(finished.args)}")
    return finished.stdout


def expect(found, wanted, what):
    if found != wanted:
        sys.exit(f"{what}: expected {wanted!r}, but found {found!r}")


def snapshot(source):
    """A repository of the working tree, uncommitted changes included. Returns its commit."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "."]):
        run(*git, *command, cwd=source)
    return run("git", "rev-parse", "HEAD", cwd=source).strip()


def oldest_numpy():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (least,) = (each for each in project["dependencies"] if each.startswith("numpy>="))
    return least.replace(">=", "==")


def check_wheel(wheel, source):
    """It has every module and stub of the source, a build for each stub, and nothing else."""
    wanted = {"aiocoll/py.typed"}
    for directory, package in (("aiocoll", "aiocoll"), ("transports", "aiocoll/transports")):
        for pattern in ("*.py", "*.pyi"):
            files = (source / directory).rglob(pattern)
            wanted |= {f"{package}/{file.relative_to(source / directory)}" for file in files}
    wanted |= {name.removesuffix("pyi") + "so" for name in wanted if name.endswith(".pyi")}
    with zipfile.ZipFile(wheel) as archive:
        names = {re.sub(r"\.cpython-[^/]*\.so$", ".so", name) for name in archive.namelist()}
    metadata = {name for name in names if re.match(r"aiocoll-[^/]*\.dist-info/", name)}
    expect(sorted(wanted - names), [], "files missing from the wheel")
    expect(sorted(names - metadata - wanted), [], "files that do not belong in the wheel")
    expect(any(name.endswith("/LICENSE") for name in metadata), True, "the wheel has the licence")


class Environment:
    def __init__(self, directory, python):
        self.directory, self.bin = directory, directory / "venv" / "bin"
        self.path = os.pathsep.join([str(self.bin), os.defpath])
        directory.mkdir()
        run(python, "-m", "venv", "--without-pip", "venv", cwd=directory)

    def run(self, program, *arguments):
        return run(self.bin / program, *arguments, cwd=self.directory, PATH=self.path)

    def install(self, *arguments):
        # Optimizing takes most of a build's time, and proves nothing about installing.
        compiler = self.directory / "unoptimized-cc"
        compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CC", "cc")} "$@" -O0 -g0 -fno-lto\n')
        compiler.chmod(0o755)
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        run(*pip, "install", "--no-compile", *arguments, cwd=self.directory, CC=str(compiler))

    def try_commands(self):
        site = next(self.directory.glob("venv/lib/*/site-packages"))
        installed = sorted(each.name.partition("-")[0] for each in site.glob("*.dist-info"))
        expect(installed, ["aiocoll", "mpi4py", "numpy"], "installed packages")
        (self.directory / "job.py").write_text(JOB)
        expect(self.run("aiocoll", "run", "-n", "2", "job.py"), "{3} True False\n" * 2, "the job")
        bench = self.run("aiocoll", "bench", "--sizes=8,1M", "--duration=0.01", "--json")
        expect(json.loads(bench)["correct"], True, "the benchmark's results")
        versions = self.run("aiocoll", "doctor").splitlines()[0]
        report(f"from {self.directory.name}: {' '.join(versions.split()).rpartition(', on')[0]}")

    def run_tests(self, source, *constraints):
        self.install(*TEST_PACKAGES, *constraints)
        shutil.copytree(source / "tests", self.directory / "tests")
        shutil.copy(source / "pyproject.toml", self.directory)
        files = [f"tests/{name}" for name in TESTS]
        report(self.run("pytest", "-q", "-m", "not mpi", "-k", "not tiny", *files).splitlines()[-1])


def example_commands(source):
    """By the `pip install` lines that precede them. A server's comes with its `curl` line."""
    found = collections.defaultdict(list)
    for file in sorted(source.glob("examples/**/*.py")):
        text = file.read_text()
        if "__main__" not in text or file.name in LEFT_OUT:
            continue
        installs = ()
        lines = re.findall(
            r"^    (\S.*?)(?: +# .*)?$", ast.get_docstring(ast.parse(text), False), re.M
        )
        for line in lines:
            if line.startswith("pip install "):
                installs += (line,)
            elif line.startswith("curl "):
                found[installs][-1].append(line)
            else:
                found[installs].append([f"{line} {ADDED_OPTIONS.get(file.name, '')}"])
        expect(0 < len(installs) < len(lines), True, f"{file.name} says how to install and run it")
    return found


def ask_server(command, curl, source, path):
    *_, url, _, body = shlex.split(curl)
    environment = INHERITED | {"PATH": path}
    start = ["timeout", str(DEADLINE), *shlex.split(command)]
    with subprocess.Popen(start, cwd=source, env=environment, stdout=subprocess.PIPE) as server:
        try:
            banner = server.stdout.readline().decode()
            expect("listening on" in banner, True, "the server has started")
            connection = http.client.HTTPConnection(banner.split("//")[1].strip(), timeout=DEADLINE)
            connection.request("POST", "/" + url.rpartition("/")[2], body)
            response = connection.getresponse()
            expect(response.status, 200, "the server's status")
            last = json.loads(response.readlines()[-1])
            expect(bool(last.get("completion")), True, f"{last} is a completion")
        finally:
            server.terminate()


def try_examples(scratch, source, wheel, python):
    """The wheel stands in for `.`, which would only be built again."""
    environments = {}
    for installs, commands in sorted(example_commands(source).items()):
        if (environment := environments.pop(installs[:-1], None)) is None:
            environment = Environment(Path(tempfile.mkdtemp(dir=scratch), "example"), python)
            (environment.directory / "examples").symlink_to(source / "examples")
            missing = installs
        else:
            missing = installs[-1:]
        environments[installs] = environment
        for line in missing:
            words = shlex.split(line)[2:]
            environment.install(*(re.sub(r"^\.(?=\[|$)", str(wheel), word) for word in words))
        for command, *curl in commands:
            if curl:
                ask_server(command, *curl, source, environment.path)
            else:
                run("env", *shlex.split(command), cwd=source, PATH=environment.path)
        report(f"{len(commands)} of the examples' commands, after {' and '.join(installs)}")


def report(text):
    print(f"{time.monotonic() - BEGAN:4.0f} s  {text}", flush=True)


def main(scratch, oldest, newest):
    source = scratch / "source"
    commit = snapshot(source)

    from_git = Environment(scratch / "git", oldest)
    from_git.install(f"--cache-dir={scratch / 'cache'}", f"git+{source.as_uri()}@{commit}")
    from_git.try_commands()

    (wheel,) = scratch.glob("cache/wheels/**/aiocoll-*.whl")  # pip keeps what it built.
    check_wheel(wheel, source)
    from_wheel = Environment(scratch / "wheel", oldest)
    from_wheel.install(wheel, oldest_numpy())
    from_wheel.try_commands()
    from_wheel.run_tests(source, oldest_numpy())

    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", cwd=source)
    from_sdist = Environment(scratch / "sdist", newest)
    from_sdist.install(*source.glob("dist/*.tar.gz"))
    from_sdist.try_commands()
    from_sdist.run_tests(source)

    try_examples(scratch, source, wheel, oldest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--oldest", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--newest", default=sys.executable, metavar="PYTHON")
    arguments = parser.parse_args()
    pythons = [shutil.which(name) or name for name in (arguments.oldest, arguments.newest)]
    with tempfile.TemporaryDirectory(prefix="aiocoll-install-") as scratch:
        main(Path(scratch), *map(os.path.abspath, pythons))
