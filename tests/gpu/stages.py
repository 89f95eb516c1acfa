"""Builds this checkout with no network, and runs the device tests on real CuPy and NCCL.

Arguments go to pytest. README.md here lists the stages and the variables.
"""

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / "build" / "gpu"
SITE, COPY = HOME / "site", HOME / "copy"
REPORT = Path(os.environ.get("REPORT") or HOME / "report.txt").resolve()
STAGE_SECONDS = float(os.environ.get("STAGE_SECONDS") or 420)
TEST_SECONDS = 60

SOURCES = ["aiocoll", "transports", "pyproject.toml", "setup.py", "README.md"]
BUILT = ("*.so", "__pycache__")
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--upgrade"]
PIP += ["--no-build-isolation", "--disable-pip-version-check", "--target", SITE]

# The most telling first. Each has the ends of the names of its test files.
STAGES = {
    "basics": ["device_conformance"],
    "faults": ["device_stalls", "device_failures", "device_rules", "device_deadlocks"],
    "costs": None,
    "streams": ["device_streams", "device_unchecked", "device_messages"],
    "layers": ["graph_devices", "graph_device_ranks", "parallel_device"],
    "rest": [],
}


def report(text):
    """As it comes, so that a run that is killed keeps what it found."""
    print(text, end="", flush=True)
    with REPORT.open("a") as file:
        file.write(text)


def run(command, environment, seconds):
    """Says whether it succeeded. Its whole process group ends with it."""
    with subprocess.Popen(
        command,
        cwd=COPY,  # In the checkout, the sources would hide the build.
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        text=True,
        errors="replace",
    ) as process:

        def send(number):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

        relay = threading.Thread(target=lambda: [*map(report, process.stdout)], daemon=True)
        relay.start()
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            report(f"\nStopped after {seconds:.0f} s.\n")
            return False
        finally:
            if process.poll() is None:
                send(signal.SIGINT)  # pytest then prints the failures that it has.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(20)
            send(signal.SIGKILL)
            relay.join()


def copy(names, target):
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns(*BUILT))
        else:
            shutil.copy(ROOT / name, target)


def build():
    """Unless the last build was of the same sources, wheels and interpreter."""
    source, stamp = HOME / "source", SITE / "digest"
    copy(SOURCES, source)
    wheels = sorted(Path(folder).resolve().glob("*.whl")) if (folder := os.getenv("WHEELS")) else []
    digest = hashlib.sha256(repr([sys.executable, wheels]).encode())
    for file in sorted(file for file in source.rglob("*") if file.is_file()):
        digest.update(bytes(file) + file.read_bytes())
    report(f"sources {digest.hexdigest()[:12]}\n")
    if stamp.exists() and stamp.read_text() == digest.hexdigest():
        return
    shutil.rmtree(SITE, ignore_errors=True)
    is_given = any(wheel.name.startswith("aiocoll-") for wheel in wheels)
    if not run([*PIP, *wheels, *([] if is_given else [source])], os.environ, STAGE_SECONDS):
        sys.exit("The build failed. It needs a C compiler, and pip, setuptools, Cython and NumPy.")
    stamp.write_text(digest.hexdigest())


def environment_with_build():
    environment = {"AIOCOLL_TEST_GPU": "1", **os.environ, "PYTHONUNBUFFERED": "1"}
    # Whatever else the machine has, every run uses the same plugins.
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment["PYTEST_PLUGINS"] = "aiocoll.testing._plugin,plain_loop"
    prepend(environment, "PYTHONPATH", SITE, COPY / "tests/gpu/plugins")
    prepend(environment, "PATH", SITE / "bin")
    prepend(environment, "LD_LIBRARY_PATH", *SITE.glob("nvidia/*/lib"))
    return environment


def prepend(environment, variable, *folders):
    """The user's own are made absolute, since the tests run in another folder."""
    former = filter(None, environment.get(variable, "").split(os.pathsep))
    if paths := [*folders, *former]:
        environment[variable] = os.pathsep.join(map(os.path.abspath, paths))


def survey(environment):
    """Reports the versions, and lets ranks share a GPU if there are too few."""
    command = [sys.executable, COPY / "tests/gpu/survey.py", HOME / "found"]
    if not run(command, environment, 2 * TEST_SECONDS):
        sys.exit(1)
    gpus, version = map(int, (HOME / "found").read_text().split())
    if gpus >= 4:
        return
    settings = {"NCCL_NVLS_ENABLE": "0", "NCCL_MAX_CTAS": "2"}
    if version >= 23000 and not os.environ.get("AS_HOSTS"):
        settings["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    else:  # An older NCCL shares a GPU only between what it takes for different hosts.
        settings |= {f"NCCL_{route}_DISABLE": "1" for route in ("P2P", "SHM", "IB")}
        settings |= {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
        prepend(environment, "PYTHONPATH", COPY / "tests/gpu/as_hosts")
    environment |= settings
    report(f"Ranks share GPUs, with {' '.join(map('='.join, settings.items()))}\n")


def files_of(stage):
    """The last stage has every device test that no other names."""
    found = {
        file.stem.removeprefix("test_"): file for file in ROOT.glob("tests/*/test_*device*.py")
    }
    named = {name for names in STAGES.values() for name in names or ()}
    return [found[name].relative_to(ROOT) for name in STAGES[stage] or sorted(found.keys() - named)]


def commands_of(stage):
    if STAGES[stage] is None:
        launch = [sys.executable, "-m", "aiocoll", "run", "-n", "2"]
        sizes = os.environ.get("SIZES", "").split()
        return [[*launch, "benchmarks/communicators.py"], [*launch, "benchmarks/gpu.py", *sizes]]
    options = ["-v", "-m", "gpu and not mpi", "-o", f"aiocoll_timeout={TEST_SECONDS}"]
    return [[sys.executable, "-m", "pytest", *options, *files_of(stage), *sys.argv[1:]]]


def main():
    chosen = os.environ.get("STAGES", "").replace(",", " ").split() or list(STAGES)
    if unknown := [stage for stage in chosen if stage not in STAGES]:
        sys.exit(f"STAGES has {unknown[0]!r}, but the stages are: {' '.join(STAGES)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So that the stage ends too.
    copy(["tests", "examples", "benchmarks", "pyproject.toml"], COPY)
    REPORT.parent.mkdir(parents=True, exist_ok=True)
    report(f"\n#### {time.strftime('%Y-%m-%d %H:%M:%S %Z')}: {' '.join(chosen)}\n")
    build()
    survey(environment := environment_with_build())
    verdicts, status = [], 0
    for stage in chosen:
        report(f"\n#### Stage {stage}\n")
        started, commands = time.monotonic(), commands_of(stage)
        outcomes = [run(each, environment, STAGE_SECONDS / len(commands)) for each in commands]
        status |= not all(outcomes)
        verdict = "passed" if all(outcomes) else "FAILED"
        verdicts.append(f"{stage}: {verdict} in {time.monotonic() - started:.0f} s\n")
    report(f"\n#### Summary\n{''.join(verdicts)}")
    print(f"The report is in {REPORT}")
    return status


if __name__ == "__main__":
    sys.exit(main())
