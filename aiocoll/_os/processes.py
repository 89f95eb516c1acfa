"""Names for this host and this process that mean the same to every rank, and other processes.

A process that is gone, or is hidden from this user, has no name, parent, variables or arguments.
"""

import contextlib
import functools
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path


def host_identity() -> str:
    """The same for processes that can meet at an abstract socket and share memory."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = os.readlink("/proc/self/ns/net")
    except OSError:
        boot = network = ""
    return f"{socket.gethostname()} {boot} {network} {os.geteuid()}"


def network_of(identity: str) -> list[str]:
    """The same for hosts that reach each other over loopback."""
    return identity.rsplit(" ", 3)[1:3]


def host_difference(first: str, second: str) -> str:
    """What sets apart two processes with these identities, to follow "they"."""
    (name, boot, network, user), (other_name, *other) = (
        each.rsplit(" ", 3) for each in (first, second)
    )
    names = f"{name!r} and {other_name!r}"
    if [boot, network, user] == other:
        return f"differ only in host name, {names}; to share memory they must have the same"
    if boot != other[0]:
        return f"are on different hosts, {names}"
    return "belong to different users" if user != other[2] else "have different network namespaces"


@functools.cache
def _identity_of(_pid: int) -> int:
    return secrets.randbits(62) + 1


def process_identity() -> int:
    """Unlike a process id, it means the same in every namespace and on every host."""
    return _identity_of(os.getpid())


def exit_code(failure: BaseException) -> int:
    """That of a process which ends with this exception. It is never 0."""
    code = failure.code if isinstance(failure, SystemExit) else 1
    return code if isinstance(code, int) and 0 < code < 256 else 1


def _read(pid: int, name: str) -> str:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
    except OSError:
        return ""


def _link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""


def all_pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())


def status(pid: int) -> dict[str, list[str]]:
    lines = (line.partition(":") for line in _read(pid, "status").splitlines())
    return {key: rest.split() for key, _, rest in lines}


def inner_pid(pid: int) -> int:
    """The id by which a process knows itself, which is another in a container."""
    return int(status(pid).get("NSpid", [pid])[-1])


def pid_namespace() -> str:
    return _link(os.getpid(), "ns/pid")


def name_and_parent(pid: int) -> tuple[str, int]:
    """A zombie has neither."""
    head, _, tail = _read(pid, "stat").rpartition(")")
    state, parent = tail.split()[:2] or ("Z", "0")
    return ("", 0) if state == "Z" else (head.partition("(")[2], int(parent))


def ancestors(pid: int) -> Iterator[int]:
    """The parent first."""
    while pid := name_and_parent(pid)[1]:
        yield pid


def children(parent: int) -> list[int]:
    return [pid for pid in all_pids() if name_and_parent(pid)[1] == parent] if parent else []


def environment(pid: int) -> dict[str, str]:
    """The variables that its program was started with."""
    pairs = (each.partition("=") for each in _read(pid, "environ").split("\0"))
    return {name: value for name, _, value in pairs if name}


def command_line(pid: int) -> list[str]:
    return _read(pid, "cmdline").split("\0")[:-1]


def is_python(pid: int) -> bool:
    return os.path.basename(_link(pid, "exe")).startswith("python")
