"""A pool of workers, in the place of ProcessPoolExecutor."""

import concurrent.futures
import functools
import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from hal._checks import check_call_timeout, check_count
from hal.ipc.client.parent import Plan
from hal.ipc.client.process import Surroundings
from hal.ipc.client.recipe import write_recipe
from hal.plugin.discovery import host_hooks
from hal.serving.cores import thread_settings, usable_cores
from hal.serving.scheduler import Scheduler
from hal.serving.tasks import Habits, Runner, describe_task, run_chunk

_Result = TypeVar("_Result")
#: With so many tasks to come, `map` lets results gather: being woken costs more than a brief task.
_MANY_TASKS, _GATHER_SECONDS = 100, 0.001
_REMEDY = "To share a lock or a queue, use a multiprocessing.Manager's; for memory, shared_array."


class Executor(concurrent.futures.Executor):
    """A pool of processes that takes ProcessPoolExecutor's arguments. `mp_context` is ignored.

    A crash, or a task that runs for over `task_timeout` seconds, fails that one task.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        task_timeout: float | None = None,
    ) -> None:
        #: Dask reads it by this name.
        self._max_workers = count = _positive("max_workers", max_workers) or usable_cores()
        allowance = _positive("max_tasks_per_child", max_tasks_per_child) or math.inf
        timeout = check_call_timeout(task_timeout, "task_timeout")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}.")
        host_hooks()
        arguments = initializer, tuple(initargs), Habits.of_this_process()
        recipe = write_recipe(Runner, arguments, {}, "The initializer and its arguments", _REMEDY)
        self._scheduler = scheduler = Scheduler(allowance)
        weakref.finalize(self, scheduler.close_later).atexit = False
        scheduler.start(count, Plan(recipe, Surroundings(thread_settings(count)), True), timeout)

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        """Return a future for `fn(*args, **kwargs)`. Leave its arrays alone until it is done."""
        self._scheduler.check_open()
        try:
            work = describe_task(fn, args, kwargs)
        except TypeError as error:
            return self._scheduler.refuse(error)
        return self._scheduler.submit(work)

    def map(
        self,
        fn: Callable[..., _Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_Result]:
        """Like the built-in `map`. Each task has `chunksize` items.

        With `buffersize`, only that many tasks are submitted ahead of the result that is next.
        `timeout` is for all of the results, from now.
        """
        size, ahead = _positive("chunksize", chunksize), _positive("buffersize", buffersize)
        deadline = None if timeout is None else time.monotonic() + timeout
        items: Iterator[Any] = zip(*iterables)
        submit: Callable[..., Any] = functools.partial(self.submit, fn)
        if is_chunked := size not in (None, 1):
            take = functools.partial(itertools.islice, items, size)
            items = zip(iter(lambda: tuple(take()), ()))
            submit = functools.partial(cast(Any, self.submit), run_chunk, fn)
        later: Iterator[Future[Any]] = itertools.starmap(submit, items)
        results = _in_order(deque(itertools.islice(later, ahead)), later, deadline)
        return _flattened(results) if is_chunked else results

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the workers once those taken are done or cancelled."""
        self._scheduler.shutdown(wait, cancel_futures)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # Ctrl-C does not reach the workers, so nothing else would stop them.
        try:
            if kind is None or not issubclass(kind, KeyboardInterrupt):
                self.shutdown()
                return
        except KeyboardInterrupt:
            self._scheduler.abort()
            raise
        self._scheduler.abort()

    def __reduce__(self) -> Any:
        raise TypeError("An executor belongs to the process that made it, and cannot be pickled.")

    def __repr__(self) -> str:
        return f"<hal.Executor of {self._max_workers} worker{'s' * (self._max_workers > 1)}>"


def _in_order(
    futures: "deque[Future[Any]]", later: Iterator[Future[Any]], deadline: float | None
) -> Iterator[Any]:
    try:
        yield from _results(futures, later, deadline)
    finally:
        _cancel_all(futures)


def _results(
    futures: "deque[Future[Any]]", later: Iterator[Future[Any]], deadline: float | None
) -> Iterator[Any]:
    while futures:
        futures.extend(itertools.islice(later, 1))
        if len(futures) > _MANY_TASKS and not futures[0].done():
            time.sleep(_GATHER_SECONDS)
        futures[0].exception(None if deadline is None else deadline - time.monotonic())
        yield futures.popleft().result()  # so that nothing here keeps it


def _cancel_all(futures: "deque[Future[Any]]") -> None:
    while futures:
        futures.pop().cancel()


def _flattened(chunks: Iterator[list[Any]]) -> Iterator[Any]:
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()


def _positive(name: str, count: int | None) -> int | None:
    if count is not None and (
        (isinstance(count, int) and count < 0) or not check_count(name, count)
    ):
        raise ValueError(f"{name} must be greater than 0, not {count}.")
    return count
