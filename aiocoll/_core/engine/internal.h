/* What the engine's parts share. Everything here runs under the engine's lock. */
#pragma once

#include <pthread.h>

#include "engine.h"

typedef enum {
    /* Collectives. `key` finds the operation. */
    FRAME_HANDSHAKE, /* digest, clock, flags; aux: layout. If abandoned, as in FAIL */
    FRAME_FAIL,  /* channel: outcome; aux: culprit; clock: 0 for the sender's latest handshake */
    FRAME_CHUNK, /* clock, channel, flags; aux: a loan's id */
    FRAME_ACK,   /* clock, channel; digest: chunks read so far */
    FRAME_ORDER, /* clock; digest: a time for its launch */
    /* Messages. `aux` is the sender's number for the transfer. */
    FRAME_RTS, /* key: tag; digest: dtype; clock: bytes; flags; channel: bytes of its note */
    FRAME_CTS, /* between devices also channel: communicator; clock: a time; flags */
    FRAME_GO,  /* channel: communicator; clock: the time of its launch */
    FRAME_PIECE,
    FRAME_RETRACT, /* channel: outcome */
    FRAME_CREDIT, /* digest: bytes given back */
    /* Contexts. */
    FRAME_LEAVING, /* clock: unnamed collectives called; digest: those that were not matched */
    FRAME_GOODBYE, /* the same; channel: presence; payload: why */
    FRAME_BREAK,   /* digest: communicator; channel: outcome; aux: culprit; payload: its fault */
    /* Engines. */
    FRAME_NOTICE,   /* payload: for Python; flags: 1 if it is only to be sent back */
    FRAME_FRAGMENT, /* digest: bytes in the payload that the next other frame completes */
} FrameKind;

enum {
    HANDSHAKE_DISAGREE = 1,
    HANDSHAKE_NO_PAYLOAD = 2,
    HANDSHAKE_ABANDONED = 4,
    HANDSHAKE_EXPECTS = 8, /* some rank of an uneven collective has its own output arrays */
    HANDSHAKE_OFFLOADED = 16, /* some rank's arrays are to move between devices */
    HANDSHAKE_LAYOUTS_DIFFER = 32, /* in the order of their axes, or the type of their one number */
    HANDSHAKE_PROMOTE = 64,        /* some rank's scalar asks for promotion */
    HANDSHAKE_FIXED_TYPE = 128,    /* some rank's one number is in an array */
};
enum {
    MESSAGE_EAGER = 1,
    MESSAGE_OFFLOADED = 2,
    MESSAGE_PAIRED = 4, /* it is half of a sendrecv */
    MESSAGE_HELD = 8,   /* it is matched, but another CTS will follow */
    MESSAGE_SWAP = 16,  /* it is to form one launch with a message that goes the other way */
    MESSAGE_ARRAY = 32, /* these two are as in Op */
    MESSAGE_OWN = 64,
};
enum {
    CHUNK_LENT = 1,         /* the payload is a Reference into the sender's array */
    CHUNK_WANTS_ANSWER = 2, /* where the reader may write its result */
    CHUNK_ANSWERED = 4,     /* no payload: it has been written there */
    CHUNK_TAKEN_BACK = 8,   /* the reader's own mark, on one that it cannot use */
};

typedef union {
    struct {
        uint8_t kind, flags;
        uint16_t channel;
        uint32_t aux;
        uint64_t context, key, digest, clock;
    };
    RawHeader raw;
} Header;

/* A received frame. Its payload stays in the link for as long as the link can spare the room. */
typedef struct {
    Header header;
    int peer;
    int distance; /* of a handshake: how many ranks above this one its sender is */
    int64_t bytes;
    const char *payload;
    uintptr_t token;
    bool on_heap;
    List in_queue, in_borrowed;
    char small[SMALL_PAYLOAD];
} ReceivedFrame;

/* All that waits under one sequence number, name or tag. */
typedef struct Entry {
    TableNode node;
    Context *context;
    List ops, unexpected;         /* collectives in turn, and early handshakes */
    TreeNode *posted;             /* receives; see queues.c */
    TreeNode *by_source, *by_age; /* unexpected messages, each in both */
    List in_context;
} Entry;

static inline bool holds_messages(const Entry *entry)
{
    return (entry->node.key & (NAMED_KEY | TAG_KEY)) == TAG_KEY || entry->node.key == ANY_TAG_KEY;
}

typedef struct {
    Presence presence;
    uint64_t collectives_called, unchecked_called;
    char *reason;
    size_t reason_bytes;
    bool reported; /* to an any-source receive */
} Departure;

struct Context {
    TableNode node;
    /* UNBORN holds frames from members that made the group sooner. */
    enum { CONTEXT_UNBORN, CONTEXT_OPEN, CONTEXT_LEAVING, CONTEXT_CLOSED } phase;
    int rank, size, radix, width;
    int *ring, *place_of, place; /* the handshake's order of the members; its inverse; this rank's */
    int *members;          /* group rank -> engine rank */
    int *member_of;        /* engine rank -> group rank */
    Departure *departures; /* by engine rank; NULL while nobody has left */
    uint64_t collectives_called, unchecked_called;
    uint64_t refusal_key; /* where the latest run of unnamed refusals is, if it is not over */
    bool broken, owned;
    bool expects_all; /* it has had a receive from any source */
    struct Offloading *offloading; /* NULL until device arrays need it */
    List ops;      /* unfinished, oldest first */
    List arrivals; /* messages that are still in their senders' arrays, wholly or in part */
    TreeNode *by_source, *by_age; /* unexpected messages of every tag, but the library's own */
    bool has_used_any_tag;
    List entries, closers, in_engine, in_closing;
};

typedef struct {
    Link *link;
    Network *network; /* of its link, or NULL */
    uint64_t process;
    int window; /* chunks */
    bool lost, has_left; /* as in a Frame */
    int64_t credit, credit_owed;
    Traffic traffic;
    List outbox;   /* frames that found the link full */
    List blocked;  /* ops that did */
    List borrowed; /* frames, oldest first */
    List in_congested;
    struct Queued *writing; /* between frame_begin and frame_end, if not straight into the link */
    char *assembly;
    int64_t assembled, assembly_bytes;
} Peer;

#define MAX_LINKS 4
#define LOOK_INTERVAL (100 * MILLISECOND) /* the longest that a progress thread rests */

struct Engine {
    pthread_mutex_t mutex;
    atomic_int contenders; /* threads waiting for the mutex */
    atomic_int attendants; /* callers inside engine_drive */
    atomic_int in_flight;
    Settings settings;
    Peer *peers;
    Link *links[MAX_LINKS];
    int link_count;
    struct QueueLink *loopback;
    Network *network;

    Table contexts, entries, sends, arrivals;
    TreeNode *deadlines; /* of unfinished ops */
    List all_contexts;
    List ready;     /* ops that may be able to move a chunk */
    List congested; /* peers with an outbox or blocked ops */
    List closing;   /* contexts that are closing, and have finished their ops */
    List stirred;   /* contexts whose tasks may be able to go on */
    struct Device *device;
    bool device_is_due; /* its helper threads may have work */
    uint64_t clock, serial, messages_seen, receives_seen, deadlines_seen;
    uint32_t last_send_id;
    int64_t inline_bytes;
    int transfers;
    int history_cursor, records_held;
    void *spare_entry, *spare_frame, *spare_message;
    char *scratch[2];
    const char **inputs; /* room for a pointer per rank */
    bool *inputs_partial;

    Mailbox *service;
    List notices, failures;

    pthread_t thread;
    bool started, stopping;
    int kick; /* eventfd */
    enum { THREAD_WORKING, THREAD_NAPPING, THREAD_ASLEEP } thread_state;
    uint64_t calls; /* entries by callers, from which the thread tells that they are active */
    bool handed_off, yields_to_waiters;
    bool is_hurried, naps_briefly, naps_long;
    int64_t no_long_nap_until;
    int64_t served_at; /* when the thread last looked for work */
    Link *polled;     /* a link that only polling moves, if there is one */
    int64_t stirred_at; /* when the thread last had work, or was handed some */
    int64_t keeps_core_until, called_at; /* the second is when the thread last saw callers */
    int64_t spin;                        /* how long a wait may, going by the last ones */
    _Atomic int64_t next_deadline;
};

/* The size of all but the last of the fewest chunks that hold `bytes`, as alike as can be. Blocks
   of shared memory change hands, and one that is read short and then written long stalls on every
   further line: that made 140 kB slower than 400 kB. */
static inline int64_t even_chunk_bytes(int64_t bytes, int64_t most)
{
    if (bytes <= most)
        return most;
    int64_t count = (bytes + most - 1) / most;
    return smaller(((bytes + count - 1) / count + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE, most);
}

/* frames.c */
char *frame_begin(Engine *, int peer, int64_t bytes); /* never full: it queues if it must */
void frame_end(Engine *, int peer, const Header *, int64_t bytes);
void frame_send(Engine *, int peer, const Header *);
char *frame_reserve(Engine *, int peer, int64_t bytes, Op *); /* NULL: the op waits for room */
void frame_commit(Engine *, int peer, const Header *, int64_t bytes);
/* For a peer on the network, whose link takes a payload from anywhere. */
void frame_commit_from(Engine *, int peer, const Header *, const char *, int64_t bytes, bool is_last);
char *frame_place(void *engine, int peer, const RawHeader *, size_t bytes);
bool frames_relieve(Engine *);
bool frames_receive(Engine *, const Op *awaited);
void frames_catch_up(Engine *);
bool frames_receive_from(Engine *, Link *, const Op *awaited);
void frames_forget_peer(Engine *, int peer);
void notice_send(Engine *, int peer, const char *payload, size_t bytes, bool is_echoed);
void received_free(Engine *, ReceivedFrame *);
void received_free_all(Engine *, List *);

/* frame_checks.c */
bool is_well_formed(const Engine *, int peer, const Header *, int64_t bytes);
bool check_length(Engine *, const ReceivedFrame *, int64_t bytes); /* if not, its peer is dropped */

/* This rank is about to wait for that member, and so must hear if it leaves. */
static inline void expect_member(Engine *engine, const Context *context, int member)
{
    if (engine->network) {
        const Peer *peer = &engine->peers[context->members[member]];
        if (peer->network && !peer->lost)
            peer->network->reach(peer->link, context->members[member]);
    }
}

/* ops.c */
Entry *entry_find(Engine *, uint64_t context, uint64_t key);
Entry *entry_require(Engine *, Context *, uint64_t key);
void entry_tidy(Engine *, Entry *);
void op_adopt(Engine *, Op *); /* it joins its context, as matched and with no record */
void op_set_deadline(Engine *, Op *, int64_t); /* to postpone one, it is enough to assign it */
void op_schedule(Engine *, Op *);
void op_matched(Engine *, Op *);
void op_moving(Engine *, Op *, bool);
void op_alert(Op *); /* wakes the waiters that want to hear of progress */
void op_park(Engine *, Op *);
void op_finish(Engine *, Op *, Outcome, int culprit);
void op_fail(Engine *, Op *, Outcome, int culprit); /* from any state, telling those concerned */
void ops_expire(Engine *, int64_t now);

/* handshake.c */
void collective_start(Engine *, Op *);
bool collective_has_done_its_part(const Op *); /* its peers can finish without this rank */
void collective_frame(Engine *, ReceivedFrame *);
void collective_abandon(Engine *, Op *, Outcome, int culprit);
void collective_complete(Engine *, Op *, Outcome); /* one that all members reach by themselves */
void collective_resume(Engine *, Op *); /* after its download */
void collectives_advance(Engine *, Entry *);
void collectives_review(Engine *, Entry *);
void collectives_drop(Engine *, Entry *);

static inline int wrapped(const Context *context, int64_t member)
{
    return member < 0 ? member + context->size
                      : member >= context->size ? member - context->size : member;
}

static inline int member_at(const Context *context, int64_t distance)
{
    return context->ring[wrapped(context, context->place + distance)];
}

/* How many ranks each has heard of after the round with this stride. */
static inline int64_t end_of_round(const Context *context, int64_t stride)
{
    return smaller(stride * context->radix,
                   stride < context->width ? context->width : context->size);
}

static inline int64_t round_end(const Op *op)
{
    return end_of_round(op->context, op->collective.stride);
}

/* ordering.c */
void ordering_start(Engine *, Op *);
bool ordering_advance(Engine *, Op *); /* whether its time is decided */

/* inline.c */
int64_t inline_total(const Engine *, const Op *); /* for all ranks; -1 if that is too much */
int64_t inline_bytes(Engine *, const Op *, int ranks); /* of this rank and those above it */
int64_t inline_bytes_in(const Op *, const ReceivedFrame *handshake); /* as it should have, or -1 */
void inline_write(const Op *, char *to, int64_t bytes);
Outcome inline_finish(Engine *, Op *);

/* uneven.c */
#define BUNDLE_HEAD 8 /* the bytes that say how long it is */
int64_t bundle_bytes(const Op *, const char *bundle); /* NULL for this rank's own */
void bundle_write(const Op *, char *to);
Outcome bundles_finish(Op *, const char **bundles); /* by member */
void slots_fill(Op *);
Outcome slots_act(Op *, Action);

/* execute.c */
void run_start(Engine *, Op *);
void run_frame(Engine *, Op *, ReceivedFrame *);
char *run_place(Op *, int member, int channel, int64_t bytes); /* of the next chunk, or NULL */
void run_advance(Engine *, Op *);
void run_free(Engine *, Op *);

/* sends.c */
void send_start(Engine *, Op *);
void send_frame(Engine *, ReceivedFrame *);
void send_resume(Engine *, Op *); /* once it is matched and has its data */
void send_advance(Engine *, Op *);
void send_fail(Engine *, Op *, Outcome, int culprit);
void sends_review(Engine *, Context *);
int64_t eager_cost(int64_t bytes);

/* receives.c */
void receive_start(Engine *, Op *);
void receive_frame(Engine *, ReceivedFrame *);
bool receive_fail(Engine *, Op *, Outcome, int culprit);
void receives_review(Engine *, Context *);
void receives_withdraw_unmatched(Engine *, Context *);
void arrivals_cancel(Engine *, Context *, int peer);
void messages_drop(Engine *, Entry *);

/* contexts.c */
Context *context_require(Engine *, uint64_t id);
void context_close(Engine *, Op *);
void context_close_if_idle(Engine *, Context *); /* of one that has begun to close */
void context_frame(Engine *, ReceivedFrame *);
void contexts_lose_peer(Engine *, int peer);
bool contexts_advance_closing(Engine *);
void contexts_free(Engine *);

static inline Presence presence_of(const Context *context, int member)
{
    return context->departures ? context->departures[context->members[member]].presence : PRESENT;
}

/* tasks.c, and the other parts that serve device arrays */
bool task_enlist(Engine *, Op *); /* whether it is to be matched */
void task_start_unmatched(Engine *, Op *);
Outcome task_obstacle(const struct Task *, int *culprit);
void task_matched(Engine *, struct Task *);
void task_download(Engine *, struct Task *);
void task_upload(Engine *, struct Task *);
bool task_attend(Engine *, struct Task *);
void task_unattend(Engine *, struct Task *);
bool task_is_committed(const struct Task *);
bool task_is_paired(struct Task *);
bool task_fail(Engine *, Op *, Outcome, int culprit); /* false: it is to fail as on the host */
void task_detach(Engine *, Op *, Outcome, int culprit);
void context_stir(Engine *, Context *);
void tasks_advance(Engine *);
bool tasks_have_reached(const Context *, uint64_t key, bool has_called);
void transfer_cleared(Engine *, Op *, const ReceivedFrame *cts);
void break_frame(Engine *, ReceivedFrame *);
void fault_report(Engine *, Context *, const char *text, int member); /* ANY_RANK: to all */
void offloading_review(Engine *, Context *);
void offloading_close(Engine *, Context *, bool is_aborted);
void offloading_free(Engine *, Context *);
void device_wake(struct Device *);

/* progress.c */
int thread_start(pthread_t *, void *(*run)(void *), void *argument);
void progress_hurry(Engine *);
void progress_end_long_nap(Engine *);
void progress_stop(Engine *);
void progress_expect(Engine *, int64_t deadline);
void caller_enter(Engine *);
void caller_leave(Engine *);
void helper_leave(Engine *);

static inline void count_attendants(Engine *engine, int change)
{
    int count = atomic_load_explicit(&engine->attendants, memory_order_relaxed);
    atomic_store_explicit(&engine->attendants, count + change, memory_order_relaxed);
}
