# Scalars. One travels as an array with no axes, unless the handshake turns to its Promotion.

cdef object NUMPY_SCALAR = np.generic
cdef uint64_t NUMBER_DIGEST = 0x5ca1a2
cdef int64_t LARGEST_INT = 0x7fffffffffffffff
cdef int VALUE_OFFSET = scalars.VALUE_OFFSET


cdef inline bint is_number(Descriptor array) except -1:
    return (
        array.device == HOST and array.data_type.element != ELEMENT_OPAQUE
        and array.dtype.kind in "biufc" and array.data_type.unit is None
    )


cdef void sign_number(Request request, Descriptor array) noexcept:
    request.subject, request.nbytes = array, wire_bytes(array)
    request.digest = mix(request.digest, NUMBER_DIGEST)
    request.scalar_type = request.scalar_type or 1 + array.data_type.element


@cython.cdivision(True)
cdef bint may_overflow(int64_t value, Reduction reduction, int size) noexcept:
    """False if it would not, were all ranks' values as large."""
    cdef int64_t limit = LARGEST_INT // size if reduction == REDUCE_SUM else 1LL << 62 // size
    return reduction in (REDUCE_SUM, REDUCE_PROD) and not -limit <= value <= limit


cdef cnp.ndarray box_scalar(Group group, Request request, x, bint in_place, bint is_free):
    """`is_free`: no array of the caller's fixes the type of the result."""
    cdef Promotion *promotion = &request.promotion
    cdef bint is_python = not isinstance(x, NUMPY_SCALAR)
    cdef bint reduces = TRAITS[request.code].reduces and is_free
    cdef int is_long = 0
    cdef int64_t value
    if isinstance(x, int):
        value = PyLong_AsLongAndOverflow(x, &is_long)
        if request.reduction >= REDUCE_ANY and type(x) is not bool:
            raise dtypes.undefined_reduction(np.dtype(np.int64), request.reduce_op)
        if is_long and not reduces:
            raise ValueError("a Python integer travels as int64, which cannot hold this one")
        if reduces and (is_long or request.reduction == REDUCE_AVG):
            request.scalar_type, promotion.is_wanted = 1 + ELEMENT_KINDS, True  # As no array has.
        elif reduces:
            promotion.is_wanted = may_overflow(value, request.reduction, group.size)
    cdef cnp.ndarray box = np.array(0 if is_long else x)
    if in_place:
        request.finish = box.item if is_python else functools.partial(box.__getitem__, ())
    if not is_free or cnp.PyArray_ITEMSIZE(box) > SCALAR_BYTES - VALUE_OFFSET:
        return box
    promotion.plan = group.plan_of(ALL_GATHER, 0, False, SMALL)
    write_record(promotion.record, x, None if is_long else box)
    return box


cdef inline int write_record(char *record, x, cnp.ndarray box) except -1:
    """`box` holds `x`, or is None for an int that is no int64."""
    if box is None:
        long_record = scalars.long_record(x)
        memcpy(record, <const char *>long_record, SCALAR_BYTES)
    else:
        record[0], record[1] = box.descr.type, not isinstance(x, NUMPY_SCALAR)
        memcpy(record + VALUE_OFFSET, cnp.PyArray_DATA(box), cnp.PyArray_ITEMSIZE(box))
    return 0


cdef int check_promoted(values, Reduction reduction) except -1:
    if not scalars.are_ints(values):
        dtype = scalars.stack(values).dtype
        if not is_defined(data_type_of(dtype), reduction):
            raise dtypes.undefined_reduction(dtype, REDUCE_OPS[<int>reduction])
    return 0


cdef object promoted_result(Operation operation):
    cdef Request request = operation.request
    values = scalars.decode(operation.views[1].data[:operation.views[1].bytes])
    if request.code == ALL_GATHER:
        return scalars.stack(values)
    if request.code == BROADCAST:
        return values[request.root]
    check_promoted(values, request.reduction)
    rank = operation.group.rank
    taken = request.op_type.sources(rank, operation.group.size, request.root)
    if not taken and request.code == REDUCE:
        return values[rank]
    return scalars.reduce(values, request.reduce_op, len(taken), rank)
