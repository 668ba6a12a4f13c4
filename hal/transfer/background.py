"""Finishing transfers off the caller's thread, on pooled substreams, so that compute goes on."""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from hal._exiting import Stage, at_exit
from hal._futures import Completer, Pending
from hal.engine.backlog import Entry, position
from hal.engine.blocks import Span
from hal.engine.events import Marker, as_callback
from hal.engine.memory import Engine
from hal.engine.queue import Queue
from hal.engine.timeline import Timeline

_SPARE_SUBSTREAMS = 4


class Background:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._spare: list[Timeline] = []
        self._completer: tuple[int, Completer] | None = None

    def start(self, queue: Queue, reads: Sequence[Span], work: Callable[[Queue], Any]) -> Pending:
        """Do `work` after all that is now on a stream. Only later writes to `reads` wait for it."""
        engine, future = self._engine, Pending()
        if position.is_callback:  # all that comes after waits for the callback
            try:
                queue.finish()
                future.set_result(work(queue))
            except Exception as error:
                future.set_exception(error)
            return future

        marker, timeline = Marker(queue), queue.timeline

        def run() -> None:
            substream = None
            try:
                substream = self._substream()
                with as_callback(own := Queue(engine, substream), entry.number, is_cleared=True):
                    marker.wait(math.inf)
                    completer.complete(future, False, work(own))
            except BaseException as error:
                completer.complete(future, True, error)
            if substream is not None:
                self._give_back(substream)

        entry = Entry(run, reads, after=(timeline, marker.number))
        with engine.lock:
            engine.check_open()
            completer = self._running_completer()
            engine.backlog.add(("transfers", timeline), entry)
        return future

    def close(self) -> None:
        """Once the device has drained, see the futures through."""
        started, self._completer = self._completer, None
        if started is not None and started[0] == os.getpid():
            started[1].stop()
            started[1].wait(None)

    def _substream(self) -> Timeline:
        with self._engine.lock:
            return self._spare.pop() if self._spare else self._engine.new_timeline()

    def _give_back(self, substream: Timeline) -> None:
        if substream.is_doomed or len(self._spare) >= _SPARE_SUBSTREAMS:
            self._engine.retire(substream)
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
