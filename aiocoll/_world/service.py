"""The process's one Python thread. It polls Python links, and deals with what the engines report.

It runs while there is something to serve.
"""

import collections
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from aiocoll._core.native import Engine, Frame, service_waker
from aiocoll._os import fork
from aiocoll._os.threads import Housekeeper
from aiocoll.contract import Link, NativeLink, TendedLink

_logger = logging.getLogger("aiocoll")
_SPIN = 0.0002  # After a frame has moved, the next is likely to follow.
_BUSY_POLL = 0.001
_IDLE_POLL = 0.02  # Only other ranks' questions and goodbyes can arrive.


class Client(Protocol):
    engine: Engine

    def serve(self, now: float) -> float:
        """Deal with events, and say by when to call again if none comes."""


class _Discard:
    def deliver(self, peer: int, frame: Frame) -> None:
        """The engine that it was for has stopped."""

    def lose(self, peer: int) -> None:
        """Nothing waits for that peer any more."""


class _Service:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: threading.Thread | None = None
        self.clients: tuple[Client, ...] = ()
        self.closing_links: tuple[Link | TendedLink, ...] = ()
        self.calls: collections.deque[Callable[[], object]] = collections.deque()

    def start(self) -> None:
        """Call with the lock held."""
        if self.thread is None:
            self.thread = Housekeeper(self._run, "aiocoll service")
            self.thread.start()
        service_waker().ring()

    def _run(self) -> None:
        waker = service_waker()
        rang, chores_due, moved_at = True, 0.0, 0.0
        while True:
            rest = _IDLE_POLL
            try:
                now = time.monotonic()
                if rang or now >= chores_due:
                    moved_at = max(moved_at, now - _SPIN) if rang else moved_at
                    chores_due = now + _IDLE_POLL  # In case they fail.
                    chores_due = self._do_chores(now)
                    if self._retire():
                        waker.dispatch()  # Dropped works that the last group's end has finished.
                        return
                moved, interval = self._poll_links()
                moved_at = now if moved else moved_at
                quiet = now - moved_at
                if interval == _BUSY_POLL:
                    interval = 0.0 if quiet < _SPIN else min(interval, quiet / 4)
                rest = max(0.0, min(interval, chores_due - now))
            except Exception:
                _logger.exception("aiocoll's service thread met an error, and carries on")
            rang = waker.sleep(rest)

    def _do_chores(self, now: float) -> float:
        service_waker().dispatch()
        while self.calls:
            self.calls.popleft()()
        return min([now + 1.0, *(client.serve(now) for client in self.clients)])

    def _retire(self) -> bool:
        with self.lock:
            if not (self.clients or self.closing_links or self.calls):
                self.thread = None
            return self.thread is None

    def _poll_links(self) -> tuple[bool, float]:
        """Says whether anything moved, and how long the next poll may wait at most."""
        moved, interval = False, math.inf
        for client in self.clients:
            engine = client.engine
            if engine.link is not None:
                moved |= engine.pump_unattended()
                engine.drowsy = True  # First, or a call made just now could go unnoticed.
                if moved or engine.in_flight or engine.link.busy:
                    engine.drowsy = False
                interval = min(interval, _IDLE_POLL if engine.drowsy else _BUSY_POLL)
        for link in self.closing_links:
            moved |= link.poll(_Discard())
            interval = min(interval, _BUSY_POLL if moved else _IDLE_POLL / 4)
            if not link.busy:
                with self.lock:
                    self.closing_links = tuple(k for k in self.closing_links if k is not link)
                service_waker().ring()
        return moved, interval


_service = _Service()


@fork.in_child
def _forget_parent() -> _Service:
    global _service
    inherited, _service = _service, _Service()
    return inherited


def add(client: Client) -> None:
    with _service.lock:
        _service.clients += (client,)
        _service.start()


def remove(client: Client) -> None:
    with _service.lock:
        _service.clients = tuple(each for each in _service.clients if each is not client)
    service_waker().ring()


def call_soon(function: Callable[[], object]) -> None:
    """Run it on the service thread, which some client must keep alive. Safe in a finalizer."""
    _service.calls.append(function)
    service_waker().ring()


def close_link(link: Link | NativeLink) -> None:
    link.close()
    if isinstance(link, TendedLink) or not isinstance(link, NativeLink):
        with _service.lock:
            _service.closing_links += (link,)
            _service.start()


def closing_links() -> tuple[Link | TendedLink, ...]:
    return _service.closing_links


def join_if_idle() -> None:
    """So that closing the last group leaves no thread behind."""
    thread = _service.thread
    idle = not (_service.clients or _service.closing_links)
    if idle and thread is not None and thread is not threading.current_thread():
        thread.join(0.1)
