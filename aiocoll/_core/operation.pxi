# Operation: the Future that the engine finishes.

cdef void *spare_op = NULL


@cython.final
@cython.no_gc_clear
cdef class Operation(Future):
    """One run of a request, or one message. It keeps its arrays until the engine lets them go."""

    cdef Op *op
    cdef readonly Group group
    cdef Request request
    cdef object input  # If the request does not keep it alive.
    cdef object subject  # The array that a description of the call shows, or that description.
    cdef readonly Tree tree
    cdef object make_value
    cdef unsigned long maker  # The thread that is making the result, or 0.
    cdef object made  # A lock that is held until it stops, if another thread waits for that.
    cdef list kept, payloads
    cdef bytes name, note
    cdef object code
    cdef int instruction, declared_peer
    cdef int64_t deadline  # Of a fold. The engine drops its own when Python takes over.
    cdef bint submitted, synchronous, explicitly_async, evaluated
    cdef bint has_payloads  # The result is made of memory that the engine allocates.
    cdef bint on_calc_stream
    cdef Withdrawal withdrawal  # How the last attempt went.
    cdef DeviceCall on_device
    cdef Claim *claims
    cdef Claim own_claims[2]
    cdef View views[2]

    def __init__(self):
        raise TypeError("an Operation comes from a method of a ProcessGroup")

    def __dealloc__(self):
        if not self.op:
            return
        drop_claims(self)
        if self.submitted and op_state(self.op) < STATE_FINISHED:
            Py_INCREF(self.on_device)
            return  # Only in a forked child, or as the interpreter ends.
        if self.on_device is not None:
            self.on_device.operation = NULL
            self.on_device.retire()
        for index in range(self.op.view_count):
            view_clear(&self.op.views[index])
        if self.op.uneven:
            free(self.op.uneven)
        if self.op.found_note:
            free(self.op.found_note)
        op_release(self.op, &spare_op)

    cdef object keep(self, thing):
        if self.kept is None:
            self.kept = []
        self.kept.append(thing)
        return thing

    cdef bint is_over(self) noexcept:
        return op_state(self.op) == STATE_FINISHED

    cdef bint has_failed(self) noexcept:
        return self.is_over() and (self.op.outcome != OUTCOME_SUCCESS or self.error is not None)

    cdef uint64_t finish_order(self) noexcept:
        return self.op.finish_order

    cdef Operation next_to_drive(self):
        return None if self.is_over() else self

    cdef tuple engines(self):
        return (self.group.engine,)

    cdef bint list_unfinished(self, list operations) except -1:
        if not self.is_over():
            operations.append(self)
        return True

    cdef int watch(self, Alarm alarm) except -1:
        engine_watch(
            self.group.engine.c, self.op, alarm.waker.mailbox, alarm.watch_id, alarm.when_matched
        )
        # The engine tells nobody when a receive that had finished is withdrawn.
        return Future.watch(self, alarm) if self.is_receive() and alarm.future is not self else 0

    cdef int unwatch(self, Alarm alarm) except -1:
        if not self.group.engine.is_inherited():
            engine_unwatch(self.group.engine.c, self.op, alarm.watch_id)
        return Future.unwatch(self, alarm)

    def when_done(self, callback):
        cdef Alarm alarm = Alarm(self, self.group.engine.service, callback)
        alarm.set()
        return alarm.clear

    def finish(self, value=None, error=None):
        """End one that was waiting for Python: a diagnosis, or a manual operation."""
        if self.is_over():
            return False
        self.error = error
        if value is not None:  # Otherwise it may be what keeps a claimed array alive.
            self.value = value
        engine_conclude(self.group.engine.c, self.op)
        if error is not None:  # The engine takes the end of a manual one for a success.
            count_failure()
        self.group.engine.after_call()
        return True

    cdef inline int check_fork(self) except -1:
        if self.group.engine.is_inherited() and not self.evaluated:
            raise self.group._closed_error()
        return 0

    cdef int look(self) except -1:
        self.check_fork()
        return follow(self) if op_state(self.op) == STATE_LAUNCHED else 0

    cpdef object wait(self, timeout):
        if self.on_device is None:
            return Future.wait(self, timeout)
        return wait_for_launch(self, self, None, parse_wait(timeout), False)

    cpdef demand(self):
        self.look()
        self.observed = True

    cdef bint poll(self) except -1:
        self.look()
        if not self.is_over():
            attend(self, 0, clock_now() + 50 * MICROSECOND)
            if not self.is_over():
                return False
        if self.holds_message():
            self.make_way(True)
        else:
            self.observed = True
            self.evaluate()
        return True

    cdef inline bint holds_message(self) noexcept:
        """Of one that is over."""
        return (
            self.op.kind == OP_RECEIVE and not self.consumed and self.op.outcome == OUTCOME_SUCCESS
        )

    cdef inline int read_message(self, bint consumes) except -1:
        if not engine_read(self.group.engine.c, self.op, consumes):
            raise MemoryError(f"no memory for the message of {self.call()}")
        return 0

    cpdef object take(self):
        if self.op.outcome != OUTCOME_SUCCESS or self.has_payloads or self.make_value is not None:
            return Future.take(self)
        if self.holds_message():
            self.read_message(True)
        self.evaluated = self.consumed = True
        self.retire()
        if self.error is not None:
            raise self.error
        return self.value

    cpdef consume(self):
        if self.holds_message():
            self.read_message(True)
            self.consumed = True
            self.retire()

    cpdef object evaluate(self):
        if self.op.outcome != OUTCOME_SUCCESS:
            return self.explain()
        if not self.evaluated and (self.has_payloads or self.make_value is not None):
            self.make_result()
        self.evaluated = True
        if not self.holds_message():
            self.retire()
        return self.error

    cdef int make_result(self) except -1:
        """Once, whichever threads ask. Another tries again if Ctrl-C interrupts the first."""
        while self.maker and self.maker != <unsigned long>PyThread_get_thread_ident():
            made = threading.Lock()  # First: making it can let the maker go on.
            made.acquire()
            if self.maker:
                made = self.made = made if self.made is None else self.made
                with made:
                    pass
        if self.evaluated:
            return 0
        self.maker = PyThread_get_thread_ident()
        try:
            if self.holds_message():
                self.read_message(False)
            try:
                self.value = self.new_result()
            except Exception as error:
                self.error = error
            self.evaluated = True
        finally:
            self.maker, made, self.made = 0, self.made, None
            if made is not None:
                made.release()  # Ctrl-C could interrupt an Event, which is written in Python.
        return 0

    cdef object new_result(self):
        if self.op.was_promoted:
            return promoted_result(self)
        if self.make_value is not None:
            return self.make_value()
        if self.op.promotion:
            return self.value
        if self.on_device is not None:  # Only a scatter_v can have brought a host array.
            arrived = self.on_device.arrived()
            return arrived[0] if arrived and type(arrived[0]) is not tuple else self.value
        if self.op.uneven:
            return result_of_fold(self) if self.op.folds else result_of_parts(self)
        if self.op.is_probe:
            return envelope_of(self)
        self.payloads = self.payloads or [take_payload(self.views)]
        if not self.op.dtype:
            return array_of_message(self, self.payloads[0])
        return load_object(self, self.payloads[0], self.op.peer)

    cdef object explain(self):
        if self.op.outcome == OUTCOME_WITHDRAWN:
            if not isinstance(self.error, asyncio.CancelledError):
                self.error = asyncio.CancelledError(f"{self.call()} was withdrawn")
        elif self.error is None:
            error = self.group._explain(self.call())
            self.error = error if self.error is None else self.error  # Another thread's stands.
        self.evaluated = True
        if self.on_device is not None and self.on_device.side is not None:
            self.on_device.side.failures_seen.add(task_communicator(&self.on_device.task))
            order_after_failure(self.on_device)
        if self.op.kind == OP_RECEIVE and not self.group.engine.is_inherited():
            engine_acknowledge(self.group.engine.c, self.op)
        self.retire()
        return self.error

    cdef inline int retire(self) except -1:
        drop_claims(self)
        if self.on_device is not None:
            self.on_device.retire()
        if self.evaluated:
            self.payloads = None  # The result holds those that it needs.
        if self.op.finished_at and self.is_traced():  # Only while tracing.
            call = self.call()
            self.op.finished_at = 0
            self.group.engine.trace(self.group, call)
        return 0

    cdef bint is_traced(self) noexcept:
        """One with no event is traced until its launch, and an eager send by its carrier."""
        return self.on_device is None or not (
            self.on_device.is_followed or self.op.kind == OP_MANUAL
        )

    cdef int make_way(self, bint for_writer) except -1:
        """Give up the arrays of a finished operation, which something else is about to use."""
        if self.holds_message():
            if not for_writer:
                return 0
            if not engine_preserve(self.group.engine.c, self.op):
                raise MemoryError(self.no_room())
        drop_claims(self)
        return 0

    cpdef bint is_receive(self) except -1:
        return self.op.kind == OP_RECEIVE

    cpdef bint withdraw(self) except -1:
        if self.op.kind != OP_RECEIVE or self.consumed or not self.submitted:
            return False
        if self.group.engine.is_inherited():
            return False
        self.withdrawal = engine_withdraw(self.group.engine.c, self.op)
        if self.withdrawal != WITHDRAWN:
            return False
        drop_claims(self)
        if self.on_device is not None:
            self.on_device.retire()
            order_after_failure(self.on_device)
        self.group.engine.after_call()
        self.run_callbacks()
        return True

    cdef int give_up(self) except -1:
        cdef bint withdrawn = Future.give_up(self)
        if self.withdrawal == NO_ROOM_FOR_MESSAGE and not (self.waiters or self.consumed):
            raise MemoryError(f"{self.no_room()}, so it is not withdrawn. Wait for it again")
        return withdrawn

    cdef str no_room(self):
        return f"neither memory nor a temporary file has room for the message of {self.call()}"

    def cancelled(self):
        return self.is_over() and self.op.outcome == OUTCOME_WITHDRAWN

    cdef inline bint is_spent(self) noexcept:
        """Whether its result has been taken, so that dropping it changes nothing."""
        if op_state(self.op) == STATE_LAUNCHED:
            return True
        return self.evaluated and self.observed and not self.holds_message()

    cpdef drop(self):
        if self.is_spent() or not self.submitted or self.group.engine.is_inherited():
            return
        self.withdraw()
        if self.is_over():
            self.bury()
        elif self.on_device is not None and not has_launched(self):
            Alarm(Launches(self, None), self.group.engine.service, self.drop, True).set()
        else:  # The engine still uses its arrays, which the alarm keeps until that is over.
            self.when_done(self.bury)
        if self.op.kind != OP_SEND:
            self.warn_unawaited()

    def bury(self):
        if self.make_value is not None and self.op.outcome == OUTCOME_SUCCESS:
            self.evaluate()  # Peers count on its effects, such as a new group.
        if self.withdrawal == NO_ROOM_FOR_MESSAGE and self.holds_message() and not self.withdraw():
            self.consume()
            self.group._report_lost_message(self.no_room())
        self.retire()
        if self.op.kind == OP_SEND and self.op.outcome != OUTCOME_SUCCESS and not self.observed:
            self.group._report_lost_send(self.call())
        elif self.has_failed_unseen():
            self.group._report_late_failure(self.call())

    cdef bint has_failed_unseen(self) noexcept:
        """After a wait that ended at its launch."""
        return (
            self.on_device is not None and self.op.kind != OP_MANUAL and not self.evaluated
            and task_is_launched(&self.on_device.task)
            and self.op.outcome not in (OUTCOME_SUCCESS, OUTCOME_WITHDRAWN, OUTCOME_CLOSED)
        )

    def warn_unawaited(self):
        if not self.observed:
            self.observed = True
            self.group._warn_unawaited(self.call())

    def describe(self):
        return str(self.call())

    def timed_out(self, seconds):
        return self.group._wait_timed_out(self.call(), seconds)

    def is_sync(self):
        return self.synchronous

    def source(self):
        if self.op.kind != OP_RECEIVE or self.cancelled():
            return None
        if not (self.is_over() or (self.on_device is not None and has_launched(self))):
            return None
        return None if self.op.peer == ANY_RANK else self.op.peer

    def tag(self):
        is_found = self.source() is not None and self.op.found_key
        return self.op.found_key ^ TAG_KEY if is_found else None

    def take_over(self):
        """Of a fold whose objects were too large to gather, which is now Python's to finish."""
        self.group._fold_in_rounds(
            self, functools.partial(own_object, self), self.request.fn,
            (self.deadline - clock_now()) / 1e9
        )

    def setting(self):
        if self.on_device is None:
            return contextlib.nullcontext
        return self.on_device.side.setting(self.on_device)

    def set_site(self, code, int instruction):
        self.code, self.instruction = code, instruction
        if not (self.is_over() or self.group.engine.is_inherited()):
            engine_set_site(self.group.engine.c, self.op, site_of(self))

    def call(self):
        cdef Op *op = self.op
        cdef bint reduces = self.request is not None and TRAITS[op.op_type].reduces
        return Call(
            op_type=OP_TYPE_LIST[op.op_type],
            subject=self.subject,
            reduce_op=self.request.reduce_op if reduces else None,
            peer=None if self.declared_peer == ANY_RANK else self.declared_peer,
            name=None if self.name is None else self.name.decode("utf-8", "surrogatepass"),
            key=op.key,
            file="?" if self.code is None else self.code.co_filename,
            line=0 if self.code is None else PyCode_Addr2Line(
                <PyCodeObject *>self.code, self.instruction
            ),
            started=op.started,
            **self.findings(),
        )

    cdef dict findings(self):
        # The engine's threads write these until it says, under its lock, that they are final.
        cdef Op op
        cdef Engine engine = self.group.engine
        if engine.is_inherited():
            return {}
        engine_lock(engine.c)
        op.outcome, op.culprit, op.clock = self.op.outcome, self.op.culprit, self.op.clock
        op.turn, op.was_matched, op.peer = self.op.turn, self.op.was_matched, self.op.peer
        op.found_dtype, op.found_bytes = self.op.found_dtype, self.op.found_bytes
        op.matched_at, op.finished_at = self.op.matched_at, self.op.finished_at
        cdef bint has_misfit = self.op.uneven and self.op.uneven.misfit != NO_MISFIT
        cdef Task *task = NULL if self.on_device is None else &self.on_device.task
        cdef int communicator = task_communicator(task) if task else -1
        cdef bint is_aborted = task and task_is_spoilt(task)
        op.was_behind = task_is_behind(task) if self.op.task else self.op.was_behind
        cdef bint is_other_tree = self.tree is not None and op.outcome == OUTCOME_MISMATCH
        engine_unlock(engine.c)
        misfit = describe_misfit(self) if has_misfit else ""
        if is_other_tree and self.op.kind == OP_RECEIVE and dtypes.is_tree(op.found_dtype):
            misfit = trees.misfit(self.tree.nodes(), self.found_note())
        return {
            "is_on_device": op.was_matched and task != NULL, "is_behind": op.was_behind,
            "communicator": communicator, "is_aborted": is_aborted,
            "outcome": op.outcome, "culprit": op.culprit, "clock": op.clock, "turn": op.turn,
            "was_matched": op.was_matched, "found_dtype": op.found_dtype,
            "found_bytes": op.found_bytes, "matched_at": op.matched_at,
            "finished_at": op.finished_at, "partner": None if op.peer == ANY_RANK else op.peer,
            "misfit": misfit,
        }

    cdef bytes found_note(self):
        return self.op.found_note[: self.op.found_note_bytes] if self.op.found_note else b""


use_free_list(Operation)
