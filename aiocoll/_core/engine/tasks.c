/* The life of a task: from its op's start, through its launch, to the op's one exit.

   What one task's fate means for others waits for tasks_advance, since the callers here may have
   an entry or a message in hand. */
#include "device.h"

void task_init(Task *task, Device *device, Engine *engine)
{
    task->device = device;
    task->engine = engine;
    list_init(&task->in_context);
    list_init(&task->in_device);
}

void task_clear(Task *task)
{
    engine_lock(task->engine); /* whoever has finished its op may still be looking at it */
    if (task->origin)
        task_release(task->origin);
    engine_unlock(task->engine);
    if (task->start || task->end || task->route == ROUTE_MESSAGE) {
        device_lock(task->device);
        task_unpair(task);
        task_unswap(task);
        event_release(task->device, &task->start);
        event_release(task->device, &task->end);
        device_unlock(task->device);
    }
    communicator_release(task->communicator);
}

void task_set_communicator(Task *task, Communicator *communicator)
{
    communicator_release(task->communicator);
    task->communicator = communicator_retain(communicator);
}

void task_use_communicator_of(Task *task, const Task *other)
{
    task_set_communicator(task, other->communicator);
}

int task_communicator(const Task *task)
{
    return task->communicator ? task->communicator->number : NO_COMMUNICATOR;
}

bool task_is_spoilt(const Task *task)
{
    return task->communicator && task->communicator->is_broken;
}

void context_stir(Engine *engine, Context *context)
{
    Offloading *offloading = offloading_of(engine, context);
    if (list_empty(&offloading->in_stirred))
        list_append(&engine->stirred, &offloading->in_stirred);
}

/* ---- Starting ---- */

/* What an operation that comes after the break fails with. */
static Outcome outcome_after(const Communicator *broken)
{
    return broken->outcome == OUTCOME_TIMEOUT ? OUTCOME_ABORTED : broken->outcome;
}

Outcome task_obstacle(const Task *task, int *culprit)
{
    if (!task->communicator || task->is_tentative)
        return OUTCOME_SUCCESS;
    *culprit = task->communicator->culprit;
    return outcome_after(task->communicator);
}

void task_fail_with(Engine *engine, Task *task, const Communicator *broken)
{
    op_fail(engine, task->op, outcome_after(broken), broken->culprit);
}

void task_wait(Engine *engine, Task *task)
{
    Context *context = task->op->context;
    task->stage = STAGE_WAITING;
    if (list_empty(&task->in_context)) /* or else it is in the line */
        list_append(&offloading_of(engine, context)->waiting, &task->in_context);
    context_stir(engine, context);
}

void task_decide(Engine *engine, Task *task, uint64_t time)
{
    task->stage = STAGE_QUEUED;
    device_decide(task, time);
    engine->device_is_due = true;
}

void task_queue(Engine *engine, Task *task, Queue queue)
{
    task_decide(engine, task, device_propose(task, queue));
}

/* The first of each kind is matched all the same: NCCL makes it wait for every rank in any case. */
static bool enlist_unchecked(Engine *engine, Task *task)
{
    Op *op = task->op;
    Communicator *communicator = communicator_at(engine, op->context, UNCHECKED);
    task_set_communicator(task, communicator);
    device_propose(task, QUEUE_UNCHECKED);
    if (!task->kind)
        return true;
    if ((task->is_first_of_kind = !set_has(&communicator->kinds, task->kind))) {
        set_add(&communicator->kinds, task->kind);
        return true;
    }
    op->key = UNCHECKED_KEY | ++op->context->unchecked_called;
    if (op->context->departures)
        offloading_review(engine, op->context);
    return false;
}

bool task_enlist(Engine *engine, Op *op)
{
    Task *task = op->task;
    Context *context = op->context;
    task->op = op;
    task->tie = mix(task->world, context->node.key);
    engine->device = task->device;
    if (task->route == ROUTE_MESSAGE && op->kind == OP_RECEIVE) /* a swap's send may wait for it */
        context_stir(engine, context);
    if (task->route == ROUTE_UNCHECKED)
        return enlist_unchecked(engine, task);
    if (task->route == ROUTE_ORDERED || task->route == ROUTE_CONNECT) {
        int number = task->route == ROUTE_ORDERED ? COLLECTIVES : MESSAGES;
        task_set_communicator(task, communicator_at(engine, context, number));
    }
    if (op->kind == OP_COLLECTIVE && op->key == NEXT_IN_ORDER)
        list_append(&offloading_of(engine, context)->line, &task->in_context);
    return task->route != ROUTE_CONNECT;
}

void task_start_unmatched(Engine *engine, Op *op)
{
    Task *task = op->task;
    op_matched(engine, op);
    if (task->communicator->outcome) {
        task_fail_with(engine, task, task->communicator);
    } else if (task->route == ROUTE_CONNECT) {
        task->stage = STAGE_ON_HOST;
    } else if (task->communicator->is_ready) {
        task->is_reserved = task->is_sync;
        task_decide(engine, task, 0);
    } else {
        task_wait(engine, task);
    }
}

uint64_t task_propose_connection(Task *task)
{
    uint64_t time = 0;
    engine_lock(task->engine);
    if (task->op) {
        task->stage = STAGE_PROPOSED;
        time = device_propose(task, QUEUE_ORDERED);
    }
    engine_unlock(task->engine);
    return time;
}

void task_download(Engine *engine, Task *task)
{
    task->is_download = task->is_behind = true;
    if (task->op->kind == OP_SEND)
        task_queue(engine, task, QUEUE_LOCAL);
    else
        task_wait(engine, task);
}

void task_upload(Engine *engine, Task *task) { task_queue(engine, task, QUEUE_LOCAL); }

void task_matched(Engine *engine, Task *task) { task_wait(engine, task); }

/* False if it must wait on. */
static bool advance(Engine *engine, Task *task)
{
    if (task->route == ROUTE_MESSAGE)
        return transfer_advance(engine, task);
    if (task->route == ROUTE_STAGED) { /* it stays in the line: the next may read what it writes */
        task_queue(engine, task, QUEUE_LOCAL);
    } else if (task->communicator->outcome) {
        task_fail_with(engine, task, task->communicator);
    } else if (!communicator_require(engine, task->op->context, task->communicator)) {
        return false;
    } else if (task->route == ROUTE_UNCHECKED) {
        task_decide(engine, task, 0);
    } else {
        /* As all ranks propose in the line's order, the times that win are in that order too. */
        list_remove(&task->in_context);
        ordering_start(engine, task->op);
    }
    return true;
}

/* ---- On the device ---- */

static void fail_by_fault(Engine *engine, Op *op, const char *error)
{
    bool is_shared = op->kind == OP_COLLECTIVE || op->task->communicator;
    fault_report(engine, op->context, error, is_shared ? ANY_RANK : op->peer);
    op_fail(engine, op, OUTCOME_FAULT, op->context->rank);
}

/* False if the op is over, or has now failed. */
static bool is_sound(Engine *engine, Task *task, const char *error)
{
    Communicator *communicator = task->communicator;
    if (task->op && communicator && communicator->outcome)
        op_fail(engine, task->op, communicator->outcome, communicator->culprit);
    else if (task->op && error)
        fail_by_fault(engine, task->op, error);
    return task->op;
}

void task_launched(Engine *engine, Task *task, const char *error)
{
    engine->device_is_due = true;
    if (task->end)
        device_watch(task);
    if (!is_sound(engine, task, error))
        return;
    Op *op = task->op;
    task->stage = STAGE_RUNNING;
    if (task->is_download)
        return;
    task->is_launched = true;
    if (task->message || !list_empty(&task->in_context) || task->route == ROUTE_CONNECT) {
        list_remove(&task->in_context);
        context_stir(engine, op->context);
    }
    if (task->route == ROUTE_CONNECT) {
        task->communicator->is_ready = true;
        op_finish(engine, op, OUTCOME_SUCCESS, ANY_RANK);
    } else if (task->is_tracked) {
        op_alert(op);
    } else {
        if (task->route == ROUTE_MESSAGE)
            task->communicator->has_untracked[op->peer] = true;
        op_park(engine, op);
    }
}

void task_ended(Engine *engine, Task *task, const char *error)
{
    /* News of a break may be waiting, if this process was stopped while its peers revoked. */
    for (int pass = 0; task->communicator && pass < 64 && frames_receive(engine, NULL); pass++) {}
    if (task->origin)
        task_release(task->origin);
    task->origin = NULL;
    if (!is_sound(engine, task, error))
        return;
    Op *op = task->op;
    if (!task->is_download) {
        op_finish(engine, op, OUTCOME_SUCCESS, ANY_RANK);
        return;
    }
    task->is_download = false;
    task->stage = STAGE_ON_HOST;
    (op->kind == OP_SEND ? send_resume : collective_resume)(engine, op);
}

void task_follow(Task *task, Op *op, int64_t deadline)
{
    Engine *engine = task->engine;
    Offload *offload = task->device->offload;
    const char *error = NULL;
    if (!task->end && !task_is_spoilt(task)) {
        void *previous = offload->enter(offload);
        error = event_record(task->device, &task->end, task->stream);
        offload->leave(offload, previous);
    }
    caller_enter(engine);
    engine->device = task->device;
    task->route = ROUTE_FOLLOW;
    task->stage = STAGE_RUNNING;
    task->op = op;
    op->task = task;
    op->deadline = deadline;
    op_adopt(engine, op);
    if (task->communicator && task->communicator->outcome) {
        task_fail_with(engine, task, task->communicator);
    } else if (op->context->phase == CONTEXT_CLOSED) { /* closing has waited for it */
        op_finish(engine, op, OUTCOME_SUCCESS, ANY_RANK);
    } else if (error) {
        fail_by_fault(engine, op, error);
    } else {
        device_watch(task);
        progress_hurry(engine);
    }
    caller_leave(engine);
}

/* For a caller that drives this task's op. It lets go of the engine while it is inside CUDA. */
bool task_attend(Engine *engine, Task *task)
{
    Device *device = task->device;
    Launch launch;
    int64_t retry_at;
    device_lock(device);
    bool launches = launch_take(device, task, &launch, &retry_at);
    device_unlock(device);
    if (!launches && task->stage != STAGE_RUNNING)
        return false;
    count_attendants(engine, -1);
    engine_unlock(engine);
    bool moved = launches ? launch_run(device, &launch) : device_poll(device);
    engine_lock(engine);
    count_attendants(engine, 1);
    return moved;
}

/* Hurrying wakes the launcher, which may have passed the task over. */
void task_unattend(Engine *engine, Task *task)
{
    task->is_reserved = false;
    if (task->op || device_is_busy(task->device))
        progress_hurry(engine);
}

/* ---- Failing, and the end ---- */

/* Whether peers may be inside NCCL for it by now. */
bool task_is_committed(const Task *task)
{
    if (task->route == ROUTE_STAGED || task->origin)
        return false;
    return task->route == ROUTE_UNCHECKED || task->stage >= STAGE_PROPOSED;
}

bool task_fail(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    Task *task = op->task;
    bool is_committed = task_is_committed(task);
    if (is_committed && task->communicator)
        communicator_break(engine, op->context, task->communicator, outcome, culprit);
    if (op->kind == OP_COLLECTIVE ? op->entry != NULL : !is_committed)
        return false;
    op_finish(engine, op, outcome, culprit);
    return true;
}

/* Other ranks may not have seen that call, so the next of its kind must be matched too. */
static void forget_kind(Engine *engine, Task *first)
{
    Context *context = first->op->context;
    Communicator *communicator = first->communicator;
    set_remove(&communicator->kinds, first->kind);
    Op *op;
    LIST_EACH(op, &context->ops, Op, in_context) {
        const Task *task = op->task;
        if (task && task != first && task->communicator == communicator && task->kind == first->kind
            && !communicator->outcome) {
            fault_report(engine, context,
                         "with check=False, a call skipped matching although the first call of its "
                         "kind did not match. Make a new group with shrink()", context->rank);
            communicator_break(engine, context, communicator, OUTCOME_UNUSABLE, context->rank);
        }
    }
}

void task_detach(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    Task *task = op->task;
    if (task->is_first_of_kind && task->stage == STAGE_UNMATCHED)
        forget_kind(engine, task);
    if (task->stage != STAGE_RUNNING || outcome != OUTCOME_SUCCESS) {
        device_abandon(task);
        device_withdraw(task);
        engine->device_is_due = true;
    }
    if (!list_empty(&task->in_context)) {
        list_remove(&task->in_context);
        context_stir(engine, op->context);
    }
    if (task->message)
        transfer_over(engine, task, outcome, culprit);
    if (!op->owner) /* see transfer_let_go */
        task_release(task);
    task->stage = STAGE_OVER;
    task->op = NULL;
    op->task = NULL;
}

/* One failure may finish other ops, so they are gathered first. */
static void fail_the_spoilt(Engine *engine, Context *context)
{
    Op **spoilt = allocate(engine_in_flight(engine) * sizeof(Op *)), *op;
    int count = 0;
    LIST_EACH(op, &context->ops, Op, in_context)
        if (op->task && op->task->stage > STAGE_WAITING && task_is_spoilt(op->task)) {
            atomic_fetch_add(&op->references, 1);
            spoilt[count++] = op;
        }
    for (int i = 0; i < count; i++) {
        Task *task = spoilt[i]->task;
        if (task && !(task->route == ROUTE_MESSAGE && transfer_reroute(engine, task)))
            is_sound(engine, task, NULL);
        op_release(spoilt[i], NULL);
    }
    free(spoilt);
}

static void review(Engine *engine, Offloading *offloading)
{
    if (offloading->has_new_break) {
        offloading->has_new_break = false;
        fail_the_spoilt(engine, offloading->context);
    }
    Task *task;
    while ((task = LIST_FIRST(&offloading->line, Task, in_context)) && task->stage == STAGE_WAITING
           && advance(engine, task)) {}
    List unreviewed;
    list_take(&unreviewed, &offloading->waiting);
    while ((task = LIST_FIRST(&unreviewed, Task, in_context))) {
        list_remove(&task->in_context);
        if (!advance(engine, task))
            list_append(&offloading->waiting, &task->in_context);
    }
}

void tasks_advance(Engine *engine)
{
    for (Offloading *each; (each = LIST_FIRST(&engine->stirred, Offloading, in_stirred));) {
        list_remove(&each->in_stirred);
        review(engine, each);
    }
}

bool tasks_have_reached(const Context *context, uint64_t key, bool has_called)
{
    Op *op;
    LIST_EACH(op, &context->ops, Op, in_context)
        if (op->kind == OP_COLLECTIVE && op->key == key && op->was_matched)
            return !(op->task ? op->task->is_behind : op->was_behind);
    return has_called;
}
