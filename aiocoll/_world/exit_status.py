"""Whether the program is ending with a failing `sys.exit`, which Python shows to no exit hook.

The latest request to exit is noted. It counts if the main program then never returns, which it
would have done had the request been caught.
"""

import dis
import functools
import sys
import threading
from types import FrameType
from typing import Any, NoReturn

_latest: tuple[Any, FrameType] | None = None  # The code, and the main program's frame.


def is_failure(code: object) -> bool:
    return code is not None and code != 0


def note(code: object) -> None:
    global _latest
    if threading.current_thread() is threading.main_thread():
        frame = sys._getframe()
        while frame.f_back is not None:
            frame = frame.f_back
        _latest = code, frame


def watch() -> None:
    original = sys.exit

    @functools.wraps(original)
    def exit(status: Any = None, /) -> NoReturn:
        note(status)
        original(status)

    sys.exit = exit


def failure() -> SystemExit | None:
    """For an exit hook."""
    if _latest is None:
        return None
    code, frame = _latest
    returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
    return SystemExit(code) if is_failure(code) and not returned else None
