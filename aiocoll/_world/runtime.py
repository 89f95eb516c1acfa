"""One rank of one world: its engine and links, which last while any of its groups is open."""

import json
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiocoll._core.native import Engine
from aiocoll._errors import GroupClosedError
from aiocoll._faults.diagnose import Diagnoses
from aiocoll._faults.shrink import Shrinking
from aiocoll._group import shared
from aiocoll._world import history, service
from aiocoll._world.routing import Network
from aiocoll._world.trace import Trace
from aiocoll.contract import NativeLink, TendedLink

if TYPE_CHECKING:
    from aiocoll._group.process_group import ProcessGroup

# Oldest first. Holding each open world here lets `aiocoll.stream` find one that was not kept.
_open_worlds: list["ProcessGroup"] = []
_runtimes: list["Runtime"] = []
_inherited: list[object] = []


def _after_fork() -> None:
    _inherited.extend([*_open_worlds, *_runtimes])
    _open_worlds.clear()
    _runtimes.clear()


os.register_at_fork(after_in_child=_after_fork)


def oldest_world() -> "ProcessGroup":
    for world in _open_worlds:
        if not world._closed:
            return world
    if _inherited:
        raise GroupClosedError("this is a forked child, and its parent's groups work only there")
    raise GroupClosedError("there is no open world group; call aiocoll.init() first")


def running() -> list["Runtime"]:
    return list(_runtimes)


class Runtime:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.lock = threading.RLock()
        self._groups: dict[int, weakref.ref[ProcessGroup]] = {}  # By context.
        self._stopped, self._next_tidy = False, 0.0
        self.listeners: dict[int, Callable[[int, dict[str, Any]], None]] = {}  # By context.
        identity = network.world_id, network.rank, len(network.routes)
        self._trace = Trace.if_asked_for(*identity)
        self._history = history.History(*identity)
        try:
            self.engine = Engine(
                network,
                next((link for link in network.links if not isinstance(link, NativeLink)), None),
                self._history.descriptor,
                history.RING_BYTES,
                None if self._trace is None else self._trace.record,
            )
        except BaseException:
            self._history.close()
            raise
        self.tended_links = [link for link in network.links if isinstance(link, TendedLink)]
        self._diagnoses = Diagnoses(self)
        self.shrinking = Shrinking(self)
        _runtimes.append(self)
        service.add(self)

    def add_group(self, group: "ProcessGroup", *, is_world: bool) -> None:
        with self.lock:
            if self._stopped:
                raise GroupClosedError("the world was closed before this group was made")
            self._history.add_group(group._context, group._label, group.rank, group.size)
            self._groups[group._context] = weakref.ref(group)
            if is_world:
                _open_worlds.append(group)

    def remove_group(self, group: "ProcessGroup") -> None:
        """Once it has said goodbye. Harmless a second time."""
        with self.lock:
            if self._groups.pop(group._context, None) is not None:
                self._history.remove_group(group._context)
                self.shrinking.forget(group._context)
                if group in _open_worlds:
                    _open_worlds.remove(group)
                if not self._groups:
                    self._stop()

    def _stop(self) -> None:
        self._stopped = True
        self.engine.stop()
        for link in self.network.links:
            service.close_link(link)
        self._history.close()
        shared.tidy()
        if self._trace is not None:
            self._trace.close()
        service.remove(self)
        _runtimes.remove(self)

    def groups(self) -> list["ProcessGroup"]:
        groups = [reference() for reference in list(self._groups.values())]
        return [group for group in groups if group is not None and not group._hidden]

    def has_group(self, context: int) -> bool:
        return context in self._groups

    def tell(self, peer: int, topic: str, **fields: Any) -> None:
        """Send a notice to the service thread of a world rank."""
        self.engine.notify(peer, json.dumps([topic, fields]).encode())

    def read_notices(self) -> None:
        while (notice := self.engine.next_notice()) is not None:
            peer, (topic, fields) = notice[0], json.loads(notice[1])
            if topic != "device":
                (self.shrinking if topic == "shrink" else self._diagnoses).hear(peer, topic, fields)
            elif (listener := self.listeners.get(fields["context"])) is not None:
                listener(peer, fields)

    def serve(self, now: float) -> float:
        while (work := self.engine.next_failure()) is not None:
            self._diagnoses.diagnose(work, now)
        self.read_notices()
        if self._trace is not None:
            self._trace.flush()
        if now >= self._next_tidy:
            self._next_tidy = now + 1.0
            shared.tidy()
        links = [link.tend(now) for link in self.tended_links]
        return min(self._diagnoses.advance(now), self.shrinking.advance(now), *links)
