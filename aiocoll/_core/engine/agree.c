/* The opening exchange, with which every collective begins.

   In rounds of growing stride each rank tells `radix - 1` ranks below it all that it has heard
   from the ranks above it (Bruck's all-gather). The pattern depends on membership alone, so ranks
   that disagree still meet, and all reach one verdict.

   A collective that fails before its verdict stays behind as a ghost: it has no arrays, but still
   takes its turn and passes the failure on. That keeps late ranks, and later uses of its name, in
   step. */
#include "internal.h"

/* Riding payloads of this rank's unfinished collectives. No collective finishes before every
   member has called it, so this also bounds what slower peers must hold. */
#define RIDING_ALLOWANCE(engine) (64 * (engine)->settings.ride_bytes)

static inline int64_t round_end(const Op *op)
{
    return smaller(op->collective.stride * op->context->radix, op->context->size);
}

/* The next distance in the pattern, given the stride of the round that `distance` is in. */
static inline int64_t next_distance(const Context *context, int64_t distance, int64_t *stride)
{
    distance += *stride;
    if (distance == *stride * context->radix)
        *stride = distance;
    return distance;
}

static Parcel *opening_at(const Op *op, int64_t distance)
{
    Parcel *parcel;
    LIST_EACH(parcel, &op->collective.openings, Parcel, in_queue)
        if (parcel->distance == distance)
            return parcel;
    return NULL;
}

static inline int distance_of(const Context *context, int peer)
{
    return wrapped(context, context->member_of[peer] - context->rank);
}

static inline bool carries_payload(const Op *op) { return op->collective.flags == 0; }

static Header header_for(const Op *op, FrameKind kind)
{
    return (Header){
        .kind = kind,
        .flags = op->collective.flags,
        .channel = op->collective.reason,
        .aux = op->collective.blamed,
        .context = op->context->node.key,
        .key = op->key,
        .digest = op->digest,
        .clock = op->clock,
    };
}

static void send_round(Engine *engine, Op *op)
{
    Context *context = op->context;
    int64_t stride = op->collective.stride;
    Header header = header_for(op, FRAME_OPEN);
    for (int64_t distance = stride; distance < round_end(op); distance += stride) {
        int member = wrapped(context, context->rank - distance);
        if (presence_of(context, member) >= LEFT)
            continue;
        int64_t ranks = smaller(stride, context->size - distance);
        int64_t bytes = carries_payload(op) ? riding_bytes(engine, op, ranks) : 0;
        char *payload = frame_begin(engine, context->members[member], bytes);
        if (bytes)
            riding_write(op, payload, bytes);
        frame_end(engine, context->members[member], &header, bytes);
    }
    op->collective.opened_cleanly |= !op->collective.ghost;
}

static void tell_all_of_failure(Engine *engine, const Op *op)
{
    Context *context = op->context;
    Header header = header_for(op, FRAME_FAIL);
    for (int member = 0; member < context->size; member++)
        if (member != context->rank && presence_of(context, member) < LEFT)
            frame_send(engine, context->members[member], &header);
}

static void take_back_openings(Engine *engine, const Op *op)
{
    Context *context = op->context;
    Header header = header_for(op, FRAME_FAIL);
    header.clock = 0;
    for (int64_t distance = 1, stride = 1; distance < round_end(op);
         distance = next_distance(context, distance, &stride)) {
        int member = wrapped(context, context->rank - distance);
        if (presence_of(context, member) < LEFT)
            frame_send(engine, context->members[member], &header);
    }
}

static void stop_riding(Engine *engine, Op *op)
{
    engine->riding_bytes -= op->collective.riding_bytes;
    op->collective.riding_bytes = 0;
}

static void leave_entry(Engine *engine, Op *op)
{
    stop_riding(engine, op);
    parcels_free(engine, &op->collective.openings);
    parcels_free(engine, &op->collective.chunks);
    if (op->collective.run)
        run_free(engine, op);
    list_remove(&op->in_entry);
    op->entry = NULL;
}

static void note_failure(Op *op, Outcome outcome, int culprit)
{
    bool timed_out = outcome == OUTCOME_TIMEOUT || outcome == OUTCOME_TOO_LATE;
    if (outcome == OUTCOME_BROKEN || (timed_out && !(op->key & NAMED_KEY)))
        op->context->broken = true;
    op->collective.flags |= OPEN_ABANDONED;
    op->collective.reason = timed_out                   ? OUTCOME_TIMEOUT
                            : outcome == OUTCOME_CLOSED ? OUTCOME_PEER_GONE
                                                        : outcome;
    op->collective.blamed = outcome == OUTCOME_CLOSED ? op->context->rank : culprit;
}

static void become_ghost(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    note_failure(op, outcome, culprit);
    /* An aborting rank says so in its goodbye, which also says why. */
    if (op->collective.opened_cleanly && outcome != OUTCOME_CLOSED)
        take_back_openings(engine, op);
    stop_riding(engine, op);
    for (List *node = op->in_entry.previous; node != &op->entry->ops; node = node->previous)
        op->turn++;
    op->collective.ghost = true;
    atomic_fetch_add(&op->references, 1);
    op_finish(engine, op, outcome, culprit);
}

static void hear(Engine *engine, Op *op, Parcel *parcel, bool was_waiting)
{
    const Header *header = &parcel->header;
    List *position = &op->collective.openings;
    while (position->previous != &op->collective.openings
           && CONTAINER(position->previous, Parcel, in_queue)->distance > parcel->distance)
        position = position->previous;
    list_remove(&parcel->in_queue);
    list_insert_before(position, &parcel->in_queue);

    if (header->clock > op->clock)
        op->clock = header->clock;
    op->collective.flags |= header->flags & (OPEN_DISAGREE | OPEN_NO_PAYLOAD);
    if (header->digest != op->digest)
        op->collective.flags |= OPEN_DISAGREE;
    if (header->flags & OPEN_ABANDONED && !op->collective.ghost) {
        bool late = header->channel == OUTCOME_TIMEOUT && !was_waiting;
        become_ghost(engine, op, late ? OUTCOME_TOO_LATE : (Outcome)header->channel, header->aux);
    }
}

/* Whether every opening of the current round is here, or never will be. */
static bool round_complete(Engine *engine, Op *op)
{
    Context *context = op->context;
    int64_t stride = op->collective.stride;
    bool complete = true;
    for (int64_t distance = stride; distance < round_end(op); distance += stride) {
        if (opening_at(op, distance))
            continue;
        int member = wrapped(context, context->rank + distance);
        if (presence_of(context, member) < LEFT)
            complete = false;
        else if (!op->collective.ghost)
            become_ghost(engine, op, OUTCOME_PEER_GONE, member);
    }
    return complete;
}

static void end_turn(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    leave_entry(engine, op);
    op_finish(engine, op, outcome, culprit);
}

/* A frame of the data phase, for the op whose turn it is. It may end that turn. */
static void deliver(Engine *engine, Op *op, Parcel *parcel)
{
    Header header = parcel->header;
    if (header.clock == op->clock && header.kind != FRAME_FAIL) {
        run_frame(engine, op, parcel);
        return;
    }
    parcel_free(engine, parcel);
    if (header.clock == op->clock) {
        note_failure(op, header.channel, header.aux);
        end_turn(engine, op, header.channel, header.aux);
    }
}

static void reach_verdict(Engine *engine, Op *op)
{
    if (op->clock > engine->clock)
        engine->clock = op->clock;
    uint8_t flags = op->collective.flags;
    if (op->collective.ghost) {
        /* Members that heard only its clean openings are now waiting for its data. */
        if (op->collective.opened_cleanly && flags & OPEN_NO_PAYLOAD)
            tell_all_of_failure(engine, op);
        leave_entry(engine, op);
        op_release(op);
    } else if (flags & OPEN_DISAGREE) {
        end_turn(engine, op, OUTCOME_MISMATCH, ANY_RANK);
    } else if (carries_payload(op)) {
        op_matched(engine, op);
        riding_finish(engine, op);
        end_turn(engine, op, OUTCOME_SUCCESS, ANY_RANK);
    } else {
        op_matched(engine, op);
        stop_riding(engine, op);
        run_start(engine, op);
        Entry *entry = op->entry;
        List *turn = &op->in_entry, early;
        list_take(&early, &op->collective.chunks);
        while (entry->ops.next == turn && !list_empty(&early))
            deliver(engine, op, CONTAINER(early.next, Parcel, in_queue));
        parcels_free(engine, &early);
    }
}

static void begin_turn(Engine *engine, Op *op)
{
    op->clock = ++engine->clock;
    op->collective.stride = 1;
    if (op->collective.ghost) {
        op->collective.flags |= OPEN_NO_PAYLOAD;
    } else if (!op->plan) {
        op->collective.flags |= OPEN_DISAGREE;
    } else {
        int64_t bytes = riding_total(engine, op);
        if (bytes >= 0 && engine->riding_bytes + bytes <= RIDING_ALLOWANCE(engine)) {
            op->collective.riding_bytes = bytes;
            engine->riding_bytes += bytes;
        } else {
            op->collective.flags |= OPEN_NO_PAYLOAD;
        }
    }

    Parcel *parcel;
    LIST_EACH(parcel, &op->entry->early, Parcel, in_queue) {
        parcel->distance = distance_of(op->context, parcel->peer);
        if (!opening_at(op, parcel->distance))
            hear(engine, op, parcel, false);
    }
    send_round(engine, op);
}

static void join_entry(Op *op, Entry *entry)
{
    op->entry = entry;
    list_append(&entry->ops, &op->in_entry);
    list_init(&op->collective.openings);
    list_init(&op->collective.chunks);
    op->collective.run = NULL;
    op->collective.stride = op->collective.riding_bytes = 0;
    op->collective.flags = op->collective.blamed = 0;
    op->collective.ghost = op->collective.opened_cleanly = false;
    op->collective.reason = OUTCOME_SUCCESS;
}

/* A closing rank answers collectives that it will never call. */
static Op *stand_in(Entry *entry)
{
    Op *op = op_new(OP_COLLECTIVE, entry->context, 0);
    op->key = entry->node.key;
    join_entry(op, entry);
    op->collective.ghost = true;
    note_failure(op, OUTCOME_CLOSED, ANY_RANK);
    return op;
}

/* Takes the entry's collectives as far as the frames at hand allow. It may free the entry. */
static void advance_turns(Engine *engine, Entry *entry)
{
    for (;;) {
        Op *op = LIST_FIRST(&entry->ops, Op, in_entry);
        if (!op && entry->context->phase == CONTEXT_LEAVING && !list_empty(&entry->early))
            op = stand_in(entry);
        if (!op || op->collective.run)
            break;
        if (op->collective.stride == 0)
            begin_turn(engine, op);
        if (!round_complete(engine, op))
            break;
        if (round_end(op) == entry->context->size) {
            reach_verdict(engine, op);
        } else {
            op->collective.stride *= entry->context->radix;
            send_round(engine, op);
        }
    }
    entry_tidy(engine, entry);
}

/* A member that will never call this collective, or ANY_RANK. */
static int absent_member(const Op *op, bool just_called)
{
    const Context *context = op->context;
    int absent = ANY_RANK;
    for (int member = 0; context->departures && member < context->size; member++) {
        const Departure *departure = &context->departures[context->members[member]];
        if (departure->presence == PRESENT)
            continue;
        bool never_called = !(op->key & NAMED_KEY) && departure->presence != LOST
                            && op->key > departure->collectives_called;
        if (never_called || (just_called && departure->presence >= LEFT))
            if (absent == ANY_RANK || departure->presence >= FAILED)
                absent = member;
    }
    return absent;
}

void collective_start(Engine *engine, Op *op)
{
    Entry *entry = entry_require(engine, op->context, op->key);
    join_entry(op, entry);
    int absent = absent_member(op, true);
    if (absent != ANY_RANK)
        become_ghost(engine, op, OUTCOME_PEER_GONE, absent);
    else if (op->context->broken)
        become_ghost(engine, op, OUTCOME_BROKEN, op->context->rank);
    advance_turns(engine, entry);
}

static void abandon(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    if (!op->collective.run) {
        become_ghost(engine, op, outcome, culprit);
        return;
    }
    note_failure(op, outcome, culprit);
    if (outcome != OUTCOME_CLOSED)
        tell_all_of_failure(engine, op);
    end_turn(engine, op, outcome, culprit);
}

void collective_abandon(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    Entry *entry = op->entry;
    abandon(engine, op, outcome, culprit);
    if (entry->context->phase != CONTEXT_CLOSED)
        advance_turns(engine, entry);
}

void collective_complete(Engine *engine, Op *op)
{
    Entry *entry = op->entry;
    end_turn(engine, op, OUTCOME_SUCCESS, ANY_RANK);
    advance_turns(engine, entry);
}

/* The sender has given up the collective that it opened last. */
static void opening_taken_back(Engine *engine, Entry *entry, const Parcel *failure)
{
    const Header *header = &failure->header;
    for (List *node = entry->early.previous; node != &entry->early; node = node->previous) {
        Parcel *opening = CONTAINER(node, Parcel, in_queue);
        if (opening->peer == failure->peer) {
            opening->header.flags |= OPEN_ABANDONED;
            opening->header.channel = header->channel;
            opening->header.aux = header->aux;
            return;
        }
    }
    Op *op = LIST_FIRST(&entry->ops, Op, in_entry);
    if (op && !op->collective.ghost && opening_at(op, distance_of(op->context, failure->peer)))
        abandon(engine, op, header->channel, header->aux);
}

void collective_frame(Engine *engine, Parcel *parcel)
{
    const Header *header = &parcel->header;
    Entry *entry = entry_find(engine, header->context, header->key);
    if (!entry && header->kind == FRAME_OPEN) {
        Context *context = context_require(engine, header->context);
        if (context->phase != CONTEXT_CLOSED)
            entry = entry_require(engine, context, header->key);
    }
    if (!entry) {
        parcel_free(engine, parcel);
        return;
    }

    Context *context = entry->context;
    Op *op = LIST_FIRST(&entry->ops, Op, in_entry);
    if (header->kind == FRAME_OPEN) {
        if (op)
            parcel->distance = distance_of(context, parcel->peer);
        if (op && !opening_at(op, parcel->distance))
            hear(engine, op, parcel, true);
        else
            list_append(&entry->early, &parcel->in_queue);
    } else if (header->kind == FRAME_FAIL && header->clock == 0) {
        opening_taken_back(engine, entry, parcel);
        parcel_free(engine, parcel);
    } else if (!op || op->collective.ghost) {
        parcel_free(engine, parcel);
    } else if (op->collective.run) {
        deliver(engine, op, parcel);
    } else { /* its sender reached the verdict first */
        list_append(&op->collective.chunks, &parcel->in_queue);
    }
    advance_turns(engine, entry);
}

/* After a member, or this rank, has begun to leave. */
void collectives_review(Engine *engine, Entry *entry)
{
    Op *op;
    LIST_EACH(op, &entry->ops, Op, in_entry) {
        int absent = op->collective.ghost ? ANY_RANK : absent_member(op, false);
        if (absent != ANY_RANK)
            abandon(engine, op, OUTCOME_PEER_GONE, absent);
        else if (op->collective.run)
            op_schedule(engine, op);
    }
    advance_turns(engine, entry);
}

/* Frees an entry that has only ghosts left. */
void collectives_drop(Engine *engine, Entry *entry)
{
    Op *op;
    LIST_EACH(op, &entry->ops, Op, in_entry) {
        leave_entry(engine, op);
        op_release(op);
    }
    parcels_free(engine, &entry->early);
    entry_tidy(engine, entry);
}

bool engine_has_called(Engine *engine, uint64_t context_id, uint64_t key, int turn)
{
    engine_lock(engine);
    Context *context = (Context *)table_find(&engine->contexts, 0, context_id);
    bool called = context && key <= context->collectives_called;
    Entry *entry = key & NAMED_KEY ? entry_find(engine, context_id, key) : NULL;
    if (entry)
        for (List *node = entry->ops.next; node != &entry->ops && !called; node = node->next)
            called = turn-- == 0;
    engine_unlock(engine);
    return called;
}
