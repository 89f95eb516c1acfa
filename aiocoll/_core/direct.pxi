# The hot path of unchecked device collectives, which may add only microseconds to NCCL's call.

cdef object UNSEEN = object()


cdef class DirectLaunches:
    """The base of the NCCL transport's `Unchecked`, which has all that is not hot."""

    cdef readonly dict _kinds  # For each kind of call made so far, its one NCCL call or None.
    cdef public int64_t _count  # Of the calls that skip matching. Others may differ between ranks.
    cdef readonly object _communicator, _backlog
    cdef object acquire, release, current_device, future_type, new_future
    cdef int device

    def __init__(self, communicator, backlog, lock, gpu, future_type):
        self._kinds, self._communicator, self._backlog = {}, communicator, backlog
        self.acquire, self.release = lock.acquire, lock.release
        self.device, self.current_device = gpu.index, gpu.current_index
        self.future_type, self.new_future = future_type, future_type.__new__

    def start(self, DeviceCall call not None):
        """On the caller's thread and stream, if nothing has to come first."""
        cdef Operation handshake = call.handshake
        if not handshake.on_calc_stream or handshake.name is not None or len(self._backlog):
            return self._hand_over(call)
        native = self._kinds.get(call.kind_code(), UNSEEN)
        if native is UNSEEN:
            return self._hand_over(call)
        self._count += 1
        cdef Future future = self.new_future(self.future_type)
        future.skips_drop = True
        future._launch = call, self._communicator, self._count
        self.acquire()
        try:
            try:
                self.launch(call, native)
            finally:
                self.release()
        except Exception as error:
            return self._fail(future, error)
        handshake.lent, call.is_launched = False, True
        drop_claims(handshake)
        return future

    cdef int launch(self, DeviceCall call, native) except -1:
        cdef Descriptor source = call.source, target = call.target
        comm = self._communicator.handle
        if comm is None:
            comm = self._communicator.connect()
        self._communicator.untracked_stream = call.stream
        if (
            native is None or source is None or not source.is_dense or not source.size
            or not (target is None or target.is_dense) or self.current_device() != self.device
            or (call.overlaps and self._must_copy_input(call))
        ):
            self._lower(call, comm)
        else:
            out = 0 if target is None else <uintptr_t>target.data
            nbytes = source.size * source.data_type.stored_bytes
            native(comm, <uintptr_t>source.data, out, nbytes, call.stream.ptr)
        return 0
