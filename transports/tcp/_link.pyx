"""The TCP link as a Python object."""

from cpython.exc cimport PyErr_SetFromErrno
from cpython.pycapsule cimport PyCapsule_New, PyCapsule_SetContext
from libc.stdint cimport int64_t

cdef extern from "tcp_link.h" nogil:
    ctypedef struct Link:
        pass
    enum: OFFER_CLOSED, OFFER_UNREACHABLE
    Link *tcp_link_new(int, size_t, size_t, int, int64_t)
    void *tcp_link_network(Link *)
    bint tcp_link_wants(Link *, int)
    void tcp_link_offer(Link *, int, int, bint)
    void tcp_link_close(Link *)
    void tcp_link_give_up(Link *, int)
    bint tcp_link_drain(Link *)
    bint tcp_link_is_done(const Link *)
    bint tcp_link_is_open_to(const Link *, int)
    void tcp_link_free(Link *)
    void tcp_link_close_descriptors(Link *)

CLOSED, UNREACHABLE = OFFER_CLOSED, OFFER_UNREACHABLE


cdef class Sockets:
    """Each method keeps the GIL, and so none can meet a link that another is freeing."""

    cdef Link *link
    cdef readonly size_t frame_bytes
    cdef readonly object capsule

    def __init__(self, int size, size_t frame_bytes, size_t window_bytes, int bell, double silence):
        self.link = tcp_link_new(size, frame_bytes, window_bytes, bell, <int64_t>(silence * 1e9))
        if not self.link:
            PyErr_SetFromErrno(OSError)
        self.frame_bytes = frame_bytes
        self.capsule = PyCapsule_New(self.link, "aiocoll.Link", NULL)
        PyCapsule_SetContext(self.capsule, tcp_link_network(self.link))

    @property
    def busy(self):
        return self.link != NULL

    def wants(self, int peer):
        return self.link != NULL and tcp_link_wants(self.link, peer)

    def offer(self, int peer, int offer, bint has_dialled):
        """False if it has not taken the descriptor."""
        if self.link:
            tcp_link_offer(self.link, peer, offer, has_dialled)
        return self.link != NULL

    def close(self):
        if self.link and self.capsule is not None:
            self.capsule = None
            tcp_link_close(self.link)

    def give_up(self, int peer):
        if self.link:
            tcp_link_give_up(self.link, peer)

    def is_open_to(self, int peer):
        return self.link != NULL and tcp_link_is_open_to(self.link, peer)

    def drain(self):
        cdef bint moved = self.link != NULL and tcp_link_drain(self.link)
        if self.link and tcp_link_is_done(self.link):
            tcp_link_free(self.link)
            self.link = NULL
        return moved

    def forget_parent(self):
        """In a forked child, where another thread may have left the lists half changed."""
        if self.link:
            tcp_link_close_descriptors(self.link)
            self.link = NULL
