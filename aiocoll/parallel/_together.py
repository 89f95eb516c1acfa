"""Several collectives that make up one call."""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from aiocoll import CommunicationError, MismatchError, ProcessGroup, Work

T = TypeVar("T")


def require_group(group: object) -> None:
    if not hasattr(group, "all_gather"):  # A wrapper of a group will do.
        hint = "; await it first" if isinstance(group, Work) else ""
        raise TypeError(f"group must be a ProcessGroup, not {group!r}{hint}")


def let_go(work: Work[Any]) -> None:
    """It will not warn that nobody waited for it."""
    with contextlib.suppress(CommunicationError):
        work.wait(0)


class Agreement:
    """Starts comparing, between the ranks, something that their collectives do not show."""

    def __init__(self, group: ProcessGroup, value: object, name: str | None = None) -> None:
        self._digest = zlib.crc32(repr(value).encode())
        self.work = group.all_gather(self._digest, sync_op=False, name=name)

    def require(self, subject: str, hint: str) -> None:
        others = np.flatnonzero(self.work.result() != self._digest).tolist()
        if others:
            ranks = f"rank{'s' * (len(others) > 1)} {', '.join(map(str, others))}"
            raise MismatchError(f"this rank disagrees with {ranks} on {subject}. {hint}")


def after_all(
    group: ProcessGroup,
    works: Sequence[Work[Any]],
    finish: Callable[[], T],
    sync_op: bool | None = None,
) -> Work[T]:
    """One Work for `finish()`, which runs off the loop once all have finished.

    Its error is that of the first to fail. The call blocks when one of the group's own would.
    """

    def wait_and_finish(_nothing: None) -> T:
        for index, work in enumerate(works):
            try:
                work.result()
            except CommunicationError as error:
                _abandon(works[index + 1 :], error)
                raise
        return finish()

    # A send to nobody cannot fail, so the function runs whatever becomes of the others.
    start = group.send(b"", None, sync_op=sync_op)
    whole = start.then(wait_and_finish)
    if start.is_sync():
        whole.wait()
    return whole


def _abandon(works: Sequence[Work[Any]], error: CommunicationError) -> None:
    for work in works:
        if isinstance(error, MismatchError):
            let_go(work)  # The other ranks may never call it.
        else:
            with contextlib.suppress(CommunicationError):
                work.result()  # Until it ends, it has the caller's array.
