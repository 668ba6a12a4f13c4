"""What a channel's messages go through, and for how long a reader polls that before it sleeps.

If both processes have the compiled core, it is a ring in shared memory. Otherwise it is a pipe each
way, which leaves memory ordering to the kernel, since Python has no fences.
"""

import fcntl
import io
import mmap
import os
import struct
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, TypeVar

import hal
from hal.errors import ClosedError, CorruptDataError

_T = TypeVar("_T")
#: What a pipe holds: the descriptors' number, whether the sender has a crowd, and the message.
_RECORD = struct.Struct("<I?251p")
_F_GETPIPE_SZ = 1032
#: Waking a sleeping process costs more than a whole small call, so a wait starts by polling.
#: Plain Python spends much of the shorter time on the call itself.
SPIN_SECONDS = 200e-6 if hal.compiled else 400e-6
_MOST_WAITS_BETWEEN_SPINS = 256
#: A poll that yields takes little from the others and must outlast their turns, so it is longer.
_YIELDING_SPINS = 5
#: A poll that yields and fails may have given some busy process a whole time slice. It takes so
#: many that succeed to make up for that.
_COST_OF_YIELDING = 32


def gone() -> ClosedError:
    return ClosedError("The other process has hung up or died.")


class Pipes:
    """The plain twin of `_ring.Ring`. Its files do not block."""

    def __init__(self, writer: io.FileIO, reader: io.FileIO) -> None:
        self._writer, self._reader = writer, reader
        #: The longest that `take` polls, and how many messages that has brought.
        self.patience, self.paid = 0.0, 0
        #: Are more processes calling each other than there are cores? They then yield the cores to
        #: each other as they poll. The first is what the peer last said, and the second what we do.
        self.is_crowded = self.says_crowded = False
        #: For a `Census`: the last thread to `put`, and how often that has changed.
        self.sender = self.turns = 0

    @property
    def capacity(self) -> int:
        # A page that has been partly read takes no more.
        return (fcntl.fcntl(self._writer, _F_GETPIPE_SZ) - mmap.PAGESIZE) // _RECORD.size

    def put(self, data: bytes, descriptors: int) -> None:
        """`descriptors` is the number of those that were sent for it, or 0."""
        if self.sender != (thread := get_ident()):
            self.sender, self.turns = thread, self.turns + 1
        if self._writer.write(_RECORD.pack(descriptors, self.says_crowded, data)) is None:
            raise ClosedError("The other process has stopped reading.")

    def take(self, timeout: float) -> tuple[bytes, Any] | None:
        """Return a message, with the number of its descriptors or else (), if one comes soon."""
        if (record := self._read()) is None:
            yields = self.is_crowded or self.says_crowded
            if (record := spin(self._read, min(timeout, self.patience), yields)) is None:
                return None
            self.paid += 1
        if len(record) != _RECORD.size:
            raise CorruptDataError("The other process sent a part of a message.")
        descriptors, self.is_crowded, data = _RECORD.unpack(record)
        return data, descriptors or ()

    def doze(self) -> bool:
        """Have the next message make the reader's pipe readable. False if it has come already."""
        return True

    def wake(self) -> None:
        """Undo `doze`."""

    def hush(self) -> None:
        """Empty the reader's pipe of what was only meant to wake it."""

    def _read(self) -> bytes | None:
        return self._reader.read(_RECORD.size)


class Closed:
    """Takes the place of a lane that has been closed, or not yet opened."""

    def __getattr__(self, name: str) -> Any:
        raise gone()


def spin(attempt: Callable[[], _T], seconds: float, yields: bool) -> _T | None:
    """Repeat an attempt until it gives something, for up to so long."""
    end = perf_counter() + seconds
    while perf_counter() < end:
        if found := attempt():
            return found
        if yields:
            os.sched_yield()
    return None


class Backoff:
    """Polls ever less often while the peer is slow, idle, or waiting for this very core."""

    def __init__(self) -> None:
        #: How many waits will not poll, now and after the next poll that comes to nothing.
        self._waits_left = self._waits_next = 0

    def after_sleep(self, paid: int, yields: bool) -> float:
        """A wait has had to sleep. Return how long the next should poll.

        `paid` is how many messages polling has brought since the last one that slept.
        """
        if self._waits_left:
            self._waits_left -= 1
        else:
            has_paid = paid >= (_COST_OF_YIELDING if yields else 1)
            self._waits_left = 0 if has_paid else self._waits_next
            self._waits_next = min(2 * self._waits_left + 1, _MOST_WAITS_BETWEEN_SPINS)
        return 0.0 if self._waits_left else SPIN_SECONDS * (_YIELDING_SPINS if yields else 1)
