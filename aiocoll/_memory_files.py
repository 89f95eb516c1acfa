"""Files with no path, in memory. Conda's Pythons lack `os.memfd_create`, so this asks libc."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str) -> int:
    """A descriptor that child programs do not inherit. `name` shows in /proc."""
    descriptor: int = _libc.memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
