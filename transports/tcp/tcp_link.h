/* Frames over TCP, on one connection for each pair of ranks that needs one.

   Python makes and authenticates the connections, on another thread. It learns from `tcp_link_wants`
   whom to call, and answers with `tcp_link_offer`. */
#pragma once

#include "link.h"

/* What may be offered in place of a descriptor. */
enum {
    OFFER_NONE = -1,
    OFFER_CLOSED = -2,      /* the peer's host answers, and the peer no longer listens */
    OFFER_UNREACHABLE = -3,
};

/* `bell` is an eventfd, rung when a connection is wanted. A host that sends nothing for `silence`
   nanoseconds is lost. NULL, with errno, if it fails. */
Link *tcp_link_new(int size, size_t frame_bytes, size_t window_bytes, int bell, int64_t silence);
Network *tcp_link_network(Link *);

/* These two need no lock. A peer gets one offer, whose descriptor the link takes over. */
bool tcp_link_wants(Link *, int peer);
void tcp_link_offer(Link *, int peer, int offer, bool has_dialled);

/* The rest are for when no engine has the link. */
void tcp_link_close(Link *);
void tcp_link_give_up(Link *, int peer); /* an engine has it as `drop` */
bool tcp_link_drain(Link *); /* whether anything moved */
bool tcp_link_is_open_to(const Link *, int peer);
bool tcp_link_is_done(const Link *);
void tcp_link_free(Link *);
void tcp_link_close_descriptors(Link *); /* in a forked child, or the peers would miss a death */
