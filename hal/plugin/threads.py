"""Locks and threads for backends, which are safe from Ctrl-C on every version of Python."""

import threading

from hal._locks import RLock, start


def new_lock() -> "threading.RLock":
    """Return a reentrant lock. If it is taken by `with`, Ctrl-C never leaves it held.

    On Python 3.14, that is not true of the standard library's locks.
    """
    return RLock()


def start_thread(thread: threading.Thread) -> None:
    """Call `thread.start()`, so that Ctrl-C cannot keep other threads from starting.

    The thread gets none of the caller's context variables, on a free-threaded build too.
    """
    start(thread)
