# The hot path of unchecked device collectives, which may add only microseconds to NCCL's call.

cdef object UNSEEN = object()


cdef class DirectLaunches:
    """The base of the NCCL transport's `Unchecked`, which has all that is not hot."""

    cdef readonly dict _kinds  # For each kind of call made so far, its one NCCL call or None.
    cdef public int64_t _count  # Of the calls that skip matching. Others may differ between ranks.
    cdef readonly object _communicator, _backlog
    cdef object acquire, release, current_device, work_type, new_work
    cdef int device

    def __init__(self, communicator, backlog, lock, gpu, work_type):
        self._kinds, self._communicator, self._backlog = {}, communicator, backlog
        self.acquire, self.release = lock.acquire, lock.release
        self.device, self.current_device = gpu.index, gpu.current_index
        self.work_type, self.new_work = work_type, work_type.__new__

    def start(self, DeviceCall call not None):
        """On the caller's thread and stream, if nothing has to come first."""
        if not call.work.on_calc_stream or call.work.name is not None or len(self._backlog):
            return self._hand_over(call)
        native = self._kinds.get(call.kind, UNSEEN)
        if native is UNSEEN:
            return self._hand_over(call)
        self._count += 1
        work = self.new_work(self.work_type)
        work._launch = call, self._communicator, self._count
        self.acquire()
        try:
            try:
                self.launch(call, native)
            finally:
                self.release()
        except Exception as error:
            return self._fail(work, error)
        call.work.lent = False
        drop_claims(call.work)
        return work

    cdef int launch(self, DeviceCall call, native) except -1:
        cdef cnp.ndarray source = call.source, target = call.target
        comm = self._communicator.handle
        if comm is None:
            comm = self._communicator.connect()
        self._communicator.untracked_stream = call.stream
        if (
            native is None or source is None or not is_dense(source) or not element_count(source)
            or not (target is None or is_dense(target)) or self.current_device() != self.device
            or (call.overlaps and self._overlaps_wrongly(call))
        ):
            self._lower(call, comm)
        else:
            out = 0 if target is None else address_of(target)
            native(comm, address_of(source), out, cnp.PyArray_NBYTES(source), call.stream.ptr)
        return 0
