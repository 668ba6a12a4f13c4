# A tree as a message. The twin of packing.py.

cdef enum:
    DESCRIBED = 255

# By NumPy's type number.
cdef list _numbered = [None] * 256
for _dtype in map(np.dtype, "?bBhHiIlLqQfdgFDGe"):
    _numbered[_dtype.num] = _dtype


cdef inline Py_ssize_t padded(Py_ssize_t size) noexcept:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Packed:
    def __cinit__(self):
        open_text(&self._head)

    def __init__(self, data):
        self._pieces, self.nbytes = [data], bytes_of(data).shape[0]

    def __dealloc__(self):
        close_text(&self._head)

    cpdef write(self, buffer, Py_ssize_t at):
        cdef ArrayFields* target = bytes_of(buffer)
        cdef char* data = target.data
        cdef Py_ssize_t size, end
        if not (0 <= at <= target.shape[0] - self.nbytes and target.flags & WRITEABLE):
            raise ValueError("The buffer has no room for the message.")
        copy_bytes(data + at, self._head.data, self._head.size)
        end, at = at + self.nbytes, at + padded(self._head.size)
        for piece in self._pieces:
            size = len(<bytes>piece) if type(piece) is bytes else nbytes_of(fields_of(piece))
            if size > end - at:
                raise RuntimeError(terms.RESIZED)
            if type(piece) is bytes:
                copy_bytes(data + at, <bytes>piece, size)
            elif size and (<ArrayFields*>piece).descr.number == STRUCTURE:
                # The bytes between its fields may be another view's, which must not be sent.
                ndarray(piece.shape, piece.dtype, buffer, at)[...] = piece
            else:
                gather(data + at, <ArrayFields*>piece, size)
            at += padded(size)
        if at < end:
            raise RuntimeError(terms.RESIZED)


@cython.final
cdef class Packer:
    def __init__(self, walk_class, describer, borrow, dict shared not None, take_references):
        if not issubclass(walk_class, Walk):
            raise TypeError("A subclass of Walk is needed.")
        self._walk_class, self._describer, self._borrow = walk_class, describer, borrow
        self._shared, self._take_references = shared, take_references

    cpdef Packed pack(self, tree, label, known):
        cdef Walk flat = Walk.__new__(self._walk_class)
        cdef Packed packed = Packed.__new__(Packed)
        cdef _Packing packing = _Packing.__new__(_Packing)
        flat.start(tree, label, self._borrow)
        if flat.has_tensors or (flat.has_views and self._shared):
            packed.references = self._take_references(flat, known)
        packing.fill(packed, flat, self._describer)
        return packed


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class _Packing:
    cdef Packed _packed
    cdef Text* _head
    cdef Walk _flat
    cdef object _describer
    cdef Py_ssize_t _next_leaf, _next_value, _next_torch, _key_bytes, _value_bytes
    cdef dict _known
    cdef object _last_kind, _last_keys
    cdef uint32_t _last_number

    cdef int fill(self, Packed packed, Walk flat, object describer) except -1:
        cdef uint32_t count = len(flat.arrays)
        cdef uint64_t size
        self._packed, self._head = packed, &packed._head
        self._flat, self._describer, packed._pieces = flat, describer, flat.arrays
        memcpy(extend(self._head, 12) + 8, &count, 4)
        for array in flat.arrays:
            self._add_spec(array)
        check_lengths(flat.values)
        self._add(flat.node, 0)
        size = self._head.size - 8
        check_metadata(KEYS, size - self._value_bytes)
        memcpy(self._head.data, &size, 8)
        return self._add_piece(self._head.size)

    cdef int _add_piece(self, Py_ssize_t size) except -1:
        # A broadcast array can have any size, and no memory.
        if size > PY_SSIZE_T_MAX // 2 - self._packed.nbytes:
            raise MemoryError("The arrays are larger than any memory.")
        self._packed.nbytes += padded(size)
        return 0

    cdef int _add_spec(self, object array) except -1:
        cdef ArrayFields* fields = fields_of(array)
        cdef int number = fields.descr.number
        cdef object dtype = <object>fields.descr
        cdef char* place
        if 0 <= number < DESCRIBED and _numbered[number] is not None and (
            dtype is _numbered[number] or dtype.isnative and dtype.names is None
        ):
            extend(self._head, 1)[0] = number
        else:
            text = <bytes?>self._describer.dtype(dtype, self._flat)
            put_record(self._head, <char>DESCRIBED, <const char*>text, len(text))
        place = extend(self._head, 1 + 8 * fields.ndim)
        place[0] = fields.ndim
        if fields.ndim:
            memcpy(place + 1, fields.shape, 8 * fields.ndim)
        return self._add_piece(nbytes_of(fields))

    cdef int _add(self, object node, int depth) except -1:
        if type(node) is str:
            return self._add_leaves(node)
        if depth == MAX_DEPTH:
            raise ValueError(f"The tree {terms.TOO_DEEP}")
        kind, keys, children = <tuple?>node
        if keys is None:
            put_count(self._head, c'L' if kind is LIST else c'T', len(children))
        else:
            self._add_keys(kind, keys)
        if type(children) is str:
            return self._add_leaves(children)
        for child in <tuple?>children:
            self._add(child, depth + 1)
        return 0

    cdef int _add_leaves(self, str codes) except -1:
        cdef list values = self._flat.values
        cdef Text* head = self._head
        cdef Py_ssize_t before, index = self._next_value, nbytes = self._value_bytes
        cdef Py_UCS4 code
        for code in codes:
            if code == u"a":
                self._add_leaf()
                continue
            value, before = values[index], head.size
            index += 1
            if put_common(head, value) or self._add_rare(value):
                nbytes += head.size - before
                if nbytes > MAX_METADATA_BYTES:
                    check_metadata(VALUES, nbytes)
        self._next_value, self._value_bytes = index, nbytes
        return 0

    cdef int _add_leaf(self) except -1:
        cdef Walk flat = self._flat
        cdef Py_ssize_t leaf = self._next_leaf
        cdef char tag = c'a'
        self._next_leaf += 1
        if flat.torch and self._next_torch < len(flat.torch) and flat.torch[self._next_torch] == leaf:
            self._next_torch += 1
            tag = c't'
        if flat.ties is not None:
            leaf = flat.ties[leaf]
        return put_count(self._head, tag, leaf)

    cdef int _add_rare(self, object value) except -1:
        """Say whether it went into the description."""
        cdef uint64_t size
        cdef char* place
        if type(value) is not bytes or len(<bytes>value) < BLOB_BYTES:
            put_value(self._head, value, None if _is_plain(value) else self._describer.scalar)
            return True
        size, place = len(<bytes>value), extend(self._head, 9)
        place[0] = c'B'
        memcpy(place + 1, &size, 8)
        self._packed._pieces.append(value)
        self._add_piece(size)
        return False

    cdef int _add_keys(self, object kind, tuple keys) except -1:
        cdef bint is_record = isinstance(kind, type)
        cdef uint32_t count, number
        cdef uint64_t size
        cdef char tag = c'R' if is_record else c'D' if kind is DICT else c'O'
        for key in keys:
            self._key_bytes += length_of(key)
        check_metadata(KEYS, self._key_bytes)
        if keys is self._last_keys and kind is self._last_kind:  # as in a list of records
            return put_count(self._head, tag, self._last_number)
        if self._known is None:
            self._known = {}
        count = len(self._known)
        number = self._known.setdefault((kind, keys) if is_record else keys, count)
        self._last_kind, self._last_keys, self._last_number = kind, keys, number
        put_count(self._head, tag, number)
        if number == count:
            count = len(keys)
            memcpy(extend(self._head, 4), &count, 4)
            for key in keys:
                put_value(self._head, key, None)
            if is_record:
                text = <bytes?>self._describer.record(kind)
                size = len(text)
                memcpy(extend(self._head, 8), &size, 8)
                memcpy(extend(self._head, size), <const char*>text, size)
        return 0
