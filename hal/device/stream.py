"""Streams and events."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hal._checks import check_timeout
from hal.device.backlog import Entry, position
from hal.device.capture import Capture
from hal.device.commands import as_callback, deadline_after, finish, hold, in_order, submit
from hal.device.context import Context
from hal.device.kernel import Kernel
from hal.device.launch import launch
from hal.device.operators.resource import StreamResource
from hal.device.staging import check_not_captured
from hal.device.tensor import Tensor
from hal.device.timeline import Point, Timeline
from hal.errors import ClosedError

if TYPE_CHECKING:
    from hal.device.device import Device


class Event:
    """A point in a stream's work, from `Stream.record`."""

    def __init__(self, context: Context, timeline: Timeline) -> None:
        self._context = context
        self._timeline = timeline
        #: None while a callback holds it back. Until then it has a number in the backlog.
        self._point: Point | None = None
        self._number = 0.0

    @property
    def done(self) -> bool:
        """Has the work before this event finished? Raises the stream's failure, as a wait does."""
        return self._wait(0)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work before this event. Raises TimeoutError after `timeout` seconds."""
        seconds = check_timeout("timeout", timeout)
        self._check_not_behind_caller()
        if not self._wait(seconds):
            raise _timed_out(self._context, seconds)

    def __repr__(self) -> str:
        return f"<hal.Event on {self._context.info.id}>"

    def _place(self) -> None:
        timeline = self._timeline
        command = timeline.queued
        self._point = (command, None)  # which it stays if there is nothing to wait for
        if command > timeline.finished:
            self._point = timeline.point_after(command)

    def _wait(self, seconds: float) -> bool:
        context, deadline = self._context, deadline_after(seconds)
        context.check_open()
        backlog, timeline = context.backlog, self._timeline
        if self._point is None:
            if not backlog.wait(lambda: backlog.ahead(timeline, self._number + 1), seconds):
                return False
            timeline.check(timeline.queued if self._point is None else 0)
        point = self._point
        assert point is not None
        if context.can_vanish and point[0] <= timeline.finished:
            context.confirm()
        if not context.wait(
            self._timeline, point[0], deadline, None if point[1] is None else point
        ):
            return False
        self._timeline.check(point[0])
        return True

    def _check_not_behind_caller(self) -> None:
        if self._point is None and self._number > position.number:
            raise RuntimeError("A callback cannot wait for an event that is queued after it.")


class Stream:
    """A queue of commands, from `Device.stream`. They behave as if run in program order.

    Its first failure is raised by every later wait on it, and by reading what it wrote afterwards.
    """

    def __init__(self, device: "Device", timeline: Timeline) -> None:
        self._device = device
        self._context = device._context
        self._timeline = timeline
        self._resource: StreamResource | None = None

    @property
    def resource(self) -> StreamResource:
        """Its workspace, weights and operators. After that is closed, a new one."""
        with self._context.lock:
            self._context.check_open()
            if self._resource is None or self._resource._closed:
                self._resource = StreamResource(self)
            return self._resource

    def launch(
        self,
        kernel: Kernel,
        size: int | Sequence[int],
        *,
        reads: Tensor | Sequence[Tensor] = (),
        writes: Tensor | Sequence[Tensor] = (),
        scalars: Sequence[Any] = (),
    ) -> None:
        """Queue `size` invocations of a kernel, along up to three axes, in whole workgroups.

        The kernel may only read `reads`. It may read and write `writes`.
        """
        launch(self._context, self._timeline, kernel, size, reads, writes, scalars)

    def record(self) -> Event:
        """Start all work now queued here, and return an event that completes once it has run."""
        return record(self._context, self._timeline)

    def wait(self, event: Event) -> None:
        """Make later work here wait for `event`. Work on one tensor is ordered without this."""
        if not isinstance(event, Event):
            raise TypeError(f"wait takes an event from Stream.record(), not {event!r}.")
        event._check_not_behind_caller()
        if event._context is not self._context:
            self._check_usable()
            if position.number != math.inf:  # in a callback, whose place the wait takes
                _outlast(event)
            elif not event._context.closed:
                self.callback(lambda: _outlast(event))
            return
        timeline = self._timeline

        def follow() -> None:
            assert event._point is not None
            timeline.follow(event._timeline, event._point[0], True)

        self._check_usable()
        in_order(self._context, timeline, Entry(follow, after=(event._timeline, event._number)))

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all work now queued here. Raises TimeoutError after `timeout` seconds."""
        context, timeline = self._context, self._timeline
        seconds = math.inf if timeout is None else check_timeout("timeout", timeout)
        if context.refusal is not None or timeline.captured is not None:
            self._check_usable()
        if context.backlog.lanes and position.timeline is timeline:
            raise RuntimeError(
                "A callback cannot synchronize its own stream, which is waiting for it. "
                "The work before it has finished already."
            )
        if context.can_vanish and timeline.queued == timeline.finished:
            context.confirm()
        if not finish(context, timeline, seconds):
            raise _timed_out(context, seconds)

    def callback(self, function: Callable[[], object]) -> None:
        """Call `function()` on another thread after the work now queued. Later work waits for it.

        Its commands and transfers take its place in the stream's order. What it raises becomes the
        stream's failure, and on a stream that has failed it is not called.
        """
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"callback takes a plain function, not {function!r}.")
        context, timeline, entry = self._context, self._timeline, Entry(None, is_callback=True)

        def call() -> None:
            context.wait(timeline, timeline.queued)
            if timeline.failure is None:
                with as_callback(context, timeline, entry.number):
                    function()

        with context.lock:
            self._check_usable()
            hold(context, timeline, entry, call)

    def barrier(self, *tensors: Tensor) -> None:
        """Make later work here wait for earlier work here, and for all work on these tensors.

        No program needs one: each command gets the barriers that it needs.
        """
        spans = []
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"barrier takes tensors, not a {type(tensor).__name__}.")
            if span := tensor._span_on(self._context):
                spans.append(span)
        submit(self._context, self._timeline, ((), spans, None, (), None))

    def capture(self) -> Capture:
        """In a `with` block, record this stream's commands instead of running them.

        There, this thread's commands that are given no stream go on this one.
        """
        self._context.check_open()
        return Capture(self)

    def __del__(self) -> None:
        self._context.retire(self._timeline)

    def __repr__(self) -> str:
        state = "" if self._timeline.failure is None else ", failed"
        return f"<hal.Stream on {self._context.info.id}{state}>"

    def _check_usable(self) -> None:
        self._context.check_open()
        check_not_captured(self._timeline)


def record(context: Context, timeline: Timeline) -> Event:
    event = Event(context, timeline)
    check_not_captured(timeline)
    in_order(context, timeline, entry := Entry(event._place))
    event._number = entry.number
    return event


def _outlast(event: Event) -> None:
    """Wait for another device's event. Closing that device finishes its work, too."""
    try:
        event.synchronize()
    except ClosedError:
        if not event._context.closed:
            raise


def _timed_out(context: Context, seconds: float) -> TimeoutError:
    return TimeoutError(
        f"Work on {context.info.id} did not finish in {seconds:g} s. It is still queued, "
        "so it may be waited for again."
    )
