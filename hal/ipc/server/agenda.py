"""The work of a serving process that outlasts the reading of a request, and who does it.

With one thread, the thread that reads the requests does it all, in turns. With more, it only
gathers batches, and the others do the rest. Coroutines have a thread of their own either way.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from queue import SimpleQueue
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from hal._importing import import_late
from hal._native import Lock
from hal._threads import NAP_SECONDS, new_mailbox, start_daemon
from hal.ipc.server.batched import Batched
from hal.ipc.server.batches import Batch
from hal.ipc.server.replies import Job

if TYPE_CHECKING:
    from hal.ipc.server.coroutines import Loop

#: Requests that have come are read for up to so long, before a batch or a stream has its turn.
_READING_SECONDS = 0.001


class Agenda:
    def __init__(self, threads: int, on_exit: Callable[[BaseException], object]) -> None:
        """`on_exit` is given a SystemExit, or the like, from any thread but the reader."""
        self.threads, self._on_exit = threads, on_exit
        self._ready: deque[Callable[[], None]] = deque()
        self._queue: SimpleQueue[Callable[[], None] | None] = new_mailbox()
        self._helpers: list[threading.Thread] = []
        #: By function: the batch that takes the next call. It does until it is full or begins.
        self._open: dict[object, Batch] = {}
        #: Those whose time has not come.
        self._waiting: dict[Batch, None] = {}
        self._due = inf
        self._lock: Any = Lock()
        self._loop: Loop | None = None
        self._was_slow = self._has_filled = False
        #: How many requests have been read, but for those that joined a batch.
        self.ungathered = 0

    def start(self) -> None:
        for _ in range(self.threads if self.threads > 1 else 0):
            self._helpers.append(start_daemon("hal-server", self._help))

    def has_thread(self, thread: threading.Thread) -> bool:
        return thread in self._helpers or (self._loop is not None and thread is self._loop.thread)

    def stop(self) -> None:
        for _ in self._helpers:
            self._queue.put(None)
        if self._loop is not None:
            self._loop.close()

    def loop(self) -> "Loop":
        with self._lock:
            if self._loop is None:  # asyncio is slow to import
                self._loop = import_late("hal.ipc.server.coroutines").Loop(self._on_exit)
            return self._loop

    def soon(self, task: Callable[[], None]) -> None:
        """With one thread, this is for the reader alone."""
        if self.threads == 1:
            self._ready.append(task)
        else:
            self._queue.put(task)

    def gather(self, job: Job, method: Batched, values: Sequence[Any], row: int) -> None:
        with self._lock:
            batch = self._open.get(method.function)
            if batch is None:
                self._open[method.function] = batch = Batch(method, row)
                self._waiting[batch], self._due = None, min(self._due, batch.due)
            is_full = batch.add(job, values)
            self.ungathered -= 1
            if is_full:
                del self._open[method.function]
        if is_full and batch in self._waiting:
            self._has_filled = True
            self._release(batch)

    def drop_unwanted(self) -> None:
        """Answer the calls that were withdrawn as they were being gathered."""
        if self._open:
            with self._lock:
                unwanted = [job for batch in self._open.values() for job in batch.weed()]
            for job in unwanted:
                job.withdraw()
                job.reply_if_heard()

    def hurry(self) -> None:
        """No more calls are expected, so no batch need wait."""
        for batch in list(self._waiting):
            self._release(batch)

    def turn(self, take: Callable[[float], bool]) -> None:
        """Read some requests, and do some of the work. `take` says whether any came in time."""
        self._has_filled = False
        if self._ready:
            has_taken = take(0)
        elif self._waiting:
            has_taken = take(max(self._due - monotonic(), 0))
        else:
            is_alone = self.threads == 1 and self._loop is None  # so nobody else drops its objects
            has_taken = take(inf if is_alone else NAP_SECONDS)
        is_due = bool(self._waiting) and self._due <= monotonic()
        if has_taken and (is_due or (self._was_slow and self._ready)):
            self._take_more(take)
        if is_due:
            self._release_due()
        if self._ready:
            start = monotonic()
            self._ready.popleft()()
            self._was_slow = monotonic() - start > _READING_SECONDS

    def _take_more(self, take: Callable[[float], bool]) -> None:
        """Until a batch is full. Time runs out only if other requests come in between."""
        end, before = monotonic() + _READING_SECONDS, self.ungathered
        while not self._has_filled and (self.ungathered == before or monotonic() < end):
            if not take(0):
                break

    def _release_due(self) -> None:
        now = monotonic()
        for batch in [each for each in self._waiting if each.due <= now]:
            self._release(batch)

    def _release(self, batch: Batch) -> None:
        del self._waiting[batch]
        self._due = min([each.due for each in self._waiting], default=inf)
        self.soon(functools.partial(self._run, batch))

    def _run(self, batch: Batch) -> None:
        with self._lock:
            if self._open.get(batch.method.function) is batch:
                del self._open[batch.method.function]
        if not (rows := batch.begin()):
            return
        try:
            results = batch.method.run(rows)
            if type(results) is CoroutineType:
                batch.turn_gentle()
                self.loop().await_result(batch, results, functools.partial(_take_all, batch))
                return
            batch.take(results)
        except BaseException as error:
            batch.fail(error)
        rows.clear()
        results = None  # either may have the arguments in it, whose leases the replies report
        batch.reply_if_heard()

    def _help(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        if (task := self._queue.get()) is None:
            return False
        try:
            task()
        except BaseException as error:  # such as from sys.exit() in a method
            self._on_exit(error)
        return True


def _take_all(batch: Batch, results: Any) -> bool:
    batch.take(results)
    return True
