"""A bundle's file, from its first byte until its publisher lets go."""

import atexit
import contextlib
import errno
import fcntl
import mmap
import os
import stat
import threading
import weakref
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, islice
from operator import attrgetter
from typing import Any

import numpy as np

from hal.errors import HalError, OutOfMemoryError
from hal.plugin import Bytes, Descriptor
from plughal_shm import locks, system
from plughal_shm.folder import Folder, bundle_name
from plughal_shm.headroom import check_headroom, format_size

_IOV_MAX = 1024
_REVIEWED_AT_A_TIME = 4

#: Held while files are open, so that no forked child is born with one, or with its locks.
no_fork = threading.RLock()
_writing: set["Draft"] = set()
_held: OrderedDict[tuple[str, bytes], "Draft"] = OrderedDict()


class Draft:
    def __init__(self, folder: Folder, file: bytes, replace: bool) -> None:
        self._path, self._file, self.nbytes, self._replace = folder.path, file, 0, replace
        #: The parts that are being filled in place, each with its offset.
        self._mappings = weakref.WeakKeyDictionary[system.Mapping, int]()
        self._subject = f"Bundle {bundle_name(file)!r}"
        self._pin: int | None = None
        self._descriptor: Descriptor = folder.create()
        _writing.add(self)
        self.status = os.fstat(self._descriptor.fileno())

    def disown(self) -> None:
        """In a forked child, which does not inherit the pin."""
        self._descriptor.close()
        self._pin = None

    def extend(self, nbytes: int) -> None:
        """Check that there is room, collecting dead bundles if there is not."""
        before, self.nbytes = self.nbytes, nbytes
        try:
            try:
                self._check_room(before)
            except OutOfMemoryError:
                sweep(self._path)
                self._check_room(before)
            os.ftruncate(self._descriptor.fileno(), nbytes)
        except BaseException:
            self.nbytes = before
            raise

    def _check_room(self, before: int) -> None:
        if self.nbytes > (free := self._free_space() + before):
            raise self._no_space(free)
        try:
            fcntl.fcntl(self._descriptor, system.F_GET_SEALS)
        except OSError:
            return  # not a file system in memory
        check_headroom(self._subject, self.nbytes - before)

    def map(self, offset: int, nbytes: int) -> Bytes:
        # Reserve now: touching an unbacked page later would be SIGBUS, not an exception.
        os.posix_fallocate(self._descriptor.fileno(), offset, nbytes)
        skipped = offset % mmap.PAGESIZE
        with self._reopened() as file:
            flags, start = mmap.MAP_SHARED, offset - skipped
            mapping = system.Mapping(file, skipped + nbytes, system.READ_WRITE, flags, start)
        self._mappings[mapping] = start
        return mapping.array()[skipped:]

    def _reopened(self) -> Descriptor:
        """A mapping of the draft's own descriptor would keep its locks."""
        return Descriptor(os.open(f"/proc/self/fd/{self._descriptor.fileno()}", os.O_RDWR))

    def _free_space(self) -> float:
        space = os.fstatvfs(self._descriptor.fileno())
        return space.f_bavail * space.f_frsize if space.f_blocks else float("inf")

    def _no_space(self, free: float) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self._subject} needs {format_size(self.nbytes)}, but "
            f"{os.path.dirname(self._path)} has {format_size(int(free))} free. "
            "In Docker, raise --shm-size; or set HAL_SHM_DIR to a larger folder."
        )

    def write(self, offset: int, pieces: Sequence[Any]) -> None:
        # Not through a mapping: that is half as fast, and a full folder would be SIGBUS.
        for start in range(0, len(pieces), _IOV_MAX):
            batch = list(pieces[start : start + _IOV_MAX])
            while batch:
                written = self._write_some(batch, offset)
                offset += written
                batch = _unwritten(batch, written)

    def _write_some(self, batch: list[Any], offset: int) -> int:
        while True:
            try:
                return os.pwritev(self._descriptor.fileno(), batch, offset)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            # Another process took the room after we had checked.
            if not sweep(self._path):
                ours = os.fstat(self._descriptor.fileno()).st_blocks * 512
                raise self._no_space(self._free_space() + ours)

    def commit(self, persist: bool) -> None:
        descriptor = self._descriptor.fileno()
        unlocked = self._reopened() if self._mappings else Descriptor(-1)
        os.fchmod(descriptor, 0o600 | (stat.S_ISVTX if persist else 0))
        with no_fork, Folder(self._path) as folder:
            locks.try_lock(descriptor, locks.PUBLISHER)  # nobody else can have it open yet
            # A bundle that persists needs no holder, who would keep its memory past `unlink`.
            if not persist and self._pin is None:
                self._pin = locks.pin(descriptor, inheritable=False)
            folder.link(descriptor, self._file, self._replace)
            with unlocked as file:
                for mapping, offset in list(self._mappings.items()):
                    mapping.make_private(file, offset)
            self._descriptor.close()
            _writing.discard(self)
            if (displaced := _held.get((self._path, self._file))) is not None:
                displaced.release()
            if not persist:
                _held[self._path, self._file] = self

    def release(self) -> None:
        with no_fork:
            self._descriptor.close()
            _writing.discard(self)
            if _held.get((self._path, self._file)) is self:
                del _held[self._path, self._file]
            pin, self._pin = self._pin, None
        if pin is not None:
            let_go(pin, self._path, self._file)


def let_go(pin: int, path: str, file: bytes) -> None:
    """Stop using a bundle, and remove it if nobody else does."""
    # This runs in finalizers, and what it fails to remove is collected later.
    with no_fork, contextlib.suppress(OSError, HalError):
        locks.unpin(pin)
        if os.path.isdir(path):
            with Folder(path) as folder:
                if (opened := folder.open(file)) is not None:
                    with opened as descriptor:
                        folder.collect(file, descriptor)


def release_if_displaced(folder: Folder, file: bytes) -> int:
    """Let go of a bundle of ours that has lost its name, and return its size."""
    draft = _held.get((folder.path, file))
    if draft is None or folder.leads_to(file, draft.status):
        return 0
    draft.release()
    return draft.nbytes


def review_holds(folder: Folder) -> None:
    """Look at a few of our bundles in turn, in case other processes are unlinking them."""
    for key in list(islice(_held, _REVIEWED_AT_A_TIME)):
        release_if_displaced(folder, key[1])
        if key in _held:
            _held.move_to_end(key)


def sweep(path: str) -> int:
    """Free all the dead memory in a folder, and return its size."""
    with no_fork, Folder(path) as folder:
        freed = sum(release_if_displaced(folder, file) for _, file in list(_held))
        freed += sum(folder.collect(file, descriptor) for file, descriptor in folder.files())
    if freed:
        import logging  # which a worker's start does without

        logging.getLogger("hal.shm").info("Collected %d bytes of dead bundles in %s", freed, path)
    return freed


def _unwritten(batch: list[Any], written: int) -> list[Any]:
    """Return what is left after a write, which stops at 2 GiB or when the folder is full."""
    ends = list(accumulate(map(attrgetter("nbytes"), batch)))
    index = bisect_right(ends, written)
    if index == len(batch):
        return []
    return [np.frombuffer(batch[index], np.uint8)[written - ends[index] :], *batch[index + 1 :]]


@atexit.register
def _release_all() -> None:
    for draft in list(_held.values()):
        draft.release()


def _disown_all() -> None:
    for draft in (*_writing, *_held.values()):
        draft.disown()
    _writing.clear()
    _held.clear()
    no_fork.release()


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_disown_all
)
