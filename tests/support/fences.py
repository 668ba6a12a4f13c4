"""Memory whose ends cannot be passed unnoticed, and a process that keeps rewriting it.

AddressSanitizer guards each block of the heap, but no mapping, and not the spare byte that ends a
`bytes`.
"""

import contextlib
import ctypes
import mmap
import os
import signal

import numpy as np

from support.processes import fork

_libc = ctypes.CDLL(None)
_HAS_ASAN = hasattr(_libc, "__asan_init")
_GUARD_BYTES = 16 << 20
_PR_SET_PDEATHSIG = 1


def _mark(verb, address, nbytes):
    if _HAS_ASAN:
        function = getattr(_libc, f"__asan_{verb}_memory_region")
        function(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))


@contextlib.contextmanager
def fenced_bytes(data):
    """Have AddressSanitizer, if it is there, report a read of even one byte too many."""
    end = ctypes.cast(data, ctypes.c_void_p).value + len(data)
    spare = len(data) > 1  # shorter ones are shared with the whole interpreter
    _mark("poison", end, spare)
    try:
        yield data
    finally:
        _mark("unpoison", end, spare)


@contextlib.contextmanager
def fenced_memory(nbytes):
    """Bytes shared with forked children. They end where pages begin that nothing may touch."""
    slack = -nbytes % mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, 2 * _GUARD_BYTES + slack + nbytes), np.uint8)
    for guard in (whole[:_GUARD_BYTES], whole[-_GUARD_BYTES:]):
        place = ctypes.c_void_p(guard.ctypes.data)
        assert _libc.mprotect(place, ctypes.c_size_t(_GUARD_BYTES), 0) == 0
    _mark("poison", whole.ctypes.data + _GUARD_BYTES, slack)
    try:
        yield whole[_GUARD_BYTES + slack : -_GUARD_BYTES]
    finally:
        _mark("unpoison", whole.ctypes.data + _GUARD_BYTES, slack)


@contextlib.contextmanager
def meddler(step):
    """Repeat `step` in a child for as long as the block lasts, from before it begins."""

    def repeat():
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        step()
        os.write(writer, b"!")
        while os.getppid() == parent:
            step()

    parent, (reader, writer) = os.getpid(), os.pipe()
    pid = fork(repeat)
    try:
        os.close(writer)
        assert os.read(reader, 1)
        yield
    finally:
        os.close(reader)
        os.kill(pid, signal.SIGKILL)
        _, status = os.waitpid(pid, 0)
    assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL, "the meddler stopped early"
