# A message from outside as a tree. The twin of unpacking.py.

cdef extern from "<sys/mman.h>" nogil:
    int MADV_HUGEPAGE
    int madvise(void*, size_t, int)

cdef enum:
    # From this many equal arrays, one allocation for them all is the quicker way.
    LONG_RUN = 5
    HUGE_PAGE = 2 << 20

cdef object _bytes_dtype = np.dtype(np.uint8)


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
        if tag == c'i' or tag == c's' or tag == c'f':
            return take_value(&self.cursor, tag, None)
        return self.other_node(tag, depth)

    cdef object other_node(self, char tag, int depth):
        if tag == c'B':
            return self.blob()
        if tag not in b"LTDOR":
            return take_value(&self.cursor, tag, self.interpreter.scalar if tag == c'g' else None)
        if depth == MAX_DEPTH:
            raise MalformedError("it nests too deep")
        if tag == c'L' or tag == c'T':
            return self.children(self.count(), depth, tag == c'T')
        keys, make = self.keys(tag == c'R')
        if tag == c'R':
            return make(self.children(len(keys), depth, False))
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

    cdef object children(self, Py_ssize_t count, int depth, bint is_tuple):
        cdef Py_ssize_t index
        cdef int64_t number
        if count == 0:
            return () if is_tuple else []
        self.add_items(count)
        children = PyTuple_New(count) if is_tuple else PyList_New(count)
        cdef PyObject** places = PySequence_Fast_ITEMS(children)
        # While it has empty places, no other thread may come upon it through `gc`.
        PyObject_GC_UnTrack(<void*>children)
        for index in range(count):
            if take_small_int(&self.cursor, &number):
                child = number
            else:
                child = self.node(depth + 1)
            Py_INCREF(child)
            places[index] = <PyObject*>child
        PyObject_GC_Track(<void*>children)
        return children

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
            keys = PyList_AsTuple([self.key() for _ in range(self.count())])
            make = self.interpreter.record(take_sized(&self.cursor), keys) if is_record else None
            self.known.append((keys, make))
        if number >= len(self.known) or is_record == ((<tuple>self.known[number])[1] is None):
            raise MalformedError("an index is out of range")
        return <tuple>self.known[number]

    cdef object key(self):
        cdef char tag = take(&self.cursor, 1)[0]
        if tag != c's' and tag != c'i':
            raise MalformedError("a key is neither a str nor an int")
        return take_value(&self.cursor, tag, None) if tag == c'i' else take_word(&self.cursor)


cdef inline uint64_t read_once(const char* shared) noexcept:
    """The C compiler must not read it again after it has been checked."""
    cdef uint64_t number = 0
    cdef int index
    for index in range(8):
        number |= <uint64_t>(<const volatile unsigned char*>shared)[index] << 8 * index
    return number
