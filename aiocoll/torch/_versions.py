"""Which torch this is. The back end rests on interfaces that torch changes without notice."""

import contextlib
import re
from collections.abc import Iterator

import torch

import aiocoll

_TESTED = ((2, 13), (2, 14))
_VERSION = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])

IS_TESTED = _VERSION in _TESTED
CAN_SUBCLASS_BACKEND = _VERSION >= (2, 14)


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    """On an untested version, an error says that this may be why."""
    try:
        yield
    except Exception as error:
        tested = " and ".join(f"{major}.{minor}" for major, minor in _TESTED)
        note = (
            f"aiocoll's back end is tested with torch {tested}, but this is torch "
            f"{torch.__version__}. If the error comes from that, install one of those."
        )
        is_explained = note in getattr(error, "__notes__", ())
        if not (IS_TESTED or is_explained or isinstance(error, aiocoll.CommunicationError)):
            error.add_note(note)
        raise
