/* The state of a plan that is being carried out. */
#pragma once

#include "internal.h"
#include "regions.h"

#define LENDABLE_VIEWS 2

typedef struct {
    int64_t offset;  /* of a local piece */
    uint64_t chunks; /* of an outgoing stream: how many its reader has acknowledged */
    List arrived;    /* of an incoming one */
    bool may_lend;   /* the reader has mapped the array that this outgoing stream comes from */
    bool has_lent;   /* so its reader must say when it has read the last chunk */
    /* For the chunk that is being moved. */
    uint8_t flags;
    char *room;
    const char *payload; /* for the network: the start of the room, or wherever the result is */
    bool room_is_cold;
    Visit visit;
} PortState;

typedef struct {
    int64_t bytes, done;
    uint64_t chunks;
    int source, target; /* its local ports, counted from its first; or -1 */
    int lent;           /* the one of those that its streams may point into; or -1 */
    bool finished;
} StepState;

typedef struct Run {
    int first_unfinished;
    int64_t chunk_bytes;
    bool keeps_partials; /* or else a partial result is like any other */
    bool exceeds_cache;
    View scratch;
    Loan loans[LENDABLE_VIEWS];
    StepState *steps;
    PortState ports[];
} Run;

static inline const Port *ports_of(const Plan *plan)
{
    return (const Port *)&plan->steps[plan->step_count];
}

static inline View *view_at(const Op *op, int index)
{
    return index == SCRATCH ? &op->collective.run->scratch : &op->views[index];
}

static inline ReceivedFrame *next_chunk(const PortState *stream)
{
    return CONTAINER(stream->arrived.next, ReceivedFrame, in_queue);
}

static inline const char *readable(const View *view, int64_t offset, int64_t bytes, char *scratch)
{
    if (!view->scattered)
        return view->data + offset;
    view_read(view, offset, bytes, scratch);
    return scratch;
}

/* chunks.c. With every input at hand, moves the step's next `bytes` and sends them on. False if it
   must wait, for room in a link or for news of a failure. */
bool chunk_move(Engine *, Op *, int step, int64_t bytes);
