# The types with which the build compiles the module of the same name.

cimport cython

from hal.ipc.server.agenda cimport Agenda
from hal.ipc.server.replies cimport Job, Replier
from hal.ipc.server.streams cimport Outlet, Stream
from hal.ipc.wire.gauge cimport Gauge
from hal.ipc.wire.link cimport Link, Received

cdef object _GET, _PROBE
cdef int CALL, CALL_ON, NUDGE, PING, SPARE_SIGNALS, WITHDRAWN


cdef class Session:
    cdef public object link, target
    cdef readonly Replier replier
    cdef readonly Outlet outlet
    cdef Link _wire
    cdef Agenda _agenda
    cdef object _resolver
    cdef bint _is_inline, _takes_calls
    cdef readonly Py_ssize_t window
    cdef Py_ssize_t _widest

    @cython.locals(window=Py_ssize_t)
    cpdef widen(self, Py_ssize_t running)

    @cython.final
    @cython.locals(request=Received, may_gather=bint)
    cdef bint _work(self, Job job, bint is_reader) except -1

    @cython.final
    @cython.locals(request=Received, gauge=Gauge)
    cdef bint _run(self, Job job, bint is_reader) except -1

    @cython.final
    @cython.locals(stream=Stream, is_paused=bint)
    cdef bint _take(self, Job job, bint is_reader, result) except -1

    @cython.final
    @cython.locals(waiting=Py_ssize_t)
    cdef bint _is_flooded(self) except -1

    @cython.locals(request=Received, replier=Replier, job=Job)
    cpdef bint serve(self, timeout) except -1
