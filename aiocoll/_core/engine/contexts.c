/* Contexts: making them, leaving them, and hearing that others have left.

   A closed context stays until every member's goodbye has arrived, this rank's own included, so
   that late frames are dropped and not mistaken for those of a group still to be made. */
#include "internal.h"

/* How long a failed member's collectives get to finish on what it had already sent. */
#define FAILURE_GRACE (400 * MILLISECOND)

Context *context_require(Engine *engine, uint64_t id)
{
    Context *context = (Context *)table_find(&engine->contexts, 0, id);
    if (!context) {
        context = allocate_zeroed(sizeof *context);
        list_init(&context->ops);
        list_init(&context->arrivals);
        list_init(&context->entries);
        list_init(&context->closers);
        list_init(&context->in_closing);
        list_append(&engine->all_contexts, &context->in_engine);
        table_insert(&engine->contexts, &context->node, 0, id);
    }
    return context;
}

static Departure *departure_of(Engine *engine, Context *context, int peer)
{
    if (!context->departures)
        context->departures = allocate_zeroed(engine->settings.size * sizeof(Departure));
    return &context->departures[peer];
}

/* Of a peer whose link has ended without its goodbye. */
static Presence mark_gone(const Engine *engine, Departure *departure, int peer)
{
    departure->collectives_called = departure->unchecked_called = UINT64_MAX; /* nobody knows */
    return departure->presence = engine->peers[peer].has_left ? LEFT : LOST;
}

Context *context_open(Engine *engine, uint64_t id, const int *members, int size, int radix,
                      const int *ring, int width)
{
    engine_lock(engine);
    Context *context = context_require(engine, id);
    if (context->phase != CONTEXT_UNBORN) {
        engine_unlock(engine);
        return NULL;
    }
    context->phase = CONTEXT_OPEN;
    context->owned = true;
    context->size = size;
    context->radix = radix;
    context->width = width;
    context->ring = memcpy(allocate(2 * size * sizeof(int)), ring, size * sizeof(int));
    context->place_of = context->ring + size;
    for (int place = 0; place < size; place++)
        context->place_of[ring[place]] = place;
    context->members = memcpy(allocate(size * sizeof(int)), members, size * sizeof(int));
    context->member_of = memset(allocate(engine->settings.size * sizeof(int)), 0xff,
                                engine->settings.size * sizeof(int));
    for (int member = 0; member < size; member++) {
        int peer = members[member];
        context->member_of[peer] = member;
        if (engine->peers[peer].lost && departure_of(engine, context, peer)->presence < LEFT)
            mark_gone(engine, &context->departures[peer], peer);
    }
    context->rank = context->member_of[engine->settings.rank];
    context->place = context->place_of[context->rank];
    engine_unlock(engine);
    return context;
}

static void drop_entries(Engine *engine, Context *context)
{
    Entry *entry;
    LIST_EACH(entry, &context->entries, Entry, in_context)
        (holds_messages(entry) ? messages_drop : collectives_drop)(engine, entry);
}

static void context_free(Engine *engine, Context *context)
{
    drop_entries(engine, context);
    if (context->offloading)
        offloading_free(engine, context);
    for (int peer = 0; context->departures && peer < engine->settings.size; peer++)
        free(context->departures[peer].reason);
    table_remove(&engine->contexts, &context->node);
    list_remove(&context->in_engine);
    list_remove(&context->in_closing);
    free(context->departures);
    free(context->members);
    free(context->ring);
    free(context->member_of);
    free(context);
}

static void free_if_forgotten(Engine *engine, Context *context)
{
    if (context->phase != CONTEXT_CLOSED || context->owned)
        return;
    for (int member = 0; member < context->size; member++)
        if (presence_of(context, member) < LEFT)
            return;
    context_free(engine, context);
}

void contexts_free(Engine *engine)
{
    Context *context;
    LIST_EACH(context, &engine->all_contexts, Context, in_engine)
        context_free(engine, context);
}

void context_release(Engine *engine, Context *context)
{
    engine_lock(engine);
    context->owned = false;
    free_if_forgotten(engine, context);
    engine_unlock(engine);
}

static void announce(Engine *engine, Context *context, Presence presence, const char *reason,
                     size_t bytes)
{
    Header header = {.kind = presence == LEAVING ? FRAME_LEAVING : FRAME_GOODBYE,
                     .channel = presence, .context = context->node.key,
                     .digest = context->unchecked_called, .clock = context->collectives_called};
    for (int member = 0; member < context->size; member++) {
        int peer = context->members[member];
        memcpy(frame_begin(engine, peer, bytes), reason, bytes);
        frame_end(engine, peer, &header, bytes);
    }
}

static void review_collectives(Engine *engine, Context *context)
{
    List unreviewed; /* the review of one entry may free others */
    list_take(&unreviewed, &context->entries);
    for (Entry *entry; (entry = LIST_FIRST(&unreviewed, Entry, in_context));) {
        list_remove(&entry->in_context);
        list_append(&context->entries, &entry->in_context);
        if (!holds_messages(entry))
            collectives_review(engine, entry);
    }
}

void context_close(Engine *engine, Op *closer)
{
    Context *context = closer->context;
    if (context->phase == CONTEXT_OPEN) {
        frames_catch_up(engine); /* what has already arrived counts as matched */
        context->phase = CONTEXT_LEAVING;
        receives_withdraw_unmatched(engine, context);
        Entry *entry;
        LIST_EACH(entry, &context->entries, Entry, in_context)
            if (holds_messages(entry))
                messages_drop(engine, entry);
        if (!list_empty(&context->ops)) {
            announce(engine, context, LEAVING, "", 0);
            review_collectives(engine, context);
            if (context->offloading) /* a swap's send may wait for a receive that cannot come now */
                context_stir(engine, context);
        }
    }
    list_append(&context->closers, &closer->in_context);
    context_close_if_idle(engine, context);
}

void context_close_if_idle(Engine *engine, Context *context)
{
    bool is_busy = context->phase == CONTEXT_LEAVING && !list_empty(&context->ops);
    if (!is_busy && list_empty(&context->in_closing))
        list_append(&engine->closing, &context->in_closing);
}

void context_abort(Engine *engine, Context *context, const char *reason, size_t bytes)
{
    caller_enter(engine);
    if (context->phase != CONTEXT_CLOSED) {
        context->phase = CONTEXT_CLOSED;
        while (!list_empty(&context->ops))
            op_fail(engine, CONTAINER(context->ops.next, Op, in_context), OUTCOME_CLOSED, ANY_RANK);
        drop_entries(engine, context);
        if (context->offloading)
            offloading_close(engine, context, true);
        announce(engine, context, FAILED, reason, bytes);
    }
    Op *closer;
    LIST_EACH(closer, &context->closers, Op, in_context)
        op_finish(engine, closer, OUTCOME_SUCCESS, ANY_RANK);
    helper_leave(engine);
}

static bool goodbyes_have_left(const Engine *engine, const Context *context)
{
    for (int member = 0; member < context->size; member++)
        if (!list_empty(&engine->peers[context->members[member]].outbox)
            && presence_of(context, member) != LOST)
            return false;
    return true;
}

/* Kept out of op_finish, whose callers may have one of the context's entries in hand. */
bool contexts_advance_closing(Engine *engine)
{
    bool moved = false;
    Context *context;
    LIST_EACH(context, &engine->closing, Context, in_closing) {
        if (context->phase == CONTEXT_LEAVING && list_empty(&context->ops)) {
            context->phase = CONTEXT_CLOSED;
            drop_entries(engine, context);
            if (context->offloading)
                offloading_close(engine, context, false);
            announce(engine, context, LEFT, "", 0);
            moved = true;
        }
        if (context->phase == CONTEXT_CLOSED && goodbyes_have_left(engine, context)) {
            Op *closer;
            list_remove(&context->in_closing);
            LIST_EACH(closer, &context->closers, Op, in_context)
                op_finish(engine, closer, OUTCOME_SUCCESS, ANY_RANK);
            moved = true;
        }
    }
    return moved;
}

/* The unnamed ones after number `last_hope` get no grace. */
static void hasten_collectives(Engine *engine, Context *context, uint64_t last_hope)
{
    Op *op;
    LIST_EACH(op, &context->ops, Op, in_context)
        if (op->kind == OP_COLLECTIVE && op_state(op) != STATE_DIAGNOSING) {
            int64_t grace = op->key > last_hope && op->key < UNCHECKED_KEY ? 0 : FAILURE_GRACE;
            int64_t deadline = op->started + running_time(op->started) + grace;
            op_set_deadline(engine, op, smaller(op->deadline, deadline));
        }
}

void context_end_grace(Engine *engine, Context *context, uint64_t last_hope)
{
    caller_enter(engine);
    for (int member = 0; member < context->size; member++)
        if (presence_of(context, member) >= FAILED) {
            hasten_collectives(engine, context, last_hope);
            break;
        }
    helper_leave(engine);
}

/* The first one stands: Python may be reading it. */
static void set_reason(Departure *departure, const char *reason, size_t bytes)
{
    if (bytes && !departure->reason) {
        departure->reason = memcpy(allocate(bytes), reason, bytes);
        departure->reason_bytes = bytes;
    }
}

static void react_to_departure(Engine *engine, Context *context, int peer, Presence presence)
{
    if (context->offloading)
        offloading_review(engine, context);
    if (presence >= LEFT)
        arrivals_cancel(engine, context, peer);
    if (context->phase == CONTEXT_CLOSED) {
        free_if_forgotten(engine, context);
    } else if (context->phase != CONTEXT_UNBORN) {
        sends_review(engine, context);
        receives_review(engine, context);
        review_collectives(engine, context);
        if (presence >= FAILED)
            hasten_collectives(engine, context, UINT64_MAX);
    }
}

void context_frame(Engine *engine, ReceivedFrame *frame)
{
    Context *context = context_require(engine, frame->header.context);
    int peer = frame->peer;
    Presence presence = frame->header.channel;
    Departure *departure = departure_of(engine, context, peer);
    departure->presence = presence = larger(presence, departure->presence);
    departure->collectives_called = frame->header.clock;
    departure->unchecked_called = frame->header.digest;
    set_reason(departure, frame->payload, frame->bytes);
    received_free(engine, frame);
    react_to_departure(engine, context, peer, presence);
}

void context_give_up(Engine *engine, Context *context, int member, const char *reason, size_t bytes)
{
    caller_enter(engine);
    int peer = context->members[member];
    Departure *departure = departure_of(engine, context, peer);
    departure->presence = LOST;
    set_reason(departure, reason, bytes);
    react_to_departure(engine, context, peer, LOST);
    helper_leave(engine);
}

void contexts_lose_peer(Engine *engine, int peer)
{
    Context *context;
    LIST_EACH(context, &engine->all_contexts, Context, in_engine) {
        if (context->phase != CONTEXT_UNBORN && context->member_of[peer] < 0)
            continue;
        Departure *departure = departure_of(engine, context, peer);
        bool was_guessed = departure->presence == LEFT && departure->collectives_called == UINT64_MAX;
        if (departure->presence >= LEFT && !was_guessed)
            continue;
        if (engine->network && !engine->peers[peer].network && context->phase != CONTEXT_UNBORN)
            engine->network->spread_death(engine->network->link, peer);
        react_to_departure(engine, context, peer, mark_gone(engine, departure, peer));
    }
}

Presence context_presence(Engine *engine, Context *context, int member, const char **reason,
                          size_t *bytes)
{
    engine_lock(engine);
    Departure departure = {PRESENT};
    if (context->departures)
        departure = context->departures[context->members[member]];
    engine_unlock(engine);
    *reason = departure.reason;
    *bytes = departure.reason_bytes;
    return departure.presence;
}
