"""Runs the cases of torch's own distributed_test, and prints each one's outcome as a line of JSON.

    python torchs_cases.py [PATTERN]

torch starts new interpreters for each case. Here the ranks are forks, so imports are made once.
A case that fails on aiocoll is run on gloo too.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
import unittest
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

SIZE, SIDE_BY_SIDE, DEADLINE = 3, 4, 90
SKIPPED = 77

# Cases are chosen as they are imported, by the back end's name. This chooses all of gloo's.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(SIZE), INIT_METHOD="file://")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
dist = importlib.import_module("torch.distributed")
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
versions = importlib.import_module("aiocoll.torch._versions")
importlib.import_module("torch._dynamo")  # Every optimizer would.

# torch 2.13 allows monitored_barrier only to gloo, and these expect gloo's very words from it.
RESERVED = ("test_monitored_barrier_gloo",)
if versions.CAN_SUBCLASS_BACKEND:  # torch's own group calls each back end but torch's "custom".
    RESERVED += ("test_ddp_logging_data_cpu",)


class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


class AlsoGloo(str):
    """A back end's name that takes the branches which the cases have for gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other


def be_a_rank(name, backend, rank, folder):
    signal.alarm(DEADLINE)
    log = os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    suite.BACKEND, suite.INIT_METHOD = AlsoGloo(backend), f"file://{folder}/again"
    os.environ.update(BACKEND=backend, TEMP_DIR=str(folder), INIT_METHOD=suite.INIT_METHOD)
    case = Cases(name)
    case.rank, case.file_name = rank, str(folder / "store")
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
    dist.init_process_group(backend, case.init_method, timeout, SIZE, rank)
    dist.barrier()
    try:
        getattr(Cases, name)(case)
    except unittest.SkipTest:
        return SKIPPED
    except SystemExit as ending:
        if ending.code in {skip.exit_code for skip in suite.TEST_SKIPS.values()}:
            return SKIPPED
        raise
    case._barrier(timeout=DEADLINE)
    dist.destroy_process_group()
    return 0


def start(*arguments):
    if pid := os.fork():
        return pid
    code = 1
    try:
        code = be_a_rank(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def run(name, backend):
    """Its outcome, and what its ranks printed."""
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        for inner in ("barrier", "test_dir"):
            (folder / inner).mkdir()
        running, code = {start(name, backend, rank, folder) for rank in range(SIZE)}, 0
        while running and not code:
            pid, status = os.wait()
            running.remove(pid)
            code = os.waitstatus_to_exitcode(status)
        for pid in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        output = "".join(log.read_text()[-1500:] for log in sorted(folder.glob("log*")))
    return {0: "passed", SKIPPED: "skipped"}.get(code, "failed"), f"exit code {code}\n{output}"


def judge(name):
    outcome, output = run(name, "aiocoll")
    if outcome == "failed" and run(name, "gloo")[0] != "passed":
        outcome = "fails on gloo too"
    return {"name": name, "outcome": outcome, "output": output if "fail" in outcome else ""}


def main(pattern=""):
    names = [
        name
        for name in unittest.TestLoader().getTestCaseNames(Cases)
        if re.search(pattern, name)
        and not name.startswith(RESERVED)
        and not getattr(getattr(Cases, name), "__unittest_skip__", 0)
    ]
    gc.freeze()
    with ProcessPoolExecutor(SIDE_BY_SIDE, multiprocessing.get_context("fork")) as workers:
        for verdict in workers.map(judge, names):
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
