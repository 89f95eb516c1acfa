"""`connect`: a newcomer's side of growing. admission.py has the protocol."""

import contextlib
import secrets
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

from aiocoll._core.call import Presence
from aiocoll._errors import (
    CommunicationError,
    MismatchError,
    OperationTimeout,
    PeerFailedError,
    name_ranks,
)
from aiocoll._group.admission import BrokenUpError, Meeting, known_to, masked
from aiocoll._group.process_group import ProcessGroup
from aiocoll._group.rounds import gather_json
from aiocoll._os import addresses
from aiocoll._os.addresses import Address
from aiocoll._rendezvous.authentication import Purpose
from aiocoll._rendezvous.bootstrap import LOOK_INTERVAL, PATIENCE, Deadline
from aiocoll._rendezvous.connections import Caller, Connection
from aiocoll._rendezvous.lines import Line
from aiocoll._rendezvous.listener import REQUEST
from aiocoll._world.options import Options

_TRIES_ALONE = 2
_TURN_SECONDS = 5.0  # At one listener, whose process may be stuck and no longer a member.


class _Job(Meeting):
    """One attempt. Only the job's first rank has a line."""

    def __init__(self, private: ProcessGroup | None, deadline: Deadline) -> None:
        self._private, self._deadline = private, deadline
        self._line: Line | None = None
        self._shared = b""
        self.is_alone: bool | None = None  # Once it has a place: whether no other job has one.

    def _gather(self, value: Any) -> list[Any]:
        """It must outlast the first rank's wait for an invitation."""
        return gather_json(self._private, value, self._deadline.seconds + PATIENCE)

    def _check_time(self) -> None:
        self._deadline.raise_if_cancelled()
        if (group := self._private) is not None and (
            failed := [m for m in range(group.size) if group._presence(m)[0] != Presence.PRESENT]
        ):
            message = f"connect failed: {name_ranks(failed)} of its own group has gone or given up"
            raise PeerFailedError(message, ranks=failed)
        if self._deadline.is_spent():
            raise OperationTimeout(
                f"connect gave up after {self._deadline.seconds:g} s. {self._deadline.why()}"
            )

    def queue_up(self, caller: Caller, setback: str) -> None:
        """Until the job is invited, or the listener has gone. If it gives up, all ranks do."""
        failure = None
        try:
            if self._private is None or self._private.rank == 0:
                self._wait_in_line(caller, setback)
        except CommunicationError as error:
            if self._deadline.cancelled or isinstance(error, PeerFailedError):
                raise
            failure = [isinstance(error, OperationTimeout), str(error)]
        if (failure := self._gather(failure)[0]) is not None:
            raise (OperationTimeout if failure[0] else CommunicationError)(str(failure[1]))

    def _wait_in_line(self, caller: Caller, setback: str) -> None:
        self._deadline.finding = lambda: f"{caller.finding()} {setback}".strip()
        while (connection := caller.poll(LOOK_INTERVAL)) is None:
            self._check_time()
        found = f"A listener has taken its call, but no accept has let it in. {setback}".strip()
        self._deadline.finding = lambda: found
        while connection is not None:
            connection = self._wait_at(connection, caller)
        caller.close()

    def _wait_at(self, connection: Connection, caller: Caller) -> Connection | None:
        """Gives another listener's connection, if one answers after this one has had its turn."""
        self.hang_up()  # Or one accept could invite the job twice.
        self._line, self._shared = Line(connection.socket), connection.shared
        with contextlib.suppress(OSError):  # Reading will tell.
            self.address = addresses.own_end(connection.socket)
            size = 1 if self._private is None else self._private.size
            connection.socket.send(REQUEST.pack(size), socket.MSG_NOSIGNAL)
        has_others = caller.look_further(_TURN_SECONDS)
        self._check_time()
        while not (self._line.wait(time.monotonic() + LOOK_INTERVAL) or self._line.ended):
            self._check_time()
            if has_others and (other := caller.poll(0)) is not None:
                return other
        return None

    def _exchange(self, message: Any = None) -> Any:
        """The first rank's `message` goes to the member, whose next comes to every rank."""
        answer = None
        if (line := self._line) is not None:
            if message is not None:
                line.send(message)
            until = time.monotonic() + PATIENCE
            while not line.wait(time.monotonic() + LOOK_INTERVAL) and not line.ended:
                self._deadline.raise_if_cancelled()
                line.ended = time.monotonic() > until
            answer = line.received.pop(0) if line.received else None
        if (answer := self._gather(answer)[0]) is None:
            raise BrokenUpError("Its last admission broke up, since a rank left or was too slow.")
        return answer

    def all_gather(self, value: Any) -> list[Any]:
        self._deadline.raise_if_cancelled()
        return list(self._exchange(self._gather(value)))

    def enter(self, options: Options) -> ProcessGroup:
        self._exchange()  # Its gathering shows that every rank of the job is there.
        first, self.size, transport, key, self.is_alone = self._exchange("ready")
        nonce = secrets.token_hex(32)
        key = self._shared and masked(masked(key, self._shared), known_to(self._private, nonce))
        key, nonce = self._gather([key or None, nonce])[0]
        self.key = masked(key, known_to(self._private, nonce))
        self.rank = first + (0 if self._private is None else self._private.rank)
        if options.transport == "auto":
            options.transport = transport
        world: ProcessGroup = self.make_world(ProcessGroup, options)
        try:
            self._exchange()
        except BaseException:
            world._start_closing()
            raise
        return world

    def hang_up(self) -> None:
        if self._line is not None:
            self._line.socket.close()


def join_group(
    targets: Sequence[Address],
    secret: bytes,
    private: ProcessGroup | None,
    options: Options,
    deadline: Deadline,
) -> ProcessGroup:
    """It blocks. `private` is a subgroup of the whole job, which this closes."""
    caller, setback, transport = Caller(targets, secret, Purpose.LISTENER), "", options.transport
    tries_left = _TRIES_ALONE
    if private is not None:  # The others wait there for the first rank, which warns for all.
        private._warned_until = sys.maxsize
    try:
        while True:
            job, options.transport = _Job(private, deadline), transport
            try:
                job.queue_up(caller, setback)
                return job.enter(options)
            except BrokenUpError as error:
                setback = str(error)
            except CommunicationError as error:
                # It may be another job's fault, or a rank may have been slow just once.
                is_of_meeting = type(error) in (CommunicationError, MismatchError)
                if job.is_alone is None or deadline.cancelled or not is_of_meeting:
                    raise
                setback = f"Its last admission failed: {error}."
                if job.is_alone:
                    tries_left -= 1
                if not tries_left:
                    raise
            finally:
                job.hang_up()
    except BaseException as error:
        if private is not None:
            private._abort_for(error)
        raise
    finally:
        caller.close()
        if private is not None:
            private._start_closing()
