"""Notices: small JSON messages between the service threads of a world, outside any group."""

import json
from collections.abc import Callable
from typing import Any

from aiocoll._core.native import Engine, running_time

PING_SECONDS = 1.0
_PING = json.dumps(["ping", {}]).encode()


class Notices:
    def __init__(self, engine: Engine, rank: int, size: int) -> None:
        self.engine, self.rank, self.size = engine, rank, size
        # By topic. Each takes the sender's world rank and the fields.
        self.listeners: dict[str, Callable[[int, dict[str, Any]], None]] = {}
        self._pinged_at: dict[int, float] = {}  # The peers that have said nothing since.

    def tell(self, peer: int, topic: str, **fields: Any) -> None:
        self.engine.notify(peer, json.dumps([topic, fields]).encode())

    def ping(self, peer: int) -> None:
        """Its engine answers, unless the process is stopped or out of reach."""
        if peer != self.rank and peer not in self._pinged_at:
            self._pinged_at[peer] = running_time()
            self.engine.notify(peer, _PING, is_echoed=True)

    def silent_peers(self) -> set[int]:
        """Those that should have answered a ping by now."""
        due = running_time() - PING_SECONDS
        pings = list(self._pinged_at.items())
        return {peer for peer, sent in pings if sent <= due and not self.engine.is_lost(peer)}

    def expects_answers(self) -> bool:
        """Whether a ping is out that is too young to show its peer silent."""
        due = running_time() - PING_SECONDS
        pings = list(self._pinged_at.items())
        return any(sent > due and not self.engine.is_lost(peer) for peer, sent in pings)

    def read(self) -> None:
        """On the service thread."""
        while (notice := self.engine.next_notice()) is not None:
            try:
                peer, (topic, fields) = notice[0], json.loads(notice[1])
            except ValueError:  # Damaged on its way. Whoever needs it will time out.
                continue
            self._pinged_at.pop(peer, None)
            if (listener := self.listeners.get(topic)) is not None:
                listener(peer, fields)
