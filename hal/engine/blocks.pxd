# The types with which the build compiles the module of the same name.

cimport cython

from hal.engine.hazards cimport History

cdef bint FREE_THREADED


@cython.final
cdef class Block(History):
    cdef readonly object piece, chunk, memory, view
    cdef readonly Py_ssize_t offset
    cdef public object shares, held
    cdef public Py_ssize_t pins
    cdef public bint is_constant
    cdef object _owner

    cpdef Span whole(self)


@cython.final
cdef class Span:
    cdef readonly Block block
    cdef readonly Py_ssize_t start, stop

    cpdef Span part(self, Py_ssize_t start, Py_ssize_t nbytes)
    cpdef dict conflicts(self, bint writing)
    cpdef bint overlaps(self, Span other) except -1
    cpdef bint may_alias(self, Span other) except -1
