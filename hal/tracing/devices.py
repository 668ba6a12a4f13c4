"""The wrapper of a device's hooks: its memory, its streams' commands, and waits for them."""

import contextlib
import itertools
import weakref
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any, NamedTuple

from hal._locks import RLock
from hal.errors import HalError, KernelError
from hal.kernels.compiling import name_of
from hal.plugin import Items, Kind, Memory, Program, Region, concurrent, hookimpl
from hal.plugin.dispatch import Hooks
from hal.tracing.running import Run, Runs
from hal.tracing.tracks import Around, Details, Tracks

#: Nothing says that an event has been dropped, so the notes on them start afresh when full.
_MOST_EVENTS = 1 << 14
#: A wait that takes so long has really waited, and so ends just after its work does.
_REAL_WAIT_NS = 200_000


class _Stream:
    """Its tracks: its commands as they are queued, as they run, and until they are seen to end."""

    def __init__(self, tracks: Tracks, name: str, timer: Hooks | None) -> None:
        self.commands = tracks.new(name)
        self.runs = None if timer is None else Runs(timer, tracks.new(f"{name}, on the device"))
        self._in_flight = tracks.new(f"{name}, in flight")
        self.queued = self._finished = self._since = 0
        #: Any thread may see an event finish.
        self._lock = RLock()

    def note_queued(self) -> None:
        with self._lock:
            if self.queued == self._finished:
                self._since = monotonic_ns()
            self.queued += 1

    def note_finished(self, count: int, has_just_ended: bool) -> None:
        with self._lock:
            if count > self._finished:
                if self.runs is not None:
                    with contextlib.suppress(HalError):  # the wait reports a device that is lost
                        self.runs.draw(count, has_just_ended)
                start, details = self._since, {"commands": count - self._finished}
                self._since, self._finished = monotonic_ns(), count
                self._in_flight.whole("in flight", start, self._since, details)


class _Point(NamedTuple):
    """What an event covers: so many of a stream's commands."""

    stream: _Stream
    commands: int


class Devices:
    """What the wrappers of a process's devices share, since one may wait for another's event."""

    def __init__(self, tracks: Tracks) -> None:
        self.tracks = tracks
        self.stream_numbers = itertools.count(1)
        #: By the event's id. To hold the event would be to keep the backend from releasing it.
        self.points: dict[int, _Point] = {}

    def wrapper_for(self, hooks: Hooks) -> object:
        return _Wrapper(self, hooks)


class _Wrapper:
    def __init__(self, devices: Devices, hooks: Hooks) -> None:
        self._tracks, self._points = devices.tracks, devices.points
        self._stream_numbers = devices.stream_numbers
        self._hooks: Hooks = weakref.proxy(hooks)  # which hold this
        #: By the handle's id, until it is dropped.
        self._streams: dict[int, _Stream] = {}
        self._is_capturing = False

    @hookimpl(wrapper=True)
    @concurrent
    def hal_alloc(self, nbytes: int, kind: Kind) -> Around:
        return (yield from self._on_thread("alloc", {"bytes": nbytes, "kind": kind}))

    @hookimpl(wrapper=True)
    def hal_free(self, memory: Memory) -> Around:
        return (yield from self._on_thread("free", {"bytes": memory.nbytes}))

    @hookimpl(wrapper=True)
    @concurrent
    def hal_kernel(self, program: Program) -> Around:
        return (yield from self._on_thread("compile", {"form": program.form}))

    @hookimpl(wrapper=True)
    def hal_capture(self) -> Around:
        try:
            self._is_capturing = True
            return (yield from self._on_thread("capture", {}))
        finally:
            self._is_capturing = False

    @hookimpl(wrapper=True)
    def hal_copy(self, stream: Any, regions: Sequence[Region]) -> Around:
        details = {"bytes": int(sum(region[2] for region in regions)), "regions": len(regions)}
        return (yield from self._on_device(stream, "copy", details))

    @hookimpl(wrapper=True)
    def hal_fill(self, stream: Any, nbytes: int) -> Around:
        return (yield from self._on_device(stream, "fill", {"bytes": nbytes}))

    @hookimpl(wrapper=True)
    def hal_launch(self, stream: Any, kernel: Any, size: tuple[int, int, int]) -> Around:
        name = name_of(self._hooks.owner, kernel)
        return (yield from self._on_device(stream, f"launch {name}", {"size": size}))

    @hookimpl(wrapper=True)
    def hal_dispatch(self, stream: Any, kernel: Any, size: Any, shared_bytes: int) -> Around:
        name = name_of(self._hooks.owner, kernel)
        details = {"size": "in a tensor" if len(size) > 3 else size, "shared bytes": shared_bytes}
        return (yield from self._on_device(stream, f"launch {name}", details))

    @hookimpl(wrapper=True)
    def hal_copy_items(self, stream: Any, source: Items, target: Items) -> Around:
        details = {"shape": target.shape, "from": source.dtype.name, "to": target.dtype.name}
        return (yield from self._on_device(stream, "copy items", details))

    @hookimpl(wrapper=True)
    def hal_replay(self, stream: Any) -> Around:
        return (yield from self._on_device(stream, "replay", {}))

    @hookimpl(wrapper=True)
    def hal_barrier(self, stream: Any) -> Around:
        return (yield from self._on_stream(stream, "barrier", {}))

    @hookimpl(wrapper=True)
    def hal_wait(self, stream: Any, event: Any) -> Around:
        return (yield from self._on_stream(stream, _wait_name(self._points.get(id(event))), {}))

    @hookimpl(wrapper=True)
    def hal_drop(self, handle: Any) -> Around:
        self._streams.pop(id(handle), None)
        return (yield)

    @hookimpl(wrapper=True)
    def hal_record(self, stream: Any) -> Around:
        self._note_event(event := (yield), self._stream(stream))
        return event

    @hookimpl(wrapper=True)
    def hal_export_event(self, stream: Any) -> Around:
        self._note_event((exported := (yield))[0], self._stream(stream))
        return exported

    @hookimpl(wrapper=True)
    def hal_import_event(self) -> Around:
        self._points.pop(id(event := (yield)), None)  # which was a dropped event's id
        return event

    hal_outside = hal_import_event

    @hookimpl(wrapper=True)
    def hal_sync(self, event: Any, timeout: float) -> Around:
        point, thread = self._points.get(id(event)), self._tracks.thread()
        key, is_over, start = (id(event), point), False, monotonic_ns()
        try:
            if timeout or thread.is_waiting_for(key):
                is_over = yield from thread.attempt(key, _wait_name(point), is_last=not timeout)
            else:  # a poll
                is_over = yield
            return is_over
        except KernelError:
            is_over = True
            raise
        finally:
            if is_over and point is not None:
                has_waited = timeout > 0 and monotonic_ns() - start > _REAL_WAIT_NS
                point.stream.note_finished(point.commands, has_waited)

    def _on_thread(self, name: str, details: Details) -> Around:
        return self._tracks.thread().around(name, {**details, "device": self._hooks.device_id})

    def _on_stream(self, handle: Any, name: str, details: Details) -> Around:
        if self._is_capturing:  # it does not run
            return (yield)
        self._tracks.thread().end_idle_wait()
        (stream := self._stream(handle)).note_queued()
        return (yield from stream.commands.around(name, details))

    def _on_device(self, handle: Any, name: str, details: Details) -> Around:
        """For a command that takes the device's time."""
        if self._is_capturing:
            return (yield)
        stream, queued = self._stream(handle), monotonic_ns()
        start = self._stamp(stream, handle)
        result = yield from self._on_stream(handle, name, details)
        if start is not None and (stop := self._stamp(stream, handle)) is not None:
            assert stream.runs is not None
            stream.runs.pending.append(Run(stream.queued, queued, name, details, start, stop))
        return result

    def _stamp(self, stream: _Stream, handle: Any) -> Any:
        with contextlib.suppress(HalError):  # the command itself may not fail for it
            return None if stream.runs is None else self._hooks.hal_stamp(handle)
        return None

    def _stream(self, handle: Any) -> _Stream:
        if (stream := self._streams.get(id(handle))) is None:
            name = f"{self._hooks.device_id} stream {next(self._stream_numbers)}"
            # An isolated device is timed in its own process.
            is_timed = "hal_stamp" in self._hooks.present and self._hooks.owner.pid is None
            stream = _Stream(self._tracks, name, self._hooks if is_timed else None)
            self._streams[id(handle)] = stream
        return stream

    def _note_event(self, event: Any, stream: _Stream) -> None:
        if len(self._points) >= _MOST_EVENTS:
            self._points.clear()
        self._points[id(event)] = _Point(stream, stream.queued)


def _wait_name(point: _Point | None) -> str:
    return f"wait for {'an event' if point is None else point.stream.commands.name}"
