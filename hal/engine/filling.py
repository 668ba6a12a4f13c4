"""Filling a span with any item. A backend fills only with whole words, so the rest is copied."""

import sys

import numpy as np

from hal.engine.blocks import Span
from hal.engine.queue import Queue
from hal.engine.staging import staged

#: A pattern is sent from the host in a run of about this size, which the device then multiplies.
_SEED_BYTES = 16 << 10
_MULTIPLIER = 64


def fill(queue: Queue, target: Span, item: bytes) -> None:
    """Repeat `item` over a span, whose size is a multiple of its length."""
    word = (item * 4)[:4]
    head, tail = -target.start % 4, target.stop % 4
    if item * 4 != word * len(item) or head + tail >= target.nbytes:
        _fill_by_copies(queue, target, item)
        return
    turned = word[head:] + word[:head]
    words = target.part(head, target.nbytes - head - tail)
    value = int.from_bytes(turned, sys.byteorder)
    queue.submit([], [words], "hal_fill", (words.block.memory, words.offset, words.nbytes, value))
    if head:
        _fill_by_copies(queue, target.part(0, head), word[:head])
    if tail:
        _fill_by_copies(queue, target.part(target.nbytes - tail, tail), turned[:tail])


def _fill_by_copies(queue: Queue, target: Span, item: bytes) -> None:
    count = min(target.nbytes // len(item), _SEED_BYTES // len(item) + 1)
    pattern = np.frombuffer(item * count, np.uint8)
    done, memory, at = pattern.nbytes, target.block.memory, target.offset
    seed = staged(queue.engine, done, lambda view, to: np.copyto(view[to : to + done], pattern))
    queue.copy(seed, target.part(0, done))
    while done < target.nbytes:
        end = min(done * _MULTIPLIER, target.nbytes)
        regions = [(at, at + to, min(done, end - to)) for to in range(done, end, done)]
        reads, writes = [target.part(0, done)], [target.part(done, end - done)]
        queue.submit(reads, writes, "hal_copy", (memory, memory, regions))
        done = end
