"""The user's folder of bundles: one file each, and the rules for changing what a name leads to.

Whoever replaces or removes a name first locks the file that it leads to, and then checks that it
still does. There is no lock on the folder, so a stopped process can hold up one name at most.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator
from itertools import islice
from typing import Self

from hal.errors import AlreadyExistsError, ConfigError, CorruptDataError, HalError
from hal.plugin import Descriptor
from plughal_shm import locks

BUNDLE_SUFFIX = b".bundle"
SERVER_SUFFIX = b".server"
BOARD_SUFFIX = b".board"
#: A finished file has such a name for a moment, on its way to replacing another.
_DRAFT_SUFFIX = b".draft"
_SUFFIXES = BUNDLE_SUFFIX, SERVER_SUFFIX, BOARD_SUFFIX, _DRAFT_SUFFIX
_NAME_MAX = 255
_RENAME_PATIENCE_SECONDS = 5.0


def folder_path() -> str:
    parent = os.environ.get("HAL_SHM_DIR", "").strip() or "/dev/shm"
    return os.path.join(os.path.abspath(os.path.expanduser(parent)), f"plughal-{os.geteuid()}")


def file_name(name: str, suffix: bytes = BUNDLE_SUFFIX) -> bytes:
    escaped = name.replace("%", "%25").replace("/", "%2F").encode() + suffix
    if len(escaped) > _NAME_MAX:
        raise ValueError(f"The name {name!r} is too long once each / and % is escaped. Shorten it.")
    return escaped


def bundle_name(file: bytes) -> str:
    escaped = file.removesuffix(BUNDLE_SUFFIX).decode(errors="replace")
    return escaped.replace("%2F", "/").replace("%25", "%")


def persists(descriptor: int) -> bool:
    return bool(os.fstat(descriptor).st_mode & stat.S_ISVTX)


def is_live(descriptor: int) -> bool:
    return locks.has_users(descriptor) or persists(descriptor)


class Folder:
    """The folder, open and checked to be this user's alone."""

    def __init__(self, path: str) -> None:
        self.path = path
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            try:
                self._owner = Descriptor(os.open(path, flags))
            except FileNotFoundError:
                os.makedirs(path, 0o700, exist_ok=True)
                self._owner = Descriptor(os.open(path, flags))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC):
                raise
            reason = "it is a symbolic link" if os.path.islink(path) else error.strerror
            raise self._unusable(str(reason)) from None
        self.descriptor = self._owner.fileno()
        status = os.fstat(self.descriptor)
        if status.st_uid != os.geteuid():
            raise self._unusable(f"it belongs to user {status.st_uid}")
        if status.st_mode & 0o077:
            raise self._unusable(f"its mode is {stat.S_IMODE(status.st_mode):o}, not 700")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._owner.close()

    def _unusable(self, reason: str) -> ConfigError:
        return ConfigError(
            f"Bundles cannot be kept in {self.path}: {reason}. "
            "Correct that, or set HAL_SHM_DIR to another folder."
        )

    def create(self) -> Descriptor:
        """Make a file with no name, which goes with its writer if that dies."""
        try:
            flags = os.O_TMPFILE | os.O_RDWR
            return Descriptor(os.open(".", flags, 0o600, dir_fd=self.descriptor))
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                raise self._unusable("its file system has no O_TMPFILE") from None
            raise

    def open(self, file: bytes, flags: int = os.O_RDWR) -> Descriptor | None:
        try:
            flags |= os.O_NOFOLLOW | os.O_NONBLOCK
            return Descriptor(os.open(file, flags, dir_fd=self.descriptor))
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.EISDIR, errno.ENXIO, errno.EACCES):
                raise
            raise CorruptDataError(
                f"{self.path}/{os.fsdecode(file)} is not a bundle: {error.strerror}. Remove it."
            ) from None

    def leads_to(self, file: bytes, status: os.stat_result) -> bool:
        try:
            found = os.stat(file, dir_fd=self.descriptor, follow_symlinks=False)
        except FileNotFoundError:
            return False
        return os.path.samestat(found, status)

    def files(
        self, most: int | None = None, suffixes: tuple[bytes, ...] = _SUFFIXES
    ) -> Iterator[tuple[bytes, int]]:
        """Yield each of our files, with a descriptor that lasts until the next is asked for."""
        with os.scandir(self.descriptor) as entries:
            names = [entry.name for entry in islice(entries, most)]
        for file in map(os.fsencode, names):
            if file.endswith(suffixes):
                try:
                    opened = self.open(file)
                except CorruptDataError:
                    continue
                if opened is not None:
                    with opened as descriptor:
                        yield file, descriptor

    def collect(self, file: bytes, descriptor: int) -> int:
        """Remove the file if it is not live, and return the bytes that this frees."""
        if file.endswith(BUNDLE_SUFFIX) and persists(descriptor):
            return 0
        status = os.fstat(descriptor)
        if locks.try_lock(descriptor, locks.COLLECTOR) and self.leads_to(file, status):
            os.unlink(file, dir_fd=self.descriptor)
            return status.st_size
        return 0

    def refuse_if_taken(self, file: bytes, descriptor: int) -> None:
        if persists(descriptor):
            reason = "it persists"
        elif locks.has_publisher(descriptor):
            reason = "its publisher holds it"
        else:
            return
        name = bundle_name(file)
        raise AlreadyExistsError(
            f"There is already a bundle {name!r}, and {reason}. "
            f"Pass replace=True, or call hal.unlink({name!r}) first."
        )

    def link(self, draft: int, file: bytes, replace: bool) -> None:
        """Give the nameless file `draft` a name, in one step."""
        source, here = f"/proc/self/fd/{draft}", self.descriptor
        while True:
            try:
                # Only with a dir_fd does os.link follow the link in /proc.
                return os.link(source, file, dst_dir_fd=here)
            except FileExistsError:
                opened = self.open(file)
            if opened is None:
                continue
            with opened as old:
                if not replace:
                    self.refuse_if_taken(file, old)
                if self._claim(file, old):
                    passing = os.urandom(12).hex().encode() + _DRAFT_SUFFIX
                    os.link(source, passing, dst_dir_fd=here)
                    try:
                        return os.rename(passing, file, src_dir_fd=here, dst_dir_fd=here)
                    except OSError:
                        os.unlink(passing, dir_fd=here)
                        raise

    def unlink(self, file: bytes) -> bool:
        """Remove the name, and say whether a live bundle had it."""
        while (opened := self.open(file)) is not None:
            with opened as descriptor:
                live = is_live(descriptor)
                if self._claim(file, descriptor):
                    os.unlink(file, dir_fd=self.descriptor)
                    return live
        return False

    def _claim(self, file: bytes, descriptor: int) -> bool:
        """Win the right to change the name. False if it has come to lead elsewhere."""
        status = os.fstat(descriptor)
        deadline = time.monotonic() + _RENAME_PATIENCE_SECONDS
        while not locks.try_lock(descriptor, locks.RENAMER):
            if not self.leads_to(file, status):
                return False
            if time.monotonic() > deadline:
                raise HalError(
                    f"Another process began to replace or remove bundle {bundle_name(file)!r} "
                    "and has not finished. If it is stopped, resume or end it."
                )
            time.sleep(0.0005)
        return self.leads_to(file, status)
