"""Finishing transfers off the caller's thread, on pooled substreams, so that compute goes on."""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from hal._exiting import Stage, at_exit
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
        self._spare: list[Timeline] = []
        self._completer: tuple[int, Completer] | None = None

    def start(self, timeline: Timeline, reads: Sequence[Span], work: Callable[[], Any]) -> Pending:
        """Do `work` after all that is now on a stream. Only later writes to `reads` wait for it."""
        context, future = self._context, Pending()
        if position.number != math.inf:  # all that comes after waits for the callback
            try:
                finish(context, timeline)
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            return future

        event = record(context, timeline)

        def run() -> None:
            substream = None
            try:
                substream = self._substream()
                with as_callback(context, substream, entry.number, is_cleared=True):
                    event.synchronize()
                    completer.complete(future, False, work())
            except BaseException as error:
                completer.complete(future, True, error)
            if substream is not None:
                self._give_back(substream)

        entry = Entry(run, reads, after=(timeline, event._number))
        with context.lock:
            context.check_open()
            completer = self._running_completer()
            context.backlog.add(("transfers", timeline), entry)
        return future

    def close(self) -> None:
        """Once the device has drained, see the futures through."""
        started, self._completer = self._completer, None
        if started is not None and started[0] == os.getpid():
            started[1].stop()
            started[1].wait(None)

    def _substream(self) -> Timeline:
        with self._context.lock:
            return self._spare.pop() if self._spare else self._context.new_timeline()

    def _give_back(self, substream: Timeline) -> None:
        if substream.is_doomed or len(self._spare) >= _SPARE_SUBSTREAMS:
            self._context.retire(substream)
        else:
            self._spare.append(substream)

    def _running_completer(self) -> Completer:
        if self._completer is None or self._completer[0] != os.getpid():
            completer = Completer()
            completer.start()
            weakref.finalize(self, completer.stop).atexit = False
            self._completer = os.getpid(), completer
            _in_use.add(self)
        return self._completer[1]


_in_use = weakref.WeakSet[Background]()


@at_exit(Stage.FUTURES)
def _see_futures_through() -> None:
    for background in list(_in_use):
        background.close()
