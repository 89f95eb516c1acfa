# Objects as bytes: each large buffer, aligned; the pickle; the buffers' lengths; their count.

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


@cython.final
cdef class Payload:
    """Memory that the engine allocated for what arrived, as a buffer."""

    cdef char *data
    cdef Py_ssize_t length

    def __dealloc__(self):
        free(self.data)

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.data, self.length, False, flags)


cdef Payload take_payload(View *view):
    """The view keeps the address, from which a receive that is withdrawn saves its message."""
    cdef Payload payload = Payload.__new__(Payload)
    payload.data, payload.length = view.data, view.bytes
    view.unsized = False
    return payload


def keep_small_inside(list buffers, buffer):
    raw = buffer.raw()
    if raw.nbytes >= COPY_BELOW:
        buffers.append(raw)
    return raw.nbytes < COPY_BELOW


@cython.final
cdef class Pickler:
    """The arguments of `dumps`, which cost as much to make as a small pickle does."""

    cdef list buffers, pieces
    cdef object callback, for_tensors

    def __init__(self):
        self.buffers = []
        self.callback = PyMethod_New(keep_small_inside, self.buffers)

    cdef inline bytes dumps(self, obj):
        if "torch" not in loaded_modules:
            return dumps(obj, 5, buffer_callback=self.callback)
        if self.for_tensors is None:
            self.pieces = []
            self.for_tensors = torch_tensors.Pickler(self.pieces.append, self.callback)
        self.for_tensors.dump(obj)
        self.for_tensors.clear_memo()
        self.for_tensors.memories.clear()
        body = b"".join(self.pieces)
        del self.pieces[:]
        return body


cdef Pickler spare_pickler = None


cdef object pack_object(Group group, obj):
    """Bytes, or else a descriptor."""
    if group._serializer is not None:
        data = group._serializer.dumps(obj)
        if isinstance(data, str):
            return data.encode()
        return data if type(data) is bytes else describe(np.frombuffer(data, BYTE))
    global spare_pickler
    cdef Pickler pickler = Pickler() if spare_pickler is None else spare_pickler
    spare_pickler = None  # Pickling may run Python, which may get here again.
    cdef bytes body = pickler.dumps(obj)
    cdef list buffers = pickler.buffers, parts
    if not buffers and len(body) < COPY_BELOW:
        spare_pickler = pickler  # Not after a large object, whose memo would stay to be cleared.
        return body + NO_BUFFERS
    parts = []
    for raw in buffers:
        parts += [np.frombuffer(raw, BYTE), PADDING[: -raw.nbytes % ALIGNMENT]]
    table = np.array([*map(len, buffers), len(buffers)], np.int64)
    parts += [np.frombuffer(body, BYTE), table.view(BYTE)]
    return joined([describe(part) for part in parts], [sum([part.size for part in parts])], BYTE)


cdef inline int64_t number_from_end(Payload payload, int64_t place) noexcept:
    cdef int64_t number
    memcpy(&number, payload.data + payload.length - 8 * place, 8)
    return number


cdef object unpack_object(Group group, Payload payload):
    if group._serializer is not None:
        return group._serializer.loads(payload.data[: payload.length])
    cdef int64_t count = -1 if payload.length < 8 else number_from_end(payload, 1)
    if count == 0:
        return loads(payload)  # It stops at the pickle's end.
    if not 0 < count < payload.length // 8:
        raise ValueError("this is no pickle; do all ranks use the same serializer?")
    cdef int64_t start = 0, length, index
    memory, buffers = memoryview(payload), []
    for index in range(count):
        length = number_from_end(payload, count + 1 - index)
        buffers.append(memory[start : start + length])
        start += length + -length % ALIGNMENT
    return loads(memory[start:], buffers=buffers)
