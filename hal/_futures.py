"""The futures that calls and transfers return, and the thread that completes them.

Completing a future may run the user's callbacks, which may block for any time. The threads on which
other calls and transfers depend leave that to the completer's.
"""

import contextlib
import functools
import logging
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from hal._importing import import_late
from hal._locks import RLock
from hal._sleepers import Sleeper
from hal._threads import Latch, new_mailbox, start_daemon
from hal.errors import ClosedError

_THREAD_NAME = "hal-futures"
_PENDING, _FINISHED = "PENDING", "FINISHED"
_CANCELLED = "CANCELLED", "CANCELLED_AND_NOTIFIED"
#: Stands for this process. A forked child gets another.
_process = object()


class _Guard(RLock):  # type: ignore[misc, valid-type]  # it is not final
    """Stands in for a future's condition, whose lock Ctrl-C could leave held."""

    def __init__(self) -> None:
        self.waiters: list[Any] = []
        self.callbacks: list[Any] = []
        self.latch = Latch()

    def notify_all(self) -> None:
        self.latch.set()

    def wait(self, timeout: float | None) -> None:
        """`Pending` has waited already, without the lock."""


class Pending(Future[Any]):
    """Work that has begun. A subclass may allow it to be cancelled.

    Most futures are only ever asked for their results. So the lock and the lists that `Future`
    makes at once, which take as long as a whole call, are made when something first uses them.
    """

    _state, _result, _exception = _PENDING, None, None
    _latch: Latch | None = None

    def __init__(self) -> None:
        self._process = _process

    def done(self) -> bool:
        return self._state != _PENDING

    def cancelled(self) -> bool:
        return self._state in _CANCELLED

    def running(self) -> bool:
        return self._state == _PENDING

    def cancel(self) -> bool:
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        if self._state == _PENDING:
            self._wait(timeout)
        if self._state == _FINISHED and self._exception is None:
            return self._result
        try:
            return super().result(0)
        finally:
            del self  # or its exception, through the traceback, would keep it alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state == _PENDING:
            self._wait(timeout)
        return self._exception if self._state == _FINISHED else super().exception(0)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        # `asyncio.wait` takes this for one of its own futures, whose callbacks run on the loop.
        if getattr(fn, "__module__", None) == "asyncio.tasks":
            fn = _OnLoop(fn)
        super().add_done_callback(fn)

    def remove_done_callback(self, fn: object) -> int:
        """As on an asyncio future, for `asyncio.wait`."""
        with (guard := self._condition):
            before = guard.callbacks
            # A new list, since the completer may be going through the old one.
            guard.callbacks = list(filter(lambda f: getattr(f, "on_loop", f) != fn, before))
            return len(before) - len(guard.callbacks)

    def __await__(self) -> Generator[Any, None, Any]:
        asyncio = sys.modules.get("asyncio") or import_late("asyncio")
        if self._state == _PENDING:
            self._check_at_home()
            latch, sleeper = self.__dict__.setdefault("_latch", Latch()), Sleeper()
            latch.tell(sleeper)
            try:
                self._watch()
                if self._state == _PENDING:
                    yield from sleeper.future
            except asyncio.CancelledError:
                self.cancel()
                raise
            finally:
                latch.forget(sleeper)
        if self._state == _FINISHED and self._exception is None:
            return self._result
        if self._state in _CANCELLED:
            raise asyncio.CancelledError
        return self.result()

    def succeed(self, result: Any, completer: "Completer") -> None:
        """On this thread, if that keeps the order and cannot run anyone's code."""
        self._result = result
        if completer.backlog or not self.__dict__.setdefault("_is_unwatched", True):
            completer.complete(self, False, result)
            return
        self._state = _FINISHED
        if self._latch is not None:
            self._latch.set()

    def notify_waiters(self) -> None:
        if self._latch is not None:
            self._latch.set()

    def mark_cancelled(self) -> None:
        Future.cancel(self)
        with self._condition:
            if self._state == _CANCELLED[0]:  # and `concurrent.futures.wait` is yet to be told
                self.set_running_or_notify_cancel()

    @property
    def _condition(self) -> Any:  # type: ignore[override]
        own = self.__dict__
        if "_guard" not in own:
            if own.setdefault("_is_unwatched", False):  # so the result is in place
                self._state = _FINISHED
            self._watch()
            guard = _Guard()
            guard.latch = own.setdefault("_latch", guard.latch)
            own.setdefault("_guard", guard)
        return own["_guard"]

    @property
    def _waiters(self) -> Any:  # type: ignore[override]
        return self._condition.waiters

    @property
    def _done_callbacks(self) -> Any:
        return self._condition.callbacks

    def _hurry(self, seconds: float) -> None:
        """Try to complete it on this thread, which would otherwise sleep."""

    def _watch(self) -> None:
        """Somebody wants to hear at once when it is done."""

    def _is_at_home(self) -> bool:
        return self._process is _process

    def _check_at_home(self) -> None:
        if self._process is not _process:
            raise ClosedError("This future completes only in the process that submitted the work.")

    def _wait(self, timeout: float | None) -> None:
        self._check_at_home()
        if timeout is None:
            self._hurry(math.inf)
        elif timeout > 0:
            deadline = time.monotonic() + timeout
            self._hurry(timeout)
            timeout = deadline - time.monotonic()
        if self._state == _PENDING:
            latch = self.__dict__.setdefault("_latch", Latch())
            self._watch()
            if self._state == _PENDING:
                latch.wait(timeout)


class _OnLoop:
    """A callback that must run on the event loop of the thread that added it."""

    def __init__(self, callback: Callable[[Future[Any]], object]) -> None:
        self.on_loop, self._loop = callback, sys.modules["asyncio"].get_running_loop()

    def __call__(self, future: Future[Any]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self.on_loop, future)


class Completer:
    """Completes futures in the order given. One that is given twice keeps its first outcome."""

    def __init__(self) -> None:
        #: The first may be running.
        self.backlog: deque[tuple[Pending, Callable[[], None]]] = deque()
        #: Says whether to go on.
        self._doorbell: SimpleQueue[bool] = new_mailbox()
        self._started = False
        self._drained = Latch()

    def start(self) -> None:
        start_daemon(_THREAD_NAME, self._run)
        self._started = True

    def complete(self, future: Pending, failed: bool, value: Any) -> None:
        self._add(
            future, functools.partial(future.set_exception if failed else future.set_result, value)
        )

    def cancel(self, future: Pending) -> None:
        self._add(future, future.mark_cancelled)

    def stop(self) -> None:
        self._doorbell.put(False)

    def wait(self, timeout: float | None) -> None:
        """After `stop`, wait for the rest to be completed. A callback cannot, and does not."""
        if self._started and threading.current_thread().name != _THREAD_NAME:
            self._drained.wait(timeout)

    def _add(self, future: Pending, action: Callable[[], None]) -> None:
        self.backlog.append((future, action))
        self._doorbell.put(True)

    def _run(self) -> None:
        is_wanted = True
        while is_wanted:
            is_wanted = self._doorbell.get()
            while self.backlog:
                _complete(*self.backlog[0])
                self.backlog.popleft()
        self._drained.set()


def _complete(future: Pending, action: Callable[[], None]) -> None:
    try:
        if not future.done():
            action()
        else:  # Ctrl-C stopped the thread that finished it
            future.notify_waiters()
    except BaseException:  # a callback's SystemExit, say, which must not strand the others
        logging.getLogger("hal").exception("A callback of %r raised", future)


def _note_fork() -> None:
    global _process
    _process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
