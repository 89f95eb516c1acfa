# Trees: from nested containers to a list of arrays, in an order on which all ranks agree.
#
# A node is known by a hash of its path, and arrays move in the order of those hashes. So dicts
# match by key, and no keys are sorted.

cdef extern from "sort.h":
    ctypedef struct Sorted:
        uint64_t key
        int index
    void sort_by_key(Sorted *, Sorted *spare, int count)

cdef enum:
    MOST_TREE_DEPTH = 64
    MOST_TREE_NODES = 1_000_000

cdef enum:  # The forms of nodes that are not arrays.
    FORM_DICT = 1
    FORM_SEQUENCE
    FORM_SCALAR
    FORM_NONE

cdef object ORDERED_DICT = collections.OrderedDict

cdef struct TreeItem:
    uint64_t path, form  # Hashes.
    int parent
    int twin  # The node that stands for it, if it is tied; or -1.
    int child_count


cdef inline bint is_tree(x) noexcept:
    return isinstance(x, (dict, list, tuple))


cdef inline bint is_plain_dict(x) noexcept:
    return type(x) is dict or type(x) is ORDERED_DICT


cdef inline bint is_plain_sequence(x) noexcept:
    return type(x) is list or type(x) is tuple


cdef uint64_t hash_key(key) except? 0:
    """The same in every process, unlike Python's own."""
    cdef uint64_t digest, word
    cdef Py_ssize_t at, length
    cdef const char *text
    if isinstance(key, str):
        text = <const char *>PyUnicode_DATA(key)
        length = PyUnicode_GET_LENGTH(key) * PyUnicode_KIND(key)
        digest = mix(length, <uint64_t>PyUnicode_KIND(key) << 60)
        for at in range(0, length - 7, 8):
            memcpy(&word, text + at, 8)
            digest = mix(digest, word)
        word = 0
        for at in range(length & ~7, length):
            word = word << 8 | <unsigned char>text[at]
        return mix(digest, word)
    if small_integer(key) >= 0:
        return mix(1, small_integer(key))
    if isinstance(key, (int, np.integer)):
        key = int(key)
        return hash_key(key) if small_integer(key) >= 0 else mix(2, hash_key(hex(key)))
    if isinstance(key, tuple):
        digest = mix(3, len(key))
        for each in key:
            digest = mix(digest, hash_key(each))
        return digest
    if key is None or isinstance(key, (bytes, float, enum.Enum)):
        return mix(4, hash_key(repr(float(key) if isinstance(key, float) else key)))
    raise TypeError(
        "the keys of a tree must be strings, numbers, bytes, enums or tuples of those, "
        f"not {type(key).__name__}"
    )


cdef inline uint64_t layout_of(Descriptor array, uint64_t form) noexcept:
    """Equal for two that are one array."""
    form = mix(form, <uintptr_t>array.data_type.byte_order)
    for axis in range(0 if array.is_dense else array.ndim):
        form = mix(form, array.steps[axis])
    return form


@cython.final
cdef class Tree:
    """A tree as it stood at a call, flattened."""

    cdef TreeItem *table
    cdef int capacity
    cdef list keys, items  # For each node. An array's item is its descriptor.
    cdef list arrays  # In the order in which they move, with one for all that are tied.
    cdef list by_address  # The same, but for those that are empty.
    cdef list scalars  # Their nodes, in the order in which they move.
    cdef bytearray records  # Of the scalars.
    cdef uint64_t digest
    cdef int64_t host_bytes, device_bytes
    cdef readonly int leaf_count
    cdef readonly Descriptor on_device  # The arrays that are, joined; or None.
    cdef str role, cure
    cdef bint writes
    cdef Reduction reduction  # REDUCE_KINDS if there is none.
    cdef bint is_plain  # It has only plain containers and arrays, and so could be used again.
    # Made when an operation first needs them.
    cdef View view
    cdef list claimed

    def __dealloc__(self):
        free(self.table)
        view_clear(&self.view)

    def nodes(self):
        return [
            trees.Node(self.table[i].parent, self.keys[i], self.items[i], self.table[i].twin,
                       <uint32_t>(self.node_digest(i) >> 32))
            for i in range(len(self.items))
        ]

    cdef inline uint64_t node_digest(self, int index) noexcept:
        cdef TreeItem *node = &self.table[index]
        cdef uint64_t twin = 0 if node.twin < 0 else self.table[node.twin].path
        return mix(mix(node.path, node.form), twin)

    cdef str path_to(self, int index):
        keys = []
        while index > 0:
            keys.append(self.keys[index])
            index = self.table[index].parent
        return trees.path_of(self.role, keys[::-1])

    cdef object blame(self, int index, error):
        """The same error, with the path of the leaf that caused it."""
        kind = TypeError if isinstance(error, TypeError) else ValueError
        return kind(f"{self.path_to(index)}: {error}")

    cdef int grow(self) except -1:
        if self.capacity == MOST_TREE_NODES:
            raise ValueError(
                f"{self.role} has more than {<int>MOST_TREE_NODES:,} leaves and containers, which "
                "is the limit for a tree; stack small leaves into arrays"
            )
        cdef int capacity = min(max(256, 4 * self.capacity), <int>MOST_TREE_NODES)
        cdef TreeItem *table = <TreeItem *>realloc(self.table, capacity * sizeof(TreeItem))
        if not table:
            raise MemoryError
        self.table, self.capacity = table, capacity
        return 0

    cdef int add(self, x, key, uint64_t path, int parent, int depth) except -1:
        cdef int index = len(self.items)
        cdef Descriptor array
        if index == self.capacity:
            self.grow()
        self.table[index] = TreeItem(path, FORM_NONE, parent, -1, 0)
        self.keys.append(key)
        if parent >= 0:
            self.table[parent].child_count += 1
        if is_tree(x):
            self.items.append(x)
            self.is_plain &= is_plain_dict(x) or is_plain_sequence(x)
            return self.add_children(x, index, depth)
        self.is_plain &= x is None or is_plain(x)
        if not (cnp.PyArray_CheckExact(x) or has_fast_path(x)):
            if x is None or isinstance(x, SCALAR_TYPES):
                self.items.append(x)
                self.table[index].form = FORM_NONE if x is None else FORM_SCALAR
                self.leaf_count += x is not None
                return 0
        try:
            array = describe(x, self.writes, self.cure)
            if self.reduction != REDUCE_KINDS:
                check_reduction(array, self.reduction)
        except (TypeError, ValueError) as error:
            raise self.blame(index, error) from None
        self.items.append(array)
        self.is_plain &= array.data_type.byte_order == NULL
        self.table[index].form = digest_of(array, 0)
        self.leaf_count += 1
        return 0

    cdef int add_children(self, x, int index, int depth) except -1:
        cdef uint64_t path = mix(self.table[index].path, depth), place = 0
        cdef int above = self.table[index].parent
        while above >= 0:
            if self.items[above] is x:
                raise ValueError(
                    f"a tree cannot hold itself, but {self.path_to(index)} is {self.path_to(above)}"
                )
            above = self.table[above].parent
        if depth == MOST_TREE_DEPTH:
            raise ValueError(
                f"{self.role} is nested more than {depth} deep, which is the limit for a tree"
            )
        self.table[index].form = FORM_DICT if isinstance(x, dict) else FORM_SEQUENCE
        if type(x) is dict:
            for key, child in (<dict>x).items():
                self.add(child, key, mix(path, hash_key(key)), index, depth + 1)
        elif isinstance(x, dict):
            for key, child in x.items():
                self.add(child, key, mix(path, hash_key(key)), index, depth + 1)
        else:
            for child in x:
                self.add(child, place, mix(path, mix(1, place)), index, depth + 1)
                place += 1
        return 0

    @cython.boundscheck(False)
    @cython.wraparound(False)
    cdef inline Descriptor array_at(self, int index):
        return <Descriptor>self.items[index]

    cdef inline bint is_array(self, int index) noexcept:
        return not FORM_DICT <= self.table[index].form <= FORM_NONE

    cdef int find_ties(self, Sorted *order, Sorted *spare) except -1:
        """Of the nodes that hold one array, that with the lowest path stands for the rest."""
        cdef int index, count = 0, first = 0, end
        for index in range(len(self.items)):
            if self.is_array(index):
                order[count] = Sorted(self.array_at(index).extent.low, index)
                count += self.array_at(index).extent.low != self.array_at(index).extent.high
        sort_by_key(order, spare, count)
        self.by_address = []
        while first < count:
            end = first + 1
            while end < count and order[end].key == order[first].key:
                end += 1
            if end - first > 1:
                self.tie(order + first, spare, end - first)
            for index in range(first, end):
                if self.table[order[index].index].twin < 0:
                    self.by_address.append(self.array_at(order[index].index))
            first = end
        return 0

    cdef int tie(self, Sorted *alike, Sorted *spare, int count) except -1:
        """These begin at one address."""
        cdef int place, index
        cdef dict firsts = {}
        for place in range(count):
            alike[place].key = self.table[alike[place].index].path
        sort_by_key(alike, spare, count)
        for place in range(count):
            index = alike[place].index
            layout = layout_of(self.array_at(index), self.table[index].form)
            if firsts.setdefault(layout, index) != index:
                self.table[index].twin = firsts[layout]
        return 0

    cdef int put_in_order(self, Sorted *order, Sorted *spare) except -1:
        """The widest elements first, so that cuts at multiples of their width split none."""
        cdef int index, count = 0
        cdef uint64_t narrowness
        cdef Descriptor array
        for index in range(len(self.items)):
            self.digest += self.node_digest(index)
            if self.is_array(index) and self.table[index].twin < 0:
                narrowness = 16 - min(16, self.array_at(index).data_type.wire_bytes)
            elif self.table[index].form == FORM_SCALAR:
                narrowness = 0
            else:
                continue
            order[count] = Sorted(narrowness << 59 | self.table[index].path >> 5, index)
            count += 1
        sort_by_key(order, spare, count)
        self.arrays, self.scalars, self.records = [], [], bytearray()
        for index in range(count):
            if not self.is_array(order[index].index):
                self.scalars.append(order[index].index)
                continue
            array = self.array_at(order[index].index)
            self.arrays.append(array)
            if array.device == HOST:
                self.host_bytes += wire_bytes(array)
            else:
                self.device_bytes += wire_bytes(array)
                self.on_device = array
        if self.on_device is not None:
            parts = [array for array in self.arrays if array.device != HOST]
            self.on_device = joined(parts, [self.device_bytes], BYTE).in_unit(None)
        return 0

    cdef str summary(self):
        place = "" if self.on_device is None else ON_DEVICE
        return f"tree[{self.leaf_count}]{place}"


cdef Tree flatten_tree(x, str role, bint writes, Reduction reduction, str cure):
    """`cure` is the advice for an array that is read-only, if the operation `writes` it."""
    cdef Tree tree = Tree.__new__(Tree)
    tree.keys, tree.items, tree.role, tree.writes, tree.cure = [], [], role, writes, cure
    tree.reduction, tree.is_plain = reduction, True
    tree.add(x, None, 0, -1, 0)
    cdef Sorted *order = <Sorted *>allocate(2 * len(tree.items) * sizeof(Sorted))
    try:
        tree.find_ties(order, order + len(tree.items))
        tree.put_in_order(order, order + len(tree.items))
    finally:
        free(order)
    return tree
