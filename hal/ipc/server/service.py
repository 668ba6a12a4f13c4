"""The life of a named server, with replicas or without: it is run once, and stopped."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from hal._threads import Latch, Race, start_daemon
from hal.errors import ClosedError
from hal.ipc.server.door import Door, knock
from hal.ipc.wire.board import STOPPING

#: How often `close` wakes the loop again.
_WAKE_SECONDS = 0.5


class Service:
    def __init__(self, door: Door) -> None:
        self.door, self.finished = door, Latch()
        #: Between `run` and `close`.
        self._claim = Race()
        self._pid = os.getpid()
        self._runner: threading.Thread | None = None
        self._is_stopping = False

    def count_clients(self) -> int:
        raise NotImplementedError

    def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        ticket = object()
        try:
            if not self._claim.is_won_by(ticket):
                name = self.door.name
                raise ClosedError(f"Server {name!r} has been run or closed. Make another.")
            self._runner = threading.current_thread()
            self._serve(on_ready)
        finally:
            if self._claim.winner is ticket:
                self._finish()

    def start(self) -> None:
        news, ready = SimpleQueue[Exception | None](), Latch()

        def say_ready() -> None:
            ready.set()
            news.put(None)

        def run() -> None:
            try:
                self.run(say_ready)
            except Exception as error:
                if ready.is_set:
                    raise
                news.put(error)

        start_daemon("hal-server", run)
        if (error := news.get()) is not None:
            raise error

    def stop(self) -> None:
        self._is_stopping = True
        if not self.finished.is_set:
            self._stop()

    def close(self) -> None:
        self.stop()
        if self._claim.is_won_by(self):
            if not self.finished.is_set:
                self._finish()
        elif os.getpid() == self._pid and not self._is_own(threading.current_thread()):
            while not self.finished.wait(_WAKE_SECONDS):
                self.stop()  # which may have lacked the descriptors

    def _stop(self) -> None:
        self.door.board.advance(STOPPING)
        knock(self.door.address)

    def _is_ending(self) -> bool:
        return self._is_stopping or self.door.board.is_ending()

    def _is_own(self, thread: threading.Thread) -> bool:
        return thread is self._runner

    def _finish(self) -> None:
        try:
            self.door.shut()
            self._clean_up()
        finally:
            self.door.board.leave()
            self.finished.set()

    def _serve(self, on_ready: Callable[[], object]) -> None:
        """Until it has been stopped or replaced, and has finished its calls."""
        raise NotImplementedError

    def _clean_up(self) -> None:
        raise NotImplementedError
