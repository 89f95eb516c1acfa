"""How the commands put names and times into text."""

import os
import signal
import sys
from collections.abc import Sequence

from aiocoll._errors import CommandError


def plain(text: str) -> str:
    """Spell out whatever a terminal would act on, or would not show."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def duration(nanoseconds: int) -> str:
    seconds = nanoseconds / 1e9
    if seconds >= 3600:
        return f"{int(seconds // 3600)} h {int(seconds % 3600 // 60)} min"
    if seconds >= 120:
        return f"{int(seconds // 60)} min {int(seconds % 60)} s"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def warn(command: str, message: str) -> None:
    print(f"aiocoll {command}: warning: {plain(message)}", file=sys.stderr)


def show(lines: Sequence[str]) -> int:
    """Print a report, and return the command's exit code."""
    encoding = sys.stdout.encoding
    try:
        print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Or the interpreter would try the same write again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        raise CommandError(f"cannot write the report: {error.strerror}") from None
    return 0
