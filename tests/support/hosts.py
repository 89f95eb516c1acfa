"""Hosts that are namespaces of this machine, on switches of their own. Needs root and iproute2.

Each has its own name, which it resolves to 127.0.1.1 as Debian's hosts do. They reach nothing else.
"""

import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

_numbers = itertools.count()
_ENTER = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
IMPORTS = """\
import asyncio, gc, os, signal, sys, time
import numpy as np, aiocoll
gc.freeze()
HOST = int(os.environ["TEST_HOST"])
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


@functools.cache
def can_make_hosts():
    if not (shutil.which("ip") and shutil.which("unshare")):
        return False
    probe = "unshare --net --uts --mount ip link add near type veth peer name far"
    return subprocess.run(probe.split(), capture_output=True).returncode == 0


class Hosts:
    """Host h has 10.n.0.(h+1) and fd00:n::(h+1) on network n, which is its interface net<n>.

    `networks` lists the hosts on each. By default there is one, with all.
    """

    def __init__(self, count, networks=None):
        self.count, self.networks = count, networks or [range(count)]
        self._prefix = f"aiocoll-test-{os.getpid()}-{next(_numbers)}"
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.processes = []

    def namespace(self, host):
        return f"{self._prefix}-{host}"

    def ip(self, host, network=0):
        return f"10.{network}.0.{host + 1}"

    def configure(self, host, *commands):
        batch = ["ip", "-n", self.namespace(host), "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True, timeout=30)

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self):
        for host in ["switch", *range(self.count)]:
            subprocess.run(["ip", "netns", "add", self.namespace(host)], check=True, timeout=30)
        switch, own = [], {host: ["link set lo up"] for host in range(self.count)}
        for number, members in enumerate(self.networks):
            for side in ("near", "far"):
                switch += [f"link add {side}{number} up type bridge mcast_snooping 0"]
            for host in members:
                port, there = f"port{number}-{host}", self.namespace(host)
                switch += [f"link add {port} type veth peer name net{number} netns {there}"]
                switch += [f"link set {port} master near{number} up"]
                own[host] += [
                    f"address add {self.ip(host, number)}/24 dev net{number}",
                    f"address add fd00:{number}::{host + 1}/64 dev net{number} nodad",
                    f"link set net{number} up",
                ]
        self.configure("switch", *switch)
        for host, commands in own.items():
            self.configure(host, *commands)
            names = [
                f"{'127.0.1.1' if other == host else self.ip(other)} node{other}\n"
                for other in range(self.count)
            ]
            (self.folder / f"hosts{host}").write_text("127.0.0.1 localhost\n" + "".join(names))

    def __exit__(self, *_):
        for process in self.processes:
            self.kill(process)
            process.communicate()
        for host in ["switch", *range(self.count)]:
            subprocess.run(["ip", "netns", "delete", self.namespace(host)], timeout=30)
        self._folder.cleanup()

    def partition(self, apart):
        """These hosts reach only each other. No host sees its own link go down."""
        sides = {host: "far" if host in apart else "near" for host in self.networks[0]}
        self.configure("switch", *(f"link set port0-{h} master {s}0" for h, s in sides.items()))

    def limit_rate(self, rate):
        for host in range(self.count):
            shaping = f"qdisc replace dev net0 root tbf rate {rate} burst 256k latency 100ms"
            subprocess.run(["tc", "-n", self.namespace(host), *shaping.split()], check=True)

    def enter(self, host):
        """What to put before a command."""
        unshared = ["ip", "netns", "exec", self.namespace(host), "unshare", "--uts", "--mount"]
        return [*unshared, "sh", "-c", _ENTER, f"node{host}", str(self.folder / f"hosts{host}")]

    def spawn(self, host, *command, **environment):
        variables = os.environ | {k: str(v) for k, v in environment.items()}
        if sanitizer := variables.pop("LD_PRELOAD", None):  # ThreadSanitizer crashes a shell.
            command = ("env", f"LD_PRELOAD={sanitizer}", *command)
        process = subprocess.Popen(
            [*self.enter(host), *map(str, command)],
            cwd=self.folder,
            env=variables | {"TEST_HOST": str(host)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def script(self, source):
        path = self.folder / f"job{next(_numbers)}.py"
        path.write_text(IMPORTS + textwrap.dedent(source))
        return path

    def start(self, host, source, **environment):
        return self.spawn(host, sys.executable, self.script(source), **environment)

    def kill(self, process):
        """With all that it has started."""
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)

    def finish(self, *processes, deadline=40):
        finished = []
        for process in processes:
            try:
                stdout, stderr = process.communicate(timeout=deadline)
            except subprocess.TimeoutExpired:
                for each in processes:
                    self.kill(each)
                outputs = ["".join(each.communicate()) for each in processes]
                raise AssertionError("\n".join(["the job hung:", *outputs])) from None
            print(stdout, stderr, sep="\n")  # Shown if the test fails.
            finished.append(subprocess.CompletedProcess((), process.returncode, stdout, stderr))
        return finished

    def run(self, source, placement=None, **environment):
        """One rank on each host of `placement`. Each has TEST_RANK and TEST_SIZE."""
        placement = placement or range(self.count)
        ranks = [
            self.start(host, source, TEST_RANK=rank, TEST_SIZE=len(placement), **environment)
            for rank, host in enumerate(placement)
        ]
        return self.finish(*ranks)
