"""The commands, the pytest plugin and torchrun, across hosts."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import AIOCOLL, ROOT, manual, until

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
JOB = {"WORLD_SIZE": 2, "MASTER_ADDR": "node0", "MASTER_PORT": 29500, "AIOCOLL_SECRET": "s"}


def on_each(hosts, *command, **environment):
    ranks = [hosts.spawn(rank, *command, RANK=rank, **JOB, **environment) for rank in (0, 1)]
    return hosts.finish(*ranks, deadline=90)


def test_doctor_bench_and_the_plugin_join_a_job_over_tcp(hosts):
    report = on_each(hosts, AIOCOLL, "doctor")[0].stdout
    assert "tcp, on 2 hosts" in report and "10.0.0.1, 10.0.0.2" in report
    assert "No problems found" in report
    bench = on_each(hosts, AIOCOLL, "bench", "--sizes=8,1M", "--duration=0.01", "--json")[0]
    assert bench.returncode == 0 and json.loads(bench.stdout)["transport"] == "tcp"
    (hosts.folder / "test_sum.py").write_text(
        "def test(world): assert world.all_reduce(1).result() == 2"
    )
    assert "1 passed" in on_each(hosts, sys.executable, "-m", "pytest", "-q")[0].stdout


def test_status_and_traces_name_the_transport(hosts):
    source = f"""
        import subprocess
        with aiocoll.init() as world:
            for options in ([], ["--json"]) * (1 - world.rank):
                subprocess.run([{str(AIOCOLL)!r}, "status", str(os.getpid()), *options])
            world.barrier()
    """
    first, _ = on_each(hosts, sys.executable, hosts.script(source), AIOCOLL_TRACE="traces")
    text, brace, rest = first.stdout.partition("{")
    assert ", tcp at 10.0.0.1: " in text
    (job,) = json.loads(brace + rest)["jobs"]
    assert (job["ranks"][0]["transports"], job["ranks"][0]["address"]) == (["tcp"], "10.0.0.1")
    merged = hosts.folder / "merged.json"
    subprocess.run(
        [AIOCOLL, "trace", hosts.folder / "traces", "-o", merged], check=True, timeout=30
    )
    assert merged.read_text().count(", over tcp") == 2


def test_doctor_tests_an_address_from_another_host(hosts):
    def doctor(address, secret="s"):
        command = AIOCOLL, "doctor", "--timeout=5", "--address", address
        (finished,) = hosts.finish(hosts.spawn(1, *command, AIOCOLL_SECRET=secret))
        return finished.returncode, " ".join(finished.stdout.split())

    code, report = doctor("node0:29600")
    assert code == 1 and "nothing listens there" in report and "--listen node0:29600" in report
    listening = hosts.spawn(0, AIOCOLL, "doctor", "--listen", "node0:29600", AIOCOLL_SECRET="s")
    assert any(line.startswith("listening") for line in listening.stdout)
    code, report = doctor("node0:29600", "guess")
    assert code == 1 and "it has another secret" in report
    code, report = doctor("node0:29600")
    assert code == 0 and "advertises 10.0.0.2" in report
    assert listening.wait(30) == 0 and "reached from 10.0.0.2" in listening.stdout.read()

    source = """
        listener = aiocoll.listen("[::]:29600", secret="s")
        open("listening", "w").close()
        time.sleep(100)
    """
    hosts.start(0, source)
    asyncio.run(until((hosts.folder / "listening").exists))
    code, report = doctor("[fd00::1]:29600")
    assert code == 0 and "is a listen()" in report


def torchrun(hosts, source, *options):
    script, launcher = hosts.script(source), [sys.executable, "-m", "torch.distributed.run"]
    launcher += ["--nnodes=2", "--max-restarts=1", "--monitor-interval=0.05", *options]
    nodes = [
        hosts.spawn(n, *launcher, f"--node-rank={n}", script, GLOO_SOCKET_IFNAME="net0")
        for n in (0, 1)
    ]
    finished = hosts.finish(*nodes, deadline=110)
    assert [node.returncode for node in finished] == [0, 0]
    return sorted("".join(node.stdout for node in finished).splitlines())


DIES_ONCE = """
        if int(os.environ["RANK"]) == 1 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
"""


@needs_torch
@pytest.mark.parametrize(
    "options",
    [
        "--master-addr=node0",
        pytest.param(
            "--rdzv-backend=c10d --rdzv-endpoint=node0:29400 --rdzv-id=job",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_torchrun_on_two_nodes_with_a_restart(hosts, options):
    source = """
        import torch, torch.distributed as dist, aiocoll.torch
        world = aiocoll.init(timeout=60)
        dist.init_process_group("aiocoll")
        dist.barrier()
    """
    rest = """
        dist.all_reduce(x := torch.ones(100_000))
        say(world.rank, world.all_reduce(1).result(), int(x.sum()))
        dist.destroy_process_group()
    """
    lines = torchrun(hosts, source + DIES_ONCE + rest, *options.split())
    assert lines == ["0 2 200000", "1 2 200000"]


@needs_torch
def test_torchs_variables_serve_aiocoll_and_torch_in_either_order(hosts):
    source = """
        import torch, torch.distributed as dist
        before = aiocoll.init(timeout=60)
        dist.init_process_group("gloo")
        after = aiocoll.init(timeout=60)
        dist.all_reduce(x := torch.ones(1))
        say(before.all_reduce(1).result(), after.all_reduce(1).result(), int(x))
        dist.destroy_process_group()
    """
    finished = on_each(hosts, sys.executable, hosts.script(source), GLOO_SOCKET_IFNAME="net0")
    assert [rank.stdout for rank in finished] == ["2 2 2\n"] * 2


@pytest.mark.parametrize("victim", [0, 2])
def test_the_resilient_training_takes_a_restarted_rank_back(hosts, victim):
    example = ROOT / "examples/resilient_training.py", "--address=node0:29600"
    launcher = AIOCOLL, "run", "--keep-going", "-n", 3
    job = hosts.spawn(0, *launcher, *example, f"--kill={victim}:20", AIOCOLL_SECRET="s")
    assert any("killed by SIGKILL" in line for line in job.stderr)
    restarted = hosts.spawn(1, sys.executable, *example, "--rejoin", AIOCOLL_SECRET="s")
    job, restarted = hosts.finish(job, restarted)
    assert (job.returncode, restarted.returncode) == (0, 0)  # Each has checked its weights.
    assert ", -1]; going on from" in job.stdout and "on world ranks [0, 1, 2]" in job.stdout


def test_the_tutorials_job_on_two_hosts(hosts):
    blocks = manual.blocks(ROOT / "docs/tutorial.md")
    (script,) = (block.text for block in blocks if block.options.get("file") == "fit.py")
    commands = [block.text for block in blocks if "WORLD_SIZE=2" in block.text]
    (hosts.folder / "fit.py").write_text(script)
    (hosts.folder / "job-secret").write_text("0123456789abcdef\n")
    shell = {"HOME": hosts.folder, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    ranks = [hosts.spawn(host, "bash", "-ec", commands[host], **shell) for host in (1, 0)]
    second, first = hosts.finish(*ranks)
    assert (first.returncode, first.stdout, first.stderr) == (0, blocks[-1].text, "")
    assert (second.returncode, second.stdout, second.stderr) == (0, "", "")


def test_the_manuals_reconnect_loop(make_hosts):
    hosts = make_hosts(3)
    (loop,) = (b for b in manual.blocks(ROOT / "docs/separate-jobs.md") if "work_in" in b.text)
    (hosts.folder / "member.py").write_text(loop.text)
    addresses = [f"node{host}:29600" for host in range(3)]

    def start(host, *options):
        own = {"RANK": host, "OWN_ADDRESS": addresses[host], "ADDRESSES": " ".join(addresses)}
        command = " ".join([f"exec {sys.executable} member.py", *options, f"> steps{host}"])
        return hosts.spawn(host, "sh", "-c", command, **JOB | {"WORLD_SIZE": 3} | own)

    def wait_for(host, size):
        log = hosts.folder / f"steps{host}"
        asyncio.run(until(lambda: log.exists() and log.read_text().endswith(f" {size}\n"), 60))
        return int(log.read_text().split()[0])

    members = [start(host) for host in range(3)]
    for victim, witness in ((0, 1), (1, 0)):
        wait_for(witness, 3)
        hosts.kill(members[victim])
        wait_for(witness, 2)
        members[victim] = start(victim, "--rejoin")
        wait_for(witness, 3)
        assert wait_for(victim, 3) > 1
