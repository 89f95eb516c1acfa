# Future: the state behind a Work. Whoever finishes it holds this, so the Work may be dropped.

cdef class Future:
    """An outcome that Python code supplies, with `finish`. Any thread may call any method.

    `Operation` is the kind that the engine finishes, and `Combined` the kind that has parts.
    Subclasses in Python replace the hooks, and set `value` or `error` only before they finish.
    """

    cdef public object value, error
    cdef public bint observed  # Someone has waited for it, so dropping it needs no warning.
    cdef public bint consumed  # It can no longer be withdrawn.
    cdef bint finished
    cdef int waiters
    cdef uint64_t order
    cdef dict callbacks

    def finish(self, value=None, error=None):
        """Only the first call counts, and returns True."""
        if self.finished:
            return False
        self.value, self.error, self.finished, self.order = value, error, True, count_finish()
        if error is not None:
            count_failure()
        self.run_callbacks()
        return True

    cdef int run_callbacks(self) except -1:
        # Whoever takes a callback out is the one to call it, so no lock is needed.
        for key in list(self.callbacks or ()):
            callback = self.callbacks.pop(key, None)
            if callback is not None:
                callback()
        return 0

    cdef object add_callback(self, key, callback):
        cdef dict callbacks = {}  # First: making it can let another thread in.
        if self.callbacks is None:
            self.callbacks = callbacks
        self.callbacks[key] = callback
        return functools.partial(self.callbacks.pop, key, None)

    @property
    def is_done(self):
        return self.is_over()

    @property
    def is_awaited(self):
        return self.waiters > 0

    def when_done(self, callback):
        """Call `callback()` once it is over: now, or on the thread that finds it so.

        Returns a function that takes the request back.
        """
        forget = self.add_callback(object(), callback)
        if self.finished and forget() is not None:
            callback()
        return forget

    def follow(self, callback):
        """`when_done`, for a caller that will take the result but drives nothing."""
        self.demand()
        if not self.is_over():
            hand_off(self, False)
        self.when_done(Follower(callback))

    def __await__(self):
        return await_future(self, None)

    # What the waiting code asks.

    cdef bint is_over(self) noexcept:
        return self.finished

    cdef bint has_failed(self) noexcept:
        return self.finished and self.error is not None

    cdef uint64_t finish_order(self) noexcept:
        return self.order

    cdef Operation next_to_drive(self):
        return None

    cdef tuple engines(self):
        return ()

    cdef bint list_unfinished(self, list operations) except -1:
        """Adds those that it waits for, and says whether it waits for nothing else."""
        return self.is_over()

    cdef int watch(self, Alarm alarm) except -1:
        self.add_callback(alarm, alarm.post)
        return 0

    cdef int unwatch(self, Alarm alarm) except -1:
        if self.callbacks is not None:
            self.callbacks.pop(alarm, None)
        return 0

    cdef void count_waiters(self, int change) noexcept:
        self.waiters += change

    cdef int give_up(self) except -1:
        """A wait was cancelled or interrupted."""
        return 0 if self.waiters else self.withdraw()

    cdef int look(self) except -1:
        """`demand`, from someone who may never ask how it ended."""
        self.demand()
        return 0

    cdef bint poll(self) except -1:
        self.demand()
        return self.is_over()

    cpdef object take(self):
        """A wait returns: with the value, or by raising the error."""
        self.consume()
        error = self.evaluate()
        if error is not None:
            raise error
        return self.value

    # Hooks.

    cpdef demand(self):
        """Someone wants to know when it ends. Raises if that can never be."""
        self.observed = True

    cpdef object evaluate(self):
        """Once it is over: make `value`, and return the error or None. It consumes no message."""
        return self.error

    cpdef consume(self):
        """The message, if there is one, will not be given back."""

    cpdef bint withdraw(self) except -1:
        """Give a receive up, and say whether that was possible."""
        return False

    cpdef bint is_receive(self) except -1:
        return False

    cpdef drop(self):
        """Its Work has gone."""

    cpdef object wait(self, timeout):
        self.demand()
        block_on(self, self, parse_wait(timeout))
        return self.take()

    def cancel(self):
        self.observed |= self.is_receive()
        return self.withdraw()

    def cancelled(self):
        return self.is_over() and isinstance(self.error, asyncio.CancelledError)

    def check_blocking(self):
        """Raises if a blocking wait on this thread could never end."""

    def describe(self):
        return "an operation"

    def timed_out(self, seconds):
        return OperationTimeout(
            f"{self.describe()} has not finished after a wait of {seconds:g} s. It goes on, and "
            "may be waited for again"
        )

    def is_sync(self):
        return False

    def source(self):
        return None

    def tag(self):
        return None

    def setting(self):
        """Makes the context in which continuations run."""
        return contextlib.nullcontext

    def set_site(self, code, int instruction):
        """Show this place as the line of the call."""


cdef inline int64_t parse_wait(timeout) except -1:
    return NEVER if timeout is None else parse_duration(timeout)


cdef int hand_off(Future future, bint caller_sleeps) except -1:
    cdef Engine engine
    for engine in future.engines():
        engine.hand_off(caller_sleeps)
    return 0
