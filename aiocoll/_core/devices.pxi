# From a call on device arrays to a task of the engine.

cdef int EAGER_SENDS = 128


cdef inline Side side_of(Group group):
    return <Side>(group._open_side() if group._side is None else group._side)


cdef DeviceCall new_device_call(Operation operation, Descriptor first, stream, Route route):
    """The first array of a call decides its calculation stream."""
    cdef Side side = side_of(operation.group)
    cdef DeviceCall call = new_task(side, operation.group.engine)
    call.side, call.operation, call.request = side, <void *>operation, operation.request
    call.code, call.peer = operation.op.op_type, operation.declared_peer
    if first is not None:
        call.owner = first.owner
    if stream is None and first is not None and is_cupy(first) and first.device == side.index:
        call.calc_stream = side.cupy_stream()
    else:
        call.calc_stream = side.calculation_stream(first, stream)
    call.calc_handle = handle_of(call.calc_stream)
    if side.stages:
        route = ROUTE_STAGED
    elif first is not None and not side.has_nccl:
        side.require_nccl()
    call.task.route, call.task.is_sync = route, operation.synchronous
    # Only an event says when pinned memory may be touched.
    call.task.is_tracked = side.stages or not operation.on_calc_stream
    if operation.on_calc_stream:
        call.stream, call.task.stream = call.calc_stream, call.calc_handle
    elif route == ROUTE_UNCHECKED:
        call.stream, call.task.stream = side.stream, side.handle
    else:
        call.stream, call.task.stream = side.ordered_stream, side.ordered_handle
    operation.on_device = call
    return call


cdef int claim_on_device(Operation operation, Descriptor array, bint writes,
                         Operation writer) except -1:
    cdef DeviceCall call = operation.on_device
    if array.parts is not None:
        for part in array.parts:
            claim_on_device(operation, part, writes, writer)
        return 0
    if array.owner is not call.owner:
        call.side.require_own_device(array)
    if is_written_by(writer, array):
        call.overlaps = True
        return 0
    return stake_claim(operation, array, &array.extent, writes)


cdef bint follows_on_stream(Operation operation, Operation earlier) noexcept:
    """Whether the group's stream orders the two, so that they may share an array."""
    return (
        earlier.on_device is not None and operation is not earlier
        and operation.group is earlier.group
        and operation.op.kind == OP_COLLECTIVE == earlier.op.kind
        and operation.name is None and earlier.name is None and not operation.on_calc_stream
    )


cdef bint is_capturing(DeviceCall call, uintptr_t stream) noexcept:
    with nogil:
        return device_is_capturing(call.task.device, stream)


cdef int refuse_capture(DeviceCall call) except -1:
    if is_capturing(call, call.calc_handle):
        raise RuntimeError(
            "a CUDA graph can capture only an unnamed collective with use_calc_stream=True, "
            "in a group with check=False on NCCL. Make the same call once before the capture"
        )
    return 0


# Collectives.

cdef int lower_dense(DeviceCall call, uint64_t kind) except -1:
    cdef Side side = call.side
    cdef Descriptor source = call.source, target = call.target
    cdef Command *command = call.own_commands
    if kind != side.kind:
        if kind not in side.commands:
            side.commands[kind] = side.one_command(call) or ((), 0)
        fields, side.bytes_per_count = side.commands[kind]
        read_command(&side.command, fields)
        side.kind = kind
    command[0] = side.command  # Now: another thread may come while Python runs.
    cdef int64_t bytes_per_count = side.bytes_per_count
    if (
        not bytes_per_count or not source.is_dense or not source.size
        or not (target is None or target.is_dense)
        or (call.overlaps and side.must_copy_input(call))
    ):
        program = side.new_program(call.stream)
        side.lower(call, program)
        return call.load(program)
    command.source = <intptr_t>source.data
    command.target = <intptr_t>(source if target is None else target).data
    command.count = wire_bytes(source) // bytes_per_count
    call.task.commands, call.task.command_count = command, 1
    return 0


cdef int describe_dense_call(Operation operation, uint64_t kind) except -1:
    cdef DeviceCall call = operation.on_device
    cdef Request request = operation.request
    call.source, call.target = request.source, request.target
    if request.allocates:
        shape = spell(request.shape, request.source)
        call.target = call.side.allocate(request.source, shape, call.calc_stream)
        operation.value = call.target.value
    if call.target is not None:
        claim_on_device(operation, call.target, True, None)
    if call.source is not None and call.source is not call.target:
        claim_on_device(operation, call.source, False, operation)
    if call.side.stages:
        return call.defer()
    call.task.kind, call.task.signature = kind, request.digest or 1
    return lower_dense(call, kind)


cdef int describe_tree_call(Operation operation) except -1:
    cdef DeviceCall call = operation.on_device
    cdef Request request = operation.request
    cdef Tree out = request.out_tree
    call.source = request.tree.on_device
    if out is not None:
        call.target = out.on_device
        claim_on_device(operation, call.target, True, None)
    if call.source is not call.target:
        claim_on_device(operation, call.source, False, operation)
    if call.side.stages:
        return call.defer()
    call.task.signature = request.digest or 1
    # What the hosts have of it moves only in a call that is matched.
    call.task.kind = 0 if request.nbytes else call.task.signature
    program = call.side.new_program(call.stream)
    call.side.lower(call, program)
    return call.load(program)


cdef int describe_uneven_call(Operation operation) except -1:
    cdef Request request = operation.request
    for array in request.outputs or ():
        claim_on_device(operation, array, True, None)
    for array in request.parts:
        claim_on_device(operation, array, False, operation)
    operation.on_device.task.is_tentative = not (request.parts or request.outputs)
    return operation.on_device.defer()


cdef Work start_on_device(Operation operation, stream):
    cdef Request request = operation.request
    cdef Group group = operation.group
    cdef Op *op = operation.op
    cdef bint is_checked = side_of(group).checks or operation.name is not None
    if request.tree is not None:
        first = request.tree.on_device
    elif request.parts is None:
        first = request.source if request.target is None else request.target
    else:
        first = ((request.outputs or []) + request.parts + [None])[0]
    cdef DeviceCall call = new_device_call(
        operation, first, stream, ROUTE_ORDERED if is_checked else ROUTE_UNCHECKED
    )
    # All that the ranks agree on, but for the shape.
    cdef uint64_t kind = mix(mix(0, op.dtype), op.op_type * REDUCE_KINDS + <int>op.reduction)
    kind = mix(kind, operation.declared_peer) or 1
    if request.tree is not None:
        describe_tree_call(operation)
    elif request.parts is None:
        describe_dense_call(operation, kind)
    else:
        describe_uneven_call(operation)
    if is_checked or not operation.on_calc_stream or not engine_knows_kind(
        group.engine.c, group.context, call.task.kind
    ):
        refuse_capture(call)
    elif call.program is not None and is_capturing(call, call.calc_handle):
        Py_INCREF(call.program)  # Each replay uses its temporaries again.
    call.follow_calculation()
    submit_task(operation)
    return proceed_on_device(operation, operation, None)


cdef inline void submit_task(Operation operation) noexcept:
    operation.on_device.enlist()
    operation.op.task = &operation.on_device.task
    operation.group.submit(operation)


cdef Work proceed_on_device(Future future, Operation first, Operation second):
    """`first` has the options of the call. It, or `second`, is on a device."""
    cdef Operation driven = second if first.on_device is None else first
    cdef CEngine *engine = driven.group.engine.c
    cdef int64_t patience = GLANCE if first.synchronous else 0
    if driven.submitted:
        with nogil:
            engine_drive(engine, driven.op, patience, driven.op.started + 4 * patience)
    # Only now: this can raise or run finalizers, and the task may have been reserved for the drive.
    cdef Work work = work_for(future)
    driven.group.engine.after_call()
    if first.synchronous:
        wait_for_launch(future, first, second, NEVER, True)
    return work


# Messages.

cdef int describe_message(Operation operation, stream, Operation writer) except -1:
    cdef Tree tree = operation.tree
    cdef Descriptor array = operation.subject if tree is None else tree.on_device
    cdef DeviceCall call = new_device_call(operation, array, stream, ROUTE_MESSAGE)
    if operation.op.kind == OP_SEND:
        call.source = array
    else:
        call.target = array
    claim_on_device(operation, array, call.target is array, writer)
    if tree is None:
        unit = "" if array.data_type.unit is None else array.data_type.unit.meaning
        operation.op.dtype = device_code(array.dtype, array.size, unit)
    return refuse_capture(call)


cdef object device_code = functools.lru_cache(256)(dtypes.device_code)


cdef Command transfer_command(DeviceCall call, Descriptor array, uintptr_t address) noexcept:
    cdef Command command = call.side.message
    command.kind = COMMAND_SEND if call.target is None else COMMAND_RECEIVE
    command.source = command.target = <int64_t>address
    command.count = wire_bytes(array)
    return command


cdef int lower_message(DeviceCall call, Descriptor array, Descriptor buffer) except -1:
    """A receive lands in `buffer`, if there is one, and is copied from there."""
    cdef Command command = transfer_command(
        call, array, <uintptr_t>(array if buffer is None else buffer).data
    )
    call.task.commands, call.task.command_count = call.own_commands, 1
    call.own_commands[0] = command
    if array.is_dense:
        if buffer is not None and command.count:
            command.kind, command.target = COMMAND_COPY, <intptr_t>array.data
            call.own_commands[1], call.task.command_count = command, 2
        return 0
    program = call.side.new_program(call.stream)
    if call.target is None:
        address = program.packed(array)
    else:
        address = program.room_for(array) if buffer is None else buffer.address
    call.task.transfer = len(program.commands)
    program.commands.append(())
    if call.target is not None:
        program.unpack(array, address)
    call.load(program)
    call.allocated[call.task.transfer] = transfer_command(call, array, address)
    return 0


cdef int ready_receive(Operation receive) except -1:
    cdef DeviceCall call = receive.on_device
    cdef Descriptor buffer = None
    if call.side.stages:
        receive.views[0].unsized = True
        call.defer()
    else:
        if not receive.synchronous:  # It may be withdrawn.
            buffer = call.side.buffer_like(call.target, call.calc_stream)
            call.kept, call.task.buffer = [buffer], <uintptr_t>buffer.data or 1
        lower_message(call, call.target, buffer)
    call.follow_calculation()
    return 0


cdef Descriptor snapshot(DeviceCall call):
    """A dense copy of the input, made on the calculation stream."""
    cdef Descriptor source = call.source, copy = call.side.buffer_like(source, call.calc_stream)
    if source.is_dense:
        copy_on_device(call, <uintptr_t>copy.data, <uintptr_t>source.data, wire_bytes(source))
        return copy
    program = call.side.new_program(call.calc_stream)
    program.pack(source, copy.address)
    for command in program.commands:
        if command.kind == <int>COMMAND_COPY:
            copy_on_device(call, command.target, command.source, command.count)
        else:
            program.run_kernel(command.count)
    return copy


cdef int copy_on_device(DeviceCall call, uintptr_t to, uintptr_t source, int64_t nbytes) except -1:
    cdef const char *error = NULL
    if nbytes:
        with nogil:
            error = device_copy(call.task.device, to, source, nbytes, call.calc_handle)
    return check_device(error)


cdef bint may_be_eager(Operation send) except -1:
    cdef Side side = send.on_device.side
    cdef const char *reason
    cdef size_t length
    if send.on_calc_stream or send.op.deadline != NEVER:
        return False
    if wire_bytes(send.on_device.source) > side.eager_bytes:
        return False
    sweep_oldest()
    return side.eager_sends < EAGER_SENDS and not context_presence(
        send.group.engine.c, send.group.context, send.op.peer, &reason, &length
    )


cdef Operation carrier_for(Operation send):
    """The caller's operation is then over with the copy, which this one sends."""
    cdef Operation carrier = send.group.new_operation(OP_SEND, send.op.op_type)
    cdef DeviceCall call = send.on_device, copier = new_task(call.side, call.engine)
    carrier.op.key, carrier.op.dtype, carrier.op.count = send.op.key, send.op.dtype, send.op.count
    carrier.op.peer = carrier.declared_peer = send.op.peer
    carrier.code, carrier.instruction = send.code, send.instruction
    carrier.on_device, call.operation = call, <void *>carrier
    carrier.subject = call.source if send.tree is None else send.subject
    set_note(carrier, send.note)
    copier.side, copier.owner, copier.operation = call.side, call.owner, <void *>send
    copier.stream = copier.calc_stream = call.calc_stream
    copier.task.stream = copier.calc_handle = call.calc_handle
    task_end_with_start_of(&copier.task, &call.task)
    send.on_device, call.owner, call.is_eager = copier, None, True
    call.side.eager_sends += 1
    op_set_launched(send.op)
    return carrier


cdef Operation ready_send(Operation send, bint in_pair):
    """Returns the operation that is to be submitted."""
    cdef DeviceCall call = send.on_device
    cdef bint is_eager = may_be_eager(send)
    cdef bint stays_here = send.op.peer == send.group.rank and not call.side.stages
    # In a pair the receive may overwrite the input, or end the Work while the send goes on.
    if is_eager or in_pair or stays_here:
        call.source = snapshot(call)
        drop_claims(send)
    if call.side.stages:
        send.views[0].bytes = wire_bytes(call.source)
        call.defer()
    else:
        lower_message(call, call.source, None)
    if stays_here:
        call.task.buffer, call.task.is_tracked = <uintptr_t>call.source.data, True
    call.follow_calculation()
    if not is_eager:
        return send
    cdef Operation carrier = carrier_for(send)
    carrier.views[0].bytes = send.views[0].bytes
    return carrier


cdef Work start_device_message(Operation operation, stream):
    describe_message(operation, stream, None)
    cdef Operation carrier = operation
    if operation.op.kind == OP_SEND:
        carrier = ready_send(operation, False)
    else:
        ready_receive(operation)
    submit_task(carrier)
    if carrier is not operation:
        send_on(carrier)
    return proceed_on_device(operation, operation, None)


cdef int send_on(Operation carrier) except -1:
    cdef CEngine *engine = carrier.group.engine.c
    linger(work_for(carrier), carrier.group.engine)
    with nogil:
        engine_drive(engine, carrier.op, 0, 0)
    return 0


cdef Work start_device_exchange(Operation receive, Operation send, stream):
    """A half that has no peer is over already."""
    cdef bint receives = not receive.is_over(), sends = not send.is_over()
    cdef bint is_swap = receives and sends and receive.op.peer == send.op.peer != send.group.rank
    cdef Operation carrier = send
    if receives:
        describe_message(receive, stream, None)
    if sends:
        describe_message(send, stream, receive)
        carrier = ready_send(send, receives)  # First, so that it is copied before `out` is written.
    if receives:
        ready_receive(receive)
        if sends:
            task_pair(&receive.on_device.task, &carrier.on_device.task)
        if is_swap:
            submit_task(carrier)  # First, so that the receive's CTS can name it.
        submit_task(receive)
    if not sends:
        return proceed_on_device(receive, receive, None)
    if not is_swap:
        submit_task(carrier)
    if carrier is not send:
        send_on(carrier)
    return proceed_on_device(new_send_receive(work_for(receive), work_for(send)), receive, send)
