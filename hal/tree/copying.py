"""Copying arrays on the host."""

from collections.abc import Iterator

import numpy as np

from hal._native import copy_array as copy_array
from hal.tree.arrays import Array


def copy_of(source: Array) -> Array:
    """Return a C-contiguous copy."""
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
