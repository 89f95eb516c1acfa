"""The groups that one test has opened on this rank, so that none outlives it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from aiocoll import ProcessGroup, _lowlevel, init


class OtherRankStopped(Exception):
    """Another rank's test ended in its set-up, so there can be no world."""


_hidden: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def hide(world: ProcessGroup) -> None:
    """Keep the plugin's own world out of reports, and from being `aiocoll.stream`'s default."""
    _hidden.add(world)
    _lowlevel.hide_from_stream(world)


def open_groups() -> list[ProcessGroup]:
    return [group for group in _lowlevel.open_groups() if group not in _hidden]


class GroupsOfTest:
    """`all_will_join` waits until every rank has come to make the world, or one never will."""

    def __init__(self, all_will_join: Callable[[], bool] = lambda: True) -> None:
        self._all_will_join = all_will_join
        self._spared = weakref.WeakSet(open_groups())

    def _own(self) -> list[ProcessGroup]:
        return [group for group in open_groups() if group not in self._spared]

    @contextlib.contextmanager
    def sparing(self) -> Iterator[None]:
        """What is opened meanwhile belongs to a fixture that lasts longer than the test."""
        own = weakref.WeakSet(self._own())
        try:
            yield
        finally:
            self._spared.update(group for group in open_groups() if group not in own)

    @contextlib.contextmanager
    def world(self, options: dict[str, Any]) -> Iterator[ProcessGroup]:
        if not self._all_will_join():
            raise OtherRankStopped("another rank's test ended before the world was made")
        earlier = weakref.WeakSet(self._own())  # Their fixtures are torn down after this one.
        yield init(**options)
        _lowlevel.close_all([group for group in self._own() if group not in earlier])

    def abort(self, error: BaseException) -> None:
        for group in self._own():
            _lowlevel.abort(group, error)

    def close(self) -> None:
        _lowlevel.close_all(self._own())


GROUPS = pytest.StashKey[GroupsOfTest]()
