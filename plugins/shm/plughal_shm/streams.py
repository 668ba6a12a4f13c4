"""A stream on the CPU: a queue of functions, and a thread that runs them while there are any.

It uses only locks and queues that are written in C, which Ctrl-C cannot leave half taken.
"""

import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from hal.errors import KernelError
from hal.plugin import new_lock, start_thread

Work: TypeAlias = Callable[[], object]

_IDLE_SECONDS = 1.0


class Stream:
    def __init__(self) -> None:
        self._finished = 0
        #: The first command that failed, and how.
        self._failure: tuple[int, KernelError] | None = None
        #: Each command's number and work, and whether it may run twice. The first may be running.
        self._queue: deque[tuple[int, Work, bool]] = deque()
        self._dropped = False
        self._forget_threads()
        _streams.add(self)

    def _forget_threads(self) -> None:
        self._lock = new_lock()
        self._doorbell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        #: For each thread that waits, a lock to release and the command that it waits for.
        self._waiters: dict[Any, int] = {}

    def last_command(self) -> int:
        with self._lock:
            return self._queue[-1][0] if self._queue else self._finished

    def run(self, work: Work, is_brief: bool, is_repeatable: bool = True) -> None:
        if is_brief and not self._queue:  # waking a thread would take longer
            work()
            return
        with self._lock:
            if not self._queue:
                self._doorbell.put(None)
            self._queue.append((self.last_command() + 1, work, is_repeatable))
        self._keep_going()

    def wait(self, command: int, timeout: float | None) -> bool:
        if command <= self._finished:
            return True
        self._keep_going()
        if timeout != 0:
            if self._thread is threading.current_thread():
                raise RuntimeError("A kernel cannot wait for its own stream. Use a callback.")
            (waiter := threading.Lock()).acquire()
            with self._lock:
                self._waiters[waiter] = command
            if command > self._finished:
                waiter.acquire(timeout=-1 if timeout is None else timeout)
            with self._lock:
                self._waiters.pop(waiter, None)
        return command <= self._finished

    def check(self, command: int) -> None:
        if self._failure is not None and self._failure[0] <= command:
            raise self._failure[1]

    def drop(self) -> None:
        self._dropped = True
        self._doorbell.put(None)

    def _keep_going(self) -> None:
        if self._thread is not None:
            return
        with self._lock:
            if self._thread is None and self._queue:
                thread = threading.Thread(target=self._serve, name="hal-shm-stream", daemon=True)
                try:
                    start_thread(thread)
                    self._thread = thread
                except RuntimeError as error:  # no thread is to be had, as at exit
                    if isinstance(error.__context__, KeyboardInterrupt):  # or `start` was broken
                        raise error.__context__ from None
                    self._run_all()

    def _run_all(self) -> None:
        while self._queue:
            self._run_first()

    def _serve(self) -> None:
        is_idle = False
        while True:
            with self._lock:
                # After Ctrl-C in `_keep_going`, another thread may have taken this one's place.
                if self._thread is not threading.current_thread():
                    return
                if not self._queue and (is_idle or self._dropped):
                    self._thread = None
                    return
            is_idle = False
            if self._queue:
                self._run_first()
                continue
            try:
                self._doorbell.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                is_idle = True

    def _run_first(self) -> None:
        number, work, _ = self._queue[0]
        try:
            work()
        except BaseException as error:
            self._fail(f"A kernel raised {type(error).__name__}: {error}", error)
        with self._lock:
            self._finished = number
            self._queue.popleft()
            self._wake(number)

    def _wake(self, finished: int) -> None:
        for waiter in [each for each, command in self._waiters.items() if command <= finished]:
            del self._waiters[waiter]
            waiter.release()

    def _fail(self, message: str, cause: BaseException | None) -> None:
        if self._failure is None:
            error = KernelError(f"{message.rstrip('.')}. Its stream has failed: use a new one.")
            error.__cause__ = cause
            self._failure = self._queue[0][0], error

    def adopt_in_child(self) -> None:
        """After a fork, the queue goes on in a new thread once it is asked about."""
        self._forget_threads()
        if self._queue and not self._queue[0][2]:
            self._fail("This process was forked while a kernel was running", None)
            self._queue[0] = self._queue[0][0], (lambda: None), True


class Recording:
    """Stands in for a stream, and is then one command."""

    def __init__(self) -> None:
        self._steps: list[Work] = []

    def run(self, work: Work, is_brief: bool, is_repeatable: bool = True) -> None:
        self._steps.append(work)

    def __call__(self) -> None:
        for step in self._steps:
            step()


_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()


def _adopt_all() -> None:
    for stream in _streams:
        stream.adopt_in_child()


os.register_at_fork(after_in_child=_adopt_all)
