# The types with which the build compiles the module of the same name.

cimport cython

from hal._native.core cimport Words as CWords

cdef Py_ssize_t BUCKET_COUNT, BUCKET_OF_A_SECOND, BUCKETS, BUCKETS_PER_DOUBLING, CALLS, CLOCK_WORDS
cdef Py_ssize_t CLOCKS, ERRORS, FINISHED, LEAST, LOADS, MOST, ROW_WORDS, ROWS, RUNNING, STREAMS
cdef Py_ssize_t TICKING, _SPARE_CLOCKS


@cython.final
cdef class Gauge:
    cdef readonly CWords words
    cdef readonly Py_ssize_t base, beats
    cdef Py_ssize_t _seats_used_at, _seat
    cdef dict _rows
    cdef list _free_clocks
    cdef object _lock

    cpdef double get(self, Py_ssize_t word) except? -1
    cpdef put(self, Py_ssize_t word, double value)
    cpdef add(self, Py_ssize_t word, double amount)
    cpdef publish(self, Py_ssize_t count)
    cpdef beat(self)

    @cython.locals(start=Py_ssize_t)
    cpdef double claimed(self) except? -1

    cpdef double load(self) except? -1
    cpdef double waiting(self, double threads) except? -1
    cpdef Py_ssize_t row_of(self, bytes name) except -1

    @cython.locals(clock=Py_ssize_t, at=Py_ssize_t)
    cpdef Py_ssize_t start_clock(self, Py_ssize_t row, double since, bint is_gentle) except -2

    cpdef stop_clock(self, Py_ssize_t clock)

    @cython.locals(at=Py_ssize_t, bucket=Py_ssize_t, doublings=double)
    cpdef count(self, Py_ssize_t row, double seconds, bint is_error)
