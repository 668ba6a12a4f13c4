"""Waking asyncio's tasks from other threads."""

import sys
import threading
from collections import deque
from typing import Any


class _Doorbell:
    """Wakes the tasks of one loop with one system call."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self._futures: deque[Any] = deque()
        self._is_rung = False

    def ring(self, future: Any) -> None:
        self._futures.append(future)
        if not self._is_rung:
            try:
                self._is_rung = True
                self.loop.call_soon_threadsafe(self._answer)
            except BaseException:
                self._is_rung = False
                if not self.loop.is_closed():
                    raise

    def _answer(self) -> None:
        self._is_rung = False
        while self._futures:
            if not (future := self._futures.popleft()).done():
                future.set_result(None)


class Sleeper:
    """A task makes it, and awaits its `future`. Any thread may `release` it, and do so again."""

    __slots__ = ("_doorbell", "future")

    def __init__(self) -> None:
        loop = sys.modules["asyncio"].get_running_loop()
        doorbell = getattr(_threads, "doorbell", None)
        if doorbell is None or doorbell.loop is not loop:
            doorbell = _threads.doorbell = _Doorbell(loop)
        self._doorbell, self.future = doorbell, loop.create_future()

    def release(self) -> None:
        self._doorbell.ring(self.future)


_threads = threading.local()
