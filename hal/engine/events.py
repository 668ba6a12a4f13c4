"""Places in a queue: events, waits for them, and callbacks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from hal.engine.backlog import Entry, position
from hal.engine.queue import Queue, deadline_after
from hal.engine.timeline import Point
from hal.errors import ClosedError

_UNTIMED = "Synchronize the stream, and use the host's clock."


class Marker:
    """The point after all that was on a queue when it was made."""

    def __init__(self, queue: Queue, is_timed: bool = False) -> None:
        queue.check_not_captured()
        self.engine, self.timeline, self.is_timed = queue.engine, queue.timeline, is_timed
        #: None while a callback holds it back. Until then it has a number in the backlog.
        self.point: Point | None = None
        #: The backend's stamp, after the number of its command.
        self.stamp: tuple[int, Any] | None = None
        if is_timed:
            self.engine.optional_hook("hal_stamp", "cannot time its work", remedy=_UNTIMED)

        def place() -> None:
            command = queue.last_command()
            if is_timed:
                command = self._stamp_after(command)
            self.point = command, None  # which it stays if there is nothing to wait for
            if command > self.timeline.finished:
                self.point = self.timeline.point_after(command)

        queue.in_order(entry := Entry(place))
        self.number = entry.number

    def _stamp_after(self, command: int) -> int:
        """Return the last command that must be started now.

        With nothing else to start, the stamp is left to go along with the work that follows it, so
        that the time which that takes to submit is not measured.
        """
        timeline = self.timeline
        has_started = timeline.has_started(command)
        timeline.barrier()  # or later work could begin before the earlier had ended
        timeline.queued += 1
        self.stamp = timeline.queued, timeline.hooks.hal_stamp(timeline.handle)
        return command if has_started else timeline.queued

    def seconds_since(self, other: "Marker", timeout: float) -> float | None:
        """Wait for both, and return None if that takes too long."""
        deadline, engine = deadline_after(timeout), self.engine
        if not (other.wait(timeout) and self.wait(max(deadline - time.monotonic(), 0))):
            return None
        assert other.stamp is not None
        assert self.stamp is not None
        (first, earlier), (_, later) = sorted((other.stamp, self.stamp), key=lambda s: s[0])
        with engine.lock:
            engine.check_open()
            seconds = engine.hooks.hal_elapsed(earlier, later)
        return seconds if first == other.stamp[0] else -seconds

    def wait(self, seconds: float) -> bool:
        """Say whether it came in time, and raise a failure from before it."""
        engine, timeline, deadline = self.engine, self.timeline, deadline_after(seconds)
        engine.check_open()
        if self.point is None:
            if not engine.backlog.wait_for_lane(timeline, self.number + 1, seconds):
                return False
            timeline.check(timeline.queued if self.point is None else 0)
        assert self.point is not None
        command, event = point = self.point
        if self.stamp is not None and self.stamp[0] > command:  # it is not over until it is timed
            command, event = self.stamp[0], None
        if command <= timeline.finished:
            engine.confirm()
        if not engine.wait(timeline, command, deadline, None if event is None else point):
            return False
        timeline.check(command)
        return True

    def check_not_behind_caller(self) -> None:
        if self.point is None and self.number > position.number:
            raise RuntimeError("A callback cannot wait for an event that is queued after it.")

    def outlast(self) -> None:
        """Wait for another device's marker. Closing that device finishes its work, too."""
        try:
            self.wait(float("inf"))
        except ClosedError:
            if not self.engine.closed:
                raise


def follow(queue: Queue, marker: Marker) -> None:
    """Make later work on a queue wait for a marker, which may be another device's."""
    marker.check_not_behind_caller()
    queue.engine.check_open()
    queue.check_not_captured()
    timeline = queue.timeline

    def add_wait() -> None:
        assert marker.point is not None
        timeline.follow(marker.timeline, marker.point[0], True)

    def outlast() -> None:
        marker.check_not_behind_caller()
        marker.outlast()

    if marker.engine is queue.engine:
        queue.in_order(Entry(add_wait, after=(marker.timeline, marker.number)))
    elif position.is_callback:  # whose place the wait takes
        marker.outlast()
    elif not marker.engine.closed:
        call_back(queue, outlast)


def call_back(queue: Queue, function: Callable[[], object]) -> None:
    """Call a function on the timeline's lane, after the work so far, unless that has failed."""
    engine, entry = queue.engine, Entry(None, is_callback=True)
    own = Queue(engine, queue.timeline)  # which keeps no resource alive

    def call() -> None:
        engine.wait(own.timeline, own.last_command())
        if own.timeline.failure is None:
            with as_callback(own, entry.number):
                function()

    with engine.lock:
        engine.check_open()
        queue.check_not_captured()
        queue.hold(entry, call)


@contextlib.contextmanager
def as_callback(queue: Queue, number: float, is_cleared: bool = False) -> Iterator[None]:
    """On a lane's thread, make this thread's commands take the place of that lane's entry."""
    queue.engine.caller.queue, position.timeline = queue, queue.timeline
    position.is_callback, position.number, position.is_cleared = True, number, is_cleared
    try:
        yield
    finally:
        del queue.engine.caller.queue
        vars(position).clear()
