# The bytes of a signal. The twin of signals.py.

cdef packed struct Heading:
    uint8_t flags, kind, index, masks_size, token_size
    uint32_t epoch
    uint64_t number, sequence, seen


@cython.final
cdef class Signal:
    def __cinit__(self):
        self.masks = self.token = self.name = b""

    cpdef bytes encode(self):
        cdef Py_ssize_t masks = len(self.masks), token = len(self.token), name = len(self.name)
        if max(masks, token) > 255:
            raise ValueError("A part of the signal is too long.")
        cdef bytes data = PyBytes_FromStringAndSize(NULL, sizeof(Heading) + masks + token + name)
        cdef char* rest = <char*>data + sizeof(Heading)
        (<Heading*><char*>data)[0] = Heading(
            self.flags, self.kind, self.index, masks, token,
            self.epoch, self.number, self.sequence, self.seen,
        )
        memcpy(rest, <const char*>self.masks, masks)
        memcpy(rest + masks, <const char*>self.token, token)
        memcpy(rest + masks + token, <const char*>self.name, name)
        return data

    cpdef bint decode(self, bytes data) except -1:
        cdef Py_ssize_t left = len(data) - <Py_ssize_t>sizeof(Heading)
        cdef const Heading* heading = <const Heading*><const char*>data
        if left < 0 or left < heading.masks_size + heading.token_size:
            return False
        cdef const char* rest = <const char*>(heading + 1)
        cdef Py_ssize_t name_at = heading.masks_size + heading.token_size
        self.flags, self.kind, self.index = heading.flags, heading.kind, heading.index
        self.epoch, self.number = heading.epoch, heading.number
        self.sequence, self.seen = heading.sequence, heading.seen
        self.masks = _renewed(self.masks, rest, heading.masks_size)
        self.token = _renewed(self.token, rest + heading.masks_size, heading.token_size)
        self.name = _renewed(self.name, rest + name_at, left - name_at)
        return True


cdef inline bytes _renewed(bytes last, const char* data, Py_ssize_t size):
    """The same object if nothing has changed, which is then quick to compare and to hash."""
    if len(last) == size and memcmp(<const char*>last, data, size) == 0:
        return last
    return PyBytes_FromStringAndSize(data, size)
