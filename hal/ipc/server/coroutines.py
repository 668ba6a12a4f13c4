"""The event loop on which a process's async methods run, on a thread of its own."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from hal._threads import FREE_THREADED, start_daemon
from hal.ipc.server.batches import Batch
from hal.ipc.server.cancelling import current
from hal.ipc.server.replies import Job
from hal.ipc.server.streams import Stream

#: A task whose caller has given up has between one and two of these to notice, and return.
_LOOK_SECONDS = 0.1
#: For the tasks that are left to clean up, when serving ends.
_CLOSE_SECONDS = 2.0
_ITEMS_PER_TURN = 8


class Loop:
    def __init__(self, on_exit: Callable[[BaseException], object]) -> None:
        self._on_exit = on_exit
        #: Each with its work, and how many looks have found that to be cancelled.
        self._tasks: dict[asyncio.Task[None], tuple[Job | Batch, int]] = {}
        #: Those that are closing their generators, and so are left alone.
        self._winding_up: set[asyncio.Task[Any] | None] = set()
        self._is_looking = False
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop, self._closing = self._runner.get_loop(), asyncio.Event()
        self.thread = start_daemon("hal-async", self._run)

    def await_result(
        self, work: Job | Batch, coroutine: Coroutine[Any, Any, Any], take: Callable[[Any], bool]
    ) -> None:
        """`take` is given the result, and says whether the work is ready for its reply."""
        self._loop.call_soon_threadsafe(self._begin, work, _result_of(work, coroutine, take))

    def pump(self, stream: Stream, source: AsyncGenerator[Any, Any]) -> None:
        may_go = asyncio.Event()
        stream.wake = lambda _: self._call_soon(may_go.set)
        self._loop.call_soon_threadsafe(
            self._begin, stream.job, _pump(stream, source, may_go, self._winding_up)
        )

    def close(self) -> None:
        """Cancel every task."""
        self._call_soon(self._closing.set)
        self.thread.join(_CLOSE_SECONDS)

    def _call_soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # it has been closed
            self._loop.call_soon_threadsafe(function)

    def _run(self) -> None:
        try:
            with self._runner:
                self._runner.run(self._serve())
        except BaseException as error:  # such as from sys.exit() in a method
            self._on_exit(error)

    async def _serve(self) -> None:
        await self._closing.wait()
        for task, (work, count) in self._tasks.items():
            self._tasks[task] = work, 2
            if count < 2 and task not in self._winding_up:
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _begin(self, work: Job | Batch, coroutine: Coroutine[Any, Any, None]) -> None:
        current.set(work)  # which the task copies
        task = self._loop.create_task(coroutine)
        self._tasks[task] = work, 0
        task.add_done_callback(self._forget)
        if not self._is_looking:
            self._look_later()

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        self._winding_up.discard(task)
        if not task.cancelled():
            task.exception()  # which `_run` passes on, so that asyncio need not log it

    def _look_later(self) -> None:
        self._is_looking = bool(self._tasks) or FREE_THREADED  # see NAP_SECONDS
        if self._is_looking:
            self._loop.call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        for task, (work, count) in self._tasks.items():
            if task not in self._winding_up and work.is_cancelled():
                self._tasks[task] = work, count + 1
                if count == 1:
                    task.cancel()
        self._look_later()


async def _result_of(
    work: Job | Batch, coroutine: Coroutine[Any, Any, Any], take: Callable[[Any], bool]
) -> None:
    try:
        if not take(await coroutine):
            return
    except BaseException as error:
        _note_failure(work, error)
    work.reply_if_heard()


async def _pump(
    stream: Stream, source: AsyncGenerator[Any, Any], may_go: asyncio.Event, winding_up: set[Any]
) -> None:
    job = stream.job
    try:
        await _offer_items(stream, source, may_go)
    except BaseException as error:
        _note_failure(job, error)
    winding_up.add(asyncio.current_task())
    try:
        job.is_own = False
        await source.aclose()
    except BaseException as error:
        _note_failure(job, error)
    stream.end()


async def _offer_items(
    stream: Stream, source: AsyncGenerator[Any, Any], may_go: asyncio.Event
) -> None:
    job, end = stream.job, object()
    next_item = functools.partial(anext, source, end)
    while True:
        while stream.pause():
            await may_go.wait()
            may_go.clear()
        if stream.must_stop():
            break
        job.is_own = False
        job.resume(job.rest(), True)
        try:
            if (item := await next_item()) is end:
                break
            stream.offer(item)
        finally:
            item = None
            stream.rest()
        if job.parts % _ITEMS_PER_TURN == 0:  # or one that never awaits would hold up the rest
            await asyncio.sleep(0)
    stream.stop()


def _note_failure(work: Job | Batch, error: BaseException) -> None:
    if isinstance(error, asyncio.CancelledError) and work.is_cancelled():
        work.withdraw()
    else:
        work.fail(error)
