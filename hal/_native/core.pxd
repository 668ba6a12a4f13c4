# The parts of the core that the typed modules of `hal.ipc` call directly.

cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t

# Bytes that grow. They start in `room`, since most messages need no more.
cdef struct Text:
    char* data
    Py_ssize_t size
    Py_ssize_t capacity
    char room[256]


@cython.final
cdef class Packed:
    cdef readonly Py_ssize_t nbytes
    cdef public object references
    # The size of the description, and then that.
    cdef Text _head
    cdef list _pieces

    cpdef write(self, buffer, Py_ssize_t at)


@cython.final
cdef class Packer:
    cdef object _walk_class, _describer, _borrow, _take_references
    cdef dict _shared

    cpdef Packed pack(self, tree, label, known)


@cython.final
cdef class Envelope:
    cdef readonly object view
    cdef void* _ticket
    cdef Py_ssize_t _last_size

    cpdef put(self, Packed packed)
    cpdef read(self, interpreter, lease, resolve)
    cpdef bint take_ticket(self) noexcept
    cpdef bint has_ticket(self) noexcept


@cython.final
cdef class Signal:
    cdef public uint8_t flags, kind, index
    cdef public uint32_t epoch
    cdef public uint64_t number, sequence, seen
    cdef public bytes masks, token, name

    cpdef bytes encode(self)
    cpdef bint decode(self, bytes data) except -1
