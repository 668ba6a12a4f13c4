"""A lock that Ctrl-C cannot leave held, as long as it is taken by `with`."""

import _thread
import sys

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
