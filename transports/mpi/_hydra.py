"""MPICH's launcher lets a job hang if a rank exits before it has started MPI. Its siblings look."""

import os
from pathlib import Path

from aiocoll._errors import PeerFailedError, name_ranks


def _describe(pid: int) -> tuple[str, int]:
    """A live process's name and parent. A zombie has neither."""
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    except OSError:
        return "", 0
    state, parent = tail.split()[:2]
    return ("", 0) if state == "Z" else (head.partition("(")[2], int(parent))


def _rank_of(pid: int) -> int | None:
    try:
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return None
    return next((int(each[9:]) for each in variables if each.startswith(b"PMI_RANK=")), None)


def check_siblings(size: int) -> None:
    """Raises if a rank of this host has exited. All must have been started by now."""
    expected, proxy = int(os.environ.get("MPI_LOCALNRANKS", 0)), os.getppid()
    while proxy and not (found := _describe(proxy))[0].startswith("hydra_pmi_proxy"):
        proxy = found[1]
    if not proxy:
        return
    everything = (int(name) for name in os.listdir("/proc") if name.isdecimal())
    alive = [_rank_of(pid) for pid in everything if _describe(pid)[1] == proxy]
    if len(alive) < expected:
        gone = set(range(size)).difference(alive) if expected == size and None not in alive else ()
        who = name_ranks(gone) if gone else "a rank of this host"
        raise PeerFailedError(f"init failed: {who} exited before init; see its output", ranks=gone)
