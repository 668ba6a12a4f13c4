# The types with which the build compiles the module of the same name.

cimport cython

from hal.ipc.server.replies cimport Job


@cython.final
cdef class Batch:
    cdef readonly object method
    cdef readonly double due
    cdef Py_ssize_t _row, _max_size
    cdef list _members, _jobs

    @cython.locals(count=Py_ssize_t)
    cpdef bint add(self, Job job, values) except -1

    @cython.locals(job=Job, now=double)
    cpdef list begin(self)

    @cython.locals(job=Job)
    cpdef take(self, results)

    @cython.locals(job=Job)
    cpdef reply_if_heard(self)


cdef bint _is_wanted(Job job) except -1
