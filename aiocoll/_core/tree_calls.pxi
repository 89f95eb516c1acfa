# Operations on trees. The engine sees one view: a segment for each array, and one for the scalars.
#
# Scalars travel as the records of scalars.pxi. A reduction has a place for each rank's, and joins
# them by a bitwise or, so that every rank can promote them as it would a scalar by itself.

cdef enum:
    MOST_IN_ONE_CLAIM = 64
    WIDEST_GAP_IN_CLAIM = 16 * 1024

cdef uint64_t TREE_MARK = dtypes.TREE_MARK
cdef int MOST_FINGERPRINTS = trees.MOST_FINGERPRINTS
cdef str USE_OUT_TREE = "pass a tree of arrays for the result as out="
cdef str USE_WRITABLE = "pass one that can be written"


# Scalars.

cdef int write_scalar(char *record, x, Reduction reduction) except -1:
    cdef bint reduces = reduction != REDUCE_KINDS
    cdef int is_long = 0
    cdef Descriptor box = None
    if isinstance(x, int):
        PyLong_AsLongAndOverflow(x, &is_long)
    if is_long and not reduces:
        raise ValueError("a Python integer travels as int64, which cannot hold this one")
    if not is_long:
        box = describe(np.array(x))
        if not is_number(box):
            raise TypeError(f"expected an array or a number, not {x!r}; wrap it in np.array")
    if reduces and not (isinstance(x, int) and reduction < REDUCE_ANY):
        check_reduction(describe(np.array(0)) if is_long else box, reduction)
    return write_record(record, x, None if is_long else box.value)


cdef int write_scalars(Tree tree, int place, int places) except -1:
    """Each scalar gets `places` records, of which this rank fills one."""
    cdef int index
    if not tree.scalars:
        return 0
    tree.records = bytearray(len(tree.scalars) * places * SCALAR_BYTES)
    cdef char *record = <char *>tree.records + place * SCALAR_BYTES
    for index in tree.scalars:
        try:
            write_scalar(record, tree.items[index], tree.reduction)
        except (TypeError, ValueError) as error:
            raise tree.blame(index, error) from None
        record += places * SCALAR_BYTES
    return 0


cdef object reduce_records(const char *records, int size, int rank, Reduction reduction):
    """Python's floats, the usual case, go through the engine's kernels."""
    cdef double total
    cdef Fold fold = Fold(ELEMENT_FLOAT64, reduction, size, NULL)
    cdef const char **inputs = <const char **>allocate(size * sizeof(char *))
    cdef bint are_floats = True
    cdef int member
    for member in range(size):
        inputs[member] = records + VALUE_OFFSET + member * SCALAR_BYTES
        are_floats &= records[member * SCALAR_BYTES] == b"d" and records[member * SCALAR_BYTES + 1]
    if are_floats:
        c_reduce(&fold, inputs, size, sizeof(double), <char *>&total, NULL)
    free(inputs)
    if are_floats:
        return total
    values = scalars.decode(records[: size * SCALAR_BYTES])
    check_promoted(values, reduction)
    return scalars.reduce(values, REDUCE_OPS[<int>reduction], size, rank)


def tree_result(Tree tree, int size, int rank, int reduction):
    """`size` is 0 unless the records are to be reduced."""
    cdef const char *records = tree.records
    cdef Py_ssize_t place, step = size * SCALAR_BYTES
    if size:
        values = [
            reduce_records(records + place * step, size, rank, <Reduction>reduction)
            for place in range(len(tree.scalars))
        ]
    else:
        values = scalars.decode(bytes(tree.records))
    parents = [tree.table[index].parent for index in range(len(tree.items))]
    return trees.rebuild(parents, tree.keys, tree.items, dict(zip(tree.scalars, values)))


# Views and claims.

cdef list claims_for(Tree tree):
    """Neighbours in memory share a claim, since a claim costs more than moving a small leaf."""
    cdef list arrays = tree.by_address, claimed = []
    cdef Py_ssize_t first = 0, end
    cdef Descriptor array
    cdef Extent extent
    while first < len(arrays):
        array, end = arrays[first], first + 1
        if array.device == HOST:
            extent = Extent(array.extent.low, array.extent.high, NULL)
            while end < min(len(arrays), first + MOST_IN_ONE_CLAIM):
                if not may_share_claim(arrays[end], extent.high):
                    break
                extent.high = (<Descriptor>arrays[end]).extent.high
                end += 1
            if end - first > 1:
                array = joined(arrays[first:end], (), BYTE)
                array.extent = extent
            claimed.append(array)
        first = end
    return claimed


cdef inline bint may_share_claim(Descriptor array, uintptr_t high) noexcept:
    """Not if it may overlap those before it, which only a claim of its own would show."""
    return array.device == HOST and high <= array.extent.low <= high + WIDEST_GAP_IN_CLAIM


cdef int join_leaves(View *view, Tree tree, Operation operation, Operation writer,
                     bint is_staged) except -1:
    """Arrays on a device have bytes in it only if they are staged."""
    cdef Descriptor array
    view_init_segments(view, len(tree.arrays) + 2, 1)  # Never just one, which would be no segment.
    view.is_mixed, view.element = tree.reduction != REDUCE_KINDS, ELEMENT_OPAQUE
    cdef View *segment = view.segments
    for array in tree.arrays:
        if array.device != HOST:
            view_init_dense(segment, NULL, wire_bytes(array) if is_staged else 0, 1)
        elif writer is None:
            set_view(segment, array)
        else:
            attach(operation, segment, array, False, writer)
        if view.is_mixed:
            segment.element, segment.reduction = array.data_type.element, tree.reduction
            view.itemsize = max(view.itemsize, array.data_type.wire_bytes)
            if is_half(<Element>segment.element):  # Partial results then need twice the room.
                view.element = segment.element
        segment += 1
    view_init_dense(segment, tree.records, len(tree.records), 1)
    segment.element, segment.reduction = ELEMENT_UINT8, REDUCE_BOR
    view_join(view)
    return 0


cdef int attach_tree(Operation operation, View *view, Tree tree, Operation writer,
                     bint is_staged=False) except -1:
    """An array that `writer` would overwrite is copied."""
    cdef Descriptor array
    if writer is not None:
        return join_leaves(view, tree, operation, writer, is_staged)
    if not tree.view.segments:
        join_leaves(&tree.view, tree, operation, None, is_staged)
    view_init_window(view, &tree.view, 0, tree.view.bytes)
    if tree.claimed is None:
        claimed = claims_for(tree)  # First: making them can let another thread in.
        tree.claimed = claimed if tree.claimed is None else tree.claimed
    for array in tree.claimed:
        stake_claim(operation, array, &array.extent, tree.writes)
    return 0


cdef void stage_tree(View *view, Tree tree, char *pinned) noexcept:
    for index in range(len(tree.arrays)):
        if (<Descriptor>tree.arrays[index]).device != HOST:
            view.segments[index].data = pinned
            pinned += view.segments[index].bytes


cdef inline void show_tree(Operation operation, Tree tree) noexcept:
    operation.tree = tree
    operation.op.dtype, operation.op.count = tree.digest << 8 | TREE_MARK, tree.leaf_count


# Collectives.

cdef Tree flatten_output(Group group, Tree model, out, list held):
    if not is_tree(out):
        raise TypeError(f"x is a tree, so out must be one too, not {type(out).__name__}")
    cdef Tree tree = tree_for(group, out, "out", True, model.reduction, USE_WRITABLE, held)
    if tree.digest != model.digest:
        wanted, found = trees.outline(model.nodes(), ""), trees.outline(tree.nodes(), "")
        path = trees.first_difference([wanted, found])
        raise ValueError(
            f"out must be a tree like x, but x{path} is {wanted.get(path, 'missing')}, and "
            f"out{path} is {found.get(path, 'missing')}"
        )
    if tree.scalars:
        tree.records = model.records
    return tree


cdef int describe_tree(Group group, Request request, x, out, op) except -1:
    cdef bint reduces = TRAITS[request.code].reduces, writes = has_output(group, request)
    cdef bint in_place = out is None or out is x
    cdef int places = group.size if reduces else 1
    if reduces:
        request.reduction = parse_reduction(op)
    request.held = []
    cdef Tree tree = tree_for(
        group, x, "x", writes and in_place, request.reduction if reduces else REDUCE_KINDS,
        USE_OUT_TREE if reduces else USE_WRITABLE, request.held,
    )
    write_scalars(tree, group.rank if reduces else 0, places)
    request.tree, request.subject, request.result = tree, tree.summary(), x if in_place else out
    request.digest = mix(mix(request.digest, request.reduction), tree.digest)
    request.on_device = tree.on_device is not None
    request.nbytes = tree.host_bytes + len(tree.records)
    if request.on_device and side_of(group).stages:
        request.nbytes += tree.device_bytes
    if writes:
        request.out_tree = tree if in_place else flatten_output(group, tree, out, request.held)
    if writes and tree.scalars:
        request.finish = functools.partial(
            tree_result, request.out_tree, places * reduces, group.rank, <int>request.reduction
        )
    return 0


cdef int attach_trees(Operation operation, Request request) except -1:
    cdef bint is_staged = request.on_device and side_of(operation.group).stages
    cdef Operation writer = None
    show_tree(operation, request.tree)
    operation.op.reduction = request.reduction
    if request.out_tree is not None and request.out_tree is not request.tree:
        attach_tree(operation, &operation.views[1], request.out_tree, None, is_staged)
        writer = operation
    attach_tree(operation, operation.views, request.tree, writer, is_staged)
    operation.op.element = <Element>operation.views[0].element
    return 0


# Messages.

cdef bytes fingerprints_of(Tree tree):
    """By these, a receive that does not fit can tell which of its paths differs."""
    cdef int index, count = len(tree.items)
    if count > MOST_FINGERPRINTS:
        return None
    cdef bytes note = PyBytes_FromStringAndSize(NULL, count * sizeof(uint32_t))
    for index in range(count):
        (<uint32_t *><char *>note)[index] = tree.node_digest(index) >> 32
    return note


cdef bint load_tree_message(Operation operation, x, Operation receive) except -1:
    """As `Group.load_message`."""
    cdef bint writes = operation.op.kind == OP_RECEIVE
    cdef Tree tree = tree_for(operation.group, x, "out" if writes else "x", writes, REDUCE_KINDS,
                              USE_WRITABLE, operation.keep([]))
    if tree.on_device is not None and (tree.scalars or tree.host_bytes):
        raise TypeError(
            "a message moves either between devices or between hosts; send this tree's scalars "
            "and host arrays in another"
        )
    write_scalars(tree, 0, 1)
    show_tree(operation, tree)
    operation.subject = tree.summary()
    if not writes:
        set_note(operation, fingerprints_of(tree))
    elif tree.scalars:
        operation.make_value = functools.partial(tree_result, tree, 0, 0, 0)
    else:
        operation.value = x
    if tree.on_device is None:
        attach_tree(operation, operation.views, tree, receive)
    return tree.on_device is not None
