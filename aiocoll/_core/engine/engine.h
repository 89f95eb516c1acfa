/* The engine as its binding sees it. One engine serves one rank of one world and its subgroups.
   Functions that take an Engine take its lock themselves. Nothing here needs the GIL. */
#pragma once

#include "kernels.h"
#include "link.h"
#include "mailbox.h"
#include "table.h"
#include "tree.h"
#include "view.h"

typedef struct Engine Engine;
typedef struct Context Context; /* the engine's side of a group */

#define ANY_RANK (-1)
#define LOCAL (-1)
#define NAMED_KEY (UINT64_C(1) << 63) /* other collectives are keyed by their sequence number */
#define TAG_KEY (UINT64_C(1) << 62)
#define UNCHECKED_KEY (UINT64_C(1) << 61) /* with a count of the calls that skip matching */
#define ANY_TAG_KEY (UNCHECKED_KEY - 1)   /* which no sequence number reaches */
#define NEXT_IN_ORDER 0

/* ---- Plans: built in Python, as flat arrays of these records ---- */

#define SCRATCH (-1) /* a view */
enum { PORT_PARTIAL = 1, PORT_ANSWERED = 2 };

/* `span` pieces of a view, from piece `part` of `parts` on (peer is LOCAL); or a numbered stream to
   or from a member. See _plans/steps.py. */
typedef struct {
    int32_t peer, index, part, span, parts, flags;
} Port;

/* What a step with no ports does, in an uneven collective. */
typedef enum { ACTION_NONE, ACTION_CHECK_LABELS, ACTION_SIZE_OUTPUTS } Action;

/* Folds its inputs, in order, into each of its outputs, one chunk at a time. */
typedef struct {
    int32_t first_port, input_count, output_count;
    int32_t terms;        /* the ranks that its result covers */
    int32_t trails;       /* it overwrites what the step before it sends, so stays behind that */
    int32_t begins_phase; /* it and all later steps wait until all earlier ones have finished */
    int32_t guard_view, guard_offset; /* skip it if that byte is 0; the offset is -1 if none */
    int32_t action;
} Step;

/* How to finish from the payloads of the handshake, when they are small. */
typedef struct {
    int32_t root;        /* the only rank that contributes view 0, or ANY_RANK for all */
    int32_t first, last; /* the contributions that this rank uses; none if first > last */
    int32_t part;        /* the piece of each that it uses */
    int32_t reduces;     /* fold them, or else join them */
    int32_t output;      /* the view that takes the result */
} Inlining;

typedef struct {
    Inlining inlining;
    int32_t has_partials, has_scratch;
    int32_t step_count, port_count;
    Step steps[]; /* followed by the ports */
} Plan;

/* ---- Uneven collectives ---- */

#define NO_ROWS (-1) /* of an array with no axes */
#define NO_MISFIT (-1)
#define SLOT_BYTES 288
enum { SLOTS_SENT, SLOTS_RECEIVED, VERDICT, FIRST_PART }; /* views */

/* What a receiver must know of a part before it takes it. */
typedef struct {
    bool follows;       /* in a slot: the part is too large, and travels by itself */
    bool is_total;      /* expected: the parts fill one array, which this describes */
    int32_t note_bytes; /* after the elements; they describe an array that has yet to be made */
    int64_t bytes, rows;
    uint64_t form; /* a digest of the dtype and of one row's shape */
} Label;

typedef struct {
    int source; /* the only rank that sends, or ANY_RANK for all */
    bool deals; /* a sender has a part for each rank; or else one for all */
    int sent_count, received_count, expected_count;
    View *parts;
    View *outputs; /* one for each part received, and then the array that they fill, if any */
    Label *sent, *expected, *received;
    int misfit; /* the received part that is not as expected; their count, if the total is not */
} Uneven;

/* ---- Scalars ---- */

#define SCALAR_BYTES 40

/* The other way for a collective on scalars, which is taken if their types differ or a rank asks
   for it. Every rank then gathers every rank's record, and Python works out the result. */
typedef struct {
    const Plan *plan; /* an all_gather */
    bool is_wanted;
    char record[SCALAR_BYTES];
} Promotion;

/* ---- Operations ---- */

/* Python carries out an OP_MANUAL, and ends it with engine_conclude. */
typedef enum { OP_COLLECTIVE, OP_SEND, OP_RECEIVE, OP_CLOSE, OP_MANUAL } OpKind;

typedef enum {
    STATE_PENDING,
    STATE_MATCHED,
    STATE_DIAGNOSING, /* failed and rid of its arrays, while Python finds out whom to blame */
    STATE_FINISHED,
    STATE_LAUNCHED, /* on the device with no event, and out of the engine's hands */
} OpState;

typedef enum {
    OUTCOME_SUCCESS,
    OUTCOME_MISMATCH,
    OUTCOME_TIMEOUT,   /* `culprit` gave up first */
    OUTCOME_TOO_LATE,  /* `culprit` had given up before this rank called */
    OUTCOME_BROKEN,    /* an earlier unnamed collective timed out */
    OUTCOME_PEER_GONE, /* `culprit` left */
    OUTCOME_ALL_GONE,  /* an any-source receive has no source left */
    OUTCOME_CLOSED,
    OUTCOME_WITHDRAWN,
    OUTCOME_NO_MEMORY, /* on `culprit` */
    OUTCOME_FAULT,     /* the device of `culprit` reported an error */
    OUTCOME_UNUSABLE,  /* `culprit` found that the communicator cannot work */
    OUTCOME_ABORTED,   /* an earlier operation of its communicator timed out */
    OUTCOME_AT_LIMIT,  /* `culprit` refused the call: it has too many operations in flight */
} Outcome;

#define LABEL_BYTES 48

/* Where in the user's code a call was made. */
typedef struct {
    int32_t line;
    char file[36]; /* the end of its name, padded with zeros */
} Site;

/* One line of the history, which other processes read. */
typedef struct {
    uint64_t serial, context, key, dtype;
    int64_t count, started;
    int32_t peer;
    uint8_t op_type, outcome, state, name_bytes;
    char name[LABEL_BYTES];
    Site site;
} Record;

typedef struct Op {
    /* Set by the binding before it submits. */
    OpKind kind;
    Context *context;
    uint64_t key;
    uint64_t digest; /* of a collective's signature */
    uint64_t dtype;
    int64_t count, started, deadline;
    bool has_own_deadline; /* and not the default */
    int peer; /* the other side, or a root. A receive's source once it is matched */
    View *views;
    int view_count;
    const Plan *plan; /* NULL: the call was refused, and only takes its turn */
    Uneven *uneven;   /* or NULL. The binding frees it, and with it the views */
    Element element;
    Reduction reduction;
    int op_type;
    uint32_t axis_order; /* 0, or that of its views, which are then flattened */
    uint32_t scalar_type; /* 0, or the type of its one number, which the digest then leaves out */
    const Promotion *promotion; /* NULL if that number is in an array, whose type is fixed */
    const char *name;
    int name_bytes;
    const char *identity; /* NULL, or one element with which to fill the output at the end */
    bool is_array; /* of a send: one array on the host, which a receive with dtype 0 may take */
    bool is_own;   /* of a send: the library's own, which no receive of any tag may take */
    bool is_probe; /* of a receive: it only tells of a message, which stays queued */
    bool folds;    /* of objects: if one is left out as an empty part, Python takes over */
    const char *note; /* of a send: it describes the message to Python. Read only while submitted */
    uint16_t note_bytes;
    const Site *site; /* read only while it is submitted */
    void *owner;
    struct Task *task; /* if its arrays are on a device; NULL once it is over */

    /* Results. */
    atomic_int state;
    Outcome outcome;
    int culprit;
    uint64_t clock; /* logical time; the same on all members after the handshake */
    uint64_t found_key, found_dtype; /* of the message that a receive took, refused or saw */
    int64_t found_bytes;
    char *found_note; /* a copy of that message's note, or NULL. The binding frees it */
    uint16_t found_note_bytes;
    uint64_t finish_order;
    bool was_matched;
    bool is_deadlocked; /* Python gives the error for its timeout */
    bool is_taken_over; /* it folds, and is STATE_DIAGNOSING until Python has finished it */
    bool was_promoted; /* view 1 has the records */
    bool was_behind; /* when it failed, its calculation stream had not reached it */
    int64_t matched_at, finished_at; /* only while tracing */
    int turn;                        /* uses of its name that were ahead when it failed */

    /* The engine's own. */
    atomic_int references;
    List in_context, in_entry, in_queue;
    TreeNode by_deadline; /* its major word is NEVER while it is in no tree */
    struct Entry *entry;
    TreeNode *watches;
    Record *record;
    bool moving; /* counted among the engine's transfers */
    union {
        struct {
            List handshakes, chunks, proposals;
            enum { PHASE_HANDSHAKE, PHASE_DOWNLOAD, PHASE_DATA, PHASE_ORDER } phase;
            uint64_t time; /* the highest proposal so far */
            struct Run *run;
            int64_t stride, inline_bytes;
            int64_t place;   /* among the uses of its key; only differences count */
            int64_t repeats; /* further refusals that a tombstone stands for */
            uint8_t flags;
            bool tombstone, began_cleanly;
            Outcome reason; /* that a tombstone passes on, with `blamed` */
            int blamed;
        } collective;
        struct {
            TableNode by_id;
            int64_t sent;
            int spill;
        } send;
        struct {
            struct Message *message;
            int source;
            uint64_t order;
            TreeNode in_posted; /* while it has an entry */
        } receive;
    };
} Op;

/* `spare` is NULL, or a place for one freed op that the caller keeps to itself. */
Op *op_new(OpKind, Context *, int64_t started, void **spare);
void op_release(Op *, void **spare);
/* Gives the op its views, all empty. The caller fills in the parts, outputs and labels. */
Uneven *uneven_new(Op *, int sent_count, int received_count, int expected_count);

/* Of all engines in the process, and of what Python finishes. They let a wait for several
   operations tell which finished first, and skip the search for a failure while there is none. */
extern _Atomic uint64_t finish_count, failure_count;

/* Not one atomic step, which would slow every operation. Threads that race here may
   get the order of their operations wrong, which then finished at about the same time. */
static inline uint64_t count_finish(void)
{
    uint64_t count = atomic_load_explicit(&finish_count, memory_order_relaxed) + 1;
    atomic_store_explicit(&finish_count, count, memory_order_relaxed);
    return count;
}

static inline void count_failure(void) { failure_count++; } /* once the failure can be seen */
static inline uint64_t failures_so_far(void) { return failure_count; }

static inline OpState op_state(const Op *op)
{
    return (OpState)atomic_load_explicit(&op->state, memory_order_acquire);
}

/* For an op that is not submitted, because it has nothing to do. */
static inline void op_skip(Op *op)
{
    atomic_store_explicit(&op->state, STATE_FINISHED, memory_order_relaxed);
}

/* For an op that is not submitted, because its call has put all its work on a stream. */
static inline void op_set_launched(Op *op)
{
    atomic_store_explicit(&op->state, STATE_LAUNCHED, memory_order_relaxed);
}

/* ---- Time ---- */

/* For how long this process has run, and not been stopped, since a time of `clock_now`. Every
   timeout goes by it. While there is no engine, it goes on only if it is read often. */
int64_t running_time(int64_t since);
void running_time_forget_parent(void);

/* ---- Engines ---- */

typedef struct {
    int rank, size;
    int64_t chunk_bytes;  /* the same on every rank, and within every link's frame */
    int64_t inline_bytes;   /* most that one handshake may bring to a rank */
    int64_t eager_bytes;  /* largest send that does not wait for its receive */
    int64_t credit_bytes; /* of such sends that one peer may hold; the same on every rank */
    int64_t uncached_bytes; /* an output of this size will not stay in the cache */
    int64_t longest_spin;
    const uint64_t *processes; /* for each rank, a number that stands for its process */
    bool oversubscribed, tracing;
    Record *history;
    int history_length;
} Settings;

/* `routes[peer]` is the link to each other rank, and the network is that of one of them, or NULL.
   `service` is rung when there are events. */
Engine *engine_new(const Settings *, Link *const *routes, Network *, Mailbox *service);
int engine_start(Engine *); /* 0 or an errno */
/* Joins the progress thread and lets go of the links. Every context must be closed. */
void engine_stop(Engine *);
void engine_free(Engine *);
void engine_lock(Engine *);
void engine_unlock(Engine *);

#define MAX_IN_FLIGHT 262144
int engine_in_flight(const Engine *);

void engine_submit(Engine *, Op *);
/* Takes a collective's turn with no op, for a rank at the limit. The other members' calls fail. */
void engine_refuse(Engine *, Context *, uint64_t key);
void engine_set_site(Engine *, Op *, const Site *);
/* Works on the calling thread until `op` is finished, `patience` nanoseconds pass with nothing to
   do, or the clock reaches `until`. With no op, works while there is work. Says if any was done.
   For an op on a device it also returns at the launch, and may block in CUDA. */
bool engine_drive(Engine *, Op *, int64_t patience, int64_t until);
/* Whether a wait that has had nothing to do since `began` should drive on, and not sleep. */
bool engine_may_spin(Engine *, int64_t began);
void engine_note_wait(Engine *, int64_t lasted); /* NEVER if it was given up */
/* Tells the progress thread that no caller is about to drive. `caller_sleeps` asks it to share its
   core generously, which would starve it beside a caller that computes. */
void engine_hand_off(Engine *, bool caller_sleeps);
/* Does nothing if the op is finished. */
void engine_watch(Engine *, Op *, Mailbox *, uint64_t watch_id, bool when_matched);
void engine_unwatch(Engine *, Op *, uint64_t watch_id);

/* Lets a send go on from a copy of its array. False: there is no room, and it has failed. */
bool engine_detach(Engine *, Op *);

/* Receives. A finished one keeps its message until it is consumed or withdrawn. */
typedef enum { WITHDRAWN, PAST_WITHDRAWING, NO_ROOM_FOR_MESSAGE } Withdrawal;
Withdrawal engine_withdraw(Engine *, Op *);
/* Fills an unsized view from the message, which goes if `consumes`. False: there is no memory. */
bool engine_read(Engine *, Op *, bool consumes);
/* Saves a finished receive's message from its array, which is about to be reused. */
bool engine_preserve(Engine *, Op *);
/* The user has seen this receive's error. If it told of a failed rank, later ones need not. */
void engine_acknowledge(Engine *, Op *);

/* ---- Events, for Python's service thread ---- */

/* A notice that `is_echoed` comes back from the peer's engine, which needs no GIL for that. */
void engine_notify(Engine *, int peer, const char *payload, size_t bytes, bool is_echoed);
char *engine_next_notice(Engine *, int *peer, size_t *bytes); /* the caller frees it */
void *engine_next_failure(Engine *); /* the owner of an op that is newly STATE_DIAGNOSING */
void engine_conclude(Engine *, Op *); /* ends a diagnosis or an OP_MANUAL */
/* Lists the owners of the oldest unfinished ops whose kind's bit is set, and says how many. */
int engine_unfinished(Engine *, Context *, unsigned kinds, void **owners, int capacity);
/* With `is_matched`: whether this rank's calculation stream has reached it too. */
bool engine_has_called(Engine *, uint64_t context, uint64_t key, int turn, bool is_matched);
bool engine_is_lost(Engine *, int peer);
bool engine_has_unsent(Engine *);

/* ---- Waits that may never end ---- */

typedef struct {
    uint64_t sent, received; /* frames, but for notices */
} Traffic;

/* The oldest of the messages that one member has sent under one tag, and that wait for a receive. */
typedef struct {
    int source;
    uint64_t key, order;
} Unreceived;

uint64_t engine_activity(Engine *); /* changes when an op starts or ends */
/* Whether only a frame, or a call, could now change anything. Fills in each peer's traffic. */
bool engine_is_at_rest(Engine *, Traffic *);
/* Times a pending op out now, and leaves it STATE_DIAGNOSING. */
void engine_break_deadlock(Engine *, Op *);
uint64_t context_collectives_called(Engine *, Context *);
int context_unreceived(Engine *, Context *, int source, Unreceived *, int capacity); /* how many */

/* ---- Contexts ---- */

typedef enum { PRESENT, LEAVING, LEFT, FAILED, LOST } Presence;

/* `members` lists engine ranks in group order. A round of the handshake reaches
   `radix - 1` of them, in the order of `ring`. One round ends with exactly `width` heard of. */
Context *context_open(Engine *, uint64_t id, const int *members, int size, int radix,
                      const int *ring, int width);
/* Fails what is pending and tells the members why. Follow with an OP_CLOSE to see the news out. */
void context_abort(Engine *, Context *, const char *reason, size_t bytes);
/* Takes a member for lost, in this context alone, so that its closing need not wait. */
void context_give_up(Engine *, Context *, int member, const char *reason, size_t bytes);
/* If a member has failed, the unnamed collectives after number `last_hope` fail at once. */
void context_end_grace(Engine *, Context *, uint64_t last_hope);
void context_release(Engine *, Context *);
/* `*reason` is NULL or lives as long as the context. */
Presence context_presence(Engine *, Context *, int member, const char **reason, size_t *bytes);
