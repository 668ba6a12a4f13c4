"""Learning of a peer's death, which its socket does not tell if it left a forked child."""

import contextlib
import errno
import os
import sys
import threading
import time
import weakref

from hal.plugin import Descriptor, new_lock, start_thread
from plughal_shm import system
from plughal_shm.headroom import read_text

_POLL_SECONDS = 0.1


class _StandIn(Descriptor):
    """An eventfd, which a thread makes readable, for a sandbox that has no pidfd."""

    __slots__ = ("__weakref__", "pid", "started")

    def __init__(self, pid: int) -> None:
        super().__init__(system.eventfd())
        self.pid, self.started = pid, _start_of(pid)

    def close(self, *_: object) -> None:
        with _lock:  # or the thread could write to whatever has its number next
            super().close()


def watch(pid: int) -> Descriptor:
    """Return what becomes readable once the process has ended. Raises ProcessLookupError."""
    global _is_polling
    try:
        return system.pidfd(pid)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES):
            raise
    stand_in = _StandIn(pid)
    with _lock:
        # If /proc does not show it, there is only the socket to tell.
        if stand_in.started is not None:
            _watched.add(stand_in)
            if not _is_polling:
                start_thread(threading.Thread(target=_poll, name="hal-peers", daemon=True))
                _is_polling = True
    return stand_in


def _start_of(pid: int) -> str | None:
    """What tells a live process from any other that has had its id."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    # A main thread that has ended before the others shows as a zombie too.
    return None if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1) else fields[19]


def _poll() -> None:
    while _look():
        time.sleep(_POLL_SECONDS)


def _look() -> bool:
    global _is_polling
    with _lock:
        for each in list(_watched):
            if each.fileno() < 0:
                _watched.discard(each)
            elif _has_ended(each):
                _watched.discard(each)
                os.write(each.fileno(), (1).to_bytes(8, sys.byteorder))
        _is_polling = bool(_watched)
        return _is_polling


def _has_ended(peer: _StandIn) -> bool:
    if (started := _start_of(peer.pid)) is not None:
        return started != peer.started
    with contextlib.suppress(OSError):
        os.close(os.dup(peer.fileno()))  # since reading fails for want of descriptors too
        return _start_of(peer.pid) is None
    return False


def _reset() -> None:
    global _lock, _is_polling
    _lock, _is_polling = new_lock(), False
    _watched.clear()


_lock, _is_polling = new_lock(), False
_watched = weakref.WeakSet[_StandIn]()
os.register_at_fork(after_in_child=_reset)
