# The types with which the build compiles the module of the same name.

cimport cython

from hal.ipc.server.batches cimport Batch
from hal.ipc.server.replies cimport Job

cdef double inf, NAP_SECONDS, _READING_SECONDS


@cython.final
cdef class Agenda:
    cdef readonly Py_ssize_t threads
    cdef object _on_exit, _ready, _queue, _lock, _loop
    cdef list _helpers
    cdef dict _open, _waiting
    cdef double _due
    cdef bint _was_slow, _has_filled
    cdef public long long ungathered

    @cython.locals(batch=Batch, is_full=bint)
    cpdef gather(self, Job job, method, values, Py_ssize_t row)

    @cython.locals(has_taken=bint, is_alone=bint, is_due=bint, start=double)
    cpdef turn(self, take)
