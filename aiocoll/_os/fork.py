"""The one fork hook. A forked child has its parent's objects, but none of its threads."""

import os
from collections.abc import Callable
from typing import TypeVar

_Reset = TypeVar("_Reset", bound=Callable[[], object])
_resets: list[Callable[[], object]] = []
_inherited: list[object] = []


def in_child(reset: _Reset) -> _Reset:
    """Call `reset` in each forked child. What it returns is kept there for good: freeing a parent's
    link or communicator would disturb the parent."""
    _resets.append(reset)
    return reset


os.register_at_fork(after_in_child=lambda: _inherited.extend([reset() for reset in _resets]))
