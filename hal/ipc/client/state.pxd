# The types with which the build compiles the module of the same name.

cimport cython

cdef double inf
cdef dict _SEND, _ANSWER, _PART


@cython.final
cdef class Inflow:
    cdef public object parts, ending
    cdef public list wakers
    cdef public Py_ssize_t count

    cpdef bint is_dry(self) except -1


@cython.final
@cython.freelist(4)
cdef class Call:
    cdef public int kind
    cdef public object state, name, references, packed, number, slot, outcome, notify, driver
    cdef public Inflow inflow
    cdef public bint is_pinned
    cdef public Py_ssize_t nbytes
    cdef public double timeout, grace, since
    cdef object __weakref__


@cython.final
cdef class Calls:
    cdef public object queued, certainty
    cdef public dict in_flight, streams, watched, undelivered
    cdef public double due
    cdef dict _asides
    cdef public Py_ssize_t threads, ahead
    cdef Py_ssize_t _least_ahead, _largest
    cdef object _asked

    cpdef bint is_busy(self) except -1
    cpdef Py_ssize_t load(self) except? -1

    @cython.locals(call=Call, count=Py_ssize_t, nbytes=Py_ssize_t)
    cpdef bint has_room(self) except -1

    cpdef bint may_send_new(self) except -1
    cpdef Call next_to_send(self)
    cpdef queue(self, Call call)
    cpdef send(self, Call call, number, slot)

    @cython.locals(call=Call)
    cpdef Call answer(self, number, outcome)

    @cython.locals(call=Call, inflow=Inflow)
    cpdef Call hear_part(self, number, part)

    @cython.locals(inflow=Inflow)
    cdef _move_on(self, Call call, state, outcome)
