# The engine as a Python object, and the queues through which a Python link meets it.

cdef extern from "sched.h" nogil:
    int sched_yield()

# A forked child has its parent's objects, but neither its threads nor its shared memory.
cdef int fork_count = 0


def forget_parent():
    global fork_count, written_memory, read_memory, last_loop
    fork_count += 1
    running_time_forget_parent()
    last_loop = None
    written_memory = read_memory = NULL
    inherited = [*devices, *lingering]
    devices.clear()
    lingering.clear()
    return inherited, forget_wakers()


fork.in_child(forget_parent)

RECORD_BYTES = sizeof(Record)
MAX_OPERATIONS = MAX_IN_FLIGHT


def running_time(int64_t since=0):
    """The seconds since a `time.monotonic_ns()`, less those in which this process was stopped."""
    return c_running_time(since) / 1e9


def select_kernels(name=None):
    """Use the named instruction set, or the best. Returns its name, or None if it is missing."""
    cdef const char *chosen
    if name is None:
        chosen = kernels_select(NULL)
    else:
        chosen = kernels_select(name.encode())
    return chosen.decode() if chosen else None


select_kernels()


def call_in_default_float_mode(function):
    """As the kernels run, whatever this thread does with denormals and rounding."""
    cdef FloatMode callers = float_mode()
    set_float_mode(DEFAULT_MODE)
    try:
        return function()
    finally:
        set_float_mode(callers)


@cython.final
@cython.no_gc
cdef class Frame:
    """A frame's bytes, as a buffer. Dropping an outgoing one tells the engine that it is sent."""

    cdef QueuedFrame *frame
    cdef Engine sender

    def __init__(self, size_t nbytes):
        if nbytes < <size_t>HEADER_BYTES or self.frame:
            raise ValueError(f"no frame is {nbytes} bytes long")
        self.frame = queued_frame_new(nbytes - HEADER_BYTES)

    def __dealloc__(self):
        if self.sender is None:
            queued_frame_free(self.frame)
        else:
            queue_link_sent(self.sender.queues, self.frame)

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        if not self.frame:
            raise BufferError("this frame has been delivered")
        PyBuffer_FillInfo(
            buffer, self, &self.frame.header, HEADER_BYTES + self.frame.bytes, False, flags
        )


@cython.final
@cython.no_gc_clear
cdef class Engine:
    """One rank of one world. Each route is a native link, or `link`, the one Python link."""

    cdef CEngine *c
    cdef QueueLink *queues
    cdef Waker service
    cdef void *history
    cdef size_t history_bytes
    cdef int fork_count, size
    cdef bint pumping, was_driving, stopped, oversubscribed
    cdef int64_t attended_at
    cdef readonly object link
    cdef readonly object trace
    cdef public bint drowsy  # The service thread must be woken before it will poll the link.

    def __init__(self, network, link, int history_file, size_t history_bytes, trace):
        cdef int rank = network.rank
        routes, tuning, oversubscribed = network.routes, network.tuning, network.oversubscribed
        self.fork_count = fork_count
        self.size = len(routes)
        self.service = service_waker()
        self.link = link
        self.trace = trace
        self.oversubscribed = oversubscribed
        cdef int kind = MAP_SHARED if history_file >= 0 else MAP_PRIVATE | MAP_ANONYMOUS
        cdef void *history = mmap(
            NULL, history_bytes, PROT_READ | PROT_WRITE, kind, history_file, 0
        )
        if history == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.history, self.history_bytes = history, history_bytes
        if link is not None:
            self.queues = queue_link_new(
                self.size, link.frame_bytes, link.window_bytes, self.service.mailbox
            )

        cdef Settings settings
        settings.rank, settings.size = rank, self.size
        settings.chunk_bytes, settings.inline_bytes = tuning.chunk_bytes, tuning.inline_bytes
        settings.eager_bytes, settings.credit_bytes = tuning.eager_bytes, tuning.credit_bytes
        settings.oversubscribed, settings.tracing = oversubscribed, trace is not None
        settings.uncached_bytes = tuning.uncached_bytes
        settings.longest_spin = parse_duration(_settings.spin())
        cdef cnp.ndarray processes = np.array(network.processes, np.uint64)
        settings.processes = <uint64_t *>cnp.PyArray_DATA(processes)
        settings.history = <Record *>history
        settings.history_length = history_bytes // sizeof(Record)
        cdef Link **links = <Link **>allocate_zeroed(self.size * sizeof(Link *))
        cdef void *sockets = NULL
        try:
            for peer, route in enumerate(routes):
                if peer == rank:
                    continue
                if route is link:
                    links[peer] = queue_link_base(self.queues)
                else:
                    links[peer] = <Link *>PyCapsule_GetPointer(route.capsule, "aiocoll.Link")
                    sockets = sockets or PyCapsule_GetContext(route.capsule)
            self.c = engine_new(&settings, links, <Network *>sockets, self.service.mailbox)
        finally:
            free(links)
        cdef int error = engine_start(self.c)
        if error:
            raise OSError(error, f"cannot start the progress thread: {os.strerror(error)}")

    def __dealloc__(self):
        if self.is_inherited():
            return
        if self.c:
            engine_free(self.c)
        if self.queues:
            queue_link_free(self.queues)
        if self.history:
            munmap(self.history, self.history_bytes)

    cdef inline bint is_inherited(self) noexcept:
        return self.fork_count != fork_count

    def stop(self):
        """Let go of the links, once every group is closed."""
        while self.pumping:
            time.sleep(0.0001)
        self.pumping = True  # For good.
        try:
            if self.queues:
                self.send_queued()
        finally:
            self.stopped = True
            with nogil:
                engine_stop(self.c)

    @property
    def in_flight(self):
        return engine_in_flight(self.c)

    cdef bint send_queued(self) except -1:
        cdef bint moved = False
        cdef Frame frame
        while queue_link_has_outgoing(self.queues):
            frame = Frame.__new__(Frame)
            engine_lock(self.c)
            frame.frame = queue_link_take(self.queues)
            engine_unlock(self.c)
            frame.sender = self
            self.link.send(frame.frame.peer, frame)
            moved = True
        return moved

    cdef bint pump(self, bint polls) except -1:
        """Move frames between the engine and its Python link. Says whether any moved."""
        if self.pumping:
            return False  # The thread that is at it looks at the queue again before it leaves.
        cdef bint moved, arrived
        self.pumping = True
        try:
            moved = self.send_queued()
            if polls:
                arrived = self.link.poll(self)
                # Nothing but driving retries what found the link full, or what time cut short.
                if queue_link_was_full(self.queues) or arrived or self.was_driving:
                    with nogil:
                        self.was_driving = engine_drive(
                            self.c, NULL, 0, clock_now() + 200 * MICROSECOND
                        )
                    moved |= arrived or self.was_driving
            return self.send_queued() or moved
        finally:
            self.pumping = False

    cdef inline int after_call(self) except -1:
        """Send what a call has queued, and see that someone polls for the answer."""
        if self.queues:
            self.pump(False)
            if self.drowsy:
                self.drowsy = False
                mailbox_ring(self.service.mailbox)
        return 0

    cdef void hand_off(self, bint caller_sleeps) noexcept:
        engine_hand_off(self.c, caller_sleeps)
        if self.queues:
            self.attended_at = 0
            mailbox_ring(self.service.mailbox)

    def pump_unattended(self):
        """Pump for the service thread, which would only fight a waiter for the GIL."""
        if clock_now() - self.attended_at < 500 * MICROSECOND:
            return self.pump(False)
        return self.pump(True)

    def deliver(self, int peer, Frame frame not None):
        """Take a frame that has arrived from `peer`."""
        if not frame.frame or frame.sender is not None:
            raise ValueError("only a new Frame can be delivered, and only once")
        if not 0 <= peer < self.size:
            raise ValueError(f"there is no rank {peer}")
        if self.stopped:
            return
        frame.frame.peer = peer
        engine_lock(self.c)
        queue_link_deliver(self.queues, frame.frame)
        engine_unlock(self.c)
        frame.frame = NULL

    def lose(self, int peer):
        """Note that nothing more will come from `peer`."""
        cdef Frame frame = Frame(HEADER_BYTES)
        frame.frame.lost = True
        self.deliver(peer, frame)

    def notify(self, int peer, bytes payload, bint is_echoed=False):
        engine_notify(self.c, peer, payload, len(payload), is_echoed)
        self.after_call()

    def next_notice(self):
        cdef int peer
        cdef size_t length
        cdef char *payload = engine_next_notice(self.c, &peer, &length)
        if not payload:
            return None
        try:
            return peer, payload[:length]
        finally:
            free(payload)

    def next_failure(self):
        cdef void *owner = engine_next_failure(self.c)
        return <object>owner if owner else None

    def has_called(self, uint64_t context, uint64_t key, int turn, bint is_matched):
        return engine_has_called(self.c, context, key, turn, is_matched)

    def has_unsent(self):
        """Whether frames would be lost if the process ended now."""
        if self.queues and (queue_link_has_outgoing(self.queues) or <bint>self.link.busy):
            return True
        return engine_has_unsent(self.c)

    def is_lost(self, int peer):
        return engine_is_lost(self.c, peer)
