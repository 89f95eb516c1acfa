# Each collective's arguments, turned into a signature, views and a plan.
# View 0 is the input, and view 1 the output if that is another array.

ctypedef int (*Prepare)(Work, object x, object out, object op, object root) except -1

cdef tuple SCALAR_TYPES = (int, float, complex, np.generic)


cdef inline object box_scalar(Work work, x):
    """A scalar travels as an array of its own, and comes back as a new scalar."""
    if cnp.PyArray_CheckExact(x) or not isinstance(x, SCALAR_TYPES):
        work.value = as_result(x)
        return x
    box, work.finish = adapters.box_scalar(x)
    return box


cdef inline int sign(Work work, cnp.ndarray array) except -1:
    """Add the array's dtype and shape to what the ranks must agree on."""
    cdef Layout layout = layout_of(array)
    cdef Op *op = work.op
    work.subject = array
    op.dtype, op.element, op.count = layout.code, layout.element, element_count(array)
    op.digest = mix(op.digest, layout.code)
    for axis in range(array.ndim):
        op.digest = mix(op.digest, array.shape[axis])
    return 0


cdef inline int sign_reduction(Work work, cnp.ndarray array, op) except -1:
    sign(work, array)
    work.op.reduction = parse_reduction(op)
    work.reduces = True
    if not reduction_defined(work.op.element, work.op.reduction):
        raise dtypes.undefined_reduction(array.dtype, REDUCE_OPS[<int>work.op.reduction])
    work.op.digest = mix(work.op.digest, work.op.reduction)
    return 0


cdef int sign_root(Work work, root, str role) except -2:
    cdef int rank = parse_rank(root, work.group.size, role)
    work.op.peer = work.declared_peer = rank
    work.op.digest = mix(work.op.digest, rank)
    return rank


cdef struct Shape:  # Like another array's, without the tuple that would cost more than the rest.
    int64_t rows  # The length of a first axis, or NO_AXIS.
    int skipped  # How many of the other's axes are left out.

cdef int64_t NO_AXIS = -1


cdef tuple spell(Shape shape, cnp.ndarray model):
    return (() if shape.rows == NO_AXIS else (shape.rows,)) + shape_of(model)[shape.skipped:]


cdef int require_like(cnp.ndarray array, str role, cnp.ndarray model, Shape shape) except -1:
    if layout_of(array).code != layout_of(model).code:
        raise TypeError(
            f"{role} must have dtype {dtypes.name_of(model.dtype)}, "
            f"not {dtypes.name_of(array.dtype)}"
        )
    cdef int axis, added = shape.rows != NO_AXIS
    cdef bint fits = array.ndim == model.ndim - shape.skipped + added
    fits = fits and (not added or array.shape[0] == shape.rows)
    for axis in range(added, array.ndim):
        fits = fits and array.shape[axis] == model.shape[axis - added + shape.skipped]
    if not fits:
        raise ValueError(f"{role} must have shape {spell(shape, model)}, not {shape_of(array)}")
    return 0


cdef cnp.ndarray attach_output(Work work, out, x, cnp.ndarray source, Shape shape):
    """Use `out`, or else a new array of the same kind as `x`."""
    cdef cnp.ndarray target
    if out is not None:
        target = as_array(out, True)
        require_like(target, "out", source, shape)
        work.value = as_result(out)
    elif cnp.PyArray_CheckExact(x):
        work.value = target = np.empty(spell(shape, source), source.dtype)
    elif is_on_device(source):
        call = use_device(work, source)
        target, work.value = call.side.allocate(source, spell(shape, source), call.stream)
    else:
        target, work.finish = adapters.allocate_like(x, source, spell(shape, source))
        work.value = None
    attach(work, &work.views[1], target, True, None)
    return target


cdef int attach_input(Work work, cnp.ndarray source, int place, int places) except -1:
    """An input that already is piece `place` of the output is safe there, and is not copied."""
    cdef View *output = &work.views[1]
    cdef int64_t length = output.bytes // places
    cdef Layout layout = layout_of(source)
    if (
        not output.scattered and layout.byte_order == NULL and cnp.PyArray_CheckExact(source)
        and cnp.PyArray_IS_C_CONTIGUOUS(source)
        and cnp.PyArray_BYTES(source) == output.data + place * length
    ):
        view_init_dense(work.views, cnp.PyArray_BYTES(source), length, layout.itemsize)
        return 0
    return attach(work, work.views, source, False, work)


cdef tuple shape_of(cnp.ndarray array):
    return (<object>array).shape


cdef int require_divisible(cnp.ndarray array, int size) except -1:
    if array.ndim == 0 or array.shape[0] % size:
        raise ValueError(
            f"axis 0 of x must divide into {size} equal parts, one for each rank, "
            f"but x has shape {shape_of(array)}"
        )
    return 0


cdef int prepare_all_reduce(Work work, x, out, op, root) except -1:
    cdef cnp.ndarray source
    if out is None or out is x:
        source = as_array(box_scalar(work, x), True)
        sign_reduction(work, source, op)
        attach(work, work.views, source, True, None)
        return work.group.choose_plan(work, 0)
    source = as_array(adapters.box_scalar(x)[0] if isinstance(x, SCALAR_TYPES) else x, False)
    sign_reduction(work, source, op)
    attach_output(work, out, x, source, Shape(NO_AXIS, 0))
    attach_input(work, source, 0, 1)
    return work.group.choose_plan(work, 1)


cdef int prepare_reduce(Work work, x, out, op, root) except -1:
    cdef int dst = sign_root(work, root, "dst")
    cdef bint writes = dst == work.group.rank
    cdef cnp.ndarray source = as_array(box_scalar(work, x), writes)
    sign_reduction(work, source, op)
    attach(work, work.views, source, writes, None)
    return work.group.choose_plan(work, dst)


cdef int prepare_broadcast(Work work, x, out, op, root) except -1:
    cdef int src = sign_root(work, root, "src")
    cdef bint writes = src != work.group.rank
    cdef cnp.ndarray array = as_array(box_scalar(work, x), writes)
    sign(work, array)
    attach(work, work.views, array, writes, None)
    return work.group.choose_plan(work, src)


cdef int prepare_scan(Work work, x, out, op, root) except -1:
    cdef cnp.ndarray source = as_array(box_scalar(work, x), True)
    sign_reduction(work, source, op)
    attach(work, work.views, source, True, None)
    return work.group.choose_plan(work, 0)


cdef int prepare_all_gather(Work work, x, out, op, root) except -1:
    cdef Group group = work.group
    if not cnp.PyArray_CheckExact(x) and isinstance(x, SCALAR_TYPES):
        x = adapters.box_scalar(x)[0]
    cdef cnp.ndarray source = as_array(x, False)
    sign(work, source)
    attach_output(work, out, x, source, Shape(group.size, 0))
    attach_input(work, source, group.rank, group.size)
    return group.choose_plan(work, 0)


cdef int prepare_gather(Work work, x, out, op, root) except -1:
    cdef Group group = work.group
    cdef int dst = sign_root(work, root, "dst")
    cdef cnp.ndarray source = as_array(x, False)
    sign(work, source)
    if dst == group.rank:
        attach_output(work, out, x, source, Shape(group.size, 0))
        attach_input(work, source, group.rank, group.size)
    else:
        attach(work, work.views, source, False, None)
    return group.choose_plan(work, dst)


cdef int prepare_scatter(Work work, x, out, op, root) except -1:
    cdef Group group = work.group
    cdef int src = sign_root(work, root, "src")
    cdef cnp.ndarray source, target = as_array(out, True)
    sign(work, target)
    work.value = as_result(out)
    attach(work, &work.views[1], target, True, None)
    if src == group.rank:
        source = as_array(x, False)
        require_like(source, "x", target, Shape(group.size, 0))
        attach(work, work.views, source, False, work)
    else:  # The handshake needs the size of the root's input.
        view_init_dense(work.views, NULL, group.size * work.views[1].bytes, work.views[1].itemsize)
    return group.choose_plan(work, src)


cdef int prepare_reduce_scatter(Work work, x, out, op, root) except -1:
    cdef cnp.ndarray source = as_array(x, False)
    cdef int size = work.group.size
    sign_reduction(work, source, op)
    require_divisible(source, size)
    attach_output(work, out, x, source, Shape(source.shape[0] // size, 1))
    attach(work, work.views, source, False, work)
    return work.group.choose_plan(work, 0)


cdef int prepare_all_to_all(Work work, x, out, op, root) except -1:
    cdef cnp.ndarray source = as_array(x, False)
    sign(work, source)
    require_divisible(source, work.group.size)
    attach_output(work, out, x, source, Shape(NO_AXIS, 0))
    attach(work, work.views, source, False, work)
    return work.group.choose_plan(work, 0)


cdef int prepare_barrier(Work work, x, out, op, root) except -1:
    return work.group.choose_plan(work, 0)


cdef int prepare_request(Work work, build, out, op, root) except -1:
    """A collective that Python describes: `build()` returns a `Request`."""
    request = build()
    cdef int index, input_count = len(request.inputs)
    work.subject = request.signature
    work.op.digest = hash_text(request.signature.encode(), work.op.digest)
    if request.root is not None:
        sign_root(work, request.root, "root")
    work.op.view_count = input_count + len(request.outputs)
    work.op.views = <View *>allocate_zeroed(work.op.view_count * sizeof(View))
    for index, array in enumerate(request.outputs):
        if array is None:
            leave_unsized(&work.op.views[input_count + index])
        else:
            attach(work, &work.op.views[input_count + index], array, True, None)
    for index, array in enumerate(request.inputs):
        attach(work, &work.op.views[index], array, False, work)
    if request.on_device is not None:
        attach_uneven(work, request.on_device)
    work.finish = request.finish
    work.keep(request.plan)
    work.op.plan = <const Plan *><const char *>request.plan
    return 0
