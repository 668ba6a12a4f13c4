"""The futures that calls and transfers return, and the thread that completes them.

Completing a future takes its lock and runs the user's callbacks. Either may block for any time, so
the threads on which other calls and transfers depend do neither.
"""

import _thread
import logging
import os
import threading
from collections.abc import Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from hal._threads import Latch, Race, start_thread
from hal.errors import ClosedError

_THREAD_NAME = "hal-futures"
_BEGUN, _CANCELLED = object(), object()


class _Guard(_thread.RLock):  # type: ignore[misc]  # it is not final
    """Stands in for a future's condition, whose lock Ctrl-C could leave held."""

    def __init__(self) -> None:
        self.done = Latch()

    def notify_all(self) -> None:
        self.done.set()

    def wait(self, timeout: float | None) -> None:
        """`Pending` has waited already, without the lock."""


class Pending(Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self._guard = _Guard()
        self._condition: Any = self._guard
        self._fate = Race()
        self._pid = os.getpid()

    def begin(self) -> bool:
        """Rule out cancelling, and say whether that came in time. Never blocks."""
        return self._fate.is_won_by(_BEGUN)

    def cancel(self) -> bool:
        if self._fate.is_won_by(_CANCELLED):
            super().cancel()
            with self._guard:
                if self._state == "CANCELLED":  # and `concurrent.futures.wait` is yet to be told
                    self.set_running_or_notify_cancel()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def running(self) -> bool:
        return self._fate.winner is _BEGUN and not self.done()

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        try:
            return super().result(0)
        finally:
            del self  # or its exception, through the traceback, would keep it alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def _wait(self, timeout: float | None) -> None:
        if not self.done():
            if self._pid != os.getpid():
                raise ClosedError(
                    "This future completes only in the process that submitted the work."
                )
            self._guard.done.wait(timeout)


class Completer:
    """Completes futures in the order given."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Pending, bool, Any] | None] = SimpleQueue()
        self._started = False
        self._drained = Latch()

    def start(self) -> None:
        start_thread(_THREAD_NAME, self._run)
        self._started = True

    def complete(self, future: Pending, failed: bool, value: Any) -> None:
        self._queue.put((future, failed, value))

    def stop(self) -> None:
        self._queue.put(None)

    def wait(self, timeout: float | None) -> None:
        """After `stop`, wait for the rest to be completed. A callback cannot, and does not."""
        if self._started and threading.current_thread().name != _THREAD_NAME:
            self._drained.wait(timeout)

    def _run(self) -> None:
        while self._complete_next():
            pass
        self._drained.set()

    def _complete_next(self) -> bool:
        if (item := self._queue.get()) is None:
            return False
        future, failed, value = item
        try:
            (future.set_exception if failed else future.set_result)(value)
        except BaseException:  # a callback's SystemExit, say, which must not strand the others
            logging.getLogger("hal").exception("A callback of %r raised", future)
        return True
