# Wakers carry completions from the engine to a loop, a blocked thread or the service thread.

cdef uint64_t last_watch_id = 0
cdef Waker the_service_waker = None
# A loop holds its waker for as long as it is open, and the waker holds the loop's id in use.
cdef object loop_wakers = weakref.WeakValueDictionary()
cdef object thread_wakers = threading.local()
cdef list inherited_wakers = []


@cython.final
cdef class Waker:
    cdef Mailbox *mailbox
    cdef dict alarms  # by watch_id
    cdef object loop
    cdef object __weakref__

    def __cinit__(self):
        self.alarms = {}
        self.mailbox = mailbox_new()
        if not self.mailbox:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        if self.mailbox:
            mailbox_release(self.mailbox)

    def ring(self):
        mailbox_ring(self.mailbox)

    def sleep(self, double seconds):
        """Sleep until it rings, a signal arrives or the time is up. Says whether it rang."""
        cdef bint rang
        with nogil:
            if seconds == 0:
                sched_yield()
            rang = mailbox_sleep(self.mailbox, <int64_t>(seconds * 1e9))
        return rang

    cdef list collect(self):
        cdef list due = []
        cdef Watch *watch = mailbox_collect(self.mailbox)
        cdef Watch *collected
        while watch:
            collected, watch = watch, watch.next
            alarm = self.alarms.pop(collected.watch_id, None)
            free(collected)
            if alarm is not None:
                due.append(alarm)
        return due

    def dispatch(self):
        """Run the callbacks of all that has finished."""
        cdef Alarm alarm
        failure = None
        for alarm in self.collect():
            try:
                if alarm.watch_id:  # An earlier callback may have cleared it.
                    alarm.set()
            except BaseException as error:
                failure = error
        if failure is not None:
            raise failure


@cython.final
cdef class Alarm:
    """Calls `callback()` from the waker's owner once the work is over."""

    cdef Work work
    cdef Waker waker
    cdef object callback
    cdef uint64_t watch_id

    def __init__(self, Work work, Waker waker, callback):
        self.work, self.waker, self.callback = work, waker, callback

    cdef bint watch(self, bint when_matched) except -1:
        """False if something has finished since the caller looked."""
        global last_watch_id
        cdef Work work = self.work
        cdef CEngine *engine = work.group.engine.c
        cdef Op *op = work.unfinished_op()
        self.clear()
        last_watch_id += 1
        self.watch_id = last_watch_id
        self.waker.alarms[self.watch_id] = self
        if work.partner is not None and op == work.op:
            engine_watch(engine, work.partner.op, self.waker.mailbox, self.watch_id, when_matched)
        if engine_watch(engine, op, self.waker.mailbox, self.watch_id, when_matched):
            if not work.is_over():
                return True
        self.clear()
        return False

    cdef int set(self) except -1:
        while not self.work.is_over():
            if self.watch(False):
                return 0
        self.clear()
        self.callback()
        return 0

    cdef int clear(self) except -1:
        cdef Engine engine = self.work.group.engine
        if self.watch_id and not engine.is_inherited():
            engine_unwatch(engine.c, self.work.op, self.watch_id)
            if self.work.partner is not None:
                engine_unwatch(engine.c, self.work.partner.op, self.watch_id)
            self.waker.alarms.pop(self.watch_id, None)
        self.watch_id = 0
        return 0


cpdef Waker service_waker():
    global the_service_waker
    if the_service_waker is None:
        the_service_waker = Waker()
    return the_service_waker


cdef Waker loop_waker(loop):
    cdef Waker waker = loop_wakers.get(id(loop))
    if waker is None:
        waker = Waker()
        waker.loop = loop
        loop.add_reader(mailbox_descriptor(waker.mailbox), waker.dispatch)
        loop_wakers[id(loop)] = waker
    return waker


cdef Waker thread_waker():
    waker = getattr(thread_wakers, "waker", None)
    if waker is None:
        waker = thread_wakers.waker = Waker()
    return waker


cdef int forget_wakers() except -1:
    """A forked child must not drain the descriptors that it shares with its parent."""
    global the_service_waker, loop_wakers, thread_wakers
    inherited_wakers.append(the_service_waker)
    the_service_waker = None
    loop_wakers = weakref.WeakValueDictionary()
    thread_wakers = threading.local()
    return 0
