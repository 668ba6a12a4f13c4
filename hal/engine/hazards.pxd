# The types with which the build compiles the module of the same name.

cimport cython

cdef dict _NONE
cdef Py_ssize_t _MIN_CREDIT


cdef class Progress:
    cdef public Py_ssize_t finished, sound


cpdef bint have_finished(dict marks) except -1


@cython.final
@cython.freelist(64)
cdef class _Node:
    cdef readonly Py_ssize_t start, stop, height
    cdef readonly _Node left, right
    cdef readonly dict writers, users, readers


cdef class History:
    cdef readonly Py_ssize_t nbytes
    cdef readonly _Node _root
    cdef Py_ssize_t _credit

    cpdef dict conflicts(self, Py_ssize_t start, Py_ssize_t stop, bint writing)

    @cython.locals(root=_Node)
    cpdef note(self, Py_ssize_t start, Py_ssize_t stop, dict mark, bint writing)

    @cython.locals(run=_Node, last=_Node)
    cdef _compact(self)


@cython.locals(node=_Node)
cdef _Node _leaf(Py_ssize_t start, Py_ssize_t stop, dict writers, dict users)
cdef _Node _parent(_Node left, _Node right)
cdef _Node _read(_Node node, dict readers)
cdef _Node _left(_Node node)
cdef _Node _right(_Node node)
cdef dict _conflicts(_Node node, Py_ssize_t start, Py_ssize_t stop, bint writing)
cdef _Node _noted(_Node node, Py_ssize_t start, Py_ssize_t stop, dict mark, bint writing)
cdef _Node _joined(_Node left, _Node right)
cdef list _leaves(_Node node, Py_ssize_t start, Py_ssize_t stop, list found)
cdef _Node _built(list runs, Py_ssize_t first, Py_ssize_t last)
cdef dict _merged(dict first, dict second, bint are_writers)
cdef bint _covers(dict marks, dict others, bint are_writers) except -1

@cython.locals(marks=dict)
cdef dict _union(dict first, dict second, bint are_writers)
cdef bint _matters(Progress progress, Py_ssize_t command, bint is_writer) except -1
