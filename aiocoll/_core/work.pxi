# Work: the handle of one operation, and what becomes of it when it finishes or is dropped.

cdef object new_lock = _thread.RLock
cdef object is_finalizing = sys.is_finalizing


@cython.no_gc_clear
cdef class Work:
    """An operation that has started. Await it, or call `wait()`.

    Cancelling the wait for a collective or a send ends the wait, not the transfer. Cancelling the
    wait for a receive withdraws it, and its message stays queued.
    """

    cdef Op *op
    cdef Group group
    cdef Work partner  # The send of a sendrecv.
    cdef object value, error
    cdef object finish  # Makes `value` from the payloads, when the result is first asked for.
    cdef object finish_lock
    cdef object subject  # The array that a description of the call shows, or that description.
    cdef object kept_array
    cdef list kept
    cdef list subscriptions
    cdef bytes name
    cdef object code
    cdef int instruction, waiters, declared_peer
    cdef bint submitted, synchronous, explicitly_async, reduces, observed, settled, consumed
    cdef object stream  # As the caller gave it.
    cdef DeviceCall device  # Only during the call.
    cdef bint on_calc_stream, has_host_arrays
    cdef bint lent  # The device side has its arrays, however this operation stands.
    cdef Claim *claims
    cdef Claim first_claim
    cdef View views[2]
    cdef object __weakref__

    def __init__(self):
        raise TypeError("a Work comes from an operation of a ProcessGroup")

    @classmethod
    def __class_getitem__(cls, result):
        return types.GenericAlias(cls, result)

    def __del__(self):
        if (self.settled and self.observed) or not self.submitted:
            return
        if self.group.engine.is_inherited():
            return
        if self.op.kind == OP_RECEIVE:
            self.withdraw()
        if op_state(self.op) == STATE_FINISHED:
            self._bury()
        else:
            # The engine still uses its arrays. This reference revives it until that is over.
            self.partner = None
            self._when_finished(self._bury)
        if not self.observed and self.op.kind != OP_SEND:
            try:
                self._warn_unawaited()
            except Exception:
                if not is_finalizing():  # Then what describes a call may be gone already.
                    raise

    def __dealloc__(self):
        if not self.op:
            return
        drop_claims(self)
        if self.submitted and op_state(self.op) != STATE_FINISHED:
            return  # Only in a forked child, or as the interpreter ends.
        for index in range(self.op.view_count):
            view_clear(&self.op.views[index])
        if self.op.views != self.views:
            free(self.op.views)
        op_release(self.op)

    def _bury(self):
        self.retire()
        if self.op.kind == OP_SEND and self.op.outcome != OUTCOME_SUCCESS and not self.observed:
            self.group._report_lost_send(self._call())

    def _warn_unawaited(self):
        if not self.observed:
            self.observed = True
            self.group._warn_unawaited(self._call())

    cdef inline int keep(self, thing) except -1:
        if self.kept_array is None:
            self.kept_array = thing
        elif self.kept is None:
            self.kept = [thing]
        else:
            self.kept.append(thing)
        return 0

    cdef inline bint is_over(self) noexcept:
        if self.partner is None:
            return op_state(self.op) == STATE_FINISHED
        # Either half's failure ends a sendrecv: the other half may never be matched.
        if has_failed(self.op) or has_failed(self.partner.op):
            return True
        return op_state(self.op) == STATE_FINISHED == op_state(self.partner.op)

    cdef inline Op *unfinished_op(self) noexcept:
        if self.partner is not None and op_state(self.op) == STATE_FINISHED:
            return self.partner.op
        return self.op

    cdef int retire(self) except -1:
        if not self.lent:
            drop_claims(self)
        if self.group.engine.trace is not None and self.op.finished_at:
            call = self._call()
            self.op.finished_at = 0
            self.group.engine.trace(self.group, call)
        return 0

    cdef int make_way(self, bint for_writer) except -1:
        """Give up the arrays of a finished operation, which something else is about to use."""
        if self.lent:
            return 0
        if self.op.kind == OP_RECEIVE and self.submitted and not self.consumed:
            if not for_writer:
                return 0
            if not engine_preserve(self.group.engine.c, self.op):
                raise MemoryError(f"no memory to keep the message of {self._call()}")
        drop_claims(self)
        return 0

    cdef bint withdraw(self) except -1:
        if self.op.kind != OP_RECEIVE or self.consumed or not self.submitted:
            return False
        if self.group.engine.is_inherited() or not engine_withdraw(self.group.engine.c, self.op):
            return False
        drop_claims(self)
        self.release_partner()
        self.group.engine.after_call()
        return True

    cdef void release_partner(self) noexcept:
        """A sendrecv that ends early must let go of its input, though its send goes on."""
        if self.partner is not None:
            self.partner.observed = True
            engine_detach(self.group.engine.c, self.partner.op)
            drop_claims(self.partner)

    cdef inline bint is_plain_success(self) noexcept:
        return (
            self.op.outcome == OUTCOME_SUCCESS and self.partner is None and self.finish is None
        )

    cdef int settle(self, bint observed=True) except -1:
        """Turn an operation that is over into its value or error. This consumes a message."""
        self.observed |= observed
        if self.settled:
            return 0
        if self.is_plain_success() and self.finish_lock is None:
            self.consume()
            self.settled = True
            return self.retire()
        lock = new_lock()  # First: making it can let another thread in.
        if self.finish_lock is None:
            self.finish_lock = lock
        with self.finish_lock:
            if not self.settled:
                self.settle_slowly()
                self.settled = True
        return self.retire()

    cdef inline int consume(self) except -1:
        if self.op.kind == OP_RECEIVE and self.submitted and not self.consumed:
            if not engine_consume(self.group.engine.c, self.op):
                raise MemoryError(f"no memory for the message of {self._call()}")
            self.consumed = True
        return 0

    cdef int settle_slowly(self) except -1:
        if self.partner is not None and has_failed(self.partner.op) and not has_failed(self.op):
            self.withdraw()
            self.partner.settle()
            self.error = self.partner.error
            return 0
        if self.op.outcome == OUTCOME_WITHDRAWN:
            self.error = asyncio.CancelledError(f"{self._call()} was withdrawn")
            return 0
        if self.op.outcome != OUTCOME_SUCCESS:
            self.release_partner()
            if self.error is None:
                self.error = self.group._explain(self._call())
            return 0
        self.consume()
        if self.finish is not None:
            if self.value is None:  # Kept, in case Ctrl-C interrupts `finish`.
                self.value = [
                    take_payload(&self.op.views[index])
                    for index in range(self.op.view_count)
                    if self.op.views[index].unsized
                ]
            try:
                self.value = self.finish(self.value)
            except Exception as error:
                self.value, self.error = None, error
                if self.op.peer != ANY_RANK and self.op.peer != self.group.rank:
                    error.add_note(f"{self._call()} got this from rank {self.op.peer}.")
            self.finish = None
        return 0

    cdef inline object outcome(self):
        self.settle()
        if self.error is not None:
            raise self.shown_error()
        return self.value

    cdef object shown_error(self):
        if self.op.kind == OP_RECEIVE and self.submitted and not self.group.engine.is_inherited():
            engine_acknowledge(self.group.engine.c, self.op)
        return self.error

    cdef int check_usable(self) except -1:
        if self.group.engine.is_inherited() and not self.settled:
            raise self.group._closed_error()
        return 0

    def __await__(self):
        return await_work(self)

    def then(self, fn):
        """A Work for `fn(result)`. An error skips `fn`, and a Work that it returns is waited for.

        A plain function runs in a thread pool, and a coroutine function on the running loop.
        """
        from aiocoll._group.then import Continuation  # It builds on this module.

        return Continuation(self, fn)

    def _follow(self, callback):
        """`_when_finished`, for a caller that will take the result but drives nothing."""
        self.check_usable()
        self.observed = True
        if not self.is_over():
            self.group.engine.hand_off(False)
        self._when_finished(callback)

    def _setting(self):
        """Makes the context in which continuations run."""
        return contextlib.nullcontext

    def wait(self, timeout=None):
        """Block until the operation has finished, and return its result.

        `timeout` ends only this wait, with `OperationTimeout`; the operation goes on.
        """
        block_on(self, NEVER if timeout is None else parse_duration(timeout))
        return self.outcome()

    def result(self):
        """Block until the operation has finished, and return its result."""
        return self.wait()

    def synchronize(self):
        """Block until the operation has finished."""
        self.wait()

    def is_completed(self):
        """Whether the operation has finished, well or not, and has let go of its arrays."""
        self.check_usable()
        if not self.is_over():
            attend(self, 0, clock_now() + 50 * MICROSECOND)
            if not self.is_over():
                return False
        if self.op.kind != OP_RECEIVE or self.failed():
            self.settle()
        else:
            self.make_way(True)
        return True

    cdef bint failed(self) noexcept:
        return has_failed(self.op) or (self.partner is not None and has_failed(self.partner.op))

    def is_sync(self):
        """Whether the call itself waited for the operation."""
        return self.synchronous

    def exception(self):
        """The error that a wait would raise now, or None. Never blocks."""
        return self.shown_error() if self.is_completed() else None

    def cancel(self, msg=None):
        """Withdraw a receive that no wait has returned yet. Says whether it did."""
        self.observed |= self.op.kind == OP_RECEIVE
        return self.withdraw()

    @property
    def source(self):
        """The rank that a finished receive's message came from; otherwise None."""
        if self.op.kind == OP_RECEIVE and op_state(self.op) == STATE_FINISHED:
            return self.op.peer if self.op.peer != ANY_RANK and not self.cancelled() else None
        return None

    def __bool__(self):
        raise TypeError("a Work is not a truth value: await it, or call wait(), for its result")

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a Work is not an array: await it, or call wait(), for its result")

    def __repr__(self):
        state = "pending" if not self.is_over() else "failed" if self.failed() else "finished"
        return f"<Work {self._call()}, {state}>"

    # What asyncio.wait needs of a future. A receive also passes for one outright, so that
    # wait_for and gather cancel the receive itself, not a task that may never have started.

    def done(self):
        """The same as `is_completed()`."""
        return self.is_completed()

    def cancelled(self):
        """Whether this is a receive that was withdrawn."""
        if self.settled:
            return isinstance(self.error, asyncio.CancelledError)
        return op_state(self.op) == STATE_FINISHED and self.op.outcome == OUTCOME_WITHDRAWN

    def add_done_callback(self, callback, *, context=None):
        """Have the running loop call `callback(work)` when it is over. This counts as a wait."""
        self.check_usable()
        subscribe(self, callback, contextvars.copy_context() if context is None else context)

    def remove_done_callback(self, callback):
        """Undo `add_done_callback`, and return how many callbacks that removed."""
        return unsubscribe(self, callback)

    def get_loop(self):
        return asyncio.get_event_loop()

    @property
    def _asyncio_future_blocking(self):
        return False if self.op.kind == OP_RECEIVE and running_loop() is not None else None

    @property
    def _cancel_message(self):
        return None

    def _make_cancelled_error(self):
        return asyncio.CancelledError()

    # For the service thread.

    @property
    def _group(self):
        return self.group

    def _when_finished(self, callback):
        """Have the service thread call `callback()`, or call it now if the work is over."""
        Alarm(self, self.group.engine.service, callback).set()

    def _settle_unobserved(self):
        if self.is_over():
            self.settle(False)

    def _set_site(self, code, int instruction):
        self.code, self.instruction = code, instruction

    def _is_over(self):
        return self.is_over()

    def _conclude(self, value=None, error=None):
        """End an operation that was waiting for Python: a diagnosis, or a manual one."""
        if not self.is_over():
            self.value, self.error = value, error
            engine_conclude(self.group.engine.c, self.op)
            self.group.engine.after_call()

    def _call(self):
        cdef Op *op = self.op
        return Call(
            op_type=OP_TYPES[op.op_type],
            subject=self.subject,
            reduce_op=REDUCE_OPS[<int>op.reduction] if self.reduces else None,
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
        engine_unlock(engine.c)
        return {
            "outcome": op.outcome, "culprit": op.culprit, "clock": op.clock, "turn": op.turn,
            "was_matched": op.was_matched, "found_dtype": op.found_dtype,
            "found_bytes": op.found_bytes, "matched_at": op.matched_at,
            "finished_at": op.finished_at, "partner": None if op.peer == ANY_RANK else op.peer,
        }


cdef inline bint has_failed(Op *op) noexcept:
    return op_state(op) == STATE_FINISHED and op.outcome != OUTCOME_SUCCESS
