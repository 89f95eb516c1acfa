"""Files with no path, in memory. Conda's Pythons lack `os.memfd_create`, so this asks libc."""

import contextlib
import ctypes
import errno
import mmap
import os
import stat
import weakref
from collections.abc import Iterable, Iterator

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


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


@contextlib.contextmanager
def _needing(nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{nbytes} bytes of shared memory are needed, and {_available_bytes()} are free"
        raise OSError(f"{message}: {error.strerror}") from None


def resize(descriptor: int, nbytes: int) -> None:
    """Refuses a size for which the host has no room, but takes no pages yet."""
    os.fchmod(descriptor, 0o600)
    with _needing(nbytes):
        if nbytes > _available_bytes():  # The kernel would start killing processes instead.
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        os.ftruncate(descriptor, nbytes)


def allocate(descriptor: int, spans: Iterable[tuple[int, int]]) -> None:
    """Give it these pages now, or a shortage would show as SIGBUS in the middle of a transfer."""
    with _needing(os.fstat(descriptor).st_size):
        for offset, length in spans:
            os.posix_fallocate(descriptor, offset, length)


def reserve(descriptor: int, nbytes: int) -> None:
    resize(descriptor, nbytes)
    allocate(descriptor, [(0, nbytes)])


class Mapping:
    """A whole file as bytes for `numpy.asarray`. Unlike an `mmap.mmap`, it holds no descriptor."""

    def __init__(self, descriptor: int) -> None:
        nbytes, access = os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, nbytes, access, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, nbytes).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def open_held(pid: int, number: int, name: str, flags: int) -> int | None:
    """Opens descriptor `number` of a process, if that is a memory file of this name."""
    path, target = f"/proc/{pid}/fd/{number}", f"/memfd:{name} (deleted)"
    if os.readlink(path) != target:
        return None
    # The number may have been reused by now, and opening a pipe or a device has effects. O_PATH
    # holds on to the file without opening it, for a second check.
    handle = os.open(path, os.O_PATH)
    try:
        held = f"/proc/self/fd/{handle}"
        if os.readlink(held) != target or not stat.S_ISREG(os.fstat(handle).st_mode):
            return None
        return os.open(held, flags | os.O_NONBLOCK)
    finally:
        os.close(handle)


def held_by(pid: int, name: str) -> Iterator[int]:
    """The files of this name that a process of this user has. Each is open until the next."""
    try:
        is_ours = os.stat(f"/proc/{pid}").st_uid == os.geteuid()
        numbers = os.listdir(f"/proc/{pid}/fd") if is_ours else []
    except OSError:
        return
    for number in numbers:
        try:
            descriptor = open_held(pid, int(number), name, os.O_RDONLY)
        except OSError:  # Closed since it was listed.
            continue
        if descriptor is not None:
            try:
                yield descriptor
            finally:
                os.close(descriptor)
