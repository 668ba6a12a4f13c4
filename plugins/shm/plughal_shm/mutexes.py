"""A lock between threads that Ctrl-C cannot leave held. The core has its like, which is private."""

import _thread
import sys


class _GaplessRLock(_thread.RLock):  # type: ignore[misc]  # it is not final
    """Python 3.14 may run a signal's handler between an `__enter__` in C and its `with` block.

    No handler runs after an operator, or as a Python function returns.
    """

    __slots__ = ()
    __pos__ = _thread.RLock.acquire

    def __enter__(self) -> bool:  # type: ignore[override]
        return +self


RLock: type[_thread.RLock] = _GaplessRLock if sys.version_info[:2] == (3, 14) else _thread.RLock
