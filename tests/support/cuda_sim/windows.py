"""A second mapping of some memory, where kernels find it. It is closed to the host."""

import ctypes
import mmap

_PROT_NONE, _MAP_FIXED, _MAP_NORESERVE, _MREMAP_TO = 0, 0x10, 0x4000, 3
_GUARD_BYTES = 64 << 10


def _function(name):
    function = ctypes.CDLL(None, use_errno=True)[name]
    function.restype = ctypes.c_long

    def call(*arguments):
        if (result := function(*map(ctypes.c_long, arguments))) == -1:
            raise OSError(ctypes.get_errno(), f"{name} failed")
        return result

    return call


_mmap, _mremap, _mprotect = map(_function, ("mmap", "mremap", "mprotect"))


def _reserve(address, nbytes):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE | (address and _MAP_FIXED)
    return _mmap(address, nbytes, _PROT_NONE, flags, -1, 0)


class Window:
    """Its addresses, and those around it, are never used again, so a stale pointer faults."""

    _is_shown = False

    def __init__(self, address, nbytes):
        """The bytes must lie in one shared mapping."""
        self._offset = address % mmap.PAGESIZE
        self.nbytes = self._offset + nbytes + -(self._offset + nbytes) % mmap.PAGESIZE
        self.start = _reserve(0, self.nbytes + 2 * _GUARD_BYTES) + _GUARD_BYTES
        self.address = self.start + self._offset
        self.show(address)

    def show(self, address):
        self._is_shown = True
        _mremap(address - self._offset, 0, self.nbytes, _MREMAP_TO, self.start)
        _mprotect(self.start, self.nbytes, _PROT_NONE)

    def close(self):
        if self._is_shown:
            self._is_shown = False
            _reserve(self.start, self.nbytes)

    __del__ = close
