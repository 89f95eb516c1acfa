/* What the engine needs from a transport: reliable frames, ordered per peer.
   A link never blocks and never reads a header. The engine calls it under its lock. */
#pragma once

#include "base.h"

#define HEADER_BYTES 40
#define SMALL_PAYLOAD 16 /* fits one cache line with the header and a link's own word */

typedef struct {
    uint64_t words[HEADER_BYTES / 8];
} RawHeader;

typedef struct {
    RawHeader header;
    int peer;
    bool lost; /* no frame: the peer is gone, and all that it sent has been received */
    size_t bytes;
    const char *payload; /* borrowed until `token` is released */
    uintptr_t token;     /* 0: nothing is borrowed, and the payload is in `small` */
    char small[SMALL_PAYLOAD];
    /* The engine clears these, and only a link with a `Network` sets them. */
    bool has_left;  /* with `lost`: nothing says that it has failed */
    bool is_placed; /* the payload is where `place` said, and nothing is borrowed */
} Frame;

typedef struct Link Link;
struct Link {
    /* Room for the next payload, or NULL while the link is full. Commits to nothing. */
    char *(*reserve)(Link *, int peer, size_t bytes);
    /* Sends what was last reserved for this peer. */
    void (*commit)(Link *, int peer, const RawHeader *, size_t bytes);
    bool (*receive)(Link *, Frame *);
    /* Payloads may be released in any order. */
    void (*release)(Link *, int peer, uintptr_t token);
    /* Whether the peer could get stuck unless the oldest borrowed payload is released. */
    bool (*crowded)(Link *, int peer);
    /* Asks for `descriptor` to become readable at the next frame, or when room appears. */
    void (*arm)(Link *);
    /* Called once `descriptor` is readable. */
    void (*woken)(Link *);
    /* Called after the progress thread has worked: committed frames must leave unattended. */
    void (*flush)(Link *);

    int descriptor; /* -1: it needs polling, or whoever feeds it drives the engine too */
    size_t frame_bytes;  /* the largest payload */
    size_t window_bytes; /* how far one stream may run ahead of its reader */
    bool needs_polling, busy; /* busy: frames are under way, which only `receive` moves on */
    bool room_is_cold; /* what `reserve` gave last is in the cache of a core that is far away */
};

typedef enum {
    SEND_NOW,
    SEND_WITH_NEXT,    /* more of its stream is about to follow */
    SEND_IF_CONNECTED, /* it is not worth a connection, but goes first if one is ever made */
} Urgency;

/* What a link over sockets adds, as the context of its capsule. An engine takes one such link.
   Its descriptor is readable whenever a frame is, and so is watched only while it is armed. */
typedef struct {
    Link *link;
    /* Connects, if it has not: this rank waits for a frame, or to hear that the peer is gone. */
    void (*reach)(Link *, int peer);
    /* In place of `commit`. The payload may be anywhere: what cannot leave at once is copied. */
    void (*send)(Link *, int peer, const RawHeader *, const char *payload, size_t bytes, Urgency);
    void (*drop)(Link *, int peer); /* ends the connection, so that the peer loses this rank too */
    void (*spread_death)(Link *, int peer); /* which another link has seen */
    bool (*has_unsent)(Link *);     /* whether frames could be lost if the process ended now */
    bool has_work; /* for `receive`, which the descriptor does not show */

    /* The engine's. Where the payload that follows this header belongs, or NULL. The link asks
       again before each write. After a NULL the frame is still delivered, with any payload. */
    char *(*place)(void *engine, int peer, const RawHeader *, size_t bytes);
    void *engine;
} Network;
