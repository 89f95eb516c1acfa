"""One rank of one world: its engine and links, which last while any of its groups is open."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

from aiocoll._core.native import Engine, running_time, service_waker, sweep
from aiocoll._errors import GroupClosedError
from aiocoll._faults.closing import Closings
from aiocoll._faults.deadlocks import Deadlocks
from aiocoll._faults.diagnose import Diagnoses
from aiocoll._faults.notices import Notices
from aiocoll._faults.shrink import Shrinking
from aiocoll._os import fork
from aiocoll._world import history, service, shared_memory
from aiocoll._world.introductions import Introduced, Introductions
from aiocoll._world.mpi_parent import MpiParent
from aiocoll._world.routing import Network, NetworkLink
from aiocoll._world.trace import Trace
from aiocoll.contract import NativeLink, TendedLink

_SWEEP_SECONDS = 0.02


class OpenGroup(Introduced):
    """What a world needs of its groups."""

    _abort_for: Callable[[BaseException | None], None]
    _start_closing: Callable[[], object]
    close: Callable[[], None]


# Oldest first. Holding each open world here lets `aiocoll.stream` find one that was not kept.
_open_worlds: list[OpenGroup] = []
_runtimes: list["Runtime"] = []
_is_forked_from_a_rank = False
# By process identity: the world rank of each peer that was silent when its world closed, and that
# world's timeout.
left_behind: dict[int, tuple[int, float]] = {}


@fork.in_child
def _forget_parent() -> object:
    global _open_worlds, _runtimes, _is_forked_from_a_rank
    inherited, _open_worlds, _runtimes = [*_open_worlds, *_runtimes], [], []
    _is_forked_from_a_rank |= bool(inherited)
    return inherited


def oldest_world() -> OpenGroup:
    for world in _open_worlds:
        if not world._closed:
            return world
    if _is_forked_from_a_rank:
        raise GroupClosedError("this is a forked child, and its parent's groups work only there")
    raise GroupClosedError("there is no open world group; call aiocoll.init() first")


def pass_over(world: OpenGroup) -> None:
    """It will not be `oldest_world`."""
    _open_worlds.remove(world)


def running() -> list["Runtime"]:
    return list(_runtimes)


class Runtime:
    mpi_parent: MpiParent | None = None

    def __init__(self, network: Network) -> None:
        self.network = network
        self.lock = threading.RLock()
        self._groups: dict[int, weakref.ref[OpenGroup]] = {}  # By context.
        self._is_closed, self._next_tidy, self._timeout = False, 0.0, math.inf
        for process in network.processes:
            left_behind.pop(process, None)
        identity = network.world_id, network.rank, len(network.routes)
        links: dict[str, Any] = {"transports": network.transports, "address": network.address}
        self._trace = Trace.if_asked_for(*identity, **links)
        self._history = history.History(*identity, one_host=not network.may_span_hosts, **links)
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
        self.notices = Notices(self.engine, network.rank, len(network.routes))
        self._diagnoses = Diagnoses(self.notices, self.groups)
        self._deadlocks = Deadlocks(self.notices, self.groups)
        self._introductions = Introductions(self.notices, self.groups)
        self.shrinking = Shrinking(self.notices, self.groups, service.call_soon)
        self._closings = Closings(self.notices)
        self._parts = (
            self._diagnoses,
            self._deadlocks,
            self.shrinking,
            self._introductions,
            self._closings,
        )
        _runtimes.append(self)
        service.add(self)

    def add_group(self, group: OpenGroup, timeout: float, *, is_world: bool) -> None:
        with self.lock:
            self._timeout = timeout  # All groups of a world have the same.
            if self._is_closed:
                raise GroupClosedError("the world was closed before this group was made")
            self._history.add_group(group._context, group._label, group.rank, group.size)
            self._groups[group._context] = weakref.ref(group)
            if is_world:
                _open_worlds.append(group)

    def relabel(self, group: OpenGroup, label: str) -> None:
        with self.lock:
            group._label = label
            if group._context in self._groups:
                self._history.add_group(group._context, label, group.rank, group.size)

    def watch_closing(self, group: OpenGroup) -> None:
        with self.lock:
            if group._context in self._groups:
                self._closings.add(group, self._timeout)
        service_waker().ring()

    def remove_group(self, group: OpenGroup) -> None:
        """Once it has said goodbye. Harmless a second time."""
        with self.lock:
            if self._groups.pop(group._context, None) is not None:
                self._history.remove_group(group._context)
                self._closings.remove(group)
                if group in _open_worlds:
                    _open_worlds.remove(group)
                if not self._groups:
                    self._is_closed = True
                    self._stop_if_due()
                    service_waker().ring()

    @property
    def may_use_mpi(self) -> bool:
        tended = (link for link in self.tended_links if not isinstance(link, NetworkLink))
        return any(tended) or self.engine.link is not None

    @property
    def is_lingering(self) -> bool:
        """Its groups have closed, and its engine still runs."""
        return self._is_closed and self in _runtimes

    def _stop_if_due(self) -> None:
        """Links must know at their end who is silent, so the engine stays for the last answers."""
        if self.is_lingering and not (self.tended_links and self.notices.expects_answers()):
            self._stop()

    def _stop(self) -> None:
        silent = self.notices.silent_peers()
        for peer in silent:
            left_behind[self.network.processes[peer]] = peer, self._timeout
        self.engine.stop()
        for link in self.network.links:
            if isinstance(link, NetworkLink):
                link.limit_closing(silent, self._timeout)
            service.close_link(link)
        self._history.close()
        self.mpi_parent = None
        shared_memory.tidy()
        if self._trace is not None:
            self._trace.close()
        service.remove(self)
        _runtimes.remove(self)

    def groups(self) -> list[OpenGroup]:
        groups = [reference() for reference in list(self._groups.values())]
        return [group for group in groups if group is not None]

    def serve(self, now: float) -> float:
        running = running_time()  # The clock of all that has a deadline.
        while (operation := self.engine.next_failure()) is not None:
            if not self._deadlocks.holds(operation):
                self._diagnoses.diagnose(operation, running)
        self.notices.read()
        if self._trace is not None:
            self._trace.flush()
        if now >= self._next_tidy:
            self._next_tidy = now + 1.0
            shared_memory.tidy()
        due = [link.tend(now) for link in self.tended_links]
        due += [now + each.advance(running) - running for each in self._parts]
        if self._is_closed:
            due.append(now + _SWEEP_SECONDS)
            with self.lock:
                self._stop_if_due()
        return min(*due, now + _SWEEP_SECONDS if sweep() else math.inf)
