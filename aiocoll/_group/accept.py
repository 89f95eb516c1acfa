"""`group.accept`: the members' side of growing. admission.py has the protocol."""

import logging
import secrets
import threading
import time
from typing import Any, Self, Unpack

import numpy as np

from aiocoll._arrays.dtypes import Array
from aiocoll._core.native import Future, Work, future_of, parse_duration, work_for
from aiocoll._errors import CommunicationError, GroupClosedError
from aiocoll._group.admission import BrokenUpError, Meeting, known_to, masked, options_for_growth
from aiocoll._group.membership import Membership, new_context
from aiocoll._group.rounds import gather_json
from aiocoll._optypes import CollectiveOptions
from aiocoll._os import addresses
from aiocoll._rendezvous.listener import STEP_SECONDS, Listener, Newcomer, Queue

_logger = logging.getLogger("aiocoll")
_WAITING, _LISTENS, _NANOSECONDS, _CONTEXT = range(4)  # What each member says first.
_GLANCE_SECONDS = 0.0002  # A thread's wake would cost more than the members take to agree.
_LOOK_INTERVAL = 0.05
_ANSWER_SECONDS = STEP_SECONDS + 1.0  # A job may itself wait out a step, and then says for whom.
_MEMBER_SECONDS = 5 * _ANSWER_SECONDS


class _Members(Meeting):
    def __init__(self, private: Membership, jobs: list[Newcomer]) -> None:
        self._private, self._jobs, self.rank = private, jobs, private.rank

    def _gather(self, value: Any) -> list[Any]:
        return gather_json(self._private, value, _MEMBER_SECONDS)

    def _answers(self) -> list[Any]:
        until = time.monotonic() + _ANSWER_SECONDS
        return [job.line.received.pop(0) if job.line.wait(until) else None for job in self._jobs]

    def tell(self, message: Any) -> None:
        for job in self._jobs:
            job.line.send(message)

    def call_roll(self, transport: str) -> bool:
        """Gives each job that answers its place, and says whether any has."""
        self.tell("invited")
        for job, answer in list(zip(self._jobs, self._answers(), strict=True)):
            if answer != "ready":
                _logger.warning("accept leaves out a job that has gone, or does not answer")
                self._jobs.remove(job)
                job.line.socket.close()
        ends = [addresses.own_end(job.line.socket) for job in self._jobs]
        self.address = next(filter(None, ends), None)
        own = [job.size for job in self._jobs], self.address, secrets.token_hex(32)
        sizes, ips, nonces = zip(*self._gather(own), strict=True)
        if not any(ips):  # All come over loopback, so the members keep the network that they have.
            self.address = self._private._runtime.network.address
        self.key = known_to(self._private, nonces[0]).hex()
        self.size, is_alone = self._private.size + sum(map(sum, sizes)), sum(map(len, sizes)) == 1
        first = self._private.size + sum(map(sum, sizes[: self.rank]))
        for job in self._jobs:
            job.line.send([first, self.size, transport, masked(self.key, job.shared), is_alone])
            first += job.size
        return any(sizes)

    def all_gather(self, value: Any) -> list[Any]:
        told = self._gather([value, self._answers()])
        jobs = [values for _, answers in told for values in answers]
        if None in jobs:
            raise BrokenUpError("a job has gone, or does not answer")
        everyone = [own for own, _ in told] + [each for values in jobs for each in values]
        self.tell(everyone)
        return everyone

    def agree(self) -> None:
        """A death may fail a round on only some members. They close, and so fail this for all."""
        if self._private.size > 1:
            agreed = self._private.shrink(
                min_size=self._private.size, sync_op=True, timeout=_MEMBER_SECONDS
            )
            agreed.result()._start_closing()


class _Admission(Future):
    """The rest of an `accept`, once some job waits or may come."""

    def __init__(
        self, group: Membership, queue: Queue | None, first: "Work[None]", table: Array
    ) -> None:
        self._group, self._queue, self._first, self._table = group, queue, first, table
        self._is_sync = first.is_sync()

    def describe(self) -> str:
        return "accept"

    def is_sync(self) -> bool:
        return self._is_sync

    def begin(self) -> None:
        try:
            self._first.result()
            if _is_in_vain(self._table):
                self.finish()
                return
            private = self._group._subgroup(int(self._table[0, _CONTEXT]), self._group._members)
            threading.Thread(None, self._run, "aiocoll accept", [private], daemon=True).start()
        except Exception as error:
            self.finish(error=error)

    def _run(self, private: Membership) -> None:
        world, error = None, None
        try:
            world = self._admit(private)
        except Exception as failure:
            if isinstance(failure, GroupClosedError) or not isinstance(failure, CommunicationError):
                error = failure
            elif private.rank == 0 or not isinstance(failure, BrokenUpError):
                _logger.warning("accept on rank %d has let nobody in: %s", private.rank, failure)
        private._start_closing()
        self.finish(world, error)

    def _admit(self, private: Membership) -> Any:
        until = time.monotonic() + int(self._table[:, _NANOSECONDS].max()) / 1e9
        has_come, is_over = bool(self._table[:, _WAITING].any()), False
        while True:
            if has_come and (world := self._let_in(private)) is not None:
                return world
            if is_over:
                return None
            pause = max(0.0, min(until - time.monotonic(), _LOOK_INTERVAL))
            count = 0 if self._queue is None else self._queue.count(pause)
            own = count, time.monotonic() >= until or self._group._closed
            has_come, is_over = map(
                any, zip(*gather_json(private, own, _MEMBER_SECONDS), strict=True)
            )

    def _let_in(self, private: Membership) -> Any:
        jobs = [] if self._queue is None else self._queue.take()
        options, world = options_for_growth(self._group._options, self._group), None
        members = _Members(private, jobs)
        try:
            if members.call_roll(options.transport):
                world = members.make_world(type(private), options)
                members.agree()
                members.tell("admitted")
            return world
        except BaseException:
            if self._queue is not None and len(jobs) > 1:
                self._queue.singles += len(jobs)
            if world is not None:
                world._start_closing()
            raise
        finally:
            for job in jobs:
                job.line.socket.close()


def _is_in_vain(table: Array) -> bool:
    waiting, listens, waits, _ = map(any, zip(*table.tolist(), strict=True))
    return not (waiting or (listens and waits))


class Accepting(Membership):
    def accept(
        self, listener: Listener | None, *, wait: float = 0.0, **options: Unpack[CollectiveOptions]
    ) -> "Work[Self | None]":
        """Let in the jobs that wait at the members' listeners. Every member calls.

        Args:
            listener: This rank's, from `aiocoll.listen`, or None.
            wait: Seconds to wait if no job does. The longest of the members' counts.

        Returns:
            A Work for a new world of the members in their order, and then each job's ranks. This
            group stays valid. It is None on every member if nobody came, or if someone failed on
            the way in, which is logged.

        Raises:
            TypeError, ValueError: A bad argument. The other ranks get a `MismatchError`.

        Cancelling ends only the wait. `ProcessGroup` lists the keywords and the Work's errors.
        """
        with self._refusing("accept", **options):
            if not isinstance(listener, Listener | None):
                raise TypeError(f"accept needs a Listener, or None; not {listener!r}")
            queue = None if listener is None or listener._queue.is_closed else listener._queue
            row = [queue.count() if queue else 0, bool(queue), parse_duration(wait), new_context()]
        own, table = np.array(row, np.int64), np.empty((self.size, len(row)), np.int64)
        first = self._gather_table("accept", "", own, table, lambda: None, **options)
        until = time.monotonic() + _GLANCE_SECONDS
        while not (is_done := first.is_completed()) and time.monotonic() < until:
            pass
        if is_done and (future_of(first).evaluate() is not None or _is_in_vain(table)):
            return first
        work: Work[Self | None] = work_for(admission := _Admission(self, queue, first, table))
        future_of(first).follow(admission.begin)
        if admission.is_sync():
            work.wait()
        return work
