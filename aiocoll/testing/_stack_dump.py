"""What a rank that is overdue is doing: its unfinished operations, and its Python stacks."""

import asyncio
import contextlib
import linecache
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from aiocoll._lowlevel import SERVICE_FILE, unfinished_calls
from aiocoll.testing._groups import open_groups

# A pool's rank answers this signal through faulthandler, which needs no GIL.
DUMP_SIGNAL = signal.SIGRTMIN + 5

_Place = tuple[str, int, str]  # File, line and function.
_PYTEST = re.compile(r"/(_pytest|pluggy|pytest_asyncio)/|/aiocoll/testing/_\w+\.py$")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ASYNCIO = os.path.dirname(asyncio.__file__)


def _format(title: str, outermost_first: Iterable[_Place]) -> list[str]:
    """Leaves out the frames of pytest, and of the loop that it runs a test on."""
    places = list(outermost_first)
    start = max((i + 1 for i, place in enumerate(places) if _PYTEST.search(place[0])), default=0)
    shown = [place for place in places[start:] if not place[0].startswith(_ASYNCIO)]
    lines = [f"{title}:"]
    for file, line, function in shown or places[-3:]:
        lines.append(f'  File "{file}", line {line}, in {function}')
        lines += [f"    {code}"] if (code := linecache.getline(file, line).strip()) else []
    return lines


def _place(frame: FrameType) -> _Place:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def _tasks(frames: list[FrameType]) -> set["asyncio.Task[Any]"]:
    """A suspended task is on no thread's stack, but the loop that runs it is."""
    for frame in frames:
        if frame.f_code.co_filename.startswith(_ASYNCIO):
            owner = frame.f_locals.get("self")
            with contextlib.suppress(RuntimeError):  # It has just been closed.
                loop = owner.get_loop() if isinstance(owner, asyncio.Runner) else owner
                if isinstance(loop, asyncio.AbstractEventLoop):
                    return asyncio.all_tasks(loop)
    return set()


def describe() -> str:
    """This process, as seen from a thread other than the test's."""
    lines = [f"waiting for {call}" for group in open_groups() for call in unfinished_calls(group)]
    lines = lines or ["no operation is unfinished"]
    innermost = sys._current_frames()
    for thread in threading.enumerate():
        if thread.ident in innermost and not thread.name.startswith("aiocoll "):
            frames = [frame for frame, _ in traceback.walk_stack(innermost[thread.ident])][::-1]
            tasks = sorted(_tasks(frames), key=asyncio.Task.get_name)
            chains = {task.get_name(): list(_awaiting(task.get_coro())) for task in tasks}
            suspended = {n: chain for n, chain in chains.items() if not set(chain) & set(frames)}
            if not tasks or len(suspended) < len(tasks):  # Otherwise only the loop is on it.
                lines += _format(f"thread {thread.name}", map(_place, frames))
            for name, chain in suspended.items():
                lines += _format(f"task {name}", map(_place, chain))
    return "\n".join(lines)


def format_dump(dump: str) -> str:
    """From faulthandler's text, the threads that are not this library's own."""
    lines = []
    for block in dump.split("\n\n"):
        places = [(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(block)]
        is_ours = any(file == SERVICE_FILE for file, _, _ in places)
        if places and not is_ours and not any(name == "_take_orders" for _, _, name in places):
            lines += _format("thread", reversed(places))
    return "\n".join(lines)
