"""A trace's file: a JSON array, to which every process appends each event as it happens.

So a crash loses nothing. Each event is a line that ends in a comma, and the array is left open,
which the format allows. The process that began the trace closes it.
"""

import contextlib
import fcntl
import logging
import os
import stat
from typing import BinaryIO

from hal.errors import AlreadyExistsError
from hal.plugin import Descriptor

_log = logging.getLogger("hal")
#: How a file starts while events may be added, and afterwards.
_OPEN, _FINISHED = b"[ ", b"[\n"
_FIRST_EVENT = b'\n{"trace":"%s","ph":"M","name":"hal_trace","pid":%d,"tid":%d},'
#: Enough of the start to include the trace's random name.
_IDENTITY_BYTES = 32
#: Not blocking, since the path may lead to a pipe.
_FLAGS = os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY


class Appender:
    """One process's way in. It takes no lock, so a stopped process holds up no other."""

    def __init__(self, descriptor: Descriptor, identity: bytes) -> None:
        #: None once this process writes no more. It is dropped and never closed, so that its number
        #: is not given to another file while a thread is writing.
        self.descriptor: Descriptor | None = descriptor
        self.identity = identity

    @classmethod
    def of(cls, descriptor: Descriptor) -> "Appender | None":
        """Return None unless the file is a trace that is still open."""
        with contextlib.suppress(OSError):
            if (start := os.pread(descriptor.fileno(), _IDENTITY_BYTES, 0)).startswith(_OPEN):
                return cls(descriptor, start)
        return None

    @classmethod
    def at(cls, path: str) -> "Appender | None":
        try:
            return cls.of(Descriptor(os.open(path, _FLAGS | os.O_APPEND)))
        except OSError:
            return None

    def append(self, event: str) -> bool:
        """Say whether it was written. If not, no later one will be."""
        if (descriptor := self.descriptor) is None:
            return False
        number, line = descriptor.fileno(), f"\n{event},".encode()
        try:
            if os.pread(number, _IDENTITY_BYTES, 0) == self.identity:
                if os.write(number, line) == len(line):
                    return True
                raise OSError("there is no room")
        except OSError as error:
            _log.warning("The trace of process %d stops here: %s", os.getpid(), error)
        self.descriptor = None
        return False


class Original:
    """The file, as the process that began the trace holds it. Raises OSError."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = Descriptor(number := os.open(path, _FLAGS | os.O_CREAT, 0o666))
        try:
            if not stat.S_ISREG(os.fstat(number).st_mode):
                raise OSError(0, "It is not a regular file")
            try:
                fcntl.flock(number, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise AlreadyExistsError(
                    f"Another trace is being written to {path}. Name another file."
                ) from None
            os.ftruncate(number, 0)
            pid = os.getpid()
            start = _OPEN + _FIRST_EVENT % (os.urandom(8).hex().encode(), pid, pid)
            with self._opened("wb") as file:
                file.write(start)
            self.appender = Appender(self._reopen(os.O_APPEND), start[:_IDENTITY_BYTES])
        except BaseException:
            self._descriptor.close()
            raise

    def finish(self) -> None:
        """Make it valid JSON, and let go."""
        with self._descriptor as number:
            os.pwrite(number, _FINISHED, 0)
            try:
                self._replace()
            except OSError:  # such as for want of room, of which this way needs none
                with self._opened("wb") as file:
                    self._copy_to(file)
            if not os.fstat(number).st_nlink:
                os.ftruncate(number, 0)  # an idle worker may keep it open for a long time

    def disown(self) -> None:
        """In a forked child, which would otherwise keep the lock."""
        self._descriptor.close()

    def _replace(self) -> None:
        """With a copy, since another process may be just about to append to this file."""
        status = os.fstat(self._descriptor.fileno())
        if not os.path.samestat(status, os.stat(self._path)):
            raise FileExistsError(self._path)
        passing = os.path.join(os.path.dirname(self._path), f".{os.urandom(8).hex()}")
        try:
            with open(passing, "xb") as copy:
                os.fchmod(copy.fileno(), stat.S_IMODE(status.st_mode))
                self._copy_to(copy)
            os.rename(passing, self._path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(passing)

    def _copy_to(self, target: BinaryIO) -> None:
        """Leave out lines that a full disk cut short. It never writes more than it has read."""
        target.write(b"[")
        separator = b"\n"
        with self._opened("rb") as source:
            for event in filter(lambda line: line.endswith(b"},"), map(bytes.rstrip, source)):
                target.write(separator + event[:-1])
                separator = b",\n"
        target.write(b"]")
        target.truncate()

    def _opened(self, mode: str) -> BinaryIO:
        """With a position of its own, and nothing cut off."""
        with self._reopen(0) as number:
            return open(os.dup(number), mode)  # type: ignore[return-value]

    def _reopen(self, flags: int) -> Descriptor:
        """Unlike a duplicate, this shares no lock."""
        return Descriptor(os.open(f"/proc/self/fd/{self._descriptor.fileno()}", _FLAGS | flags))
