# Taking a tree apart, and putting it together. The twin of walking.py.

cdef inline void set_item(tuple into, Py_ssize_t index, object item) noexcept:
    """For a new tuple."""
    Py_INCREF(item)
    PyTuple_SET_ITEM(into, index, item)


cdef inline bint _is_plain(object item) noexcept:
    return (
        type(item) is int or type(item) is str or type(item) is float or item is None
        or type(item) is bool or type(item) is bytes or type(item) is complex
    )


cdef inline bint _is_flat_array(object item) noexcept:
    return is_array(item) and not (<ArrayFields*>item).descr.flags & HOLDS_OBJECTS


cdef class Walk:
    cdef public object label, borrow, copies, node
    cdef public list leaves, arrays, values
    cdef public object torch
    cdef public tuple ties
    cdef public bint has_tensors, has_views
    cdef public Py_ssize_t items
    # The last container of leaves alone. A list of records then needs one node, not one each.
    cdef tuple _latest

    def __init__(self, tree, label, borrow=None):
        self.start(tree, label, borrow)

    @cython.final
    cdef int start(self, tree, label, borrow) except -1:
        self.label, self.borrow = label, borrow
        self.leaves, self.values, self.torch = [], [], ()
        try:
            self.node = self._walk(tree, 0)
        except RefusedError as error:
            raise error.for_user(label) from None
        self.arrays = self.leaves
        if len(self.leaves) > 1:
            if self.has_tensors:
                self.arrays, self.ties = self.untie_tensors()
            else:
                self._untie()
        return 0

    @cython.final
    cdef object _walk(self, object item, int depth):
        if _is_plain(item):
            self.values.append(item)
            return VALUE
        if _is_flat_array(item):
            return self._array(item)
        if type(item) is tuple:
            return self._container(TUPLE, None, <tuple>item, depth)
        if type(item) is dict:
            if FREE_THREADED:  # PyDict_Next takes no lock, and only lends its references
                item = (<dict>item).copy()
            if depth < MAX_DEPTH and self._take_if_like_latest(<dict>item):
                return self._latest
            return self._dict(<dict>item, depth)
        if type(item) is list:
            return self._container(LIST, None, PyList_AsTuple(item), depth)
        if PyObject_TypeCheck(item, <PyTypeObject*>DeviceArray):
            return self._array(item)
        return self._unusual(item, depth)

    @cython.final
    cdef object _unusual(self, object item, int depth):
        kind, keys, content = self.unusual(item)
        if kind is VALUE:
            self.values.append(content)
            return VALUE
        if kind is TORCH:
            self.torch = self.torch or []
            self.torch.append(len(self.leaves))
        elif kind is not ARRAY:
            return self._container(kind, keys, tuple(content), depth)
        return self._array(content)

    @cython.final
    cdef object _array(self, object leaf):
        if not is_array(leaf):
            self.has_tensors = True
        elif (<ArrayFields*>leaf).base != NULL:
            self.has_views = True
        self.leaves.append(leaf)
        return ARRAY

    @cython.final
    cdef bint _take_if_like_latest(self, dict item) except -1:
        """Take a dict's leaves if its node is `_latest`, which saves making its parts."""
        cdef Py_ssize_t count = len(item), position = 0, index = 0
        cdef PyObject* key
        cdef PyObject* child
        if self._latest is None or self._latest[0] is not DICT or self.items + count > MAX_ITEMS:
            return False
        cdef tuple keys = self._latest[1]
        cdef char* codes = <char*>PyUnicode_DATA(self._latest[2])
        if len(keys) != count:
            return False
        while PyDict_Next(item, &position, &key, &child):
            if <object>key is not keys[index]:
                return False
            leaf = <object>child
            if not (_is_plain(leaf) if codes[index] == c'v' else _is_flat_array(leaf)):
                return False
            index += 1
        # Nothing here runs Python code, so the dict stays as it is.
        self.items, position = self.items + count, 0
        while PyDict_Next(item, &position, &key, &child):
            if is_array(<object>child):
                self._array(<object>child)
            else:
                self.values.append(<object>child)
        return True

    @cython.final
    cdef object _dict(self, dict item, int depth):
        cdef Py_ssize_t count = len(item), position = 0, index = 0
        cdef tuple keys = PyTuple_New(count), children = PyTuple_New(count)
        cdef PyObject* key
        cdef PyObject* child
        cdef bint are_plain = True
        if len(item) != count:  # making a tuple can run a finalizer, or another thread
            raise RuntimeError("dictionary changed size during iteration")
        while PyDict_Next(item, &position, &key, &child):
            set_item(keys, index, <object>key)
            set_item(children, index, <object>child)
            are_plain &= type(<object>key) is str or type(<object>key) is int
            index += 1
        if are_plain:
            return self._container(DICT, keys, children, depth)
        return self._unusual(item, depth)

    @cython.final
    cdef object _container(self, object kind, tuple keys, tuple children, int depth):
        cdef Py_ssize_t count = len(children), index = 0
        cdef list nodes = None, values = self.values
        if depth == MAX_DEPTH:
            raise RefusedError(terms.TOO_DEEP)
        self.items += count
        if self.items > MAX_ITEMS:
            raise RefusedError(terms.TOO_MANY)
        cdef str codes = PyUnicode_New(count, 127)
        cdef char* code = <char*>PyUnicode_DATA(codes)
        try:
            for index in range(count):
                child = <object>PyTuple_GET_ITEM(children, index)
                if nodes is None and _is_plain(child):  # a call for each would double the time
                    values.append(child)
                    code[index] = c'v'
                    continue
                node = self._walk(child, depth + 1)
                if nodes is not None:
                    nodes.append(node)
                elif node is VALUE or node is ARRAY:
                    code[index] = c'v' if node is VALUE else c'a'
                else:
                    nodes = [VALUE if each == c'v' else ARRAY for each in code[:index]]
                    nodes.append(node)
        except RefusedError as error:
            error.path = terms.step(kind, keys, index) + error.path
            raise
        if nodes is not None:
            return kind, keys, tuple(nodes)
        latest = self._latest
        if latest is None or latest[0] is not kind or latest[2] != codes or latest[1] != keys:
            self._latest = latest = kind, keys, codes
        return latest

    @cython.final
    cdef int _untie(self) except -1:
        """Find equal places through a hash table of positions in `arrays`, counted from 1."""
        cdef Py_ssize_t count = len(self.leaves), size = 8, index, at
        cdef ArrayFields* leaf
        cdef list arrays = []
        while size < 2 * count:
            size *= 2
        cdef uint32_t* table = <uint32_t*>PyMem_Calloc(size + count, sizeof(uint32_t))
        if table == NULL:
            raise MemoryError
        cdef uint32_t* ties = table + size
        try:
            for index in range(count):
                leaf = <ArrayFields*>self.leaves[index]
                at = _hash_of_place(leaf) & (size - 1)
                while table[at] and not _is_same_place(leaf, <ArrayFields*>arrays[table[at] - 1]):
                    at = (at + 1) & (size - 1)
                if not table[at]:
                    arrays.append(<object>leaf)
                    table[at] = len(arrays)
                ties[index] = table[at] - 1
            self.arrays = arrays
            if len(arrays) < count:
                self.ties = tuple([ties[index] for index in range(count)])
        finally:
            PyMem_Free(table)
        return 0


cdef inline uint64_t _hash_of_place(ArrayFields* array) noexcept:
    # The shape too, or each prefix of one array would collide with all the others.
    cdef uint64_t mixed = <size_t>array.data, odd = 0x9E3779B97F4A7C15ULL
    cdef int axis
    for axis in range(array.ndim):
        mixed = (mixed * odd + <uint64_t>array.shape[axis]) * odd + <uint64_t>array.strides[axis]
    return mixed * odd >> 32


cdef bint _is_same_place(ArrayFields* one, ArrayFields* other) except -1:
    cdef int axis
    if one.data != other.data or one.ndim != other.ndim:
        return False
    for axis in range(one.ndim):
        if one.shape[axis] != other.shape[axis] or one.strides[axis] != other.strides[axis]:
            return False
    return one.descr == other.descr or <object>one.descr == <object>other.descr


@cython.final
cdef class _Builder:
    cdef object leaves, values, maker

    cdef object make(self, object node, int depth):
        if type(node) is str:
            return next(self.leaves if <str>node == ARRAY else self.values)
        if depth == MAX_DEPTH:
            raise ValueError(f"The tree {terms.TOO_DEEP}")
        kind, keys, children = node
        cdef list parts
        cdef Py_UCS4 code
        if type(children) is str:
            parts = [next(self.leaves if code == u"a" else self.values) for code in <str>children]
        else:
            parts = [self.make(child, depth + 1) for child in children]
        if isinstance(kind, type):
            return self.maker(kind, keys)(parts)
        if keys is None:
            return parts if kind == LIST else tuple(parts)
        if kind != DICT:
            return OrderedDict(zip(keys, parts))
        return {key: parts[index] for index, key in enumerate(keys)}


def build(node, leaves, values, maker):
    cdef _Builder builder = _Builder.__new__(_Builder)
    builder.leaves, builder.values, builder.maker = iter(leaves), iter(values), maker
    return builder.make(node, 0)
