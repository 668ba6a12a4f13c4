# The types with which the build compiles the module of the same name.

cimport cython

from hal.engine.hazards cimport Progress


@cython.final
cdef class Timeline(Progress):
    cdef readonly object hooks, handle, failure
    cdef public object captured
    cdef public Py_ssize_t queued, burden, checkpoint
    cdef public bint is_doomed, is_exposed
    cdef readonly dict waiters
    cdef Py_ssize_t _behind_barrier
    cdef object _points, _sources
    cdef dict _awaited, _last_source

    cpdef point_after(self, Py_ssize_t command)
    cpdef barrier(self)
    cpdef follow(self, Timeline other, Py_ssize_t command, bint inherit)
    cpdef sync(self, point, timeout)
    cpdef bint reached(self, Py_ssize_t command) except -1
    cpdef settle(self, Py_ssize_t covered, outcome)
    cpdef advance(self, Py_ssize_t covered)
    cpdef check(self, Py_ssize_t command)
