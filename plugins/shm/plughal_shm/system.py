"""Linux calls that Python lacks, leaves out of some builds, or wraps in a way that we cannot use.

Python's `mmap` keeps a descriptor open for each mapping, and can be closed under its arrays.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Iterator

import numpy as np

from hal.errors import HalError, OutOfMemoryError
from hal.plugin import Bytes, Descriptor, Memory
from plughal_shm.headroom import format_size

PROT_NONE = 0
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
SEAL_SHRINK, SEAL_GROW = 2, 4
_MFD_CLOEXEC_ALLOW_SEALING = 3
_MREMAP_MAYMOVE_FIXED = 3
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)
_size, _int = ctypes.c_size_t, ctypes.c_int
_libc.mmap.argtypes = [_size, _size, _int, _int, _int, ctypes.c_long]
_libc.mremap.argtypes = [_size, _size, _size, _int, _size]
_libc.munmap.argtypes = [_size, _size]
_libc.madvise.argtypes = [_size, _size, _int]
_libc.mincore.argtypes = [_size, _size, _size]
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def map_pages(descriptor: int, nbytes: int, protection: int, flags: int, offset: int = 0) -> int:
    return _checked(_libc.mmap(0, nbytes, protection, flags, descriptor, offset))


def unmap_pages(address: int, nbytes: int) -> None:
    _checked(_libc.munmap(address, nbytes))


def advise(address: int, nbytes: int, advice: int) -> bool:
    """Call madvise, and say whether the kernel took the advice."""
    return bool(_libc.madvise(address, nbytes, advice) == 0)


def memfd(label: bytes) -> Descriptor:
    return Descriptor(_checked(_libc.memfd_create(label, _MFD_CLOEXEC_ALLOW_SEALING)))


def pidfd(pid: int) -> Descriptor:
    arguments = map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))
    return Descriptor(_checked(_libc.syscall(*arguments)))


class Mapping:
    """Mapped pages, which stay for as long as this object, or any array over them, does."""

    def __init__(
        self, descriptor: int, nbytes: int, protection: int, flags: int, offset: int = 0
    ) -> None:
        self.address = map_pages(descriptor, nbytes, protection, flags, offset)
        self._nbytes = nbytes
        self._unmap = weakref.finalize(self, unmap_pages, self.address, nbytes)
        # Other exit handlers, and daemon threads, may still use the arrays.
        self._unmap.atexit = False
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (self.address, not protection & mmap.PROT_WRITE),
        }

    def array(self) -> Bytes:
        return np.asarray(self)

    def count_untouched(self) -> int:
        """How many of its bytes are on pages that take no memory yet. 0 if there is no telling."""
        pages = np.ones(-(-self._nbytes // mmap.PAGESIZE), np.uint8)
        _libc.mincore(self.address, self._nbytes, pages.ctypes.data)
        return (pages.size - int(np.count_nonzero(pages & 1))) * mmap.PAGESIZE

    def make_private(self, descriptor: int, offset: int) -> None:
        """Map the same part of its file here again, copy-on-write."""
        flags = mmap.MAP_PRIVATE | MAP_NORESERVE
        Mapping(descriptor, self._nbytes, READ_WRITE, flags, offset).move_to(self.address)

    def move_to(self, address: int) -> None:
        """Give these pages away, to take the place of those at `address`."""
        size = self._nbytes
        _checked(_libc.mremap(self.address, size, size, _MREMAP_MAYMOVE_FIXED, address))
        self._unmap.detach()


class HostMemory(Memory):
    def __init__(self, view: Bytes) -> None:
        super().__init__(view.nbytes, view)
        self.address = view.ctypes.data


@contextlib.contextmanager
def explained(action: str, nbytes: int = 0) -> Iterator[None]:
    """Turn an OSError into one of ours. `action` completes "Could not ..."."""
    try:
        yield
    except OSError as error:
        size = f" ({format_size(nbytes)})" if nbytes else ""
        message = f"Could not {action}{size}: {error}."
        if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT):
            raise OutOfMemoryError(
                f"{message} Free some memory; or, if tens of thousands of bundles are open, close "
                "some or raise vm.max_map_count."
            ) from error
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
            message += " Close some files, or raise `ulimit -n`."
        if error.errno == errno.ENOSYS:
            message += " plughal needs Linux 5.3 or later."
        raise HalError(message) from error
