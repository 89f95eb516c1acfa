# Checks and codes for the arguments that are not arrays.

cdef enum:
    MOST_OP_TYPES = 64

cdef enum Data:  # As in _optypes.py.
    DENSE
    UNEVEN
    OBJECTS

cdef struct Traits:  # A row of the table of op types.
    Data data
    bint has_src, has_dst, reduces, folds, in_place, deals, gathers

cdef Traits TRAITS[MOST_OP_TYPES]


cdef int code_of(str name) except -1:
    """An op type's code, with its traits loaded."""
    op_type = _optypes.OP_TYPES[name]
    cdef int code = OP_TYPE_LIST.index(op_type)
    TRAITS[code] = Traits(
        <Data><int>op_type.data, op_type.root == "src", op_type.root == "dst", op_type.reduces,
        op_type.folds, op_type.in_place, op_type.deals, op_type.gathers,
    )
    return code


cdef dict CODES = {name: code_of(name) for name in _optypes.OP_TYPES}
cdef object SUM = "sum"
cdef object ANY_SOURCE = ANY
cdef object OWN_TAG = _optypes.OwnTag
cdef tuple REDUCE_OPS = tuple(ReduceOp)
cdef dict REDUCTION_CODES = {op.value: code for code, op in enumerate(REDUCE_OPS)}


cdef inline Reduction parse_reduction(op) except *:
    return REDUCE_SUM if op is SUM else look_up_reduction(op)


cdef Reduction look_up_reduction(op) except *:
    if not isinstance(op, str):
        raise TypeError(f"op must be an aiocoll.ReduceOp or its lower-case name, not {op!r}")
    code = REDUCTION_CODES.get(op)
    if code is None:
        raise ValueError(f"op must be one of {', '.join(REDUCTION_CODES)}; not {op!r}")
    return <Reduction><int>code


cpdef object parse_integer(value, str role):
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{role} must be an integer, not {value!r}")
    return operator.index(value)


cdef inline int64_t small_integer(value) noexcept:
    """-1 unless it is an int that fits."""
    cdef int overflow
    return PyLong_AsLongAndOverflow(value, &overflow) if type(value) is int else -1


cpdef int parse_rank(value, int size, str role) except -2:
    cdef int64_t small = small_integer(value)
    if 0 <= small < size:
        return small
    rank = parse_integer(value, role)
    if not 0 <= rank < size:
        raise ValueError(f"{role} must be a rank of this group, from 0 to {size - 1}; not {rank}")
    return rank


cdef inline uint64_t parse_tag(value) except 0:
    cdef int64_t small = small_integer(value)
    if 0 <= small < <int64_t>TAG_KEY:
        return <uint64_t>small | TAG_KEY
    if value is ANY_SOURCE:
        return ANY_TAG_KEY
    tag = parse_integer(value, "tag")
    if not 0 <= tag <= MAX_TAG:
        raise ValueError(f"tag must be from 0 to {MAX_TAG}, not {tag}")
    return <uint64_t>tag | TAG_KEY


cpdef int64_t parse_duration(value) except -1:
    """Seconds to nanoseconds, or NEVER."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"timeout must be a number of seconds, or math.inf; not {value!r}")
    cdef double seconds = value
    if not seconds >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {value!r}")
    return NEVER if seconds > 1e9 else <int64_t>(seconds * 1e9)


cdef inline int64_t deadline_after(int64_t start, int64_t duration) noexcept:
    return NEVER if duration == NEVER else start + duration


cdef uint64_t hash_text(bytes text, uint64_t seed) noexcept:
    cdef unsigned char byte
    for byte in text:
        seed = mix(seed, byte)
    return mix(seed, len(text))


cdef inline void set_note(Operation send, bytes note) noexcept:
    if note is not None:
        send.note, send.op.note, send.op.note_bytes = note, note, len(note)


cdef int set_name(Operation operation, name) except -1:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    cdef bytes encoded = name.encode("utf-8", "surrogatepass")
    if len(encoded) > MAX_NAME_BYTES:
        raise ValueError(f"a name takes at most {MAX_NAME_BYTES} bytes, not {len(encoded)}")
    operation.name = encoded
    operation.op.name, operation.op.name_bytes = encoded, len(encoded)
    operation.op.key = hash_text(encoded, 1) | NAMED_KEY
    # Two names with one key then disagree, and do not mix their data.
    operation.op.digest = hash_text(encoded, 2)
    return 0
