"""The user's folder of bundles: one file each, and the rules for changing what a name leads to.

Whoever replaces or removes a name first locks the file that it leads to, and then checks that it
still does. There is no lock on the folder, so a stopped process can hold up one name at most.
"""

import contextlib
import errno
import functools
import os
import stat
import time
import weakref
from collections.abc import Iterator
from itertools import islice
from typing import Self

from hal.errors import AlreadyExistsError, ConfigError, CorruptDataError, HalError
from hal.plugin import Bytes, Descriptor, blocked_call
from plughal_shm import locks, system

BUNDLE_SUFFIX = b".bundle"
SERVER_SUFFIX = b".server"
BOARD_SUFFIX = b".board"
#: For a file that is being written, is on its way to replacing another, or is a spare.
_DRAFT_SUFFIX = b".draft"
_SUFFIXES = BUNDLE_SUFFIX, SERVER_SUFFIX, BOARD_SUFFIX, _DRAFT_SUFFIX
_NAME_MAX = 255
#: As a file system, an old kernel or a sandbox says it.
_NO_TMPFILE = errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL, errno.ENOSYS, errno.EPERM, errno.EACCES
_RENAME_PATIENCE_SECONDS = 5.0


def folder_path() -> str:
    parent = os.environ.get("HAL_SHM_DIR", "")
    find = _folder_in if parent[:1] in "/" else _folder_in.__wrapped__  # any other may move
    return find(parent, os.geteuid())


@functools.lru_cache(maxsize=4)
def _folder_in(parent: str, user: int) -> str:
    parent = os.path.abspath(os.path.expanduser(parent.strip() or "/dev/shm"))
    return os.path.join(parent, f"plughal-{user}")


@functools.lru_cache(maxsize=256)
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


class Loose:
    """A file that this process has open for writing. Unless a bundle's name leads to it, it goes
    when it is dropped.

    It has an *alias*, a random name in the folder, if it could not be given a name again otherwise.
    """

    alias: bytes | None = None
    descriptor = Descriptor(-1)
    #: The whole file, mapped for writing, once it has been reused.
    pages: "Bytes | None" = None

    def __init__(self, path: str) -> None:
        self._path = path
        _loose.add(self)

    def drop_alias(self) -> None:
        if self.alias is not None:
            with contextlib.suppress(OSError):  # it is then collected later
                os.unlink(os.path.join(os.fsencode(self._path), self.alias))
            self.alias = None

    def discard(self) -> None:
        self.drop_alias()
        self.pages = None
        self.descriptor.close()

    def __del__(self) -> None:
        self.discard()


def _new_alias() -> bytes:
    return os.urandom(12).hex().encode() + _DRAFT_SUFFIX


class Folder:
    """The folder, open and checked to be this user's alone."""

    def __init__(self, path: str, make: bool = True) -> None:
        self.path = path
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            try:
                self._owner = Descriptor(os.open(path, flags))
            except FileNotFoundError:
                if not make:
                    raise
                os.makedirs(path, 0o700, exist_ok=True)
                self._owner = Descriptor(os.open(path, flags))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC):
                raise
            reason = "it is a symbolic link" if os.path.islink(path) else error.strerror
            raise self._unusable(str(reason), blocked_call(error)) from None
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

    def _unusable(self, reason: str, more: str = "") -> ConfigError:
        return ConfigError(
            f"Bundles cannot be kept in {self.path}: {reason}. "
            f"Correct that, or set HAL_SHM_DIR to another folder.{more}"
        )

    def create(self) -> Loose:
        """Make a file with no name, which goes with its writer if that dies, or else an alias."""
        loose, here = Loose(self.path), self.descriptor
        try:
            loose.descriptor = Descriptor(
                os.open(".", system.O_TMPFILE | os.O_RDWR, 0o600, dir_fd=here)
            )
        except OSError as error:
            if error.errno not in _NO_TMPFILE:
                raise
        else:
            locks.try_lock(loose.descriptor.fileno(), locks.PUBLISHER)
            return loose
        while True:  # until it is locked, another process may collect it
            loose.alias = _new_alias()
            flags = os.O_CREAT | os.O_EXCL | os.O_RDWR
            loose.descriptor = Descriptor(number := os.open(loose.alias, flags, 0o600, dir_fd=here))
            if locks.try_lock(number, locks.PUBLISHER) and self.leads_to(
                loose.alias, os.fstat(number)
            ):
                return loose
            loose.discard()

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

    def leads_to(self, file: bytes, status: os.stat_result) -> os.stat_result | None:
        """Return the file's status as it is now, if the name leads to it."""
        try:
            found = os.stat(file, dir_fd=self.descriptor, follow_symlinks=False)
        except FileNotFoundError:
            return None
        return found if found.st_ino == status.st_ino and found.st_dev == status.st_dev else None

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
        is_bundle = file.endswith(BUNDLE_SUFFIX)
        if (is_bundle and persists(descriptor)) or not locks.try_lock(descriptor, locks.COLLECTOR):
            return 0
        status = self.leads_to(file, os.fstat(descriptor))
        # Before it was locked, it may have been a spare for a while, and come to persist again.
        if status is None or (is_bundle and status.st_mode & stat.S_ISVTX):
            locks.unlock(descriptor, locks.COLLECTOR)
            return 0
        with contextlib.suppress(FileNotFoundError):  # a writer that lost the lock drops its alias
            os.unlink(file, dir_fd=self.descriptor)
        return status.st_size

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

    def link(self, loose: Loose, file: bytes, replace: bool) -> None:
        """Give a file a name, in one step."""
        while True:
            try:
                _stamp(loose, 0)
                return self._add_name(loose, file)
            except FileExistsError:
                opened = self.open(file)
            if opened is None:
                continue
            with opened as old:
                if not replace:
                    self.refuse_if_taken(file, old)
                if status := self._claim(file, old, os.fstat(old)):
                    return self._put_over(loose, file, old, status)

    def swap(self, loose: Loose, file: bytes, old: Loose, status: os.stat_result) -> bool:
        """Like `link`, if the name still leads to `old`, which then has an alias."""
        number, here = old.descriptor.fileno(), self.descriptor
        try:
            if not (found := self._claim(file, number, status)):
                return False
            old.alias = _new_alias()
            os.link(file, old.alias, src_dir_fd=here, dst_dir_fd=here)
            self._put_over(loose, file, number, found)
        except BaseException:
            old.drop_alias()
            raise
        finally:
            locks.unlock(number, locks.RENAMER)
        return True

    def _add_name(self, loose: Loose, file: bytes) -> None:
        # Only with a dir_fd does os.link follow the link in /proc.
        source = loose.alias or b"/proc/self/fd/%d" % loose.descriptor.fileno()
        os.link(source, file, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def _put_over(self, loose: Loose, file: bytes, old: int, status: os.stat_result) -> None:
        _stamp(loose, status.st_mtime_ns + 1)
        if loose.alias is None:
            self._add_name(loose, alias := _new_alias())
            loose.alias = alias
        os.rename(loose.alias, file, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)
        loose.alias = None
        # It persists no more. This also wakes its watchers where a rename does not, as on gVisor.
        os.fchmod(old, 0o600)

    def unlink(self, file: bytes) -> bool:
        """Remove the name, and say whether a live bundle had it."""
        while (opened := self.open(file)) is not None:
            with opened as descriptor:
                live = is_live(descriptor)
                if self._claim(file, descriptor, os.fstat(descriptor)):
                    os.unlink(file, dir_fd=self.descriptor)
                    return live
        return False

    def _claim(self, file: bytes, descriptor: int, status: os.stat_result) -> os.stat_result | None:
        """Win the right to change the name. None if it has come to lead elsewhere."""
        deadline = time.monotonic() + _RENAME_PATIENCE_SECONDS
        while not locks.try_lock(descriptor, locks.RENAMER):
            if not self.leads_to(file, status):
                return None
            if time.monotonic() > deadline:
                raise HalError(
                    f"Another process began to replace or remove bundle {bundle_name(file)!r} "
                    "and has not finished. If it is stopped, resume or end it."
                )
            time.sleep(0.0005)
        return self.leads_to(file, status)


def _stamp(loose: Loose, earliest: int) -> None:
    """The kernel's own times are too coarse to put versions in order."""
    now = max(time.time_ns(), earliest)
    os.utime(loose.descriptor.fileno(), ns=(now, now))


def _disown_all() -> None:
    for loose in list(_loose):
        loose.alias = None
        loose.discard()


_loose = weakref.WeakSet[Loose]()
os.register_at_fork(after_in_child=_disown_all)
