/* Receives and the messages that wait for them.

   A message outlives its receive's success: until the receive is consumed it can be withdrawn, and
   the message returns to its place in the queue. */
#include "message.h"

static void return_credit(Engine *engine, Message *message)
{
    Peer *peer = &engine->peers[message->peer];
    peer->credit_owed += message->credit;
    message->credit = 0;
    if (peer->credit_owed > engine->settings.credit_bytes / 4) {
        frame_send(engine, message->peer,
                   &(Header){.kind = FRAME_CREDIT, .digest = peer->credit_owed});
        peer->credit_owed = 0;
    }
}

void message_stop_arriving(Engine *engine, Message *message)
{
    if (!list_empty(&message->in_arrivals)) {
        list_remove(&message->in_arrivals);
        table_remove(&engine->arrivals, &message->by_id);
    }
}

void message_free(Engine *engine, Message *message)
{
    if (message->credit)
        return_credit(engine, message);
    if (message->receiver)
        message->receiver->receive.message = NULL;
    if (message->fetcher)
        transfer_forget(message);
    if (message->frame)
        received_free(engine, message->frame);
    message_stop_arriving(engine, message);
    unexpected_remove(message);
    if (message->heap)
        free(message->heap);
    if (message->note)
        free(message->note);
    if (message->spill != NO_SPILL)
        spill_close(&message->spill);
    keep_spare(&engine->spare_message, message);
}

/* Nothing will receive it. A device that has asked for it must still hear the sender's answer. */
static void message_drop(Engine *engine, Message *message)
{
    if (!message->fetcher || list_empty(&message->in_arrivals)) {
        message_free(engine, message);
        return;
    }
    if (message->receiver)
        message->receiver->receive.message = NULL;
    message->receiver = NULL;
    message->is_dropped = true;
    unexpected_remove(message);
}

static void finish_with_message(Engine *engine, Op *op, const Message *message)
{
    const char *payload = message->frame ? message->frame->payload : message->heap;
    if (payload && !op->views->unsized)
        view_write(op->views, 0, message->bytes, payload);
    if (op->task) {
        op_moving(engine, op, false);
        task_upload(engine, op->task);
    } else {
        op_finish(engine, op, OUTCOME_SUCCESS, ANY_RANK);
    }
}

/* Moves what has arrived from the spill to where the rest will go. False if some is lost. */
static bool restore_payload(Engine *engine, Message *message, const View *view)
{
    View heap;
    view_init_dense(&heap, message->heap, message->bytes, 1);
    bool is_whole = !message->outcome
                    && spill_into(engine, message->spill, message->heap ? &heap : view,
                                  message->received);
    spill_close(&message->spill);
    return is_whole;
}

static void copy_note(Op *op, const Message *message)
{
    const char *note = message->frame ? message->frame->payload + message->bytes : message->note;
    free(op->found_note);
    op->found_note_bytes = message->note_bytes;
    op->found_note = message->note_bytes
                         ? memcpy(allocate(message->note_bytes), note, message->note_bytes)
                         : NULL;
}

/* Either way the op is no longer posted. False: it is over, and the message is still free. */
static bool match(Engine *engine, Op *op, Message *message)
{
    const View *view = op->views;
    posted_remove(op);
    op->peer = source_of(message);
    op->found_key = message->key;
    op->found_dtype = message->dtype;
    op->found_bytes = message->bytes;
    bool fits = op->dtype ? message->dtype == op->dtype : message->is_array;
    fits = fits && (view->unsized || message->bytes == view->bytes)
           && (!message->is_offloaded || op->task);
    if (!fits || !op->dtype)
        copy_note(op, message);
    if (op->is_probe) {
        op_matched(engine, op);
        op_finish(engine, op, OUTCOME_SUCCESS, ANY_RANK);
        return false;
    }
    if (!fits) {
        op_finish(engine, op, OUTCOME_MISMATCH, op->peer);
        return false;
    }
    if (view->unsized && !message->frame && !message->heap
        && !(message->heap = allocate_payload(message->bytes))) {
        op_finish(engine, op, OUTCOME_NO_MEMORY, op->context->rank);
        return false;
    }
    if (message->spill != NO_SPILL && !restore_payload(engine, message, view)) {
        message_free(engine, message);
        op_finish(engine, op, OUTCOME_NO_MEMORY, op->context->rank);
        return true;
    }

    unexpected_remove(message);
    message->receiver = op;
    op->receive.message = message;
    op_matched(engine, op);
    if (message->credit)
        return_credit(engine, message);
    if (message->is_offloaded) {
        transfer_match(engine, op);
        return true;
    }
    if (message->complete) {
        finish_with_message(engine, op, message);
        return true;
    }
    op_moving(engine, op, true);
    if (!message->accepted) {
        message->accepted = true;
        frame_send(engine, message->peer,
                   &(Header){.kind = FRAME_CTS, .aux = message->by_id.key});
    }
    return true;
}

/* Gives the message to the oldest receive that wants it, or else queues it by age, and shows it to
   the probes. */
static void present(Engine *engine, Message *message)
{
    Context *context = message->context;
    Entry *entry = entry_require(engine, context, message->key), *of_any_tag = NULL;
    if (context->has_used_any_tag && !message->is_own)
        of_any_tag = entry_find(engine, context->node.key, ANY_TAG_KEY);
    bool is_taken = false;
    for (Op *op; !is_taken && (op = posted_oldest_for(entry, of_any_tag, message, false));)
        is_taken = match(engine, op, message);
    if (!is_taken) {
        unexpected_add(entry, message);
        for (Op *probe; (probe = posted_oldest_for(entry, of_any_tag, message, true));)
            match(engine, probe, message);
    }
    entry_tidy(engine, entry);
    if (of_any_tag)
        entry_tidy(engine, of_any_tag);
}

/* A member whose departure ends this unmatched receive, or ANY_RANK. */
static int departed_source(const Op *op)
{
    const Context *context = op->context;
    if (!context->departures)
        return ANY_RANK;
    if (op->receive.source != ANY_RANK)
        return presence_of(context, op->receive.source) == PRESENT ? ANY_RANK : op->receive.source;
    int last_gone = ANY_RANK, others_present = 0;
    for (int member = 0; member < context->size; member++) {
        const Departure *departure = &context->departures[context->members[member]];
        if (departure->presence >= FAILED && !departure->reported)
            return member;
        if (departure->presence != PRESENT)
            last_gone = member;
        else
            others_present += member != context->rank;
    }
    return others_present ? ANY_RANK : last_gone;
}

static void fail_if_deserted(Engine *engine, Op *op)
{
    Context *context = op->context;
    int member = departed_source(op);
    if (member == ANY_RANK)
        return;
    const Departure *departure = &context->departures[context->members[member]];
    bool any_source = op->receive.source == ANY_RANK;
    bool is_news = any_source && departure->presence >= FAILED && !departure->reported;
    posted_remove(op);
    op_finish(engine, op, any_source && !is_news ? OUTCOME_ALL_GONE : OUTCOME_PEER_GONE, member);
}

void engine_acknowledge(Engine *engine, Op *op)
{
    engine_lock(engine);
    if (op->outcome == OUTCOME_PEER_GONE && op->receive.source == ANY_RANK)
        op->context->departures[op->context->members[op->culprit]].reported = true;
    engine_unlock(engine);
}

static void post(Engine *engine, Op *op)
{
    Entry *entry = entry_require(engine, op->context, op->key);
    posted_add(entry, op);
    Message *found = unexpected_oldest_for(entry, op);
    Entry *its_entry = found ? found->entry : entry;
    if (found)
        match(engine, op, found);
    else
        fail_if_deserted(engine, op);
    if (its_entry != entry)
        entry_tidy(engine, its_entry);
    entry_tidy(engine, entry);
}

void receive_start(Engine *engine, Op *op)
{
    op->receive.source = op->peer;
    op->receive.order = ++engine->receives_seen;
    op->context->has_used_any_tag |= op->key == ANY_TAG_KEY;
    if (op->context->departures) /* a message to itself may be all that is still to come */
        while (frames_receive_from(engine, engine->peers[engine->settings.rank].link, NULL)) {}
    post(engine, op);
}

void receives_review(Engine *engine, Context *context)
{
    Op *op;
    LIST_EACH(op, &context->ops, Op, in_context) {
        Entry *entry = op->entry;
        if (op->kind == OP_RECEIVE && entry) {
            fail_if_deserted(engine, op);
            entry_tidy(engine, entry);
        }
    }
}

/* Its sender has given up. A receive that had matched it waits on, in its old place. */
static void cancel_arrival(Engine *engine, Message *message, Outcome outcome)
{
    Op *op = message->receiver;
    int sender = op ? op->peer : ANY_RANK;
    if (message->is_offloaded)
        transfer_cancel(engine, message);
    Context *context = message->context;
    Entry *entry = entry_find(engine, context->node.key, message->key);
    message_free(engine, message);
    if (entry)
        entry_tidy(engine, entry);
    if (!op)
        return;
    op_moving(engine, op, false);
    if (context->phase != CONTEXT_OPEN) {
        op_finish(engine, op, OUTCOME_CLOSED, ANY_RANK);
        return;
    }
    if (outcome == OUTCOME_FAULT) { /* no other message is likely to take its place */
        op_finish(engine, op, outcome, sender);
        return;
    }
    op->peer = op->receive.source;
    post(engine, op);
}

void arrivals_cancel(Engine *engine, Context *context, int peer)
{
    /* Unmatched ones first, or a receive that waits on would match the next of them. */
    for (int matched = 0; matched < 2; matched++) {
        Message *message;
        LIST_EACH(message, &context->arrivals, Message, in_arrivals)
            if (message->peer == peer && (matched || !message->receiver))
                cancel_arrival(engine, message, OUTCOME_PEER_GONE);
    }
}

static void accept_rts(Engine *engine, ReceivedFrame *frame)
{
    const Header *header = &frame->header;
    Context *context = context_require(engine, header->context);
    Message *message = take_spare(&engine->spare_message, sizeof *message);
    *message = (Message){.context = context, .peer = frame->peer, .key = header->key,
                         .dtype = header->digest, .bytes = header->clock,
                         .order = ++engine->messages_seen, .spill = NO_SPILL,
                         .is_array = header->flags & MESSAGE_ARRAY,
                         .is_own = header->flags & MESSAGE_OWN,
                         .is_offloaded = header->flags & MESSAGE_OFFLOADED,
                         .is_paired = header->flags & MESSAGE_PAIRED};
    list_init(&message->in_arrivals);
    int64_t data_bytes = header->flags & MESSAGE_EAGER ? message->bytes : 0;
    message->note_bytes = frame->bytes - data_bytes == header->channel ? header->channel : 0;
    if (header->flags & MESSAGE_EAGER) {
        message->frame = frame;
        message->complete = true;
        message->credit = eager_cost(message->bytes + message->note_bytes);
    } else {
        if (message->note_bytes)
            message->note = memcpy(allocate(frame->bytes), frame->payload, frame->bytes);
        table_insert(&engine->arrivals, &message->by_id, frame->peer, header->aux);
        list_append(&context->arrivals, &message->in_arrivals);
        received_free(engine, frame);
    }
    if (context->phase <= CONTEXT_OPEN)
        present(engine, message);
    else
        message_free(engine, message);
}

static void store_piece(Engine *engine, Message *message, const ReceivedFrame *piece)
{
    if (message->spill != NO_SPILL) {
        if (!spill_write(message->spill, message->received, piece->bytes, piece->payload))
            message->outcome = OUTCOME_NO_MEMORY;
        return;
    }
    const View *view = message->heap ? NULL : message->receiver->views;
    if (view && view->scattered)
        view_write(view, message->received, piece->bytes, piece->payload);
    else
        (message->bytes >= engine->settings.uncached_bytes ? copy_past_cache : copy_bytes)(
            (view ? view->data : message->heap) + message->received, piece->payload, piece->bytes);
}

static void accept_piece(Engine *engine, Message *message, const ReceivedFrame *piece)
{
    store_piece(engine, message, piece);
    message->received += piece->bytes;
    if (message->received < message->bytes)
        return;
    message->complete = true;
    message_stop_arriving(engine, message);
    if (message->receiver)
        finish_with_message(engine, message->receiver, message);
}

void receive_frame(Engine *engine, ReceivedFrame *frame)
{
    if (frame->header.kind == FRAME_RTS) {
        accept_rts(engine, frame);
        return;
    }
    Message *message = (Message *)table_find(&engine->arrivals, frame->peer, frame->header.aux);
    if (message && frame->header.kind == FRAME_PIECE)
        accept_piece(engine, message, frame);
    else if (message && frame->header.kind == FRAME_GO)
        transfer_decided(engine, message, &frame->header);
    else if (message)
        cancel_arrival(engine, message, frame->header.channel);
    received_free(engine, frame);
}

/* Copies what has arrived out of the receiver's array. The rest will follow it. */
static bool save_payload(Engine *engine, Message *message)
{
    if (message->frame || message->heap || message->spill != NO_SPILL || message->is_offloaded)
        return true;
    const View *view = message->receiver->views;
    if ((message->heap = allocate_payload(message->bytes)))
        view_read(view, 0, message->received, message->heap);
    else
        message->spill = spill_from(engine, view, message->received);
    return message->heap || message->spill != NO_SPILL;
}

/* Parts the op from its message, if it has one. False if there is no room to keep the message. */
static bool put_back(Engine *engine, Op *op)
{
    Message *message = op->receive.message;
    Entry *entry = op->entry;
    if (entry) {
        posted_remove(op);
        entry_tidy(engine, entry);
    } else if (message && op->context->phase != CONTEXT_OPEN) {
        message_drop(engine, message);
    } else if (message) {
        if (!save_payload(engine, message))
            return false;
        message->receiver = NULL;
        op->receive.message = NULL;
        present(engine, message);
    }
    return true;
}

bool receive_fail(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    if (!put_back(engine, op)) {
        op->deadline = NEVER; /* late is better than lost */
        return false;
    }
    op_finish(engine, op, outcome, culprit);
    return true;
}

void receives_withdraw_unmatched(Engine *engine, Context *context)
{
    Op *op;
    LIST_EACH(op, &context->ops, Op, in_context)
        if (op->kind == OP_RECEIVE && op->entry)
            receive_fail(engine, op, OUTCOME_CLOSED, ANY_RANK);
}

/* Frees an entry that has no receives left. */
void messages_drop(Engine *engine, Entry *entry)
{
    for (Message *message; (message = unexpected_oldest(entry));)
        message_drop(engine, message);
    entry_tidy(engine, entry);
}

static Withdrawal withdraw(Engine *engine, Op *op)
{
    if (op_state(op) == STATE_LAUNCHED || (op->task && !transfer_let_go(engine, op)))
        return PAST_WITHDRAWING;
    bool is_finished = op_state(op) == STATE_FINISHED;
    if (is_finished && !op->receive.message)
        return PAST_WITHDRAWING;
    if (!put_back(engine, op))
        return NO_ROOM_FOR_MESSAGE;
    if (is_finished) {
        op->outcome = OUTCOME_WITHDRAWN;
        count_failure();
    } else {
        op_finish(engine, op, OUTCOME_WITHDRAWN, ANY_RANK);
    }
    return WITHDRAWN;
}

Withdrawal engine_withdraw(Engine *engine, Op *op)
{
    caller_enter(engine);
    Withdrawal withdrawal = withdraw(engine, op);
    helper_leave(engine);
    return withdrawal;
}

bool engine_preserve(Engine *engine, Op *op)
{
    engine_lock(engine);
    bool saved = !op->receive.message || save_payload(engine, op->receive.message);
    engine_unlock(engine);
    return saved;
}

bool engine_read(Engine *engine, Op *op, bool consumes)
{
    View *view = op->views;
    bool has_memory = true;
    engine_lock(engine);
    Message *message = op->receive.message;
    if (message && view->unsized && !view->data) {
        if (message->heap) {
            view->data = message->heap;
            view->bytes = message->bytes;
            message->heap = NULL;
        } else if ((has_memory = view_allocate(view, message->bytes))) {
            view_write(view, 0, message->bytes, message->frame->payload);
        }
    }
    if (message && has_memory && consumes)
        message_free(engine, message);
    engine_unlock(engine);
    return has_memory;
}
