"""What `aiocoll doctor` prints: facts as they are found, and then what to do about them."""

import sys
import textwrap
from collections.abc import Iterable

from aiocoll._cli.text import counted, plain, show

_LABEL_WIDTH = 13
_TEXT_WIDTH = 100


class Report:
    def __init__(self) -> None:
        self._problems: list[str] = []
        self._notes: list[str] = []

    def fact(self, label: str, text: str) -> None:
        _print([f"{label:{_LABEL_WIDTH}}{plain(text)}"])

    def problem(self, trouble: str, fix: str) -> None:
        """Something that makes jobs fail."""
        self._problems += [_advice("Problem", trouble, fix)]

    def note(self, trouble: str, fix: str) -> None:
        """Something that only some jobs will mind."""
        self._notes += [_advice("Note", trouble, fix)]

    def conclude(self) -> int:
        """Returns the exit code."""
        count = len(self._problems)
        verdict = f"Found {counted(count, 'problem')}." if count else "No problems found."
        _print([f"\n{text}" for text in (*self._problems, *self._notes, verdict)])
        return 1 if count else 0


def ranges(numbers: Iterable[int]) -> str:
    """As in 0-3,8."""
    present = set(numbers)
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    pairs = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in pairs)


def _advice(kind: str, trouble: str, fix: str) -> str:
    """Lines of `trouble` after the first are another program's words."""
    summary, *quoted = map(plain, trouble.split("\n"))
    lines = [_wrapped(f"{kind}: {summary}"), *(f"  | {line}" for line in quoted)]
    return "\n".join([*lines, _wrapped(f"  Fix: {plain(fix)}")])


def _wrapped(text: str) -> str:
    """Paths and options stay whole, so that they can be copied."""
    return textwrap.fill(
        text, _TEXT_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _print(lines: list[str]) -> None:
    if exit_code := show(lines):
        sys.exit(exit_code)  # The reader has left.
