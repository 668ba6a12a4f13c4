# Leaves that are not arrays, as bytes. The twin of values.py.

# Reads private bytes that came from outside, and never past their end.
cdef struct Cursor:
    const char* at
    const char* end


cdef inline void open_text(Text* text) noexcept:
    text.data, text.size, text.capacity = text.room, 0, sizeof(text.room)


cdef inline void close_text(Text* text) noexcept:
    if text.data != text.room:
        PyMem_Free(text.data)


cdef inline char* extend(Text* text, Py_ssize_t size) except NULL:
    """Return where that many more bytes go."""
    if size > text.capacity - text.size:
        _grow(text, text.size + max(text.size, size))
    text.size += size
    return text.data + text.size - size


cdef int _grow(Text* text, Py_ssize_t capacity) except -1:
    cdef bint is_first = text.data == text.room
    cdef char* data = <char*>PyMem_Realloc(NULL if is_first else text.data, capacity)
    if data == NULL:
        raise MemoryError
    if is_first:
        memcpy(data, text.room, text.size)
    text.data, text.capacity = data, capacity
    return 0


cdef inline int put_count(Text* text, char tag, uint32_t count) except -1:
    cdef char* place = extend(text, 5)
    place[0] = tag
    memcpy(place + 1, &count, 4)
    return 0


cdef inline int put_record(Text* text, char tag, const void* payload, Py_ssize_t size) except -1:
    cdef char* place = extend(text, 9 + size)
    cdef uint64_t length = size
    place[0] = tag
    memcpy(place + 1, &length, 8)
    memcpy(place + 9, payload, size)
    return 0


cdef int put_value(Text* text, object value, object encode_scalar) except -1:
    cdef double[2] reals
    cdef int64_t number
    cdef uint64_t magnitude
    cdef int is_huge
    cdef char tag = c'g'
    cdef bytes payload
    if type(value) is int:
        number = PyLong_AsLongLongAndOverflow(value, &is_huge)
        if not is_huge and number != INT64_MIN:
            magnitude = -number if number < 0 else number
            put_record(text, c'i', &number, 8)
            _shorten(text, (64 - __builtin_clzll(magnitude | 1)) // 8 + 1)
            return 0
        tag, payload = c'i', value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    elif type(value) is str:
        if PyUnicode_IS_ASCII(value):
            return put_record(text, c's', PyUnicode_DATA(value), len(<str>value))
        tag, payload = c's', PyUnicode_AsEncodedString(value, "utf-8", "surrogatepass")
    elif type(value) is float:
        reals[0] = value
        return put_record(text, c'f', reals, 8)
    elif value is None:
        return put_record(text, c'n', &tag, 0)
    elif type(value) is bool:
        tag = value is True
        return put_record(text, c'?', &tag, 1)
    elif type(value) is complex:
        reals[0], reals[1] = value.real, value.imag
        return put_record(text, c'c', reals, 16)
    elif type(value) is bytes:
        tag, payload = c'b', value
    else:
        payload = <bytes?>encode_scalar(value)
    return put_record(text, tag, <const char*>payload, len(payload))


cdef inline void _shorten(Text* text, uint64_t size) noexcept:
    """Cut the last record's 8 bytes down, which is quicker than a copy of a variable size."""
    memcpy(text.data + text.size - 16, &size, 8)
    text.size -= 8 - size


cdef inline const char* take(Cursor* cursor, uint64_t size) except NULL:
    if size > <uint64_t>(cursor.end - cursor.at):
        raise MalformedError("a part runs past the end of its section")
    cursor.at += size
    return cursor.at - size


cdef inline int64_t take_count(Cursor* cursor) except -1:
    cdef uint32_t count
    memcpy(&count, take(cursor, 4), 4)
    return count


cdef inline Py_ssize_t take_size(Cursor* cursor) except -1:
    """A size that nothing can have stays one."""
    cdef uint64_t size
    memcpy(&size, take(cursor, 8), 8)
    return min(size, <uint64_t>PY_SSIZE_T_MAX)


cdef bytes take_sized(Cursor* cursor):
    cdef Py_ssize_t size = take_size(cursor)
    return PyBytes_FromStringAndSize(take(cursor, size), size)


cdef object take_value(Cursor* cursor, char tag, object decode_scalar):
    cdef Py_ssize_t size = take_size(cursor), index
    cdef const char* payload = take(cursor, size)
    cdef double[2] reals
    cdef int64_t number
    if tag == c'i':
        if not 0 < size <= 8:
            return int.from_bytes(payload[:size], "little", signed=True)
        number = <signed char>payload[size - 1]
        for index in range(size - 2, -1, -1):
            number = number * 256 + <unsigned char>payload[index]
        return number
    if tag == c's':
        try:
            return PyUnicode_DecodeUTF8(payload, size, "surrogatepass")
        except UnicodeDecodeError:
            pass
    elif tag == c'f' and size == 8:
        memcpy(reals, payload, 8)
        return reals[0]
    elif tag == c'n':
        return None
    elif tag == c'?':
        return size == 1 and payload[0] == 1
    elif tag == c'c' and size == 16:
        memcpy(reals, payload, 16)
        return PyComplex_FromDoubles(reals[0], reals[1])
    elif tag == c'b':
        return payload[:size]
    elif tag == c'g':
        return decode_scalar(payload[:size])
    raise MalformedError("a value is not valid")


cdef inline Py_ssize_t length_of(object value) noexcept:
    if type(value) is str:
        return PyUnicode_GET_LENGTH(value)
    return PyBytes_GET_SIZE(value) if type(value) is bytes else 0


cdef inline int check_metadata(object subject, Py_ssize_t nbytes) except -1:
    if nbytes > MAX_METADATA_BYTES:
        terms.check_metadata(subject, nbytes)
    return 0


cdef int check_lengths(list values) except -1:
    cdef Py_ssize_t nbytes = 0
    for value in values:
        nbytes += length_of(value)
    return check_metadata(VALUES, nbytes)


def encode_values(list values not None, encode_scalar):
    cdef Text text
    check_lengths(values)
    open_text(&text)
    try:
        for value in values:
            put_value(&text, value, encode_scalar)
            check_metadata(VALUES, text.size)
        return text.data[:text.size]
    finally:
        close_text(&text)


def decode_values(bytes data not None, decode_scalar):
    cdef Cursor cursor = Cursor(data, <const char*>data + len(data))
    cdef list values = []
    cdef char tag
    while cursor.at < cursor.end:
        tag = take(&cursor, 1)[0]
        values.append(take_value(&cursor, tag, decode_scalar))
    return values
