# Objects as packets: each large buffer, aligned; the pickle; the buffers' lengths; their count.

cdef extern from "Python.h":
    object PyMethod_New(object function, object first_argument)

cdef enum:
    ALIGNMENT = 64
    COPY_BELOW = 1024  # Bytes. Keeping track of a smaller buffer costs more than copying it.

cdef object PADDING = np.zeros(ALIGNMENT, np.uint8)
cdef object BYTE = PADDING.dtype
cdef object dumps = pickle.dumps
cdef object loads = pickle.loads
cdef bytes NO_BUFFERS = bytes(8)


def keep_small_inside(list buffers, buffer):
    raw = buffer.raw()
    if raw.nbytes >= COPY_BELOW:
        buffers.append(raw)
    return raw.nbytes < COPY_BELOW


cdef object pickle_object(obj):
    """Bytes, or else an array."""
    cdef list buffers = [], parts = []
    cdef bytes body = dumps(obj, 5, buffer_callback=PyMethod_New(keep_small_inside, buffers))
    if not buffers and len(body) < COPY_BELOW:
        return body + NO_BUFFERS
    for raw in buffers:
        parts += [np.frombuffer(raw, BYTE), PADDING[: -raw.nbytes % ALIGNMENT]]
    table = np.array([*map(len, buffers), len(buffers)], np.int64)
    parts += [np.frombuffer(body, BYTE), table.view(BYTE)]
    return Joined(parts, [sum([part.size for part in parts])], BYTE)


def pack_object(obj):
    packet = pickle_object(obj)
    return np.frombuffer(packet, BYTE) if type(packet) is bytes else packet


cdef inline int64_t number_from_end(Py_buffer *packet, int64_t place) noexcept:
    cdef int64_t number
    memcpy(&number, <char *>packet.buf + packet.len - 8 * place, 8)
    return number


cpdef object unpack_object(packet):
    if not PyMemoryView_Check(packet) or len(packet) < 8:
        raise ValueError("this is no pickle; do all ranks use the same serializer?")
    cdef Py_buffer *memory = PyMemoryView_GET_BUFFER(packet)
    cdef int64_t count = number_from_end(memory, 1), start = 0, length, index
    if count == 0:
        return loads(packet)  # It stops at the pickle's end.
    if not 0 < count < memory.len // 8:
        raise ValueError("this is no pickle; do all ranks use the same serializer?")
    buffers = []
    for index in range(count):
        length = number_from_end(memory, count + 1 - index)
        buffers.append(packet[start : start + length])
        start += length + -length % ALIGNMENT
    return loads(packet[start:], buffers=buffers)


def unpack_first(list packets):
    return unpack_object(packets[0])


cdef int prepare_broadcast_object(Work work, obj, out, op, root) except -1:
    cdef Group group = work.group
    cdef int src = sign_root(work, root, "src")
    if src != group.rank:
        leave_unsized(work.views)
        work.finish = unpack_first if group._serializer is None else group._unpack_one
        return group.choose_plan(work, src)
    packet = pickle_object(obj) if group._serializer is None else group._pack(obj)
    work.value = obj
    if type(packet) is bytes:
        work.keep(packet)
        view_init_dense(work.views, <bytes>packet, len(<bytes>packet), 1)
    else:
        attach(work, work.views, packet, False, None)
    return group.choose_plan(work, src)
