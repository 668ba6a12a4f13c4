# Finding, viewing and copying arrays' memory. The twin of arrays.py.

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)

cdef extern from "<sched.h>" nogil:
    ctypedef struct cpu_set_t:
        pass
    int sched_getaffinity(int, size_t, cpu_set_t*)
    int CPU_COUNT(cpu_set_t*)

cdef extern from * nogil:
    int __ATOMIC_RELAXED
    Py_ssize_t __atomic_fetch_add(Py_ssize_t*, Py_ssize_t, int)

cdef extern from * nogil:
    """
    #ifdef __SSE2__
    #include <emmintrin.h>
    #define STORE_PAST_CACHE(to, from) _mm_stream_si128((void*)(to), _mm_loadu_si128((void*)(from)))
    #define FENCE_STORES() _mm_sfence()
    #else
    #define STORE_PAST_CACHE(to, from) memcpy(to, from, 16)
    #define FENCE_STORES()
    #endif
    """
    # Of 16 bytes, to an address that is a multiple of that.
    void STORE_PAST_CACHE(char* target, const char* source)
    void FENCE_STORES()

cdef enum:
    LINE_BYTES = 64
    # A shorter copy keeps the interpreter's lock, which may take longer than that to get back.
    UNLOCKED_BYTES = 256 << 10
    # One core cannot reach the speed of memory. Below this, starting threads costs more.
    PARALLEL_BYTES = 4 << 20
    MOST_THREADS = 4
    SHARES_PER_THREAD = 4

# A copy into contiguous memory. The source is runs of `run` bytes, at the given strides.
cdef struct Gather:
    char* target
    const char* source
    Py_ssize_t nbytes
    Py_ssize_t run
    int ndim
    Py_ssize_t shape[64]
    Py_ssize_t strides[64]
    # Threads take a share of the target at a time.
    Py_ssize_t share
    Py_ssize_t taken
    bint bypasses_cache


def address_of(array):
    return <size_t>fields_of(array).data


def views_of(runs, buffer):
    cdef Py_ssize_t room = bytes_of(buffer).shape[0], count, start, step, size, index
    cdef Py_ssize_t[64] sizes
    cdef int ndim, axis
    cdef list views = []
    for (dtype, shape), count, start, _, step in runs:
        ndim = min(len(shape), 65)
        if ndim > 64 or dtype.subdtype is not None:
            raise ValueError("no array has such a shape")
        for axis in range(ndim):
            sizes[axis] = shape[axis]
        size = checked_nbytes(descr_of(dtype), ndim, sizes)
        for index in range(count):
            if not (0 <= step <= PY_SSIZE_T_MAX - room and 0 <= start <= room - size):
                raise TypeError("buffer is too small for requested array")
            views.append(new_view(dtype, ndim, sizes, buffer, start))
            start += step
    return views


def copy_array(target, source, bint bypass_cache=False):
    cdef ArrayFields* to = <ArrayFields*>target
    cdef ArrayFields* fields = <ArrayFields*>source
    if not (is_array(target) and is_array(source) and _can_gather(to, fields)):
        target[...] = source
    elif fields.flags & C_CONTIGUOUS:
        copy_bytes(to.data, fields.data, nbytes_of(to), bypass_cache)
    else:
        gather(to.data, fields, nbytes_of(to))


cdef Py_ssize_t checked_nbytes(Descr* descr, int ndim, const Py_ssize_t* shape) except -1:
    """NumPy refuses an absurd size even beside a zero."""
    cdef Py_ssize_t nbytes = descr.itemsize or 1
    cdef bint is_empty = descr.itemsize == 0
    cdef int axis
    for axis in range(ndim):
        if shape[axis] == 0:
            is_empty = True
        elif shape[axis] < 0 or __builtin_mul_overflow(nbytes, shape[axis], &nbytes):
            raise MalformedError("no array has such a shape")
    return 0 if is_empty else nbytes


cdef bint _can_gather(ArrayFields* target, ArrayFields* source) noexcept:
    """Is it a mere move of bytes, into contiguous memory that is apart from the source?"""
    cdef Py_ssize_t low = 0, high = source.descr.itemsize, reach
    cdef int axis
    if target.flags & (C_CONTIGUOUS | WRITEABLE) != C_CONTIGUOUS | WRITEABLE:
        return False
    if target.descr != source.descr or source.descr.flags & HOLDS_POINTERS:
        return False
    # The bytes between a structure's fields may be another view's, and NumPy leaves them alone.
    if target.ndim != source.ndim or source.descr.number == STRUCTURE:
        return False
    for axis in range(source.ndim):
        if target.shape[axis] != source.shape[axis] or source.shape[axis] == 0:
            return False
        reach = (source.shape[axis] - 1) * source.strides[axis]
        low, high = low + min(reach, 0), high + max(reach, 0)
    return source.data + high <= target.data or target.data + nbytes_of(target) <= source.data + low


cdef void gather(char* target, ArrayFields* source, Py_ssize_t nbytes) noexcept:
    """Copy an array's items, in C order."""
    cdef Gather job
    cdef int axis, axes = source.ndim
    if source.flags & C_CONTIGUOUS or nbytes == 0:
        copy_bytes(target, source.data, nbytes)
        return
    job.target, job.source, job.nbytes = target, source.data, nbytes
    job.run, job.ndim, job.bypasses_cache = source.descr.itemsize, 0, False
    while axes and (source.shape[axes - 1] == 1 or source.strides[axes - 1] == job.run):
        axes -= 1
        job.run *= source.shape[axes]
    for axis in range(axes):
        if job.ndim and job.strides[job.ndim - 1] == source.shape[axis] * source.strides[axis]:
            job.shape[job.ndim - 1] *= source.shape[axis]
            job.strides[job.ndim - 1] = source.strides[axis]
        elif source.shape[axis] != 1:
            job.shape[job.ndim], job.strides[job.ndim] = source.shape[axis], source.strides[axis]
            job.ndim += 1
    _run(&job)


cdef inline void copy_bytes(
    char* target, const char* source, Py_ssize_t nbytes, bint bypass_cache=False
) noexcept:
    cdef Gather job
    if nbytes >= UNLOCKED_BYTES:
        job.bypasses_cache = bypass_cache
        job.target, job.source, job.nbytes, job.run, job.ndim = target, source, nbytes, 1, 0
        _run(&job)
    elif nbytes:
        memcpy(target, source, nbytes)


cdef void _run(Gather* job) noexcept:
    if job.nbytes < UNLOCKED_BYTES:
        _gather_part(job, 0, job.nbytes)
        return
    with nogil:
        if job.nbytes < PARALLEL_BYTES:
            _gather_part(job, 0, job.nbytes)
        else:
            _run_on_threads(job)


cdef void _run_on_threads(Gather* job) noexcept nogil:
    cdef pthread_t[MOST_THREADS] helpers
    cdef cpu_set_t cores
    cdef Py_ssize_t threads = min(MOST_THREADS, job.nbytes // (PARALLEL_BYTES // 2))
    cdef int started = 0, index
    if sched_getaffinity(0, sizeof(cores), &cores) == 0:
        threads = min(threads, CPU_COUNT(&cores))
    job.share = (job.nbytes // (threads * SHARES_PER_THREAD) // job.run + 1) * job.run
    job.taken = 0
    # If no more threads are to be had, this one does the rest.
    while started < threads - 1 and pthread_create(&helpers[started], NULL, _take_shares, job) == 0:
        started += 1
    _take_shares(job)
    for index in range(started):
        pthread_join(helpers[index], NULL)


cdef void* _take_shares(void* argument) noexcept nogil:
    cdef Gather* job = <Gather*>argument
    cdef Py_ssize_t start
    while True:
        start = __atomic_fetch_add(&job.taken, job.share, __ATOMIC_RELAXED)
        if start >= job.nbytes:
            return NULL
        _gather_part(job, start, min(start + job.share, job.nbytes))


cdef void _gather_part(Gather* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Fill the target's bytes from `start` to `stop`, which are multiples of the run."""
    cdef Py_ssize_t[64] index
    cdef Py_ssize_t offset = 0, count, rest = start // job.run, left = (stop - start) // job.run
    cdef char* target = job.target + start
    cdef int axis, last = job.ndim - 1
    if job.bypasses_cache:
        _copy_past_cache(target, job.source + start, stop - start)
        return
    if job.ndim == 0:
        memcpy(target, job.source + start, stop - start)
        return
    for axis in range(last, -1, -1):
        index[axis], rest = rest % job.shape[axis], rest // job.shape[axis]
        offset += index[axis] * job.strides[axis]
    while left:
        count = min(job.shape[last] - index[last], left)
        _gather_row(target, job.source + offset, count, job.strides[last], job.run)
        target, left = target + count * job.run, left - count
        offset -= index[last] * job.strides[last]
        index[last] = 0
        for axis in range(last - 1, -1, -1):
            index[axis] += 1
            offset += job.strides[axis]
            if index[axis] < job.shape[axis]:
                break
            offset -= index[axis] * job.strides[axis]
            index[axis] = 0


cdef void _copy_past_cache(char* target, const char* source, Py_ssize_t nbytes) noexcept nogil:
    """An ordinary store first reads the line that it overwrites, which is a third more traffic."""
    cdef Py_ssize_t done = min(<Py_ssize_t>(-<size_t>target % LINE_BYTES), nbytes), part
    memcpy(target, source, done)
    while done + LINE_BYTES <= nbytes:
        for part in range(0, LINE_BYTES, 16):
            STORE_PAST_CACHE(target + done + part, source + done + part)
        done += LINE_BYTES
    FENCE_STORES()
    memcpy(target + done, source + done, nbytes - done)


cdef inline void _gather_row(
    char* target, const char* source, Py_ssize_t count, Py_ssize_t stride, Py_ssize_t run
) noexcept nogil:
    # With a constant size, the C compiler makes a single move of each.
    if run == 1:
        _move_each(target, source, count, stride, 1)
    elif run == 2:
        _move_each(target, source, count, stride, 2)
    elif run == 4:
        _move_each(target, source, count, stride, 4)
    elif run == 8:
        _move_each(target, source, count, stride, 8)
    elif run == 16:
        _move_each(target, source, count, stride, 16)
    else:
        _move_each(target, source, count, stride, run)


cdef inline void _move_each(
    char* target, const char* source, Py_ssize_t count, Py_ssize_t stride, Py_ssize_t run
) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count):
        memcpy(target + index * run, source + index * stride, run)
