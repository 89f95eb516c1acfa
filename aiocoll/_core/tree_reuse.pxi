# Loops pass the same tree again and again. Checking that it has not changed costs a tenth of
# flattening it, so a group keeps its last few trees of plain arrays, without those arrays.

cdef enum:
    RECENT_TREES = 8
    MOST_RECENT_NODES = 200_000  # In all of them. Each takes about 500 bytes.


@cython.boundscheck(False)
@cython.wraparound(False)
cdef int match_node(Tree tree, int index, x, list held) except -2:
    """The index that follows the node and all below it; or -1 if `x` is not what it was."""
    cdef TreeItem *node = &tree.table[index]
    cdef Py_ssize_t place = 0
    cdef PyObject *key
    cdef PyObject *child
    if tree.is_array(index):
        if not is_plain(x) or cnp.PyArray_BYTES(<cnp.ndarray>x) != tree.array_at(index).data:
            return -1
        held.append(x)
        return index + 1 if is_like(x, tree.array_at(index)) else -1
    if node.form == FORM_NONE:
        return index + 1 if x is None else -1
    index += 1
    if node.form == FORM_SEQUENCE:
        if not is_plain_sequence(x) or PySequence_Fast_GET_SIZE(x) != node.child_count:
            return -1
        while index >= 0 and place < node.child_count:
            index = match_node(tree, index, <object>PySequence_Fast_ITEMS(x)[place], held)
            place += 1
        return index
    if not is_plain_dict(x) or len(x) != node.child_count:
        return -1
    while index >= 0 and PyDict_Next(x, &place, &key, &child):
        if not is_same_key(<object>key, tree.keys[index]):
            return -1
        index = match_node(tree, index, <object>child, held)
    return index


cdef inline bint is_same_key(key, other) except -1:
    """It runs no Python code, so the tree holds still."""
    return key is other or (type(key) is type(other) and type(key) in (str, int) and key == other)


cdef int keep_tree(Group group, Tree tree, list held) except -1:
    cdef Descriptor array
    for index in range(len(tree.items)):
        if tree.is_array(index):
            array = tree.array_at(index)
            held.append(array.owner)
            array.owner = array.value = None
        elif tree.table[index].form != FORM_NONE:
            tree.items[index] = {} if tree.table[index].form == FORM_DICT else ()
    cdef list kept = []
    cdef Py_ssize_t room = MOST_RECENT_NODES
    for tree in [tree, *group.recent_trees[: RECENT_TREES - 1]]:
        if len(tree.items) <= room:
            kept.append(tree)
            room -= len(tree.items)
    group.recent_trees = kept
    return 0


cdef Tree tree_for(Group group, x, str role, bint writes, Reduction reduction, str cure, list held):
    """As `flatten_tree`. The arrays that the tree does not keep alive are added to `held`."""
    cdef Tree tree
    cdef Py_ssize_t count = len(held)
    for tree in group.recent_trees:
        if tree.writes == writes and tree.reduction == reduction:
            if match_node(tree, 0, x, held) >= 0:
                return tree
            del held[count:]
    tree = flatten_tree(x, role, writes, reduction, cure)
    if tree.is_plain:
        keep_tree(group, tree, held)
    return tree
