# What a message says of its array, for `probe` and for a receive that has yet to make one.
#
# Its note has the number of axes, their lengths, and the dtype unless the message's code names
# that. An array with one axis and such a dtype, which is the usual message, has no note.

cdef enum:
    LONGEST_NOTE = 65535


cdef inline int describe_send(Operation send, Descriptor array) except -1:
    cdef DataType data_type = array.data_type
    cdef bint is_named = data_type.unit is None and data_type.element != ELEMENT_OPAQUE
    cdef bytes spelling = b""
    send.op.is_array = array.device == HOST
    if is_named and data_type.element != ELEMENT_BFLOAT16:
        if array.ndim == 1 and array.device == HOST:
            return 0
    else:
        spelling = write_note((), data_type.wire_dtype)
    cdef Py_ssize_t shape_bytes = array.ndim * sizeof(intptr_t)
    if 1 + shape_bytes + len(spelling) > LONGEST_NOTE:  # A record with thousands of fields.
        spelling = write_note((), np.dtype((np.void, data_type.wire_bytes)))
    cdef bytes note = PyBytes_FromStringAndSize(NULL, 1 + shape_bytes + len(spelling))
    cdef char *text = note
    text[0] = array.ndim
    memcpy(text + 1, array.lengths, shape_bytes)
    memcpy(text + 1 + shape_bytes, <const char *>spelling, len(spelling))
    set_note(send, note)
    return 0


cdef bint load_open_receive(Operation receive) except -1:
    """One with no array: it makes one, or is a probe. As `Group.load_message`."""
    receive.op.is_probe = receive.op.op_type == PROBE
    receive.views[0].unsized = receive.has_payloads = True
    return False


@functools.lru_cache(64)
def dtype_from_code(code):
    return np.dtype(dtypes.name_from_code(code))


cdef tuple shape_and_dtype(Operation receive):
    cdef Op *op = receive.op
    if op.found_dtype == OBJECT_DTYPE or op.found_dtype & 0xff == TREE_MARK:
        return None, None
    cdef bytes note = receive.found_note()
    cdef Py_ssize_t end = 1 + note[0] * sizeof(intptr_t) if note else 0
    dtype = notes.read_dtype(note[end:]) if len(note) > end else dtype_from_code(op.found_dtype)
    if not note:
        return (op.found_bytes // dtype.itemsize,), dtype
    return tuple(memoryview(note[1:end]).cast("n")), dtype


cdef object envelope_of(Operation probe):
    return Envelope(probe.op.peer, probe.op.found_key ^ TAG_KEY, *shape_and_dtype(probe))


cdef object array_of_message(Operation receive, Payload payload):
    shape, dtype = shape_and_dtype(receive)
    return np.ndarray(shape, dtype, payload)
