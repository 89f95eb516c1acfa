/* Sends. A small one is eager: it travels with its RTS, against credit. Any other stays in
   its arrays until the receiver answers the RTS with a CTS. */
#include "spill.h"
#include "task.h"

/* Counts bookkeeping too, so that empty messages are not free. */
int64_t eager_cost(int64_t bytes) { return bytes + 256; }

static void read_next(Op *op, char *to, int64_t bytes)
{
    view_read(op->views, op->send.sent, bytes, to);
    op->send.sent += bytes;
}

static Header transfer_header(const Op *op, FrameKind kind)
{
    return (Header){.kind = kind, .aux = op->send.by_id.key, .context = op->context->node.key};
}

/* Its payload is `bytes` of the data, and then the note. */
static void send_rts(Engine *engine, Op *op, const Header *rts, int64_t bytes)
{
    int rank = op->context->members[op->peer];
    char *payload = frame_begin(engine, rank, bytes + op->note_bytes);
    read_next(op, payload, bytes);
    if (op->note_bytes)
        memcpy(payload + bytes, op->note, op->note_bytes);
    frame_end(engine, rank, rts, bytes + op->note_bytes);
}

void send_start(Engine *engine, Op *op)
{
    if (presence_of(op->context, op->peer) != PRESENT) {
        op_finish(engine, op, OUTCOME_PEER_GONE, op->peer);
        return;
    }
    int rank = op->context->members[op->peer];
    Peer *peer = &engine->peers[rank];
    int64_t bytes = op->views->bytes;
    op->send.sent = 0;
    op->send.spill = NO_SPILL;

    Header rts = {.kind = FRAME_RTS, .context = op->context->node.key, .key = op->key,
                    .digest = op->dtype, .clock = bytes, .channel = op->note_bytes};
    rts.flags = (op->is_array ? MESSAGE_ARRAY : 0) | (op->is_own ? MESSAGE_OWN : 0);
    if (op->task && op->task->route == ROUTE_MESSAGE)
        rts.flags |= MESSAGE_OFFLOADED | (task_is_paired(op->task) ? MESSAGE_PAIRED : 0);
    int64_t cost = eager_cost(bytes + op->note_bytes);
    if (bytes <= engine->settings.eager_bytes && cost <= peer->credit && !op->task) {
        peer->credit -= cost;
        rts.flags |= MESSAGE_EAGER;
        send_rts(engine, op, &rts, bytes);
        op_matched(engine, op);
        op_finish(engine, op, OUTCOME_SUCCESS, ANY_RANK);
        return;
    }
    do
        rts.aux = ++engine->last_send_id;
    while (table_find(&engine->sends, 0, rts.aux));
    table_insert(&engine->sends, &op->send.by_id, 0, rts.aux);
    send_rts(engine, op, &rts, 0);
}

static void end_send(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    table_remove(&engine->sends, &op->send.by_id);
    spill_close(&op->send.spill);
    op_finish(engine, op, outcome, culprit);
}

void send_fail(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    if (outcome != OUTCOME_CLOSED) { /* a goodbye says as much */
        Header header = transfer_header(op, FRAME_RETRACT);
        header.channel = outcome;
        frame_send(engine, op->context->members[op->peer], &header);
    }
    end_send(engine, op, outcome, culprit);
}

void send_resume(Engine *engine, Op *op)
{
    op_moving(engine, op, true);
    op_schedule(engine, op);
}

void send_advance(Engine *engine, Op *op)
{
    int rank = op->context->members[op->peer];
    const Peer *peer = &engine->peers[rank];
    int64_t most = peer->network ? (int64_t)peer->link->frame_bytes : engine->settings.chunk_bytes;
    int64_t bytes = smaller(op->views->bytes - op->send.sent,
                            even_chunk_bytes(op->views->bytes, most));
    char *room = frame_reserve(engine, rank, bytes, op);
    if (!room)
        return;
    if (op->send.spill != NO_SPILL) {
        if (!spill_read(op->send.spill, op->send.sent, bytes, room)) {
            send_fail(engine, op, OUTCOME_NO_MEMORY, op->context->rank);
            return;
        }
        op->send.sent += bytes;
    } else if (peer->network && !op->views->scattered) {
        room = op->views->data + op->send.sent;
        op->send.sent += bytes;
    } else if (peer->link->room_is_cold && !op->views->scattered) {
        copy_past_cache(room, op->views->data + op->send.sent, bytes);
        op->send.sent += bytes;
    } else {
        read_next(op, room, bytes);
    }
    Header header = transfer_header(op, FRAME_PIECE);
    if (peer->network)
        frame_commit_from(engine, rank, &header, room, bytes, op->send.sent == op->views->bytes);
    else
        frame_commit(engine, rank, &header, bytes);
    if (op->send.sent == op->views->bytes)
        end_send(engine, op, OUTCOME_SUCCESS, ANY_RANK);
    else
        op_schedule(engine, op);
}

void send_frame(Engine *engine, ReceivedFrame *frame)
{
    if (frame->header.kind == FRAME_CREDIT) {
        engine->peers[frame->peer].credit += frame->header.digest;
    } else {
        TableNode *node = table_find(&engine->sends, 0, frame->header.aux);
        if (node) { /* or else it has timed out */
            Op *op = CONTAINER(node, Op, send.by_id);
            op_matched(engine, op);
            if (op->task)
                transfer_cleared(engine, op, frame);
            else
                send_resume(engine, op);
        }
    }
    received_free(engine, frame);
}

/* A leaving rank finishes the transfers that it has accepted, and accepts no more. */
void sends_review(Engine *engine, Context *context)
{
    Op *op;
    LIST_EACH(op, &context->ops, Op, in_context) {
        if (op->kind != OP_SEND || op->is_deadlocked || (op->task && task_is_committed(op->task)))
            continue;
        Presence presence = presence_of(context, op->peer);
        if (presence >= LEFT || (presence == LEAVING && op_state(op) == STATE_PENDING))
            end_send(engine, op, OUTCOME_PEER_GONE, op->peer);
    }
}

static bool copy_array(Engine *engine, Op *op)
{
    View copy;
    view_init_dense(&copy, NULL, 0, 1);
    if (!view_allocate(&copy, op->views->bytes))
        return (op->send.spill = spill_from(engine, op->views, op->views->bytes)) != NO_SPILL;
    copy.unsized = true;
    view_read(op->views, 0, copy.bytes, copy.data);
    view_clear(op->views);
    *op->views = copy;
    return true;
}

bool engine_detach(Engine *engine, Op *op)
{
    caller_enter(engine);
    bool reads_array = op_state(op) < STATE_DIAGNOSING && !op->views->unsized
                       && op->send.spill == NO_SPILL;
    bool goes_on = !reads_array || copy_array(engine, op);
    if (!goes_on)
        send_fail(engine, op, OUTCOME_NO_MEMORY, op->context->rank);
    caller_leave(engine);
    return goes_on;
}
