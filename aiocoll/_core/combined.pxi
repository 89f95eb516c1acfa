# Futures that are made of other Works: those of Work.all, Work.any and sendrecv.

cdef int MAX_DEPTH = 100  # Each level takes a frame of the C stack.


@cython.no_gc_clear
cdef class Combined(Future):
    """Waiting for it is waiting for its parts, so it needs no thread and no pass of the loop."""

    cdef tuple parts  # Works, so that none counts as dropped while this lives.
    cdef tuple own_engines
    cdef int64_t started
    cdef int depth
    cdef bint ends_early  # Driving one part until it is over would miss the end of another.

    cdef Combined join(self, tuple parts):
        cdef Future future
        cdef tuple engines = ()
        for part in parts:
            if not isinstance(part, Work):
                raise TypeError(
                    f"expected the Works of operations, not {type(part).__name__}; "
                    "asyncio.gather and asyncio.wait take tasks and futures too"
                )
            future = future_of(part)
            if type(future) is Operation and len(engines) == 1:
                if (<Operation>future).group.engine is engines[0]:
                    continue
            for engine in future.engines():
                if engine not in engines:
                    engines += (engine,)
            if isinstance(future, Combined):
                self.depth = max(self.depth, (<Combined>future).depth + 1)
                self.ends_early |= (<Combined>future).ends_early
        if self.depth >= MAX_DEPTH:
            raise ValueError(f"Work.all and Work.any nest {MAX_DEPTH} deep at most; pass one list")
        self.parts, self.own_engines, self.started = parts, engines, clock_now()
        return self

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef inline Future part(self, Py_ssize_t index):
        return (<Work>self.parts[index]).future

    cdef Py_ssize_t earliest(self, bint only_failures) noexcept:
        """The part that finished first, or -1."""
        cdef Py_ssize_t index, first = -1
        cdef Future part
        for index in range(len(self.parts)):
            part = self.part(index)
            if part.has_failed() if only_failures else part.is_over():
                if first < 0 or part.finish_order() < self.part(first).finish_order():
                    first = index
        return first

    cdef Operation drivable_from(self, Py_ssize_t start):
        for index in range(start, len(self.parts)):
            operation = self.part(index).next_to_drive()
            if operation is not None:
                return operation
        return None

    cdef tuple engines(self):
        return self.own_engines

    cdef bint list_unfinished(self, list operations) except -1:
        return all([self.part(i).list_unfinished(operations) for i in range(len(self.parts))])

    cdef int watch(self, Alarm alarm) except -1:
        for index in range(len(self.parts)):
            self.part(index).watch(alarm)  # Even one that is over: a receive may be withdrawn.
        return Future.watch(self, alarm)

    cdef int unwatch(self, Alarm alarm) except -1:
        for index in range(len(self.parts)):
            self.part(index).unwatch(alarm)
        return Future.unwatch(self, alarm)

    cdef void count_waiters(self, int change) noexcept:
        self.waiters += change
        for index in range(len(self.parts)):
            self.part(index).count_waiters(change)

    def when_done(self, callback):
        cdef list undo = []

        def forget():
            while undo:
                undo.pop()()

        def review():
            if self.is_over() and take_back() is not None:
                forget()
                callback()

        take_back = self.add_callback(object(), callback)
        undo += [take_back, self.add_callback(object(), forget)]
        for index in range(len(self.parts)):
            if not self.is_over():
                undo.append(self.part(index).when_done(review))
                undo.append(self.part(index).add_callback(object(), review))  # If it is withdrawn.
        review()
        if self.is_over():  # Another thread may have come first, before the list was whole.
            forget()
        return forget

    cpdef demand(self):
        for index in range(len(self.parts)):
            self.part(index).demand()

    cdef int look(self) except -1:
        for index in range(len(self.parts)):
            self.part(index).look()
        return 0

    cdef bint poll(self) except -1:
        self.look()
        if not self.is_over():
            attend(self, 0, clock_now() + 50 * MICROSECOND)
        return self.is_over()

    def timed_out(self, seconds):
        for index in range(len(self.parts)):
            if not self.part(index).is_over():
                return self.part(index).timed_out(seconds)
        return Future.timed_out(self, seconds)


@cython.no_gc_clear
cdef class All(Combined):
    cdef Py_ssize_t cursor  # The parts before it are over.
    cdef uint64_t failures_seen
    cdef Future failed  # Kept once found, so that every thread blames the same part.
    cdef bint outlasts_errors

    cdef Future failure(self):
        cdef Py_ssize_t index = -1 if self.failed is not None else self.earliest(True)
        if index >= 0:
            self.failed = self.part(index)
        return self.failed

    cdef bint is_over(self) noexcept:
        """Takes constant time on average, so that many parts may finish one by one."""
        cdef uint64_t failures = failures_so_far()
        while not self.finished and self.cursor < len(self.parts):
            if not self.part(self.cursor).is_over():
                break
            self.finished = not self.outlasts_errors and self.part(self.cursor).has_failed()
            self.cursor += 1
        self.finished |= self.cursor == len(self.parts)
        if not self.finished and failures != self.failures_seen and not self.outlasts_errors:
            self.failures_seen = failures
            self.finished = self.failure() is not None
        return self.finished

    cdef bint has_failed(self) noexcept:
        return self.is_over() and (self.error is not None or self.failure() is not None)

    cdef uint64_t finish_order(self) noexcept:
        cdef uint64_t order = self.order
        if self.failure() is not None:
            return self.failed.finish_order()
        for index in range(len(self.parts)):
            order = max(order, self.part(index).finish_order())
        return order

    cdef int watch(self, Alarm alarm) except -1:
        Combined.watch(self, alarm)
        self.failures_seen = <uint64_t>-1  # A failure that rings no more may not be counted yet.
        return 0

    cdef Operation next_to_drive(self):
        return None if self.is_over() else self.drivable_from(self.cursor)

    cdef bint poll(self) except -1:
        if not Combined.poll(self):
            return False
        for index in range(len(self.parts)):
            if self.part(index).is_over():
                self.part(index).poll()
        return True

    cdef Future culprit(self):
        """The part whose error is the whole's, or None."""
        if self.failure() is None:
            for index in range(len(self.parts)):
                if self.part(index).evaluate() is not None:
                    return self.part(index)
        return self.failure()  # Another thread may have withdrawn one meanwhile.

    cpdef object evaluate(self):
        if self.error is None and not self.consumed:
            culprit = self.culprit()
            if culprit is not None:
                culprit.consume()  # A message that cannot be loaded must not come again.
                self.error = culprit.evaluate()
        return self.error

    cpdef consume(self):
        if not self.consumed and self.evaluate() is None:
            for index in range(len(self.parts)):
                self.part(index).consume()
            self.value, self.consumed = self.combine(), True

    cdef object combine(self):
        return [self.part(index).value for index in range(len(self.parts))]

    cpdef bint is_receive(self) except -1:
        for index in range(len(self.parts)):
            if self.part(index).is_receive():
                return True
        return False

    cdef int give_up(self) except -1:
        cdef bint withdrawn = False
        for index in reversed(range(len(self.parts))):
            withdrawn |= self.part(index).give_up()
        return self.announce(withdrawn)

    cpdef bint withdraw(self) except -1:
        """The last first, or a message that goes back would be offered to the later receives."""
        cdef bint withdrawn = False
        for index in reversed(range(len(self.parts))):
            withdrawn |= self.part(index).withdraw()
        return self.announce(withdrawn)

    cdef bint announce(self, bint withdrawn) except -1:
        if withdrawn:
            self.finished = True
            self.run_callbacks()
        return withdrawn

    def cancel(self):
        with contextlib.suppress(CommunicationError):  # In a forked child.
            self.demand()
        if self.withdraw():
            return True
        if self.is_over() or not self.is_receive():
            return False
        # Other waits have taken its messages. It passes for a future, so it must end all the same.
        self.error = asyncio.CancelledError(f"the wait for {self.describe()} was cancelled")
        self.order = count_finish()
        count_failure()
        return self.announce(True)

    def cancelled(self):
        return self.has_failed() and isinstance(self.evaluate(), asyncio.CancelledError)

    def check_blocking(self):
        for index in range(self.cursor, len(self.parts)):
            self.part(index).check_blocking()

    def describe(self):
        return f"all of {len(self.parts)}"


def all_settled(works):
    """`Work.all`, but over only once every part is, and so has let go of its arrays."""
    cdef All future = All.__new__(All)
    future.outlasts_errors = True
    return work_for(future.join(tuple(works)))


@cython.final
@cython.no_gc_clear
cdef class SendReceive(All):
    """The parts are the receive and the send. It lets go of both arrays however it ends."""

    cdef object combine(self):
        return self.part(0).value

    cdef int release_input(self) except -1:
        """The send goes on from a copy."""
        cdef Operation send = self.part(1)
        send.observed = True
        # On a device it has one already.
        if send.on_device is None and not engine_detach(send.group.engine.c, send.op):
            send.group._report_lost_send(send.call())
        drop_claims(send)
        return 0

    cdef Future failure(self):
        if self.failed is None and self.part(0).has_failed():
            self.failed = self.part(0)  # Its error says more than the send's.
        return All.failure(self)

    cdef Future culprit(self):
        cdef Future culprit = All.culprit(self)
        if culprit is self.part(0):
            self.release_input()
        elif culprit is not None:
            self.part(0).withdraw()
        return culprit

    cdef bint poll(self) except -1:
        if not All.poll(self):
            return False
        if self.has_failed():
            self.evaluate()
        return True

    cdef bint announce(self, bint withdrawn) except -1:
        if withdrawn:
            self.release_input()
        return All.announce(self, withdrawn)

    cpdef object wait(self, timeout):
        cdef Operation receive = self.part(0), send = self.part(1)
        if send.on_device is None:
            return Future.wait(self, timeout)
        return wait_for_launch(self, receive, send, parse_wait(timeout), False)

    def setting(self):
        return self.part(1).setting()

    cpdef drop(self):
        if not self.consumed and self.error is None:
            self.withdraw()

    def describe(self):
        return self.part(0).describe()

    def timed_out(self, seconds):
        return self.part(0).timed_out(seconds)

    def is_sync(self):
        return self.part(0).is_sync()

    def source(self):
        return self.part(0).source()

    def tag(self):
        return self.part(0).tag()

    def set_site(self, code, int instruction):
        for index in range(2):
            self.part(index).set_site(code, instruction)


cdef SendReceive new_send_receive(Work receive, Work send):
    cdef SendReceive future = SendReceive.__new__(SendReceive)
    future.parts, future.own_engines = (receive, send), receive.future.engines()
    future.started = (<Operation>receive.future).op.started
    return future


@cython.final
@cython.no_gc_clear
cdef class Any(Combined):
    cdef bint is_over(self) noexcept:
        cdef Py_ssize_t first = -1 if self.finished else self.earliest(False)
        if first >= 0:
            self.value, self.finished = self.parts[first], True
            self.order, self.part(first).observed = self.part(first).finish_order(), True
        return self.finished

    cpdef demand(self):
        self.look()

    cdef Operation next_to_drive(self):
        return None if self.finished else self.drivable_from(0)

    def check_blocking(self):
        for index in range(len(self.parts)):
            try:
                return self.part(index).check_blocking()
            except RuntimeError:
                if index == len(self.parts) - 1:
                    raise

    def describe(self):
        return f"any of {len(self.parts)}"
