"""`aiocoll run`: start a Python program as several ranks on this host."""

import argparse
import gc
import math
import os
import sys

from aiocoll._cli.arguments import Subparsers, rank_count, seconds
from aiocoll._errors import CommandError
from aiocoll._launch.foreground import run_in_foreground
from aiocoll._settings import DEFAULT_GRACE


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program as several ranks on this host",
        description="Run a Python program as several ranks on this host.",
        usage="%(prog)s -n N [--grace SECONDS] [--keep-going] (SCRIPT | -m MODULE) [ARGS ...]",
        epilog="example: aiocoll run -n 4 train.py --epochs 10",
    )
    parser.add_argument(
        "-n", dest="ranks", type=rank_count, required=True, metavar="N", help="number of ranks"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "--grace",
        type=_grace,
        metavar="SECONDS",
        help="how long the other ranks may run after one fails "
        f"(default: $AIOCOLL_GRACE, else {DEFAULT_GRACE:g})",
    )
    parser.add_argument(
        "--keep-going", action="store_true", help="let the other ranks run on after one fails"
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS ...]",
        help="the program; everything after it is passed to it untouched",
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    gc.freeze()  # Or the launcher ends with a long search of its imports for garbage.
    return run_in_foreground(
        _python_command(arguments.program, is_module=arguments.is_module),
        arguments.ranks,
        grace=_grace_from_environment() if arguments.grace is None else arguments.grace,
        keep_going=arguments.keep_going,
    )


def _python_command(program: list[str], *, is_module: bool) -> list[str]:
    if program[:1] == ["--"]:
        program = program[1:]
    if not program:
        raise CommandError("name a script, or a module after -m")
    if is_module:
        return [sys.executable, "-m", *program]
    if not os.path.exists(program[0]):
        is_interpreter = program[0].startswith("python") and not program[0].endswith(".py")
        hint = "; leave out the interpreter and name only the script" if is_interpreter else ""
        raise CommandError(f"no such script: {program[0]!r}{hint}")
    end_of_options = ["--"] if program[0].startswith("-") else []
    return [sys.executable, *end_of_options, *program]


def _grace(text: str) -> float:
    return math.inf if text.strip().lower() in ("inf", "infinity") else seconds(text)


def _grace_from_environment() -> float:
    try:
        return _grace(os.environ.get("AIOCOLL_GRACE") or str(DEFAULT_GRACE))
    except argparse.ArgumentTypeError as error:
        raise CommandError(f"AIOCOLL_GRACE: {error}") from None
