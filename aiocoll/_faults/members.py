"""What errors need to know of a group: who is in it, and who has failed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aiocoll._core.call import Call, Presence
from aiocoll._core.native import Operations
from aiocoll._errors import GroupClosedError, name_ranks

WORLD_CONTEXT = 1


class Members(Operations):
    _label: str
    _last_missing: Sequence[int] = ()  # Whom the timeout that broke the group waited for.
    _warned_until = _tags_warned_until = 0
    _queued_since: Mapping[int, float] = {}  # When each unreceived message was first seen.
    _shrinks_begun = 0
    _is_over_network: Callable[[int], bool]  # Whether TCP reaches that member.
    _shrunk: Callable[[int, Sequence[int]], Any]  # From a context and world ranks.

    @property
    def ranks(self) -> list[int]:
        """The world rank of each member."""
        return list(self._members)

    @property
    def failed_ranks(self) -> list[int]:
        """The other members that are known to have raised, aborted or died."""
        if self._is_inherited():
            raise self._closed_error()
        others = (member for member in range(self.size) if member != self.rank)
        return [member for member in others if self._presence(member)[0] >= Presence.FAILED]

    @property
    def _title(self) -> str:
        if self._context == WORLD_CONTEXT:
            return 'group "world"'
        return f'group "{self._label}" (world {name_ranks(self._members)})'

    def _closed_error(self) -> Exception:
        if self._is_inherited():
            return GroupClosedError(
                f"{self._title} belongs to the parent of this forked process, and works only there"
            )
        return GroupClosedError(f"{self._title} is closed on rank {self.rank}")

    def _note_missing(self, call: Call, missing: Sequence[int]) -> None:
        if call.name is None and not self._last_missing:
            self._last_missing = missing
