# Device arrays. The engine only matches their calls: a group's device side moves the data.

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        void *kind, void *dtype, int ndim, cnp.npy_intp *shape, cnp.npy_intp *strides,
        void *data, int flags, PyObject *model
    )

cdef object Shadow = shadows.Shadow
cdef object owner_of = shadows.owner_of
cdef object cupy_type = None
cdef bytes HANDSHAKE_ONLY = select.plan_for("barrier", select.Topology(0, 1))
cdef uint64_t DEVICE_DIGEST = 0xde71ce


def note_cupy_type(kind):
    global cupy_type
    cupy_type = kind


cpdef cnp.ndarray make_shadow(owner, uintptr_t pointer, tuple shape, tuple strides,
                              cnp.dtype dtype):
    cdef cnp.npy_intp lengths[64]
    cdef cnp.npy_intp steps[64]
    cdef int axis, ndim = len(shape)
    if ndim > 64 or (strides and len(strides) != ndim):
        raise ValueError(f"no array has shape {shape} and strides {strides}")
    for axis in range(ndim):
        lengths[axis] = shape[axis]
        steps[axis] = strides[axis] if strides else 0
    Py_INCREF(dtype)  # NumPy takes this reference.
    cdef cnp.ndarray shadow = PyArray_NewFromDescr(
        <void *>Shadow, <void *>dtype, ndim, lengths, steps if strides else NULL,
        <void *>(pointer or 64), cnp.NPY_ARRAY_WRITEABLE, NULL,  # Given NULL, it would allocate.
    )
    cnp.set_array_base(shadow, owner)
    return shadow


cpdef uintptr_t address_of(cnp.ndarray array) noexcept:
    return <uintptr_t>cnp.PyArray_DATA(array)


cdef inline bint is_on_device(cnp.ndarray array) except -1:
    return type(array) is Shadow or (type(array) is Joined and array.on_device)


@cython.final
cdef class DeviceCall:
    """A call's device arrays, as the device side gets them. `work` matches it on the host."""

    cdef readonly Work work
    cdef readonly object side
    cdef readonly object stream  # The calculation stream.
    cdef readonly object owner  # The first array, in its own kind.
    cdef readonly object source, target, uneven, ticket
    cdef readonly bint overlaps  # An input shares memory with an output.

    def submit(self):
        self.work.group.submit(self.work)
        self.work.group.engine.after_call()

    def release_arrays(self):
        self.work.lent = False
        drop_claims(self.work)

    @property
    def on_calc_stream(self):
        return self.work.on_calc_stream

    @property
    def is_submitted(self):
        return self.work.submitted

    @property
    def value(self):
        return self.work.value

    @property
    def deadline(self):
        """On the clock of `time.monotonic`."""
        return float("inf") if self.work.op.deadline == NEVER else self.work.op.deadline / 1e9

    @property
    def name(self):
        return self.work.name

    @property
    def op_type(self):
        return OP_TYPES[self.work.op.op_type]

    @property
    def peer(self):
        return self.work.declared_peer

    @property
    def reduce_op(self):
        return REDUCE_OPS[<int>self.work.op.reduction if self.work.reduces else 0]

    @property
    def kind(self):
        """All that a collective's ranks agree on, but for the shape."""
        cdef Op *op = self.work.op
        cdef int reduction = <int>op.reduction if self.work.reduces else 0
        return mix(mix(op.dtype, op.op_type * REDUCE_KINDS + reduction), self.work.declared_peer)


cdef inline bint is_dense(cnp.ndarray array) noexcept:
    return type(array) is Shadow and cnp.PyArray_IS_C_CONTIGUOUS(array)


cdef DeviceCall use_device(Work work, cnp.ndarray array):
    """The first array of a call decides its calculation stream."""
    cdef DeviceCall call = work.device
    owner = None
    if array is not None:
        owner = cnp.get_array_base(array)
        if type(array) is not Shadow or cnp.PyArray_Check(owner):
            owner = owner_of(array)
    if call is None:
        call = DeviceCall.__new__(DeviceCall)
        call.side = work.group._side
        if call.side is None:
            call.side = work.group._open_side()
        call.owner, call.stream = owner, work.stream
        work.device, work.lent = call, True
    elif owner is call.owner:
        return call
    gpu = call.side.gpu
    if type(owner) is not cupy_type or owner.data.device_id != gpu.index:
        call.stream = call.side.calculation_stream(owner, call.stream)
    elif call.stream is None:
        call.stream = gpu.current_stream()
    elif call.stream is work.stream:
        call.stream = gpu.as_stream(call.stream)
    return call


cdef int claim_on_device(Work work, cnp.ndarray array, bint writes, Work writer) except -1:
    if type(array) is Joined:
        for part in array.parts:
            claim_on_device(work, part, writes, writer)
        return 0
    cdef DeviceCall call = use_device(work, array)
    work.keep(array)
    if not element_count(array):
        return 0
    if writer is not None and is_written_by(writer, array):
        call.overlaps = True
        return 0
    return stake_claim(work, array, writes)


cdef int attach_on_device(Work work, View *view, cnp.ndarray array, bint writes,
                          Work writer) except -1:
    claim_on_device(work, array, writes, writer)
    if view == work.views and work.op.kind != OP_RECEIVE:
        work.device.source = array
    if writes:
        work.device.target = array
    return 0


cdef int attach_uneven(Work work, transfer) except -1:
    """The call's host arrays are only its sizes."""
    for array in transfer.writes:
        claim_on_device(work, array, True, None)
    for array in transfer.sends.values():
        claim_on_device(work, array, False, work)
    if work.device is None:
        use_device(work, None)
    work.device.uneven = transfer
    return 0


cdef int attach_ticket(Work work, cnp.ndarray array) except -1:
    """A ticket stands for the array. It waits for its receive, as the array does."""
    work.op.dtype = dtypes.device_code(array.dtype, element_count(array))
    work.op.waits_for_receive = True
    cdef cnp.ndarray ticket = np.zeros(1, np.int64)
    work.keep(ticket)
    work.device.ticket = ticket
    view_init_dense(work.views, cnp.PyArray_BYTES(ticket), 8, 8)
    return 0


cdef DeviceCall hand_over(Work work):
    """From now on the call holds the work, and not the other way round."""
    if work is None or work.device is None:
        return None
    cdef DeviceCall call = work.device
    call.work, work.device, work.observed = work, None, True
    return call


cdef int require_one_place(bint is_mixed) except -1:
    if is_mixed:
        raise TypeError("the arrays of one call must all be on the device, or all on the host")
    return 0


cdef object start_on_device(Work work):
    if work.device.uneven is None:
        require_one_place(work.has_host_arrays)
        work.op.digest = mix(work.op.digest, DEVICE_DIGEST)
        work.op.plan = <const Plan *><const char *>HANDSHAKE_ONLY
    cdef DeviceCall call = hand_over(work)
    return call.side.start(call)


cdef object start_device_messages(Work work):
    cdef Work send = work if work.op.kind == OP_SEND else work.partner
    cdef bint is_pair = work.partner is not None
    work.partner = None
    side = (send if work.device is None else work).device.side
    try:
        require_one_place(work.has_host_arrays or (send is not None and send.has_host_arrays))
        receive = None if send is work else hand_over(work)
        handle = side.start_messages(receive, hand_over(send), work.value, is_pair=is_pair)
    except BaseException:
        drop_claims(work)
        if send is not None:
            drop_claims(send)
        raise
    if work.synchronous:
        handle._end_call()
    return handle


cdef bint follows_on_stream(Work work, Work earlier) noexcept:
    """Whether the group's stream orders the two, so that they may share an array."""
    return (
        earlier.lent and work is not earlier and work.group is earlier.group
        and work.op.kind == OP_COLLECTIVE == earlier.op.kind
        and work.name is None and earlier.name is None and not work.on_calc_stream
    )
