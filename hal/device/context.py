"""What a device's tensors and streams share: its hooks, its lock and the lifetime of its memory."""

import contextlib
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from hal.device.timeline import SLICE_SECONDS, Timeline
from hal.errors import ClosedError, HalError, OutOfMemoryError
from hal.plugin import DeviceInfo, HookSpecs, Kind, Memory, Region

#: The last command of each stream that uses something.
_Uses: TypeAlias = dict[Timeline, int]

#: A lock that is taken again at once would never go to a thread that waits for it.
_PAUSE_SECONDS = 1e-4
_is_finalizing = sys.is_finalizing


class Block:
    """One allocation, with the last commands that used it. It is freed when it is dropped."""

    __slots__ = ("_context", "memory", "uses", "writer")

    def __init__(self, context: "Context", memory: Memory) -> None:
        self._context = context
        self.memory = memory
        self.writer: tuple[Timeline, int] | None = None
        self.uses: _Uses = {}

    def conflicts(self, writing: bool) -> Iterable[tuple[Timeline, int]]:
        """The commands that an access must come after."""
        if writing:
            return self.uses.items()
        return () if self.writer is None else (self.writer,)

    def access(self, writing: bool, action: Callable[[], None]) -> None:
        """Run `action` once the host may use the memory. The caller does not hold the lock."""

        def attempt(timeout: float) -> bool:
            for timeline, command in self.conflicts(writing):
                if not timeline.reached(command, timeout):
                    return False
            action()
            return True

        self._context.wait(attempt)

    def __del__(self) -> None:
        self._context.retire(self.memory, self.uses)


class Context:
    """Callers hold `lock` and have called `check_open`, but for `wait`, `retire` and `close`."""

    def __init__(self, hooks: HookSpecs, info: DeviceInfo) -> None:
        self.hooks = hooks
        self.info = info
        self.closed = False
        self._released = False
        #: Re-entrant only so that a finalizer or signal handler can tell that its thread has it.
        self.lock: Any = threading.RLock()
        self._owned: set[Memory | Timeline] = set()
        #: What has been dropped, with the commands that must finish before it is destroyed.
        self._retired: deque[tuple[Memory | Timeline, _Uses]] = deque()
        _contexts.add(self)

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"Device {self.info.id} is closed. Open it again with hal.open().")

    def wait(self, attempt: Callable[[float], bool], timeout: float = math.inf) -> bool:
        """Repeat `attempt`, given how long it may block, under the lock until it succeeds.

        Other threads get their turns meanwhile.
        """
        deadline = time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            with self.lock:
                self.check_open()
                if attempt(min(left, SLICE_SECONDS)):
                    return True
            if not left:
                return False
            time.sleep(_PAUSE_SECONDS)

    def new_timeline(self) -> Timeline:
        timeline = Timeline(self.hooks)
        self._owned.add(timeline)
        return timeline

    def allocate(self, nbytes: int, kind: Kind) -> Block:
        self.reap()
        try:
            memory = self.hooks.hal_alloc(nbytes, kind, False)
        except OutOfMemoryError:
            if not self._retired:
                raise
            self.reap(wait=True)
            memory = self.hooks.hal_alloc(nbytes, kind, False)
        self._owned.add(memory)
        return Block(self, memory)

    def copy(self, timeline: Timeline, source: Block, target: Block, region: Region) -> None:
        self._order(timeline, (source,), target)
        self.hooks.hal_copy(timeline.handle, source.memory, target.memory, [region])

    def fill(self, timeline: Timeline, target: Block, offset: int, size: int, item: bytes) -> None:
        self._order(timeline, (), target)
        self.hooks.hal_fill(timeline.handle, target.memory, offset, size, item)

    def _order(self, timeline: Timeline, reads: Sequence[Block], written: Block) -> None:
        """Put the next command after those that it conflicts with, and note what it uses."""
        for block in (*reads, written):
            for other, command in block.conflicts(block is written):
                timeline.follow(other, command)
        timeline.queued = command = timeline.queued + 1
        for block in reads:
            block.uses[timeline] = command
        written.writer, written.uses = (timeline, command), {timeline: command}

    def retire(self, resource: Memory | Timeline, uses: _Uses) -> None:
        """Destroy `resource` once `uses` have finished. Runs in finalizers, so never waits."""
        if self.closed or _is_finalizing():
            return
        self._retired.append((resource, uses))
        if not self.lock._is_owned() and self.lock.acquire(blocking=False):
            try:
                with contextlib.suppress(HalError):  # the device's next command will report it
                    self.reap()
            finally:
                self.lock.release()

    def reap(self, wait: bool = False) -> None:
        """Destroy what has been retired and is no longer in use."""
        for _ in range(len(self._retired)):
            resource, uses = self._retired[0]
            if wait:
                for timeline, command in uses.items():
                    timeline.finish(command)
            if all(timeline.reached(command, 0) for timeline, command in uses.items()):
                self._retired.popleft()
                self._destroy(resource)
            else:
                self._retired.rotate(-1)

    def _destroy(self, resource: Memory | Timeline) -> None:
        self._owned.remove(resource)
        if isinstance(resource, Timeline):
            self.hooks.hal_drop(resource.handle)
        else:
            self.hooks.hal_free(resource)

    def close(self) -> None:
        if self.lock._is_owned():  # in the middle of a command, so leave the rest for later
            self.closed = True
            return
        with self.lock:
            if self._released:
                return
            for timeline in [each for each in self._owned if isinstance(each, Timeline)]:
                with contextlib.suppress(HalError):  # a lost device must still close
                    timeline.finish(timeline.queued)
            self.closed = self._released = True
            self._retired.clear()
            try:
                for resource in list(self._owned):
                    self._destroy(resource)
            finally:
                self.hooks.hal_close()

    def __del__(self) -> None:
        if not _is_finalizing():
            self.close()


_contexts: "weakref.WeakSet[Context]" = weakref.WeakSet()


def _renew_locks() -> None:
    for context in _contexts:
        context.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
