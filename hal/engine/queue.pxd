# The types with which the build compiles the module of the same name.

cimport cython

from hal.engine.blocks cimport Span
from hal.engine.timeline cimport Timeline

cdef Py_ssize_t _ROUND_BYTES


@cython.final
cdef class Queue:
    cdef readonly object engine
    cdef readonly Timeline timeline
    cdef public object resource

    @cython.locals(is_simple=bint)
    cpdef submit(self, list reads, list writes, hook, tuple arguments, keeps=*)
    cpdef copy(self, Span source, Span target)
    cpdef pace(self, Py_ssize_t nbytes)


cpdef Queue queue_for(engine, stream)


@cython.locals(span=Span)
cpdef check_writable(list spans)


@cython.locals(span=Span, mark=dict)
cpdef issue(Timeline timeline, list reads, list writes, hook, tuple arguments)


@cython.locals(span=Span, other=Timeline, command=Py_ssize_t)
cpdef order(Timeline timeline, list reads, list writes)
cpdef list inputs_of(hook, list reads, list writes)
cpdef tuple copy_arguments(Span source, Span target)
