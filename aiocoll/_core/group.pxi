# The one path by which every operation is submitted, and the one by which a call is refused.

# From this size, an operation that asks to run by itself is worth waking a thread for.
cdef int64_t HAND_OFF_BYTES = 256 * 1024
cdef uint64_t OBJECT_DTYPE = dtypes.OBJECT_CODE
cdef int64_t DEFAULT_TIMEOUT = parse_duration(_settings.DEFAULT_TIMEOUT)
cdef int SMALL = 1  # A `Size` of _plans/multi_host.py, and the only one on one host.

# Changes a new request, given what stands in the place of the reduce op.
ctypedef int (*Amend)(Request, object) except -1


@cython.no_gc_clear
cdef class Group:
    """The compiled base of `ProcessGroup`, which supplies the text of its errors."""

    cdef Engine engine
    cdef Context *context
    cdef int64_t timeout
    cdef int64_t largest_gathered  # Bytes of an object, for a fold.
    cdef int default_sync  # -1: by whether a loop is running
    cdef dict plans
    cdef list recent  # Requests, by `recent_index`.
    cdef list recent_trees  # The newest first.
    cdef int64_t size_limits[<int>MOST_OP_TYPES][2]
    cdef readonly object _planner
    cdef readonly int rank, size
    cdef readonly uint64_t _context
    cdef readonly tuple _members  # World ranks.
    cdef public object _serializer
    cdef public bint _closed
    cdef public object _side  # Made when device arrays first need it.

    def _open(self, Engine engine, uint64_t context, members, planner, int radix, timeout,
              sync_op):
        if self.context:
            return
        self.rank, self.size, _ = planner.topology
        self._context, self._members = context, tuple(members)
        self._planner, self.plans, self.recent = planner, {}, [None] * RECENT_REQUESTS
        self.recent_trees = []
        for code, op_type in enumerate(OP_TYPE_LIST):
            limits = planner.size_limits(op_type) or [-1, NEVER]
            self.size_limits[code][0], self.size_limits[code][1] = limits
        self.largest_gathered = 4 * planner.inline_bytes // min(self.size, 256)
        self.timeout = parse_duration(timeout)
        self.default_sync = -1 if sync_op is None else bool(sync_op)
        ring, width = planner.handshake_ring()
        cdef cnp.ndarray table = np.array([members, ring], dtype=np.intc)
        cdef int *rows = <int *>cnp.PyArray_DATA(table)
        self.context = context_open(
            engine.c, context, rows, self.size, radix, rows + self.size, width
        )
        if not self.context:
            raise CommunicationError("this group has been made already")
        self.engine = engine

    def __dealloc__(self):
        if self.context and not self.engine.is_inherited():
            context_release(self.engine.c, self.context)

    cdef const Plan *plan_for(self, Request request) except NULL:
        # Between devices, a dense collective's data moves by other means, after a handshake.
        cdef int code = request.code
        cdef bint has_out = request.target is not None and request.target is not request.source
        if request.tree is not None:
            has_out = request.out_tree is not None and request.out_tree is not request.tree
        elif request.on_device and TRAITS[code].data == DENSE and not side_of(self).stages:
            return self.plan_of(BARRIER, 0, False, SMALL)
        cdef int64_t *limits = self.size_limits[code]
        cdef int size = (request.nbytes > limits[0]) + (request.nbytes > limits[1])
        return self.plan_of(code, max(request.root, 0), TRAITS[code].in_place and not has_out, size)

    cdef const Plan *plan_of(self, int code, int root, bint in_place, int size) except NULL:
        cdef int64_t choice = ((<int64_t>root * 2 + in_place) * 4 + size) * MOST_OP_TYPES + code
        plan = self.plans.get(choice)
        if plan is None:
            plan = self._planner.plan(OP_TYPE_LIST[code], root, in_place, size)
            plan = self.plans.setdefault(choice, plan)
        return <const Plan *><const char *>plan

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef inline Request recent_at(self, int index):
        return <Request>self.recent[index]

    cdef inline Operation new_operation(self, OpKind kind, int code):
        cdef Operation operation = Operation.__new__(Operation)
        operation.group = self
        operation.op = op_new(kind, self.context, clock_now(), &spare_op)
        operation.op.op_type, operation.op.owner = code, <void *>operation
        operation.op.views, operation.op.view_count = operation.views, 2
        operation.declared_peer = ANY_RANK
        return operation

    cdef inline Operation begin(self, OpKind kind, int code, sync_op, use_calc_stream, name):
        """A call that raises here never happened, and takes no turn."""
        if self._closed or not self.context or self.engine.is_inherited():
            raise self._closed_error()
        cdef Operation operation = self.new_operation(kind, code)
        cdef bint in_coroutine = note_call_site(operation)
        operation.on_calc_stream = use_calc_stream
        if sync_op is not None:
            operation.synchronous = sync_op
            operation.explicitly_async = not operation.synchronous
            if operation.on_calc_stream and not operation.synchronous:
                raise RuntimeError("use_calc_stream=True needs sync_op=True")
        elif operation.on_calc_stream:
            operation.synchronous = True
        elif self.default_sync >= 0:
            operation.synchronous = self.default_sync
        else:
            operation.synchronous = not in_coroutine and running_loop() is None
        if name is not None:
            set_name(operation, name)
        return operation

    cdef inline int admit(self, Operation operation, timeout, int64_t default) except -1:
        cdef int64_t duration = default if timeout is None else parse_duration(timeout)
        operation.op.deadline = deadline_after(operation.op.started, duration)
        operation.op.has_own_deadline = duration != NEVER and duration != DEFAULT_TIMEOUT
        # A sendrecv's receive needs room for its send too.
        if engine_in_flight(self.engine.c) + (operation.op.op_type == SENDRECV) >= MAX_IN_FLIGHT:
            raise CommunicationError(
                f"{OP_TYPE_LIST[operation.op.op_type].name} refused: this rank has "
                f"{MAX_IN_FLIGHT} unfinished operations, which is the limit. Wait for some before "
                "you start more"
            )
        return 0

    cdef inline void submit(self, Operation operation) noexcept:
        operation.submitted, operation.op.site = True, site_of(operation)
        engine_submit(self.engine.c, operation.op)

    cdef inline Work proceed(self, Future future, Operation operation, int64_t nbytes):
        """Makes the Work only now, while the first frames are on their way."""
        cdef Work work = None
        try:
            work = work_for(future)
        finally:
            if work is None:
                operation.drop()
        self.engine.after_call()
        if not operation.synchronous:
            if operation.explicitly_async and nbytes >= HAND_OFF_BYTES:
                self.engine.hand_off(False)
        elif future is operation:
            operation.observed = True
            block_on(operation, operation, NEVER)
            operation.take()
        else:
            future.wait(None)
        return work

    cdef inline int load(self, Operation operation, Request request, x, out) except -1:
        cdef Op *op = operation.op
        cdef Descriptor array
        operation.request, operation.subject = request, request.subject
        op.digest, op.plan = mix(op.digest, request.digest), request.plan
        op.peer = operation.declared_peer = request.root
        if not request.is_reusable:
            operation.value, operation.make_value = request.result, request.finish
        if request.parts is not None:
            op.folds, operation.deadline = TRAITS[request.code].folds, op.deadline
            operation.has_payloads = request.on_device or (
                request.received_count and request.outputs is None
            )
            return attach_parts(operation, request)
        if request.tree is not None:
            return attach_trees(operation, request)
        if type(request.subject) is Descriptor:
            array = <Descriptor>request.subject
            op.dtype, op.count = array.data_type.code, array.size
            op.element, op.reduction = <Element>array.data_type.element, request.reduction
        if request.identity is not None:
            op.identity = request.identity
        if request.scalar_type:
            op.scalar_type = request.scalar_type
            if request.promotion.plan:
                op.promotion, operation.has_payloads = &request.promotion, True
        if request.is_reusable:
            return attach_again(operation, request, x, out)
        return 0 if request.on_device else attach_dense(operation, request)

    cdef Work collective(self, int code, x, out, op, root, sync_op, use_calc_stream, name, timeout,
                         stream, Amend amend=NULL):
        cdef Operation operation = self.begin(OP_COLLECTIVE, code, sync_op, use_calc_stream, name)
        cdef int index = -1 if amend else recent_index(code, x, out, root)
        cdef Request request = None if index < 0 else self.recent_at(index)
        try:
            self.admit(operation, timeout, self.timeout)
            if not serves(request, code, x, out, op, root):
                request = request_for(self, code, x, out, op, root)
                if amend:
                    amend(request, op)
                elif index >= 0:
                    keep_for_reuse(self, index, request, x, out, op)
            self.load(operation, request, x, out)
            if request.on_device:
                return start_on_device(operation, stream)
        except BaseException as error:
            if not operation.submitted:
                drop_claims(operation)
                if isinstance(error, Exception):
                    self.refuse(operation, error)
            raise
        self.submit(operation)
        return self.proceed(operation, operation, request.nbytes)

    cdef int refuse(self, Operation refused, error) except -1:
        """Take the call's turn anyway, so that peers get an error and the group stays in step."""
        if engine_in_flight(self.engine.c) >= MAX_IN_FLIGHT:
            engine_refuse(self.engine.c, self.context, refused.op.key)
            return self.engine.after_call()
        cdef Operation operation = self.new_operation(OP_COLLECTIVE, refused.op.op_type)
        operation.code, operation.instruction = refused.code, refused.instruction
        operation.name = refused.name
        operation.op.name, operation.op.name_bytes = refused.op.name, refused.op.name_bytes
        operation.op.key = refused.op.key
        operation.op.deadline = deadline_after(operation.op.started, self.timeout)
        operation.subject = f"refused with {type(error).__name__}: {error}"
        operation.observed = True
        self.submit(operation)
        operation.drop()
        return self.engine.after_call()

    def _refuse(self, str op_type, error, *, sync_op=None, use_calc_stream=False, name=None,
                timeout=None, stream=None):
        """In place of a collective that this rank will not call. The peers' errors quote `error`.

        It takes the keywords of that call, and raises if that call would have taken no turn.
        """
        refused = self.begin(OP_COLLECTIVE, CODES[op_type], sync_op, use_calc_stream, name)
        self.refuse(refused, error)

    def _refusing(self, str op_type, **options):
        """A context for making a collective's arguments. An exception there refuses the call."""
        _optypes.check_keywords(op_type, options, _optypes.CollectiveOptions.__annotations__)
        return Refusing(self, op_type, options)

    cdef Operation new_message(self, OpKind kind, int code, peer, tag, sync_op, use_calc_stream,
                               timeout):
        cdef Operation operation = self.begin(kind, code, sync_op, use_calc_stream, None)
        operation.op.key, operation.op.is_own = parse_tag(tag), type(tag) is OWN_TAG
        if kind == OP_SEND and tag is ANY_SOURCE:
            raise TypeError("a message is sent with one tag; only a receive may have tag=ANY")
        if peer is None:
            op_skip(operation.op)
            operation.consumed = True
        elif kind == OP_SEND or peer is not ANY_SOURCE:
            operation.op.peer = parse_rank(peer, self.size, "dst" if kind == OP_SEND else "src")
            operation.declared_peer = operation.op.peer
        self.admit(operation, timeout, NEVER)
        return operation

    cdef inline bint load_message(self, Operation operation, x, Operation receive) except -1:
        """Says whether the array is on a device, and so has yet to be claimed."""
        cdef bint writes = operation.op.kind == OP_RECEIVE
        if operation.is_over():
            operation.value = x if writes else None
            return False
        if x is None and writes:
            return load_open_receive(operation)
        if is_tree(x):
            return load_tree_message(operation, x, receive)
        cdef int index = recent_index(SEND, x, None, None)
        if index >= 0 and may_write(receive, x):
            index = -1
        cdef Request request = None if index < 0 else self.recent_at(index)
        if index >= 0 and not serves(request, SEND, x, None, None, None):
            request = Request.__new__(Request)
            request.code, request.root, request.source = SEND, ANY_RANK, describe(x)
            keep_for_reuse(self, index, request, x, None, None)
        cdef Descriptor array = describe(x, writes) if request is None else request.source
        operation.subject = array
        operation.op.dtype, operation.op.count = array.data_type.code, array.size
        if not writes:
            describe_send(operation, array)
        if request is not None and request.is_reusable:
            operation.input, operation.value = x, x if writes else None
            return attach_plain(operation, operation.views, x, array, writes)
        operation.value = array.value if writes else None
        if array.device == HOST:
            attach(operation, operation.views, array, writes, receive)
        return array.device != HOST

    cdef Work message(self, OpKind kind, int code, x, peer, tag, sync_op, use_calc_stream, timeout,
                      stream):
        cdef Operation operation = self.new_message(kind, code, peer, tag, sync_op, use_calc_stream,
                                                    timeout)
        try:
            if TRAITS[code].data != OBJECTS:
                if self.load_message(operation, x, None):
                    return start_device_message(operation, stream)
            elif peer is not None:
                operation.op.dtype = OBJECT_DTYPE
                if kind == OP_SEND:
                    attach_object(operation, operation.views, operation.keep(pack_object(self, x)))
                    operation.op.count = operation.views[0].bytes
                else:
                    operation.views[0].unsized = operation.has_payloads = True
        except BaseException:
            if not operation.submitted:
                drop_claims(operation)
            raise
        cdef int64_t nbytes = operation.views[0].bytes
        if peer is not None:
            self.submit(operation)
        return self.proceed(operation, operation, nbytes)

    cdef Work exchange(self, x, dst, out, src, tag, sync_op, use_calc_stream, timeout, stream):
        cdef Operation send = self.new_message(OP_SEND, SEND, dst, tag, sync_op, use_calc_stream,
                                               timeout)
        cdef Operation receive = self.new_message(OP_RECEIVE, SENDRECV, src, tag, sync_op,
                                                  use_calc_stream, timeout)
        cdef bint on_device, sends_from_device
        try:
            on_device = self.load_message(receive, out, None)
            sends_from_device = self.load_message(send, x, receive)
            if src is not None and dst is not None and on_device != sends_from_device:
                require_one_place(on_device, sends_from_device)
            if on_device or sends_from_device:
                return start_device_exchange(receive, send, stream)
        except BaseException:
            if not (receive.submitted or send.submitted):
                drop_claims(receive)
                drop_claims(send)
            raise
        cdef int64_t nbytes = receive.views[0].bytes
        if src is not None:
            self.submit(receive)
        if dst is None:
            return self.proceed(receive, receive, nbytes)
        self.submit(send)
        return self.proceed(new_send_receive(work_for(receive), work_for(send)), receive, nbytes)

    # For the operations that Python builds.

    def _gather_table(self, str op_type, str signature, row, table, finish, *, sync_op=None,
                      use_calc_stream=False, name=None, timeout=None, stream=None):
        """An all_gather under another op type, whose result is `finish()`."""
        return self.collective(CODES[op_type], row, table, (signature, finish), None, sync_op,
                               use_calc_stream, name, timeout, stream, set_signature_and_finish)

    def _all_to_all_into(self, parts, outputs, result, *, sync_op=None, use_calc_stream=False):
        """An all_to_all_v whose outputs are cut from `result`."""
        return self.collective(ALL_TO_ALL_V, parts, outputs, result, None, sync_op, use_calc_stream,
                               None, None, None, set_result)

    def _manual(self, str op_type, start, *, sync_op=None, use_calc_stream=False, timeout=None):
        """An operation that `start(operation, seconds)` carries out, and ends with `finish`."""
        cdef Operation operation = self.begin(OP_MANUAL, CODES[op_type], sync_op, use_calc_stream,
                                              None)
        cdef int64_t duration = self.timeout if timeout is None else parse_duration(timeout)
        self.submit(operation)
        try:
            start(operation, duration / 1e9)
        except BaseException:  # Or else nothing might ever end it.
            operation.observed = True
            operation.finish(error=CommunicationError(f"{op_type} was interrupted"))
            raise
        return self.proceed(operation, operation, 0)

    def _leave(self, timeout):
        """Start closing. The work finishes once the goodbyes are on their way."""
        cdef Operation operation = self.new_operation(OP_CLOSE, CODES["close"])
        cdef Work work = work_for(operation)
        operation.op.deadline = deadline_after(operation.op.started, parse_duration(timeout))
        operation.observed = self._closed = True
        self.submit(operation)
        self.engine.after_call()
        if not operation.is_over():
            self.engine.hand_off(False)
        return work

    def _abort(self, bytes reason):
        self._closed = True
        context_abort(self.engine.c, self.context, reason, len(reason))
        self.engine.after_call()

    def _give_up_on(self, int member, bytes reason):
        context_give_up(self.engine.c, self.context, member, reason, len(reason))
        self.engine.after_call()

    def _end_grace(self, uint64_t last_hope):
        context_end_grace(self.engine.c, self.context, last_hope)

    def _is_inherited(self):
        return self.engine.is_inherited()

    def _presence(self, int member):
        """Whether and how a member has left, and the reason that it gave."""
        cdef const char *reason
        cdef size_t length
        presence = context_presence(self.engine.c, self.context, member, &reason, &length)
        return presence, reason[:length].decode("utf-8", "replace") if reason else ""

    # NCCL's communicators, by their numbers.

    def _connection(self):
        return Connection(self)

    def _introduce(self, int number, bytes unique, members, Connection connection, uint64_t when):
        cdef cnp.ndarray table = np.array(members, dtype=np.intc)
        cdef Task *task = NULL if connection is None else &connection.call.task
        engine_introduce(self.engine.c, self.context, number, unique,
                         <int *>cnp.PyArray_DATA(table), len(members), task, when)
        self.engine.after_call()

    def _break(self, int number, int outcome, int culprit, str text):
        encoded = text.encode("utf-8", "replace")
        engine_break(self.engine.c, self.context, number, <Outcome>outcome, culprit, encoded)
        self.engine.after_call()

    def _breakage(self, int number):
        cdef int culprit
        return <int>engine_breakage(self.engine.c, self.context, number, &culprit), culprit

    def _fault_of(self, int member):
        cdef char *text = engine_fault_of(self.engine.c, self.context, member)
        try:
            return text.decode("utf-8", "replace") if text else "an error"
        finally:
            free(text)

    def _follow_untracked(self):
        """Works that end when the device is done with all that was launched with no event."""
        return [] if self._side is None else follow_untracked(self)

    def _unfinished(self, kinds, int most=32):
        """The oldest unfinished operations of these kinds."""
        cdef cnp.ndarray room = np.empty(most, np.uintp)
        cdef void **owners = <void **>cnp.PyArray_DATA(room)
        cdef unsigned mask = sum([1 << kind for kind in kinds])
        cdef list operations = []  # First: making it could let one finish and be freed.
        for index in range(engine_unfinished(self.engine.c, self.context, mask, owners, most)):
            operations.append(<object>owners[index])
        return operations


cdef int set_signature_and_finish(Request request, arguments) except -1:
    request.subject, request.finish = arguments
    request.digest = hash_text(request.subject.encode(), request.digest)
    return 0


cdef int set_result(Request request, result) except -1:
    request.result = result
    return 0


@cython.final
cdef class Refusing:
    cdef object group, op_type, options

    def __init__(self, group, op_type, options):
        self.group, self.op_type, self.options = group, op_type, options

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        if isinstance(error, Exception):
            self.group._refuse(self.op_type, error, **self.options)
