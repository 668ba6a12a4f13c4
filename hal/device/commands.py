"""Queueing a command after all that it conflicts with."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from hal.device.backlog import Entry, Lane, next_number, position
from hal.device.context import Block, Context, Span
from hal.device.failures import detach
from hal.device.history import History
from hal.device.shares import Share
from hal.device.timeline import Timeline
from hal.errors import DeviceLostError

_Spans: TypeAlias = Sequence[tuple[History, int, int]]
_Span = TypeVar("_Span", bound=tuple[History, int, int])
#: What it reads and writes; its hook, or None for a barrier; the hook's arguments after the
#: stream; and whatever else must live until it has been handed to the backend.
Command: TypeAlias = tuple[Sequence[Span], Sequence[Span], str | None, tuple[Any, ...], object]

#: A stream has at most two rounds of this much queued, unless a callback holds it up: its staged
#: bytes, and some for each command.
_ROUND_BYTES, COMMAND_BYTES = 4 << 20, 1 << 10


def submit(context: Context, timeline: Timeline, command: Command) -> None:
    """Queue a command, hold it back for a callback, or capture it."""
    reads, writes, hook, arguments, _ = command
    with context.lock:
        if context.refusal is not None:
            context.check_open()
        if timeline.captured is not None and position.timeline is not timeline:
            timeline.captured.append(command)
            return
        if is_simple := not (context.backlog.lanes or context.shares.live):
            try:
                issue(timeline, reads, writes, hook, arguments)
            except DeviceLostError as error:
                context.note_loss(error)
                raise
    if not is_simple:
        is_shared = wait_for_others(context, timeline, reads, writes)
        in_order(context, timeline, Entry(lambda: issue(timeline, *command[:4]), reads, writes))
        if is_shared:
            finish(context, timeline)  # the other library will not wait for it
        if context.shares.lapsed:
            context.tidy()
    timeline.burden += COMMAND_BYTES
    if timeline.burden >= _ROUND_BYTES:
        pace(context, timeline, 0)


def wait_for_others(
    context: Context,
    timeline: Timeline,
    reads: Sequence[Span],
    writes: Sequence[Span],
    deadline: float = math.inf,
) -> bool:
    """Wait for the work of any library that can see these bytes, and say whether one can."""
    shares = shares_of((*reads, *writes))
    if context.backlog.lanes and any(share.stream for share in shares):
        # The callbacks that come first may queue some more.
        entry = Entry(lambda: None, reads, writes)
        context.backlog.with_turn(timeline, entry, deadline - time.monotonic())
    for share in shares:
        context.wait_outside(share, deadline)
    return bool(shares)


def shares_of(spans: Sequence[Span | None]) -> list[Share]:
    """What other libraries can see of these bytes."""
    found = (
        share
        for block, start, stop in filter(None, spans)
        for share in list(block.shares or ())
        if share.start < stop and start < share.stop
    )
    return list(dict.fromkeys(found))


def pace(context: Context, timeline: Timeline, staged_bytes: int) -> None:
    """Bound what a stream's queue takes: at the end of each round, wait for the one before."""
    timeline.burden += staged_bytes
    if timeline.burden >= _ROUND_BYTES:
        if context.backlog.lanes and position.number == math.inf:
            context.backlog.catch_up(timeline)
        earlier, timeline.checkpoint = timeline.checkpoint, checkpoint(context, timeline)
        timeline.burden = 0
        context.wait(timeline, earlier)


def checkpoint(context: Context, timeline: Timeline) -> int:
    """Start the work so far, with an event that covers no later work."""
    with context.lock:
        context.check_open()
        if timeline.queued > timeline.finished:
            timeline.point_after(timeline.queued)
        return timeline.queued


def issue(
    timeline: Timeline, reads: _Spans, writes: _Spans, hook: str | None, arguments: tuple[Any, ...]
) -> None:
    """Hand a command to the backend, behind the barrier or the waits that it needs."""
    order(timeline, inputs_of(hook, reads, writes), writes)
    if hook is None:
        timeline.barrier()
        return
    # Noted first: if Ctrl-C comes between the two, memory is held too long and not too briefly.
    timeline.queued = number = timeline.queued + 1
    mark = {timeline: number}
    for history, start, stop in reads:
        history.note_read(start, stop, mark)
    for history, start, stop in writes:
        history.note_write(start, stop, mark)
    getattr(timeline.hooks, hook)(timeline.handle, *arguments)


def order(timeline: Timeline, reads: _Spans, writes: _Spans) -> None:
    for history, start, stop in reads:
        for other, command in history.conflicts(start, stop, False).items():
            if command > other.sound:
                timeline.follow(other, command, True)
    for history, start, stop in writes:
        for other, command in history.conflicts(start, stop, True).items():
            if command > other.finished:
                timeline.follow(other, command, False)


def inputs_of(hook: str | None, reads: Sequence[_Span], writes: Sequence[_Span]) -> Sequence[_Span]:
    """The bytes whose past matters to a command. A kernel may read what it writes."""
    return (*reads, *writes) if hook == "hal_launch" else reads


def in_order(context: Context, timeline: Timeline, entry: Entry) -> None:
    """Run an entry's action under the lock: now, or once the callbacks ahead of it have run."""
    action, backlog, number = entry.action, context.backlog, position.number
    assert action is not None

    def later() -> None:
        with context.lock:
            action()

    def attempt() -> Lane | None:
        context.check_open()
        if (lane := backlog.blocker(timeline, number, entry)) is None:
            action()
        elif number == math.inf:
            hold(context, timeline, entry, later)
        else:  # a callback's commands take its place in the order
            return lane
        return None

    backlog.wait(attempt)


def hold(context: Context, timeline: Timeline, entry: Entry, work: Callable[[], object]) -> None:
    """Under the lock, put work on a stream's lane. What it raises becomes the stream's failure."""

    def guarded() -> None:
        try:
            work()
        except BaseException as error:
            with contextlib.suppress(Exception):  # the first failure is the one to keep
                context.wait(timeline, timeline.queued)
            with context.lock:
                timeline.queued += 1
                timeline.fail(timeline.queued, detach(error))

    entry.action = guarded
    context.backlog.add(timeline, entry)


@contextlib.contextmanager
def as_callback(
    context: Context, timeline: Timeline, number: float, is_cleared: bool = False
) -> Iterator[None]:
    """On a lane's thread, make this thread's commands take the place of that lane's entry."""
    context.caller.timeline = position.timeline = timeline
    position.number, position.is_cleared = number, is_cleared
    try:
        yield
    finally:
        del context.caller.timeline
        vars(position).clear()


def finish(context: Context, timeline: Timeline, timeout: float = math.inf) -> bool:
    """Wait for all that is now on a stream, raise its failure, and say whether that was in time."""
    deadline = deadline_after(timeout)
    if context.backlog.lanes:
        number = min(position.number, next_number())
        if not context.backlog.wait(lambda: context.backlog.ahead(timeline, number), timeout):
            return False
    command = timeline.queued
    if not context.wait(timeline, command, deadline):
        return False
    if timeline.failure is not None:
        timeline.check(command)
    return True


def deadline_after(timeout: float) -> float:
    return timeout if timeout == math.inf else time.monotonic() + timeout


def joined(spans: Sequence[Span]) -> list[Span]:
    """The same bytes, with spans that touch or overlap made one."""
    ranges: defaultdict[Block, list[tuple[int, int]]] = defaultdict(list)
    for block, start, stop in spans:
        ranges[block].append((start, stop))
    found: list[Span] = []
    for block, parts in ranges.items():
        parts.sort()
        first, last = parts[0]
        for start, stop in parts:
            if start > last:
                found.append((block, first, last))
                first = start
            if stop > last:
                last = stop
        found.append((block, first, last))
    return found
