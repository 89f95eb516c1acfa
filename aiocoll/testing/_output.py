"""What a pool's ranks write, kept by the controlling process so that it survives their crash."""

import contextlib
import os
import sys

# A rank that prints in an endless loop must not use up the memory before its deadline.
_KEPT_BYTES = 1 << 20  # Of the beginning, and as much of the end.
_READ_BYTES = 1 << 20  # More than a pipe holds.


class Output:
    """One stream. Hand `writable` to the rank and close it. `echo` names a stream of `sys`."""

    def __init__(self, echo: str | None = None) -> None:
        self.readable, self.writable = os.pipe()
        os.set_blocking(self.readable, False)
        self.is_open = True
        self._echo = echo
        self._unechoed = b""
        self._kept = bytearray()
        self._dropped = 0

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.readable, _READ_BYTES)
            self.is_open = bool(data)
            self._kept += data
            if len(self._kept) > 3 * _KEPT_BYTES:
                self._dropped += len(self._kept) - 2 * _KEPT_BYTES
                del self._kept[_KEPT_BYTES:-_KEPT_BYTES]
            if self._echo is not None:
                self._unechoed += data
                is_long = len(self._unechoed) > _KEPT_BYTES
                self._pass_on(len(self._unechoed) if is_long else self._unechoed.rfind(b"\n") + 1)

    def _pass_on(self, count: int) -> None:
        data, self._unechoed = self._unechoed[:count], self._unechoed[count:]
        if data and self._echo is not None:
            print(data.decode(errors="replace"), end="", file=getattr(sys, self._echo), flush=True)

    def take(self) -> str:
        """What was written since the last call."""
        self.read()
        self._pass_on(len(self._unechoed))
        kept, self._kept = self._kept, bytearray()
        if self._dropped:
            kept[_KEPT_BYTES:_KEPT_BYTES] = b"\n[%d bytes left out]\n" % self._dropped
            self._dropped = 0
        return kept.decode(errors="replace")

    def close(self) -> None:
        self.take()
        os.close(self.readable)
