"""The GPT-2 example's server and trainer, as jobs of 2 ranks on two hosts, and its clients."""

import itertools
import json
import re
import sys
import time
from pathlib import Path

from support import ROOT

EXAMPLE = ROOT / "examples" / "serve_gpt2"
SERVER_HOST, TRAINER_HOST = 0, 1
DEADLINE = 120
ENVIRONMENT = {
    "AIOCOLL_SECRET": "the secret of two test hosts",
    "OMP_NUM_THREADS": 1,
    "OPENBLAS_NUM_THREADS": 1,
}
# One request after another, until one fails. Each answer is a line, with the times of its ends.
CLIENT = """
import json, sys, time, urllib.request
body = json.dumps({"prompt": sys.argv[1], "max_tokens": int(sys.argv[2])}).encode()
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while True:
    with direct.open("http://127.0.0.1:8000/generate", body, timeout=60) as response:
        lines, first = [json.loads(response.readline())], time.monotonic()
        lines += map(json.loads, response)
    assert "finish" in lines[-1], lines[-1]
    answer = {"prompt": sys.argv[1], "lines": lines, "first": first, "last": time.monotonic()}
    print("answer", json.dumps(answer), flush=True)
"""
_numbers = itertools.count()


class Job:
    """Processes that write to one file, in which a line shows as soon as it is printed."""

    def __init__(self, hosts, host, *arguments, ranks=2, **environment):
        self.hosts, self.log = hosts, hosts.folder / f"log{next(_numbers)}"
        self.log.touch()
        command = ["sh", "-c", 'exec "$@" >> "$0" 2>&1', self.log, sys.executable, *arguments]
        place = {"WORLD_SIZE": ranks, "MASTER_ADDR": "localhost", "MASTER_PORT": 29500}
        self.ranks = [
            hosts.spawn(host, *command, RANK=rank, **place | ENVIRONMENT | environment)
            for rank in range(ranks)
        ]

    def is_running(self):
        return all(rank.poll() is None for rank in self.ranks)

    def find(self, pattern):
        """In whole lines only."""
        return re.findall(pattern, self.log.read_text().rpartition("\n")[0], re.M)

    def kill(self):
        for rank in self.ranks:
            self.hosts.kill(rank)
        self.hosts.finish(*self.ranks)

    def bytes_received(self):
        """By its host, from the other."""
        table = Path(f"/proc/{self.ranks[0].pid}/net/dev").read_text()
        return int(re.search(r"net0: *(\d+)", table)[1])

    def answers(self):
        return list(map(json.loads, self.find("^answer (.*)")))


def until(condition, *jobs):
    """The condition's first true value. The jobs must keep running."""
    deadline = time.monotonic() + DEADLINE
    while True:
        ended = [job for job in jobs if not job.is_running()]
        if value := condition():
            return value
        if ended or time.monotonic() > deadline:
            logs = [job.log.read_text()[-3000:] for job in ended or jobs]
            raise AssertionError("\n\n".join(["a job has ended" if ended else "timed out", *logs]))
        time.sleep(0.02)


def start_server(hosts, model, **environment):
    options = ["--model", model, "--trainer", f"{hosts.ip(TRAINER_HOST)}:29600"]
    server = Job(hosts, SERVER_HOST, EXAMPLE / "serve.py", *options, **environment)
    until(lambda: server.find("listening on"), server)
    return server


def start_trainer(hosts, model, *options):
    address = f"{hosts.ip(TRAINER_HOST)}:29600"
    return Job(
        hosts, TRAINER_HOST, EXAMPLE / "train.py", "--model", model, "--listen", address, *options
    )


def start_client(hosts, prompt, max_tokens):
    return Job(hosts, SERVER_HOST, "-c", CLIENT, prompt, max_tokens, ranks=1)
