# Numbers in shared memory. The twin of words.py.

@cython.final
cdef class Words:
    """With no GIL, the critical sections make `add` one step, and keep the memory from going."""

    def __cinit__(self, view):
        self.move_to(view)

    def move_to(self, view):
        cdef ArrayFields* fields = bytes_of(view)
        if fields.shape[0] % 8 or not fields.flags & WRITEABLE:
            raise ValueError("The buffer does not hold whole words that can be written.")
        with cython.critical_section(self):
            self._words, self._count = <double*>fields.data, fields.shape[0] // 8
            self.view = view

    cpdef double get(self, Py_ssize_t index) except? -1:
        with cython.critical_section(self):
            return self._place(index)[0]

    cpdef put(self, Py_ssize_t index, double value):
        with cython.critical_section(self):
            self._place(index)[0] = value

    cpdef add(self, Py_ssize_t index, double amount):
        cdef double* place
        with cython.critical_section(self):
            place = self._place(index)
            place[0] += amount

    cpdef double total(self, Py_ssize_t start, Py_ssize_t stop) except? -1:
        cdef double found = 0
        cdef Py_ssize_t index
        with cython.critical_section(self):
            for index in range(start, min(stop, self._count)):
                found += self._place(index)[0]
        return found

    cdef inline double* _place(self, Py_ssize_t index) except NULL:
        if not 0 <= index < self._count:
            raise IndexError("There is no such word.")
        return self._words + index
