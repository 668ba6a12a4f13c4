"""Memory that passes between processes: sealed memfds, which go with their last mapping."""

import fcntl
import functools
import mmap
import os
import threading
import weakref

import numpy as np

from hal.errors import CorruptDataError
from hal.plugin import Bytes, Descriptor, Export, Memory, hookimpl
from plughal_shm import system

_SHARED = mmap.MAP_SHARED | system.MAP_POPULATE


class _SharedMemory(system.HostMemory):
    def __init__(self, descriptor: int, nbytes: int, flags: int = _SHARED) -> None:
        mapping = system.Mapping(descriptor, nbytes, system.READ_WRITE, flags)
        super().__init__(mapping.array())
        self.descriptor: Descriptor | None = None


def allocate_shared(nbytes: int, label: bytes = b"plughal") -> _SharedMemory:
    with system.explained("allocate shared memory", nbytes):
        descriptor = system.memfd(label)
        # Reserve now: touching an unbacked page later would be SIGBUS, not an exception.
        os.posix_fallocate(descriptor.fileno(), 0, nbytes)
        fcntl.fcntl(descriptor, system.F_ADD_SEALS, system.SEAL_SHRINK | system.SEAL_GROW)
        memory = _SharedMemory(descriptor.fileno(), nbytes)
    memory.descriptor = descriptor
    return memory


def map_shared(descriptor: int, flags: int = _SHARED) -> Memory:
    """Map what another process has allocated."""
    try:
        seals = fcntl.fcntl(descriptor, system.F_GET_SEALS)
    except OSError:
        seals = 0
    nbytes = (status := os.fstat(descriptor)).st_size
    # Unsealed, it could be cut short under our mapping. Unreserved, we would pay for its pages.
    if not (seals & system.SEAL_SHRINK and 0 < nbytes <= status.st_blocks * 512):
        raise CorruptDataError("The descriptor that arrived is not sealed shared memory.")
    with system.explained("map shared memory", nbytes):
        return _SharedMemory(descriptor, nbytes, flags)


def copy_at_fork(memory: Memory) -> Memory:
    assert memory.view is not None
    _watch(memory.view)
    return memory


def _descriptor_of(export: Export) -> int:
    if export.token != b"memfd" or export.descriptor is None:
        raise CorruptDataError(
            "Shared memory arrived without its descriptor. "
            "If this process has run out of them, raise `ulimit -n`."
        )
    return export.descriptor.fileno()


class ExchangeHooks:
    @hookimpl
    def hal_export(self, memory: _SharedMemory) -> Export:
        descriptor, memory.descriptor = memory.descriptor, None
        return Export(b"memfd", descriptor)

    @hookimpl
    def hal_import(self, export: Export) -> Memory:
        return map_shared(_descriptor_of(export))

    @hookimpl
    def hal_import_private(self, export: Export) -> Memory:
        return map_shared(_descriptor_of(export), mmap.MAP_PRIVATE | system.MAP_NORESERVE)

    @hookimpl
    def hal_lease(self, memory: _SharedMemory, nbytes: int) -> Bytes:
        assert memory.view is not None
        # Through a memoryview, since NumPy would make a plain slice's views skip it as their base.
        return _watch(np.frombuffer(memory.view.data, np.uint8, nbytes))


# A forked child would share leased pages with its parent: it would see the parent's writes, and
# later the next call's data. So it gets a copy, taken before the parent can go on.
_leases: "dict[int, weakref.ref[Bytes]]" = {}
_forking = threading.local()


def _watch(lease: Bytes) -> Bytes:
    _leases[id(lease)] = weakref.ref(lease, functools.partial(_leases.pop, id(lease)))
    return lease


def _copy_leases() -> None:
    _forking.copies = copies = []
    for reference in _leases.copy().values():
        if (lease := reference()) is not None:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            copy = system.Mapping(-1, lease.nbytes, system.READ_WRITE, flags)
            copy.array()[...] = lease
            copies.append((copy, lease))


def _drop_copies() -> None:
    _forking.copies = []


def _adopt_copies() -> None:
    for copy, lease in _forking.copies:
        copy.move_to(lease.ctypes.data)
    _leases.clear()
    _drop_copies()


os.register_at_fork(before=_copy_leases, after_in_parent=_drop_copies, after_in_child=_adopt_copies)
