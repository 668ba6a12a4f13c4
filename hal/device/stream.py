"""Streams and events."""

from hal._checks import check_timeout
from hal.device.context import Context
from hal.device.timeline import Timeline


class Event:
    """A point in a stream's work, from `Stream.record`."""

    def __init__(self, context: Context, timeline: Timeline, command: int) -> None:
        self._context = context
        self._timeline = timeline
        self._command = command

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work before this event. Raises TimeoutError after `timeout` seconds."""
        context = self._context

        def attempt(seconds: float) -> bool:
            reached = self._timeline.reached(self._command, seconds)
            context.reap()
            return reached

        if not context.wait(attempt, check_timeout("timeout", timeout)):
            raise TimeoutError(
                f"Work on {context.info.id} did not finish in {timeout} s. It is still queued, "
                "so it may be waited for again."
            )


class Stream:
    """A queue of commands, from `Device.stream`. They behave as if run in program order."""

    def __init__(self, context: Context, timeline: Timeline) -> None:
        self._context = context
        self._timeline = timeline

    def record(self) -> Event:
        """Return an event that completes once all work now queued here has."""
        with self._context.lock:
            self._context.check_open()
            self._timeline.submit()
            return Event(self._context, self._timeline, self._timeline.queued)

    def wait(self, event: Event) -> None:
        """Make later work here wait for `event`. Work on one tensor is ordered without this."""
        if not isinstance(event, Event):
            raise TypeError(f"wait takes an event from Stream.record(), not {event!r}.")
        if event._context is not self._context:
            event.synchronize()
        with self._context.lock:
            self._context.check_open()
            self._timeline.follow(event._timeline, event._command)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all work now queued here. Raises TimeoutError after `timeout` seconds."""
        Event(self._context, self._timeline, self._timeline.queued).synchronize(timeout)

    def __del__(self) -> None:
        self._context.retire(self._timeline, {self._timeline: self._timeline.queued})

    def __repr__(self) -> str:
        return f"<hal.Stream on {self._context.info.id}>"
