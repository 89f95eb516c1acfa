"""A store: keys and values through which ranks that have no links yet can talk."""

from collections.abc import Set


class Store:
    """This base serves a rank that is alone.

    Rank 0 must see what any rank sets, and all must see what rank 0 sets. No key is set twice
    unless its readers can do with either value.
    """

    address: str | None = None  # This host's, on its way to the store, if other hosts can use it.

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def set(self, key: str, value: str) -> None:
        self._values[key] = value

    def get(self, key: str) -> str | None:
        """It never waits."""
        return self._values.get(key)

    def wait(self, seconds: float) -> None:
        """Until something may have changed, or that long at most."""

    @property
    def left(self) -> Set[int]:
        """The ranks that are known to have come and gone."""
        return frozenset()

    def unseen(self) -> list[int]:
        """The ranks that are known not to have come, without rank 0's word."""
        return []

    def settle(self) -> None:
        """All ranks have come. Whoever comes now belongs to another rendezvous."""

    def finding(self) -> str:
        """A sentence on why it cannot be reached, or nothing."""
        return ""

    def withdraw(self) -> None:
        """Tell the others at once that this rank gives up, and may come again. Any thread may."""

    def close(self) -> None:
        """What this rank has set stays readable."""
