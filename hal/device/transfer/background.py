"""Finishing transfers off the caller's thread, on pooled substreams, so that compute goes on."""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from hal._futures import Completer, Pending
from hal.device.backlog import Entry, position
from hal.device.commands import as_callback, finish
from hal.device.context import Context, Span
from hal.device.stream import record
from hal.device.timeline import Timeline

_SPARE_SUBSTREAMS = 4


class Background:
    def __init__(self, context: Context) -> None:
        self._context = context
        #: For each stream with transfers pending: its substream, and how many there are.
        self._busy: dict[Timeline, tuple[Timeline, int]] = {}
        self._spare: list[Timeline] = []
        self._completer: tuple[int, Completer] | None = None

    def start(self, timeline: Timeline, reads: Sequence[Span], work: Callable[[], Any]) -> Pending:
        """Do `work` after all that is now on a stream. Only later writes to `reads` wait for it."""
        context, future = self._context, Pending()
        future.begin()
        if position.number != math.inf:  # all that comes after waits for the callback
            try:
                finish(context, timeline)
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            return future

        event = record(context, timeline)
        with context.lock:
            context.check_open()
            completer = self._running_completer()
            substream, count = self._busy.get(timeline) or (self._substream(), 0)

            def run() -> None:
                try:
                    with as_callback(context, substream, entry.number):
                        event.synchronize()
                        completer.complete(future, False, work())
                except BaseException as error:
                    completer.complete(future, True, error)
                self._release(timeline)

            entry = Entry(run, reads, after=(timeline, event._number))
            context.backlog.add(substream, entry)
            self._busy[timeline] = substream, count + 1
        return future

    def close(self) -> None:
        """Once the device has drained, see the futures through."""
        started, self._completer = self._completer, None
        if started is not None and started[0] == os.getpid():
            started[1].stop()
            started[1].wait(None)

    def _substream(self) -> Timeline:
        return self._spare.pop() if self._spare else self._context.new_timeline()

    def _release(self, timeline: Timeline) -> None:
        with self._context.lock:
            substream, count = self._busy.pop(timeline)
            if count > 1 and substream.failure is None:
                self._busy[timeline] = substream, count - 1
            elif substream.failure is None and len(self._spare) < _SPARE_SUBSTREAMS:
                self._spare.append(substream)
            else:
                self._context.retire(substream)

    def _running_completer(self) -> Completer:
        if self._completer is None or self._completer[0] != os.getpid():
            completer = Completer()
            completer.start()
            weakref.finalize(self, completer.stop).atexit = False
            self._completer = os.getpid(), completer
        return self._completer[1]
