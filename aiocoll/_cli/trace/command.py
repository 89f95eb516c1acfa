"""`aiocoll trace`: merge the timelines that AIOCOLL_TRACE records, and name the slowest rank."""

import argparse
import functools
import os
import secrets
import shutil
from pathlib import Path

from aiocoll._cli.arguments import Subparsers
from aiocoll._cli.text import plain, show, warn
from aiocoll._cli.trace import chrome
from aiocoll._cli.trace.reading import World, read_worlds, trace_files
from aiocoll._cli.trace.summary import summary
from aiocoll._errors import CommandError


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "trace",
        help="merge recorded timelines for Perfetto, and name the slowest rank",
        description="Merge the timelines of a job that ran with AIOCOLL_TRACE=DIR into one Chrome "
        "trace file, and print which rank the others waited for most.",
    )
    parser.add_argument("directory", type=Path, metavar="DIR", help="what AIOCOLL_TRACE named")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the file to write (default: print only the summary)",
    )
    parser.add_argument("--job", default="", metavar="ID", help="only jobs whose id starts so")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    paths, output = trace_files(arguments.directory), arguments.output
    if output is not None and os.path.realpath(output) in map(os.path.realpath, paths):
        raise CommandError(f"{plain(str(output))} is one of the traces; write to another file")
    worlds = read_worlds(paths, arguments.job, functools.partial(warn, "trace"))
    if not worlds:
        which = f" of a job whose id starts with {arguments.job!r}" if arguments.job else ""
        raise CommandError(f"no readable trace{which} in {plain(str(arguments.directory))}")

    lines: list[str] = []
    for world in worlds:
        lines += [""] * bool(lines) + list(summary(world))
    if output is not None:
        try:
            _write(worlds, output)
        except OSError as error:
            raise CommandError(f"cannot write {plain(str(output))}: {error.strerror}") from None
        lines += ["", f"Wrote {plain(str(output))}. Open it at https://ui.perfetto.dev"]
    return show(lines)


def _write(worlds: list[World], output: Path) -> None:
    """An earlier file stays as it is until the new one is whole."""
    if output.exists() and not output.is_file():  # A pipe or a device must not be replaced.
        with output.open("w", encoding="ascii") as file:
            chrome.write(worlds, file)
        return
    target = Path(os.path.realpath(output))
    draft = target.with_name(f".aiocoll-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("x", encoding="ascii") as file:
            if target.exists():
                shutil.copymode(target, draft)
            chrome.write(worlds, file)
            file.flush()
            os.fsync(file.fileno())  # Some file systems report a full disk only now.
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
