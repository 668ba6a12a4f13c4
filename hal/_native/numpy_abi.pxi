# The little that we use of NumPy 2's binary interface, which NumPy keeps fixed for all of 2.x.
# It is declared here, and not taken from NumPy's headers, so that the build needs no NumPy.

cdef struct Descr:
    PyObject head
    void* scalar_type
    char kind
    char character
    char byte_order
    char former_flags
    int number
    uint64_t flags
    Py_ssize_t itemsize

cdef struct ArrayFields:
    PyObject head
    char* data
    int ndim
    Py_ssize_t* shape
    Py_ssize_t* strides
    PyObject* base
    Descr* descr
    int flags

cdef enum:
    C_CONTIGUOUS = 0x1
    WRITEABLE = 0x400
    # Of a dtype: its items are objects or other pointers.
    HOLDS_OBJECTS = 0x1
    HOLDS_POINTERS = HOLDS_OBJECTS | 0x4
    # The type number of dtypes with fields, and of raw bytes.
    STRUCTURE = 20
    ABI_VERSION = 0x02000000

ctypedef unsigned int (*AbiVersion)() noexcept
# These two take over a reference: to the dtype, and to the base.
ctypedef object (*NewFromDescr)(
    object, PyObject*, int, const Py_ssize_t*, const Py_ssize_t*, void*, int, PyObject*
)
ctypedef int (*SetBaseObject)(object, PyObject*) except -1

cdef void** _functions = <void**>PyCapsule_GetPointer(_ARRAY_API, NULL)
if (<AbiVersion>_functions[0])() != ABI_VERSION:
    raise ImportError(f"it was written for NumPy 2, and this is NumPy {np.__version__}")
cdef NewFromDescr _new_from_descr = <NewFromDescr>_functions[94]
cdef SetBaseObject _set_base_object = <SetBaseObject>_functions[282]

cdef object ndarray = np.ndarray
cdef object dtype_class = np.dtype


cdef inline bint is_array(object item) noexcept:
    return <PyObject*>Py_TYPE(item) == <PyObject*>ndarray


cdef inline ArrayFields* fields_of(object array) except NULL:
    if not is_array(array):
        raise TypeError(f"A plain NumPy array is needed, not a {type(array).__name__}.")
    return <ArrayFields*>array


cdef inline Descr* descr_of(object dtype) except NULL:
    """Only a dtype that any bytes may be read as."""
    if not PyObject_TypeCheck(dtype, <PyTypeObject*>dtype_class):
        raise TypeError(f"A dtype is needed, not a {type(dtype).__name__}.")
    if (<Descr*>dtype).flags & HOLDS_POINTERS:
        raise TypeError(f"Bytes cannot be read as {dtype}.")
    return <Descr*>dtype


cdef inline ArrayFields* bytes_of(object buffer) except NULL:
    cdef ArrayFields* fields = fields_of(buffer)
    if fields.ndim != 1 or fields.descr.itemsize != 1 or not fields.flags & C_CONTIGUOUS:
        raise TypeError("A flat array of bytes is needed.")
    return fields


cdef inline Py_ssize_t nbytes_of(ArrayFields* array) noexcept nogil:
    cdef Py_ssize_t nbytes = array.descr.itemsize
    cdef int axis
    for axis in range(array.ndim):
        nbytes *= array.shape[axis]
    return nbytes


cdef object new_array(object dtype, int ndim, const Py_ssize_t* shape):
    if (<Descr*>dtype).itemsize == 0:  # NumPy's C function would widen an empty string
        return ndarray([shape[axis] for axis in range(ndim)], dtype)
    Py_INCREF(dtype)
    return _new_from_descr(ndarray, <PyObject*>dtype, ndim, shape, NULL, NULL, 0, NULL)


cdef object new_view(object dtype, int ndim, const Py_ssize_t* shape, object buffer, Py_ssize_t at):
    """The caller has checked that it lies in the buffer."""
    cdef ArrayFields* base = <ArrayFields*>buffer
    if (<Descr*>dtype).itemsize == 0:
        return ndarray([shape[axis] for axis in range(ndim)], dtype, buffer, at)
    Py_INCREF(dtype)
    view = _new_from_descr(
        ndarray, <PyObject*>dtype, ndim, shape, NULL, base.data + at, base.flags & WRITEABLE, NULL
    )
    Py_INCREF(buffer)
    _set_base_object(view, <PyObject*>buffer)
    return view
