# From a call's arguments to a Request, which says what is to be done and never changes.

cdef tuple SCALAR_TYPES = (int, float, complex, np.generic)
cdef int64_t NO_AXIS = -1
cdef uint64_t DEVICE_DIGEST = 0xde71ce
cdef str USE_OUT = "give the group's method an array for the result: out=np.empty(x.shape, x.dtype)"


cdef struct Shape:  # Like another array's, without the tuple that would cost more than the rest.
    int64_t rows  # The length of a first axis, or NO_AXIS.
    int skipped  # How many of the other's axes are left out.


@cython.final
@cython.freelist(8)
cdef class Request:
    """The checked arguments of one call. An Operation carries it out."""

    cdef int code
    cdef uint64_t digest  # Of all that the ranks must agree on, but for the name.
    cdef Reduction reduction
    cdef const Plan *plan  # The group keeps it.
    cdef readonly int root
    cdef readonly bint on_device
    cdef object subject  # The array that a description of the call shows, or that description.
    cdef readonly object result  # Unless the operation makes a new one.
    cdef object finish  # Or else this gives it, once the data has arrived.
    cdef int64_t nbytes  # Of the input, or of what a rank with no input receives.

    # A dense collective. In place, `target` is `source`.
    cdef Descriptor source, target
    cdef bint allocates  # The target has yet to be made, with this shape.
    cdef Shape shape
    cdef uint32_t axis_order  # Of its arrays, if they may move in the order of memory.
    cdef uint32_t scalar_type  # As in Op.
    cdef Promotion promotion  # If it has a plan.
    cdef bytes identity  # On rank 0 of an exclusive scan.
    cdef bint is_reusable  # Its descriptors give only a layout, and each call brings the arrays.
    cdef object op  # As it was passed.
    cdef Descriptor output  # `target`, if that was passed as `out`.

    # One on a tree, which has neither `source` nor `target`. In place, `out_tree` is `tree`.
    cdef readonly Tree tree, out_tree
    cdef list held  # Their arrays, if they do not keep those alive.

    # An uneven one. A part is a descriptor or bytes, and has a note if `notes` is set.
    cdef readonly list parts, outputs
    cdef list notes
    cdef readonly bint fills  # The parts fill the one output along axis 0.
    cdef int received_count
    cdef object fn, withheld  # Of a fold. The second is its packed object, if that is large.

    @property
    def op_type(self):
        return OP_TYPE_LIST[self.code]

    @property
    def reduce_op(self):
        return REDUCE_OPS[<int>self.reduction]


cdef inline Request new_request(Group group, int code, root):
    cdef Request request = Request.__new__(Request)
    request.code, request.root, request.digest = code, ANY_RANK, mix(0, code)
    if TRAITS[code].has_src or TRAITS[code].has_dst:
        request.root = parse_rank(root, group.size, "src" if TRAITS[code].has_src else "dst")
        request.digest = mix(request.digest, request.root)
    return request


cdef inline uint64_t digest_of(Descriptor array, int first_axis) noexcept:
    cdef uint64_t digest = array.data_type.code ^ (DEVICE_DIGEST if array.device != HOST else 0)
    digest = mix(1, digest)
    for axis in range(first_axis, array.ndim):
        digest = mix(digest, array.lengths[axis])
    return digest


cdef inline void sign(Request request, Descriptor array) noexcept:
    request.subject, request.on_device = array, array.device != HOST
    request.digest = mix(request.digest, digest_of(array, 0))
    request.nbytes = wire_bytes(array)


cdef inline int64_t wire_bytes(Descriptor array) noexcept:
    return array.size * array.data_type.wire_bytes


def can_reduce(dtype, op):
    return is_defined(data_type_of(dtype), parse_reduction(op))


cdef inline bint is_defined(DataType data_type, Reduction reduction) noexcept:
    return not data_type.has_objects and reduction_defined(<Element>data_type.element, reduction)


cdef inline int check_reduction(Descriptor array, Reduction reduction) except -1:
    if not is_defined(array.data_type, reduction):
        raise dtypes.undefined_reduction(array.dtype, REDUCE_OPS[<int>reduction])
    if reduction == REDUCE_PROD and array.data_type.unit is not None:
        raise TypeError(
            f"a product of arrays in {array.unit.name} would have another unit; pass plain values"
        )
    return 0


cdef tuple spell(Shape shape, Descriptor model):
    return (() if shape.rows == NO_AXIS else (shape.rows,)) + model.shape[shape.skipped:]


cdef int require_dtype(Descriptor array, str role, Descriptor model) except -1:
    """Of two arrays of one rank, one may be plain where the other has a unit."""
    if array.data_type.code != model.data_type.code:
        found, wanted = dtypes.name_of(array.dtype), dtypes.name_of(model.dtype)
        if found != wanted:
            raise TypeError(f"{role} must have dtype {wanted}, not {found}")
        if array.unit is not None and model.unit is not None:
            raise TypeError(f"{role} must be in {model.unit.name}, not in {array.unit.name}")
    if (array.device == HOST) != (model.device == HOST):
        require_one_place(True, False)
    return 0


cdef int require_like(Descriptor array, str role, Descriptor model, Shape shape) except -1:
    require_dtype(array, role, model)
    cdef int axis, added = shape.rows != NO_AXIS
    cdef bint fits = array.ndim == model.ndim - shape.skipped + added
    fits = fits and (not added or array.lengths[0] == shape.rows)
    for axis in range(added, array.ndim):
        fits = fits and array.lengths[axis] == model.lengths[axis - added + shape.skipped]
    if not fits:
        raise ValueError(f"{role} must have shape {spell(shape, model)}, not {array.shape}")
    return 0


cdef Shape shape_of_output(Traits *traits, Descriptor source, int size) except *:
    if not traits.deals:
        return Shape(size if traits.gathers else NO_AXIS, 0)
    if source.ndim == 0 or source.lengths[0] % size:
        raise ValueError(
            f"axis 0 of x must divide into {size} equal parts, one for each rank, "
            f"but x has shape {source.shape}"
        )
    return Shape(NO_AXIS, 0) if traits.gathers else Shape(source.lengths[0] // size, 1)


cdef inline bint has_output(Group group, Request request) noexcept:
    cdef Traits *traits = &TRAITS[request.code]
    if traits.has_dst and not traits.folds:
        return request.root == group.rank
    return not traits.has_src or traits.deals or request.root != group.rank


cdef int describe_scatter(Group group, Request request, x, out) except -1:
    """Only the root has an input, so the ranks agree on the output."""
    request.target = describe(out, True)
    sign(request, request.target)
    request.result, request.nbytes = request.target.value, group.size * request.nbytes
    if request.root == group.rank:
        request.source = describe(x)
        require_like(request.source, "x", request.target, Shape(group.size, 0))
    return 0


cdef inline int describe_dense(Group group, Request request, x, out, op) except -1:
    cdef Traits *traits = &TRAITS[request.code]
    cdef bint writes = has_output(group, request)
    cdef bint in_place = traits.in_place and (out is None or out is x)
    cdef bint takes_scalars = traits.in_place or request.code == ALL_GATHER
    if traits.reduces:
        request.reduction = parse_reduction(op)
        request.digest = mix(request.digest, request.reduction)
    if not (cnp.PyArray_CheckExact(x) or has_fast_path(x)) and isinstance(x, SCALAR_TYPES):
        if takes_scalars:
            x = box_scalar(group, request, x, in_place, in_place or out is None)
    cdef Descriptor source = (
        describe(x, in_place and writes, USE_OUT) if traits.reduces
        else describe(x, in_place and writes)
    )
    request.source = source
    if source.ndim == 0 and takes_scalars and is_number(source):
        sign_number(request, source)
    else:
        sign(request, source)
    if traits.reduces and not request.promotion.is_wanted:
        check_reduction(source, request.reduction)
    if request.code == EXCLUSIVE_SCAN:
        if request.reduction == REDUCE_AVG:
            raise ValueError("avg has no identity, which an exclusive scan needs for rank 0")
        if group.rank == 0:
            request.identity = dtypes.identity_on_the_wire(source.dtype, request.reduce_op)
    if in_place:
        request.target, request.result = source if writes else None, source.value
    elif writes:
        request.shape, request.allocates = shape_of_output(traits, source, group.size), out is None
        if out is not None:
            request.target = describe(out, True)
            require_like(request.target, "out", source, request.shape)
            request.result = request.target.value
    elif traits.in_place:
        request.result = out
    return 0


cdef Request request_for(Group group, int code, x, out, op, root):
    cdef Request request = new_request(group, code, root)
    if TRAITS[code].data == OBJECTS:
        describe_objects(group, request, x)
        if TRAITS[code].folds:
            describe_fold(group, request, op)
    elif TRAITS[code].data == UNEVEN:
        describe_uneven(group, request, x, out)
    elif code == SCATTER:
        describe_scatter(group, request, x, out)
    elif is_tree(x) and code in (ALL_REDUCE, REDUCE, BROADCAST):
        describe_tree(group, request, x, out, op)
    elif code != BARRIER:
        describe_dense(group, request, x, out, op)
    if TRAITS[code].data == DENSE and not request.on_device:
        request.axis_order = common_axis_order(request)
    request.plan = group.plan_for(request)
    return request
