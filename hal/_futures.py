"""The futures that calls and transfers return, and the thread that completes them.

Completing a future takes its lock and runs the user's callbacks. Either may block for any time, so
the threads on which other calls and transfers depend do neither.
"""

import logging
import os
import threading
from collections.abc import Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from hal.errors import ClosedError

_THREAD_NAME = "hal-futures"


class Pending(Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        #: Goes to whichever comes first of `begin` and `cancel`.
        self._claim = threading.Lock()
        self._begun = False
        self._pid = os.getpid()

    def begin(self) -> bool:
        """Rule out cancelling, and say whether that came in time. Never blocks."""
        self._begun = self._begun or self._claim.acquire(blocking=False)
        return self._begun

    def cancel(self) -> bool:
        if self._claim.acquire(blocking=False):
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def running(self) -> bool:
        return self._begun and not self.done()

    def result(self, timeout: float | None = None) -> Any:
        self._check_process()
        try:
            return super().result(timeout)
        finally:
            del self  # or its exception, through the traceback, would keep it alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _check_process(self) -> None:
        if self._pid != os.getpid() and not self.done():
            raise ClosedError("This future completes only in the process that submitted the work.")


class Completer:
    """Completes futures in the order given."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Pending, bool, Any] | None] = SimpleQueue()
        self._started = False
        self._drained = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True).start()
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
