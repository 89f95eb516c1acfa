# Arrays: their views for the engine, and the claims that keep two operations off the same bytes.

cdef object Joined = adapters.Joined
cdef object Assembled = adapters.Assembled
cdef object adapt = adapters.adapt
cdef Claim *written_memory = NULL
cdef Claim *read_memory = NULL


@cython.final
cdef class Layout:
    """What the engine needs to know of a dtype."""

    cdef uint64_t code
    cdef Element element
    cdef int64_t itemsize
    cdef const uint32_t *byte_order
    cdef bytes byte_order_table

    def __init__(self, dtype):
        self.code, element, self.itemsize, self.byte_order_table = dtypes.describe(dtype)
        self.element = <Element><int>element
        if self.byte_order_table is not None:
            self.byte_order = <const uint32_t *><const char *>self.byte_order_table


cdef object cached_layout = functools.lru_cache(256)(Layout)
cdef list BUILT_IN_LAYOUTS = [
    Layout(cnp.PyArray_DescrFromType(number)) for number in range(<int>cnp.NPY_OBJECT)
]


@cython.boundscheck(False)
@cython.wraparound(False)
cdef inline Layout layout_of(cnp.ndarray array):
    cdef int number = cnp.PyArray_TYPE(array)
    if number < <int>cnp.NPY_OBJECT and cnp.PyArray_ISNOTSWAPPED(array):
        return <Layout>BUILT_IN_LAYOUTS[number]
    return cached_layout(array.dtype)


@cython.final
cdef class Payload:
    """Memory that the engine allocated for a message, as a buffer."""

    cdef char *data
    cdef Py_ssize_t length

    def __dealloc__(self):
        free(self.data)

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.data, self.length, False, flags)


cdef object take_payload(View *view):
    cdef Payload payload = Payload.__new__(Payload)
    payload.data, payload.length = view.data, view.bytes
    view.data = NULL
    return memoryview(payload)


cdef inline cnp.ndarray as_array(x, bint writes):
    if cnp.PyArray_CheckExact(x) and (not writes or cnp.PyArray_ISCARRAY(<cnp.ndarray>x)):
        return <cnp.ndarray>x
    cdef cnp.ndarray shadow
    if type(x) is cupy_type:
        shadow = make_shadow(x, x.data.ptr, x.shape, x.strides, x.dtype)
        if cnp.PyArray_IS_C_CONTIGUOUS(shadow):
            return shadow
    return adapt(x, writes)


cdef inline object as_result(x):
    return x.value if type(x) is Assembled else x


cdef inline void measure(Claim *claim, cnp.ndarray array) noexcept:
    if cnp.PyArray_IS_C_CONTIGUOUS(array) or cnp.PyArray_IS_F_CONTIGUOUS(array):
        claim.low = <uintptr_t>cnp.PyArray_DATA(array)
        claim.high = claim.low + element_count(array) * cnp.PyArray_ITEMSIZE(array)
        claim.period = 0
    else:
        claim_measure(
            claim, cnp.PyArray_BYTES(array), cnp.PyArray_ITEMSIZE(array), array.ndim,
            <const intptr_t *>array.shape, <const intptr_t *>array.strides,
        )


cdef inline int64_t element_count(cnp.ndarray array) noexcept:
    cdef int64_t count = 1
    for axis in range(array.ndim):
        count *= array.shape[axis]
    return count


cdef bint share_a_byte(a, b) except -1:
    try:
        return np.shares_memory(a, b, max_work=100_000)
    except np.exceptions.TooHardError:
        return True


cdef void list_rival(Claim *claim, void *rivals) noexcept:
    # Appending runs no Python code, so the tree holds still.
    (<list>rivals).append(<object>claim.owner)
    (<list>rivals).append(<object>claim.array)


cdef int check_rivals(Work work, Claim *claim, cnp.ndarray array) except -1:
    cdef list rivals = []
    cdef Work rival
    claims_search(written_memory, claim, list_rival, <void *>rivals)
    if claim.writes:
        claims_search(read_memory, claim, list_rival, <void *>rivals)
    for index in range(0, len(rivals), 2):
        rival = rivals[index]
        if op_state(rival.op) == STATE_FINISHED and not rival.lent:
            rival.make_way(claim.writes)
        elif follows_on_stream(work, rival) or not share_a_byte(array, rivals[index + 1]):
            continue
        elif rival is work:
            raise ValueError("two of this call's output arrays overlap")
        else:
            raise ValueError(
                f"this array shares memory with the unfinished {rival._call()}, and one of the two "
                "would write it. Wait for that operation first, or pass a copy"
            )
    return 0


cdef int stake_claim(Work work, cnp.ndarray array, bint writes) except -1:
    cdef Claim *claim
    if work.claims == NULL:
        claim = &work.first_claim
    else:
        claim = <Claim *>allocate(sizeof(Claim))
    measure(claim, array)
    claim.writes, claim.owner, claim.array = writes, <void *>work, <void *>array
    claim.next_of_owner = work.claims
    work.claims = claim
    cdef bint alone = written_memory == NULL and (read_memory == NULL or not writes)
    claims_insert(&written_memory if writes else &read_memory, claim)
    return 0 if alone else check_rivals(work, claim, array)


cdef void drop_claims(Work work) noexcept:
    cdef Claim *claim
    while work.claims:
        claim = work.claims
        work.claims = claim.next_of_owner
        if not work.group.engine.is_inherited():
            claims_remove(&written_memory if claim.writes else &read_memory, claim)
        if claim != &work.first_claim:
            free(claim)


cdef bint is_written_by(Work writer, cnp.ndarray array) except -1:
    cdef Claim probe
    cdef Claim *claim = writer.claims
    measure(&probe, array)
    while claim:
        if claim.writes and claims_may_overlap(claim, &probe):
            if share_a_byte(array, <object>claim.array):
                return True
        claim = claim.next_of_owner
    return False


cdef int attach(Work work, View *view, cnp.ndarray array, bint writes, Work writer) except -1:
    """Describe and claim an array. An input that `writer` would overwrite is copied first."""
    cdef Layout layout = layout_of(array)
    cdef int index
    if not cnp.PyArray_CheckExact(array) and is_on_device(array):
        return attach_on_device(work, view, array, writes, writer)
    work.has_host_arrays = True
    if type(array) is Joined:
        view_init_segments(view, len(array.parts), layout.itemsize)
        for index, part in enumerate(array.parts):
            attach(work, &view.segments[index], part, writes, writer)
        view_join(view)
        return 0

    cdef int64_t length = element_count(array) * layout.itemsize
    if length and writer is not None and is_written_by(writer, array):
        array = array.copy()
    work.keep(array)
    if layout.byte_order == NULL and cnp.PyArray_IS_C_CONTIGUOUS(array):
        view_init_dense(view, cnp.PyArray_BYTES(array), length, layout.itemsize)
    else:
        work.keep(layout)
        view_init(
            view, cnp.PyArray_BYTES(array), layout.itemsize, array.ndim,
            <const intptr_t *>array.shape, <const intptr_t *>array.strides, layout.byte_order,
        )
    return stake_claim(work, array, writes) if length else 0


cdef inline void leave_unsized(View *view) noexcept:
    view_init_dense(view, NULL, 0, 1)
    view.unsized = True
