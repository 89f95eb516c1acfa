/* Launching the task whose turn it is.

   A caller that drives launches what cannot block. The launcher thread takes the rest: first uses,
   in which NCCL connects, and what needs Python. It takes all while no caller drives. */
#include "device.h"

#define MOST_SIGNATURES 65536

bool has_launched(const Communicator *communicator, uint64_t signature)
{
    return communicator->handle && set_has(&communicator->signatures, signature);
}

static bool may_block(const Task *task)
{
    return task->queue != QUEUE_LOCAL && !has_launched(task->communicator, task->signature);
}

static bool suits_caller(const Task *task, const Task *driven)
{
    bool is_own = task->is_sync && (task == driven || task->partner == driven);
    return !task->needs_preparing && (is_own || !task->has_kernels) && !may_block(task);
}

/* A synchronous unchecked call is due as soon as it is submitted. Any thread that is awake could
   take it before its caller has begun to drive. */
static bool is_for_another(const Task *task, const Task *driven)
{
    return task->is_reserved && task != driven && suits_caller(task, task);
}

/* The halves of a sendrecv form one NCCL group if they are neighbours in the order. That only
   loosens the order, so each rank may choose for itself. But not at a first use: NCCL then
   connects to one peer after the other, in an order of its own. And not with one peer for both,
   which must group them too: that is a swap, which transfers.c agrees on. */
static bool may_join(const Task *task, const Task *other)
{
    return other->communicator == task->communicator && other->stream == task->stream
           && other->peer != task->peer && !may_block(task) && !may_block(other);
}

/* False if it is to wait for its partner. */
static bool gather(Device *device, Task *task, Launch *launch, int64_t *retry_at)
{
    *launch = (Launch){.tasks = {task}, .count = 1};
    if (task->swap) { /* on both ranks, the later half moves up to the earlier */
        launch->tasks[launch->count++] = task->swap;
        return task->swap->is_decided;
    }
    Task *partner = task->partner;
    if (!partner || task->queue != QUEUE_ORDERED)
        return true;
    List *next = task->in_device.next;
    if (next == &partner->in_device && partner->is_decided) {
        if (may_join(task, partner))
            launch->tasks[launch->count++] = partner;
        return true;
    }
    bool is_alone = next == &partner->in_device || next == &device->queues[QUEUE_ORDERED];
    if (!is_alone || may_block(task) || clock_now() >= task->waits_until)
        return true;
    *retry_at = task->waits_until;
    return false;
}

static void claim(Device *device, Launch *launch)
{
    Task *first = launch->tasks[0];
    for (int i = 0; i < launch->count; i++) {
        Task *task = task_hold(launch->tasks[i]);
        list_remove(&task->in_device);
        task->is_queued = false;
        task_unpair(task);
        task_unswap(task);
    }
    device->launch = launch;
    if (first->queue == QUEUE_LOCAL)
        return;
    launch->communicator = communicator_retain(first->communicator);
    launch->communicator->users++;
    Latest *latest = &device->latest[first->queue];
    if (device->orders_communicators && latest->communicator && first->command_count
        && latest->communicator != first->communicator && latest->stream != first->stream) {
        launch->before = *latest;
        if (latest->end)
            latest->end->references++;
    }
}

/* `driven` is the caller's own task, or NULL for the launcher. */
bool launch_take(Device *device, const Task *driven, Launch *launch, int64_t *retry_at)
{
    for (int queue = 0; queue < QUEUE_COUNT && !device->launch; queue++) {
        Task *task = LIST_FIRST(&device->queues[queue], Task, in_device);
        if (!task || !task->is_decided || is_for_another(task, driven)
            || !gather(device, task, launch, retry_at))
            continue;
        if (driven && !(suits_caller(task, driven)
                        && suits_caller(launch->tasks[launch->count - 1], driven))) {
            helper_wake(device, &device->launcher);
            continue;
        }
        launch->thread = pthread_self();
        launch->is_by_launcher = !driven;
        claim(device, launch);
        return true;
    }
    return false;
}

static const char *connect_if_new(Device *device, Communicator *communicator)
{
    if (communicator->handle || communicator->is_broken)
        return NULL;
    void *handle = NULL;
    const char *error = device->offload->connect(device->offload, &handle, communicator->id,
                                                 communicator->rank, communicator->size);
    device_lock(device);
    communicator->handle = error ? NULL : handle;
    device_unlock(device);
    return error;
}

/* NCCL's kernels of two communicators must not overtake each other. */
static const char *follow_latest(Device *device, Latest *before, uintptr_t stream)
{
    Offload *offload = device->offload;
    if (offload->is_capturing(offload, stream))
        return NULL;
    if (!before->end && !offload->is_capturing(offload, before->stream))
        event_record(device, &before->end, before->stream); /* a stream that has gone is done */
    return before->end ? offload->wait(offload, stream, before->end->handle) : NULL;
}

static const char *run_commands(Launch *launch, Task *task, int from, int to)
{
    Offload *offload = task->device->offload;
    Communicator *communicator = launch->communicator;
    void *handle = communicator ? communicator->handle : NULL;
    bool is_in_group = false;
    for (int i = from; i < to; i++) {
        Command command = task->commands[i];
        if (!is_in_group && communicator && communicator->is_broken)
            break;
        if (task->route == ROUTE_MESSAGE && i == task->transfer) {
            command.peer = task->peer;
            if (!command.count || !(communicator || task->origin))
                continue; /* it is empty, or a send to this rank */
            if (task->origin) {
                command.kind = COMMAND_COPY;
                command.source = task->origin->buffer;
            }
        }
        const char *error = command.kind == COMMAND_CALL_BACK
                                ? task->call_back(task->owner, command.count)
                                : offload->run(offload, &command, handle, task->stream);
        if (command.kind == COMMAND_GROUP_START || command.kind == COMMAND_GROUP_END)
            is_in_group = command.kind == COMMAND_GROUP_START;
        if (error && is_in_group)
            offload->run(offload, &(Command){.kind = COMMAND_GROUP_END}, handle, task->stream);
        if (error)
            return error;
    }
    return NULL;
}

/* The commands from here on write the caller's array, and are left out if it has given up. */
static int first_write(const Task *task)
{
    if (task->queue == QUEUE_LOCAL)
        return 0;
    return task->route == ROUTE_MESSAGE ? task->transfer + 1 : task->command_count;
}

static bool may_write(Task *task)
{
    device_lock(task->device);
    bool may = task->is_writing = !task->is_abandoned;
    device_unlock(task->device);
    return may;
}

static const char *run_as_group(Launch *launch)
{
    Task *first = launch->tasks[0];
    Offload *offload = first->device->offload;
    void *handle = launch->communicator->handle;
    const char *error = NULL;
    for (int i = 0; i < 2 && !error; i++)
        error = run_commands(launch, launch->tasks[i], 0, launch->tasks[i]->transfer);
    if (error || (error = offload->run(offload, &(Command){COMMAND_GROUP_START}, handle, 0)))
        return error;
    for (int i = 0; i < 2 && !error; i++) {
        Task *task = launch->tasks[i];
        error = run_commands(launch, task, task->transfer, task->transfer + 1);
    }
    const char *at_end = offload->run(offload, &(Command){COMMAND_GROUP_END}, handle, 0);
    return at_end ? at_end : error;
}

static const char *run(Device *device, Launch *launch)
{
    Offload *offload = device->offload;
    Task *first = launch->tasks[0];
    const char *error = NULL;
    if (launch->communicator)
        error = connect_if_new(device, launch->communicator);
    if (!error && first->needs_preparing)
        error = first->call_back(first->owner, PREPARE);
    for (int i = 0; i < launch->count && !error; i++)
        if (launch->tasks[i]->start)
            error = offload->wait(offload, first->stream, launch->tasks[i]->start->handle);
    if (!error && first->origin && first->origin->end && first->origin->stream != first->stream)
        error = offload->wait(offload, first->stream, first->origin->end->handle);
    if (!error && launch->before.communicator)
        error = follow_latest(device, &launch->before, first->stream);
    if (!error)
        error = launch->count == 2 ? run_as_group(launch)
                                   : run_commands(launch, first, 0, first_write(first));
    for (int i = 0; i < launch->count; i++) {
        Task *task = launch->tasks[i];
        if (!error && first_write(task) < task->command_count && may_write(task))
            error = run_commands(launch, task, first_write(task), task->command_count);
        /* Even after an error: what has been launched may still use the arrays. */
        const char *unrecorded =
            task->is_tracked ? event_record(device, &task->end, task->stream) : NULL;
        error = error ? error : unrecorded;
    }
    return error;
}

static void note_latest(Device *device, const Launch *launch)
{
    const Task *task = launch->tasks[launch->count - 1];
    Latest *latest = &device->latest[task->queue];
    event_release(device, &latest->end);
    communicator_release(latest->communicator);
    *latest = (Latest){communicator_retain(launch->communicator), task->stream, task->end};
    if (task->end)
        task->end->references++;
}

/* Under the device's lock. Its streams may be destroyed after this. */
void launch_forget(Device *device, Communicator *communicator)
{
    for (int queue = 0; queue < QUEUE_COUNT; queue++) {
        Latest *latest = &device->latest[queue];
        if (latest->communicator == communicator && !latest->end) {
            communicator_release(communicator);
            latest->communicator = NULL;
        }
    }
}

static void note_signature(Table *signatures, uint64_t signature)
{
    if (set_has(signatures, signature))
        return;
    if (signatures->count >= MOST_SIGNATURES)
        set_clear(signatures);
    set_add(signatures, signature);
}

static bool release(Device *device, Launch *launch)
{
    Communicator *communicator = launch->communicator;
    device_lock(device);
    bool is_current = device->launch == launch, has_news = false;
    if (is_current)
        device->launch = NULL;
    for (int i = 0; i < launch->count; i++) {
        Task *task = launch->tasks[i];
        has_news |= task->is_writing;
        task->is_writing = false;
        if (communicator && task->signature)
            note_signature(&communicator->signatures, task->signature);
    }
    if (communicator) {
        communicator->users--;
        has_news |= !communicator->engine || communicator->is_broken;
        const Task *first = launch->tasks[0];
        if (is_current && first->command_count && (communicator->engine || first->end))
            note_latest(device, launch);
        event_release(device, &launch->before.end);
    }
    if (has_news)
        pthread_cond_broadcast(&device->changed);
    device_unlock(device);
    return is_current;
}

bool launch_run(Device *device, Launch *launch)
{
    void *previous = device->offload->enter(device->offload);
    const char *error = run(device, launch);
    device->offload->leave(device->offload, previous);
    /* Under the engine's lock, so that tasks are watched in the order of their launches. */
    Engine *engine = launch->tasks[0]->engine;
    engine_lock(engine);
    bool is_current = release(device, launch);
    for (int i = 0; i < launch->count; i++) {
        task_launched(engine, launch->tasks[i], error);
        task_release(launch->tasks[i]);
    }
    communicator_release(launch->communicator);
    (launch->is_by_launcher ? helper_leave : caller_leave)(engine);
    return is_current;
}

void *launcher_thread(void *argument)
{
    Device *device = argument;
    device_thread_begins(device, "aiocoll launch");
    for (;;) {
        Launch launch;
        int64_t retry_at = NEVER;
        if (launch_take(device, NULL, &launch, &retry_at)) {
            helper_wake(device, &device->watcher); /* it notices if this never returns */
            device_unlock(device);
            bool is_current = launch_run(device, &launch);
            device_lock(device);
            if (!is_current) /* another launcher has taken over */
                break;
            if (!list_empty(&device->running))
                helper_wake(device, &device->watcher);
        } else if (device->groups) {
            device->launcher.is_idle = true;
            device_sleep(device, &device->launcher.wake, retry_at);
        } else {
            device->launcher.is_alive = false;
            break;
        }
    }
    device_thread_ends(device);
    return NULL;
}
