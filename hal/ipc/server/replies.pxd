# The types with which the build compiles the module of the same name.

cimport cython

from hal._native.core cimport Envelope as CEnvelope
from hal._native.core cimport Packed as CPacked
from hal._native.core cimport Packer as CPacker
from hal.ipc.wire.gauge cimport Gauge
from hal.ipc.wire.link cimport Link, Received
from hal.ipc.wire.slots cimport OutSlot

cdef int ERROR, FAILED, RESULT, WITHDRAWN
cdef Py_ssize_t OTHER, RUNNING, STREAMS, UNCOUNTED


@cython.final
cdef class Replier:
    cdef readonly Link link
    cdef readonly object lock
    cdef readonly dict unanswered
    cdef readonly bint allow_pickle, stops_on_ctrl_c
    cdef public CPacker packer
    cdef public bint is_closed
    cdef public object board
    cdef public Gauge gauge
    cdef bint _has_died
    cdef double _next_look


@cython.final
@cython.freelist(4)
cdef class Job:
    cdef readonly Replier replier
    cdef readonly Received request
    cdef readonly CEnvelope envelope
    cdef public CPacked packed
    cdef public int kind
    cdef public bytes tag
    cdef public bint is_own
    cdef public Py_ssize_t parts, row
    cdef Gauge _gauge
    cdef public object words
    cdef Py_ssize_t _count, _clock
    cdef double _seconds, _since
    cdef bint _is_cancelled

    @cython.locals(envelope=CEnvelope)
    cpdef bint claim(self) except -1

    cpdef defer(self)
    cpdef reply_if_heard(self)
    cpdef begin(self, Py_ssize_t row, double since)
    cpdef resume(self, double since, bint is_gentle)

    @cython.locals(now=double)
    cpdef double rest(self) except? -1

    @cython.locals(envelope=CEnvelope)
    cpdef bint is_dropped(self) except -1

    @cython.locals(packed=CPacked)
    cpdef take(self, result)

    @cython.locals(request=Received)
    cpdef let_go(self)

    @cython.locals(replier=Replier, request=Received, link=Link, slot=OutSlot, is_reported=bint)
    cpdef reply(self)

    @cython.locals(packed=CPacked)
    cdef OutSlot _write(self)

    @cython.locals(gauge=Gauge, unanswered=dict, is_cut_short=bint)
    cdef _end(self)
