# A message in shared memory: its ticket, then its packed tree. The twin of envelopes.py.

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t*, int, unsigned int)
    int sem_trywait(sem_t*)
    int sem_getvalue(sem_t*, int*)

cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void*, int, int)

cdef enum:
    NOTES_AT = 32
    CACHE_LINE = 64
    MOST_PREFETCHED = 8 << 10


@cython.final
cdef class Envelope:
    def __cinit__(self, view):
        cdef ArrayFields* fields = bytes_of(view)
        if fields.shape[0] < ENVELOPE_BYTES or not fields.flags & WRITEABLE:
            raise ValueError("The buffer has no room for a ticket.")
        self.view, self._ticket = view, fields.data
        self._notes = <Notes*>(fields.data + NOTES_AT)

    cpdef put(self, Packed packed):
        packed.write(self.view, ENVELOPE_BYTES)
        memset(self._notes, 0, sizeof(Notes))
        sem_init(<sem_t*>self._ticket, 1, 1)

    cpdef read(self, interpreter, lease, resolve):
        return unpack(self.view, ENVELOPE_BYTES, interpreter, lease, resolve, &self._last_size)

    cpdef bint take_ticket(self) noexcept:
        # The message is in another core's cache, and is likely to be as long as the last one.
        cdef Py_ssize_t at = 0
        while at < self._last_size and at < MOST_PREFETCHED:
            prefetch(<char*>self._ticket + at, 0, 2)
            at += CACHE_LINE
        return sem_trywait(<sem_t*>self._ticket) == 0

    cpdef bint has_ticket(self) noexcept:
        cdef int count = 0
        sem_getvalue(<sem_t*>self._ticket, &count)
        return count > 0

    cpdef note_start(self, double since):
        self._notes.since = since

    cpdef note_badge(self, uint32_t badge):
        self._notes.badge = badge

    def note_giving_up(self):
        self._notes.is_given_up = True

    def note_gentle(self, bint is_gentle):
        self._notes.is_gentle = is_gentle

    def note_taken(self, uint8_t taken):
        self._notes.taken = taken

    @property
    def since(self):
        return self._notes.since

    @property
    def badge(self):
        return self._notes.badge

    @property
    def is_given_up(self):
        return self._notes.is_given_up != 0

    @property
    def is_gentle(self):
        return self._notes.is_gentle != 0

    @property
    def taken(self):
        return self._notes.taken
