"""A device's streams and waits, and when each of its parts is destroyed."""

import contextlib
import enum
import heapq
import itertools
import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from hal._exiting import Stage, at_exit
from hal._locks import start
from hal._native import Lock
from hal._waiting import poll as poll_until
from hal.engine.allocator import Allocator
from hal.engine.backlog import Backlog, position
from hal.engine.hazards import Marks
from hal.engine.shares import Share, Shares
from hal.engine.timeline import Point, Timeline
from hal.errors import ClosedError, DeviceLostError, HalError
from hal.plugin import DeviceInfo
from hal.plugin.dispatch import Hooks

#: A wait in a driver may block signals, so it is cut up for Ctrl-C to get in.
_SLICE_SECONDS = 0.02
#: Freed pieces wait, for an allocation that can take one as it is, until they come to this much.
_LINGERING_BYTES = 32 << 20
_DRAIN_ATTEMPTS = 3
#: A device in another process may be hung, and can be killed.
_ISOLATED_EXIT_SECONDS = 5.0
_is_finalizing = sys.is_finalizing
_serials = itertools.count()


_Result = TypeVar("_Result")


class Phase(enum.Enum):
    UNOPENED = enum.auto()
    OPEN = enum.auto()
    #: Its work is over, but a wait, an export or another process still needs it.
    CLOSING = enum.auto()
    RELEASED = enum.auto()


_OPEN, _CLOSING = Phase.OPEN, Phase.CLOSING


class Handle:
    """A backend's stream, kernel or recording."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


#: A `Piece` of memory, a `Handle` or a `Timeline`.
_Resource: TypeAlias = Any


class Lifetime:
    """Its methods take the lock as they need it. Nothing waits for the device while holding it."""

    def __init__(self, hooks: Hooks, info: DeviceInfo) -> None:
        self.hooks = hooks
        self.info = info
        self.closed = False
        self._is_remote = self.can_vanish = "hal_check" in hooks.present
        #: Each has a `check`, which raises DeviceLostError if memory that the device uses has gone.
        self._dependencies = weakref.WeakSet[Any]()
        #: The error that every use raises, once the device is closed or lost.
        self.refusal: tuple[type[HalError], str] | None = None
        self._phase = Phase.UNOPENED
        self.lock: Any = Lock()
        self.backlog = Backlog(self.lock)
        self.allocator = Allocator(hooks)
        if not (hooks.owner.is_host or info.software):  # a GPU may stall to take memory back
            self.allocator.cache_limit = max(self.allocator.cache_limit, info.memory // 16)
        self.shares = Shares(hooks)
        #: The stream that each waiting thread is on. The device outlasts `close` until they end.
        self._waits: dict[object, Timeline | None] = {}
        #: The threads that are in a hook without the lock, by their keys in `_waits`.
        self._in_hooks: dict[object, int] = {}
        self.timelines: dict[Timeline, Handle | None] = {}
        self._handles: set[Handle] = set()
        #: What has been dropped, with the commands that must finish before it is destroyed. It then
        #: moves to the heap of a stream that it waits for.
        self._dropped: deque[tuple[_Resource, Any]] = deque()
        self._dropped_bytes = 0
        self._parked: dict[Timeline, list[tuple[int, int, _Resource, Marks]]] = {}
        self.limits = hooks.open(info)
        self._phase = Phase.OPEN
        _living.add(self)
        self._default = self.new_timeline()
        self._exchange: Timeline | None = None

    def check_open(self) -> None:
        if self.refusal is not None:
            raise self.refusal[0](self.refusal[1])

    def note_loss(self, error: BaseException) -> None:
        if isinstance(error, DeviceLostError) and self.refusal is None:
            self.refusal = DeviceLostError, str(error)

    def optional_hook(
        self,
        name: str,
        lack: str,
        error: type[Exception] = TypeError,
        remedy: str = "Use a kernel, or copy the data.",
    ) -> Any:
        self.check_open()
        if name not in self.hooks.present:
            subject = "An isolated device" if self.hooks.owner.pid else self.info.id
            raise error(f"{subject} {lack}. {remedy}")
        return getattr(self.hooks, name)

    def call_slow_hook(
        self, name: str, arguments: tuple[Any, ...], adopt: Callable[[Any], _Result]
    ) -> _Result:
        """Call it without the lock, if it allows that. `adopt` takes its result, under the lock."""
        token = object()
        try:
            with self.lock:
                self.check_open()
                hook = getattr(self.hooks, name)
                if name not in self.hooks.concurrent:
                    return adopt(hook(*arguments))
                self._waits[token], self._in_hooks[token] = None, threading.get_ident()
            made = hook(*arguments)
            with self.lock:
                result = adopt(made)  # even if it has been closed meanwhile, which then drops that
                self.check_open()
                return result
        finally:
            try:
                self._waits.pop(token, None)
            finally:
                self._in_hooks.pop(token, None)
            if self._phase is _CLOSING:
                self.tidy()

    # Streams

    def new_timeline(self, native: Any = None) -> Timeline:
        """With `native`, it is another library's stream."""
        hooks = self.hooks
        with self.lock:
            self.check_open()
            self.reap(poll=True)
            if native is None:
                handle = hooks.hal_stream()
            else:
                lack = "cannot run on another library's stream"
                handle = self.optional_hook("hal_borrow_stream", lack)(native)
            timeline = Timeline(hooks, handle)
            timeline.is_exposed = native is not None
            self.timelines[timeline] = self.own(timeline.handle)
            return timeline

    def default_timeline(self) -> Timeline:
        if self._default.is_doomed:
            # Users cannot replace this stream, so a failure stays only with the tensors it wrote.
            with self.lock:
                if (failed := self._default).is_doomed:
                    self._default = Timeline(self.hooks, failed.handle)
                    self.timelines[self._default] = self.timelines[failed]
                    self.timelines[failed] = None
                    self.retire(failed)
        return self._default

    def exchange_timeline(self) -> Timeline:
        """Under the lock: the stream of the copies that calls need. No callback holds it up."""
        if (failed := self._exchange) is None or failed.is_doomed:
            self._exchange = self.new_timeline()
            if failed is not None:
                self.retire(failed)
        assert self._exchange is not None
        return self._exchange

    def depend_on(self, memory: Any) -> None:
        """For as long as it lives, the device is lost if its `check` raises DeviceLostError."""
        with self.lock:
            self._dependencies.add(memory)
            self.can_vanish = True

    def confirm(self) -> None:
        """Make sure that what other processes keep for it is still there, as a wait must."""
        if not self.can_vanish:
            return
        try:
            if self._is_remote:
                self.hooks.hal_check()
            if self._dependencies:
                with self.lock:
                    dependencies = list(self._dependencies)
                for each in dependencies:
                    each.check()
            if self.refusal is not None and self.refusal[0] is DeviceLostError:
                self.check_open()
        except DeviceLostError as error:
            self.note_loss(error)
            raise

    def wait(
        self,
        timeline: Timeline,
        command: int,
        deadline: float = math.inf,
        point: Point | None = None,
    ) -> bool:
        """Wait until a command has finished or failed, and say whether that was in time."""
        token = object()
        while command > timeline.finished:
            seconds = _SLICE_SECONDS
            if deadline != math.inf:
                seconds = min(max(deadline - time.monotonic(), 0), seconds)
            try:
                with self.lock:
                    if command <= timeline.finished:
                        break
                    if self._phase is not _OPEN:
                        self.check_open()
                    point = point or timeline.point_after(command)
                    self._waits[token] = timeline
                if outcome := timeline.sync(point, seconds):
                    with self.lock:
                        timeline.settle(point[0], outcome)
                        if outcome is not True:
                            self.note_loss(outcome)
                        del self._waits[token]
                        if self._parked and self._phase is _OPEN:
                            self.reap()
                elif not seconds:
                    return False
            except DeviceLostError as error:
                self.note_loss(error)
                raise
            finally:
                self._waits.pop(token, None)
                if self._phase is _CLOSING:
                    self.tidy()
        return True

    def wait_for_all(self, marks: Marks, deadline: float = math.inf) -> None:
        """Raises TimeoutError at the deadline, as `wait_outside` does."""
        for timeline, command in marks.items():
            if not self.wait(timeline, command, deadline):
                raise TimeoutError

    def wait_outside(self, share: Share, deadline: float = math.inf) -> None:
        """Wait for the work that another library has queued, which may use what it can see."""
        if share.stream is None:
            return
        token, stream = object(), share.stream()
        try:
            with self.lock:
                self.check_open()
                self._waits[token] = None
                event = self.hooks.hal_outside(stream)
            self._outlast(event, deadline)
        except DeviceLostError as error:
            self.note_loss(error)
            raise
        finally:
            self._waits.pop(token, None)
            if self._phase is _CLOSING:
                self.tidy()

    def _outlast(self, event: Any, deadline: float) -> None:
        while not self.hooks.hal_sync(event, _SLICE_SECONDS):
            if time.monotonic() > deadline:
                raise TimeoutError

    # Retirement

    def own(self, value: Any) -> Handle:
        """Under the lock, take charge of a handle, which `retire` or `close` will drop."""
        self._handles.add(handle := Handle(value))
        return handle

    def retire(self, resource: _Resource, uses: Marks | None = None, nbytes: int = 0) -> None:
        """Destroy a resource once `uses` have finished. Runs in finalizers, so never waits.

        With no `uses`, a handle waits for the work now on every stream, and a stream for its own.
        """
        if self._phase is _OPEN and not _is_finalizing():
            self._dropped.append((resource, uses))
            self._dropped_bytes = total = self._dropped_bytes + nbytes
            if not nbytes or total > _LINGERING_BYTES or total > self.allocator.cache_limit // 4:
                self.tidy()

    def tidy(self) -> None:
        """Destroy what can be, unless the device is busy. Safe in a finalizer."""
        if self._is_reentered() or _is_finalizing():
            return
        # While closing, the lock is held only briefly, and there may be no later chance.
        try:
            if self.lock.acquire(blocking=self._phase is _CLOSING):
                with contextlib.suppress(HalError):  # the device's next command will report it
                    if self._phase is _OPEN:
                        self.reap()
                    elif self._phase is _CLOSING:
                        self._release()
        finally:
            try:  # without asking first, since Ctrl-C can come as any call returns
                self.lock.release()
            except RuntimeError:
                pass

    def _is_reentered(self) -> bool:
        """Is this a finalizer or a signal handler, in the middle of this thread's own command?"""
        return bool(self.lock._is_owned())

    def reap(self, poll: bool = False) -> None:
        """Under the lock, destroy what is retired and known to be idle. `poll` asks the device."""
        if self.shares.lapsed:
            self.shares.review(0)
        self._dropped_bytes = 0
        for _ in range(len(self._dropped)):
            self._dispose(*self._dropped.popleft())
        for timeline, heap in list(self._parked.items()) if self._parked else ():
            while heap and (
                heap[0][0] <= timeline.finished or (poll and timeline.reached(heap[0][0]))
            ):
                _, _, resource, uses = heapq.heappop(heap)
                self._dispose(resource, uses, poll)
            if not heap:
                del self._parked[timeline]

    def _dispose(self, resource: _Resource, uses: Marks | None, poll: bool = False) -> None:
        if isinstance(resource, Timeline):
            if resource in self.backlog.lanes or resource in list(self._waits.values()):
                self._dropped.append((resource, None))
                return
            uses = resource.waiters | {resource: resource.queued}
        elif uses is None:
            uses = {timeline: timeline.queued for timeline in self.timelines}
        for timeline, command in uses.items():
            if command > timeline.finished and not (poll and timeline.reached(command)):
                entry = command, next(_serials), resource, uses
                heapq.heappush(self._parked.setdefault(timeline, []), entry)
                return
        if isinstance(resource, tuple):
            self.allocator.give(resource)
        elif handle := self.timelines.pop(resource) if isinstance(resource, Timeline) else resource:
            self._drop(handle)

    def _drop(self, handle: Handle) -> None:
        self._handles.remove(handle)
        self.hooks.hal_drop(handle.value)

    def drain(self, timeout: float = math.inf) -> None:
        """Wait for the callbacks and the work queued so far."""
        deadline = time.monotonic() + timeout
        self.backlog.drain(timeout)
        with self.lock:
            queued = {timeline: timeline.queued for timeline in self.timelines}
        for timeline, command in queued.items():
            # A lost device must still close, but a passing failure must not free what is in use.
            for _ in range(_DRAIN_ATTEMPTS):
                with contextlib.suppress(HalError):
                    self.wait(timeline, command, deadline)

    def close(self) -> None:
        if position.timeline in self.timelines:
            raise RuntimeError("A callback cannot close its device, which would wait for it.")
        # A signal handler that came in the middle of a command leaves the rest for later.
        interrupted = self._is_reentered() or self.backlog.is_users_turn()
        if self._phase is _OPEN and not interrupted:
            self.drain()  # while callbacks can still use the device
        self._refuse(f"Device {self.info.id} is closed. Open it again with hal.open().")
        if self._phase is _OPEN and not interrupted:
            own = {threading.get_ident()}
            poll_until(lambda: own.issuperset(self._in_hooks.copy().values()) or None, math.inf)
            self.drain()  # what other threads slipped in
            with self.lock:
                if self._phase is _OPEN:
                    self._phase = Phase.CLOSING
                    self._release()

    def _refuse(self, message: str) -> None:
        if not self.closed:
            self.closed, self.refusal = True, (ClosedError, message)

    def _release(self) -> None:
        """Destroy all that nothing outside is using, and the device once that is everything."""
        if self._phase is not _CLOSING or self._waits:
            return
        while self.shares.lapsed:
            self.shares.review(_SLICE_SECONDS)
        self._dropped.clear()
        self._parked.clear()
        exported = {share.block.chunk for share in list(self.shares.live) if share.block}
        try:
            for handle in list(self._handles):
                self._drop(handle)
            # Aliases first, since one may be all that keeps another chunk.
            for chunk in filter(lambda each: each.is_alias, self.allocator.chunks - exported):
                self.allocator.release(chunk)
            exported |= self.shares.kept
            for chunk in self.allocator.chunks - exported:
                self.allocator.release(chunk)
        finally:
            if not exported:
                self._phase = Phase.RELEASED
                self.hooks.hal_close()

    def __del__(self) -> None:
        if self._phase is not _OPEN or _is_finalizing():
            return
        if all(timeline.queued == timeline.finished for timeline in self.timelines):
            self.close()
        else:  # this may be the very thread that runs the work
            with contextlib.suppress(RuntimeError):  # as the interpreter exits
                start(threading.Thread(target=self.close, name="hal-close"))

    def drain_at_exit(self) -> None:
        """A driver that is torn down under running work may crash the process as it exits."""
        if self._phase is _OPEN:
            self.drain(_ISOLATED_EXIT_SECONDS if self._is_remote else math.inf)

    def adopt_in_child(self) -> None:
        """After a fork, which leaves no other thread and no working driver."""
        self.lock = Lock()
        self._waits.clear()
        self._in_hooks.clear()
        held, self.backlog = self.backlog.lanes, Backlog(self.lock)
        for lane in held.values():
            lane.finished = lane.sound = sys.maxsize
        if not self.hooks.owner.is_host:
            self._phase = Phase.RELEASED
            self._refuse(
                f"Device {self.info.id} was opened before this process was forked, and drivers do "
                "not survive that. Start processes with hal.spawn(), and open devices in them."
            )
        elif any(isinstance(key, Timeline) and lane.entries for key, lane in held.items()):
            self.refusal = self.refusal or (
                DeviceLostError,
                f"Device {self.info.id} had work held back when this process was forked, so "
                "work on it is lost. Synchronize its streams before forking.",
            )


_living: "weakref.WeakSet[Lifetime]" = weakref.WeakSet()


@at_exit(Stage.DEVICES)
def _drain_all() -> None:
    for each in list(_living):
        each.drain_at_exit()


def _adopt_all() -> None:
    for each in _living:
        each.adopt_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_adopt_all)
