# Reductions of objects. Small ones are gathered, and every rank folds them all.
#
# A rank whose object is large sends an empty part in its place. All ranks see that, and then
# combine their objects in pairs: see _group/folding.py.

cdef int describe_fold(Group group, Request request, fn) except -1:
    if not callable(fn):
        raise TypeError(f"fn must be a function of two objects, such as operator.add; not {fn!r}")
    request.fn = fn
    if request.nbytes > group.largest_gathered or not request.nbytes:
        request.withheld, request.parts, request.nbytes = request.parts[0], [b""], 0
    return 0


cdef object result_of_fold(Operation operation):
    if operation.op.is_taken_over:
        return operation.value
    cdef Request request = operation.request
    cdef list objects = result_of_parts(operation)
    total = objects[0]
    for index in range(1, len(objects)):
        total = request.fn(total, objects[index])
    return total if request.root in (ANY_RANK, operation.group.rank) else None


def own_object(Operation operation):
    """A copy of this rank's, as it was at the call."""
    cdef Request request = operation.request
    packed = request.parts[0] if request.withheld is None else request.withheld
    pieces = [packed] if type(packed) is bytes else packed.parts or [packed]
    pieces = [np.frombuffer(x, BYTE) if type(x) is bytes else x.to_numpy() for x in pieces]
    cdef Payload payload = Payload.__new__(Payload)
    payload.length = sum([piece.size for piece in pieces])
    payload.data = allocate_payload(payload.length)
    if not payload.data:
        raise MemoryError(f"no memory for a copy of the object of {operation.call()}")
    np.concatenate(pieces, out=np.frombuffer(payload, BYTE))
    return unpack_object(operation.group, payload)
