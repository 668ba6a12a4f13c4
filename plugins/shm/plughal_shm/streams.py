"""A stream on the CPU: a queue of functions, and a thread that runs them while there are any."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from hal.errors import KernelError

Work: TypeAlias = Callable[[], object]

_IDLE_SECONDS = 1.0


class Stream:
    def __init__(self) -> None:
        self.queued = self.finished = 0
        #: The first command that failed, and how.
        self._failure: tuple[int, KernelError] | None = None
        #: Each command, and whether running it twice does no harm. The first may be running.
        self._queue: deque[tuple[Work, bool]] = deque()
        self._dropped = False
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        _streams.add(self)

    def run(self, work: Work, is_brief: bool, is_repeatable: bool = True) -> None:
        if is_brief and not self._queue:  # waking a thread would take longer
            work()
            return
        with self._changed:
            self._start()
            self._queue.append((work, is_repeatable))
            self.queued += 1
            self._changed.notify_all()

    def wait(self, command: int, timeout: float | None) -> bool:
        if command > self.finished and timeout != 0:
            if self._thread is threading.current_thread():
                raise RuntimeError("A kernel cannot wait for its own stream. Use a callback.")
            with self._changed:
                self._start()
                self._changed.wait_for(lambda: command <= self.finished, timeout)
        return command <= self.finished

    def check(self, command: int) -> None:
        if self._failure is not None and self._failure[0] <= command:
            raise self._failure[1]

    def drop(self) -> None:
        with self._changed:
            self._dropped = True
            self._changed.notify_all()

    def _start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="hal-shm-stream", daemon=True)
            thread.start()
            self._thread = thread

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._dropped, _IDLE_SECONDS)
                # After Ctrl-C in `_start`, another thread may have taken this one's place.
                if self._thread is not threading.current_thread():
                    return
                if not self._queue:
                    self._thread = None
                    return
            try:
                self._queue[0][0]()
            except BaseException as error:
                self._fail(f"A kernel raised {type(error).__name__}: {error}", error)
            with self._changed:
                done = self._queue.popleft()
                self.finished += 1
                self._changed.notify_all()
            del done  # outside the lock, since a finalizer may use the device

    def _fail(self, message: str, cause: BaseException | None) -> None:
        if self._failure is None:
            error = KernelError(f"{message.rstrip('.')}. Its stream has failed: use a new one.")
            error.__cause__ = cause
            self._failure = self.finished + 1, error

    def adopt_in_child(self) -> None:
        """After a fork, the queue goes on in a new thread once it is waited for."""
        self._changed, self._thread = threading.Condition(), None
        self.queued = self.finished + len(self._queue)
        if self._queue and not self._queue[0][1]:
            self._queue[0] = (lambda: None), True
            self._fail("This process was forked while a kernel was running", None)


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
