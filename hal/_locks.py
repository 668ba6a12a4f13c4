"""Taking a lock by `with`, and starting a thread, so that Ctrl-C leaves no lock held."""

import _thread
import sys
import threading
from contextvars import Context
from typing import Any

#: Python 3.14 alone may run a signal's handler after an `__enter__` that is written in C, before
#: the `with` block has begun, and then never calls `__exit__` (CPython's gh-148874).
WITH_HAS_A_GAP = sys.version_info[:2] == (3, 14)


class _GaplessRLock(_thread.RLock):  # type: ignore[misc]  # it is not final
    """No handler runs after an operator, or as a Python function returns."""

    __slots__ = ()
    __pos__ = _thread.RLock.acquire

    def __enter__(self) -> bool:  # type: ignore[override]
        return +self


RLock: type[_thread.RLock] = _GaplessRLock if WITH_HAS_A_GAP else _thread.RLock


def start(thread: threading.Thread) -> None:
    """Start it with none of this thread's context variables, which a free-threaded build copies."""
    if not WITH_HAS_A_GAP:
        Context().run(thread.start)
        return
    lock: Any = vars(threading)["_active_limbo_lock"]
    was_held = lock._is_owned()
    try:
        Context().run(thread.start)
    except BaseException:
        if lock._is_owned() and not was_held:  # by that gap, and then no thread could start or end
            lock.release()
        raise
