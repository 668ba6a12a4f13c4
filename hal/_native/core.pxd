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


# What follows the ticket.
cdef struct Notes:
    double since
    uint32_t badge
    uint8_t is_given_up, is_gentle, taken


@cython.final
cdef class Envelope:
    cdef readonly object view
    cdef void* _ticket
    cdef Notes* _notes
    cdef Py_ssize_t _last_size

    cpdef put(self, Packed packed)
    cpdef read(self, interpreter, lease, resolve)
    cpdef bint take_ticket(self) noexcept
    cpdef bint has_ticket(self) noexcept
    cpdef note_start(self, double since)
    cpdef note_badge(self, uint32_t badge)


@cython.final
cdef class Words:
    cdef readonly object view
    cdef double* _words
    cdef Py_ssize_t _count

    cpdef double get(self, Py_ssize_t index) except? -1
    cpdef put(self, Py_ssize_t index, double value)
    cpdef add(self, Py_ssize_t index, double amount)
    cpdef double total(self, Py_ssize_t start, Py_ssize_t stop) except? -1
    cdef inline double* _place(self, Py_ssize_t index) except NULL


@cython.final
cdef class Signal:
    cdef public uint8_t flags, kind, index
    cdef public uint32_t epoch
    cdef public uint64_t number, sequence, seen
    cdef public bytes masks, token, name

    cpdef bytes encode(self)
    cpdef bint decode(self, bytes data) except -1
