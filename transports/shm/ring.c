/* A frame takes one slot: a cache line with a rising stamp, the header and a small payload. A
   larger payload goes in the ring's data area, where the reader may keep it for a while.

   Two flags save system calls, each read after a fence that follows the store it is about:
   `armed` (ring my doorbell at the next frame) and `wants_room` (and when you free some). */
#include "ring.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#define SLOTS 256
#define MAX_BORROWED 256
#define APART 128 /* processors fetch cache lines in pairs */
#define PAGE 4096

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint32_t stamp;
    uint32_t bytes;
    RawHeader header;
    char small[SMALL_PAYLOAD];
} Slot;

typedef struct {
    _Alignas(APART) _Atomic uint32_t slots_read;
    _Atomic uint64_t bytes_freed;
    _Alignas(APART) atomic_bool wants_room;
    _Alignas(APART) Slot slots[SLOTS];
    _Alignas(APART) char data[];
} Ring;

typedef struct {
    _Alignas(APART) atomic_bool armed;
    atomic_bool closed;
} Door;

typedef struct {
    Neighbour neighbour;
    Door *door;
    bool gone, reported;

    Ring *out;
    uint32_t slots_written, slots_known_read;
    uint64_t bytes_written, bytes_known_freed;
    char staged[SMALL_PAYLOAD];

    Ring *in;
    uint32_t slots_read;
    uint64_t bytes_read, bytes_freed;
    uint32_t first_borrowed, next_borrowed;
    struct {
        uint64_t end;
        bool released;
    } borrowed[MAX_BORROWED];
} Channel;

typedef struct {
    Link base;
    char *memory;
    size_t memory_bytes;
    uint64_t ring_bytes; /* a power of two */
    Door *door;
    int doorbell;
    int count, cursor;
    Channel **by_rank;
    Channel channels[];
} RingLink;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static size_t doors_bytes(int count) { return round_up(count * sizeof(Door), PAGE); }

size_t ring_memory_bytes(int count, size_t ring_bytes)
{
    return doors_bytes(count) + (size_t)count * (count - 1) * (sizeof(Ring) + ring_bytes);
}

size_t ring_frame_bytes(size_t ring_bytes) { return larger(ring_bytes / 16, CACHE_LINE); }

/* Where a payload starts, given where the last one ended. It never wraps round. */
static inline uint64_t placement(const RingLink *link, uint64_t position, size_t bytes)
{
    uint64_t to_end = link->ring_bytes - (position & (link->ring_bytes - 1));
    return bytes <= to_end ? position : position + to_end;
}

static inline uint64_t end_of(const RingLink *link, uint64_t position, size_t bytes)
{
    return placement(link, position, bytes) + round_up(bytes, CACHE_LINE);
}

static inline char *address(const RingLink *link, Ring *ring, uint64_t position, size_t bytes)
{
    return ring->data + (placement(link, position, bytes) & (link->ring_bytes - 1));
}

static inline void ring_if_armed(Channel *channel)
{
    if (atomic_load(&channel->door->armed) && atomic_exchange(&channel->door->armed, false))
        eventfd_write(channel->neighbour.doorbell, 1);
}

static inline bool known_to_fit(const RingLink *link, const Channel *channel, size_t bytes)
{
    return channel->slots_written - channel->slots_known_read < SLOTS
           && (bytes <= SMALL_PAYLOAD
               || end_of(link, channel->bytes_written, bytes) - channel->bytes_known_freed
                      <= link->ring_bytes);
}

static bool fits_now(const RingLink *link, Channel *channel, size_t bytes)
{
    channel->slots_known_read = atomic_load(&channel->out->slots_read);
    channel->bytes_known_freed = atomic_load(&channel->out->bytes_freed);
    return known_to_fit(link, channel, bytes);
}

static char *reserve(Link *base, int peer, size_t bytes)
{
    RingLink *link = (RingLink *)base;
    Channel *channel = link->by_rank[peer];
    if (!known_to_fit(link, channel, bytes) && !fits_now(link, channel, bytes)) {
        if (!atomic_load(&channel->out->wants_room))
            atomic_store(&channel->out->wants_room, true);
        if (!fits_now(link, channel, bytes))
            return NULL;
    }
    /* The reader is polling the slot, so it is written in one go, at the commit. */
    return bytes <= SMALL_PAYLOAD ? channel->staged
                                  : address(link, channel->out, channel->bytes_written, bytes);
}

static void commit(Link *base, int peer, const RawHeader *header, size_t bytes)
{
    RingLink *link = (RingLink *)base;
    Channel *channel = link->by_rank[peer];
    Slot *slot = &channel->out->slots[channel->slots_written % SLOTS];
    if (bytes > SMALL_PAYLOAD)
        channel->bytes_written = end_of(link, channel->bytes_written, bytes);
    slot->bytes = bytes;
    slot->header = *header;
    memcpy(slot->small, channel->staged, SMALL_PAYLOAD);
    atomic_store(&slot->stamp, ++channel->slots_written);
    ring_if_armed(channel);
}

static void announce_room(Channel *channel)
{
    if (atomic_load(&channel->in->wants_room)) {
        atomic_store(&channel->in->wants_room, false);
        ring_if_armed(channel);
    }
}

static bool receive_from(RingLink *link, Channel *channel, Frame *frame)
{
    Slot *slot = &channel->in->slots[channel->slots_read % SLOTS];
    frame->peer = channel->neighbour.rank;
    if (atomic_load(&slot->stamp) != channel->slots_read + 1) {
        if (!channel->gone || channel->reported)
            return false;
        return frame->lost = channel->reported = true;
    }

    frame->lost = false;
    frame->header = slot->header;
    frame->bytes = slot->bytes;
    if (frame->bytes <= SMALL_PAYLOAD) {
        frame->token = 0;
        memcpy(frame->small, slot->small, SMALL_PAYLOAD);
    } else {
        uint32_t index = channel->next_borrowed++ % MAX_BORROWED;
        frame->token = index + 1;
        frame->payload = address(link, channel->in, channel->bytes_read, frame->bytes);
        channel->bytes_read = end_of(link, channel->bytes_read, frame->bytes);
        channel->borrowed[index].end = channel->bytes_read;
        channel->borrowed[index].released = false;
    }
    if (++channel->slots_read % (SLOTS / 4) == 0) {
        atomic_store(&channel->in->slots_read, channel->slots_read);
        announce_room(channel);
    }
    return true;
}

static bool receive(Link *base, Frame *frame)
{
    RingLink *link = (RingLink *)base;
    for (int tried = 0; tried < link->count; tried++) {
        Channel *channel = &link->channels[link->cursor];
        if (++link->cursor == link->count)
            link->cursor = 0;
        if (receive_from(link, channel, frame))
            return true;
    }
    return false;
}

static void release(Link *base, int peer, uintptr_t token)
{
    Channel *channel = ((RingLink *)base)->by_rank[peer];
    uint64_t freed = channel->bytes_freed;
    channel->borrowed[token - 1].released = true;
    while (channel->first_borrowed != channel->next_borrowed
           && channel->borrowed[channel->first_borrowed % MAX_BORROWED].released)
        freed = channel->borrowed[channel->first_borrowed++ % MAX_BORROWED].end;
    if (freed != channel->bytes_freed) {
        channel->bytes_freed = freed;
        atomic_store(&channel->in->bytes_freed, freed);
        announce_room(channel);
    }
}

/* The writer must always be able to place a whole frame, after skipping the ring's end. */
static bool crowded(Link *base, int peer)
{
    RingLink *link = (RingLink *)base;
    Channel *channel = link->by_rank[peer];
    return channel->next_borrowed - channel->first_borrowed == MAX_BORROWED
           || channel->bytes_read - channel->bytes_freed + 2 * base->frame_bytes > link->ring_bytes;
}

static void arm(Link *base) { atomic_store(&((RingLink *)base)->door->armed, true); }

static void mark_gone(RingLink *link, Channel *channel)
{
    channel->gone = true;
    epoll_ctl(link->base.descriptor, EPOLL_CTL_DEL, channel->neighbour.lifeline, NULL);
}

static void woken(Link *base)
{
    RingLink *link = (RingLink *)base;
    struct epoll_event events[16];
    int count = epoll_wait(base->descriptor, events, 16, 0);
    for (int i = 0; i < count; i++) {
        eventfd_t rings;
        if (events[i].data.ptr)
            mark_gone(link, events[i].data.ptr);
        else
            eventfd_read(link->doorbell, &rings);
    }
    for (Channel *channel = link->channels; channel < link->channels + link->count; channel++)
        if (!channel->gone && atomic_load(&channel->door->closed))
            mark_gone(link, channel);
}

static void flush(Link *base) {}

static bool watch(RingLink *link, int descriptor, Channel *channel)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = channel};
    return epoll_ctl(link->base.descriptor, EPOLL_CTL_ADD, descriptor, &event) == 0;
}

static Ring *ring_between(const RingLink *link, int writer, int reader)
{
    size_t index = (size_t)writer * link->count + reader - (reader > writer);
    return (Ring *)(link->memory + doors_bytes(link->count + 1)
                    + index * (sizeof(Ring) + link->ring_bytes));
}

static bool attach(RingLink *link, int memory, int own_index)
{
    void *mapped = mmap(NULL, link->memory_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (mapped == MAP_FAILED)
        return false;
    link->memory = mapped;
    madvise(mapped, link->memory_bytes, MADV_DONTFORK); /* a child must not keep it alive */
    Door *doors = mapped;
    link->door = &doors[own_index];
    link->base.descriptor = epoll_create1(EPOLL_CLOEXEC);
    bool watching = link->base.descriptor >= 0 && watch(link, link->doorbell, NULL);
    for (int i = 0; i < link->count; i++) {
        Channel *channel = &link->channels[i];
        int index = i + (i >= own_index);
        channel->door = &doors[index];
        channel->out = ring_between(link, own_index, index);
        channel->in = ring_between(link, index, own_index);
        watching = watching && watch(link, channel->neighbour.lifeline, channel);
    }
    return watching;
}

Link *ring_link_new(int memory, size_t ring_bytes, const Neighbour *neighbours, int count,
                    int own_index, int engine_size)
{
    RingLink *link = allocate_zeroed(sizeof *link + (count - 1) * sizeof(Channel));
    /* Two streams of an all_reduce, each a window ahead, must not crowd the ring. */
    link->base = (Link){reserve, commit, receive, release, crowded, arm, woken, flush,
                        .descriptor = -1, .frame_bytes = ring_frame_bytes(ring_bytes),
                        .window_bytes = ring_bytes / 4};
    link->memory_bytes = ring_memory_bytes(count, ring_bytes);
    link->ring_bytes = ring_bytes;
    link->doorbell = neighbours[own_index].doorbell;
    close(neighbours[own_index].lifeline);
    link->count = count - 1;
    link->by_rank = allocate_zeroed(engine_size * sizeof(Channel *));
    for (int i = 0; i < link->count; i++) {
        link->channels[i].neighbour = neighbours[i + (i >= own_index)];
        link->by_rank[link->channels[i].neighbour.rank] = &link->channels[i];
    }
    if (attach(link, memory, own_index))
        return &link->base;
    int error = errno;
    ring_link_free(&link->base);
    errno = error;
    return NULL;
}

void ring_link_free(Link *base)
{
    RingLink *link = (RingLink *)base;
    if (link->memory) {
        atomic_store(&link->door->closed, true);
        munmap(link->memory, link->memory_bytes);
    }
    for (Channel *channel = link->channels; channel < link->channels + link->count; channel++) {
        eventfd_write(channel->neighbour.doorbell, 1);
        close(channel->neighbour.doorbell);
        close(channel->neighbour.lifeline);
    }
    close(link->doorbell);
    if (base->descriptor >= 0)
        close(base->descriptor);
    free(link->by_rank);
    free(link);
}
