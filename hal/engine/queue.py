"""Queueing a command after all that it conflicts with."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hal._facade import Facade, inner_of
from hal.engine.backlog import Entry, Lane, next_number, position
from hal.engine.blocks import Span, read_only, shares_of
from hal.engine.failures import detach
from hal.engine.memory import Engine
from hal.engine.timeline import Timeline
from hal.errors import DeviceLostError

#: A stream has at most two rounds of this much queued, unless a callback holds it up: its staged
#: bytes, and some for each command.
_ROUND_BYTES = 4 << 20
COMMAND_BYTES = 1 << 10
_LAUNCHES = frozenset(("hal_launch", "hal_dispatch"))


class Command(NamedTuple):
    """The arguments of `Queue.submit`, as a capture keeps them."""

    reads: list[Span]
    writes: list[Span]
    #: None for a barrier.
    hook: str | None
    #: The hook's, after the stream.
    arguments: tuple[Any, ...]
    #: Whatever else must live until it has been handed to the backend.
    keeps: object = None


class Queue:
    """One of an engine's timelines, as commands see it. Its methods take the lock themselves."""

    def __init__(self, engine: Engine, timeline: Timeline) -> None:
        self.engine = engine
        self.timeline = timeline
        #: A stream's resource, once it has one.
        self.resource: Any = None

    def submit(
        self,
        reads: list[Span],
        writes: list[Span],
        hook: str | None,
        arguments: tuple[Any, ...],
        keeps: object = None,
    ) -> None:
        """Queue a command, hold it back for a callback, or capture it."""
        engine, timeline = self.engine, self.timeline
        if hook is not None:
            check_writable(writes)
        with engine.lock:
            if engine.refusal is not None:
                engine.check_open()
            if timeline.captured is not None and position.timeline is not timeline:
                timeline.captured.append(Command(reads, writes, hook, arguments, keeps))
                return
            is_simple = not (engine.backlog.lanes or engine.shares.live)
            if is_simple:
                try:
                    issue(timeline, reads, writes, hook, arguments)
                except DeviceLostError as error:
                    engine.note_loss(error)
                    raise
        if not is_simple:
            self._submit_in_order(Command(reads, writes, hook, arguments, keeps))
        self.pace(COMMAND_BYTES)

    def copy(self, source: Span, target: Span) -> None:
        """Copy between spans of one size, which may overlap."""
        if source.may_alias(target):
            spare = self.engine.allocate(source.nbytes, "storage").whole()
            self.copy(source, spare)
            source = spare
        self.submit([source], [target], "hal_copy", copy_arguments(source, target))

    def run_outside(
        self, work: Callable[[], object], reads: list[Span], writes: list[Span]
    ) -> None:
        """Have another library queue work on the backend's stream, as one command."""
        timeline, backlog = self.timeline, self.engine.backlog

        def action() -> None:
            issue(timeline, reads + writes, writes, "hal_barrier", ())
            timeline.hooks.hal_record(timeline.handle)  # which submits what has been batched
            try:
                backlog.run_sealed(work)
            finally:
                timeline.hooks.hal_barrier(timeline.handle)

        self.engine.check_open()
        self.check_not_captured()
        check_writable(writes)
        self._run_in_order(Entry(action, reads, writes))
        self.pace(COMMAND_BYTES)

    def wait_for_others(
        self, reads: Sequence[Span], writes: Sequence[Span], deadline: float = math.inf
    ) -> bool:
        """Wait for the work of any library that can see these bytes, and say whether one can."""
        engine, shares = self.engine, shares_of((*reads, *writes))
        if engine.backlog.lanes and any([share.stream for share in shares]):  # noqa: C419
            # The callbacks that come first may queue some more.
            entry = Entry(lambda: None, reads, writes)
            engine.backlog.with_turn(self.timeline, entry, deadline - time.monotonic())
        for share in shares:
            engine.wait_outside(share, deadline)
        return bool(shares)

    def pace(self, nbytes: int) -> None:
        """Bound the host memory that it takes: at the end of a round, wait for the one before."""
        timeline = self.timeline
        timeline.burden += nbytes
        if timeline.burden >= _ROUND_BYTES:
            if self.engine.backlog.lanes and not position.is_callback:
                self.engine.backlog.catch_up(timeline)
            earlier, timeline.checkpoint = timeline.checkpoint, self.checkpoint()
            timeline.burden = 0
            self.engine.wait(timeline, earlier)

    def checkpoint(self) -> int:
        """Start the work so far, with an event that covers no later work."""
        timeline = self.timeline
        with self.engine.lock:
            self.engine.check_open()
            if timeline.queued > timeline.finished:
                timeline.point_after(timeline.queued)
            return timeline.queued

    def last_command(self) -> int:
        """The number of a command that is after all of the work here, another library's too."""
        if self.timeline.is_exposed:
            with self.engine.lock:
                self.engine.check_open()
                issue(self.timeline, [], [], "hal_barrier", ())
        return self.timeline.queued

    def finish(self, timeout: float = math.inf) -> bool:
        """Wait for all that is now here, raise its failure, and say whether that was in time."""
        engine, timeline, deadline = self.engine, self.timeline, deadline_after(timeout)
        if engine.backlog.lanes:
            number = min(position.number, next_number())
            if not engine.backlog.wait_for_lane(timeline, number, timeout):
                return False
        command = self.last_command()
        if not engine.wait(timeline, command, deadline):
            return False
        timeline.check(command)
        return True

    def in_order(self, entry: Entry) -> None:
        """Run an entry's action under the lock: now, or once the callbacks ahead of it have run."""
        engine, action = self.engine, entry.action
        assert action is not None

        def attempt() -> Lane | None:
            engine.check_open()
            if (lane := engine.backlog.blocker(self.timeline, entry)) is None:
                action()
            elif position.is_callback:  # whose commands take its place in the order
                return lane
            else:
                self.hold(entry, functools.partial(_under_lock, engine, action))
            return None

        engine.backlog.wait(attempt)

    def hold(self, entry: Entry, work: Callable[[], object]) -> None:
        """Under the lock, put work on the timeline's lane. What it raises becomes its failure."""
        engine, timeline, writes = self.engine, self.timeline, entry.writes

        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                with contextlib.suppress(Exception):  # the first failure is the one to keep
                    engine.wait(timeline, timeline.queued)
                with engine.lock:
                    timeline.queued += 1
                    timeline.fail(timeline.queued, detach(error))
                    for span in writes:
                        span.block.note(span.start, span.stop, {timeline: timeline.queued}, True)

        entry.action = guarded
        engine.backlog.add(timeline, entry)

    def check_not_captured(self) -> None:
        if self.timeline.captured is not None and position.timeline is not self.timeline:
            raise RuntimeError(
                "The stream is being captured, and a capture holds only launches, fills and copies "
                "on the device. Transfer, wait and call back before it or after it."
            )

    def _submit_in_order(self, command: Command) -> None:
        timeline = self.timeline
        self._run_in_order(Entry(lambda: issue(timeline, *command[:4]), *command[:2]))

    def _run_in_order(self, entry: Entry) -> None:
        is_shared = self.wait_for_others(entry.reads, entry.writes)
        self.in_order(entry)
        if is_shared:
            self.finish()  # the other library will not wait for it
        if self.engine.shares.lapsed:
            self.engine.tidy()


def queue_for(engine: Engine, stream: object) -> Queue:
    """The queue that a `stream=` argument means."""
    if engine.refusal is not None:
        engine.check_open()
    if stream is None:
        queue = engine.caller.queue
        return Queue(engine, engine.default_timeline()) if queue is None else queue
    inner = inner_of(stream) if isinstance(stream, Facade) else None
    if not isinstance(inner, Queue):
        raise TypeError(f"stream must come from Device.stream(), not be {stream!r}.")
    queue = inner
    if queue.engine is not engine:
        raise ValueError(f"{stream!r} belongs to another open device. Use one of this device's.")
    return queue


def check_writable(spans: list[Span]) -> None:
    for span in spans:
        if span.block.is_constant:
            raise read_only()


def issue(
    timeline: Timeline,
    reads: list[Span],
    writes: list[Span],
    hook: str | None,
    arguments: tuple[Any, ...],
) -> None:
    """Under the lock, hand a command to the backend, behind the barrier or waits that it needs."""
    order(timeline, inputs_of(hook, reads, writes), writes)
    if hook is None:
        timeline.barrier()
        return
    # Noted first, so that an interrupt holds memory too long and not too briefly.
    timeline.queued += 1
    mark = {timeline: timeline.queued}
    for span in reads:
        span.block.note(span.start, span.stop, mark, False)
    for span in writes:
        span.block.note(span.start, span.stop, mark, True)
    getattr(timeline.hooks, hook)(timeline.handle, *arguments)


def order(timeline: Timeline, reads: list[Span], writes: list[Span]) -> None:
    """Under the lock, make later commands come after all that conflicts with these accesses."""
    for span in reads:
        for other, command in span.conflicts(False).items():
            if command > other.sound:
                timeline.follow(other, command, True)
    for span in writes:
        for other, command in span.conflicts(True).items():
            if command > other.finished:
                timeline.follow(other, command, False)


def inputs_of(hook: str | None, reads: list[Span], writes: list[Span]) -> list[Span]:
    """The bytes whose past matters to a command. A kernel may read what it writes."""
    return reads + writes if hook in _LAUNCHES else reads


def copy_arguments(source: Span, target: Span) -> tuple[Any, ...]:
    """What `hal_copy` takes after the stream."""
    regions = ((source.offset, target.offset, source.nbytes),)
    return source.block.memory, target.block.memory, regions


def _under_lock(engine: Engine, action: Callable[[], object]) -> None:
    with engine.lock:
        action()


def deadline_after(timeout: float) -> float:
    return timeout if timeout == math.inf else time.monotonic() + timeout
