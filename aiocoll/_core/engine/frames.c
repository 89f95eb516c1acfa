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

void frame_commit(Engine *engine, int rank, const Header *header, int64_t bytes)
{
    Link *link = engine->peers[rank].link;
    link->commit(link, rank, &header->raw, bytes);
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

static void give_back(Engine *engine, Parcel *parcel)
{
    Link *link = engine->peers[parcel->peer].link;
    link->release(link, parcel->peer, parcel->token);
    list_remove(&parcel->in_borrowed);
    parcel->token = 0;
}

static void move_to_heap(Engine *engine, Parcel *parcel)
{
    parcel->payload = memcpy(allocate(parcel->bytes), parcel->payload, parcel->bytes);
    parcel->on_heap = true;
    give_back(engine, parcel);
}

void parcel_free(Engine *engine, Parcel *parcel)
{
    if (parcel->token)
        give_back(engine, parcel);
    if (parcel->on_heap)
        free((char *)parcel->payload);
    list_remove(&parcel->in_queue);
    keep_spare(&engine->spare_parcel, parcel);
}

void parcels_free(Engine *engine, List *parcels)
{
    Parcel *parcel;
    LIST_EACH(parcel, parcels, Parcel, in_queue)
        parcel_free(engine, parcel);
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
    Parcel *parcel;
    LIST_EACH(parcel, &peer->borrowed, Parcel, in_borrowed)
        move_to_heap(engine, parcel);
    Op *op;
    LIST_EACH(op, &peer->blocked, Op, in_queue)
        op_schedule(engine, op);
    list_remove(&peer->in_congested);
    free(peer->assembly);
    peer->assembly = NULL;
}

/* Adds a fragment, or the frame that ends them, to the peer's assembly. True at the end. */
static bool assemble(Engine *engine, Peer *peer, Parcel *parcel)
{
    if (!peer->assembly) {
        peer->assembly = allocate(parcel->header.digest);
        peer->assembled = 0;
    }
    memcpy(peer->assembly + peer->assembled, parcel->payload, parcel->bytes);
    peer->assembled += parcel->bytes;
    if (parcel->header.kind == FRAME_FRAGMENT) {
        parcel_free(engine, parcel);
        return false;
    }
    if (parcel->token)
        give_back(engine, parcel);
    parcel->payload = peer->assembly;
    parcel->bytes = peer->assembled;
    parcel->on_heap = true;
    peer->assembly = NULL;
    return true;
}

static void dispatch(Engine *engine, Parcel *parcel)
{
    switch ((FrameKind)parcel->header.kind) {
    case FRAME_OPEN:
    case FRAME_FAIL:
    case FRAME_CHUNK:
    case FRAME_ACK: collective_frame(engine, parcel); break;
    case FRAME_OFFER:
    case FRAME_PIECE:
    case FRAME_RETRACT: receive_frame(engine, parcel); break;
    case FRAME_ACCEPT:
    case FRAME_CREDIT: send_frame(engine, parcel); break;
    case FRAME_LEAVING:
    case FRAME_GOODBYE: context_frame(engine, parcel); break;
    case FRAME_NOTICE:
        list_append(&engine->notices, &parcel->in_queue);
        mailbox_ring(engine->service);
        break;
    case FRAME_FRAGMENT: break; /* assembled before it gets here */
    }
}

static void accept_frame(Engine *engine, Link *link, const Frame *frame)
{
    Peer *peer = &engine->peers[frame->peer];
    if (peer->lost) {
        if (!frame->lost && frame->token)
            link->release(link, frame->peer, frame->token);
        return;
    }
    if (frame->lost) {
        frames_forget_peer(engine, frame->peer);
        contexts_lose_peer(engine, frame->peer);
        mailbox_ring(engine->service);
        return;
    }

    Parcel *parcel = take_spare(&engine->spare_parcel, sizeof *parcel);
    parcel->header.raw = frame->header;
    parcel->peer = frame->peer;
    parcel->bytes = frame->bytes;
    parcel->token = frame->token;
    parcel->on_heap = false;
    list_init(&parcel->in_queue);
    if (frame->token) {
        parcel->payload = frame->payload;
        list_append(&peer->borrowed, &parcel->in_borrowed);
    } else {
        parcel->payload = memcpy(parcel->small, frame->small, SMALL_PAYLOAD);
    }

    bool in_pieces = peer->assembly || parcel->header.kind == FRAME_FRAGMENT;
    if (!in_pieces || assemble(engine, peer, parcel))
        dispatch(engine, parcel);
    /* A link is always drained, so nothing that waits here can hold up what comes behind it. */
    while (!list_empty(&peer->borrowed) && link->crowded(link, frame->peer))
        move_to_heap(engine, CONTAINER(peer->borrowed.next, Parcel, in_borrowed));
}

/* Stops early once `awaited` is finished: its caller is in a hurry. */
bool frames_receive_from(Engine *engine, Link *link, const Op *awaited)
{
    Frame frame;
    int taken = 0;
    while (taken < FRAMES_PER_PASS && link->receive(link, &frame)) {
        accept_frame(engine, link, &frame);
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

void engine_notify(Engine *engine, int peer, const char *payload, size_t bytes)
{
    caller_enter(engine);
    memcpy(frame_begin(engine, peer, bytes), payload, bytes);
    frame_end(engine, peer, &(Header){.kind = FRAME_NOTICE}, bytes);
    caller_leave(engine);
}

char *engine_next_notice(Engine *engine, int *peer, size_t *bytes)
{
    char *payload = NULL;
    engine_lock(engine);
    Parcel *parcel = LIST_FIRST(&engine->notices, Parcel, in_queue);
    if (parcel) {
        *peer = parcel->peer;
        *bytes = parcel->bytes;
        payload = memcpy(allocate(parcel->bytes), parcel->payload, parcel->bytes);
        parcel_free(engine, parcel);
    }
    engine_unlock(engine);
    return payload;
}
