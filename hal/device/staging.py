"""Moving bytes between the host and a span: in place if it is mapped, and otherwise staged."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from hal.device import registered
from hal.device.backlog import Entry, position
from hal.device.commands import COMMAND_BYTES, checkpoint, issue, pace, wait_for_others
from hal.device.context import Context, Span
from hal.device.copies import BRIEF_BYTES, copy, staged
from hal.device.timeline import Marks, Timeline, have_finished
from hal.device.tray import TRAY_BYTES, Tray
from hal.tree.arrays import Array
from hal.tree.copying import copy_array, pieces

#: Reads or writes mapped memory, given all of its bytes and an offset.
Access: TypeAlias = Callable[[Any, int], None]

_SMALL_BYTES = TRAY_BYTES // 8
#: Large transfers go in pieces, so that the host copies one while the device copies another.
#: With cores to spare, a piece is large enough for several threads. Without, it stays in the cache.
_PIECE_BYTES = 8 << 20 if (os.cpu_count() or 1) > 2 else 2 << 20
_PIECES_AHEAD = 2


def upload(context: Context, timeline: Timeline, target: Span, source: Array) -> None:
    block, start, stop = target
    is_small = block.view is None and stop - start <= _SMALL_BYTES and not block.shares
    if is_small and _upload_small(context, timeline, target, source):
        return
    if block.view is None and _upload_from_shared(context, timeline, target, source):
        return
    if stop - start <= _PIECE_BYTES:
        upload_with(context, timeline, target, _writer(source))
    elif not _write_in_place(context, timeline, target, _writer(source)):
        if block.shares and np.may_share_memory(source, block.view):
            source = source.copy()
        for piece in pieces(source, _PIECE_BYTES):
            _send(context, timeline, (block, start, start + piece.nbytes), _writer(piece))
            start += piece.nbytes


def upload_with(context: Context, timeline: Timeline, target: Span, produce: Access) -> None:
    if not _write_in_place(context, timeline, target, produce):
        _send(context, timeline, target, produce)


def download(context: Context, timeline: Timeline, source: Span, target: Array) -> None:
    block, start, stop = source
    if block.view is not None:
        read_in_place(context, timeline, source, _reader(target))
        return
    is_small = stop - start <= _SMALL_BYTES and not block.shares
    if is_small and _download_small(context, timeline, source, target):
        return
    pending: deque[tuple[Span, Access]] = deque()
    for piece in pieces(target, _PIECE_BYTES):
        nbytes = piece.nbytes
        spare = context.allocate(nbytes, "host"), 0, nbytes
        copy(context, timeline, (block, start, start + nbytes), spare)
        pending.append((spare, _reader(piece)))
        start += nbytes
        if start < stop:
            checkpoint(context, timeline)
        if len(pending) == _PIECES_AHEAD:
            read_in_place(context, timeline, *pending.popleft())
    while pending:
        read_in_place(context, timeline, *pending.popleft())


def check_not_captured(timeline: Timeline) -> None:
    if timeline.captured is not None and position.timeline is not timeline:
        raise RuntimeError(
            "The stream is being captured, and a capture holds only launches, fills and copies on "
            "the device. Transfer, wait and call back before it or after it."
        )


def read_in_place(context: Context, timeline: Timeline, span: Span, consume: Access | None) -> None:
    """Wait for the bytes' writers, raise the failure of any, and let `consume` read them."""
    block, start, stop = span
    if block.shares and consume is not None:
        wait_for_others(context, timeline, (span,), ())

    def read(writers: Marks) -> None:
        if timeline.failure is not None:
            timeline.check(timeline.queued)
        for other, command in writers.items():
            if other.failure is not None:
                other.check(command)
        if consume is None:
            return
        if block.view is None:
            with context.lock:
                context.hooks.hal_invalidate(block.memory, block.offset, block.nbytes)
        consume(block.memory.view, block.offset + start)

    # Twice at most: another thread may keep queueing writes.
    for _ in range(2 if stop - start <= BRIEF_BYTES else 0):
        with context.lock:
            if context.backlog.lanes or context.refusal is not None:
                break
            writers = block.conflicts(start, stop, False)
            if have_finished(writers):
                read(writers)
                return
        context.wait_for_all(writers)
    with_turn(context, timeline, span, False, read)


def with_turn(
    context: Context, timeline: Timeline, span: Span, writing: bool, use: Callable[[Marks], None]
) -> None:
    """Wait for all that conflicts with the host's use of a span, which `use` is told of.

    It runs without the lock. Other threads' commands that conflict are held back meanwhile.
    """

    def action() -> None:
        with context.lock:
            context.check_open()
            marks = span[0].conflicts(span[1], span[2], writing)
        context.wait_for_all(marks)
        use(marks)

    entry = Entry(action, writes=(span,)) if writing else Entry(action, reads=(span,))
    context.backlog.with_turn(timeline, entry)


def _write_in_place(context: Context, timeline: Timeline, span: Span, produce: Access) -> bool:
    """Say False if the memory is not mapped, or staging would save the caller a wait."""
    block, start, stop = span
    if block.view is None:
        return False
    backlog = context.backlog
    if block.shares:
        wait_for_others(context, timeline, (), (span,))
    with context.lock:
        if context.refusal is not None:
            context.check_open()
        if backlog.lanes and backlog.blocker(timeline, position.number, Entry(None, (), (span,))):
            return False
        if stop - start <= BRIEF_BYTES:
            if not have_finished(block.conflicts(start, stop, True)):
                return False
            produce(block.view, block.offset + start)
            block.note_write(start, stop, {})
            return True

    def write(users: Marks) -> None:
        produce(block.view, block.offset + start)
        with context.lock:
            block.note_write(start, stop, {})

    with_turn(context, timeline, span, True, write)
    return True


def _send(context: Context, timeline: Timeline, target: Span, produce: Access) -> None:
    nbytes = target[2] - target[1]
    copy(context, timeline, (staged(context, nbytes, produce), 0, nbytes), target)
    pace(context, timeline, nbytes)


def _upload_from_shared(context: Context, timeline: Timeline, target: Span, array: Array) -> bool:
    """Have the device read a bundle or a slot where it lies, if that is worth it."""
    if (found := registered.find(context, array)) is None:
        return False
    source, is_constant = found
    copy(context, timeline, source, target)
    if not is_constant:
        with_turn(context, timeline, source, True, lambda readers: None)
    return True


def _upload_small(context: Context, timeline: Timeline, target: Span, source: Array) -> bool:
    """The fast twin of `_send`. Says False, having done nothing, if the tray cannot serve."""
    block, start, stop = target
    with context.lock:
        tray, at = _room(context, stop - start)
        if tray is None:
            return False
        np.ndarray(source.shape, source.dtype, tray.view, at)[...] = source
        regions = ((at, block.offset + start, stop - start),)
        try:
            issue(timeline, (), (target,), "hal_copy", (tray.memory, block.memory, regions))
        finally:
            tray.uses[timeline] = timeline.queued
    pace(context, timeline, stop - start + COMMAND_BYTES)
    return True


def _download_small(context: Context, timeline: Timeline, source: Span, target: Array) -> bool:
    """The fast twin of the loop in `download`. If it says False, that must run instead."""
    block, start, stop = source
    with context.lock:
        tray, at = _room(context, stop - start)
        if tray is None:
            return False
        lap, regions = tray.lap, ((block.offset + start, at, stop - start),)
        try:
            issue(timeline, (source,), (), "hal_copy", (block.memory, tray.memory, regions))
        finally:
            tray.uses[timeline] = command = timeline.queued
    context.wait(timeline, command)
    if timeline.failure is not None:
        timeline.check(timeline.queued)
    with context.lock:
        if tray.lap != lap or context.refusal is not None:  # another thread came in between
            return False
        target[...] = np.ndarray(target.shape, target.dtype, tray.view, at)
    return True


def _room(context: Context, nbytes: int) -> tuple[Tray | None, int]:
    if context.refusal is not None or context.backlog.lanes:
        return None, 0
    if (tray := context.tray) is not None and (at := tray.reserve(nbytes)) is not None:
        return tray, at
    return (None, 0) if context.renew_tray() is None else _room(context, nbytes)


def _writer(source: Array) -> Access:
    return lambda view, at: copy_array(np.ndarray(source.shape, source.dtype, view, at), source)


def _reader(target: Array) -> Access:
    return lambda view, at: copy_array(target, np.ndarray(target.shape, target.dtype, view, at))
