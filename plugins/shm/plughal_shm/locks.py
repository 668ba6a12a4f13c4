"""Who is using a bundle's file, as open-file-description locks on four of its bytes.

The kernel drops a lock when its holder dies, however it dies, and a lock can be looked at without
being taken. A mapping keeps one as well as a descriptor does, so a holder needs no descriptor.
Only a publisher undoes a lock by hand, since a reader's forked child may share its locks.
"""

import fcntl
import mmap
import struct
from typing import NamedTuple

from plughal_shm import system

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
#: A board's seats are exclusive locks on the bytes after this one.
_SEATS = 2


class Lock(NamedTuple):
    mode: int
    start: int
    length: int


#: Shared by the publisher and every reader: the bundle is live.
READER = Lock(fcntl.F_RDLCK, 0, 1)
#: Bytes 0 and 1: the bundle is live, and its name is taken.
PUBLISHER = Lock(fcntl.F_RDLCK, 0, 2)
#: The right to replace or remove the name that leads to this file.
RENAMER = Lock(fcntl.F_WRLCK, 2, 1)
#: The same right, granted only while nobody uses the file.
COLLECTOR = Lock(fcntl.F_WRLCK, 0, 3)
#: Goes with the very mapping of the data, or with a descriptor on its way to another process, and
#: so may outlast a reader's hold: the pages must not be reused.
MAPPER = Lock(fcntl.F_RDLCK, 3, 1)


def try_lock(descriptor: int, lock: Lock) -> bool:
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(lock.mode, 0, lock.start, lock.length, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(descriptor: int, lock: Lock) -> None:
    try_lock(descriptor, Lock(fcntl.F_UNLCK, lock.start, lock.length))


def is_unused(descriptor: int) -> bool:
    """Has no other descriptor or mapping a lock on the file?"""
    return _held_on(descriptor, 0, 4) == fcntl.F_UNLCK


def try_seat(descriptor: int, seat: int) -> bool:
    return try_lock(descriptor, Lock(fcntl.F_WRLCK, _SEATS + seat, 1))


def is_seated(descriptor: int, seat: int) -> bool:
    return _held_on(descriptor, _SEATS + seat) == fcntl.F_WRLCK


def has_users(descriptor: int) -> bool:
    return _held_on(descriptor, 0) == fcntl.F_RDLCK


def has_publisher(descriptor: int) -> bool:
    return _held_on(descriptor, 1) == fcntl.F_RDLCK


def _held_on(descriptor: int, byte: int, length: int = 1) -> int:
    found = fcntl.fcntl(descriptor, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, length, 0))
    return int(_FLOCK.unpack(found)[0])


def pin(descriptor: int, *, inheritable: bool) -> int:
    """Keep the descriptor's locks past its closing, until `unpin` is given the result."""
    address = system.map_pages(descriptor, 1, system.PROT_NONE, mmap.MAP_SHARED)
    if not inheritable:
        system.advise(address, 1, system.MADV_DONTFORK)
    return address


def unpin(address: int) -> None:
    system.unmap_pages(address, 1)
