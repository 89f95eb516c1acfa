# Device arrays. The engine only matches their calls: a group's device side moves the data.

@cython.final
@cython.freelist(4)
cdef class DeviceCall:
    """A call's device arrays, as the device side gets them. `handshake` matches it on the host."""

    cdef Work handshake_work  # When it goes, a submitted handshake is left in the engine's care.
    cdef readonly Operation handshake
    cdef readonly object side
    cdef readonly object stream  # The calculation stream.
    cdef readonly object owner  # The first array, in its own kind.
    cdef readonly Descriptor source, target
    cdef readonly object value, ticket
    cdef readonly bint overlaps  # An input shares memory with an output.
    cdef bint is_launched  # By the call itself.

    def submit(self):
        if self.handshake_work is None:
            self.handshake_work = work_for(self.handshake)
        self.handshake.group.submit(self.handshake)
        self.handshake.group.engine.after_call()

    def release_arrays(self):
        self.handshake.lent = False
        drop_claims(self.handshake)

    @property
    def uneven(self):
        """The request, if its handshake carries the sizes."""
        return self.handshake.request if self.handshake.op.uneven else None

    @property
    def on_calc_stream(self):
        return self.handshake.on_calc_stream

    @property
    def is_submitted(self):
        return self.handshake.submitted

    @property
    def deadline(self):
        """On the clock of `time.monotonic`."""
        cdef int64_t deadline = self.handshake.op.deadline
        return float("inf") if deadline == NEVER else deadline / 1e9

    @property
    def name(self):
        return self.handshake.name

    @property
    def op_type(self):
        return OP_TYPE_LIST[self.handshake.op.op_type]

    @property
    def peer(self):
        return self.handshake.declared_peer

    @property
    def reduce_op(self):
        return self.handshake.request.reduce_op

    @property
    def kind(self):
        return self.kind_code()

    cdef inline uint64_t kind_code(self) noexcept:
        """All that a collective's ranks agree on, but for the shape."""
        cdef Op *op = self.handshake.op
        cdef int operation = op.op_type * REDUCE_KINDS + <int>op.reduction
        return mix(mix(op.dtype, operation), self.handshake.declared_peer)


cdef DeviceCall new_device_call(Operation operation, Descriptor first, stream):
    """The first array of a call decides its calculation stream."""
    cdef DeviceCall call = DeviceCall.__new__(DeviceCall)
    call.handshake, call.value = operation, operation.value
    call.side = operation.group._side
    if call.side is None:
        call.side = operation.group._open_side()
    operation.lent = operation.observed = True
    gpu = call.side.gpu
    if first is not None:
        call.owner = first.owner
    if stream is None and first is not None and is_cupy(first) and first.device == gpu.index:
        call.stream = gpu.current_stream()
    else:
        call.stream = call.side.calculation_stream(first, stream)
    return call


cdef int claim_on_device(DeviceCall call, Descriptor array, bint writes,
                         Operation writer) except -1:
    if array.parts is not None:
        for part in array.parts:
            claim_on_device(call, part, writes, writer)
        return 0
    if array.owner is not call.owner:
        call.side.require_own_device(array)
    if is_written_by(writer, array):
        call.overlaps = True
        return 0
    return stake_claim(call.handshake, array, &array.extent, writes)


cdef Work start_on_device(Operation operation, stream):
    cdef Request request = operation.request
    cdef DeviceCall call
    if request.parts is not None:
        arrays = (request.outputs or []) + request.parts
        call = new_device_call(operation, arrays[0] if arrays else None, stream)
        for array in request.outputs or ():
            claim_on_device(call, array, True, None)
        for array in request.parts:
            claim_on_device(call, array, False, operation)
        return launch(call)
    first = request.source if request.target is None else request.target
    call = new_device_call(operation, first, stream)
    call.source, call.target = request.source, request.target
    if request.allocates:
        shape = spell(request.shape, request.source)
        call.target = operation.keep(call.side.allocate(request.source, shape, call.stream))
        call.value = call.target.value
    if call.target is not None:
        claim_on_device(call, call.target, True, None)
    if call.source is not None and call.source is not call.target:
        claim_on_device(call, call.source, False, operation)
    return launch(call)


cdef Work launch(DeviceCall call):
    cdef Work work = work_for(call.side.start(call))
    call.handshake.launches = True
    return work if call.is_launched else end_device_call(work, call.handshake)


cdef inline Work end_device_call(Work work, Operation operation):
    if operation.synchronous and (<object>work.future).may_be_unlaunched:
        work.future.end_call()
    return work


cdef DeviceCall device_message(Work work, stream, Operation writer):
    """A ticket stands for the array. It waits for its receive, as the array does."""
    if work is None:
        return None
    cdef Operation operation = <Operation>work.future
    cdef Descriptor array = operation.subject
    cdef DeviceCall call = new_device_call(operation, array, stream)
    call.handshake_work = work
    if operation.op.kind == OP_SEND:
        call.source = array
    else:
        call.target = array
    claim_on_device(call, array, call.target is array, writer)
    operation.op.dtype = dtypes.device_code(array.dtype, array.size)
    operation.op.waits_for_receive = True
    cdef cnp.ndarray ticket = operation.keep(np.zeros(1, np.int64))
    call.ticket = ticket
    view_init_dense(operation.views, cnp.PyArray_BYTES(ticket), 8, 8)
    return call


cdef Work start_device_messages(Work receive, Work send, Operation shown, stream, bint is_pair):
    """`shown` is the half whose result and options the Work has."""
    cdef DeviceCall receiving = device_message(receive, stream, None)
    cdef DeviceCall sending = device_message(send, stream, None if receive is None else shown)
    side = (sending if receiving is None else receiving).side
    future = side.start_messages(receiving, sending, shown.value, is_pair=is_pair)
    return end_device_call(work_for(future), shown)


cdef bint follows_on_stream(Operation operation, Operation earlier) noexcept:
    """Whether the group's stream orders the two, so that they may share an array."""
    return (
        earlier.lent and operation is not earlier and operation.group is earlier.group
        and operation.op.kind == OP_COLLECTIVE == earlier.op.kind
        and operation.name is None and earlier.name is None and not operation.on_calc_stream
    )
