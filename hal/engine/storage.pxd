# The types with which the build compiles the module of the same name.

cimport cython

from hal.engine.blocks cimport Block, Span


@cython.final
cdef class Storage:
    cdef object __weakref__
    cdef readonly object engine, kind, stop
    cdef public Block block
    cdef readonly bint freed
    cdef public object linked, pin, loans

    cpdef Span span(self, Py_ssize_t start, Py_ssize_t stop)


cdef class View:
    cdef readonly Storage storage
    cdef readonly object dtype, shape
    cdef public object offset, nbytes, arrangement, strides, sizes
    cdef public bint is_strided

    cpdef Span span(self)
    cpdef Span span_on(self, engine)


cpdef View new_view(engine, dtype, shape, kind)
cpdef View view_of(item)
