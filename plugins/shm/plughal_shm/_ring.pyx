"""Messages through shared memory, which a peer that is polling gets with no system call.

Each direction is a ring of cells with one writer and one reader. A cell's stamp is written last,
with release ordering, and says which message it holds. A reader that is about to sleep says so in
the ring's header, and its writer then wakes it through a pipe. `lanes.Pipes` is the plain twin.

The peer can write anything here at any time. No position or size is trusted for finding memory.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport read, write

from hal.errors import ClosedError, CorruptDataError

cdef extern from "Python.h":
    unsigned long PyThread_get_thread_ident()

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    """
    #define hal_load(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define hal_store(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define hal_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
    #if defined(__x86_64__)
    #define hal_relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define hal_relax() __asm__ __volatile__("yield")
    #else
    #define hal_relax()
    #endif
    """
    uint16_t load16 "hal_load"(uint16_t*)
    uint32_t load32 "hal_load"(uint32_t*)
    void store16 "hal_store"(uint16_t*, uint16_t)
    void store32 "hal_store"(uint32_t*, uint32_t)
    void fence "hal_fence"()
    void relax "hal_relax"()

cdef enum:
    CELLS = 256
    MOST_BYTES = 250
    IS_CROWDED = 0x100
    LOOKS_PER_CLOCK = 16

cdef struct Cell:
    # The count of messages up to and including this one, modulo 65,536.
    uint16_t stamp
    uint16_t descriptors
    # The size, and IS_CROWDED.
    uint16_t form
    char data[MOST_BYTES]

# The reader writes these two. They lie apart, since the writer looks at the first for each message.
cdef struct Track:
    # 0 while it is awake, and otherwise a number that differs for each sleep.
    uint32_t nap
    char padding[124]
    uint32_t taken
    char more_padding[124]
    Cell cells[CELLS]

#: The size of the memory for both directions.
NBYTES = 2 * sizeof(Track)


@cython.final
cdef class Ring:
    cdef Py_buffer _memory
    cdef Track* _outgoing
    cdef Track* _incoming
    # Messages written, of those how many the reader was last seen to have taken, and messages read.
    cdef uint32_t _written, _known_taken, _read
    # The number of our last sleep, and of the last from which we woke the other side.
    cdef uint32_t _nap, _rung_nap
    cdef object _writer_number, _reader_number
    cdef public double patience
    cdef public unsigned long long paid
    cdef public bint is_crowded, says_crowded
    cdef public unsigned long long turns
    cdef public unsigned long sender

    def __cinit__(self, memory, bint is_first, writer, reader):
        """The two ends differ in `is_first`. The files are the pipes for waking."""
        PyObject_GetBuffer(memory, &self._memory, PyBUF_WRITABLE)
        if self._memory.len < NBYTES:
            raise CorruptDataError("The other process sent too little memory for a channel.")
        self._outgoing = <Track*>self._memory.buf + is_first
        self._incoming = <Track*>self._memory.buf + (not is_first)
        self._writer_number, self._reader_number = writer.fileno, reader.fileno

    def __dealloc__(self):
        PyBuffer_Release(&self._memory)

    @property
    def capacity(self):
        return CELLS

    def put(self, bytes data not None, uint16_t descriptors):
        cdef Py_ssize_t size = len(data)
        cdef uint32_t nap
        cdef Cell* cell = &self._outgoing.cells[self._written % CELLS]
        if size > MOST_BYTES:
            raise ValueError(f"A message may take {MOST_BYTES} bytes, not {size}.")
        if self._written - self._known_taken >= CELLS:
            self._known_taken = load32(&self._outgoing.taken)
            if self._written - self._known_taken >= CELLS:
                raise ClosedError("The other process has stopped reading.")
        memcpy(cell.data, <const char*>data, size)
        cell.descriptors, cell.form = descriptors, size | IS_CROWDED * self.says_crowded
        self._written += 1
        if self.sender != PyThread_get_thread_ident():
            self.sender = PyThread_get_thread_ident()
            self.turns += 1
        store16(&cell.stamp, self._written)
        # With the fence in `doze`: either the reader sees this message, or we see that it sleeps.
        fence()
        nap = load32(&self._outgoing.nap)
        if nap and nap != self._rung_nap:
            self._rung_nap = nap
            # It cannot block. Letting other threads run would queue them up behind the sender's
            # lock. A pipe that is too full for it will wake the reader all the same.
            <void>write(self._writer_number(), b"!", 1)

    def take(self, double timeout):
        cdef Wanted wanted = self._wanted()
        cdef Cell* cell = &self._incoming.cells[self._read % CELLS]
        cdef uint16_t form, descriptors
        cdef bint yields
        if load16(wanted.place) != wanted.stamp:
            yields = self.is_crowded or self.says_crowded
            if not _spin(&wanted, 1, min(timeout, self.patience), yields):
                return None
            self.paid += 1
            PyErr_CheckSignals()  # while Ctrl-C cannot yet cost the message
        form, descriptors = load16(&cell.form), load16(&cell.descriptors)
        if form & ~IS_CROWDED > MOST_BYTES:
            raise CorruptDataError("The other process sent a message that is too long.")
        data = PyBytes_FromStringAndSize(cell.data, form & ~IS_CROWDED)
        self.is_crowded = form & IS_CROWDED != 0
        self._read += 1
        store32(&self._incoming.taken, self._read)
        return (data, descriptors) if descriptors else (data, ())

    def doze(self):
        cdef Wanted wanted = self._wanted()
        self._nap = (self._nap + 2) | 1
        store32(&self._incoming.nap, self._nap)
        fence()
        return load16(wanted.place) != wanted.stamp

    def wake(self):
        store32(&self._incoming.nap, 0)

    def hush(self):
        cdef char[256] bells
        <void>read(self._reader_number(), bells, sizeof(bells))

    cdef inline Wanted _wanted(self) noexcept:
        return Wanted(&self._incoming.cells[self._read % CELLS].stamp, <uint16_t>(self._read + 1))


def with_messages(list rings not None, double seconds, bint yields):
    """Poll for up to so long, and return the indices of the rings that have a message."""
    cdef tuple held = tuple(rings)  # which another thread cannot free meanwhile
    cdef Py_ssize_t count = len(held), index
    cdef Wanted* wanted = <Wanted*>PyMem_Malloc(count * sizeof(Wanted))
    if wanted == NULL:
        raise MemoryError
    try:
        for index in range(count):
            wanted[index] = (<Ring?>held[index])._wanted()
        if not (_has_come(wanted, count) or _spin(wanted, count, seconds, yields)):
            return []
        return [index for index in range(count) if _has_come(wanted + index, 1)]
    finally:
        PyMem_Free(wanted)


# Where the next message's stamp will be, and what it will be.
cdef struct Wanted:
    uint16_t* place
    uint16_t stamp


cdef inline bint _has_come(Wanted* wanted, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count):
        if load16(wanted[index].place) == wanted[index].stamp:
            return True
    return False


cdef bint _spin(Wanted* wanted, Py_ssize_t count, double seconds, bint yields) noexcept:
    """False if the time ran out, even if that was because a yield took so long."""
    cdef double end
    cdef int look
    if not seconds > 0:
        return False
    with nogil:
        end = _now() + seconds
        while _now() < end:
            for look in range(LOOKS_PER_CLOCK):
                if _has_come(wanted, count):
                    return True
                if yields:
                    sched_yield()
                    break
                relax()
    return False


cdef inline double _now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec
