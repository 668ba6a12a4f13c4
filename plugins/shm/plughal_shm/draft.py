"""A bundle's file, from its first byte until it has its name."""

import errno
import fcntl
import mmap
import os
import stat
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np

from hal.errors import OutOfMemoryError
from hal.plugin import Bytes, Descriptor
from plughal_shm import locks, system
from plughal_shm.folder import BUNDLE_SUFFIX, Folder, Loose, bundle_name
from plughal_shm.headroom import check_headroom, format_size
from plughal_shm.holds import Hold, make_room, no_fork

_IOV_MAX = 1024
#: Pieces that are smaller than this, on average, are written more quickly by the kernel.
_MAPPED_PIECE_BYTES = 16 << 10
#: Up to this size, joining the pieces and copying them as one is quicker still.
_JOINED_BYTES = 256 << 10
#: In place of a draft's file, once that belongs to a hold.
_SPENT = Loose("")


class Draft:
    #: The parts that are being filled in place, each with its offset.
    _mappings: "weakref.WeakKeyDictionary[system.Mapping, int] | None" = None
    _hold: Hold | None = None

    def __init__(
        self, path: str, file: bytes, replace: bool, loose: Loose, status: os.stat_result
    ) -> None:
        self._path, self._file, self._replace = path, file, replace
        self._loose, self._descriptor, self._status = loose, loose.descriptor, status
        self.nbytes = status.st_size
        #: In a spare, where the old version's bytes start. Writing over them in order is free.
        self._stale_from = 0 if self.nbytes else None
        #: Has every page of it memory, so that writing through a mapping cannot fail?
        self._is_backed = 0 < self.nbytes <= status.st_blocks * 512

    @classmethod
    def new(cls, folder: Folder, file: bytes, replace: bool) -> "Draft":
        loose = folder.create()
        return cls(folder.path, file, replace, loose, os.fstat(loose.descriptor.fileno()))

    @property
    def _subject(self) -> str:
        return f"Bundle {bundle_name(self._file)!r}"

    def extend(self, nbytes: int) -> None:
        """Check that there is room, collecting dead bundles if there is not."""
        if nbytes == self.nbytes:
            return
        before, self.nbytes, self._loose.pages = self.nbytes, nbytes, None
        self._is_backed = False
        try:
            try:
                self._check_room(before)
            except OutOfMemoryError:
                make_room(self._path)
                self._check_room(before)
            os.ftruncate(self._descriptor.fileno(), nbytes)
        except BaseException:
            self.nbytes = before
            raise

    def _check_room(self, before: int) -> None:
        if self.nbytes < before:
            return
        if self.nbytes > (free := self._free_space() + before):
            raise self._no_space(free)
        if self._is_in_memory():
            check_headroom(self._subject, self.nbytes - before)

    def _is_in_memory(self) -> bool:
        try:
            fcntl.fcntl(self._descriptor, system.F_GET_SEALS)
        except OSError:
            return False
        return True

    def map(self, offset: int, nbytes: int) -> Bytes:
        self._clear_stale()
        # Reserve now: touching an unbacked page later would be SIGBUS, not an exception.
        os.posix_fallocate(self._descriptor.fileno(), offset, nbytes)
        skipped = offset % mmap.PAGESIZE
        with self._reopened() as file:
            flags, start = mmap.MAP_SHARED, offset - skipped
            mapping = system.Mapping(file, skipped + nbytes, system.READ_WRITE, flags, start)
        if self._mappings is None:
            self._mappings = weakref.WeakKeyDictionary()
        self._mappings[mapping] = start
        return mapping.array()[skipped:]

    def _reopened(self, is_mapper: bool = True) -> Descriptor:
        """A mapping of the draft's own descriptor would keep its locks."""
        file = Descriptor(os.open(f"/proc/self/fd/{self._descriptor.fileno()}", os.O_RDWR))
        if is_mapper:
            locks.try_lock(file.fileno(), locks.MAPPER)
        return file

    def _clear_stale(self) -> None:
        """What has not been written is zeros, in a spare as in a new file."""
        if self._stale_from is not None and self._stale_from < self.nbytes:
            self._is_backed = False
            os.ftruncate(self._descriptor.fileno(), self._stale_from)
            os.ftruncate(self._descriptor.fileno(), self.nbytes)
        self._stale_from = None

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
        if offset != self._stale_from:
            self._clear_stale()
        is_small = self.nbytes <= _JOINED_BYTES
        if (
            self._is_backed
            and (is_small or self.nbytes >= len(pieces) * _MAPPED_PIECE_BYTES)
            # A disk may need room even to overwrite.
            and (self._loose.pages is not None or self._is_in_memory())
        ):
            offset = self._overwrite(offset, [b"".join(pieces)] if is_small else pieces)
            pieces = ()
        # Not through a mapping: on new pages that is half as fast, and a full folder is SIGBUS.
        for start in range(0, len(pieces), _IOV_MAX):
            batch = list(pieces[start : start + _IOV_MAX])
            while batch:
                written = self._write_some(batch, offset)
                offset += written
                batch = [] if offset == self.nbytes else _unwritten(batch, written)
        if self._stale_from is not None:
            self._stale_from = offset

    def _overwrite(self, offset: int, pieces: Sequence[Any]) -> int:
        if (pages := self._loose.pages) is None:
            with no_fork, self._reopened(is_mapper=False) as file:
                flags = mmap.MAP_SHARED | system.MAP_POPULATE
                mapping = system.Mapping(file, self.nbytes, system.READ_WRITE, flags)
                mapping.keep_from_children()
                self._loose.pages = pages = mapping.array()
        for piece in pieces:
            data = np.frombuffer(piece, np.uint8)
            start, offset = offset, offset + len(data)
            pages[start:offset] = data
        return offset

    def _write_some(self, batch: list[Any], offset: int) -> int:
        while True:
            try:
                return os.pwritev(self._descriptor.fileno(), batch, offset)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            # Another process took the room after we had checked.
            if not make_room(self._path):
                ours = os.fstat(self._descriptor.fileno()).st_blocks * 512
                raise self._no_space(self._free_space() + ours)

    def commit(self, persist: bool) -> None:
        self._clear_stale()
        unlocked = self._reopened() if self._mappings else Descriptor(-1)
        if (
            stat.S_IMODE(self._status.st_mode) != (mode := 0o600 | stat.S_ISVTX * persist)
            or self._hold
        ):
            os.fchmod(self._descriptor.fileno(), mode)
        with no_fork, unlocked as file:
            if self._hold is not None:  # from a commit that was refused
                self._hold.release()
            self._hold = Hold(self._path, self._file, self._status, self.nbytes, persist)
            self._hold.name(self._loose, self._replace, self._file.endswith(BUNDLE_SUFFIX))
            for mapping, offset in list(self._mappings.items()) if self._mappings else ():
                mapping.make_private(file, offset)
            self._loose, self._descriptor = _SPENT, _SPENT.descriptor

    def release(self) -> None:
        with no_fork:
            self._loose.discard()
            if self._hold is not None:
                self._hold.release()


def _unwritten(batch: list[Any], written: int) -> list[Any]:
    """Return what is left after a write, which stops at 2 GiB or when the folder is full."""
    ends = list(accumulate(map(attrgetter("nbytes"), batch)))
    index = bisect_right(ends, written)
    if index == len(batch):
        return []
    return [np.frombuffer(batch[index], np.uint8)[written - ends[index] :], *batch[index + 1 :]]
