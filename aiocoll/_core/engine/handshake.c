/* The handshake, with which every collective begins.

   In rounds of growing stride each rank tells `radix - 1` ranks below it all that it has heard
   from the ranks above it (Bruck's all-gather). The pattern depends on membership alone, so ranks
   that disagree still meet, and all reach one verdict. "Above" and "below" go by a ring, whose order
   may be such that the first rounds cross the network and the rest stay within a host.

   A collective that fails before its verdict stays behind as a tombstone: it has no arrays, but
   still takes its turn and passes the failure on. That keeps late ranks, and later uses of its
   name, in step. */
#include "collective.h"

/* Inline payloads of this rank's unfinished collectives. No collective finishes before every
   member has called it, so this also bounds what slower peers must hold. */
#define INLINE_BUDGET(engine) (64 * (engine)->settings.inline_bytes)

#define PROMOTES (HANDSHAKE_LAYOUTS_DIFFER | HANDSHAKE_PROMOTE)
#define GOES_ON_AFTER_VERDICT (HANDSHAKE_NO_PAYLOAD | HANDSHAKE_OFFLOADED | PROMOTES)

/* The next distance in the pattern, given the stride of the round that `distance` is in. */
static inline int64_t next_distance(const Context *context, int64_t distance, int64_t *stride)
{
    int64_t end = end_of_round(context, *stride);
    return distance + *stride < end ? distance + *stride : (*stride = end);
}

static ReceivedFrame *handshake_at(const Op *op, int64_t distance)
{
    ReceivedFrame *frame;
    LIST_EACH(frame, &op->collective.handshakes, ReceivedFrame, in_queue)
        if (frame->distance == distance)
            return frame;
    return NULL;
}

static inline int distance_of(const Context *context, int peer)
{
    return wrapped(context, context->place_of[context->member_of[peer]] - context->place);
}

static inline bool carries_payload(const Op *op)
{
    return !(op->collective.flags
             & ~(HANDSHAKE_EXPECTS | HANDSHAKE_OFFLOADED | HANDSHAKE_FIXED_TYPE));
}

static inline uint32_t layout_of(const Op *op) { return op->axis_order | op->scalar_type; }

static Header header_for(const Op *op, FrameKind kind)
{
    return (Header){
        .kind = kind,
        .flags = op->collective.flags,
        .channel = op->collective.reason,
        .aux = op->collective.flags & HANDSHAKE_ABANDONED ? (uint32_t)op->collective.blamed
                                                          : layout_of(op),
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
    Header header = header_for(op, FRAME_HANDSHAKE);
    for (int64_t distance = stride; distance < round_end(op); distance += stride) {
        int member = member_at(context, -distance);
        expect_member(engine, context, member_at(context, distance));
        if (presence_of(context, member) >= LEFT)
            continue;
        int64_t ranks = smaller(stride, round_end(op) - distance);
        int64_t bytes = carries_payload(op) ? inline_bytes(engine, op, ranks) : 0;
        char *payload = frame_begin(engine, context->members[member], bytes);
        if (bytes)
            inline_write(op, payload, bytes);
        frame_end(engine, context->members[member], &header, bytes);
    }
    op->collective.began_cleanly |= !op->collective.tombstone;
}

void tell_all_of_failure(Engine *engine, const Op *op)
{
    Context *context = op->context;
    Header header = header_for(op, FRAME_FAIL);
    for (int member = 0; member < context->size; member++)
        if (member != context->rank && presence_of(context, member) < LEFT)
            frame_send(engine, context->members[member], &header);
}

static void take_back_handshakes(Engine *engine, const Op *op)
{
    Context *context = op->context;
    Header header = header_for(op, FRAME_FAIL);
    header.clock = 0;
    for (int64_t distance = 1, stride = 1; distance < round_end(op);
         distance = next_distance(context, distance, &stride)) {
        int member = member_at(context, -distance);
        if (presence_of(context, member) < LEFT)
            frame_send(engine, context->members[member], &header);
    }
}

void release_inline_budget(Engine *engine, Op *op)
{
    engine->inline_bytes -= op->collective.inline_bytes;
    op->collective.inline_bytes = 0;
}

void leave_entry(Engine *engine, Op *op)
{
    release_inline_budget(engine, op);
    received_free_all(engine, &op->collective.handshakes);
    received_free_all(engine, &op->collective.chunks);
    received_free_all(engine, &op->collective.proposals);
    if (op->collective.run)
        run_free(engine, op);
    list_remove(&op->in_entry);
    op->entry = NULL;
}

void note_failure(Op *op, Outcome outcome, int culprit)
{
    bool timed_out = outcome == OUTCOME_TIMEOUT || outcome == OUTCOME_TOO_LATE;
    bool leaves_ranks_in_step = op->key & NAMED_KEY || (op->task && op->was_matched);
    if (outcome == OUTCOME_BROKEN || (timed_out && !leaves_ranks_in_step))
        op->context->broken = true;
    op->collective.flags |= HANDSHAKE_ABANDONED;
    op->collective.reason = timed_out                   ? OUTCOME_TIMEOUT
                            : outcome == OUTCOME_CLOSED ? OUTCOME_PEER_GONE
                                                        : outcome;
    op->collective.blamed = outcome == OUTCOME_CLOSED ? op->context->rank : culprit;
}

static inline int64_t turn_of(const Op *op)
{
    return op->collective.place - CONTAINER(op->entry->ops.next, Op, in_entry)->collective.place;
}

static void become_tombstone(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    note_failure(op, outcome, culprit);
    /* An aborting rank says so in its goodbye, which also says why. */
    if (op->collective.began_cleanly && outcome != OUTCOME_CLOSED)
        take_back_handshakes(engine, op);
    release_inline_budget(engine, op);
    op->turn = turn_of(op);
    op->collective.tombstone = true;
    atomic_fetch_add(&op->references, 1);
    op_finish(engine, op, outcome, culprit);
}

static void hear(Engine *engine, Op *op, ReceivedFrame *frame, bool was_waiting)
{
    const Header *header = &frame->header;
    List *position = &op->collective.handshakes;
    while (position->previous != &op->collective.handshakes
           && CONTAINER(position->previous, ReceivedFrame, in_queue)->distance > frame->distance)
        position = position->previous;
    list_remove(&frame->in_queue);
    list_insert_before(position, &frame->in_queue);

    if (header->clock > op->clock)
        op->clock = header->clock;
    op->collective.flags |= header->flags & ~HANDSHAKE_ABANDONED;
    if (header->digest != op->digest)
        op->collective.flags |= HANDSHAKE_DISAGREE;
    if (header->aux != layout_of(op) && !(header->flags & HANDSHAKE_ABANDONED))
        op->collective.flags |= HANDSHAKE_LAYOUTS_DIFFER;
    if (header->flags & HANDSHAKE_ABANDONED && !op->collective.tombstone) {
        bool late = header->channel == OUTCOME_TIMEOUT && !was_waiting;
        Outcome outcome = late ? OUTCOME_TOO_LATE : (Outcome)header->channel;
        become_tombstone(engine, op, outcome, header->aux);
    } else if (engine->network && carries_payload(op)
               && !check_length(engine, frame, inline_bytes_in(op, frame))) {
        become_tombstone(engine, op, OUTCOME_PEER_GONE, op->context->member_of[frame->peer]);
    }
}

/* Whether every handshake of the current round is here, or never will be. */
static bool round_complete(Engine *engine, Op *op)
{
    Context *context = op->context;
    int64_t stride = op->collective.stride;
    bool complete = true;
    for (int64_t distance = stride; distance < round_end(op); distance += stride) {
        if (handshake_at(op, distance))
            continue;
        int member = member_at(context, distance);
        if (presence_of(context, member) < LEFT)
            complete = false;
        else if (!op->collective.tombstone)
            become_tombstone(engine, op, OUTCOME_PEER_GONE, member);
    }
    return complete;
}

static inline bool is_staged(const Op *op) { return op->task && op->task->route == ROUTE_STAGED; }

static void promote(Op *op)
{
    View *records = &op->views[1];
    int64_t bytes = op->context->size * SCALAR_BYTES;
    view_clear(op->views);
    view_clear(records);
    view_init_dense(op->views, (char *)op->promotion->record, SCALAR_BYTES, 1);
    view_init_dense(records, must_have(allocate_payload(bytes)), bytes, 1);
    records->unsized = op->was_promoted = true;
    op->plan = op->promotion->plan;
    op->element = ELEMENT_OPAQUE;
    op->reduction = REDUCE_SUM;
}

static void reach_verdict(Engine *engine, Op *op)
{
    if (op->clock > engine->clock)
        engine->clock = op->clock;
    uint8_t flags = op->collective.flags;
    if (op->collective.tombstone) {
        /* Members that heard only its clean handshakes are now waiting for its data. */
        if (op->collective.began_cleanly && flags & GOES_ON_AFTER_VERDICT)
            tell_all_of_failure(engine, op);
        leave_entry(engine, op);
        op_release(op, NULL);
    } else if (flags & HANDSHAKE_DISAGREE
               || (flags & HANDSHAKE_FIXED_TYPE && flags & HANDSHAKE_LAYOUTS_DIFFER)) {
        end_turn(engine, op, OUTCOME_MISMATCH, ANY_RANK);
    } else if (carries_payload(op)) {
        op_matched(engine, op);
        Outcome outcome = inline_finish(engine, op);
        int culprit = outcome == OUTCOME_NO_MEMORY ? op->context->rank : ANY_RANK;
        end_data_phase(engine, op, outcome, culprit);
    } else if (is_staged(op)) {
        op_matched(engine, op);
        op->collective.phase = PHASE_DOWNLOAD;
        task_download(engine, op->task);
        deliver_early_frames(engine, op);
    } else {
        if (op->scalar_type && flags & PROMOTES && !(flags & HANDSHAKE_FIXED_TYPE))
            promote(op);
        op_matched(engine, op);
        release_inline_budget(engine, op);
        begin_data_phase(engine, op);
    }
}

static void begin_turn(Engine *engine, Op *op)
{
    op->clock = ++engine->clock;
    op->collective.stride = 1;
    if (op->collective.tombstone) {
        op->collective.flags |= HANDSHAKE_NO_PAYLOAD;
    } else if (!op->plan) {
        op->collective.flags |= HANDSHAKE_DISAGREE;
    } else {
        if (op->uneven && op->uneven->expected_count)
            op->collective.flags |= HANDSHAKE_EXPECTS;
        if (op->scalar_type)
            op->collective.flags |= !op->promotion             ? HANDSHAKE_FIXED_TYPE
                                    : op->promotion->is_wanted ? HANDSHAKE_PROMOTE
                                                               : 0;
        if (op->task && !is_staged(op) && !op->task->is_tentative)
            op->collective.flags |= HANDSHAKE_OFFLOADED;
        int64_t bytes = is_staged(op) ? -1 : inline_total(engine, op);
        if (bytes >= 0 && engine->inline_bytes + bytes <= INLINE_BUDGET(engine)) {
            op->collective.inline_bytes = bytes;
            engine->inline_bytes += bytes;
        } else {
            op->collective.flags |= HANDSHAKE_NO_PAYLOAD;
        }
    }

    ReceivedFrame *frame;
    LIST_EACH(frame, &op->entry->unexpected, ReceivedFrame, in_queue) {
        frame->distance = distance_of(op->context, frame->peer);
        if (!handshake_at(op, frame->distance))
            hear(engine, op, frame, false);
    }
    send_round(engine, op);
}

static void join_entry(Op *op, Entry *entry)
{
    const Op *last = last_in_turn(entry);
    op->collective.place = last ? last->collective.place + last->collective.repeats + 1 : 0;
    op->entry = entry;
    list_append(&entry->ops, &op->in_entry);
    list_init(&op->collective.handshakes);
    list_init(&op->collective.chunks);
    list_init(&op->collective.proposals);
    op->collective.phase = PHASE_HANDSHAKE;
    op->collective.run = NULL;
    op->collective.stride = op->collective.inline_bytes = op->collective.repeats = 0;
    op->collective.flags = op->collective.blamed = 0;
    op->collective.tombstone = op->collective.began_cleanly = false;
    op->collective.reason = OUTCOME_SUCCESS;
}

/* A tombstone for a collective that this rank does not run: it is closing, or at its limit. */
Op *stand_in(Entry *entry, Outcome outcome)
{
    Op *op = op_new(OP_COLLECTIVE, entry->context, 0, NULL);
    op->key = entry->node.key;
    join_entry(op, entry);
    op->collective.tombstone = true;
    note_failure(op, outcome, entry->context->rank);
    return op;
}

/* Takes the entry's collectives as far as the frames at hand allow. It may free the entry,
   and those through which a run of refusals passes. */
void collectives_advance(Engine *engine, Entry *entry)
{
    for (;;) {
        Op *op = LIST_FIRST(&entry->ops, Op, in_entry);
        if (!op && entry->context->phase == CONTEXT_LEAVING && !list_empty(&entry->unexpected))
            op = stand_in(entry, OUTCOME_CLOSED);
        if (op && op->collective.phase == PHASE_ORDER && ordering_advance(engine, op)) {
            leave_entry(engine, op);
            continue;
        }
        if (!op || op->collective.phase != PHASE_HANDSHAKE)
            break;
        if (op->collective.stride == 0)
            begin_turn(engine, op);
        if (!round_complete(engine, op))
            break;
        if (round_end(op) < entry->context->size) {
            op->collective.stride = round_end(op);
            send_round(engine, op);
        } else if (op->collective.repeats && entry->context->phase == CONTEXT_OPEN) {
            entry = refusal_repeat(engine, op);
        } else {
            reach_verdict(engine, op);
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

bool collective_has_done_its_part(const Op *op)
{
    return op->entry && op->collective.stride && carries_payload(op) && !op->task
           && round_end(op) == op->context->size;
}

void collective_start(Engine *engine, Op *op)
{
    Entry *entry = entry_require(engine, op->context, op->key);
    join_entry(op, entry);
    int absent = absent_member(op, true), culprit;
    Outcome obstacle = op->task ? task_obstacle(op->task, &culprit) : OUTCOME_SUCCESS;
    if (absent != ANY_RANK)
        become_tombstone(engine, op, OUTCOME_PEER_GONE, absent);
    else if (op->context->broken)
        become_tombstone(engine, op, OUTCOME_BROKEN, op->context->rank);
    else if (obstacle)
        become_tombstone(engine, op, obstacle, culprit);
    collectives_advance(engine, entry);
}

static void abandon(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    if (op->collective.phase == PHASE_HANDSHAKE) {
        become_tombstone(engine, op, outcome, culprit);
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
        collectives_advance(engine, entry);
}

/* The sender has given up the collective that it began last. */
static void handshake_taken_back(Engine *engine, Entry *entry, const ReceivedFrame *failure)
{
    const Header *header = &failure->header;
    List *unexpected = &entry->unexpected;
    for (List *node = unexpected->previous; node != unexpected; node = node->previous) {
        ReceivedFrame *handshake = CONTAINER(node, ReceivedFrame, in_queue);
        if (handshake->peer == failure->peer) {
            handshake->header.flags |= HANDSHAKE_ABANDONED;
            handshake->header.channel = header->channel;
            handshake->header.aux = header->aux;
            return;
        }
    }
    Op *op = LIST_FIRST(&entry->ops, Op, in_entry);
    if (op && !op->collective.tombstone
        && handshake_at(op, distance_of(op->context, failure->peer)))
        abandon(engine, op, header->channel, header->aux);
}

void collective_frame(Engine *engine, ReceivedFrame *frame)
{
    const Header *header = &frame->header;
    Entry *entry = entry_find(engine, header->context, header->key);
    if (!entry && header->kind == FRAME_HANDSHAKE) {
        Context *context = context_require(engine, header->context);
        if (context->phase != CONTEXT_CLOSED)
            entry = entry_require(engine, context, header->key);
    }
    if (!entry) {
        received_free(engine, frame);
        return;
    }

    Context *context = entry->context;
    Op *op = LIST_FIRST(&entry->ops, Op, in_entry);
    if (header->kind == FRAME_HANDSHAKE) {
        if (op)
            frame->distance = distance_of(context, frame->peer);
        if (op && !handshake_at(op, frame->distance))
            hear(engine, op, frame, true);
        else
            list_append(&entry->unexpected, &frame->in_queue);
    } else if (header->kind == FRAME_FAIL && header->clock == 0) {
        handshake_taken_back(engine, entry, frame);
        received_free(engine, frame);
    } else if (!op || op->collective.tombstone) {
        received_free(engine, frame);
    } else if (header->kind == FRAME_ORDER) {
        list_append(&op->collective.proposals, &frame->in_queue);
    } else if (op->collective.phase != PHASE_HANDSHAKE) {
        deliver(engine, op, frame);
    } else { /* its sender reached the verdict first */
        list_append(&op->collective.chunks, &frame->in_queue);
    }
    collectives_advance(engine, entry);
}

/* After a member, or this rank, has begun to leave. */
void collectives_review(Engine *engine, Entry *entry)
{
    Op *op;
    LIST_EACH(op, &entry->ops, Op, in_entry) {
        int absent = op->collective.tombstone ? ANY_RANK : absent_member(op, false);
        if (absent != ANY_RANK)
            abandon(engine, op, OUTCOME_PEER_GONE, absent);
        else if (op->collective.run)
            op_schedule(engine, op);
    }
    collectives_advance(engine, entry);
}

/* Frees an entry that has only tombstones left. */
void collectives_drop(Engine *engine, Entry *entry)
{
    Op *op;
    LIST_EACH(op, &entry->ops, Op, in_entry) {
        leave_entry(engine, op);
        op_release(op, NULL);
    }
    received_free_all(engine, &entry->unexpected);
    entry_tidy(engine, entry);
}

bool engine_has_called(Engine *engine, uint64_t context_id, uint64_t key, int turn, bool is_matched)
{
    engine_lock(engine);
    Context *context = (Context *)table_find(&engine->contexts, 0, context_id);
    bool called = context && key <= context->collectives_called;
    if (context && (key & (NAMED_KEY | UNCHECKED_KEY)) == UNCHECKED_KEY)
        called = (key ^ UNCHECKED_KEY) <= context->unchecked_called;
    Entry *entry = key & NAMED_KEY ? entry_find(engine, context_id, key) : NULL;
    const Op *last = entry ? last_in_turn(entry) : NULL;
    if (last)
        called = turn <= turn_of(last) + last->collective.repeats;
    if (context && is_matched)
        called = tasks_have_reached(context, key, called || key & NAMED_KEY);
    engine_unlock(engine);
    return called;
}
