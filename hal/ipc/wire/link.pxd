# The types with which the build compiles the module of the same name.

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from hal._native.core cimport Envelope as CEnvelope
from hal._native.core cimport Packed as CPacked
from hal._native.core cimport Signal as CSignal
from hal.ipc.wire.slots cimport Inbox, InSlot, Outbox, OutSlot

cdef int CALL_ON, FAILED, PART, TRACE, WITHDRAWN, HAS_PARCEL, HAS_SLOT_DESCRIPTOR, VERSION
cdef int ENVELOPE_BYTES, SPARE_SIGNALS


@cython.final
@cython.freelist(4)
cdef class Received:
    cdef public int kind
    cdef public object number, name, tree, give_back
    cdef public CEnvelope envelope
    cdef public double since
    cdef public bint is_part


cdef class Link:
    cdef object _hooks, _peer, _ledger, _news, _leaving, _open_parcel, _interpreter
    cdef Outbox _outbox
    cdef Inbox _inbox
    cdef CSignal _told, _heard
    cdef public object channel, goodbye, on_new_slot
    cdef public bint begins_at_once
    cdef public set later_names
    cdef public uint64_t sequence, peer_seen
    cdef bint _is_closed
    cdef bytes _peer_masks
    cdef object _live, _leased, _peer_leased
    cdef uint64_t _seen
    cdef uint32_t _epoch, _peer_epoch, _honoured_epoch

    @cython.locals(slot=OutSlot, seen=uint64_t, end=Py_ssize_t)
    cpdef OutSlot write(self, CPacked packed, references, in_flight)

    @cython.locals(signal=CSignal)
    cpdef send(self, int kind, uint64_t number, bytes name, OutSlot slot)

    @cython.final
    @cython.locals(signal=CSignal)
    cdef CSignal _signal(self, int kind, uint64_t number, bytes name)

    @cython.locals(_=int, data=bytes, signal=CSignal, message=Received)
    cpdef Received receive(self, timeout)

    @cython.final
    cdef bint has_leases(self) except -1

    @cython.final
    cdef _read(self, Received message, InSlot slot, int flags, descriptors)
