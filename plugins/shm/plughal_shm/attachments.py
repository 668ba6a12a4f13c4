"""A reader's mapping of a bundle, and passing that to another process."""

import mmap
import os
import resource
import stat
import weakref

import numpy as np

from hal.errors import CorruptDataError
from hal.plugin import Bytes, Descriptor
from plughal_shm import locks, system
from plughal_shm.folder import BUNDLE_SUFFIX
from plughal_shm.holds import let_go

#: A mapping cannot be turned back into a descriptor, and the bundle may lose its name. So one is
#: kept for a bundle that would be slow to copy, as long as that takes a small part of the limit.
_KEPT_FROM_BYTES = 1 << 20
_PART_OF_THE_LIMIT = 8
_keeping: "weakref.WeakSet[Attachment]" = weakref.WeakSet()
#: After it, no finalizer runs, though replies that refer to bundles may still arrive.
_until_exit = weakref.finalize(_keeping, int)


class Attachment(system.Mapping):
    def __init__(
        self, path: str, file: bytes, locked: int, status: os.stat_result, private: bool
    ) -> None:
        self._path, self.status = b"%s/%s" % (os.fsencode(path), file), status
        protection = system.READ_WRITE if private else mmap.PROT_READ
        flags = mmap.MAP_PRIVATE | system.MAP_NORESERVE if private else mmap.MAP_SHARED
        # The data is mapped apart from the lock, so that at exit the reader can let go, and remove
        # the bundle if it is the last, while its arrays are still safe to use.
        data = Descriptor(os.open(f"/proc/self/fd/{locked}", os.O_RDONLY))
        locks.try_lock(data.fileno(), locks.MAPPER)
        super().__init__(data.fileno(), self.status.st_size, protection, flags)
        pin = locks.pin(locked, inheritable=True)
        if _until_exit.alive:
            weakref.finalize(self, let_go, pin, path, file, status)
        else:
            let_go(pin, path, file, status)
        self._kept = None
        if not private and self.status.st_size >= _KEPT_FROM_BYTES and len(_keeping) < _most_kept():
            self._kept = data
            _keeping.add(self)

    def reopen(self) -> Descriptor | None:
        if self._kept is not None:
            return Descriptor(os.dup(self._kept.fileno()))
        try:
            found = Descriptor(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
        except OSError:
            return None
        if not os.path.samestat(os.fstat(found.fileno()), self.status):
            return None
        locks.try_lock(found.fileno(), locks.MAPPER)  # since this mapping may go before it arrives
        return found


def _most_kept() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _PART_OF_THE_LIMIT


def attach(path: str, file: bytes, locked: int, status: os.stat_result, private: bool) -> Bytes:
    if not status.st_size:
        return np.empty(0, np.uint8)
    return Attachment(path, file, locked, status, private).array()


def follow(descriptor: int) -> Bytes:
    """Become a reader of the bundle that another process has opened."""
    link = f"/proc/self/fd/{descriptor}"
    path, file = os.path.split(os.readlink(link.encode()).removesuffix(b" (deleted)"))
    status = os.fstat(descriptor)
    is_bundle = file.endswith(BUNDLE_SUFFIX)
    if not (is_bundle and stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()):
        raise CorruptDataError("The descriptor that arrived is not one of this user's bundles.")
    with Descriptor(os.open(link, os.O_RDONLY)) as own:
        locks.try_lock(own, locks.READER)  # if it is being collected, the memory is still good
        return attach(os.fsdecode(path), file, own, status, private=False)
