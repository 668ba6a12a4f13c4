# The types with which the build compiles the module of the same name.

cimport cython

from hal._native.core cimport Packed as CPacked
from hal._native.core cimport Packer as CPacker
from hal.ipc.wire.link cimport Link, Received
from hal.ipc.wire.slots cimport OutSlot

cdef object _GET
cdef int CALL, CALL_ON, PING, RESULT, WITHDRAWN


cdef class Session:
    cdef public object link, target, lock
    cdef public set unanswered
    cdef public bint is_closed
    cdef Link _wire
    cdef object _resolver
    cdef public CPacker packer
    cdef bint _stops_on_ctrl_c, _allow_pickle

    @cython.locals(request=Received)
    cpdef Received receive(self, timeout)

    @cython.locals(slot=OutSlot, packed=CPacked, kind=int, is_own=bint, is_reported=bint, is_written=bint)
    cpdef answer(self, Received request)

    @cython.final
    cdef _run(self, Received request)

    @cython.final
    cdef _let_go(self, Received request)
