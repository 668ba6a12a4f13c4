# A tree as a message. The twin of packing.py.

cdef extern from "<sys/mman.h>" nogil:
    int MADV_HUGEPAGE
    int madvise(void*, size_t, int)

cdef enum:
    DESCRIBED = 255
    # From this many equal arrays, one allocation for them all is the quicker way.
    LONG_RUN = 5
    HUGE_PAGE = 2 << 20

cdef object _bytes_dtype = np.dtype(np.uint8)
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
        cdef Py_UCS4 code
        if type(node) is str:
            return self._add_leaf() if <str>node == ARRAY else self._add_value()
        if depth == MAX_DEPTH:
            raise ValueError(f"The tree {terms.TOO_DEEP}")
        kind, keys, children = <tuple?>node
        if keys is None:
            put_count(self._head, c'L' if kind is LIST else c'T', len(children))
        else:
            self._add_keys(kind, keys)
        if type(children) is str:
            for code in <str>children:
                self._add_leaf() if code == u"a" else self._add_value()
        else:
            for child in <tuple?>children:
                self._add(child, depth + 1)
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

    cdef int _add_value(self) except -1:
        cdef Py_ssize_t before = self._head.size
        cdef uint64_t size
        cdef char* place
        value = self._flat.values[self._next_value]
        self._next_value += 1
        if type(value) is bytes and len(<bytes>value) >= BLOB_BYTES:
            size, place = len(<bytes>value), extend(self._head, 9)
            place[0] = c'B'
            memcpy(place + 1, &size, 8)
            self._packed._pieces.append(value)
            return self._add_piece(size)
        put_value(self._head, value, None if _is_plain(value) else self._describer.scalar)
        self._value_bytes += self._head.size - before
        return check_metadata(VALUES, self._value_bytes)

    cdef int _add_keys(self, object kind, tuple keys) except -1:
        cdef bint is_record = isinstance(kind, type)
        cdef uint32_t count, number
        cdef uint64_t size
        for key in keys:
            self._key_bytes += length_of(key)
        check_metadata(KEYS, self._key_bytes)
        if self._known is None:
            self._known = {}
        count = len(self._known)
        number = self._known.setdefault((kind, keys) if is_record else keys, count)
        put_count(self._head, c'R' if is_record else c'D' if kind is DICT else c'O', number)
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


cdef object unpack(buffer, Py_ssize_t at, interpreter, lease, resolve, Py_ssize_t* end):
    cdef _Unpacker unpacker = _Unpacker.__new__(_Unpacker)
    unpacker.open(buffer, at, interpreter)
    unpacker.read_arrays(lease)
    if resolve is not None:
        resolve(unpacker.arrays)
    tree = unpacker.node(0)
    if unpacker.cursor.at != unpacker.cursor.end:
        raise MalformedError("its description goes on past its tree")
    end[0] = unpacker.at
    return tree


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class _Unpacker:
    """The sender may change the buffer at any time, so only a private copy of it is parsed."""

    cdef object buffer, interpreter
    cdef const char* data
    cdef Py_ssize_t size, at, items
    cdef Text description
    cdef Cursor cursor
    cdef list arrays, known
    cdef dict tensors

    def __cinit__(self):
        open_text(&self.description)

    def __dealloc__(self):
        close_text(&self.description)

    cdef int open(self, object buffer, Py_ssize_t at, object interpreter) except -1:
        cdef ArrayFields* source = bytes_of(buffer)
        cdef uint64_t size
        self.buffer, self.interpreter = buffer, interpreter
        self.data, self.size, self.at = source.data, source.shape[0], at
        size = read_once(self.data + self.claim(8))
        if size > 2 * <uint64_t>MAX_METADATA_BYTES:
            raise MalformedError("its description is past the limit")
        self.at = at
        self.claim(8 + size)
        copy_bytes(extend(&self.description, size), self.data + at + 8, size)
        self.cursor = Cursor(self.description.data, self.description.data + size)
        return 0

    cdef Py_ssize_t claim(self, Py_ssize_t size) except -1:
        cdef Py_ssize_t start = self.at
        if not 0 <= start <= self.size - size:
            raise MalformedError("it is larger than its slot")
        self.at = start + padded(size)
        return start

    cdef Py_ssize_t count(self) except -1:
        cdef Py_ssize_t count = take_count(&self.cursor)
        if count > min(MAX_ITEMS, self.cursor.end - self.cursor.at):
            raise MalformedError("it has too many items")
        return count

    cdef int read_arrays(self, object lease) except -1:
        cdef Py_ssize_t[64] shape
        cdef Py_ssize_t size, at, run, count = self.count()
        cdef const char* spec
        cdef unsigned char number, ndim
        cdef list large = None
        self.arrays = []
        while len(self.arrays) < count:
            spec = self.cursor.at
            number = take(&self.cursor, 1)[0]
            if number == DESCRIBED:
                dtype = self.interpreter.dtype(take_sized(&self.cursor))
            else:
                dtype = _numbered[number]
            if dtype is None:
                raise MalformedError("a dtype is unknown")
            ndim = take(&self.cursor, 1)[0]
            if ndim > 64:
                raise MalformedError("no array has such a shape")
            memcpy(shape, take(&self.cursor, 8 * ndim), 8 * ndim)
            size = checked_nbytes(descr_of(dtype), ndim, shape)
            run = self.run_of(spec, size, count - len(self.arrays))
            if run >= LONG_RUN:
                self.read_run(dtype, ndim, shape, size, run)
                take(&self.cursor, (run - 1) * (self.cursor.at - spec))
                continue
            at = self.claim(size)
            if size < LEASE_BYTES:
                self.arrays.append(self.copied(dtype, ndim, shape, at, size))
            else:
                large = large or []
                large.append((len(self.arrays), at))
                self.arrays.append(new_view(dtype, ndim, shape, self.buffer, at))
        if large is not None:
            self.lease_or_copy(large, lease(min(self.at, self.size)))
        return 0

    cdef Py_ssize_t run_of(self, const char* spec, Py_ssize_t size, Py_ssize_t most) noexcept:
        """How many arrays have the spec that was just read, from that one on.

        They will be freed together, so only as many as take less than a lease does.
        """
        cdef Py_ssize_t length = self.cursor.at - spec, run = 1
        if most < LONG_RUN or not 0 < size < LEASE_BYTES:
            return 1
        most = min(most, (self.cursor.end - spec) // length, LEASE_BYTES // padded(size))
        while run < most and memcmp(spec, spec + run * length, length) == 0:
            run += 1
        return run

    cdef int read_run(
        self, object dtype, int ndim, const Py_ssize_t* shape, Py_ssize_t size, Py_ssize_t run
    ) except -1:
        cdef Py_ssize_t index, nbytes = (run - 1) * padded(size) + size
        block = self.copied(_bytes_dtype, 1, &nbytes, self.claim(nbytes), nbytes)
        for index in range(run):
            self.arrays.append(new_view(dtype, ndim, shape, block, index * padded(size)))
        return 0

    cdef int lease_or_copy(self, list large, object base) except -1:
        cdef ArrayFields* view
        cdef Py_ssize_t at
        if base is not None and bytes_of(base).shape[0] < min(self.at, self.size):
            raise ValueError("The lease is shorter than was asked for.")
        for index, at in large:
            view = <ArrayFields*>self.arrays[index]
            if base is None:
                array = self.copied(<object>view.descr, view.ndim, view.shape, at, nbytes_of(view))
            else:
                array = new_view(<object>view.descr, view.ndim, view.shape, base, at)
            self.arrays[index] = array
        return 0

    cdef object copied(
        self, object dtype, int ndim, const Py_ssize_t* shape, Py_ssize_t at, Py_ssize_t size
    ):
        array = new_array(dtype, ndim, shape)
        copy_bytes((<ArrayFields*>array).data, self.data + at, size)
        return array

    cdef object node(self, int depth):
        cdef char tag = take(&self.cursor, 1)[0]
        if tag == c'a' or tag == c't':
            return self.leaf(tag == c't')
        if tag == c'B':
            return self.blob()
        if tag not in b"LTDOR":
            return take_value(&self.cursor, tag, self.interpreter.scalar if tag == c'g' else None)
        if depth == MAX_DEPTH:
            raise MalformedError("it nests too deep")
        if tag == c'L':
            return self.children(self.count(), depth)
        if tag == c'T':
            return self.fixed_children(self.count(), depth)
        keys, make = self.keys(tag == c'R')
        if tag == c'R':
            return make(self.children(len(keys), depth))
        self.add_items(len(<tuple>keys))
        cdef dict entries = {}
        for key in <tuple>keys:
            entries[key] = self.node(depth + 1)
        if len(entries) != len(<tuple>keys):
            raise MalformedError("a key is repeated")
        return entries if tag == c'D' else OrderedDict(entries)

    cdef inline int add_items(self, Py_ssize_t count) except -1:
        self.items += count
        if self.items > MAX_ITEMS:
            raise MalformedError("it has too many items")
        return 0

    cdef list children(self, Py_ssize_t count, int depth):
        cdef Py_ssize_t index
        self.add_items(count)
        # Not a list with empty places, which another thread could come upon through `gc`.
        cdef list children = [None] * count
        for index in range(count):
            children[index] = self.node(depth + 1)
        return children

    cdef tuple fixed_children(self, Py_ssize_t count, int depth):
        if count == 1:  # as most calls' arguments are
            self.add_items(1)
            return (self.node(depth + 1),)
        return PyList_AsTuple(self.children(count, depth))

    cdef object leaf(self, bint is_torch):
        cdef Py_ssize_t index = take_count(&self.cursor)
        if index >= len(self.arrays):
            raise MalformedError("an index is out of range")
        if not is_torch:
            return self.arrays[index]
        if self.tensors is None:
            self.tensors = {}
        if index not in self.tensors:
            self.tensors[index] = self.interpreter.torch(self.arrays[index])
        return self.tensors[index]

    cdef bytes blob(self):
        cdef Py_ssize_t size = take_size(&self.cursor)
        cdef Py_ssize_t at = self.claim(size)
        cdef bytes blob = PyBytes_FromStringAndSize(NULL, size)
        cdef size_t start = (<size_t><char*>blob + HUGE_PAGE - 1) & ~<size_t>(HUGE_PAGE - 1)
        if size >= 2 * HUGE_PAGE:  # as NumPy does for arrays: page faults cost more than the copy
            madvise(<void*>start, <size_t><char*>blob + size - start, MADV_HUGEPAGE)
        copy_bytes(blob, self.data + at, size)
        return blob

    cdef tuple keys(self, bint is_record):
        cdef Py_ssize_t number = take_count(&self.cursor)
        if self.known is None:
            self.known = []
        if number == len(self.known):
            keys = tuple([self.key() for _ in range(self.count())])
            make = self.interpreter.record(take_sized(&self.cursor), keys) if is_record else None
            self.known.append((keys, make))
        if number >= len(self.known) or is_record == ((<tuple>self.known[number])[1] is None):
            raise MalformedError("an index is out of range")
        return <tuple>self.known[number]

    cdef object key(self):
        cdef char tag = take(&self.cursor, 1)[0]
        if tag != c's' and tag != c'i':
            raise MalformedError("a key is neither a str nor an int")
        return take_value(&self.cursor, tag, None)


cdef inline uint64_t read_once(const char* shared) noexcept:
    """The C compiler must not read it again after it has been checked."""
    cdef uint64_t number = 0
    cdef int index
    for index in range(8):
        number |= <uint64_t>(<const volatile unsigned char*>shared)[index] << 8 * index
    return number
