"""Waiting for something that another process has yet to make, such as a bundle or a server."""

import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.02


def poll(attempt: Callable[[], _T | None], timeout: float) -> _T | None:
    """Try at least once, and return the first result that is not None, if one comes in time."""
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE_SECONDS
    while (found := attempt()) is None and (remaining := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, remaining))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return found
