"""The work of a serving process that outlasts the reading of a request, and who does it.

With one thread, the thread that reads the requests does it all, in turns. With more, it only
gathers batches, and the others do the rest. Coroutines have a thread of their own either way.
"""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from hal._importing import import_late
from hal._threads import start_thread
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
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._helpers: list[threading.Thread] = []
        #: By function: the batch that takes the next call. It does until it is full or begins.
        self._open: dict[object, Batch] = {}
        #: Those whose time has not come.
        self._waiting: dict[Batch, None] = {}
        self._lock = threading.Lock()
        self._loop: Loop | None = None
        self._was_slow = False

    def start(self) -> None:
        for _ in range(self.threads if self.threads > 1 else 0):
            self._helpers.append(start_thread("hal-server", self._help))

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
            if (batch := self._open.get(method.function)) is None:
                self._open[method.function] = batch = Batch(method, row)
                self._waiting[batch] = None
            if is_full := batch.add(job, values):
                del self._open[method.function]
        if is_full and batch in self._waiting:
            self._release(batch)

    def turn(self, take: Callable[[float], bool]) -> None:
        """Read some requests, and do some of the work. `take` says whether any came in time."""
        has_taken = take(self._patience() if self._ready or self._waiting else math.inf)
        if has_taken and (self._waiting or (self._ready and self._was_slow)):
            self._take_more(take)
        if self._waiting:
            now = monotonic()
            for batch in [each for each in self._waiting if each.due <= now]:
                self._release(batch)
        if self._ready:
            start = monotonic()
            self._ready.popleft()()
            self._was_slow = monotonic() - start > _READING_SECONDS

    def _take_more(self, take: Callable[[float], bool]) -> None:
        end, count = monotonic() + _READING_SECONDS, len(self._ready)
        while len(self._ready) <= count + self._was_slow and monotonic() < end and take(0):
            pass

    def _patience(self) -> float:
        if self._ready:
            return 0
        return max(min([batch.due for batch in self._waiting]) - monotonic(), 0)

    def _release(self, batch: Batch) -> None:
        del self._waiting[batch]
        self.soon(functools.partial(self._run, batch))

    def _run(self, batch: Batch) -> None:
        with self._lock:
            if self._open.get(batch.method.function) is batch:
                del self._open[batch.method.function]
        if not (rows := batch.begin()):
            return
        try:
            if type(results := batch.method.run(rows)) is CoroutineType:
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
