"""Files with no path, in memory. Conda's Pythons lack `os.memfd_create`, so this asks libc."""

import contextlib
import ctypes
import errno
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """A descriptor that child programs do not inherit. `name` shows in /proc."""
    descriptor: int = _libc.memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _available_bytes() -> int:
    with contextlib.suppress(OSError), open("/proc/meminfo") as lines:
        for line in lines:
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def reserve(descriptor: int, nbytes: int) -> None:
    """Give it its pages now, or a shortage would show as SIGBUS in the middle of a transfer."""
    os.fchmod(descriptor, 0o600)
    free = _available_bytes()
    try:
        if nbytes > free:  # The kernel would not refuse: it would start killing processes.
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        os.posix_fallocate(descriptor, 0, nbytes)
    except OSError as error:
        message = f"{nbytes} bytes of shared memory are needed, and {free} are free"
        raise OSError(f"{message}: {error.strerror}") from None
