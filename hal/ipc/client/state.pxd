# The types with which the build compiles the module of the same name.

cimport cython

cdef double inf
cdef dict _SEND, _ANSWER


@cython.final
@cython.freelist(4)
cdef class Call:
    cdef public int kind
    cdef public object state, name, references, packed, number, slot, outcome, notify
    cdef public Py_ssize_t nbytes
    cdef public double deadline


@cython.final
cdef class Calls:
    cdef public object queued, certainty
    cdef public dict in_flight, watched, undelivered
    cdef public Py_ssize_t threads
    cdef Py_ssize_t _ahead, _largest
    cdef object _asked

    cpdef bint is_busy(self) except -1

    @cython.locals(call=Call, count=Py_ssize_t, nbytes=Py_ssize_t)
    cpdef bint has_room(self) except -1

    cpdef bint may_send_new(self) except -1
    cpdef Call next_to_send(self)
    cpdef queue(self, Call call)
    cpdef send(self, Call call, number, slot)

    @cython.locals(call=Call)
    cpdef Call answer(self, number, outcome)

    cdef _move_on(self, Call call, state, outcome)
