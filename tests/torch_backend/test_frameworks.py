"""Scripts that know nothing of aiocoll train to the same weights on it as on gloo."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import AIOCOLL
from support.hosts import Hosts, can_make_hosts

pytestmark = pytest.mark.thorough

SCRIPTS = Path(__file__).with_name("frameworks")
NEEDS = {
    "with_accelerate": ["accelerate"],
    "with_trainer": ["accelerate", "transformers"],
    "with_lightning": ["lightning"],
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
ON_AIOCOLL = ["-m", "aiocoll.torch"]
DEADLINE = 240


def results(output):
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("result ")]


def on_one_host(folder, *program):
    command = [AIOCOLL, "run", "-n", "2", *program]
    environment = os.environ | OFFLINE | {"GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=DEADLINE
    )
    assert job.returncode == 0, job.stderr
    return results(job.stdout)


@pytest.fixture(scope="module", params=NEEDS)
def script(request):
    if not all(map(importlib.util.find_spec, NEEDS[request.param])):
        pytest.skip(f"needs {NEEDS[request.param]}")
    return SCRIPTS / f"{request.param}.py"


@pytest.fixture(scope="module")
def gloo(script, tmp_path_factory):
    first, second = on_one_host(tmp_path_factory.mktemp("gloo"), script)
    assert first == second
    assert (first["backend"], first["size"], first["has_learnt"]) == ("gloo", 2, True)
    return first


def assert_like_gloo(ranks, gloo):
    first, second = ranks
    assert first == second
    np.testing.assert_allclose(first["weights"], gloo["weights"], rtol=0, atol=1e-6)
    assert first == gloo | {"backend": "aiocoll", "weights": first["weights"]}


def test_under_aiocoll_run(script, gloo, tmp_path):
    assert_like_gloo(on_one_host(tmp_path, *ON_AIOCOLL, script), gloo)


@pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")
def test_under_torchrun_on_two_hosts(script, gloo):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=node0"]
    with Hosts(2) as hosts:
        nodes = [
            hosts.spawn(node, *torchrun, f"--node-rank={node}", *ON_AIOCOLL, script, **OFFLINE)
            for node in (0, 1)
        ]
        finished = hosts.finish(*nodes, deadline=DEADLINE)
    assert [node.returncode for node in finished] == [0, 0]
    assert_like_gloo(results("".join(node.stdout for node in finished)), gloo)
