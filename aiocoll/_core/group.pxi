# The operations on arrays, and the one path by which every operation is submitted.

# From this size, an operation that asks to run by itself is worth waking a thread for.
cdef int64_t HAND_OFF_BYTES = 256 * 1024
cdef uint64_t OBJECT_DTYPE = dtypes.OBJECT_CODE
cdef int BROADCAST_OBJECT = OP_TYPE_CODES["broadcast_object"]


@cython.no_gc_clear
cdef class Group:
    """The compiled base of `ProcessGroup`, which supplies the text of its errors."""

    cdef Engine engine
    cdef Context *context
    cdef int64_t timeout
    cdef int default_sync  # -1: by whether a loop is running
    cdef dict plans
    cdef const Plan *recent_plans[<int>MOST_OP_TYPES]
    cdef int recent_variants[<int>MOST_OP_TYPES]
    cdef int64_t inline_bytes
    cdef int64_t small_limits[<int>BARRIER]
    cdef bint spans_hosts
    cdef readonly object _topology
    cdef public object _serializer
    cdef readonly int rank, size
    cdef public bint _closed
    cdef public object _side  # Made when device arrays first need it.

    def _open(self, Engine engine, uint64_t context, members, topology, int radix, inline_bytes,
              timeout, sync_op):
        self.rank, self.size, self._topology = topology.rank, topology.size, topology
        self.spans_hosts, self.inline_bytes = topology.hosts is not None, inline_bytes
        for op_type in range(<int>BARRIER if self.spans_hosts else 0):
            self.small_limits[op_type] = select.small_limit(
                OP_TYPES[op_type], self.size, inline_bytes
            )
        self.timeout = parse_duration(timeout)
        self.default_sync = -1 if sync_op is None else bool(sync_op)
        self.plans = {}
        cdef cnp.ndarray table = np.array(members, dtype=np.intc)
        self.context = context_open(
            engine.c, context, <int *>cnp.PyArray_DATA(table), self.size, radix
        )
        if not self.context:
            raise CommunicationError("this group has been made already")
        self.engine = engine

    def __dealloc__(self):
        if self.context and not self.engine.is_inherited():
            context_release(self.engine.c, self.context)

    cdef inline int size_class(self, Work work) noexcept:
        """A `Size` of _plans/across_hosts.py."""
        cdef int64_t nbytes = work.views[0].bytes
        if not self.spans_hosts or work.op.op_type >= BARRIER:
            return 1
        if nbytes <= self.inline_bytes // self.size:
            return 0
        return 1 if nbytes <= self.small_limits[work.op.op_type] else 2

    cdef inline int choose_plan(self, Work work, int variant) except -1:
        cdef int op_type = work.op.op_type, size = self.size_class(work)
        cdef int choice = 4 * variant + size
        if self.recent_plans[op_type] == NULL or self.recent_variants[op_type] != choice:
            plan = self.plans.get((op_type, choice))
            if plan is None:
                plan = select.plan_for(OP_TYPES[op_type], self._topology, variant, size)
                plan = self.plans.setdefault((op_type, choice), plan)
            self.recent_plans[op_type] = <const Plan *><const char *>plan
            self.recent_variants[op_type] = choice
        work.op.plan = self.recent_plans[op_type]
        return 0

    cdef inline Work new_work(self, OpKind kind, int op_type):
        cdef Work work = Work.__new__(Work)
        work.group = self
        work.op = op_new(kind, self.context, clock_now())
        work.op.op_type, work.op.owner = op_type, <void *>work
        work.op.views, work.op.view_count = work.views, 2
        work.declared_peer = ANY_RANK
        return work

    cdef inline Work begin(self, OpKind kind, int op_type, sync_op, use_calc_stream, stream):
        if self._closed or not self.context or self.engine.is_inherited():
            raise self._closed_error()
        cdef Work work = self.new_work(kind, op_type)
        cdef bint in_coroutine = note_call_site(work)
        work.stream, work.on_calc_stream = stream, use_calc_stream
        if sync_op is not None:
            work.synchronous = sync_op
            work.explicitly_async = not work.synchronous
            if work.on_calc_stream and not work.synchronous:
                raise RuntimeError("use_calc_stream=True needs sync_op=True")
        elif work.on_calc_stream:
            work.synchronous = True
        elif self.default_sync >= 0:
            work.synchronous = self.default_sync
        else:  # Asking asyncio costs a system call.
            work.synchronous = not in_coroutine and running_loop() is None
        return work

    cdef inline int admit(self, Work work, timeout, int64_t default) except -1:
        cdef int64_t duration = default if timeout is None else parse_duration(timeout)
        work.op.deadline = deadline_after(work.op.started, duration)
        if engine_in_flight(self.engine.c) >= MAX_IN_FLIGHT:
            raise CommunicationError(
                f"{OP_TYPES[work.op.op_type]} refused: this rank has {MAX_IN_FLIGHT} unfinished "
                "operations, which is the limit. Wait for some before you start more"
            )
        return 0

    cdef inline void submit(self, Work work) noexcept:
        work.submitted = True
        engine_submit(self.engine.c, work.op)

    cdef inline Work proceed(self, Work work):
        self.engine.after_call()
        if work.synchronous:
            block_on(work, NEVER)
            work.outcome()
        elif work.explicitly_async and work.op.views.bytes >= HAND_OFF_BYTES:
            self.engine.hand_off(False)
        return work

    cdef Work collective(self, int op_type, Prepare prepare, x, out, op, root, sync_op,
                         use_calc_stream, name, timeout, stream):
        cdef Work work = self.begin(OP_COLLECTIVE, op_type, sync_op, use_calc_stream, stream)
        if name is not None:
            set_name(work, name)
        work.op.digest = mix(work.op.digest, op_type)
        try:
            self.admit(work, timeout, self.timeout)
            prepare(work, x, out, op, root)
            handle = None if work.device is None else start_on_device(work)
        except BaseException as error:
            drop_claims(work)
            if isinstance(error, Exception) and not work.submitted:
                self.refuse(work, error)
            raise
        if handle is not None:
            if work.synchronous and handle._may_be_unlaunched:
                handle._end_call()
            return handle
        self.submit(work)
        return self.proceed(work)

    cdef int refuse(self, Work refused, error) except -1:
        """Take the call's turn anyway, so that peers get an error and the group stays in step."""
        cdef Work work = self.new_work(OP_COLLECTIVE, refused.op.op_type)
        work.code, work.instruction = refused.code, refused.instruction
        work.name = refused.name
        work.op.name, work.op.name_bytes = refused.op.name, refused.op.name_bytes
        work.op.key = refused.op.key
        work.op.deadline = deadline_after(work.op.started, self.timeout)
        work.subject = f"refused with {type(error).__name__}: {error}"
        work.observed = True
        self.submit(work)
        return self.engine.after_call()

    cdef Work new_message(self, OpKind kind, int op_type, peer, tag, sync_op, use_calc_stream,
                          timeout, stream):
        cdef Work work = self.begin(kind, op_type, sync_op, use_calc_stream, stream)
        work.op.key = parse_tag(tag)
        if peer is None:
            op_skip(work.op)
        elif kind == OP_SEND or peer is not ANY_SOURCE:
            work.op.peer = parse_rank(peer, self.size, "dst" if kind == OP_SEND else "src")
            work.declared_peer = work.op.peer
        self.admit(work, timeout, NEVER)
        return work

    cdef int load_message(self, Work work, x, Work receive) except -1:
        cdef bint writes = work.op.kind == OP_RECEIVE
        if writes:
            work.value = as_result(x)
        if work.is_over():
            return 0
        cdef cnp.ndarray array = as_array(x, writes)
        work.subject = array
        work.op.dtype, work.op.count = layout_of(array).code, element_count(array)
        try:
            attach(work, work.views, array, writes, receive)
            return 0 if work.device is None else attach_ticket(work, array)
        except BaseException:
            drop_claims(work)
            raise

    cdef Work start_message(self, Work work):
        if work.device is not None or (
            work.partner is not None and work.partner.device is not None
        ):
            return start_device_messages(work)
        if op_state(work.op) != STATE_FINISHED:
            self.submit(work)
        if work.partner is not None:
            self.submit(work.partner)
        return self.proceed(work)

    def all_reduce(self, x, op="sum", *, out=None, sync_op=None, use_calc_stream=False, name=None,
                   timeout=None, stream=None):
        """Reduce `x` over all ranks, in place or into `out`. A scalar gives a new scalar."""
        return self.collective(ALL_REDUCE, prepare_all_reduce, x, out, op, None, sync_op,
                               use_calc_stream, name, timeout, stream)

    def reduce(self, x, dst, op="sum", *, sync_op=None, use_calc_stream=False, name=None,
               timeout=None, stream=None):
        """Reduce `x` over all ranks, in place on `dst`. Elsewhere `x` is untouched."""
        return self.collective(REDUCE, prepare_reduce, x, None, op, dst, sync_op,
                               use_calc_stream, name, timeout, stream)

    def broadcast(self, x, src, *, sync_op=None, use_calc_stream=False, name=None, timeout=None,
                  stream=None):
        """Fill `x` from that of rank `src`."""
        return self.collective(BROADCAST, prepare_broadcast, x, None, None, src, sync_op,
                               use_calc_stream, name, timeout, stream)

    def all_gather(self, x, *, out=None, sync_op=None, use_calc_stream=False, name=None,
                   timeout=None, stream=None):
        """Stack every rank's `x`, giving shape `(size, *x.shape)`."""
        return self.collective(ALL_GATHER, prepare_all_gather, x, out, None, None, sync_op,
                               use_calc_stream, name, timeout, stream)

    def gather(self, x, dst, *, out=None, sync_op=None, use_calc_stream=False, name=None,
               timeout=None, stream=None):
        """Stack every rank's `x` on rank `dst`. The result is None elsewhere."""
        return self.collective(GATHER, prepare_gather, x, out, None, dst, sync_op,
                               use_calc_stream, name, timeout, stream)

    def scatter(self, x, src, *, out, sync_op=None, use_calc_stream=False, name=None,
                timeout=None, stream=None):
        """Fill `out` from `x[rank]` of rank `src`. Other ranks pass None for `x`."""
        return self.collective(SCATTER, prepare_scatter, x, out, None, src, sync_op,
                               use_calc_stream, name, timeout, stream)

    def reduce_scatter(self, x, op="sum", *, out=None, sync_op=None, use_calc_stream=False,
                       name=None, timeout=None, stream=None):
        """Reduce `x` over all ranks, and give each rank its equal share of axis 0."""
        return self.collective(REDUCE_SCATTER, prepare_reduce_scatter, x, out, op, None, sync_op,
                               use_calc_stream, name, timeout, stream)

    def all_to_all(self, x, *, out=None, sync_op=None, use_calc_stream=False, name=None,
                   timeout=None, stream=None):
        """Send part `j` of axis 0 to rank `j`. Part `j` of the result comes from rank `j`."""
        return self.collective(ALL_TO_ALL, prepare_all_to_all, x, out, None, None, sync_op,
                               use_calc_stream, name, timeout, stream)

    def scan(self, x, op="sum", *, sync_op=None, use_calc_stream=False, name=None, timeout=None,
             stream=None):
        """Reduce `x` in place over ranks 0 to this one."""
        return self.collective(SCAN, prepare_scan, x, None, op, None, sync_op,
                               use_calc_stream, name, timeout, stream)

    def barrier(self, *, sync_op=None, use_calc_stream=False, name=None, timeout=None,
                stream=None):
        """Finish once every rank has called it."""
        return self.collective(BARRIER, prepare_barrier, None, None, None, None, sync_op,
                               use_calc_stream, name, timeout, stream)

    def broadcast_object(self, obj, src, *, sync_op=None, use_calc_stream=False, name=None,
                         timeout=None, stream=None):
        """Give every rank the `obj` of rank `src`."""
        return self.collective(BROADCAST_OBJECT, prepare_broadcast_object, obj, None, None, src,
                               sync_op, use_calc_stream, name, timeout, stream)

    def send(self, x, dst, tag=0, *, sync_op=None, use_calc_stream=False, timeout=None,
             stream=None):
        """Send `x` to rank `dst`. It finishes when `x` may be changed again."""
        cdef Work work = self.new_message(OP_SEND, SEND, dst, tag, sync_op, use_calc_stream,
                                          timeout, stream)
        self.load_message(work, x, None)
        return self.start_message(work)

    def recv(self, out, src=ANY, tag=0, *, sync_op=None, use_calc_stream=False, timeout=None,
             stream=None):
        """Fill `out` from the next message with this source and tag."""
        cdef Work work = self.new_message(OP_RECEIVE, RECV, src, tag, sync_op, use_calc_stream,
                                          timeout, stream)
        self.load_message(work, out, None)
        return self.start_message(work)

    def sendrecv(self, x, dst, out, src, tag=0, *, sync_op=None, use_calc_stream=False,
                 timeout=None, stream=None):
        """Send `x` to `dst` while receiving `out` from `src`. The two arrays may overlap."""
        cdef Work send = self.new_message(OP_SEND, SEND, dst, tag, sync_op, use_calc_stream,
                                          timeout, stream)
        cdef Work work = self.new_message(OP_RECEIVE, OP_TYPE_CODES["sendrecv"], src, tag, sync_op,
                                          use_calc_stream, timeout, stream)
        self.load_message(work, out, None)
        try:
            self.load_message(send, x, work)
        except BaseException:
            drop_claims(work)
            raise
        if dst is not None:
            work.partner = send
        return self.start_message(work)

    # For the operations that Python builds.

    def _collective(self, str op_type, build, *, sync_op=None, use_calc_stream=False, name=None,
                    timeout=None, stream=None):
        return self.collective(OP_TYPE_CODES[op_type], prepare_request, build, None, None, None,
                               sync_op, use_calc_stream, name, timeout, stream)

    def _send_packet(self, pack, dst, tag, *, sync_op=None, use_calc_stream=False, timeout=None,
                     stream=None):
        cdef Work work = self.new_message(OP_SEND, OP_TYPE_CODES["send_object"], dst, tag, sync_op,
                                          use_calc_stream, timeout, stream)
        if dst is not None:
            self.load_message(work, pack(), None)
            work.op.dtype, work.subject = OBJECT_DTYPE, None
        return self.start_message(work)

    def _recv_packet(self, finish, src, tag, *, sync_op=None, use_calc_stream=False, timeout=None,
                     stream=None):
        cdef Work work = self.new_message(OP_RECEIVE, OP_TYPE_CODES["recv_object"], src, tag,
                                          sync_op, use_calc_stream, timeout, stream)
        if src is not None:
            leave_unsized(work.views)
            work.op.dtype, work.finish = OBJECT_DTYPE, finish
        return self.start_message(work)

    def _manual(self, str op_type, start, *, sync_op=None, use_calc_stream=False, timeout=None,
                stream=None):
        """An operation that `start(work, seconds)` carries out, and ends with `_conclude`."""
        cdef Work work = self.begin(OP_MANUAL, OP_TYPE_CODES[op_type], sync_op, use_calc_stream,
                                    stream)
        cdef int64_t duration = self.timeout if timeout is None else parse_duration(timeout)
        self.submit(work)
        start(work, duration / 1e9)
        return self.proceed(work)

    def _leave(self, timeout):
        """Start closing. The work finishes once the goodbyes are on their way."""
        cdef Work work = self.new_work(OP_CLOSE, OP_TYPE_CODES["close"])
        work.op.deadline = deadline_after(work.op.started, parse_duration(timeout))
        work.observed = self._closed = True
        self.submit(work)
        self.engine.after_call()
        if not work.is_over():
            self.engine.hand_off(False)
        return work

    def _abort(self, bytes reason):
        self._closed = True
        context_abort(self.engine.c, self.context, reason, len(reason))
        self.engine.after_call()

    def _is_inherited(self):
        return self.engine.is_inherited()

    def _presence(self, int member):
        """Whether and how a member has left, and the reason that it gave."""
        cdef const char *reason
        cdef size_t length
        presence = context_presence(self.engine.c, self.context, member, &reason, &length)
        return presence, reason[:length].decode("utf-8", "replace") if reason else ""

    def _unfinished(self, kinds):
        """The oldest few unfinished operations of these kinds."""
        cdef void *owners[32]
        cdef unsigned mask = sum([1 << kind for kind in kinds])
        cdef list works = []  # First: making it could let a work finish and be freed.
        for index in range(engine_unfinished(self.engine.c, self.context, mask, owners, 32)):
            works.append(<object>owners[index])
        return works
