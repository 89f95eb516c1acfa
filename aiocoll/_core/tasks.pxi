# The engine's tasks as Python objects, and what keeps them while the device has their arrays.

cdef extern from *:
    """
    static _Thread_local char call_back_error[1024];
    """
    char call_back_error[1024]

cdef uintptr_t LEGACY_STREAM = 1, PER_THREAD_STREAM = 2
cdef list devices = []
# Device calls that have outlived their operations, and the Works that carry eager sends.
cdef object lingering = collections.deque()
cdef bint is_sweeping = False  # The service thread looks at them now and then.


@cython.final
cdef class Device:
    """One GPU's queues and threads, over the Offload in `capsule`."""

    cdef CDevice *c

    def __init__(self, capsule, bint orders_communicators, double pairing_seconds):
        cdef Offload *offload = <Offload *>PyCapsule_GetPointer(capsule, "aiocoll.Offload")
        self.c = device_new(offload, orders_communicators, <int64_t>(pairing_seconds * 1e9))
        devices.append(self)


def join_devices(double seconds):
    """A thread that is inside NCCL as the process ends can crash it."""
    cdef Device device
    cdef int64_t until = clock_now() + <int64_t>(seconds * 1e9)
    for device in devices:
        with nogil:
            device_join(device.c, until - clock_now())


cdef class Side:
    """The compiled base of a group's `DeviceSide`."""

    cdef Device device
    cdef readonly object gpu, stream
    cdef readonly bint stages
    cdef public bint has_nccl
    cdef object ordered_stream, cupy_stream
    cdef uintptr_t handle, ordered_handle
    cdef int index, eager_sends
    cdef bint checks, is_closed
    cdef int64_t eager_bytes
    cdef uint64_t world
    cdef dict commands  # By kind: what `one_command` gave.
    cdef Command message, command  # The second is that of `kind`, the last to be called.
    cdef uint64_t kind
    cdef int64_t bytes_per_count  # Of that command; 0 if the kind has none.
    # By communicator: a call that follows its launches with no event.
    cdef dict fences
    cdef DeviceCall last_fence
    cdef readonly set failures_seen  # Communicators.

    def __init__(self, Device device, gpu, stream, ordered_stream, bint stages, bint checks,
                 int64_t eager_bytes, str world):
        self.device, self.gpu, self.index = device, gpu, gpu.index
        self.stream, self.ordered_stream = stream, ordered_stream
        self.handle, self.ordered_handle = stream.ptr, ordered_stream.ptr
        self.cupy_stream = gpu.current_stream
        self.stages, self.checks, self.eager_bytes = stages, checks, eager_bytes
        self.world = hash_text(world.encode(), 0)
        self.commands, self.fences, self.failures_seen = {}, {}, set()
        read_command(&self.message, self.message_command())
        device_count_groups(device.c, 1)

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            device_count_groups(self.device.c, -1)


cdef inline uintptr_t handle_of(stream) except 0:
    """Streams 0 and 2 may differ between threads. The legacy stream keeps in order with both."""
    cdef uintptr_t handle = stream.ptr
    return LEGACY_STREAM if handle <= PER_THREAD_STREAM else handle


cdef int read_command(Command *command, fields) except -1:
    cdef Py_ssize_t index
    for index in range(len(<tuple>fields)):
        (<int64_t *>command)[index] = (<tuple>fields)[index]
    return 0


cdef inline int check_device(const char *error) except -1:
    if error:
        raise CommunicationError(f"the device reported {error.decode('utf-8', 'replace')}")
    return 0


cdef const char *call_back(void *owner, int64_t kernel) noexcept with gil:
    cdef DeviceCall call = <DeviceCall>owner
    try:
        if kernel == PREPARE:
            call.prepare()
        else:
            call.program.run_kernel(kernel)
    except BaseException as error:
        text = f"{type(error).__name__}: {error}".encode("utf-8", "replace")[:1000]
        memcpy(call_back_error, <const char *>text, len(text) + 1)
        return call_back_error
    return NULL


@cython.final
@cython.no_gc_clear
@cython.freelist(4)
cdef class DeviceCall:
    """A task, with all that must live as long as it: arrays, temporaries and streams."""

    cdef Task task
    cdef Command own_commands[2]
    cdef Command *allocated
    cdef Engine engine
    cdef Side side
    cdef void *operation  # NULL once that has gone.
    cdef uintptr_t calc_handle
    cdef object stream, program
    cdef list steps, parts
    cdef bint is_eager, is_followed, is_ordered, is_enlisted, lingers
    cdef readonly object calc_stream
    cdef readonly object owner  # The first array, in its own kind.
    cdef readonly Request request
    cdef readonly Descriptor source, target
    cdef readonly list kept
    cdef readonly bint overlaps  # An input shares memory with an output.
    cdef readonly uintptr_t staged_output
    cdef readonly int peer
    cdef int code

    def __dealloc__(self):
        if self.engine is not None and not self.engine.is_inherited():
            task_clear(&self.task)
        if self.is_eager:
            self.side.eager_sends -= 1
        free(self.allocated)

    @property
    def op_type(self):
        return OP_TYPE_LIST[self.code]

    cdef int load(self, program) except -1:
        cdef list commands = program.commands
        free(self.allocated)
        self.allocated = <Command *>allocate(len(commands) * sizeof(Command))
        for index, command in enumerate(commands):
            read_command(&self.allocated[index], command)
        self.task.commands, self.task.command_count = self.allocated, len(commands)
        self.task.has_kernels, self.program = bool(program.kernels), program
        return 0

    cdef int defer(self) except -1:
        self.steps, self.kept, self.task.needs_preparing = self.side.steps_for(self), [], True
        return 0

    cdef int prepare(self) except -1:
        program = self.side.new_program(self.stream)
        self.steps.pop(0)(self, program)
        return self.load(program)

    cpdef follow_calculation(self):
        """It will run after all that is on the calculation stream now."""
        cdef const char *error = NULL
        if self.task.stream != self.calc_handle:
            with nogil:
                error = task_start_after(&self.task, self.calc_handle)
        check_device(error)

    cdef inline void enlist(self) noexcept:
        """Takes a reference that the collector cannot see. Otherwise, if the Work went with a
        cycle, the finalizers of this call's stream and arrays would run while it needs them."""
        self.is_enlisted = True
        Py_INCREF(self)

    cdef void retire(self) noexcept:
        """Its operation is over. Not only when that goes: the collector would empty this first."""
        if not task_is_held(&self.task):
            if task_is_launched(&self.task):  # A Work that is kept need not keep temporaries.
                self.program, self.kept = None, None
        elif not self.lingers:
            self.lingers = True
            linger(self, self.engine)
        if self.is_enlisted:
            self.is_enlisted = False
            Py_DECREF(self)

    # For the steps, which run on the launcher.

    cdef Operation live_operation(self):
        if not self.operation:
            raise CommunicationError("the operation has failed")
        return <Operation>self.operation

    def set_result(self, value):
        self.kept.append(value)
        self.live_operation().value = value

    def arrived(self):
        """What to allocate for each part: its shape, its dtype and whether it is a tensor."""
        cdef Operation operation = self.live_operation()
        if self.parts is None:
            self.parts = result_of_parts(operation)
        return self.parts

    def payloads(self):
        """What the host has received."""
        cdef Operation operation = self.live_operation()
        if operation.op.kind == OP_RECEIVE:
            operation.read_message(False)
            operation.payloads = [take_payload(operation.views)] if operation.views[0].data else []
            operation.keep(operation.payloads)  # A withdrawal saves the message from there.
        return operation.payloads

    def stage(self, uintptr_t x, uintptr_t out):
        """The host's part is to use these pinned copies of the arrays."""
        cdef Operation operation = self.live_operation()
        self.staged_output = out or x
        if self.request is not None and self.request.tree is not None:
            stage_tree(operation.views, self.request.tree, <char *>x)
            if out:
                stage_tree(&operation.views[1], self.request.out_tree, <char *>out)
            return
        cdef Descriptor model = self.target if self.source is None else self.source
        cdef int64_t itemsize = model.data_type.wire_bytes
        cdef int64_t nbytes = wire_bytes(model) if self.request is None else self.request.nbytes
        view_init_dense(operation.views, <char *>x, nbytes, itemsize)
        if out:
            view_init_dense(&operation.views[1], <char *>out, wire_bytes(self.target), itemsize)

    def stage_parts(self, addresses):
        cdef Operation operation = self.live_operation()
        cdef View *view
        for index, address in enumerate(addresses):
            view = &operation.op.uneven.parts[<int>index]
            (view.segments if view.scattered else view).data = <char *><uintptr_t>address


cdef DeviceCall new_task(Side side, Engine engine):
    cdef DeviceCall call = DeviceCall.__new__(DeviceCall)
    task_init(&call.task, side.device.c, engine.c)
    call.engine, call.task.world = engine, side.world
    call.task.call_back, call.task.owner = call_back, <void *>call
    return call


cdef int linger(thing, Engine engine) except -1:
    global is_sweeping
    lingering.append(thing)
    if not is_sweeping:
        is_sweeping = True
        mailbox_ring(engine.service.mailbox)
    return 0


cdef inline bint is_in_use(thing) noexcept:
    if type(thing) is DeviceCall:
        return task_is_held(&(<DeviceCall>thing).task)
    return not (<Work>thing).future.is_over()


cdef int sweep_oldest() except -1:
    while lingering and not is_in_use(lingering[0]):
        lingering.popleft()
    return 0


def sweep():
    """Free what the device has finished with. Says whether to call again soon."""
    global is_sweeping
    cdef bint had_any = bool(lingering)
    for _ in range(len(lingering)):
        if lingering and is_in_use(thing := lingering.popleft()):
            lingering.append(thing)
        thing = None
    is_sweeping = had_any
    return had_any
