"""Copies and fills, as commands."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.device.backlog import Entry
from hal.device.commands import submit
from hal.device.context import Block, Context, Span
from hal.device.timeline import Timeline

#: A pattern is sent from the host in a run of about this size, which the device then multiplies.
_SEED_BYTES = 16 << 10
_MULTIPLIER = 64
#: The host copies up to this much while holding the device's lock.
BRIEF_BYTES = 1 << 20
_ENDIAN = sys.byteorder


def copy(context: Context, timeline: Timeline, source: Span, target: Span) -> None:
    """Copy between spans of one size, which may overlap."""
    (block, start, stop), (to_block, to, _) = source, target
    nbytes = stop - start
    if (
        abs(start - to) < nbytes
        if block is to_block
        else block.shares and may_alias(source, target)
    ):
        spare = context.allocate(nbytes, "storage"), 0, nbytes
        copy(context, timeline, source, spare)
        copy(context, timeline, spare, target)
        return
    arguments = copy_arguments(source, target)
    submit(context, timeline, ((source,), (target,), "hal_copy", arguments, None))


def copy_arguments(source: Span, target: Span) -> tuple[Any, ...]:
    """What `hal_copy` takes after the stream."""
    (block, start, stop), (to_block, to, _) = source, target
    regions = ((block.offset + start, to_block.offset + to, stop - start),)
    return block.memory, to_block.memory, regions


def may_alias(one: Span, other: Span) -> bool:
    """Two blocks overlap if one has come back from another library, or both are borrowed."""
    first, second = (
        (block.memory.address or 0) + block.offset + start for block, start, _ in (one, other)
    )
    is_shared = bool(one[0].shares and other[0].shares)
    return is_shared and first - second < other[2] - other[1] and second - first < one[2] - one[1]


def fill(context: Context, timeline: Timeline, target: Span, item: bytes) -> None:
    """Repeat `item` over a span, whose size is a multiple of its length."""
    block, start, stop = target
    word = (item * 4)[:4]
    first, last = start + -start % 4, stop - stop % 4
    if item * 4 != word * len(item) or first >= last:
        _fill_by_copies(context, timeline, target, item)
        return
    turn = (first - start) % 4
    turned = word[turn:] + word[:turn]
    arguments = block.memory, block.offset + first, last - first, int.from_bytes(turned, _ENDIAN)
    submit(context, timeline, ((), ((block, first, last),), "hal_fill", arguments, None))
    if start < first:
        _fill_by_copies(context, timeline, (block, start, first), word[: first - start])
    if last < stop:
        _fill_by_copies(context, timeline, (block, last, stop), turned[: stop - last])


def _fill_by_copies(context: Context, timeline: Timeline, target: Span, item: bytes) -> None:
    block, start, stop = target
    pattern = np.frombuffer(
        item * min((stop - start) // len(item), _SEED_BYTES // len(item) + 1), np.uint8
    )
    done = pattern.nbytes
    seed = staged(context, done, lambda view, at: np.copyto(view[at : at + done], pattern))
    copy(context, timeline, (seed, 0, done), (block, start, start + done))
    while start + done < stop:
        at, end = block.offset + start, min(done * _MULTIPLIER, stop - start)
        regions = [(at, at + to, min(done, end - to)) for to in range(done, end, done)]
        reads, writes = [(block, start, start + done)], [(block, start + done, start + end)]
        arguments = block.memory, block.memory, regions
        submit(context, timeline, (reads, writes, "hal_copy", arguments, None))
        done = end


def staged(context: Context, nbytes: int, produce: Callable[[Any, int], None]) -> Block:
    """Return a new block of host memory, which `produce(view, offset)` has filled."""
    block = context.allocate(nbytes, "host")

    def write() -> None:
        context.check_open()  # and until this is over, closing waits
        produce(block.memory.view, block.offset)
        if not block.memory.coherent:
            with context.lock:
                context.hooks.hal_flush(block.memory, block.offset, nbytes)

    if nbytes > BRIEF_BYTES:
        context.backlog.with_turn(None, Entry(write))
    else:
        with context.lock:
            write()
    return block
