"""The ring link as a Python object."""

from cpython.exc cimport PyErr_SetFromErrno
from cpython.pycapsule cimport PyCapsule_New
from libc.stdlib cimport free

cdef extern from "ring.h":
    ctypedef struct Link:
        size_t frame_bytes
    ctypedef struct Neighbour:
        int rank, doorbell, lifeline
    void *allocate(size_t)
    size_t ring_memory_bytes(int, size_t)
    Link *ring_link_new(int, size_t, const Neighbour *, int, int, int)
    void ring_link_free(Link *)


def memory_bytes(int count, size_t frame_bytes):
    return ring_memory_bytes(count, frame_bytes)


cdef class RingLink:
    """Takes over the descriptors in `neighbours`: (rank, doorbell, lifeline), this rank's too."""

    cdef Link *link
    cdef readonly size_t frame_bytes
    cdef readonly object capsule

    def __init__(self, int memory, size_t frame_bytes, neighbours, int own_index, int world_size):
        cdef int index, count = len(neighbours)
        cdef Neighbour *table = <Neighbour *>allocate(count * sizeof(Neighbour))
        try:
            for index in range(count):
                table[index].rank, table[index].doorbell, table[index].lifeline = neighbours[index]
            self.link = ring_link_new(memory, frame_bytes, table, count, own_index, world_size)
            if not self.link:
                PyErr_SetFromErrno(OSError)
        finally:
            free(table)
        self.frame_bytes = self.link.frame_bytes
        self.capsule = PyCapsule_New(self.link, "aiocoll.Link", NULL)

    def close(self):
        if self.link:
            ring_link_free(self.link)
            self.link, self.capsule = NULL, None
