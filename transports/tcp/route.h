/* What the parts of the TCP link share. */
#pragma once

#include "tcp_link.h"

#define STAGE_BYTES 8192 /* a read takes several short frames, and little of a long one */

typedef enum {
    WIRE_FRAME = 0x46434941,
    WIRE_GREETING, /* the caller has taken the connection up */
    WIRE_RUMOUR,   /* the rank in the header's first word has gone without a farewell */
    WIRE_FAREWELL,
} WireKind;

/* What precedes each payload. Both ends have the same byte order. */
typedef struct {
    uint32_t kind, bytes;
    RawHeader header;
} Prefix;

typedef struct {
    List in_queue;
    bool is_large;
    size_t sent, bytes; /* counted from the prefix */
    _Alignas(16) Prefix prefix;
    char payload[];
} Buffer;

typedef struct {
    enum { UNCONNECTED, CONNECTED, ENDED, REPORTED } state;
    int socket;
    atomic_bool is_wanted;
    atomic_int offer;
    atomic_bool has_dialled;
    bool was_met;     /* it has had this connection too, so its end says something */
    bool is_suspect;  /* it has vanished, or a rumour says so */
    List in_ready, in_held;

    List departing;
    Buffer *reserved;
    size_t unsent_bytes;
    bool is_owed;   /* some of those are worth a connection */
    bool is_full;   /* the socket is, and will tell when it has room */
    bool is_broken; /* for writing. What has arrived can still be read */
    bool has_grown; /* since the last look at its held frames */

    char *stage;
    size_t stage_begin, stage_end;
    bool may_read;
    bool waits_for_rest; /* the socket is not readable until the rest of the payload is there */
    bool is_in_payload, is_placed;
    Prefix prefix;
    size_t received;
    Buffer *arriving;
    char small[SMALL_PAYLOAD];

    uint32_t segments_seen;
    int silent_looks;
} Route;

typedef struct {
    Link base;
    Network network;
    int size, bell, offers, timer;
    int connected_count, owed_count;
    bool is_closing, must_look;
    unsigned idle_polls;
    List ready; /* routes with something to read or to report */
    List held;  /* routes whose frames wait for more to go with them */
    Route *latest;     /* to be connected */
    Route *unfinished; /* the last to run dry in the middle of a payload */
    List spares;
    int spare_count;
    Route routes[];
} TcpLink;

static inline int rank_of(const TcpLink *link, const Route *route) { return route - link->routes; }

static inline void note_work(TcpLink *link)
{
    link->network.has_work = !list_empty(&link->ready) || !list_empty(&link->held);
}

/* buffers.c */
Buffer *buffer_new(TcpLink *, size_t payload_bytes);
void buffer_free(TcpLink *, Buffer *);
void buffers_free_spares(TcpLink *);

/* writing.c */
char *route_reserve(Link *, int peer, size_t bytes);
void route_send(Link *, int peer, const RawHeader *, const char *payload, size_t bytes, Urgency);
void route_tell(TcpLink *, Route *, WireKind, uint64_t word);
void route_write(TcpLink *, Route *);
void route_drop_output(TcpLink *, Route *);

/* reading.c */
void route_wait_for_rest(Route *);
bool route_read(TcpLink *, Route *, Frame *); /* false: no whole frame is there, or it has ended */

/* tcp_link.c */
void route_reach(Link *, int peer);
void route_watch(TcpLink *, Route *, int change);
void route_end(TcpLink *, Route *, bool is_expected);
void route_suspect(TcpLink *, Route *);
