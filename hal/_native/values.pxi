# Leaves that are not arrays, as bytes. The twin of values.py.

cdef enum:
    LONGEST_WORD = 64

# Recent keys in ASCII, by nine bits of a hash.
cdef list _words = [""] * 512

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


cdef inline int put_common(Text* text, object value) except -1:
    """Write one of the values that come in thousands, and say whether it was one."""
    cdef double real
    cdef int64_t number
    cdef uint64_t magnitude
    cdef int is_huge
    if type(value) is int:
        number = PyLong_AsLongLongAndOverflow(value, &is_huge)
        if is_huge or number == INT64_MIN:
            return False
        magnitude = -number if number < 0 else number
        _put_word(text, c'i', &number, (64 - __builtin_clzll(magnitude | 1)) // 8 + 1)
    elif type(value) is str and PyUnicode_IS_ASCII(value):
        put_record(text, c's', PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value))
    elif type(value) is float:
        real = value
        _put_word(text, c'f', &real, 8)
    else:
        return False
    return True


cdef int put_value(Text* text, object value, object encode_scalar) except -1:
    cdef double[2] reals
    cdef char tag = c'g'
    cdef bytes payload
    if put_common(text, value):
        return 0
    if type(value) is int:
        tag, payload = c'i', value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    elif type(value) is str:
        tag, payload = c's', PyUnicode_AsEncodedString(value, "utf-8", "surrogatepass")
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


cdef inline int _put_word(Text* text, char tag, const void* word, uint64_t size) except -1:
    """All 8 bytes are copied, which is quicker than a copy of a variable size."""
    if text.capacity - text.size < 17:
        _grow(text, 2 * text.capacity)
    cdef char* place = text.data + text.size
    text.size += 9 + size
    place[0] = tag
    memcpy(place + 1, &size, 8)
    memcpy(place + 9, word, 8)
    return 0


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


cdef inline bint take_small_int(Cursor* cursor, int64_t* number) noexcept:
    """Read a whole record if it is an int of up to 8 bytes, and not among the very last."""
    cdef uint64_t size
    if cursor.end - cursor.at < 17 or cursor.at[0] != c'i':
        return False
    memcpy(&size, cursor.at + 1, 8)
    if not 0 < size <= 8:
        return False
    number[0] = _int_at(cursor.at + 9, size)
    cursor.at += 9 + size
    return True


cdef inline int64_t _int_at(const char* payload, uint64_t size) noexcept:
    cdef int64_t word
    memcpy(&word, payload + size - 8, 8)  # it ends where the int does, and starts in its size
    return word >> 8 * (8 - size)


cdef inline object take_value(Cursor* cursor, char tag, object decode_scalar):
    cdef Py_ssize_t size = take_size(cursor)
    cdef const char* payload = take(cursor, size)
    if tag == c'i' and 0 < size <= 8:
        return _int_at(payload, size)
    return _value_of(tag, payload, size, decode_scalar)


cdef object take_word(Cursor* cursor):
    """Read a str that is likely to have come before. The same object then saves hashing it."""
    cdef Py_ssize_t size = take_size(cursor), index
    cdef const char* payload = take(cursor, size)
    cdef uint32_t mixed = 0
    if size > LONGEST_WORD:
        return _value_of(c's', payload, size, None)
    for index in range(size):
        mixed = (mixed ^ <uint8_t>payload[index]) * 0x9E3779B1U
    word = _words[mixed >> 23]
    if length_of(word) != size or memcmp(PyUnicode_DATA(word), payload, size) != 0:
        word = _value_of(c's', payload, size, None)
        if PyUnicode_IS_ASCII(word):
            _words[mixed >> 23] = word
    return word


cdef object _value_of(char tag, const char* payload, Py_ssize_t size, object decode_scalar):
    cdef double[2] reals
    if tag == c'i':
        return int.from_bytes(payload[:size], "little", signed=True)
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
