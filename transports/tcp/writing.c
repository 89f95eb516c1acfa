/* Frames out. One goes straight from the sender's array into the socket, and only what the socket
   does not take is copied. So the link never points into an array after a call. */
#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "route.h"

#define MOST_UNCONNECTED (16 * 1024) /* beyond it even goodbyes are worth a connection */
/* Where shared memory makes a plan's chunks short, several share a system call. */
#define HELD_BELOW (64 * 1024)
#define MOST_HELD (256 * 1024)
#define MOST_PIECES 64

static void set_owed(TcpLink *link, Route *route, bool is_owed)
{
    link->owed_count += is_owed - route->is_owed;
    route->is_owed = is_owed;
}

static void set_full(TcpLink *link, Route *route, bool is_full)
{
    if (route->is_full != is_full) {
        route->is_full = is_full;
        route_watch(link, route, EPOLL_CTL_MOD);
    }
}

void route_drop_output(TcpLink *link, Route *route)
{
    Buffer *buffer;
    LIST_EACH(buffer, &route->departing, Buffer, in_queue)
        buffer_free(link, buffer);
    list_init(&route->departing);
    list_remove(&route->in_held);
    route->unsent_bytes = 0;
    route->is_broken = true;
    set_owed(link, route, false);
}

/* How much the socket took. */
static size_t write_pieces(TcpLink *link, Route *route, struct iovec *pieces, int count)
{
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count};
    int flags = MSG_NOSIGNAL | MSG_DONTWAIT;
    ssize_t sent = count == 1 ? send(route->socket, pieces->iov_base, pieces->iov_len, flags)
                              : sendmsg(route->socket, &message, flags);
    if (sent < 0 && errno != EAGAIN && errno != EINTR && errno != ENOBUFS && errno != ENOMEM)
        route_drop_output(link, route); /* reading will come to the end */
    return larger(sent, 0);
}

void route_write(TcpLink *link, Route *route)
{
    bool is_full = false;
    list_remove(&route->in_held);
    while (!is_full && !list_empty(&route->departing)) {
        struct iovec pieces[MOST_PIECES];
        size_t offered = 0;
        int count = 0;
        Buffer *buffer;
        LIST_EACH(buffer, &route->departing, Buffer, in_queue) {
            pieces[count] = (struct iovec){(char *)&buffer->prefix + buffer->sent,
                                           buffer->bytes - buffer->sent};
            offered += pieces[count].iov_len;
            if (++count == MOST_PIECES)
                break;
        }
        size_t sent = write_pieces(link, route, pieces, count);
        is_full = sent < offered && !route->is_broken;
        route->unsent_bytes -= sent;
        while (sent) {
            buffer = CONTAINER(route->departing.next, Buffer, in_queue);
            size_t taken = smaller(sent, buffer->bytes - buffer->sent);
            sent -= taken;
            if ((buffer->sent += taken) == buffer->bytes) {
                list_remove(&buffer->in_queue);
                buffer_free(link, buffer);
            }
        }
    }
    set_full(link, route, is_full);
    set_owed(link, route, is_full);
}

char *route_reserve(Link *base, int peer, size_t bytes)
{
    TcpLink *link = (TcpLink *)base;
    Route *route = &link->routes[peer];
    if (route->state == UNCONNECTED && route->unsent_bytes >= MOST_UNCONNECTED) {
        route_reach(base, peer);
        return NULL;
    }
    if (route->is_full)
        return NULL;
    if (!route->reserved || route->reserved->bytes != sizeof(Prefix) + bytes) {
        buffer_free(link, route->reserved);
        route->reserved = buffer_new(link, bytes);
    }
    return route->reserved->payload;
}

static void depart(TcpLink *link, Route *route, Buffer *buffer, const char *payload, Urgency urgency)
{
    size_t bytes = buffer->prefix.bytes;
    bool is_open = route->state == CONNECTED && !route->is_full && !route->is_broken;
    bool is_held = urgency == SEND_WITH_NEXT && bytes < HELD_BELOW
                   && route->unsent_bytes + bytes < MOST_HELD;
    bool is_elsewhere = bytes && payload != buffer->payload;
    bool goes_alone = is_open && !is_held && list_empty(&route->departing);
    if (goes_alone) {
        struct iovec pieces[] = {{&buffer->prefix, is_elsewhere ? sizeof(Prefix) : buffer->bytes},
                                 {(char *)payload, bytes}};
        buffer->sent = write_pieces(link, route, pieces, 1 + is_elsewhere);
    }
    if (buffer->sent == buffer->bytes || route->is_broken) {
        buffer_free(link, buffer);
        return;
    }
    size_t skipped = larger((int64_t)buffer->sent - (int64_t)sizeof(Prefix), 0);
    if (is_elsewhere)
        memcpy(buffer->payload + skipped, payload + skipped, bytes - skipped);
    list_append(&route->departing, &buffer->in_queue);
    route->unsent_bytes += buffer->bytes - buffer->sent;
    if (route->state == UNCONNECTED && urgency == SEND_IF_CONNECTED)
        return;

    set_owed(link, route, true);
    if (route->state == UNCONNECTED) {
        route_reach(&link->base, rank_of(link, route));
    } else if (goes_alone) {
        set_full(link, route, true);
    } else if (is_open && is_held) {
        route->has_grown = link->network.has_work = true;
        if (list_empty(&route->in_held))
            list_append(&link->held, &route->in_held);
    } else if (is_open) {
        route_write(link, route);
    }
}

void route_send(Link *base, int peer, const RawHeader *header, const char *payload, size_t bytes,
                Urgency urgency)
{
    Route *route = &((TcpLink *)base)->routes[peer];
    Buffer *buffer = route->reserved;
    route->reserved = NULL;
    buffer->prefix = (Prefix){WIRE_FRAME, bytes, *header};
    depart((TcpLink *)base, route, buffer, payload, urgency);
}

void route_tell(TcpLink *link, Route *route, WireKind kind, uint64_t word)
{
    Buffer *buffer = buffer_new(link, 0);
    buffer->prefix = (Prefix){kind, 0, {{word}}};
    depart(link, route, buffer, NULL, SEND_IF_CONNECTED);
}
