/* The life of each connection, and the link's side of link.h.

   A rank hears of a death when its connection ends without a farewell. It tells its other peers,
   and so the rumour reaches ranks that had no connection to the dead one. They call it to make sure.
   Without a rumour, a rank that no longer listens is taken to have closed.

   A host that vanishes ends nothing. But a live one answers keepalives and window probes even while
   its process is stopped, so a connection on which no segment at all arrives is dead.
   TCP_USER_TIMEOUT would not do: it also ends a connection whose reader is merely stopped. */
#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "route.h"

#define LOOKS_PER_TIMEOUT 10
#define MOST_EVENTS 32
#define POLLS_PER_LOOK 32

static void make_ready(TcpLink *link, Route *route)
{
    if (list_empty(&route->in_ready))
        list_append(&link->ready, &route->in_ready);
    link->network.has_work = true;
}

void route_reach(Link *base, int peer)
{
    TcpLink *link = (TcpLink *)base;
    Route *route = &link->routes[peer];
    if (route->state == UNCONNECTED && !route->is_wanted) {
        route->is_wanted = true;
        eventfd_write(link->bell, 1);
    }
}

void route_watch(TcpLink *link, Route *route, int change)
{
    struct epoll_event event = {EPOLLIN | (route->is_full ? EPOLLOUT : 0), {.ptr = route}};
    if (epoll_ctl(link->base.descriptor, change, route->socket, &event) && change == EPOLL_CTL_ADD)
        route_end(link, route, false);
}

void route_suspect(TcpLink *link, Route *suspect)
{
    if (suspect->is_suspect || link->is_closing)
        return;
    suspect->is_suspect = true;
    route_reach(&link->base, rank_of(link, suspect));
    if (suspect->state == REPORTED && !suspect->was_met) { /* as having left, which was wrong */
        suspect->state = ENDED;
        make_ready(link, suspect);
    }
    for (Route *route = link->routes; route < link->routes + link->size; route++)
        if (route->state == CONNECTED && route != suspect)
            route_tell(link, route, WIRE_RUMOUR, rank_of(link, suspect));
}

void route_end(TcpLink *link, Route *route, bool is_expected)
{
    if (route->state >= ENDED)
        return;
    if (route->state == CONNECTED) {
        int socket = route->socket;
        route_watch(link, route, EPOLL_CTL_DEL);
        route->socket = -1; /* first, for a child that is forked just now */
        if (!is_expected) /* the kernel need not go on trying */
            setsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        close(socket);
        link->connected_count--;
    }
    route->state = ENDED;
    route->is_full = false;
    route_drop_output(link, route);
    make_ready(link, route);
    if (!is_expected)
        route_suspect(link, route);
}

static void adopt(TcpLink *link, Route *route, int socket)
{
    route->socket = socket;
    route->state = CONNECTED;
    route->stage = allocate(STAGE_BYTES);
    route->was_met = route->has_dialled;
    link->connected_count++;
    link->latest = route;
    route_watch(link, route, EPOLL_CTL_ADD);
    if (route->has_dialled)
        route_tell(link, route, WIRE_GREETING, 0);
    if (link->is_closing)
        route_tell(link, route, WIRE_FAREWELL, 0);
    if (route->state == CONNECTED)
        route_write(link, route);
}

static void take_offers(TcpLink *link)
{
    eventfd_t count;
    eventfd_read(link->offers, &count);
    for (Route *route = link->routes; route < link->routes + link->size; route++) {
        int offer = route->offer == OFFER_NONE ? OFFER_NONE
                                               : atomic_exchange(&route->offer, OFFER_NONE);
        if (offer >= 0 && route->state == UNCONNECTED)
            adopt(link, route, offer);
        else if (offer >= 0)
            close(offer);
        else if (offer != OFFER_NONE)
            route_end(link, route, offer == OFFER_CLOSED);
    }
}

/* It counts looks, and not time, since this process may itself have been stopped. */
static void look_for_silence(TcpLink *link)
{
    uint64_t ticks;
    if (read(link->timer, &ticks, sizeof ticks) < 0)
        return;
    for (Route *route = link->routes; route < link->routes + link->size; route++) {
        struct tcp_info info = {0};
        if (route->state == CONNECTED)
            getsockopt(route->socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        if (!info.tcpi_segs_in) /* a sandbox may not count them, which leaves it to keepalives */
            continue;
        route->silent_looks = info.tcpi_segs_in == route->segments_seen ? route->silent_looks + 1 : 0;
        route->segments_seen = info.tcpi_segs_in;
        int unread = 0;
        if (route->silent_looks && !ioctl(route->socket, SIOCINQ, &unread) && unread) {
            route->may_read = true;
            make_ready(link, route);
        }
        if (route->silent_looks >= LOOKS_PER_TIMEOUT - 2 && list_empty(&route->in_ready))
            route_end(link, route, false);
    }
}

static void look(TcpLink *link)
{
    struct epoll_event events[MOST_EVENTS];
    int count = epoll_wait(link->base.descriptor, events, MOST_EVENTS, 0);
    link->must_look = false;
    for (struct epoll_event *event = events; event < events + count; event++) {
        Route *route = event->data.ptr;
        if (event->data.ptr == &link->offers) {
            take_offers(link);
        } else if (event->data.ptr == &link->timer) {
            look_for_silence(link);
        } else if (route->state == CONNECTED) {
            if (route->is_full && event->events != EPOLLIN)
                route_write(link, route);
            if (event->events != EPOLLOUT) {
                route->may_read = true;
                make_ready(link, route);
            }
        }
    }
}

/* Frames are held only while each pass of the engine adds to them. */
static void release_held(TcpLink *link, bool at_once)
{
    Route *route;
    LIST_EACH(route, &link->held, Route, in_held) {
        if (at_once || !route->has_grown)
            route_write(link, route);
        route->has_grown = false;
    }
}

static bool take_frame(TcpLink *link, Frame *frame)
{
    for (Route *route; (route = LIST_FIRST(&link->ready, Route, in_ready));) {
        list_remove(&route->in_ready);
        frame->peer = rank_of(link, route);
        if (route->state == CONNECTED && route_read(link, route, frame)) {
            if (route->may_read || route->stage_begin < route->stage_end)
                make_ready(link, route);
            return true;
        }
        link->unfinished = route->is_in_payload ? route : link->unfinished;
        if (route->state == ENDED) {
            list_remove(&route->in_ready);
            route->state = REPORTED;
            frame->has_left = !route->was_met && !route->is_suspect;
            return frame->lost = true;
        }
    }
    return false;
}

static bool receive(Link *base, Frame *frame)
{
    TcpLink *link = (TcpLink *)base;
    bool is_due = ++link->idle_polls % POLLS_PER_LOOK == 0 || link->must_look;
    if (!is_due && list_empty(&link->ready) && link->connected_count == 1 && !link->owed_count
        && link->latest->state == CONNECTED) { /* asking epoll first would cost a system call */
        link->latest->may_read = true;
        make_ready(link, link->latest);
    } else if (is_due || list_empty(&link->ready)) {
        look(link);
    }
    bool found = take_frame(link, frame);
    if (!found)
        release_held(link, false);
    note_work(link);
    return found;
}

static void commit(Link *base, int peer, const RawHeader *header, size_t bytes)
{
    const char *payload = ((TcpLink *)base)->routes[peer].reserved->payload;
    route_send(base, peer, header, payload, bytes, SEND_NOW);
}

static void release(Link *base, int peer, uintptr_t token)
{
    buffer_free((TcpLink *)base, (Buffer *)token);
}

static bool crowded(Link *base, int peer) { return false; }

static void look_next_time(Link *base) { ((TcpLink *)base)->must_look = true; }

static void flush(Link *base)
{
    TcpLink *link = (TcpLink *)base;
    release_held(link, true);
    note_work(link);
    if (link->unfinished && link->unfinished->state == CONNECTED && list_empty(&link->ready))
        route_wait_for_rest(link->unfinished);
    link->unfinished = NULL;
}

/* A closed socket resets its connection if more arrives, which loses what it had yet to deliver. */
static bool is_delivered(const Route *route)
{
    int unacknowledged = 0;
    return list_empty(&route->departing)
           && (ioctl(route->socket, SIOCOUTQ, &unacknowledged) || !unacknowledged);
}

static bool has_unsent(Link *base)
{
    const TcpLink *link = (TcpLink *)base;
    for (const Route *route = link->routes; route < link->routes + link->size; route++)
        if (route->state == CONNECTED && !is_delivered(route))
            return true;
    return link->owed_count;
}

static void spread_death(Link *base, int peer)
{
    route_suspect((TcpLink *)base, &((TcpLink *)base)->routes[peer]);
}

static bool watch(TcpLink *link, int *descriptor)
{
    struct epoll_event event = {EPOLLIN, {.ptr = descriptor}};
    return epoll_ctl(link->base.descriptor, EPOLL_CTL_ADD, *descriptor, &event) == 0;
}

Link *tcp_link_new(int size, size_t frame_bytes, size_t window_bytes, int bell, int64_t silence)
{
    TcpLink *link = allocate_zeroed(sizeof *link + size * sizeof(Route));
    link->base = (Link){route_reserve, commit, receive, release, crowded, look_next_time,
                        look_next_time, flush, .frame_bytes = frame_bytes,
                        .window_bytes = window_bytes};
    link->network = (Network){&link->base, route_reach, route_send, tcp_link_give_up, spread_death,
                              has_unsent};
    link->size = size;
    link->bell = bell;
    list_init(&link->ready);
    list_init(&link->held);
    list_init(&link->spares);
    for (Route *route = link->routes; route < link->routes + size; route++) {
        route->socket = -1;
        route->offer = OFFER_NONE;
        list_init(&route->in_ready);
        list_init(&route->in_held);
        list_init(&route->departing);
    }
    int64_t period = silence / LOOKS_PER_TIMEOUT;
    struct timespec interval = {period / SECOND, period % SECOND};
    link->offers = link->timer = -1;
    if ((link->base.descriptor = epoll_create1(EPOLL_CLOEXEC)) >= 0
        && (link->offers = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) >= 0
        && (link->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC)) >= 0
        && timerfd_settime(link->timer, 0, &(struct itimerspec){interval, interval}, NULL) == 0
        && watch(link, &link->offers) && watch(link, &link->timer))
        return &link->base;
    int error = errno;
    tcp_link_free(&link->base);
    errno = error;
    return NULL;
}

Network *tcp_link_network(Link *base) { return &((TcpLink *)base)->network; }

bool tcp_link_wants(Link *base, int peer) { return ((TcpLink *)base)->routes[peer].is_wanted; }

void tcp_link_offer(Link *base, int peer, int offer, bool has_dialled)
{
    TcpLink *link = (TcpLink *)base;
    link->routes[peer].has_dialled = has_dialled;
    link->routes[peer].offer = offer;
    eventfd_write(link->offers, 1);
}

void tcp_link_close(Link *base)
{
    TcpLink *link = (TcpLink *)base;
    take_offers(link);
    link->is_closing = true;
    for (Route *route = link->routes; route < link->routes + link->size; route++)
        if (route->state == CONNECTED)
            route_tell(link, route, WIRE_FAREWELL, 0);
}

void tcp_link_give_up(Link *base, int peer)
{
    route_end((TcpLink *)base, &((TcpLink *)base)->routes[peer], true);
}

bool tcp_link_drain(Link *base)
{
    TcpLink *link = (TcpLink *)base;
    Frame frame;
    int taken = 0;
    for (link->must_look = true; taken < 64 && receive(base, &frame); taken++)
        if (!frame.lost)
            release(base, frame.peer, frame.token);
    for (Route *route = link->routes; route < link->routes + link->size; route++)
        if (route->state == CONNECTED && is_delivered(route))
            route_end(link, route, true);
    return taken > 0;
}

bool tcp_link_is_open_to(const Link *base, int peer)
{
    const Route *route = &((const TcpLink *)base)->routes[peer];
    return route->state == CONNECTED || route->is_owed;
}

bool tcp_link_is_done(const Link *base)
{
    return !((const TcpLink *)base)->connected_count && !((const TcpLink *)base)->owed_count;
}

void tcp_link_close_descriptors(Link *base)
{
    TcpLink *link = (TcpLink *)base;
    for (Route *route = link->routes; route < link->routes + link->size; route++) {
        if (route->socket >= 0)
            close(route->socket);
        if (route->offer >= 0)
            close(route->offer);
    }
    int own[] = {base->descriptor, link->offers, link->timer};
    for (size_t i = 0; i < sizeof own / sizeof *own; i++)
        if (own[i] >= 0)
            close(own[i]);
}

void tcp_link_free(Link *base)
{
    TcpLink *link = (TcpLink *)base;
    tcp_link_close_descriptors(base);
    for (Route *route = link->routes; route < link->routes + link->size; route++) {
        route_drop_output(link, route);
        buffer_free(link, route->reserved);
        buffer_free(link, route->arriving);
        free(route->stage);
    }
    buffers_free_spares(link);
    free(link);
}
