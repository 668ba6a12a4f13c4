"""Sleeping until a name leads to another bundle.

The kernel tells of that by inotify, so a publisher that dies half-way cannot leave anyone asleep.
"""

import contextlib
import errno
import os
import select
import threading
import time

from hal.plugin import Mark
from plughal_shm import system
from plughal_shm.folder import Folder

_IN_ATTRIB, _IN_MOVED_TO, _IN_CREATE = 0x4, 0x80, 0x100
_IN_DELETE_SELF, _IN_MOVE_SELF = 0x400, 0x800
_LONGEST_SLEEP_SECONDS = 3600
#: Without inotify: a sandbox may block it, and a user may have only 128 instances.
_POLL_SECONDS = 0.02


class _Sleeper(threading.local):
    """Closing an instance takes milliseconds, so each thread keeps its own."""

    inotify: system.Inotify | None = None


def mark_of(status: os.stat_result) -> Mark:
    return status.st_mtime_ns, status.st_ino


def mark_at(path: bytes) -> Mark | None:
    try:
        return mark_of(os.stat(path))
    except FileNotFoundError:
        return None


def wait_for_change(path: bytes, seen: Mark | None, timeout: float) -> Mark | None:
    deadline = time.monotonic() + timeout
    while (found := mark_at(path)) == seen and (left := deadline - time.monotonic()) > 0:
        try:
            _sleep(path, seen, min(left, _LONGEST_SLEEP_SECONDS))
        except OSError as error:
            if error.errno is None:  # a signal handler's own
                raise
            if error.errno != errno.ENOENT:
                time.sleep(min(left, _POLL_SECONDS))
            elif seen is None:
                with Folder(os.fsdecode(os.path.dirname(path))):  # which makes it
                    pass
    return found


def _sleep(path: bytes, seen: Mark | None, seconds: float) -> None:
    inotify = _sleeper.inotify = _sleeper.inotify or system.Inotify()
    # A file's count of links changes as it loses its name. Other names wake nobody.
    watched = os.path.dirname(path) if seen is None else path
    events = _IN_CREATE | _IN_MOVED_TO if seen is None else _IN_ATTRIB
    with contextlib.suppress(BlockingIOError):
        os.read(inotify.fileno(), 1 << 16)
    number = inotify.add(watched, events | _IN_DELETE_SELF | _IN_MOVE_SELF)
    try:
        if mark_at(path) == seen:
            (poller := select.poll()).register(inotify, select.POLLIN)
            poller.poll(seconds * 1000)
    finally:
        inotify.remove(number)


def _forget_parents() -> None:
    _sleeper.inotify = None


_sleeper = _Sleeper()
os.register_at_fork(after_in_child=_forget_parents)
