"""Linux calls that Python lacks, leaves out of some builds, or wraps in a way that we cannot use.

Python's `mmap` keeps a descriptor open for each mapping, and can be closed under its arrays.
"""

import ctypes
import errno
import mmap
import os
import weakref
from typing import Any

import numpy as np

from hal.errors import HalError, OutOfMemoryError
from hal.plugin import Bytes, Descriptor, Memory, blocked_call
from plughal_shm.headroom import format_size

PROT_NONE = 0
#: Its value differs between processors only in the part that is O_DIRECTORY.
O_TMPFILE = 0o20000000 | os.O_DIRECTORY
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
MADV_DONTFORK = 10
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


def _checked(result: int, call: str) -> int:
    if result == -1:
        raise _failure_of(call)  # as a local here, it would keep every caller's frame in a cycle
    return result


def _failure_of(call: str) -> OSError:
    error = OSError(code := ctypes.get_errno(), os.strerror(code))
    vars(error)["system_call"] = call
    return error


def map_pages(descriptor: int, nbytes: int, protection: int, flags: int, offset: int = 0) -> int:
    return _checked(_libc.mmap(0, nbytes, protection, flags, descriptor, offset), "mmap")


def unmap_pages(address: int, nbytes: int) -> None:
    _checked(_libc.munmap(address, nbytes), "munmap")


def _unmap_in(pid: int, address: int, nbytes: int) -> None:
    if pid == os.getpid():
        unmap_pages(address, nbytes)


def advise(address: int, nbytes: int, advice: int) -> bool:
    """Call madvise, and say whether the kernel took the advice."""
    return bool(_libc.madvise(address, nbytes, advice) == 0)


def memfd(label: bytes) -> Descriptor:
    return Descriptor(
        _checked(_libc.memfd_create(label, _MFD_CLOEXEC_ALLOW_SEALING), "memfd_create")
    )


def pidfd(pid: int) -> Descriptor:
    arguments = map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))
    return Descriptor(_checked(_libc.syscall(*arguments), "pidfd_open"))


def eventfd() -> int:
    return _checked(_libc.eventfd(0, os.O_CLOEXEC), "eventfd2")


class Inotify(Descriptor):
    def __init__(self) -> None:
        super().__init__(-1)
        super().__init__(_checked(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK), "inotify"))

    def add(self, path: bytes, events: int) -> int:
        return _checked(_libc.inotify_add_watch(self.fileno(), path, events), "inotify_add_watch")

    def remove(self, number: int) -> None:
        _libc.inotify_rm_watch(self.fileno(), number)  # which fails if the file has gone


class Mapping:
    """Mapped pages, which stay for as long as this object, or any array over them, does."""

    def __init__(
        self, descriptor: int, nbytes: int, protection: int, flags: int, offset: int = 0
    ) -> None:
        self.address = map_pages(descriptor, nbytes, protection, flags, offset)
        self._nbytes = nbytes
        self._unmap: Any = weakref.finalize(self, unmap_pages, self.address, nbytes)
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

    def keep_from_children(self) -> None:
        """A forked child has no such mapping, and so must not unmap what it has at that address."""
        advise(self.address, self._nbytes, MADV_DONTFORK)
        self._unmap.detach()
        self._unmap = weakref.finalize(self, _unmap_in, os.getpid(), self.address, self._nbytes)
        self._unmap.atexit = False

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
        _checked(_libc.mremap(self.address, size, size, _MREMAP_MAYMOVE_FIXED, address), "mremap")
        self._unmap.detach()


class HostMemory(Memory):
    def __init__(self, view: Bytes) -> None:
        super().__init__(view.nbytes, view)
        self.address = view.ctypes.data


class explained:  # noqa: N801 (a generator would take four times as long)
    """A block that turns an OSError into one of ours. `action` completes "Could not ..."."""

    __slots__ = ("_action", "_nbytes")

    def __init__(self, action: str, nbytes: int = 0) -> None:
        self._action, self._nbytes = action, nbytes

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, OSError):
            raise explain(error, self._action, self._nbytes) from error


def explain(error: OSError, action: str, nbytes: int = 0) -> BaseException:
    size = f" ({format_size(nbytes)})" if nbytes else ""
    message = f"Could not {action}{size}: {error}."
    if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT):
        return OutOfMemoryError(
            f"{message} Free some memory; or, if tens of thousands of bundles are open, close "
            "some or raise vm.max_map_count."
        )
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
        message += " Close some files, or raise `ulimit -n`."
    return HalError(message + blocked_call(error))
