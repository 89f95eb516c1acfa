"""The MPI link as a Python object: it finds MPI's functions, and looks for dead ranks."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uintptr_t

import ctypes
import logging
import math
import sys
import threading
import time

from mpi4py import MPI

from aiocoll.transports.mpi._library import dead_ranks

cdef extern from "mpi_link.h" nogil:
    ctypedef struct Link:
        pass
    ctypedef struct Mpi:
        uintptr_t communicator, byte
        int any_source, source_offset
        void *isend
        void *irecv
        void *mrecv
        void *improbe
        void *imrecv
        void *test
        void *get_count
    Link *mpi_link_new(const Mpi *, int, size_t, size_t)
    void mpi_link_add_peer(Link *, int)
    void mpi_link_fail(Link *, int)
    int mpi_link_take_error(Link *)
    void mpi_link_close(Link *)
    bint mpi_link_drain(Link *)
    bint mpi_link_is_done(const Link *)
    void mpi_link_free(Link *)

cdef double LOOK_INTERVAL = 0.1


cdef void *function(library, str name) except NULL:
    return <void *><uintptr_t>ctypes.cast(getattr(library, name), ctypes.c_void_p).value


cdef int source_offset() except -1:
    """Each MPI lays a status out in its own way."""
    status, mark = MPI.Status(), 0x1a2b3c4d
    status.source = mark
    memory = ctypes.string_at(MPI._addressof(status), MPI._sizeof(status))
    return memory.index(mark.to_bytes(4, sys.byteorder))


cdef class MpiLink:
    cdef Link *link
    cdef readonly size_t frame_bytes
    cdef readonly object capsule
    cdef object communicator, lock
    cdef set peers, dead
    cdef double next_look

    def __init__(self, communicator, peers, size_t frame_bytes, size_t window_bytes):
        cdef Mpi mpi
        library = ctypes.CDLL(MPI.__file__)
        mpi.isend, mpi.test = function(library, "MPI_Isend"), function(library, "MPI_Test")
        mpi.improbe, mpi.imrecv = function(library, "MPI_Improbe"), function(library, "MPI_Imrecv")
        mpi.irecv, mpi.mrecv = function(library, "MPI_Irecv"), function(library, "MPI_Mrecv")
        mpi.get_count = function(library, "MPI_Get_count")
        mpi.communicator, mpi.byte = communicator.handle, MPI.BYTE.handle
        mpi.any_source, mpi.source_offset = MPI.ANY_SOURCE, source_offset()
        self.communicator, self.frame_bytes = communicator, frame_bytes
        self.peers, self.dead, self.lock = set(peers), set(), threading.Lock()
        self.link = mpi_link_new(&mpi, communicator.size, frame_bytes, window_bytes)
        for peer in self.peers:
            mpi_link_add_peer(self.link, peer)
        self.capsule = PyCapsule_New(self.link, "aiocoll.Link", NULL)

    @property
    def busy(self):
        return self.link != NULL

    def tend(self, double now):
        """MPI notices deaths only under Open MPI's `--with-ft ulfm`, and must be asked."""
        if self.link and now >= self.next_look:
            self.next_look = now + LOOK_INTERVAL
            with self.lock:
                if self.link:
                    self.look_for_failures()
        return self.next_look if self.link else math.inf

    cdef look_for_failures(self):
        error, dead = mpi_link_take_error(self.link), dead_ranks(self.communicator)
        if dead - self.dead:
            self.communicator.Ack_failed(len(dead))  # Or else every probe would fail.
        elif error and not dead:
            failure = MPI.Exception(error)
            if failure.Get_error_class() not in (MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING):
                logging.getLogger("aiocoll").error("MPI has failed: %s", failure)
                dead = self.peers
        for peer in dead - self.dead:
            mpi_link_fail(self.link, peer)
        self.dead |= dead

    def close(self):
        mpi_link_close(self.link)
        self.capsule = None

    def poll(self, _inbox):
        if not self.link:
            return False
        self.tend(time.monotonic())
        cdef bint moved = mpi_link_drain(self.link)
        if mpi_link_is_done(self.link):
            with self.lock:
                mpi_link_free(self.link)
                self.link = NULL
                self.communicator.Free()
        return moved
