"""Copying arrays on the host at the speed of memory, which one core cannot reach alone."""

import _thread
import os
from collections import deque
from collections.abc import Iterator

import numpy as np

from hal.tree.arrays import Array

#: Below this, starting threads costs more than they gain.
PARALLEL_BYTES = 4 << 20
_MAX_THREADS = 4
_PIECES_PER_THREAD = 4


def copy_array(target: Array, source: Array) -> None:
    """Copy between arrays of one shape and dtype."""
    nbytes = source.nbytes
    threads = 1
    if nbytes >= PARALLEL_BYTES and not np.may_share_memory(target, source):
        threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS, 2 * nbytes // PARALLEL_BYTES)
    if threads == 1:
        target[...] = source
        return
    limit = -(-nbytes // (threads * _PIECES_PER_THREAD))
    work = deque(zip(pieces(target, limit), pieces(source, limit)))
    busy = [_thread.allocate_lock() for _ in range(threads - 1)]

    def drain() -> None:
        while True:
            try:
                to, piece = work.popleft()
            except IndexError:
                return
            to[...] = piece

    def assist(lock: _thread.LockType) -> None:
        with lock:
            drain()

    try:
        try:
            for lock in busy:
                _thread.start_new_thread(assist, (lock,))
        except RuntimeError:
            pass  # no more threads are to be had, so this one does the rest
        drain()
    finally:
        # Even after Ctrl-C, no helper may be left writing to memory that will be reused.
        work.clear()
        for lock in busy:
            with lock:
                pass


def copy_of(source: Array) -> Array:
    """Return a C-contiguous copy."""
    if source.nbytes < PARALLEL_BYTES:
        return source.copy()
    target = np.empty(source.shape, source.dtype)
    copy_array(target, source)
    return target


def pieces(array: Array, limit: int) -> Iterator[Array]:
    """Yield views that cover `array` in C order, each of at most `limit` bytes or one item."""
    if array.nbytes <= limit or array.size <= 1:
        yield array
    elif rows := limit // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for index in range(len(array)):
            yield from pieces(array[index, ...], limit)
