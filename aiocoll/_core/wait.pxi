# How a caller waits: it drives the engine for a moment, and then sleeps.

cdef extern from *:
    """
    /* The time that awaits may take out of one pass of this thread's loop. */
    typedef struct { int64_t ends; uint64_t number; } TimeSlice;
    static _Thread_local TimeSlice time_slice;

    static void set_am_send(PyObject *type, void *send)
    {
        ((PyTypeObject *)type)->tp_as_async->am_send = (sendfunc)send;
    }
    """
    ctypedef struct TimeSlice:
        int64_t ends
        uint64_t number
    TimeSlice time_slice
    void set_am_send(object, void *)
    const int PYGEN_RETURN
    void Py_INCREF(object)

# Taking the GIL back from a busy thread costs milliseconds, so the first look keeps it.
cdef int64_t GLANCE = 5 * MICROSECOND
# Longer than a sleeping peer needs to wake, or two ranks would keep each other asleep.
cdef int64_t PATIENCE = 200 * MICROSECOND
cdef int64_t TIME_SLICE = 400 * MICROSECOND
cdef int64_t SHARED_TIME_SLICE = 1200 * MICROSECOND  # Other ranks have the core for most of it.
# A transfer that takes more time slices than this moves to the progress thread.
cdef int SLICES_ON_LOOP = 25
# A signal that another thread received does not end this thread's sleep.
cdef int64_t SIGNAL_INTERVAL = 50 * MILLISECOND

cdef enum Progress:
    OVER
    BUSY  # Time ran out while data was moving.
    IDLE


cdef inline bint glance(Work work) except -1:
    cdef Engine engine = work.group.engine
    if not work.is_over() and not engine.queues:
        engine_drive(engine.c, work.op, GLANCE, work.op.started + GLANCE)
    return work.is_over()


cdef Progress attend(Work work, int64_t patience, int64_t until) except *:
    """Drive until the work is over, nothing has moved for `patience`, or `until`."""
    cdef Engine engine = work.group.engine
    cdef Op *op
    cdef int64_t now = clock_now(), moved_at = now
    cdef bint moved = False
    while not work.is_over():
        op = work.unfinished_op()
        if engine.queues:
            engine.attended_at = now
            moved = engine.pump(True)
            if not work.is_over():
                with nogil:
                    moved |= engine_drive(engine.c, op, 0, until)
                    if not moved and (engine.oversubscribed or now - moved_at > 20 * MICROSECOND):
                        sched_yield()
        elif patience:
            with nogil:
                moved = engine_drive(engine.c, op, patience, until)
        else:
            moved = engine_drive(engine.c, op, 0, until)
        if work.is_over():
            break
        now = clock_now()
        if moved and (engine.queues or now >= until or op_state(op) == STATE_FINISHED):
            moved_at = now
        if now - moved_at >= patience:
            engine.after_call()
            return IDLE
        if now >= until:
            engine.after_call()
            return BUSY
    engine.after_call()
    return OVER


cdef int give_up(Work work) except -1:
    """A wait was cancelled or interrupted."""
    if work.waiters == 0 and not work.subscriptions:
        work.withdraw()
    return 0


cdef int block_on(Work work, int64_t timeout) except -1:
    work.check_usable()
    work.observed = True
    if glance(work):
        return 0
    cdef int64_t deadline = deadline_after(clock_now(), timeout)
    cdef bint over
    work.waiters += 1
    try:
        try:
            over = block_until(work, deadline)
        finally:
            work.waiters -= 1
    except BaseException:
        give_up(work)
        raise
    if not over:
        raise work.group._wait_timed_out(work._call(), timeout / 1e9)
    return 0


cdef int cancel_requests() except -1:
    loop = running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    return 0 if task is None else task.cancelling()


cdef int check_interrupts(int requests_before) except -1:
    """Under asyncio.run, Ctrl-C raises nothing: it cancels the task that this wait blocks."""
    PyErr_CheckSignals()
    if cancel_requests() > requests_before:
        raise asyncio.CancelledError
    return 0


cdef bint block_until(Work work, int64_t deadline) except -1:
    cdef Progress progress
    cdef int requests = -1
    while True:
        progress = attend(work, PATIENCE, min(deadline, clock_now() + SIGNAL_INTERVAL))
        if progress == OVER:
            return True
        if requests < 0:
            requests = cancel_requests()
        check_interrupts(requests)
        if clock_now() >= deadline:
            return False
        if progress == IDLE:
            sleep_on(work, deadline, requests)


cdef int sleep_on(Work work, int64_t deadline, int requests) except -1:
    """Until the work is over, or has data that this thread can move."""
    cdef Waker waker = thread_waker()
    cdef Alarm alarm = Alarm(work, waker, None)
    cdef int64_t now = clock_now()
    try:
        if alarm.watch(True):
            work.group.engine.hand_off(True)
        while alarm.watch_id in waker.alarms and now < deadline:
            with nogil:
                mailbox_sleep(waker.mailbox, min(deadline - now, SIGNAL_INTERVAL))
            waker.collect()
            check_interrupts(requests)
            now = clock_now()
    finally:
        alarm.clear()
    return 0


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Ready:
    """The iterator of an await that need not suspend."""

    cdef object value

    def __await__(self):  # Gives the type the table that holds am_send.
        return self

    def __iter__(self):
        return self

    def __next__(self):
        raise StopIteration(self.value)


cdef int send_ready(Ready ready, PyObject *argument, PyObject **result) noexcept:
    Py_INCREF(ready.value)
    result[0] = <PyObject *>ready.value
    return PYGEN_RETURN


set_am_send(Ready, <void *>send_ready)  # Spares the interpreter a StopIteration.


cdef object await_work(Work work):
    work.check_usable()
    work.observed = True
    if work.op.started >= time_slice.ends:
        return suspend(work, 0)
    if not glance(work):
        progress = attend(work, PATIENCE, time_slice.ends)
        if progress != OVER:
            return suspend(work, SLICES_ON_LOOP if progress == IDLE else 0)
    cdef Ready ready = Ready.__new__(Ready)
    ready.value = work.outcome()
    return ready


cdef void begin_slice(Work work, uint64_t last_seen) noexcept:
    """Called after a suspension. Tasks that resume in one pass of the loop share one time slice."""
    if time_slice.number == last_seen:
        time_slice.number += 1
        length = SHARED_TIME_SLICE if work.group.engine.oversubscribed else TIME_SLICE
        time_slice.ends = clock_now() + length


def wake(future):
    if not future.done():
        future.set_result(None)


def suspend(Work work, int slices_taken):
    cdef uint64_t last_seen = time_slice.number
    cdef Alarm alarm = None
    work.waiters += 1
    try:
        try:
            while slices_taken < SLICES_ON_LOOP:
                yield
                begin_slice(work, last_seen)
                last_seen = time_slice.number
                if work.is_over() or clock_now() >= time_slice.ends:
                    break
                if attend(work, PATIENCE, time_slice.ends) != BUSY:
                    break
                slices_taken += 1
            if not work.is_over():
                loop = asyncio.get_running_loop()
                future = loop.create_future()
                alarm = Alarm(work, loop_waker(loop), functools.partial(wake, future))
                alarm.set()
                work.group.engine.hand_off(True)
                yield from future
                begin_slice(work, last_seen)
        finally:
            work.waiters -= 1
            if alarm is not None:
                alarm.clear()
    except BaseException:
        give_up(work)
        raise
    return work.outcome()


@cython.final
cdef class Subscription:
    """One done callback."""

    cdef Work work
    cdef object loop, callback, context
    cdef Alarm alarm
    cdef uint64_t last_seen

    def start(self):
        if self.work is None:
            return
        begin_slice(self.work, self.last_seen)
        if clock_now() < time_slice.ends:
            attend(self.work, PATIENCE, time_slice.ends)
        if not self.work.is_over():
            self.work.group.engine.hand_off(True)
        self.alarm = Alarm(self.work, loop_waker(self.loop), self.fire)
        self.alarm.set()

    def fire(self):
        cdef Work work = self.work
        self.end()
        if work.op.kind == OP_RECEIVE and not work.failed():
            work.consume()
        self.loop.call_soon(self.callback, work, context=self.context)

    cdef int end(self) except -1:
        self.work.subscriptions.remove(self)
        if self.alarm is not None:
            self.alarm.clear()
        self.work = self.alarm = None
        return 0


cdef int subscribe(Work work, callback, context) except -1:
    cdef Subscription subscription = Subscription()
    subscription.work, subscription.loop = work, work.get_loop()
    subscription.callback, subscription.context = callback, context
    subscription.last_seen = time_slice.number
    subscription.loop.call_soon(subscription.start)
    work.observed = True
    if work.subscriptions is None:
        work.subscriptions = []
    work.subscriptions.append(subscription)
    return 0


cdef int unsubscribe(Work work, callback) except -1:
    cdef Subscription subscription
    cdef int removed = 0
    for subscription in list(work.subscriptions or ()):
        if subscription.callback == callback:
            subscription.end()
            removed += 1
    return removed
