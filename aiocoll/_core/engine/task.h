/* Operations on device arrays, as the binding sees them. Nothing here needs the GIL. */
#pragma once

#include "engine.h"
#include "offload.h"

typedef struct Device Device; /* one GPU of this process, which several engines may share */
typedef struct Communicator Communicator;
typedef struct Event Event;

/* A group's communicators. That of a pair has the number PAIRS plus the peer's engine rank. */
enum { NO_COMMUNICATOR = -1, COLLECTIVES, UNCHECKED, MESSAGES, PAIRS };

typedef enum {
    ROUTE_ORDERED,   /* a collective that is matched, and then given its place among launches */
    ROUTE_UNCHECKED, /* one that is launched in the order of the calls */
    ROUTE_MESSAGE,
    ROUTE_STAGED,  /* a download, the host's own operation, and an upload */
    ROUTE_CONNECT, /* it makes the communicator that messages share */
    ROUTE_FOLLOW,  /* it waits for what has been launched without an event */
} Route;

typedef enum {
    STAGE_UNMATCHED,
    STAGE_WAITING,  /* for its communicator, or for the task before it */
    STAGE_PROPOSED, /* its peers have been told a time */
    STAGE_QUEUED,
    STAGE_RUNNING,
    STAGE_ON_HOST,
    STAGE_OVER,
} Stage;

typedef enum { QUEUE_LOCAL, QUEUE_UNCHECKED, QUEUE_ORDERED, QUEUE_COUNT } Queue;

#define PREPARE (-1)

/* The device's part in one operation. */
typedef struct Task {
    /* Set by the binding, which zeroes the rest. */
    Route route;
    uintptr_t stream;
    const Command *commands;
    int command_count;
    int transfer;       /* of a message: which command is its send or receive */
    uintptr_t buffer;   /* where a message's data stays, if its receive is withdrawn; or 0 */
    uint64_t signature; /* the first launch with each may block; with 0, any may */
    uint64_t kind;      /* the first unchecked collective of each is matched; with 0, all are */
    uint64_t world;     /* a number that all its ranks have, and other worlds do not */
    bool is_tracked;    /* it gets an event at its end */
    bool is_sync;       /* the thread that drives it may run its kernels */
    bool is_tentative;  /* off the root of a scatter_v, which may bring a host array */
    bool has_kernels, needs_preparing;
    /* Runs a kernel, or with PREPARE sets the commands. It fails as an Offload's calls do. */
    const char *(*call_back)(void *owner, int64_t kernel);
    void *owner;

    /* Under the engine's lock. */
    Engine *engine;
    Op *op; /* NULL once that is over */
    Stage stage;
    Communicator *communicator;
    List in_context;
    struct Message *message; /* that it fetches */
    struct Task *origin;     /* that has fetched its message already */
    int peer;                /* a message's, as its communicator numbers the ranks */
    uint32_t counter_id;     /* of the peer's send in a swap: as fetched, or as its CTS names it */
    bool is_download, is_first_of_kind, peer_is_paired, peer_offers_swap;

    /* Under the device's lock. */
    Device *device;
    List in_device;
    Queue queue;
    uint64_t time, tie; /* its place in the order */
    Event *start, *end;
    struct Task *partner; /* the other half of a sendrecv */
    int64_t waits_until;  /* for that */
    struct Task *swap;    /* the other half, if the peer may launch the two as one */
    bool is_queued, is_decided, is_abandoned, is_writing;

    atomic_int holds; /* the binding keeps the task and its arrays until there are none */
    atomic_bool is_launched;
    atomic_bool is_reserved; /* for its caller, from its submission to the end of its first drive */
    atomic_bool is_behind; /* the calculation stream has not reached it */
} Task;

/* `orders_communicators`: their kernels need events between them. A device is never freed. */
Device *device_new(Offload *, bool orders_communicators, int64_t pairing_nanoseconds);
void device_count_groups(Device *, int change); /* its threads end when there are none */
void device_join(Device *, int64_t nanoseconds);

/* These may block in CUDA. They fail as an Offload's calls do. */
bool device_is_capturing(Device *, uintptr_t stream);
const char *device_copy(Device *, uintptr_t to, uintptr_t from, int64_t bytes, uintptr_t stream);
const char *task_start_after(Task *, uintptr_t stream);
const char *task_order_before(Task *, uintptr_t stream); /* if it has an event at its end */
/* Takes up an op that is STATE_LAUNCHED again, until the device is done with it. */
void task_follow(Task *, Op *, int64_t deadline);

void task_init(Task *, Device *, Engine *);
void task_clear(Task *);
void task_pair(Task *, Task *);
void task_end_with_start_of(Task *, Task *other);
void task_use_communicator_of(Task *, const Task *other);
int task_communicator(const Task *);
bool task_is_spoilt(const Task *); /* its communicator has broken */
uint64_t task_propose_connection(Task *);

static inline bool task_is_launched(const Task *task) { return task->is_launched; }
static inline bool task_is_held(const Task *task) { return task->holds > 0; }
static inline bool task_is_behind(const Task *task) { return task->is_behind; }

bool engine_knows_kind(Engine *, Context *, uint64_t kind);
/* Gives a communicator its id and `count` members. `connection` is NULL, or gets `time`. */
void engine_introduce(Engine *, Context *, int number, const char *id, const int *members,
                      int count, Task *connection, uint64_t time);
void engine_break(Engine *, Context *, int number, Outcome, int culprit, const char *text);
Outcome engine_breakage(Engine *, Context *, int number, int *culprit);
char *engine_fault_of(Engine *, Context *, int member); /* or NULL. The caller frees it */
