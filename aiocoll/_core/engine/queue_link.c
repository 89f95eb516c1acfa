#include "queue_link.h"

struct QueueLink {
    Link base;
    Mailbox *pump;
    List outgoing, incoming;
    atomic_int outgoing_count;
    atomic_bool was_full;
    int size;
    struct Route {
        QueuedFrame *reserved;
        _Atomic int64_t unsent_bytes;
    } routes[];
};

static inline int64_t weight(size_t payload_bytes) { return payload_bytes + 256; }

/* malloc gives large frames back to the system, and then each costs its page faults again. */
#define SPARE_FRAMES 16
#define SPARE_FROM (64 * 1024)
#define SPARE_BYTES (512 * 1024)
static _Atomic(QueuedFrame *) spare_frames[SPARE_FRAMES];

static inline bool is_spare_size(size_t bytes)
{
    return bytes >= SPARE_FROM && bytes <= SPARE_BYTES;
}

QueuedFrame *queued_frame_new(size_t payload_bytes)
{
    QueuedFrame *frame = NULL;
    for (int i = 0; is_spare_size(payload_bytes) && !frame && i < SPARE_FRAMES; i++)
        frame = atomic_exchange(&spare_frames[i], NULL);
    if (!frame)
        frame = allocate(sizeof *frame
                         + (is_spare_size(payload_bytes) ? SPARE_BYTES : payload_bytes));
    frame->lost = false;
    frame->bytes = payload_bytes;
    return frame;
}

void queued_frame_free(QueuedFrame *frame)
{
    bool reusable = frame && is_spare_size(frame->bytes);
    for (int i = 0; reusable && frame && i < SPARE_FRAMES; i++)
        frame = atomic_exchange(&spare_frames[i], frame);
    free(frame);
}

static char *reserve(Link *base, int peer, size_t bytes)
{
    struct Route *route = &((QueueLink *)base)->routes[peer];
    if (route->unsent_bytes >= 2 * (int64_t)base->window_bytes) {
        ((QueueLink *)base)->was_full = true;
        return NULL;
    }
    if (!route->reserved || route->reserved->bytes != bytes) {
        queued_frame_free(route->reserved);
        route->reserved = queued_frame_new(bytes);
    }
    return route->reserved->payload;
}

static void commit(Link *base, int peer, const RawHeader *header, size_t bytes)
{
    QueueLink *link = (QueueLink *)base;
    QueuedFrame *frame = link->routes[peer].reserved;
    link->routes[peer].reserved = NULL;
    frame->peer = peer;
    frame->header = *header;
    link->routes[peer].unsent_bytes += weight(bytes);
    list_append(link->pump ? &link->outgoing : &link->incoming, &frame->in_queue);
    if (link->pump)
        link->outgoing_count++;
}

static bool receive(Link *base, Frame *received)
{
    QueueLink *link = (QueueLink *)base;
    QueuedFrame *frame = LIST_FIRST(&link->incoming, QueuedFrame, in_queue);
    if (!frame)
        return false;
    list_remove(&frame->in_queue);
    if (!link->pump)
        link->routes[frame->peer].unsent_bytes -= weight(frame->bytes);
    received->peer = frame->peer;
    received->lost = frame->lost;
    if (frame->lost) {
        queued_frame_free(frame);
        return true;
    }
    received->header = frame->header;
    received->bytes = frame->bytes;
    received->payload = frame->payload;
    received->token = (uintptr_t)frame;
    return true;
}

static void release(Link *base, int peer, uintptr_t token)
{
    queued_frame_free((QueuedFrame *)token);
}

static bool crowded(Link *base, int peer) { return false; }

static void do_nothing(Link *base) {}

static void flush(Link *base)
{
    QueueLink *link = (QueueLink *)base;
    if (queue_link_has_outgoing(link))
        mailbox_ring(link->pump);
}

QueueLink *queue_link_new(int size, size_t frame_bytes, size_t window_bytes, Mailbox *pump)
{
    QueueLink *link = allocate_zeroed(sizeof *link + size * sizeof(struct Route));
    link->base = (Link){reserve, commit, receive, release, crowded, do_nothing, do_nothing, flush,
                        .descriptor = -1, .frame_bytes = frame_bytes, .window_bytes = window_bytes};
    link->pump = pump;
    link->size = size;
    list_init(&link->outgoing);
    list_init(&link->incoming);
    return link;
}

void queue_link_free(QueueLink *link)
{
    QueuedFrame *frame;
    LIST_EACH(frame, &link->outgoing, QueuedFrame, in_queue)
        queued_frame_free(frame);
    LIST_EACH(frame, &link->incoming, QueuedFrame, in_queue)
        queued_frame_free(frame);
    for (int peer = 0; peer < link->size; peer++)
        queued_frame_free(link->routes[peer].reserved);
    free(link);
}

Link *queue_link_base(QueueLink *link) { return &link->base; }

bool queue_link_has_outgoing(QueueLink *link) { return link->outgoing_count > 0; }

bool queue_link_was_full(QueueLink *link)
{
    return link->was_full && atomic_exchange(&link->was_full, false);
}

bool queue_link_has_incoming(const QueueLink *link) { return !list_empty(&link->incoming); }

QueuedFrame *queue_link_take(QueueLink *link)
{
    QueuedFrame *frame = LIST_FIRST(&link->outgoing, QueuedFrame, in_queue);
    if (frame) {
        list_remove(&frame->in_queue);
        link->outgoing_count--;
    }
    return frame;
}

void queue_link_sent(QueueLink *link, QueuedFrame *frame)
{
    link->routes[frame->peer].unsent_bytes -= weight(frame->bytes);
    queued_frame_free(frame);
}

void queue_link_deliver(QueueLink *link, QueuedFrame *frame)
{
    list_append(&link->incoming, &frame->in_queue);
}
