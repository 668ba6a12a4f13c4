"""Starting threads, and waiting for them in ways that Ctrl-C cannot break.

`threading.Event` and `Condition` take their locks in Python, where an interrupt leaves them held.
"""

import math
import sys
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

from hal._locks import start
from hal.errors import HalError

_T = TypeVar("_T")

#: Was this Python built to run with no GIL?
FREE_THREADED = "t" in getattr(sys, "abiflags", "")
#: With no GIL, an object that another thread drops is freed only when the thread that made it next
#: runs. So our threads, which make replies and arguments for others, wake after sleeping this long.
NAP_SECONDS = 0.25 if FREE_THREADED else math.inf
#: One that has a mailbox sleeps twice as long each time, up to this.
_LONGEST_NAP_SECONDS = 30.0


def start_daemon(name: str, function: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=name, daemon=True)
    try:
        start(thread)
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # which broke its wait for the thread
            raise error.__context__ from None
        raise HalError(
            f"Could not start a thread: {error}. Close some workers or devices, or raise "
            "`ulimit -u` (in Docker, --pids-limit)."
        ) from None
    return thread


def new_mailbox() -> SimpleQueue[Any]:
    """A queue on which one of our threads sleeps while it is idle."""
    return _RestlessQueue() if FREE_THREADED else SimpleQueue()


class _RestlessQueue(SimpleQueue[_T]):
    def get(self, block: bool = True, timeout: float | None = None) -> _T:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        nap = NAP_SECONDS
        while block and deadline - time.monotonic() > nap:
            try:
                return super().get(True, nap)
            except Empty:
                nap = min(2 * nap, _LONGEST_NAP_SECONDS)
        return super().get(block, max(deadline - time.monotonic(), 0))


class Tally:
    """A count on which `+=` and `-=` are one step with no GIL, as an int's are with one.

    It has no lock, for a finalizer to wait for or a fork to leave held.
    """

    __slots__ = ("_marks",)

    def __init__(self) -> None:
        self._marks: list[None] = []

    def __iadd__(self, count: int) -> Self:
        self._marks.extend([None] * count)
        return self

    def __isub__(self, count: int) -> Self:
        for _ in range(count):
            self._marks.pop()
        return self

    def __bool__(self) -> bool:
        return bool(self._marks)


class Latch:
    """An event that is set once, by any thread."""

    is_set = False

    def __init__(self) -> None:
        self._waiters: list[Any] = []

    def set(self) -> None:
        self.is_set = True
        for waiter in self._waiters.copy():
            _release(waiter)

    def tell(self, waiter: Any) -> None:
        """Have `set` call its `release`, perhaps twice, until `forget`."""
        self._waiters.append(waiter)

    def forget(self, waiter: Any) -> None:
        self._waiters.remove(waiter)

    def wait(self, timeout: float | None = None) -> bool:
        if not self.is_set:
            (waiter := threading.Lock()).acquire()
            self._waiters.append(waiter)
            if not self.is_set:
                _sleep_on(waiter, math.inf if timeout is None else timeout)
            self._waiters.remove(waiter)
        return self.is_set


def _sleep_on(waiter: Any, seconds: float) -> None:
    """With no GIL, a lock spins before it sleeps, and sleeps through a Ctrl-C that came then."""
    deadline = time.monotonic() + seconds
    while seconds > NAP_SECONDS:
        if waiter.acquire(timeout=NAP_SECONDS):
            return
        seconds = deadline - time.monotonic()
    waiter.acquire(timeout=-1 if seconds > threading.TIMEOUT_MAX else max(seconds, 0))


def _release(waiter: Any) -> None:
    try:
        waiter.release()
    except RuntimeError:  # its latch is being set again
        pass


class Race:
    """Which came first? Unlike a lock, it can be asked again after an interrupt."""

    def __init__(self) -> None:
        self._first: dict[None, object] = {}

    def is_won_by(self, runner: object) -> bool:
        return self._first.setdefault(None, runner) is runner

    @property
    def winner(self) -> object:
        return self._first.get(None)
