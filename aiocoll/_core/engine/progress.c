/* Who does the work, and when: the lock, callers that drive, and the progress thread.

   While callers are active the thread naps with its links unarmed, so that peers make no system
   call to reach this rank; what callers leave undone it picks up after a nap. Once they stop, or
   hand off, it arms the links and sleeps. */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "internal.h"
#include "queue_link.h"
#include "task.h"

#define NAP MILLISECOND
#define LONG_NAP (8 * MILLISECOND) /* with nothing in flight: each wake costs a computation 30 us */
#define BRIEF_NAP (100 * MICROSECOND) /* other ranks' GPUs spin until this one launches */
#define SPIN_BEFORE_YIELDING (20 * MICROSECOND)
#define COSTLY_YIELD MILLISECOND
#define THREAD_PATIENCE (100 * MICROSECOND) /* for the next chunk of a running transfer */
#define SHORTEST_POLL (20 * MICROSECOND)
#define POLL_BESIDE_WORK (800 * MICROSECOND) /* each takes the core from a computing caller */
#define IDLE_POLL (20 * MILLISECOND) /* only other ranks' questions and goodbyes can arrive */
#define THREAD_SHIFT (250 * MICROSECOND)    /* between looks at descriptors and deadlines */

void engine_lock(Engine *engine)
{
    if (pthread_mutex_trylock(&engine->mutex) == 0)
        return;
    engine->contenders++;
    pthread_mutex_lock(&engine->mutex);
    engine->contenders--;
}

void engine_unlock(Engine *engine) { pthread_mutex_unlock(&engine->mutex); }

/* A mutex is not fair: a driver that merely unlocked and locked again would starve the others. */
static void give_way(Engine *engine)
{
    engine_unlock(engine);
    do
        sched_yield();
    while (engine->contenders > 0);
    engine_lock(engine);
}

/* A busy stranger would keep the core for a whole time slice at every offer. So for a while after
   such a loss this does nothing, and returns false. */
static bool offer_core(Engine *engine, int64_t now)
{
    if (now < engine->keeps_core_until)
        return false;
    give_way(engine);
    int64_t lost = clock_now() - now;
    if (lost > COSTLY_YIELD && !engine->settings.oversubscribed)
        engine->keeps_core_until = now + smaller(32 * lost, SECOND);
    return true;
}

static void kick(Engine *engine)
{
    engine->thread_state = THREAD_WORKING;
    engine->naps_long = false;
    eventfd_write(engine->kick, 1);
}

/* More such calls are likely, and a kick for each would cost more than the naps save. */
void progress_end_long_nap(Engine *engine)
{
    engine->no_long_nap_until = clock_now() + 32 * LONG_NAP;
    kick(engine);
}

void progress_expect(Engine *engine, int64_t deadline)
{
    if (deadline >= atomic_load_explicit(&engine->next_deadline, memory_order_relaxed))
        return;
    engine->next_deadline = deadline;
    if (engine->thread_state == THREAD_ASLEEP || engine->naps_long)
        kick(engine);
}

/* The caller leaves a task behind, though it may be back for it in a moment. */
void progress_hurry(Engine *engine)
{
    engine->is_hurried = engine->device_is_due = true;
    if (engine->thread_state != THREAD_WORKING && !engine->naps_briefly)
        kick(engine);
}

static inline bool has_local_work(const Engine *engine)
{
    return !list_empty(&engine->ready) || queue_link_has_incoming(engine->loopback)
           || (engine->network && engine->network->has_work);
}

static inline bool must_poll(const Engine *engine)
{
    return engine->polled && (engine->polled->busy || engine_in_flight(engine) > 0);
}

void caller_enter(Engine *engine)
{
    engine_lock(engine);
    engine->calls++;
    engine->handed_off = false;
}

void caller_leave(Engine *engine)
{
    if (!list_empty(&engine->stirred))
        tasks_advance(engine);
    if (!list_empty(&engine->closing))
        contexts_advance_closing(engine);
    bool is_away = engine->thread_state == THREAD_ASLEEP || engine->naps_long;
    if (is_away && (has_local_work(engine) || must_poll(engine)))
        kick(engine);
    engine_unlock(engine);
}

void engine_hand_off(Engine *engine, bool caller_sleeps)
{
    engine_lock(engine);
    engine->handed_off = true;
    engine->yields_to_waiters = caller_sleeps;
    engine->stirred_at = engine->polled ? clock_now() : 0;
    if (engine->thread_state == THREAD_NAPPING)
        kick(engine);
    engine_unlock(engine);
}

bool engine_may_spin(Engine *engine, int64_t began)
{
    int64_t now = clock_now();
    engine_lock(engine);
    bool may = now - began < engine->spin && now >= engine->keeps_core_until;
    engine_unlock(engine);
    return may;
}

/* One long wait ends the spinning, so a rank that is mostly idle pays for it only once. */
void engine_note_wait(Engine *engine, int64_t lasted)
{
    int64_t longest = engine->settings.oversubscribed ? 0 : engine->settings.longest_spin;
    engine_lock(engine);
    engine->spin = lasted >= longest ? 0 : smaller(larger(engine->spin, 4 * lasted), longest);
    engine_unlock(engine);
}

static inline void wake_device(Engine *engine)
{
    if (engine->device_is_due) {
        engine->device_is_due = false;
        device_wake(engine->device);
    }
}

/* For a thread that will not drive. */
void helper_leave(Engine *engine)
{
    tasks_advance(engine);
    wake_device(engine);
    caller_leave(engine);
}

/* A bounded amount of work: a few frames, and one chunk of each step of one op. */
static bool pass(Engine *engine, const Op *awaited)
{
    bool moved = frames_receive(engine, awaited);
    if (moved && awaited && op_state(awaited) == STATE_FINISHED)
        return true;
    if (!list_empty(&engine->congested))
        moved |= frames_relieve(engine);
    Op *op = LIST_FIRST(&engine->ready, Op, in_queue);
    if (op) {
        list_remove(&op->in_queue);
        (op->kind == OP_SEND ? send_advance : run_advance)(engine, op);
        moved = true;
    }
    if (!list_empty(&engine->stirred)) {
        tasks_advance(engine);
        moved = true;
    }
    if (!list_empty(&engine->closing))
        moved |= contexts_advance_closing(engine);
    return moved;
}

/* Passes until nothing has moved for `patience`. The progress thread stops for callers. */
static bool work(Engine *engine, const Op *op, int64_t patience, int64_t until, bool is_caller)
{
    bool worked = false, awaits_launch = op && op->task && !op->task->is_launched;
    int64_t idle_since = 0;
    for (unsigned idle_passes = 0;;) {
        bool moved = pass(engine, op);
        Task *task = op ? op->task : NULL;
        if (task)
            moved |= task_attend(engine, task);
        else if (engine->device_is_due && !(op && op_state(op) >= STATE_FINISHED))
            wake_device(engine);
        worked |= moved;
        if (op && op_state(op) >= STATE_FINISHED)
            return true;
        if (awaits_launch && task && task->is_launched)
            return true;
        if (!is_caller && (engine->attendants > 0 || (!moved && engine->transfers == 0)))
            return worked;
        if (atomic_load_explicit(&engine->contenders, memory_order_relaxed) > 0)
            give_way(engine);

        if (moved) {
            idle_passes = idle_since = 0;
            if (clock_now() >= until)
                return true;
        } else if (patience == 0) {
            return worked;
        } else if (++idle_passes % 16 && !engine->settings.oversubscribed) {
            cpu_relax();
        } else {
            int64_t now = clock_now();
            idle_since = idle_since ? idle_since : now;
            /* A long message shows no progress until it is whole. */
            bool is_under_way = is_caller && engine->polled && engine->polled->busy;
            if (now >= until || now - idle_since >= patience * (is_under_way ? 4 : 1))
                return worked;
            /* The peer that this rank waits for may be waiting for this core. */
            if (engine->settings.oversubscribed || now - idle_since >= SPIN_BEFORE_YIELDING)
                offer_core(engine, now);
        }
    }
}

bool engine_drive(Engine *engine, Op *op, int64_t patience, int64_t until)
{
    if (op)
        caller_enter(engine);
    else
        engine_lock(engine);
    Task *task = op ? op->task : NULL;
    count_attendants(engine, op != NULL);
    bool worked = work(engine, op, patience, until, true);
    count_attendants(engine, -(op != NULL));
    if (task)
        task_unattend(engine, task);
    else if (engine->device_is_due)
        progress_hurry(engine);
    caller_leave(engine);
    return worked;
}

/* Spinning for a network would only keep a computing caller, or Python's poller, off the core. */
static int64_t thread_patience(const Engine *engine)
{
    if (engine->polled || engine->network)
        return engine->handed_off && engine->yields_to_waiters ? THREAD_PATIENCE : 0;
    for (int i = 0; i < engine->link_count; i++)
        if (engine->links[i]->descriptor < 0
            && engine->links[i] != queue_link_base(engine->loopback))
            return 0;
    return THREAD_PATIENCE;
}

/* Does what there is to do, and returns how long the thread may then rest. */
static int64_t shift(Engine *engine, uint64_t *calls_seen)
{
    int64_t now = clock_now();
    if (now >= engine->next_deadline)
        ops_expire(engine, now);
    /* Callers that keep coming back launch their own tasks. Helpers would be in the way. */
    if (engine->is_hurried && !engine->handed_off && now < engine->served_at + NAP) {
        engine->is_hurried = false;
        engine->naps_briefly = true;
        engine->thread_state = THREAD_NAPPING;
        return BRIEF_NAP;
    }
    engine->naps_briefly = false;
    engine->served_at = now;
    bool worked = engine->attendants == 0
                  && work(engine, NULL, thread_patience(engine), now + THREAD_SHIFT, false);
    bool callers_active = engine->calls != *calls_seen && !engine->handed_off;
    if (engine->attendants == 0 && worked) {
        engine->thread_state = THREAD_WORKING;
        engine->stirred_at = now;
        return 0;
    }
    *calls_seen = engine->calls;
    engine->naps_briefly = engine->is_hurried && !engine->handed_off;
    engine->is_hurried = false;
    if (engine->attendants > 0 || callers_active)
        engine->called_at = now;
    /* Armed, it would cost the next peer a system call, and a spinning caller its core. */
    bool expects_call = !engine_in_flight(engine) && now - engine->called_at < engine->spin;
    if (engine->called_at == now || expects_call || engine->naps_briefly) {
        engine->thread_state = THREAD_NAPPING;
        engine->naps_long = expects_call && !engine->naps_briefly && !engine->polled
                            && list_empty(&engine->congested) && now >= engine->no_long_nap_until;
        return engine->naps_briefly ? BRIEF_NAP : engine->naps_long ? LONG_NAP : NAP;
    }
    for (int i = 0; i < engine->link_count; i++)
        engine->links[i]->arm(engine->links[i]);
    if (pass(engine, NULL) || engine->device_is_due || has_local_work(engine)) {
        engine->stirred_at = now;
        return 0;
    }
    if (must_poll(engine)) { /* the longer it has been quiet, the longer it is likely to stay so */
        engine->thread_state = THREAD_NAPPING;
        bool caller_waits = engine->handed_off && engine->yields_to_waiters;
        int64_t shortest = engine->transfers && !caller_waits ? POLL_BESIDE_WORK : SHORTEST_POLL;
        return smaller(larger((now - engine->stirred_at) / 4, shortest), NAP);
    }
    engine->thread_state = THREAD_ASLEEP;
    int64_t rest = larger(engine->next_deadline - clock_now(), 0);
    return engine->polled ? smaller(rest, IDLE_POLL) : rest;
}

static void *progress_thread(void *argument)
{
    Engine *engine = argument;
    pthread_setname_np(pthread_self(), "aiocoll");
    struct pollfd watched[1 + MAX_LINKS] = {{.fd = engine->kick, .events = POLLIN}};
    uint64_t calls_seen = 0;
    engine_lock(engine);
    while (!engine->stopping) {
        running_time(0);
        int64_t rest = smaller(shift(engine, &calls_seen), LOOK_INTERVAL);
        for (int i = 0; i < engine->link_count; i++) {
            Link *link = engine->links[i];
            link->flush(link);
            bool is_muted = engine->network && link == engine->network->link
                            && engine->thread_state != THREAD_ASLEEP;
            watched[1 + i] = (struct pollfd){is_muted ? -1 : link->descriptor, POLLIN};
        }
        /* A waiter that this thread has woken, or its loop's timers, may need this core. */
        if (rest == 0 && engine->handed_off && engine->yields_to_waiters
            && !offer_core(engine, clock_now()))
            rest = MICROSECOND; /* a sleep makes way too, and keeps this thread's share */
        engine_unlock(engine);

        int events, naps = 0;
        do {
            struct timespec limit = {rest / SECOND, rest % SECOND};
            events = ppoll(watched, 1 + engine->link_count, &limit, NULL);
        } while (events == 0 && rest == NAP && engine->attendants > 0
                 && ++naps < LOOK_INTERVAL / LONG_NAP && clock_now() < engine->next_deadline);
        eventfd_t kicks;
        if (watched[0].revents)
            eventfd_read(engine->kick, &kicks);

        engine_lock(engine);
        engine->thread_state = THREAD_WORKING;
        engine->naps_long = false;
        for (int i = 0; i < engine->link_count; i++)
            if (watched[1 + i].revents)
                engine->links[i]->woken(engine->links[i]);
    }
    engine_unlock(engine);
    return NULL;
}

int thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
    /* Signals must interrupt the threads that run Python. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

int engine_start(Engine *engine)
{
    if ((engine->kick = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0)
        return errno;
    int error = thread_start(&engine->thread, progress_thread, engine);
    if (error)
        close(engine->kick);
    engine->started = !error;
    return error;
}

void progress_stop(Engine *engine)
{
    engine_lock(engine);
    bool running = engine->started && !engine->stopping;
    engine->stopping = true;
    if (running)
        kick(engine);
    engine_unlock(engine);
    if (running) {
        pthread_join(engine->thread, NULL);
        engine_lock(engine);
        engine->thread_state = THREAD_WORKING; /* nobody kicks a working thread */
        engine_unlock(engine);
        close(engine->kick);
    }
}
