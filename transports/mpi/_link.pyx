"""Frames as MPI messages on a communicator of their own. An empty message is a rank's last.

This is plain mpi4py. It is compiled because waiting callers run it, and compiled code runs no
signal handler, which could otherwise raise between taking a message and recording it.
"""

import logging
from collections import deque
from time import monotonic

from mpi4py import MPI

from aiocoll.contract import Frame

cdef int MESSAGES_PER_POLL = 8
cdef double FAILURE_LOOK_INTERVAL = 0.1
cdef double PAUSE = 0.0001
cdef object BYTE = MPI.BYTE
cdef object ANY_SOURCE = MPI.ANY_SOURCE
cdef object MpiError = MPI.Exception


cdef class MpiLink:
    cdef public int frame_bytes, window_bytes
    cdef object communicator, status
    cdef set listening_to, sending_to
    cdef dict departing, arriving  # For each peer, a queue of (request, frame).
    cdef set failed
    cdef list abandoned  # MPI may still use these buffers.
    cdef bint closed, tolerates_failure
    cdef double polled_at, next_failure_look

    def __init__(self, communicator, peers):
        self.frame_bytes, self.window_bytes = 256 * 1024, 2 * 1024 * 1024
        self.communicator, self.status = communicator, MPI.Status()
        self.listening_to, self.sending_to = set(peers), set(peers)
        self.departing, self.arriving = {}, {}
        self.failed, self.abandoned = set(), []
        self.tolerates_failure = MPI.get_vendor()[0] == "Open MPI"

    @property
    def busy(self):
        if self.closed:
            return self.communicator is not None
        return bool(self.departing or self.arriving)

    def send(self, int peer, frame):
        if peer not in self.sending_to:
            return
        try:
            request = self.communicator.Isend((frame, BYTE), peer, 0)
            if not request.Test():
                enqueue(self.departing, peer, request, frame)
        except MpiError as error:
            self.abandoned.append(frame)
            self.note_failure(error, peer)

    def poll(self, inbox):
        if self.communicator is None:
            return False
        cdef bint moved = self.take_messages(inbox)
        if not moved and monotonic() - self.polled_at > PAUSE:
            # A probe looks first and makes progress second, so it misses what came meanwhile.
            moved = self.take_messages(inbox)
        self.polled_at = monotonic()
        if self.arriving:
            for peer in list(self.arriving):
                moved |= self.finish_in_order(self.arriving, peer, inbox)
        if self.departing:
            for peer in list(self.departing):
                moved |= self.finish_in_order(self.departing, peer, None)
        if not moved:
            moved = self.report_failures(inbox)
        if self.closed and not (self.listening_to or self.departing):
            self.communicator.Free()
            self.communicator = None
        return moved

    def close(self):
        self.closed = True
        for peer in list(self.sending_to):
            self.stop_sending(peer)

    cdef stop_sending(self, int peer):
        self.send(peer, b"")
        self.sending_to.discard(peer)

    cdef bint take_messages(self, inbox) except -1:
        cdef int taken
        for taken in range(MESSAGES_PER_POLL):
            peer = None
            try:
                message = self.communicator.Improbe(ANY_SOURCE, 0, self.status)
                if message is None:
                    return taken > 0
                peer, length = self.status.Get_source(), self.status.Get_count(BYTE)
                frame = Frame(length) if length else bytearray()
                request = message.Irecv((frame, BYTE))
            except MpiError as error:
                self.note_failure(error, peer)
                return taken > 0
            enqueue(self.arriving, peer, request, frame)
            self.finish_in_order(self.arriving, peer, inbox)
        return True

    cdef bint finish_in_order(self, dict queues, peer, inbox) except -1:
        queue = queues[peer]
        cdef bint moved = False
        try:
            while queue and queue[0][0].Test():
                frame = queue.popleft()[1]
                moved = True
                if inbox is None or peer not in self.listening_to:
                    continue
                if type(frame) is Frame:
                    inbox.deliver(peer, frame)
                else:
                    self.listening_to.discard(peer)
                    inbox.lose(peer)
                    self.stop_sending(peer)  # It is waiting to free its communicator.
        except MpiError as error:
            self.note_failure(error, peer)
            self.abandon(queues, peer)
            if inbox is not None:  # What follows a lost frame must not be delivered.
                self.listening_to.discard(peer)
                inbox.lose(peer)
            return True
        if not queue:
            del queues[peer]
        return moved

    cdef abandon(self, dict queues, peer):
        self.abandoned.append(queues.pop(peer, None))

    cdef set newly_dead(self):
        """The ranks whose death MPI has noticed. It notices only under `--with-ft ulfm`."""
        if not self.tolerates_failure:
            return set()
        try:
            dead = self.communicator.Get_failed()
        except (NotImplementedError, MpiError):
            self.tolerates_failure = False
            return set()
        if not dead.Get_size():
            return set()
        everyone = self.communicator.Get_group()
        ranks = set(dead.Translate_ranks(None, everyone))
        everyone.Free()
        dead.Free()
        self.communicator.Ack_failed(len(ranks))  # Or else every probe would fail.
        return ranks

    cdef note_failure(self, error, peer):
        """`peer` is None after a probe, which any rank's death fails."""
        self.failed |= self.newly_dead()
        suspects = set() if peer is None else {peer}
        if error.Get_error_class() not in (MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING):
            suspects = suspects or self.listening_to
            if not suspects <= self.failed:
                logging.getLogger("aiocoll").error("MPI failed with ranks %s: %s", suspects, error)
        self.failed |= suspects
        self.sending_to -= self.failed

    cdef bint report_failures(self, inbox) except -1:
        """Called when nothing is arriving, so that a dead rank's last frames come first."""
        if self.tolerates_failure and self.polled_at >= self.next_failure_look:
            self.next_failure_look = self.polled_at + FAILURE_LOOK_INTERVAL
            self.failed |= self.newly_dead()
        cdef bint moved = False
        while self.failed:
            peer = self.failed.pop()
            self.sending_to.discard(peer)
            for queues in (self.departing, self.arriving):
                if peer in queues:
                    self.abandon(queues, peer)
            if peer in self.listening_to:
                self.listening_to.discard(peer)
                inbox.lose(peer)
                moved = True
        return moved


cdef enqueue(dict queues, peer, request, frame):
    queue = queues.get(peer)
    if queue is None:
        queue = queues[peer] = deque()
    queue.append((request, frame))
