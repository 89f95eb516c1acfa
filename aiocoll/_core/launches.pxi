# Waiting for operations on a device: for their launch, and for those that have no event.

cdef inline bint has_launched(Operation operation) noexcept:
    return (
        operation is None or op_state(operation.op) >= STATE_FINISHED
        or task_is_launched(&operation.on_device.task)
    )


@cython.final
cdef class Launches(Future):
    """Over once both operations are launched, or one has failed. `second` may be None."""

    cdef Operation first, second

    def __init__(self, Operation first, Operation second):
        self.first, self.second = first, second

    cdef bint is_over(self) noexcept:
        if self.first.has_failed() or (self.second is not None and self.second.has_failed()):
            return True
        return has_launched(self.first) and has_launched(self.second)

    cdef Operation next_to_drive(self):
        if self.is_over():
            return None
        return self.second if has_launched(self.first) else self.first

    cdef tuple engines(self):
        return self.first.engines()

    cdef bint list_unfinished(self, list operations) except -1:
        self.first.list_unfinished(operations)
        return self.second is None or self.second.list_unfinished(operations)

    cdef int watch(self, Alarm alarm) except -1:
        self.first.watch(alarm)
        return 0 if self.second is None else self.second.watch(alarm)

    cdef int unwatch(self, Alarm alarm) except -1:
        self.first.unwatch(alarm)
        return 0 if self.second is None else self.second.unwatch(alarm)


cdef object wait_for_launch(Future future, Operation first, Operation second, int64_t timeout,
                            bint is_in_call):
    """`future` is made of these two. The caller's stream then waits for the rest."""
    first.check_fork()
    first.observed = True
    if second is not None:
        second.observed = True
    if not (has_launched(first) and has_launched(second)):
        block_on(future, Launches(first, second), timeout)
    if is_failing(first) or is_failing(second):
        return Future.wait(future, None)
    take_launched(first, is_in_call)
    if second is not None:
        take_launched(second, is_in_call)
    if future.is_over():
        return future.take()
    # A tree's scalars have arrived before its launch.
    return first.value if first.make_value is None else first.make_value()


cdef inline bint is_failing(Operation operation) noexcept:
    if operation is None or operation.on_device is None:
        return False
    return operation.has_failed() or (
        not operation.is_over() and task_is_spoilt(&operation.on_device.task)
    )


cdef int take_launched(Operation operation, bint is_in_call) except -1:
    cdef DeviceCall call = operation.on_device
    if call is None or operation.is_over():
        operation.take()
        return 0
    cdef uintptr_t stream = call.calc_handle
    if not is_in_call:
        stream = handle_of(call.side.current_stream(call.owner))
    elif op_state(operation.op) == STATE_LAUNCHED and operation.submitted:
        note_untracked(call)
        operation.retire()
    if stream != call.task.stream:
        operation.look()
        check_device(order_before(call, stream))
    if operation.op.kind == OP_RECEIVE and not operation.consumed:
        operation.read_message(True)
        operation.consumed = True
    drop_claims(operation)
    return 0


cdef const char *order_before(DeviceCall call, uintptr_t stream) noexcept:
    with nogil:
        return task_order_before(&call.task, stream)


cdef int order_after_failure(DeviceCall call) except -1:
    """What has been launched may still write the arrays, which are the caller's again."""
    if not (call.is_ordered or call.side is None or call.engine.is_inherited()):
        call.is_ordered = True
        order_before(call, call.calc_handle)
        stream = handle_of(call.side.current_stream(call.owner))
        if stream != call.calc_handle:
            order_before(call, stream)
    return 0


cdef int follow(Operation operation) except -1:
    """One that was launched with no event gets one, and its timeout runs from now."""
    cdef DeviceCall call = operation.on_device
    cdef Op *op = operation.op
    if call.is_followed:
        return 0
    if is_capturing(call, call.task.stream):
        raise RuntimeError("a captured operation does not run, so it cannot be waited for")
    if call.is_followed:  # By another thread, meanwhile.
        return 0
    call.is_followed = operation.submitted = True
    cdef int64_t deadline = NEVER
    if op.deadline != NEVER:
        deadline = deadline_after(clock_now(), op.deadline - op.started)
    with nogil:
        task_follow(&call.task, op, deadline)
    return operation.group.engine.after_call()


cdef inline int note_untracked(DeviceCall call) except -1:
    """NCCL runs a communicator's launches in order, so the last one's stream stands for all."""
    cdef int number = task_communicator(&call.task)
    cdef DeviceCall fence = call.side.last_fence
    if fence is None or task_communicator(&fence.task) != number:
        fence = call.side.fences.get(number)
        if fence is None:
            fence = call.side.fences[number] = new_task(call.side, call.engine)
            task_use_communicator_of(&fence.task, &call.task)
        call.side.last_fence = fence
    fence.stream, fence.task.stream = call.stream, call.task.stream
    return 0


cdef Operation new_internal(Group group, DeviceCall call, int64_t timeout):
    cdef Operation operation = group.new_operation(OP_MANUAL, CODES["close"])
    operation.on_device, operation.observed, call.operation = call, True, <void *>operation
    operation.op.deadline = deadline_after(operation.op.started, timeout)
    return operation


cdef list follow_untracked(Group group):
    cdef dict fences = (<Side>group._side).fences
    cdef list works = []
    cdef Operation operation
    (<Side>group._side).last_fence = None
    while fences:
        operation = new_internal(group, fences.popitem()[1], group.timeout)
        if not is_capturing(operation.on_device, operation.on_device.task.stream):
            op_set_launched(operation.op)
            works.append(work_for(operation))
            follow(operation)
    return works


@cython.final
cdef class Connection:
    """The making of the communicator that messages share. Closing waits for it."""

    cdef Work work
    cdef DeviceCall call

    def __init__(self, Group group):
        cdef Side side = side_of(group)
        self.call = new_task(side, group.engine)
        self.call.side, self.call.task.route = side, ROUTE_CONNECT
        cdef Operation operation = new_internal(group, self.call, 60 * SECOND)
        self.work = work_for(operation)
        submit_task(operation)

    @property
    def is_done(self):
        return self.work.future.is_over()

    def propose(self):
        return task_propose_connection(&self.call.task)
