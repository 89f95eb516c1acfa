"""Notices: small JSON messages between the service threads of a world, outside any group."""

import json
from collections.abc import Callable
from typing import Any

from aiocoll._core.native import Engine


class Notices:
    def __init__(self, engine: Engine, rank: int, size: int) -> None:
        self.engine, self.rank, self.size = engine, rank, size
        # By topic. Each takes the sender's world rank and the fields.
        self.listeners: dict[str, Callable[[int, dict[str, Any]], None]] = {}

    def tell(self, peer: int, topic: str, **fields: Any) -> None:
        self.engine.notify(peer, json.dumps([topic, fields]).encode())

    def read(self) -> None:
        """On the service thread."""
        while (notice := self.engine.next_notice()) is not None:
            peer, (topic, fields) = notice[0], json.loads(notice[1])
            if (listener := self.listeners.get(topic)) is not None:
                listener(peer, fields)
