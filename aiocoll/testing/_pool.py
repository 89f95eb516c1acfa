"""Ranks that are launched once and run test after test, each as a pytest of its own."""

import contextlib
import json
import os
import re
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from aiocoll._lowlevel import Job, RankExit, memory_files, sockets
from aiocoll.testing import _stack_dump
from aiocoll.testing._marker import Needs
from aiocoll.testing._output import Output
from aiocoll.testing._trial import Message, Trial

_MAIN = Path(__file__).with_name("_pool_main.py")
_START_SECONDS = 300.0
_QUIT_SECONDS = 30.0  # Session fixtures may still have to be torn down.
_DUMP_SECONDS = 2.0
# Pools of several sizes, or of several pytests, would all be bound to the first cores.
_UNBOUND = ("PRTE_MCA_hwloc_default_binding_policy", "OMPI_MCA_hwloc_base_binding_policy")


class _Member:
    def __init__(self, connection: socket.socket, plan: int, echoes: bool) -> None:
        self.socket = connection
        self.logs = {name: Output(name if echoes else None) for name in ("stdout", "stderr")}
        self.stacks = Output()
        self.rank: int | None = None
        self.pid = 0
        self.is_open = True
        self._unparsed = bytearray()
        writable = [log.writable for log in (*self.logs.values(), self.stacks)]
        with contextlib.suppress(ConnectionError):
            socket.send_fds(connection, [b"."], [plan, *writable])
        for descriptor in writable:
            os.close(descriptor)

    def read(self) -> list[Message]:
        """All that has arrived."""
        while self.is_open:
            try:
                data = self.socket.recv(1 << 20, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            self.is_open = bool(data)
            self._unparsed += data
        *lines, self._unparsed = self._unparsed.split(b"\n")
        messages = []
        for line in lines:
            with contextlib.suppress(ValueError):  # The rank died in the middle of it.
                messages.append(json.loads(line))
        return messages

    def close(self) -> None:
        self.socket.close()
        for log in (*self.logs.values(), self.stacks):
            log.close()


def _mpich_files(pid: int) -> list[str]:
    """The shared memory of this process that MPICH removes only at an orderly end."""
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return []
    return [name.decode() for name in re.findall(rb" (/dev/shm/mpich_\w+)\n", maps)]


def _gone(returncode: int) -> Message:
    return {"kind": "gone", "how": str(RankExit(0, returncode)).removeprefix("rank 0 ")}


class Pool:
    """`mpirun` is that launcher's command, or None for aiocoll's own. Starts at the first test."""

    def __init__(
        self,
        config: pytest.Config,
        size: int,
        mpirun: Sequence[str] | None,
        environment: Mapping[str, str],
        path: Sequence[str],
    ) -> None:
        self.size = size
        self._config, self._mpirun = config, mpirun
        self._environment, self._path = environment, path
        self._resources = contextlib.ExitStack()
        self._job: Job | None = None
        self._members: list[_Member] = []
        self._by_rank: dict[int, _Member] = {}
        self._gone: set[int] = set()
        self._pipes: list[int] = []
        self._launcher_output = bytearray()
        self._is_idle = False
        self._litter: set[str] = set()
        self._resources.callback(self._remove_litter)
        self._echoes = config.getoption("capture", "no") in ("no", "tee-sys")

    def _plan(self) -> bytes:
        invocation = self._config.invocation_params
        plugins = [f"-p{name}" for name in invocation.plugins or () if isinstance(name, str)]
        basetemp = None
        if (factory := getattr(self._config, "_tmp_path_factory", None)) is not None:
            basetemp = tempfile.mkdtemp(prefix=f"{self.size}ranks-", dir=factory.getbasetemp())
        plan = {
            "arguments": [*plugins, *map(os.fspath, invocation.args)],
            "directory": str(invocation.dir),
            "path": self._path,
            "basetemp": basetemp,
            "mpirun": self._mpirun is not None,
        }
        return json.dumps(plan).encode()

    def _launch(self) -> None:
        self._plan_file = memory_files.create("pytest-rank-plan")
        self._resources.callback(os.close, self._plan_file)
        os.write(self._plan_file, self._plan())
        address = f"aiocoll/pytest/{secrets.token_hex(16)}"
        self._listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(f"\0{address}")
        self._listener.listen(self.size)
        command, environment = [sys.executable, "-P", "-u", str(_MAIN), address], self._environment
        if self._mpirun is not None:  # As a job of one, so that it cannot outlive this process.
            command = [*self._mpirun, "-n", str(self.size), *command]
            environment = {**dict.fromkeys(_UNBOUND, "none"), **environment}
        self._job = Job(
            command,
            self.size if self._mpirun is None else 1,
            environment=environment,
            stdin=subprocess.DEVNULL,
            merge_output=True,
        )
        self._pipes = list(self._job.stdout)
        for pipe in self._pipes:
            self._resources.callback(os.close, pipe)
        self._resources.enter_context(self._job)

    def _start(self) -> str | None:
        """Says what went wrong, if anything did."""
        try:
            self._launch()
        except OSError as error:
            return str(error)
        deadline = time.monotonic() + _START_SECONDS
        while len(self._by_rank) < self.size:
            for _, message in self.receive(1.0):
                return f"a process {message['how']}"
            if time.monotonic() > deadline:
                return f"they were not ready within {_START_SECONDS:g} s"
        return None

    def run(self, item: pytest.Item, successor: pytest.Item | None, needs: Needs) -> Trial:
        self._is_idle = False
        problem = self._start() if self._job is None else None
        trial = Trial(self, needs.timeout, needs.may_die)
        if problem is not None:
            logs = [log.take() for member in self._members for log in member.logs.values()]
            said = dict.fromkeys([self._launcher_output.decode(errors="replace"), *logs])
            trial.records[0].death = f"could not be started: {problem}\n{''.join(said)}"
            return trial
        trial.run(item, successor)
        for rank, member in self._by_rank.items():
            output = {name: log.take() for name, log in member.logs.items()}
            if self._config.getoption("capture", "no") != "no":
                trial.records[rank].output = output
        if not trial.ranks_are_reusable and self._launcher_output:
            trial.records[0].output["launcher"] = self._launcher_output.decode(errors="replace")
        self._is_idle = trial.ranks_are_reusable
        return trial

    def has_lost_a_rank(self) -> bool:
        """Between tests, through something that an earlier one left running."""
        return bool(self.receive(0) and self._gone)

    def send(self, rank: int, message: Message) -> None:
        with contextlib.suppress(ConnectionError):
            line = f"{json.dumps(message)}\n".encode()
            self._by_rank[rank].socket.sendall(line, socket.MSG_NOSIGNAL)

    def receive(self, seconds: float) -> list[tuple[int, Message]]:
        job = self._job
        assert job is not None
        poller = select.poll()
        members = [member.socket for member in self._members if member.is_open]
        watched = [each.fileno() for each in (self._listener, *members)] + self._pipes
        logs = [log for member in self._members for log in member.logs.values() if log.is_open]
        watched += [log.readable for log in logs]
        for descriptor in watched + ([job.fileno()] if job.running else []):
            poller.register(descriptor, select.POLLIN)
        ready = dict(poller.poll(seconds * 1000))
        if self._listener.fileno() in ready:
            self._admit()
        for pipe in ready.keys() & self._pipes:
            self._launcher_output += (data := os.read(pipe, 1 << 16))
            if not data:
                self._pipes.remove(pipe)
        for log in logs:
            if log.readable in ready:
                log.read()
        exits = job.read_exits() if job.fileno() in ready else []
        # After the exits, so that a rank's last words come before the news of its end.
        heard = [news for member in self._members for news in self._hear(member)]
        for ended in exits:
            if self._mpirun is None:
                heard.append((ended.rank, _gone(ended.returncode)))
            else:
                how = f"was lost when mpirun {_gone(ended.returncode)['how']}"
                heard += [(rank, {"kind": "gone", "how": how}) for rank in range(self.size)]
            self._gone.update(range(self.size) if self._mpirun else [ended.rank])
        return heard

    def _admit(self) -> None:
        connection, _ = self._listener.accept()
        if sockets.is_same_user(connection):
            self._members.append(member := _Member(connection, self._plan_file, self._echoes))
            self._resources.callback(member.close)
        else:
            connection.close()

    def _hear(self, member: _Member) -> list[tuple[int, Message]]:
        heard = []
        for message in member.read():
            if message["kind"] == "hello":
                member.rank, member.pid = message["rank"], message["pid"]
                self._by_rank[message["rank"]] = member
                self._litter.update(_mpich_files(member.pid))
                continue
            if message["kind"] == "exit":
                message = _gone(message["code"])
                self._gone.add(member.rank or 0)
            heard.append((member.rank or 0, message))
        return heard

    def is_stopped(self, rank: int) -> bool:
        try:
            status = Path(f"/proc/{self._by_rank[rank].pid}/stat").read_bytes()
        except OSError:
            return False
        return status.rpartition(b")")[2].split()[0] in (b"T", b"t")

    def inspect(self, rank: int) -> str:
        member = self._by_rank[rank]
        state = "stopped by a signal" if self.is_stopped(rank) else "stuck, holding the GIL"
        with contextlib.suppress(ProcessLookupError):
            os.kill(member.pid, _stack_dump.DUMP_SIGNAL)
            os.kill(member.pid, signal.SIGCONT)
        dump, deadline = "", time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            dump += member.stacks.take()
            if dump.endswith(" in <module>\n"):  # The main thread comes last.
                break
        return f"does not answer: it is {state}\n{_stack_dump.format_dump(dump)}"

    def _remove_litter(self) -> None:
        for name in self._litter:
            Path(name).unlink(missing_ok=True)

    def close(self) -> None:
        """Idle ranks get to end by themselves. Returns once every process is gone."""
        with self._resources:
            if self._job is None or self._gone or not self._is_idle:
                return
            for rank in self._by_rank:
                self.send(rank, {"kind": "quit"})
            deadline = time.monotonic() + _QUIT_SECONDS
            while len(self._gone) < self.size and time.monotonic() < deadline:
                self.receive(0.05)
            for member in self._members:  # This lets mpirun's stand-ins go.
                with contextlib.suppress(OSError):
                    member.socket.shutdown(socket.SHUT_RDWR)
            while self._job.running and time.monotonic() < deadline:
                self.receive(0.05)
