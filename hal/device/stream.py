"""Streams, with their events and captures."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from hal._checks import check_timeout
from hal._facade import Facade, inner_of
from hal.device.kernel import Kernel
from hal.device.tensor import Tensor
from hal.engine.backlog import position
from hal.engine.events import Marker, call_back, follow
from hal.engine.memory import Engine
from hal.engine.queue import Queue, deadline_after, queue_for
from hal.engine.recording import Recording
from hal.kernels.launching import launch, spans_of

if TYPE_CHECKING:
    from hal.device.device import Device
    from hal.operators.resource import StreamResource


class Event(Facade[Marker]):
    """A point in a stream's work, from `Stream.record`."""

    def __init__(self, marker: Marker) -> None:
        self._inner = marker

    @property
    def done(self) -> bool:
        """Has the work before this event finished? Raises the stream's failure, as a wait does."""
        return self._inner.wait(0)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work before this event. Raises TimeoutError after `timeout` seconds."""
        seconds = check_timeout("timeout", timeout)
        self._inner.check_not_behind_caller()
        if not self._inner.wait(seconds):
            raise _timed_out(self._inner.engine, seconds)

    def elapsed_since(self, start: "Event", timeout: float | None = None) -> float:
        """Wait for both events, and return the seconds between them by the device's clock.

        Both must come from `record(timing=True)` on one stream.
        """
        if not isinstance(start, Event):
            raise TypeError(f"elapsed_since takes an event from Stream.record(), not {start!r}.")
        seconds, own, other = check_timeout("timeout", timeout), self._inner, inner_of(start)
        if not (own.is_timed and other.is_timed):
            raise ValueError("Both events must be timed. Make them with record(timing=True).")
        if own.timeline is not other.timeline:
            raise ValueError(
                "Both events must be of one stream, since two need not share a clock. Have one "
                "stream wait for the other, and record both there."
            )
        own.check_not_behind_caller()
        other.check_not_behind_caller()
        if (elapsed := own.seconds_since(other, seconds)) is None:
            raise _timed_out(own.engine, seconds)
        return elapsed

    def __repr__(self) -> str:
        return f"<hal.Event on {self._inner.engine.info.id}>"


class Stream(Facade[Queue]):
    """A queue of commands, from `Device.stream`. They behave as if run in program order.

    Once a command has failed, every later wait on the stream raises that failure. So does reading a
    tensor that the stream wrote after the failure.
    """

    def __init__(self, device: "Device", queue: Queue) -> None:
        self._device = device
        self._inner = queue

    @property
    def resource(self) -> "StreamResource":
        """The stream's workspace, weights and operators. If that is closed, this makes another."""
        from hal.operators.resource import StreamResource

        queue = self._inner
        with queue.engine.lock:
            queue.engine.check_open()
            resource: StreamResource = queue.resource or StreamResource(self._device, self)
            queue.resource = resource
            return resource

    @property
    def native(self) -> Any:
        """The driver's own handle for the stream.

        Once it has been asked for, waiting on the stream also waits for the work that other
        libraries have queued on that handle.
        """
        engine, timeline = self._inner.engine, self._inner.timeline
        with engine.lock:
            hook = engine.optional_hook("hal_native_stream", "has no native stream", AttributeError)
            timeline.is_exposed = True
            return hook(timeline.handle)

    def launch(
        self,
        kernel: Kernel,
        size: int | Sequence[int] | None = None,
        *,
        reads: Tensor | Sequence[Tensor] | dict[Any, Tensor] = (),
        writes: Tensor | Sequence[Tensor] | dict[Any, Tensor] = (),
        scalars: Sequence[Any] | dict[str, Any] = (),
        groups: int | Sequence[int] | Tensor | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Queue `size` invocations of a kernel, along up to three axes, in whole workgroups.

        `groups` counts workgroups instead, and may be a tensor that holds the counts. The kernel
        may only read `reads`, and may read and write `writes`. Those and `scalars` go in order or
        by name. `shared_bytes` is each workgroup's dynamic shared memory, where a device has that.
        """
        launch(self._inner, kernel, size, reads, writes, scalars, groups, shared_bytes)

    def launch_native(
        self,
        function: Callable[[], object],
        *,
        reads: Tensor | Sequence[Tensor] = (),
        writes: Tensor | Sequence[Tensor] = (),
    ) -> None:
        """Call `function()`, which queues another library's work on `native`, as one command.

        That work is ordered like a launch that reads and writes these tensors. The device is locked
        during the call, so the function should not wait, and cannot use the device. It may be
        called later, on another thread.
        """
        _check_plain_function("launch_native", function)
        queue = self._inner
        queue.engine.optional_hook("hal_native_stream", "has no native streams to queue work on")
        queue.run_outside(function, *spans_of(queue.engine, reads, writes))

    def record(self, *, timing: bool = False) -> Event:
        """Start all work now queued here, and return an event that completes once it has run.

        With `timing`, the device notes the time then, for `Event.elapsed_since`.
        """
        return Event(Marker(self._inner, bool(timing)))

    def wait(self, event: Event) -> None:
        """Make later work here wait for `event`. Work on one tensor is ordered without this."""
        if not isinstance(event, Event):
            raise TypeError(f"wait takes an event from Stream.record(), not {event!r}.")
        follow(self._inner, inner_of(event))

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all work now queued here. Raises TimeoutError after `timeout` seconds."""
        queue = self._inner
        engine, timeline = queue.engine, queue.timeline
        seconds = math.inf if timeout is None else check_timeout("timeout", timeout)
        if engine.refusal is not None or timeline.captured is not None:
            engine.check_open()
            queue.check_not_captured()
        if engine.backlog.lanes and position.timeline is timeline:
            raise RuntimeError(
                "A callback cannot synchronize its own stream, which is waiting for it. "
                "The work before it has finished already."
            )
        if timeline.queued == timeline.finished:
            engine.confirm()
        if not queue.finish(seconds):
            raise _timed_out(engine, seconds)

    def callback(self, function: Callable[[], object]) -> None:
        """Call `function()` on another thread after the work now queued. Later work waits for it.

        Commands and transfers that the function makes run at its place in the stream's order. An
        exception that it raises becomes the stream's failure. If the stream has already failed, the
        function is not called.
        """
        _check_plain_function("callback", function)
        call_back(self._inner, function)

    def barrier(self, *tensors: Tensor) -> None:
        """Make later work here wait for earlier work here, and for all work on these tensors.

        No program needs one: each command gets the barriers that it needs.
        """
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"barrier takes tensors, not a {type(tensor).__name__}.")
        read, written = spans_of(self._inner.engine, (), tensors)
        self._inner.submit([], read + written, None, ())

    def capture(self) -> "Capture":
        """In a `with` block, record this stream's commands instead of running them.

        Inside the block, a command from this thread that names no stream goes on this one.
        """
        self._inner.engine.check_open()
        return Capture(self)

    def __del__(self) -> None:
        self._inner.engine.retire(self._inner.timeline)

    def __repr__(self) -> str:
        state = "" if self._inner.timeline.failure is None else ", failed"
        return f"<hal.Stream on {self._inner.engine.info.id}{state}>"


class Capture(Facade[Recording]):
    """Commands that were queued in a `with stream.capture()` block, and did not run.

    It keeps their tensors and kernels alive, even past `free`. A replay sees what the tensors hold
    at the time, and the sizes and scalars as they were captured.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._inner = Recording(inner_of(stream))
        self._outer: tuple[Queue | None, Stream | None] = None, None

    def __enter__(self) -> Self:
        queue = self._inner.queue
        caller = queue.engine.caller
        self._inner.begin()
        self._outer = caller.queue, caller.owner
        caller.queue, caller.owner = queue, self._stream
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        caller = self._inner.queue.engine.caller
        caller.queue, caller.owner = self._outer
        self._inner.end(is_whole=error_type is None)

    def replay(self, stream: Stream | None = None) -> None:
        """Queue the commands on `stream`, or else on the one that they were captured from."""
        own = self._inner.queue
        is_own = stream is None and own.engine.caller.queue is None
        self._inner.replay(own if is_own else queue_for(own.engine, stream))

    def free(self) -> None:
        """Let go of its tensors and kernels. Replays that are already queued are not affected."""
        self._inner.free()

    def __repr__(self) -> str:
        plan = self._inner.plan
        state = self._inner.state if plan is None else f"{len(plan[0])} commands"
        return f"<hal.Capture on {self._inner.queue.engine.info.id}, {state}>"


def synchronize_all(engine: Engine, seconds: float) -> None:
    deadline = deadline_after(seconds)
    queue_for(engine, None).check_not_captured()
    if position.timeline in engine.timelines:
        raise RuntimeError("A callback cannot synchronize its device, which is waiting for it.")
    engine.confirm()
    with engine.lock:
        engine.reap()  # a failed stream that has been dropped is no news
    if not engine.backlog.drain(seconds):
        raise _timed_out(engine, seconds)
    with engine.lock:
        last = {each: Queue(engine, each).last_command() for each in engine.timelines}
    for timeline, command in last.items():
        if not engine.wait(timeline, command, deadline):
            raise _timed_out(engine, seconds)
    for timeline, command in last.items():
        timeline.check(command)


def _check_plain_function(method: str, function: object) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"{method} takes a plain function, not {function!r}.")


def _timed_out(engine: Engine, seconds: float) -> TimeoutError:
    return TimeoutError(
        f"Work on {engine.info.id} did not finish in {seconds:g} s. It is still queued, "
        "so it may be waited for again."
    )
