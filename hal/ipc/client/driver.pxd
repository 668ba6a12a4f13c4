# The types with which the build compiles the module of the same name.

cimport cython

from hal._native.core cimport Packed as CPacked
from hal._native.core cimport Packer as CPacker
from hal.ipc.client.state cimport Call, Calls
from hal.ipc.wire.link cimport Link, Received
from hal.ipc.wire.slots cimport OutSlot

cdef double inf
cdef int CALL, CALL_ON, PING, PONG, RESULT, WELCOME


@cython.final
cdef class Driver:
    cdef public double timeout
    cdef public Calls calls
    cdef public object completer, owner, refusal, fault, wake
    cdef object _lock, _known
    cdef readonly bint allow_pickle
    cdef CPacker _packer
    cdef Link _link
    cdef unsigned long _reader
    cdef double _since
    cdef bint _is_shared, _is_asleep, _insists, _is_lively

    @cython.locals(call=Call, reply=Received)
    cpdef call(self, method, tuple args, dict kwargs, handle=*)

    @cython.locals(call=Call)
    cpdef submit(self, method, tuple args, dict kwargs, handle=*)

    @cython.locals(call=Call)
    cpdef Call post(self, method, tuple args, notify, bint is_watched)

    cpdef bint is_reentered(self) except -1

    @cython.locals(packed=CPacked)
    cdef Call _request(self, method, tuple args, dict kwargs, handle)
    cdef _leave(self, Call call, bint is_watched)
    cdef _start(self, Call call)

    @cython.locals(slot=OutSlot)
    cdef _send(self, Link link, Call call)

    cpdef hurry(self, Call call, double seconds)

    @cython.locals(thread=cython.ulong)
    cdef _read_for(self, Call call, double seconds)

    @cython.locals(deadline=double, is_idle=bint)
    cdef _read_until(self, Call call, double seconds)

    cdef bint _callers_may_read(self) except -1
    cdef _end_turn(self)

    @cython.locals(link=Link, reply=Received)
    cpdef bint read(self, double seconds) except -1

    @cython.locals(call=Call)
    cdef _take_reply(self, Received reply)

    cdef _send_queued(self, Link link)

    @cython.locals(call=Call)
    cdef _fill_window(self, Link link)

    cdef _deliver(self)
    cdef _deliver_one(self, Call call)
