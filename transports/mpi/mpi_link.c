/* MPI sends a long message only once the receiver has cleared it. On a network that is the
   bottleneck, that word queues behind the receiver's own data, and the two directions end up taking
   turns. So while frames arrive slowly, long ones leave in pieces that are short enough to need no
   clearing, after a message with their total. On a fast network that would only cost time. */
#include "mpi_link.h"

enum { FRAMES, PIECES }; /* tags */
#define PIECE_BYTES (63 * 1024) /* under Open MPI's eager limit for TCP */
#define MOST_PIECES 9
#define SLOW_NANOSECONDS_PER_BYTE 3
#define MOST_VOTES 4
#define SPARES 16
/* Smaller buffers come from malloc. It would give larger ones back to the system, and then each
   costs its page faults again. */
#define SPARE_FROM (96 * 1024)

typedef struct {
    List in_queue;
    Handle requests[1 + MOST_PIECES];
    int posted, finished;
    uint32_t bytes; /* with the header */
    bool is_large;
    _Alignas(CACHE_LINE) char padding[CACHE_LINE + 16 - HEADER_BYTES]; /* as malloc aligns arrays */
    RawHeader header;
    char payload[];
} Message;

typedef struct {
    List departing, arriving; /* each in order */
    List in_active;
    Message *reserved;
    size_t unsent_bytes;
    bool listening, sending;
    bool has_gap; /* a frame was lost, and so none may follow */
    atomic_bool failed;
} Route;

typedef struct {
    Link base;
    Mpi mpi;
    List active; /* routes with messages under way */
    List spares;
    int spare_count, size, listening_count;
    int64_t arrived_at; /* of the last long frame */
    int votes_for_pieces;
    atomic_bool has_failures;
    atomic_int error;
    Route routes[];
} MpiLink;

typedef int64_t Status[16];

static Message *message_new(MpiLink *link, size_t bytes)
{
    bool is_large = bytes >= SPARE_FROM;
    Message *message = is_large ? LIST_FIRST(&link->spares, Message, in_queue) : NULL;
    if (message) {
        list_remove(&message->in_queue);
        link->spare_count--;
    } else {
        size_t room = sizeof *message + larger(is_large ? link->base.frame_bytes : 0, bytes);
        message = must_have(aligned_alloc(CACHE_LINE, (room + CACHE_LINE - 1) & -CACHE_LINE));
    }
    memset(message->requests, 0, sizeof message->requests);
    message->posted = message->finished = 0;
    message->bytes = bytes;
    message->is_large = is_large;
    return message;
}

static void message_free(MpiLink *link, Message *message)
{
    if (message && message->is_large && link->spare_count < SPARES) {
        list_insert_before(link->spares.next, &message->in_queue); /* the warmest first */
        link->spare_count++;
    } else {
        free(message);
    }
}

static void enqueue(MpiLink *link, Route *route, List *queue, Message *message)
{
    list_append(queue, &message->in_queue);
    if (list_empty(&route->in_active))
        list_append(&link->active, &route->in_active);
    link->base.busy = true;
}

void mpi_link_fail(Link *base, int peer)
{
    MpiLink *link = (MpiLink *)base;
    link->routes[peer].failed = true;
    link->has_failures = true; /* second, or a look in between would miss it for good */
}

/* After an error MPI may go on using the queue's buffers, so they are never freed. */
static bool succeeds(MpiLink *link, Route *route, List *queue, int error)
{
    if (error)
        link->error = error;
    if (error && route) {
        list_init(queue);
        route->sending = false;
        route->has_gap |= queue == &route->arriving;
        mpi_link_fail(&link->base, route - link->routes);
    }
    return !error;
}

/* Takes the first message off a queue, if MPI is done with it. */
static Message *take_finished(MpiLink *link, Route *route, List *queue)
{
    Message *message = LIST_FIRST(queue, Message, in_queue);
    if (!message)
        return NULL;
    for (; message->finished < message->posted; message->finished++) {
        Status status;
        int finished = 0;
        int error = link->mpi.test(&message->requests[message->finished], &finished, status);
        if (!succeeds(link, route, queue, error) || !finished)
            return NULL;
    }
    list_remove(&message->in_queue);
    return message;
}

static void finish_sends(MpiLink *link, Route *route)
{
    for (Message *sent; (sent = take_finished(link, route, &route->departing));) {
        route->unsent_bytes -= sent->bytes + sizeof *sent;
        message_free(link, sent);
    }
}

static int post_pieces(const Mpi *mpi, Transfer *transfer, int peer, Message *message)
{
    int error = 0;
    for (uint32_t at = 0; at < message->bytes && !error; at += PIECE_BYTES)
        error = transfer((char *)&message->header + at, smaller(message->bytes - at, PIECE_BYTES),
                         mpi->byte, peer, PIECES, mpi->communicator,
                         &message->requests[message->posted++]);
    return error;
}

static void post(MpiLink *link, Route *route, Message *message)
{
    const Mpi *mpi = &link->mpi;
    if (!route->sending) {
        message_free(link, message);
        return;
    }
    int peer = route - link->routes;
    bool in_pieces = link->votes_for_pieces > 0 && message->bytes > PIECE_BYTES
                     && message->bytes <= MOST_PIECES * PIECE_BYTES;
    int error = mpi->isend(in_pieces ? (void *)&message->bytes : &message->header,
                           in_pieces ? sizeof message->bytes : message->bytes, mpi->byte, peer,
                           FRAMES, mpi->communicator, &message->requests[message->posted++]);
    if (in_pieces && !error)
        error = post_pieces(mpi, mpi->isend, peer, message);
    if (succeeds(link, route, &route->departing, error)) {
        route->unsent_bytes += message->bytes + sizeof *message;
        enqueue(link, route, &route->departing, message);
    }
}

static char *reserve(Link *base, int peer, size_t bytes)
{
    MpiLink *link = (MpiLink *)base;
    Route *route = &link->routes[peer];
    if (route->unsent_bytes >= 2 * base->window_bytes)
        finish_sends(link, route);
    if (route->unsent_bytes >= 2 * base->window_bytes)
        return NULL;
    message_free(link, route->reserved);
    route->reserved = message_new(link, HEADER_BYTES + bytes);
    return route->reserved->payload;
}

static void commit(Link *base, int peer, const RawHeader *header, size_t bytes)
{
    MpiLink *link = (MpiLink *)base;
    Route *route = &link->routes[peer];
    Message *message = route->reserved;
    route->reserved = NULL;
    message->header = *header;
    post(link, route, message);
}

static void stop_sending(MpiLink *link, Route *route)
{
    post(link, route, message_new(link, 0));
    route->sending = false;
}

static bool report_lost(MpiLink *link, Route *route, Frame *frame)
{
    route->listening = false;
    link->listening_count--;
    frame->peer = route - link->routes;
    return frame->lost = true;
}

static bool start_receiving(MpiLink *link)
{
    const Mpi *mpi = &link->mpi;
    Status status;
    Handle found = 0;
    int is_found = 0, peer, bytes;
    int error = mpi->improbe(mpi->any_source, FRAMES, mpi->communicator, &is_found, &found, status);
    if (!succeeds(link, NULL, NULL, error) || !is_found)
        return false;
    memcpy(&peer, (char *)status + mpi->source_offset, sizeof peer);
    mpi->get_count(status, mpi->byte, &bytes);
    Route *route = &link->routes[peer];
    uint32_t total = bytes;
    bool in_pieces = bytes == sizeof total;
    if (in_pieces) /* so short a message is here already */
        error = mpi->mrecv(&total, bytes, mpi->byte, &found, status);
    Message *message = message_new(link, total);
    if (!in_pieces)
        error = mpi->imrecv(&message->header, bytes, mpi->byte, &found,
                            &message->requests[message->posted++]);
    else if (!error)
        error = post_pieces(mpi, mpi->irecv, peer, message);
    if (succeeds(link, route, &route->arriving, error) && route->listening && !route->has_gap)
        enqueue(link, route, &route->arriving, message);
    return true;
}

static void vote(MpiLink *link, size_t bytes)
{
    int64_t now = clock_now();
    bool is_slow = now - link->arrived_at > (int64_t)bytes * SLOW_NANOSECONDS_PER_BYTE;
    int votes = link->votes_for_pieces + (is_slow ? 1 : -1);
    link->votes_for_pieces = larger(-MOST_VOTES, smaller(votes, MOST_VOTES));
    link->arrived_at = now;
}

static bool take_arrival(MpiLink *link, Frame *frame)
{
    Route *route;
    LIST_EACH(route, &link->active, Route, in_active) {
        Message *message = take_finished(link, route, &route->arriving);
        if (!message)
            continue;
        if (message->bytes == 0) {
            message_free(link, message);
            stop_sending(link, route); /* it is waiting to free its communicator */
            return report_lost(link, route, frame);
        }
        if (message->bytes > PIECE_BYTES)
            vote(link, message->bytes);
        frame->header = message->header;
        frame->peer = route - link->routes;
        frame->lost = false;
        frame->bytes = message->bytes - HEADER_BYTES;
        frame->payload = message->payload;
        frame->token = (uintptr_t)message;
        return true;
    }
    return false;
}

static bool report_failure(MpiLink *link, Frame *frame)
{
    link->has_failures = false;
    for (Route *route = link->routes; route < link->routes + link->size; route++)
        if (route->failed) {
            list_init(&route->departing);
            list_init(&route->arriving);
            route->sending = false;
            if (route->listening) {
                link->has_failures = true;
                return report_lost(link, route, frame);
            }
        }
    return false;
}

static bool receive(Link *base, Frame *frame)
{
    MpiLink *link = (MpiLink *)base;
    do {
        if (take_arrival(link, frame))
            return true;
    } while (start_receiving(link));

    Route *route;
    LIST_EACH(route, &link->active, Route, in_active) {
        finish_sends(link, route);
        if (list_empty(&route->departing) && list_empty(&route->arriving))
            list_remove(&route->in_active);
    }
    base->busy = !list_empty(&link->active);
    return link->has_failures && report_failure(link, frame);
}

static void release(Link *base, int peer, uintptr_t token)
{
    message_free((MpiLink *)base, (Message *)token);
}

static bool crowded(Link *base, int peer) { return false; }

static void do_nothing(Link *base) {}

Link *mpi_link_new(const Mpi *mpi, int size, size_t frame_bytes, size_t window_bytes)
{
    MpiLink *link = allocate_zeroed(sizeof *link + size * sizeof(Route));
    link->base = (Link){reserve, commit, receive, release, crowded, do_nothing, do_nothing,
                        do_nothing, .descriptor = -1, .frame_bytes = frame_bytes,
                        .window_bytes = window_bytes, .needs_polling = true};
    link->mpi = *mpi;
    link->size = size;
    list_init(&link->active);
    list_init(&link->spares);
    for (Route *route = link->routes; route < link->routes + size; route++) {
        list_init(&route->departing);
        list_init(&route->arriving);
        list_init(&route->in_active);
    }
    return &link->base;
}

void mpi_link_add_peer(Link *base, int peer)
{
    MpiLink *link = (MpiLink *)base;
    link->routes[peer].listening = link->routes[peer].sending = true;
    link->listening_count++;
}

int mpi_link_take_error(Link *base) { return atomic_exchange(&((MpiLink *)base)->error, 0); }

void mpi_link_close(Link *base)
{
    MpiLink *link = (MpiLink *)base;
    for (Route *route = link->routes; route < link->routes + link->size; route++)
        stop_sending(link, route);
}

bool mpi_link_drain(Link *base)
{
    Frame frame;
    int taken = 0;
    for (int misses = 0; misses < 2 && taken < 64;) /* a probe looks first, and then progresses */
        if (!receive(base, &frame)) {
            misses++;
        } else {
            taken++;
            if (!frame.lost)
                release(base, frame.peer, frame.token);
        }
    return taken > 0;
}

bool mpi_link_is_done(const Link *base)
{
    return !base->busy && ((const MpiLink *)base)->listening_count == 0;
}

void mpi_link_free(Link *base)
{
    MpiLink *link = (MpiLink *)base;
    Message *message;
    LIST_EACH(message, &link->spares, Message, in_queue)
        free(message);
    for (int peer = 0; peer < link->size; peer++)
        free(link->routes[peer].reserved);
    free(link);
}
