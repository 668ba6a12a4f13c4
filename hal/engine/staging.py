"""Moving bytes between the host and a span: in place if it is mapped, and otherwise staged."""

import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from hal._native import copy_array
from hal.engine import registered
from hal.engine.backlog import Entry
from hal.engine.blocks import Span, read_only
from hal.engine.hazards import Marks, have_finished
from hal.engine.memory import STAGING_BYTES, Engine, StagingBuffer
from hal.engine.queue import COMMAND_BYTES, Queue, issue
from hal.tree.arrays import Array
from hal.tree.copying import pieces

#: Reads or writes mapped memory, given all of its bytes and an offset.
Access: TypeAlias = Callable[[Any, int], None]

_SMALL_BYTES = STAGING_BYTES // 8
#: The host copies up to this much while holding the device's lock.
_BRIEF_BYTES = 1 << 20
#: Large transfers go in pieces, so that the host copies one while the device copies another.
#: With cores to spare, a piece is large enough for several threads. Without, it stays in the cache.
_PIECE_BYTES = 8 << 20 if (os.cpu_count() or 1) > 2 else 2 << 20
_PIECES_AHEAD = 2
#: A transfer of more than this would only pass through the processor's cache.
_CACHE_BYTES = 32 << 20


def upload(queue: Queue, target: Span, source: Array, total: int = 0) -> None:
    """`total` is the size of the whole transfer, if this is only a part of it."""
    block, nbytes = target.block, target.nbytes
    if block.is_constant:
        raise read_only()
    is_bulk = total > _CACHE_BYTES or nbytes > _CACHE_BYTES
    if block.view is None:
        if nbytes <= _SMALL_BYTES and not block.shares and _upload_small(queue, target, source):
            return
        if _upload_from_shared(queue, target, source):
            return
    elif _write_in_place(queue, target, functools.partial(_write, source, is_bulk)):
        return
    elif block.shares and np.may_share_memory(source, block.view):
        source = source.copy()
    done = 0
    for piece in pieces(source, _PIECE_BYTES):
        _send(queue, target.part(done, piece.nbytes), functools.partial(_write, piece, False))
        done += piece.nbytes


def upload_with(queue: Queue, target: Span, produce: Access) -> None:
    if target.block.view is None or not _write_in_place(queue, target, produce):
        _send(queue, target, produce)


def download(queue: Queue, source: Span, target: Array) -> None:
    block, nbytes = source.block, source.nbytes
    if block.view is not None:
        read_in_place(queue, source, functools.partial(_read, target))
        return
    if nbytes <= _SMALL_BYTES and not block.shares and _download_small(queue, source, target):
        return
    pending: deque[tuple[Span, Access]] = deque()
    done = 0
    for piece in pieces(target, _PIECE_BYTES):
        spare = queue.engine.allocate(piece.nbytes, "host").whole()
        queue.copy(source.part(done, piece.nbytes), spare)
        pending.append((spare, functools.partial(_read, piece)))
        done += piece.nbytes
        if done < nbytes:
            queue.checkpoint()
        if len(pending) == _PIECES_AHEAD:
            read_in_place(queue, *pending.popleft())
    while pending:
        read_in_place(queue, *pending.popleft())


def staged(engine: Engine, nbytes: int, produce: Access) -> Span:
    """Return new host memory, which `produce` has filled."""
    block = engine.allocate(nbytes, "host")

    def write() -> None:
        engine.check_open()  # and until this is over, closing waits
        produce(block.memory.view, block.offset)
        if not block.memory.coherent:
            with engine.lock:
                engine.hooks.hal_flush(block.memory, block.offset, nbytes)

    if nbytes > _BRIEF_BYTES:
        engine.backlog.with_turn(None, Entry(write))
    else:
        with engine.lock:
            write()
    return block.whole()


def staged_bytes(engine: Engine, data: bytes) -> Span:
    return staged(engine, len(data), functools.partial(_write_bytes, data))


def read_in_place(queue: Queue, span: Span, consume: Access | None) -> None:
    """Wait for the bytes' writers, raise the failure of any, and let `consume` read them."""
    engine = queue.engine
    if span.block.shares and consume is not None:
        queue.wait_for_others((span,), ())
    # Twice at most: another thread may keep queueing writes.
    for _ in range(2 if span.nbytes <= _BRIEF_BYTES else 0):
        with engine.lock:
            if engine.backlog.lanes or engine.refusal is not None:
                break
            writers = span.conflicts(False)
            if have_finished(writers):
                _read_finished(queue, span, consume, writers)
                return
        engine.wait_for_all(writers)
    with_turn(queue, span, False, functools.partial(_read_finished, queue, span, consume))


def with_turn(queue: Queue, span: Span, writing: bool, use: Callable[[Marks], None] | None) -> None:
    """Wait for all that conflicts with the host's use of a span, which `use` is told of.

    It runs without the lock. Other threads' commands that conflict are held back meanwhile.
    """
    engine = queue.engine

    def action() -> None:
        with engine.lock:
            engine.check_open()
            marks = span.conflicts(writing)
        engine.wait_for_all(marks)
        if use is not None:
            use(marks)

    entry = Entry(action, writes=(span,)) if writing else Entry(action, reads=(span,))
    engine.backlog.with_turn(queue.timeline, entry)


def _read_finished(queue: Queue, span: Span, consume: Access | None, writers: Marks) -> None:
    block = span.block
    queue.timeline.check(queue.timeline.queued)
    for timeline, command in writers.items():
        timeline.check(command)
    if consume is None:
        return
    if block.view is None:
        with queue.engine.lock:
            queue.engine.hooks.hal_invalidate(block.memory, block.offset, block.nbytes)
    consume(block.memory.view, span.offset)


def _write_in_place(queue: Queue, span: Span, produce: Access) -> bool:
    """Say False if staging would save the caller a wait."""
    engine, block = queue.engine, span.block
    if block.shares:
        queue.wait_for_others((), (span,))
    with engine.lock:
        if engine.refusal is not None:
            engine.check_open()
        backlog = engine.backlog
        if backlog.lanes and backlog.blocker(queue.timeline, Entry(None, (), (span,))):
            return False
        if span.nbytes <= _BRIEF_BYTES:
            if not have_finished(span.conflicts(True)):
                return False
            produce(block.view, span.offset)
            block.note(span.start, span.stop, {}, True)
            return True
    with_turn(queue, span, True, functools.partial(_write_finished, engine, span, produce))
    return True


def _write_finished(engine: Engine, span: Span, produce: Access, users: Marks) -> None:
    produce(span.block.view, span.offset)
    with engine.lock:
        span.block.note(span.start, span.stop, {}, True)


def _send(queue: Queue, target: Span, produce: Access) -> None:
    queue.copy(staged(queue.engine, target.nbytes, produce), target)
    queue.pace(target.nbytes)


def _upload_from_shared(queue: Queue, target: Span, array: Array) -> bool:
    """Have the device read a bundle or a slot where it lies, if that is worth it."""
    if (found := registered.find(queue.engine, array)) is None:
        return False
    source, is_constant = found
    queue.copy(source, target)
    if not is_constant:
        with_turn(queue, source, True, None)
    return True


def _upload_small(queue: Queue, target: Span, source: Array) -> bool:
    """Say False, having done nothing, if the staging buffer cannot serve."""
    timeline, nbytes = queue.timeline, target.nbytes
    with queue.engine.lock:
        buffer, at = _room(queue.engine, nbytes)
        if buffer is None:
            return False
        _write(source, False, buffer.view, at)
        arguments = buffer.memory, target.block.memory, ((at, target.offset, nbytes),)
        try:
            issue(timeline, [], [target], "hal_copy", arguments)
        finally:
            buffer.uses[timeline] = timeline.queued
    queue.pace(nbytes + COMMAND_BYTES)
    return True


def _download_small(queue: Queue, source: Span, target: Array) -> bool:
    """Say False if the staging buffer cannot serve, or another thread has reused it meanwhile."""
    engine, timeline = queue.engine, queue.timeline
    with engine.lock:
        buffer, at = _room(engine, source.nbytes)
        if buffer is None:
            return False
        lap = buffer.lap
        arguments = source.block.memory, buffer.memory, ((source.offset, at, source.nbytes),)
        try:
            issue(timeline, [source], [], "hal_copy", arguments)
        finally:
            buffer.uses[timeline] = command = timeline.queued
    engine.wait(timeline, command)
    timeline.check(timeline.queued)
    with engine.lock:
        if buffer.lap != lap or engine.refusal is not None:
            return False
        _read(target, buffer.view, at)
    return True


def _room(engine: Engine, nbytes: int) -> tuple[StagingBuffer | None, int]:
    if engine.refusal is not None or engine.backlog.lanes:
        return None, 0
    if (buffer := engine.staging) is not None and (at := buffer.reserve(nbytes)) is not None:
        return buffer, at
    return (None, 0) if engine.renew_staging() is None else _room(engine, nbytes)


def _write(source: Array, bypass_cache: bool, memory: Any, at: int) -> None:
    copy_array(np.ndarray(source.shape, source.dtype, memory, at), source, bypass_cache)


def _write_bytes(data: bytes, memory: Any, at: int) -> None:
    memory[at : at + len(data)] = np.frombuffer(data, np.uint8)


def _read(target: Array, memory: Any, at: int) -> None:
    copy_array(target, np.ndarray(target.shape, target.dtype, memory, at))
