"""Starting threads, and waiting for them in ways that Ctrl-C cannot break.

`threading.Event` and `Condition` take their locks in Python, where an interrupt leaves them held.
"""

import threading
from collections.abc import Callable
from typing import Any

from hal.errors import HalError


def start_thread(name: str, function: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # which broke its wait for the thread
            raise error.__context__ from None
        raise HalError(
            f"Could not start a thread: {error}. Close some workers or devices, or raise "
            "`ulimit -u` (in Docker, --pids-limit)."
        ) from None
    return thread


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
                is_endless = timeout is None or timeout > threading.TIMEOUT_MAX
                waiter.acquire(timeout=-1 if is_endless else max(timeout or 0, 0))
            self._waiters.remove(waiter)
        return self.is_set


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
