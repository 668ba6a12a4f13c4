# The types with which the build compiles the module of the same name.

cimport cython

from hal.engine.blocks cimport Span
from hal.engine.queue cimport Queue
from hal.engine.storage cimport View, view_of


cdef class Launchable:
    cdef public object engine
    cdef readonly object value, interface, signature, order
    cdef object pack, max_binding_bytes, size_step
    cdef bint follows_addresses, is_elaborate
    cdef Py_ssize_t alignment, read_count
    cdef list buffers, needs, picks
    cdef readonly tuple max_size


@cython.locals(
    kernel=Launchable, view=View, span=Span, views=list, index=Py_ssize_t, read_count=Py_ssize_t,
    alignment=Py_ssize_t, is_checked=bint, is_plain=bint, is_indirect=bint, written=bint,
    needs_table=bint,
)
cpdef launch(Queue queue, given, size, reads, writes, scalars, groups, shared_bytes)


@cython.locals(view=View, index=Py_ssize_t)
cpdef list views_of(name, tensors)


@cython.locals(kernel=Launchable)
cdef Launchable _kernel_of(given, engine)
cdef bint _are_numbers(scalars) except -1
cdef tuple _as_scalars(given, Launchable kernel)
