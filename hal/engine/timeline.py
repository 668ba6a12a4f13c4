"""A backend's stream, with enough bookkeeping to add a barrier or a wait only where one is due."""

from collections import deque
from typing import Any, TypeAlias

from hal.engine.failures import detach, twin_of
from hal.engine.hazards import Marks, Progress
from hal.errors import DeviceLostError, KernelError
from hal.plugin import HookSpecs

#: A backend's event, after the last command that it covers.
Point: TypeAlias = tuple[int, Any]

#: With an event forgotten, a wait uses a later one.
_KEPT_POINTS = 64
_KEPT_WAITERS = 16
_RETRY_SECONDS = 0.02


class Timeline(Progress):
    """A backend's stream. Its commands are numbered from 1, and these counters refer to them.

    All but `sync` is called under the device's lock.
    """

    def __init__(self, hooks: HookSpecs, handle: Any) -> None:
        Progress.__init__(self)
        self.hooks = hooks
        self.handle = handle
        self.queued = 0
        self.failure: BaseException | None = None
        #: Has it failed, or is it known that it will?
        self.is_doomed = False
        #: Can another library queue work on it?
        self.is_exposed = False
        #: The commands being captured, if they are.
        self.captured: list[Any] | None = None
        #: The commands of other streams that wait for one of this stream's events.
        self.waiters: Marks = {}
        #: The host memory that its commands have taken since a checkpoint, and that checkpoint.
        self.burden = self.checkpoint = 0
        self._behind_barrier = 0
        self._points: deque[Point] = deque(maxlen=_KEPT_POINTS)
        self._awaited: dict[Timeline, Point] = {}
        #: An own command, and another stream's command and event that it follows. That is settled
        #: along with it, and if the last item is True, passes its failure on.
        self._sources: deque[tuple[int, Timeline, int, Point, bool]] = deque()
        self._last_source: Marks = {}

    def point_after(self, command: int) -> Point:
        """Return the earliest event that covers `command`, recording one if there is none."""
        points = self._points
        for point in points:
            if point[0] >= command:
                return point
        point = self.queued, self.hooks.hal_record(self.handle)
        points.append(point)
        return point

    def has_started(self, command: int) -> bool:
        """Has the backend been told to submit it?"""
        return command <= self.finished or (bool(self._points) and self._points[-1][0] >= command)

    def barrier(self) -> None:
        if self.queued > self._behind_barrier:
            self.hooks.hal_barrier(self.handle)
            self._behind_barrier = self.queued

    def follow(self, other: "Timeline", command: int, inherit: bool) -> None:
        """Order later commands after one of `other`'s. With `inherit`, they fail if it does."""
        if other is self:
            if command > self._behind_barrier and command > self.finished:
                self.barrier()
            return
        point = self._awaited.get(other, (0, None))
        if command > other.finished and command > point[0]:
            point = other.point_after(command)
            self.queued += 1
            other.add_waiter(self)
            self.hooks.hal_wait(self.handle, point[1])
            self._awaited[other] = point
            self._sources.append((self.queued, other, point[0], point, False))
        if inherit and command > other.sound and command > self._last_source.get(other, 0):
            self.queued += 1
            self._sources.append((self.queued, other, command, point, True))
            self._last_source[other] = command
            self.is_doomed |= other.failure is not None

    def add_waiter(self, waiter: "Timeline") -> None:
        waiters = self.waiters
        if len(waiters) > _KEPT_WAITERS:
            waiters = {each: last for each, last in waiters.items() if last > each.finished}
        self.waiters = waiters | {waiter: waiter.queued}

    def sync(self, point: Point, timeout: float) -> bool | KernelError | DeviceLostError:
        """Wait for an event. Anything but False means that its work is over: `settle` it."""
        try:
            return self.hooks.hal_sync(point[1], timeout)
        except (KernelError, DeviceLostError) as error:
            return detach(error)

    def reached(self, command: int) -> bool:
        """Has the command finished? Does not block."""
        if command > self.finished:
            point = self.point_after(command)
            if outcome := self.sync(point, 0):
                self.settle(point[0], outcome)
        return command <= self.finished

    def settle(self, covered: int, outcome: bool | BaseException) -> None:
        """Note that the commands up to `covered` are over, and what they waited for too."""
        if outcome is True and not self._sources:
            self.advance(covered)
            return
        # Each event is asked, since a driver's checker cannot tell that one implies another.
        # No recursion: a chain of waits may run through thousands of streams.
        stack = [(self, covered, outcome)]
        while stack:
            timeline, covered, outcome = stack[-1]
            if (earlier := timeline.unsettled(covered, outcome)) is None:
                stack.pop()
                timeline.advance(covered)
            else:
                other, point = earlier
                stack.append((other, point[0], other.outcome_of(point)))

    def outcome_of(self, point: Point) -> bool | BaseException:
        """For an event that is known to be over. Only a device in another process may be slow."""
        outcome = self.sync(point, 0)
        while not outcome and "hal_check" in getattr(self.hooks, "present", ()):
            outcome = self.sync(point, _RETRY_SECONDS)
        return outcome or True

    def unsettled(
        self, covered: int, outcome: bool | BaseException
    ) -> "tuple[Timeline, Point] | None":
        """Take on the failures up to `covered`, or return an event that must be asked first."""
        if isinstance(outcome, BaseException) and covered > self.finished:
            if self._points and self._points[0][0] < covered:  # it may be from before the failure
                return self, self._points[0]
            self.fail(self.finished + 1, outcome)
        sources = self._sources
        while sources and sources[0][0] <= covered:
            own, other, command, point, inherit = sources[0]
            if command > other.finished:
                return other, point
            if inherit and other.failure is not None and command > other.sound:
                self.fail(own, other.failure)
            sources.popleft()
        return None

    def advance(self, covered: int) -> None:
        if covered > self.finished:
            if self.failure is None:
                self.sound = covered
            self.finished = covered
        points = self._points
        while points and points[0][0] <= covered:
            points.popleft()
        if covered == self.queued and (self._awaited or self._last_source):
            self._awaited, self._last_source = {}, {}

    def fail(self, command: int, error: BaseException) -> None:
        """Note that a command failed. Those before it have finished."""
        if self.failure is None:
            self.failure, self.is_doomed = error, True
            self.sound = command - 1

    def check(self, command: int) -> None:
        """Raise the stream's failure, if it came no later than this finished command."""
        if self.failure is not None and command > self.sound:
            raise twin_of(self.failure)
