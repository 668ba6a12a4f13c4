"""The futures that calls and transfers return, and the thread that completes them.

Completing a future may run the user's callbacks, which may block for any time. The threads on which
other calls and transfers depend leave that to the completer's.
"""

import _thread
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from queue import SimpleQueue
from typing import Any

from hal._threads import Latch, start_thread
from hal.errors import ClosedError

_THREAD_NAME = "hal-futures"
_BEGUN, _CANCELLED = object(), object()


class _Guard(_thread.RLock):  # type: ignore[misc]  # it is not final
    """Stands in for a future's condition, whose lock Ctrl-C could leave held."""

    #: Made by the first thread that has to wait.
    done: Latch | None = None

    def notify_all(self) -> None:
        if self.done is not None:
            self.done.set()

    def wait(self, timeout: float | None) -> None:
        """`Pending` has waited already, without the lock."""


class Pending(Future[Any]):
    _state, _result, _exception = "PENDING", None, None
    #: Tries, for a moment, to complete it on the thread that waits for it.
    hurry: Callable[[], None] | None = None

    def __init__(self) -> None:
        # Not `Future.__init__`, whose condition takes a fifth as long to make as a whole call.
        self._condition: Any = _Guard()
        self._waiters = []
        self._done_callbacks: list[Any] = []
        self._pid = os.getpid()

    def begin(self) -> bool:
        """Rule out cancelling, and say whether that came in time. Never blocks."""
        return self.__dict__.setdefault("_fate", _BEGUN) is _BEGUN

    def cancel(self) -> bool:
        if self.__dict__.setdefault("_fate", _CANCELLED) is _CANCELLED:
            super().cancel()
            with self._condition:
                if self._state == "CANCELLED":  # and `concurrent.futures.wait` is yet to be told
                    self.set_running_or_notify_cancel()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        # asyncio refuses to pass a StopIteration on, and its waiter would then never wake.
        relay: Future[None] = Future()
        relay.add_done_callback(lambda _: relay.cancelled() and self.cancel())
        self.add_done_callback(lambda _: _finish(relay))
        yield from asyncio.wrap_future(relay).__await__()
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def running(self) -> bool:
        return self.__dict__.get("_fate") is _BEGUN and not self.done()

    def result(self, timeout: float | None = None) -> Any:
        if self._state != "FINISHED":
            self._wait(timeout)
        if self._state == "FINISHED" and self._exception is None:
            return self._result
        try:
            return super().result(0)
        finally:
            del self  # or its exception, through the traceback, would keep it alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def finish_if_unwatched(self, result: Any) -> bool:
        """Set the result, unless that would take running anyone's code. Say whether it is set."""
        with self._condition:
            if self._waiters or self._done_callbacks:
                return False
            self._result, self._state = result, "FINISHED"
        self.wake()
        return True

    def wake(self) -> None:
        self._condition.notify_all()

    def _wait(self, timeout: float | None) -> None:
        if (hurry := self.hurry) is not None and timeout != 0 and self._state == "PENDING":
            hurry()
        if self._state == "PENDING":
            if self._pid != os.getpid():
                raise ClosedError(
                    "This future completes only in the process that submitted the work."
                )
            latch = self._condition.__dict__.setdefault("done", Latch())
            if not self.done():
                latch.wait(timeout)


def _finish(relay: Future[None]) -> None:
    with contextlib.suppress(InvalidStateError):  # its waiter has been cancelled
        relay.set_result(None)


class Completer:
    """Completes futures in the order given."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Pending, bool, Any] | None] = SimpleQueue()
        self._started = False
        self._given = self._completed = 0
        self._drained = Latch()

    def start(self) -> None:
        start_thread(_THREAD_NAME, self._run)
        self._started = True

    def complete(self, future: Pending, failed: bool, value: Any) -> None:
        self._given += 1
        self._queue.put((future, failed, value))

    def succeed_at_once(self, future: Pending, value: Any) -> bool:
        """On this thread, if that cannot block and keeps the order. Not for the main thread."""
        # Ctrl-C in `concurrent.futures.wait` may have left the guard held.
        if not (self.is_idle() and future._condition.acquire(blocking=False)):
            return False
        try:
            return future.finish_if_unwatched(value)
        finally:
            future._condition.release()

    def is_idle(self) -> bool:
        """For the one thread that calls `complete`."""
        return self._completed == self._given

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
        self._completed += 1
        return True
