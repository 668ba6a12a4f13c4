# The types with which the build compiles the module of the same name.

cimport cython

from hal._native.core cimport Packed as CPacked
from hal._native.core cimport Packer as CPacker
from hal.ipc.client.driver cimport Driver
from hal.ipc.client.state cimport Call, Inflow
from hal.ipc.wire.link cimport Received

cdef double inf
cdef int CALL, CALL_ON, NUDGE_IF_TAKEN, PART, RESULT


@cython.final
cdef class Dispatcher:
    cdef public double timeout
    cdef public object lock, owner, prepare, dropped
    cdef readonly list drivers
    cdef readonly bint is_shared, allow_pickle
    cdef CPacker _packer
    cdef Driver _last
    cdef bint _has_run_limit

    @cython.locals(driver=Driver)
    cpdef bint is_reentered(self) except -1

    @cython.locals(call=Call, driver=Driver, reply=Received)
    cpdef call(self, method, tuple args, dict kwargs, handle=*, double timeout=*)

    cpdef submit(self, method, tuple args, dict kwargs, handle=*, double timeout=*)

    @cython.locals(call=Call)
    cpdef Call post(self, method, tuple args, notify, bint is_watched)

    @cython.locals(best=Driver, driver=Driver, least=double, cost=double)
    cpdef Driver least_busy(self)

    @cython.locals(packed=CPacked, call=Call)
    cdef Call _request(self, method, tuple args, dict kwargs, handle, double timeout)

    cdef _future_of(self, Call call, bint is_exempt)

    @cython.locals(driver=Driver)
    cdef _leave(self, Call call, bint is_watched, bint is_exempt)

    @cython.locals(driver=Driver)
    cdef _make_room(self)

    cdef _start(self, Call call, bint is_exempt)

    @cython.locals(driver=Driver, is_in=bint)
    cdef bint _place(self, Call call, bint is_exempt) except -1

    @cython.locals(driver=Driver)
    cpdef hurry(self, Call call, double seconds)

    @cython.locals(driver=Driver, inflow=Inflow, part=Received)
    cpdef Received poll_part(self, Call call, double seconds)

    @cython.locals(driver=Driver)
    cdef _note_taken(self, Call call, Py_ssize_t count)

    @cython.locals(driver=Driver)
    cpdef watch(self, Call call)
