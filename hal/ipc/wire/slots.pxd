# The types with which the build compiles the module of the same name.

cimport cython
from libc.stdint cimport uint64_t

from hal._native.core cimport Envelope as CEnvelope

cdef Py_ssize_t SMALLEST_SLOT, _MOST_OVERSIZE


@cython.final
cdef class OutSlot:
    cdef public object memory, bit, export, parcel
    cdef public CEnvelope envelope
    cdef public Py_ssize_t size, index
    cdef public uint64_t sequence


@cython.final
cdef class Outbox:
    cdef object _hooks, _share
    cdef list _slots
    cdef uint64_t _next_trim
    cdef public object live

    @cython.locals(slot=OutSlot, needed=Py_ssize_t, is_fit=bint)
    cpdef OutSlot choose(self, Py_ssize_t nbytes, uint64_t seen, leased, in_flight)


cdef bint _is_free(OutSlot slot, uint64_t seen, leased, in_flight) except -1


@cython.final
cdef class InSlot:
    cdef public object memory, size, mapping, lease
    cdef public CEnvelope envelope


@cython.final
cdef class Inbox:
    cdef object _hooks, _share, _subject
    cdef list _slots
    cdef dict _leases

    cpdef InSlot slot(self, Py_ssize_t index)
    cpdef bint has_leases(self) except -1
    cpdef leased(self)
