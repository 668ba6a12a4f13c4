"""Streams for when the validation layer is on, whose waits it can follow.

A wait on the host proves that all has run which came before the signal, on any queue. The layer
forgets only the accesses of the queue that signalled. If one of those stood between two others, it
then reports a hazard between these. So the host first waits for what that queue had waited for.
"""

import time
from typing import Any, TypeAlias

from plughal_vulkan.batch import Batch
from plughal_vulkan.device import Device
from plughal_vulkan.streams import Stream

#: Some streams, each with a value of its semaphore.
Sources: TypeAlias = "dict[Stream, int]"


class ValidatedStream(Stream):
    def __init__(self, device: Device, by_queue: dict[Any, Sources]) -> None:
        """`by_queue` is what each of the device's queues has waited for, through any stream."""
        super().__init__(device)
        self._by_queue = by_queue
        #: What its queue had waited for, by the time of each submission that is not over.
        self._sources: dict[int, Sources] = {}

    def submit(self, recording: Batch | None = None) -> int:
        awaited, before = self._awaited, self._submitted
        if (value := super().submit(recording)) > before:
            earlier = self._by_queue.get(self.queue, {})
            merged = earlier | {each: max(at, earlier.get(each, 0)) for each, at in awaited.items()}
            self._sources[value] = self._by_queue[self.queue] = _unreached(merged)
            while (oldest := next(iter(self._sources))) < min(self._finished, value):
                del self._sources[oldest]
        return value

    def reached(self, value: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        stack: list[tuple[Any, int]] = [(self, value)]  # a chain may be too long for recursion
        while stack:
            stream, value = stack[-1]
            if sources := _unreached(stream._sources.get(value, {})):  # noqa: SLF001
                stack += sources.items()
            elif Stream.reached(stream, value, max(deadline - time.monotonic(), 0)):
                stack.pop()
            else:
                return False
        return True


def _unreached(sources: Sources) -> Sources:
    return {each: at for each, at in sources.items() if at > each._finished}  # noqa: SLF001
