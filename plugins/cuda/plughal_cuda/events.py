"""Events, and waits that can time out. CUDA's own waits cannot, and they block signals."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from plughal_cuda import exchange
from plughal_cuda.errors import CallError

if TYPE_CHECKING:
    from plughal_cuda.api import Gpu

#: Even the shortest sleep takes some 60 µs. After this long, that is a small part of the wait.
_SPIN_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.001


class Event:
    """Dropping it calls nothing, since that may happen on any thread, or in a forked child."""

    __slots__ = ("_gpu", "_home", "_since", "handle")

    def __init__(self, gpu: "Gpu", handle: int, home: deque[int]) -> None:
        self._gpu, self.handle, self._home, self._since = gpu, handle, home, 0.0

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self._gpu.is_done(self.handle):
            now = time.monotonic()
            if now >= deadline:
                return False
            self._since = self._since or now  # so a wait in slices spins only once
            if (waited := now - self._since) > _SPIN_SECONDS:
                time.sleep(min(waited / 32, _LONGEST_PAUSE_SECONDS, deadline - now))
        return True

    def __del__(self) -> None:
        if hasattr(self, "_since"):  # unless Ctrl-C came while it was being made
            self._home.append(self.handle)


class WholeGpu:
    """Like an event, for all the work now on a GPU."""

    def __init__(self, gpu: "Gpu") -> None:
        self._future = gpu.synchronize()

    def wait(self, timeout: float) -> bool:
        try:
            self._future.result(min(timeout, threading.TIMEOUT_MAX))
        except TimeoutError:
            return False
        return True


class Events:
    """A device's events. Those of its own are reused: a wait is not affected by a later record.

    An imported event must not be touched once its exporter has destroyed its own. So an exported
    one is kept until `close`, and an imported one that has been dropped is destroyed at the next
    record. Its process makes one before it can tell the exporter that its work is over.
    """

    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu
        self._all: set[int] = set()
        self._spare: deque[int] = deque()
        self._spare_shared: deque[int] = deque()
        self._spare_timed: deque[int] = deque()
        self._dropped_imports: deque[int] = deque()

    def record(self, stream: int, is_shared: bool = False) -> Event:
        spare = self._spare_shared if is_shared else self._spare
        return self._record(stream, spare, lambda: self._gpu.new_event(is_shared))

    def stamp(self, stream: int) -> Event:
        """Only these keep the time, which makes waiting for an event slower."""
        return self._record(stream, self._spare_timed, self._gpu.new_timed_event)

    def _record(self, stream: int, spare: deque[int], make: Callable[[], int]) -> Event:
        while self._dropped_imports:
            self._all.remove(handle := self._dropped_imports.pop())
            self._gpu.destroy_event(handle)
        if spare:
            handle = spare.popleft()
        else:
            self._all.add(handle := make())
        event = Event(self._gpu, handle, spare)
        self._gpu.record(handle, stream)
        return event

    def export(self, stream: int) -> tuple[Event, bytes]:
        event = self.record(stream, is_shared=True)
        return event, exchange.token_for(exchange.EVENT, 0, self._gpu.export_event(event.handle))

    def import_token(self, token: bytes) -> Event:
        try:
            handle = self._gpu.import_event(exchange.parse(token, exchange.EVENT)[2])
        except CallError as error:
            raise exchange.refused(error) from None
        self._all.add(handle)
        return Event(self._gpu, handle, self._dropped_imports)

    def close(self) -> None:
        while self._all:
            self._gpu.destroy_event(self._all.pop())
