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
