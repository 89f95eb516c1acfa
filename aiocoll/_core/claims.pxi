# An operation's arrays: their views for the engine, and the claims that keep others off them.

cdef TreeNode *written_memory = NULL
cdef TreeNode *read_memory = NULL
cdef object converter_for = adapters.converter_to_kind_of


cdef void list_rival(Claim *claim, void *rivals) noexcept:
    # Appending runs no Python code, so the tree holds still.
    (<list>rivals).append(<object>claim.owner)
    (<list>rivals).append(<object>claim.array)


cdef void note_rival(Claim *claim, void *found) noexcept:
    (<bint *>found)[0] = True


cdef inline void visit_rivals(Claim *claim, void (*visit)(Claim *, void *) noexcept,
                              void *argument) noexcept:
    claims_search(written_memory, claim, visit, argument)
    if claim.writes:
        claims_search(read_memory, claim, visit, argument)


cdef int check_rivals(Operation operation, Claim *claim) except -1:
    cdef list rivals = []
    cdef Operation rival
    visit_rivals(claim, list_rival, <void *>rivals)
    for index in range(0, len(rivals), 2):
        rival = rivals[index]
        if rival.is_over():
            rival.make_way(claim.writes)
        elif follows_on_stream(operation, rival):
            continue
        elif not describe(<object>claim.array).overlaps(describe(rivals[index + 1])):
            continue
        elif rival is operation:
            raise ValueError("two of this call's output arrays overlap")
        else:
            raise ValueError(
                f"this array shares memory with the unfinished {rival.call()}, and one of the two "
                "would write it. Wait for that operation first, or pass a copy"
            )
    return 0


cdef inline int stake_claim(Operation operation, array, Extent *extent, bint writes) except -1:
    """`array` is a descriptor or a plain array, which the operation must keep alive."""
    cdef Claim *claim = operation.own_claims
    if extent.low == extent.high:
        return 0
    if operation.claims:
        claim = claim + 1 if operation.claims == claim else <Claim *>allocate(sizeof(Claim))
    claim.owner, claim.array, claim.writes = <void *>operation, <void *>array, writes
    claim.next_of_owner = operation.claims
    operation.claims = claim
    cdef bint alone = written_memory == NULL and (read_memory == NULL or not writes)
    claims_insert(&written_memory if writes else &read_memory, claim, extent)
    cdef bint has_rival = False
    if not alone:
        visit_rivals(claim, note_rival, &has_rival)
    return check_rivals(operation, claim) if has_rival else 0


cdef inline void drop_claims(Operation operation) noexcept:
    cdef Claim *claim
    while operation.claims:
        claim = operation.claims
        operation.claims = claim.next_of_owner
        if not operation.group.engine.is_inherited():
            claims_remove(&written_memory if claim.writes else &read_memory, claim)
        if claim != operation.own_claims and claim != operation.own_claims + 1:
            free(claim)


cdef bint is_written_by(Operation writer, Descriptor array) except -1:
    if writer is None or writer.claims == NULL:
        return False
    cdef Claim probe
    cdef list rivals = []
    probe.extent = array.extent
    claims_search(written_memory, &probe, list_rival, <void *>rivals)
    for index in range(0, len(rivals), 2):
        if rivals[index] is writer and array.overlaps(describe(rivals[index + 1])):
            return True
    return False


cdef inline void set_view(View *view, Descriptor array) noexcept:
    if array.is_dense and array.data_type.byte_order == NULL:
        view_init_dense(view, array.data, wire_bytes(array), array.data_type.wire_bytes)
    else:
        view_init(view, array.data, array.data_type.wire_bytes, array.ndim, array.lengths,
                  array.steps, array.data_type.byte_order)


cdef int attach(Operation operation, View *view, Descriptor array, bint writes,
                Operation writer) except -1:
    """Make the view, and claim the array. An input that `writer` would overwrite is copied."""
    cdef int index
    if array.parts is not None:
        view_init_segments(view, len(array.parts), array.data_type.wire_bytes)
        for index, part in enumerate(array.parts):
            attach(operation, &view.segments[index], part, writes, writer)
        view_join(view)
        return 0
    if writer is not None and is_written_by(writer, array):
        array = operation.keep(describe(array.to_numpy().copy()))
    set_view(view, array)
    return stake_claim(operation, array, &array.extent, writes)


cdef Descriptor allocate_output(Operation operation, Request request):
    """Of the same kind as the input."""
    cdef Descriptor source = request.source
    array = np.empty(spell(request.shape, source), source.dtype)
    if cnp.PyArray_CheckExact(source.value):
        operation.value = array
    else:
        operation.make_value = functools.partial(converter_for(source.value), array)
    return operation.keep(describe(array))


cdef int attach_input(Operation operation, Request request, Descriptor source) except -1:
    """After the output. An input that already is this rank's piece of that is safe there."""
    cdef View *output = &operation.views[1]
    cdef int piece = operation.group.rank if TRAITS[request.code].gathers else 0
    if (
        not (TRAITS[request.code].deals or output.scattered or source.data_type.byte_order)
        and source.is_dense and source.data == output.data + piece * request.nbytes
    ):
        view_init_dense(operation.views, source.data, request.nbytes, source.data_type.wire_bytes)
        return 0
    return attach(operation, operation.views, source, False, operation)


cdef uint32_t axis_order_of(Descriptor array, int outer_axes) noexcept:
    """Its axes from the fastest on, four bits each. 0 for C order, if it has gaps, or unless the
    first `outer_axes` are the slowest."""
    cdef int64_t step = array.data_type.stored_bytes
    cdef uint32_t order = 0
    cdef int axis, found
    if array.is_dense or array.parts is not None or array.data_type.byte_order or array.ndim > 8:
        return 0
    while True:
        found = -1
        for axis in range(outer_axes, array.ndim):
            if array.lengths[axis] > 1 and array.steps[axis] == step:
                found = axis
        if found < 0:
            break
        order, step = order << 4 | found - outer_axes + 1, step * array.lengths[found]
    if outer_axes and array.lengths[0] > 1 and array.steps[0] == step:
        step *= array.lengths[0]
    return order if step == array.size * array.data_type.stored_bytes else 0


cdef uint32_t common_axis_order(Request request) noexcept:
    """If all ranks have the same, the elements may move in the order of memory."""
    cdef Traits *traits = &TRAITS[request.code]
    cdef Descriptor source = request.source, target = request.target
    cdef uint32_t order
    if request.allocates:
        return 0
    if source is None:
        return 0 if target is None else axis_order_of(target, 0)
    order = axis_order_of(source, traits.deals)
    if not order or target is None or target is source:
        return order
    cdef bint is_stacked = traits.gathers or (traits.deals and not traits.has_src)
    return order if order == axis_order_of(target, is_stacked) else 0


cdef inline void flatten(Operation operation, uint32_t axis_order) noexcept:
    operation.op.axis_order = axis_order
    view_set_flattened(&operation.views[0], True)
    view_set_flattened(&operation.views[1], True)


cdef int attach_dense(Operation operation, Request request) except -1:
    attach_arrays(operation, request)
    if request.axis_order and operation.kept is None:  # Or else the input is a copy, in C order.
        flatten(operation, request.axis_order)
    return 0


cdef int attach_arrays(Operation operation, Request request) except -1:
    """View 0 is the input, and view 1 the output if that is another array."""
    cdef Descriptor source = request.source, target = request.target
    if source is not None and not request.allocates and (target is None or target is source):
        return attach(operation, operation.views, source, target is source, None)
    if request.allocates:
        target = allocate_output(operation, request)
    if target is None:
        return 0
    attach(operation, &operation.views[1], target, True, None)
    if source is not None:
        return attach_input(operation, request, source)
    # Off the root of a scatter, the handshake still needs the size of the input.
    view_init_dense(operation.views, NULL, request.nbytes, target.data_type.wire_bytes)
    return 0
