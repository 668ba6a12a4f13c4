# A lock for the call path. Its twin is threading.RLock, which takes five times as long.

@cython.final
cdef class Lock:
    """The interpreter's lock makes each step atomic, so a real lock is needed only for waiting.

    A free-threaded build has no such lock, and uses the twin. So does 3.14: see `hal._locks`.
    """

    cdef unsigned long _owner
    cdef Py_ssize_t _depth, _waiting
    cdef object _real
    # Is the real lock held for the owner?
    cdef bint _is_really_held

    def __cinit__(self):
        self._real = threading.Lock()

    def __enter__(self):
        self.acquire(True)

    def __exit__(self, kind, error, traceback):
        self.release()

    cpdef bint acquire(self, bint blocking=True) except -1:
        if (self._depth or self._waiting) and not self._is_owned():
            if not blocking:
                return False
            if self._depth and not self._is_really_held:
                self._is_really_held = self._real.acquire(False)
            self._waiting += 1
            try:
                self._is_really_held = self._real.acquire()
            finally:
                self._waiting -= 1
        self._owner = PyThread_get_thread_ident()
        self._depth += 1
        return True

    cpdef release(self):
        if not self._is_owned():
            raise RuntimeError("cannot release un-acquired lock")
        self._depth -= 1
        if self._is_really_held and not self._depth:
            self._is_really_held = False
            self._real.release()

    cpdef bint _is_owned(self) noexcept:
        return self._depth and self._owner == PyThread_get_thread_ident()
