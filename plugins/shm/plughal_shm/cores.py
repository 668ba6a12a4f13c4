"""Running one job on all of the cores, with helper threads that end when they are idle."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable

from hal.plugin import start_thread

_IDLE_SECONDS = 1.0


class _Invitation:
    """To one helper. Whoever takes its lock first decides whether the helper joins in."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.work: Callable[[], object] | None = work
        self.lock = threading.Lock()
        self.error: BaseException | None = None


_invitations: "queue.SimpleQueue[_Invitation]" = queue.SimpleQueue()
_helpers: list[threading.Thread] = []


def count() -> int:
    return len(os.sched_getaffinity(0))


def together(work: Callable[[], object], threads: int) -> None:
    """Call `work` on this thread, and on as many others, up to `threads` in all, as come in time.

    Each call must take parts of the job until none is left.
    """
    invitations = [_Invitation(work) for _ in range(threads - 1)]
    _hire(len(invitations))
    for each in invitations:
        _invitations.put(each)
    try:
        work()
    finally:
        for each in invitations:
            each.lock.acquire()
            each.work = None
    for each in invitations:
        if each.error is not None:
            raise each.error


def _hire(needed: int) -> None:
    _helpers[:] = filter(threading.Thread.is_alive, _helpers)
    with contextlib.suppress(RuntimeError):  # no thread is to be had, as at exit
        while len(_helpers) < needed:
            start_thread(helper := threading.Thread(target=_help, name="hal-shm-core", daemon=True))
            _helpers.append(helper)


def _help() -> None:
    while True:
        try:
            invitation = _invitations.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return
        if invitation.lock.acquire(blocking=False):
            try:
                assert invitation.work is not None
                invitation.work()
            except BaseException as error:
                invitation.error = error
            invitation.lock.release()


def _start_afresh() -> None:
    global _invitations
    _invitations = queue.SimpleQueue()


os.register_at_fork(after_in_child=_start_afresh)
