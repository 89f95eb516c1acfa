/* Frames in. Prefixes and short frames pass through a small stage. The rest of a long payload is
   read straight into its place: the receiver's array if the engine can name one, or else a buffer. */
#include <errno.h>
#include <sys/socket.h>

#include "route.h"

#define PLACED_FROM (2 * STAGE_BYTES)

/* On a slow network each packet would otherwise wake this rank, and stop its computation. */
void route_wait_for_rest(Route *route)
{
    int rest = route->prefix.bytes - route->received;
    if (route->is_in_payload && !route->waits_for_rest && rest >= PLACED_FROM)
        route->waits_for_rest =
            setsockopt(route->socket, SOL_SOCKET, SO_RCVLOWAT, &rest, sizeof rest) == 0;
}

/* Reads up to `bytes` of the payload, and what follows it into the stage. */
static bool fill(TcpLink *link, Route *route, char *to, size_t bytes)
{
    if (!route->may_read)
        return false;
    if (route->waits_for_rest)
        setsockopt(route->socket, SOL_SOCKET, SO_RCVLOWAT, &(int){1}, sizeof(int));
    route->waits_for_rest = false;
    size_t staged = route->stage_end - route->stage_begin;
    memmove(route->stage, route->stage + route->stage_begin, staged);
    route->stage_begin = 0;
    route->stage_end = staged;
    /* After one long payload another is likely, which should not go through the stage. */
    size_t room = bytes >= PLACED_FROM ? sizeof(Prefix) : STAGE_BYTES - staged;
    struct iovec pieces[] = {{to, bytes}, {route->stage + staged, room}};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 2};
    ssize_t count = bytes ? recvmsg(route->socket, &message, MSG_DONTWAIT)
                          : recv(route->socket, route->stage + staged, room, MSG_DONTWAIT);
    route->may_read = count == (ssize_t)(bytes + room);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR))
        route_end(link, route, !route->was_met); /* or else its caller only changed its mind */
    if (count <= 0)
        return false;
    route->was_met = true;
    route->received += smaller(count, bytes);
    route->stage_end += count - smaller(count, bytes);
    return true;
}

static char *ask_for_place(TcpLink *link, Route *route)
{
    Network *network = &link->network;
    return network->place ? network->place(network->engine, rank_of(link, route),
                                           &route->prefix.header, route->prefix.bytes)
                          : NULL;
}

static void take_prefix(TcpLink *link, Route *route)
{
    Prefix *prefix = memcpy(&route->prefix, route->stage + route->stage_begin, sizeof *prefix);
    route->stage_begin += sizeof *prefix;
    uint64_t word = prefix->header.words[0];
    if (prefix->kind == WIRE_FRAME && prefix->bytes <= link->base.frame_bytes) {
        route->is_in_payload = true;
        route->is_placed = prefix->bytes >= PLACED_FROM;
        route->received = 0;
    } else if (prefix->kind == WIRE_RUMOUR && !prefix->bytes && word < (uint64_t)link->size) {
        route_suspect(link, &link->routes[word]);
    } else if (prefix->kind != WIRE_GREETING || prefix->bytes) {
        route_end(link, route, prefix->kind == WIRE_FAREWELL);
    }
}

static char *destination(TcpLink *link, Route *route)
{
    if (route->prefix.bytes <= SMALL_PAYLOAD)
        return route->small;
    char *place = route->is_placed ? ask_for_place(link, route) : NULL;
    if ((route->is_placed = place))
        return place;
    if (!route->arriving)
        route->arriving = buffer_new(link, route->prefix.bytes);
    return route->arriving->payload;
}

bool route_read(TcpLink *link, Route *route, Frame *frame)
{
    while (!route->is_in_payload) {
        if (route->stage_end - route->stage_begin >= sizeof(Prefix))
            take_prefix(link, route);
        else if (!fill(link, route, NULL, 0))
            return false;
        if (route->state != CONNECTED)
            return false;
    }

    size_t bytes = route->prefix.bytes;
    char *to = destination(link, route);
    size_t staged = smaller(route->stage_end - route->stage_begin, bytes - route->received);
    memcpy(to + route->received, route->stage + route->stage_begin, staged);
    route->stage_begin += staged;
    route->received += staged;
    while (route->received < bytes)
        if (!fill(link, route, to + route->received, bytes - route->received))
            return false;

    frame->header = route->prefix.header;
    frame->lost = false;
    frame->is_placed = route->is_placed;
    frame->bytes = bytes;
    frame->payload = to;
    frame->token = (uintptr_t)route->arriving;
    memcpy(frame->small, route->small, SMALL_PAYLOAD);
    route->arriving = NULL;
    route->is_in_payload = false;
    return true;
}
