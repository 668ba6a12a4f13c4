# The types with which the build compiles the module of the same name.

cimport cython
from libc.stdint cimport uint32_t

from hal.ipc.client.state cimport Call, Calls, Inflow
from hal.ipc.wire.gauge cimport Gauge
from hal.ipc.wire.link cimport Link, Received
from hal.ipc.wire.slots cimport OutSlot

cdef double inf
cdef int COUNT_MASK, FAILED, NUDGE, NUDGE_IF_READ, PING, PONG, WELCOME
cdef Py_ssize_t FINISHED, HAS_FAILED, IS_ENDING, IS_READY, TICKING


@cython.final
cdef class Driver:
    cdef public object lock, board, completer, known, refusal, fault, wake
    cdef public Calls calls
    cdef public Link link
    cdef readonly Gauge gauge
    cdef public unsigned long reader
    cdef public double slice, heard_at, lagged_at
    cdef public bint is_asleep, insists, is_next, is_lively, is_inherited
    cdef uint32_t _badge
    cdef Call _nudge
    cdef bint _is_limited, _owes_nudge

    @cython.locals(gauge=Gauge, is_lagging=bint)
    cpdef double cost(self) except? -1

    cpdef bint enter(self, Call call, bint is_exempt) except -1
    cpdef publish(self)

    @cython.locals(slot=OutSlot)
    cdef _send(self, Link link, Call call)

    @cython.locals(link=Link, aside=Call)
    cpdef bint send_aside(self, int kind) except -1

    cpdef nudge(self)
    cpdef bint is_reentered(self) except -1

    @cython.locals(thread=cython.ulong)
    cpdef read_for(self, Call call, double seconds)

    cpdef read_all(self)

    @cython.locals(deadline=double, inflow=Inflow, has_read=bint)
    cdef _read_until(self, Call call, double seconds)

    cpdef bint callers_may_read(self) except -1
    cdef _end_turn(self)
    cpdef bint needs_rousing(self) except -1

    @cython.locals(link=Link, reply=Received)
    cpdef bint read(self, double seconds) except -1

    @cython.locals(call=Call, calls=Calls)
    cpdef take_reply(self, Received reply)

    @cython.locals(call=Call, is_first=bint)
    cdef _take_part(self, Received part)

    @cython.locals(count=Py_ssize_t, is_counted=bint)
    cdef _check_count(self, Call call, Received message)

    @cython.locals(link=Link)
    cpdef send_queued(self)

    @cython.locals(call=Call)
    cdef _fill_window(self, Link link)

    cpdef deliver(self)

    @cython.locals(inflow=Inflow, count=Py_ssize_t)
    cpdef deliver_one(self, Call call)


cdef bint _is_pending(Call call, Inflow inflow) except -1
