/* A link made of two queues of heap frames. A transport written in Python empties one and fills
   the other, so the engine never needs the GIL. Joined end to end, they are a rank's link to
   itself. All calls but queued_frame_* need the engine's lock. */
#pragma once

#include "link.h"
#include "mailbox.h"

typedef struct QueueLink QueueLink;

typedef struct QueuedFrame {
    List in_queue;
    int peer;
    bool lost;
    size_t bytes; /* of the payload */
    /* Header and payload are adjacent, and together are what the transport carries. */
    RawHeader header;
    char payload[];
} QueuedFrame;

/* `pump` is rung when the progress thread leaves frames to send. NULL makes a loopback. */
QueueLink *queue_link_new(int size, size_t frame_bytes, size_t window_bytes, Mailbox *pump);
void queue_link_free(QueueLink *);
Link *queue_link_base(QueueLink *);

/* The next frame to send. It counts against its peer's window until queue_link_sent. */
QueuedFrame *queue_link_take(QueueLink *);
bool queue_link_has_outgoing(QueueLink *); /* needs no lock */
/* Whether a frame found no room since the last call. Needs no lock. */
bool queue_link_was_full(QueueLink *);
bool queue_link_has_incoming(const QueueLink *);
void queue_link_sent(QueueLink *, QueuedFrame *); /* needs no lock; frees the frame */
void queue_link_deliver(QueueLink *, QueuedFrame *);

QueuedFrame *queued_frame_new(size_t payload_bytes);
void queued_frame_free(QueuedFrame *);
