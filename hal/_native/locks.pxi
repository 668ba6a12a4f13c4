# A lock for the call path. Its twin is threading.RLock, which takes five times as long.

@cython.final
cdef class Lock:
    """The interpreter's lock makes each step atomic, so only a thread that must wait does more."""

    cdef unsigned long _owner
    cdef Py_ssize_t _depth, _waiting
    # It holds at most one item, which tells a waiter to look again.
    cdef object _releases

    def __cinit__(self):
        self._releases = SimpleQueue()

    def __enter__(self):
        self.acquire(True)

    def __exit__(self, kind, error, traceback):
        self.release()

    cpdef bint acquire(self, bint blocking=True) except -1:
        cdef unsigned long thread = PyThread_get_thread_ident()
        while self._depth and self._owner != thread:
            if not blocking:
                return False
            self._waiting += 1
            try:
                self._releases.get()
            finally:
                self._waiting -= 1
        self._owner = thread
        self._depth += 1
        return True

    cpdef release(self):
        if not self._is_owned():
            raise RuntimeError("cannot release un-acquired lock")
        self._depth -= 1
        if self._waiting and not self._depth and self._releases.empty():
            self._releases.put(None)

    cpdef bint _is_owned(self) noexcept:
        return self._depth and self._owner == PyThread_get_thread_ident()
