/* Frames in and out: queues before full links, fragments, and borrowed payloads. */
#include "internal.h"
#include "queue_link.h"

#define FRAMES_PER_PASS 8

typedef struct Queued {
    List in_outbox;
    Header header;
    int64_t bytes, sent;
    char payload[];
} Queued;

static void mark_congested(Engine *engine, Peer *peer)
{
    if (list_empty(&peer->in_congested))
        list_append(&engine->congested, &peer->in_congested);
}

/* Sends as much of the outbox as fits, cutting long payloads into fragments. */
static bool flush_outbox(Engine *engine, int rank)
{
    Peer *peer = &engine->peers[rank];
    Link *link = peer->link;
    bool moved = false;
    for (Queued *queued; (queued = LIST_FIRST(&peer->outbox, Queued, in_outbox)); moved = true) {
        int64_t left = queued->bytes - queued->sent, bytes = smaller(left, link->frame_bytes);
        char *room = link->reserve(link, rank, bytes);
        if (!room)
            break;
        copy_bytes(room, queued->payload + queued->sent, bytes);
        queued->sent += bytes;
        Header fragment = {.kind = FRAME_FRAGMENT, .digest = queued->bytes};
        link->commit(link, rank, bytes < left ? &fragment.raw : &queued->header.raw, bytes);
        if (bytes == left) {
            list_remove(&queued->in_outbox);
            free(queued);
        }
    }
    return moved;
}

char *frame_begin(Engine *engine, int rank, int64_t bytes)
{
    Peer *peer = &engine->peers[rank];
    if (!peer->lost && list_empty(&peer->outbox) && bytes <= (int64_t)peer->link->frame_bytes) {
        char *room = peer->link->reserve(peer->link, rank, bytes);
        if (room)
            return room;
    }
    peer->writing = allocate(sizeof(Queued) + bytes);
    return peer->writing->payload;
}

void frame_end(Engine *engine, int rank, const Header *header, int64_t bytes)
{
    Peer *peer = &engine->peers[rank];
    Queued *queued = peer->writing;
    if (!queued) {
        frame_commit(engine, rank, header, bytes);
        return;
    }
    peer->writing = NULL;
    if (peer->lost) {
        free(queued);
        return;
    }
    peer->traffic.sent++;
    queued->header = *header;
    queued->bytes = bytes;
    queued->sent = 0;
    list_append(&peer->outbox, &queued->in_outbox);
    flush_outbox(engine, rank);
    if (!list_empty(&peer->outbox))
        mark_congested(engine, peer);
}

void frame_send(Engine *engine, int rank, const Header *header)
{
    frame_begin(engine, rank, 0);
    frame_end(engine, rank, header, 0);
}

char *frame_reserve(Engine *engine, int rank, int64_t bytes, Op *op)
{
    Peer *peer = &engine->peers[rank];
    char *room = list_empty(&peer->outbox) ? peer->link->reserve(peer->link, rank, bytes) : NULL;
    if (!room && list_empty(&op->in_queue)) {
        list_append(&peer->blocked, &op->in_queue);
        mark_congested(engine, peer);
    }
    return room;
}

/* If all members said goodbye to all, closing would connect every pair. A rank that needs this one
   connects, and so hears it. Only a failure is told at once, since its reason is wanted. */
static inline bool can_wait_for_connection(const Header *header)
{
    return (header->kind == FRAME_GOODBYE || header->kind == FRAME_LEAVING)
           && header->channel < FAILED;
}

void frame_commit(Engine *engine, int rank, const Header *header, int64_t bytes)
{
    Peer *peer = &engine->peers[rank];
    peer->traffic.sent++;
    if (peer->network && can_wait_for_connection(header))
        peer->network->send(peer->link, rank, &header->raw, NULL, 0, SEND_IF_CONNECTED);
    else
        peer->link->commit(peer->link, rank, &header->raw, bytes);
}

void frame_commit_from(Engine *engine, int rank, const Header *header, const char *payload,
                       int64_t bytes, bool is_last)
{
    Peer *peer = &engine->peers[rank];
    peer->traffic.sent++;
    peer->network->send(peer->link, rank, &header->raw, payload, bytes,
                        is_last ? SEND_NOW : SEND_WITH_NEXT);
}

char *frame_place(void *argument, int rank, const RawHeader *raw, size_t bytes)
{
    Engine *engine = argument;
    Header header = {.raw = *raw};
    if (header.kind != FRAME_CHUNK || header.flags || engine->peers[rank].lost
        || engine->peers[rank].assembly)
        return NULL;
    Entry *entry = entry_find(engine, header.context, header.key);
    Op *op = entry ? LIST_FIRST(&entry->ops, Op, in_entry) : NULL;
    if (!op || op->collective.phase != PHASE_DATA || op->clock != header.clock)
        return NULL;
    return run_place(op, op->context->member_of[rank], header.channel, bytes);
}

/* Retries whatever found a link full. */
bool frames_relieve(Engine *engine)
{
    bool moved = false;
    Peer *peer;
    LIST_EACH(peer, &engine->congested, Peer, in_congested) {
        int rank = peer - engine->peers;
        moved |= flush_outbox(engine, rank);
        if (!list_empty(&peer->outbox))
            continue;
        Op *op = LIST_FIRST(&peer->blocked, Op, in_queue);
        if (!op) {
            list_remove(&peer->in_congested);
        } else if (peer->link->reserve(peer->link, rank, engine->settings.chunk_bytes)) {
            op_schedule(engine, op);
            moved = true;
        }
    }
    return moved;
}

bool engine_has_unsent(Engine *engine)
{
    engine_lock(engine);
    bool has_unsent = (engine->polled && engine->polled->busy)
                      || (engine->network && engine->network->has_unsent(engine->network->link));
    Peer *peer;
    LIST_EACH(peer, &engine->congested, Peer, in_congested)
        has_unsent |= !list_empty(&peer->outbox);
    engine_unlock(engine);
    return has_unsent;
}

static void give_back(Engine *engine, ReceivedFrame *frame)
{
    Link *link = engine->peers[frame->peer].link;
    link->release(link, frame->peer, frame->token);
    list_remove(&frame->in_borrowed);
    frame->token = 0;
}

static void move_to_heap(Engine *engine, ReceivedFrame *frame)
{
    frame->payload = memcpy(allocate(frame->bytes), frame->payload, frame->bytes);
    frame->on_heap = true;
    give_back(engine, frame);
}

void received_free(Engine *engine, ReceivedFrame *frame)
{
    if (frame->token)
        give_back(engine, frame);
    if (frame->on_heap)
        free((char *)frame->payload);
    list_remove(&frame->in_queue);
    keep_spare(&engine->spare_frame, frame);
}

void received_free_all(Engine *engine, List *frames)
{
    ReceivedFrame *frame;
    LIST_EACH(frame, frames, ReceivedFrame, in_queue)
        received_free(engine, frame);
}

/* After this the peer's link is not touched again. */
void frames_forget_peer(Engine *engine, int rank)
{
    Peer *peer = &engine->peers[rank];
    peer->lost = true;
    Queued *queued;
    LIST_EACH(queued, &peer->outbox, Queued, in_outbox)
        free(queued);
    list_init(&peer->outbox);
    ReceivedFrame *frame;
    LIST_EACH(frame, &peer->borrowed, ReceivedFrame, in_borrowed)
        move_to_heap(engine, frame);
    Op *op;
    LIST_EACH(op, &peer->blocked, Op, in_queue)
        op_schedule(engine, op);
    list_remove(&peer->in_congested);
    free(peer->assembly);
    peer->assembly = NULL;
}

/* Adds a fragment, or the frame that ends them, to the peer's assembly. True at the end. */
static bool assemble(Engine *engine, Peer *peer, ReceivedFrame *frame)
{
    if (!peer->assembly) {
        peer->assembly = allocate(peer->assembly_bytes = frame->header.digest);
        peer->assembled = 0;
    }
    memcpy(peer->assembly + peer->assembled, frame->payload, frame->bytes);
    peer->assembled += frame->bytes;
    if (frame->header.kind == FRAME_FRAGMENT) {
        received_free(engine, frame);
        return false;
    }
    if (frame->token)
        give_back(engine, frame);
    frame->payload = peer->assembly;
    frame->bytes = peer->assembled;
    frame->on_heap = true;
    peer->assembly = NULL;
    return true;
}

static void notice_frame(Engine *engine, ReceivedFrame *frame)
{
    if (frame->header.flags) {
        notice_send(engine, frame->peer, frame->payload, frame->bytes, false);
        received_free(engine, frame);
    } else {
        list_append(&engine->notices, &frame->in_queue);
        mailbox_ring(engine->service);
    }
}

static void dispatch(Engine *engine, ReceivedFrame *frame)
{
    engine->peers[frame->peer].traffic.received += frame->header.kind != FRAME_NOTICE;
    switch ((FrameKind)frame->header.kind) {
    case FRAME_HANDSHAKE:
    case FRAME_FAIL:
    case FRAME_CHUNK:
    case FRAME_ORDER:
    case FRAME_ACK: collective_frame(engine, frame); break;
    case FRAME_RTS:
    case FRAME_GO:
    case FRAME_PIECE:
    case FRAME_RETRACT: receive_frame(engine, frame); break;
    case FRAME_CTS:
    case FRAME_CREDIT: send_frame(engine, frame); break;
    case FRAME_LEAVING:
    case FRAME_GOODBYE: context_frame(engine, frame); break;
    case FRAME_BREAK: break_frame(engine, frame); break;
    case FRAME_NOTICE: notice_frame(engine, frame); break;
    case FRAME_FRAGMENT: break; /* assembled before it gets here */
    }
}

static void accept_frame(Engine *engine, Link *link, const Frame *raw)
{
    Peer *peer = &engine->peers[raw->peer];
    bool is_damaged = peer->network && !peer->lost && !raw->lost
                      && !is_well_formed(engine, raw->peer, &(Header){.raw = raw->header},
                                         raw->bytes);
    if (is_damaged)
        peer->network->drop(link, raw->peer);
    if ((peer->lost && !(raw->lost && peer->has_left)) || is_damaged) {
        if (!raw->lost && raw->token)
            link->release(link, raw->peer, raw->token);
        return;
    }
    if (raw->lost) {
        peer->has_left = raw->has_left;
        frames_forget_peer(engine, raw->peer);
        contexts_lose_peer(engine, raw->peer);
        mailbox_ring(engine->service);
        return;
    }

    ReceivedFrame *frame = take_spare(&engine->spare_frame, sizeof *frame);
    frame->header.raw = raw->header;
    frame->peer = raw->peer;
    frame->bytes = raw->bytes;
    frame->token = raw->token;
    frame->on_heap = false;
    list_init(&frame->in_queue);
    if (raw->token) {
        frame->payload = raw->payload;
        list_append(&peer->borrowed, &frame->in_borrowed);
    } else if (raw->is_placed) {
        frame->payload = raw->payload;
    } else {
        frame->payload = memcpy(frame->small, raw->small, SMALL_PAYLOAD);
    }

    bool in_pieces = peer->assembly || frame->header.kind == FRAME_FRAGMENT;
    if (!in_pieces || assemble(engine, peer, frame))
        dispatch(engine, frame);
    /* A link is always drained, so nothing that waits here can hold up what comes behind it. */
    while (!list_empty(&peer->borrowed) && link->crowded(link, raw->peer))
        move_to_heap(engine, CONTAINER(peer->borrowed.next, ReceivedFrame, in_borrowed));
}

/* Stops early once `awaited` is finished: its caller is in a hurry. */
bool frames_receive_from(Engine *engine, Link *link, const Op *awaited)
{
    Frame raw;
    int taken = 0;
    while (taken < FRAMES_PER_PASS) {
        raw.has_left = raw.is_placed = false;
        if (!link->receive(link, &raw))
            break;
        accept_frame(engine, link, &raw);
        taken++;
        if (awaited && op_state(awaited) == STATE_FINISHED)
            break;
    }
    return taken > 0;
}

bool frames_receive(Engine *engine, const Op *awaited)
{
    bool moved = false;
    for (int i = 0; i < engine->link_count; i++) {
        if (engine->links[i] != queue_link_base(engine->loopback)
            || queue_link_has_incoming(engine->loopback))
            moved |= frames_receive_from(engine, engine->links[i], awaited);
        if (moved && awaited && op_state(awaited) == STATE_FINISHED)
            break;
    }
    return moved;
}

/* The bound is for a peer that sends on. */
void frames_catch_up(Engine *engine)
{
    for (int pass = 0; pass < 64 && frames_receive(engine, NULL); pass++) {}
}

void notice_send(Engine *engine, int peer, const char *payload, size_t bytes, bool is_echoed)
{
    memcpy(frame_begin(engine, peer, bytes), payload, bytes);
    frame_end(engine, peer, &(Header){.kind = FRAME_NOTICE, .flags = is_echoed}, bytes);
    engine->peers[peer].traffic.sent--;
}

void engine_notify(Engine *engine, int peer, const char *payload, size_t bytes, bool is_echoed)
{
    caller_enter(engine);
    notice_send(engine, peer, payload, bytes, is_echoed);
    caller_leave(engine);
}

char *engine_next_notice(Engine *engine, int *peer, size_t *bytes)
{
    char *payload = NULL;
    engine_lock(engine);
    ReceivedFrame *frame = LIST_FIRST(&engine->notices, ReceivedFrame, in_queue);
    if (frame) {
        *peer = frame->peer;
        *bytes = frame->bytes;
        payload = memcpy(allocate(frame->bytes), frame->payload, frame->bytes);
        received_free(engine, frame);
    }
    engine_unlock(engine);
    return payload;
}
