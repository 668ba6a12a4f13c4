# The types with which the build compiles the module of the same name.

cimport cython
from libc.stdint cimport uint64_t

from hal._native.core cimport Envelope as CEnvelope
from hal._native.core cimport Packed as CPacked
from hal.ipc.server.replies cimport Job, Replier
from hal.ipc.wire.link cimport Link
from hal.ipc.wire.slots cimport OutSlot

cdef int COUNT_MASK, NUDGE_IF_READ, NUDGE_IF_TAKEN, PART, RESULT, _ITEMS_PER_MARK
cdef double _BURST_SECONDS
cdef list _TAGS


@cython.final
cdef class Stream:
    cdef Outlet _outlet
    cdef readonly Job job
    cdef public object wake, source
    cdef public bint is_paused, is_held, is_over
    cdef object _marks
    cdef Py_ssize_t _most_marks, _items, _nbytes

    @cython.locals(now=double, end=double, has_ended=bint)
    cpdef run(self)

    @cython.locals(job=Job)
    cdef bint _step(self) except -1

    cpdef bint must_stop(self) except -1
    cpdef offer(self, item)
    cpdef double rest(self) except? -1
    cpdef bint pause(self) except -1

    @cython.locals(envelope=CEnvelope)
    cpdef bint may_go(self) except -1

    @cython.locals(mark_bytes=Py_ssize_t)
    cpdef int note_item(self, Py_ssize_t nbytes) except -1


@cython.final
cdef class Outlet:
    cdef Replier _replier
    cdef readonly Py_ssize_t mark_bytes
    cdef readonly dict streams
    cdef object _held, _unread
    cdef Py_ssize_t _most_unread, _unmarked

    @cython.locals(job=Job)
    cpdef post(self, Stream stream)

    @cython.locals(stream=Stream, woken=list, unwanted=list)
    cpdef look(self, bint closes_here)

    @cython.locals(stream=Stream)
    cdef _sort(self, bint closes_here, list woken, list unwanted)

    @cython.locals(stream=Stream)
    cdef _send_held(self)

    @cython.locals(seen=uint64_t)
    cdef bint _has_room(self) except -1

    @cython.locals(job=Job, flags=int)
    cdef _send(self, Stream stream)

    @cython.locals(link=Link, packed=CPacked, slot=OutSlot)
    cdef _send_part(self, Job job, int flags)
