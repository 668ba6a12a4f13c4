"""Finding, viewing and copying arrays' memory. The twin of arrays.pxi."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from hal._native.terms import Array


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def views_of(runs: Iterable[tuple[Any, int, int, int, int]], buffer: Array) -> list[Array]:
    """Return the arrays of a `Layout`'s runs, over a buffer of bytes that each keeps alive."""
    return [
        np.ndarray(shape, dtype, buffer, start + index * step)
        for (dtype, shape), count, start, _, step in runs
        for index in range(count)
    ]


def copy_array(target: Array, source: Array, bypass_cache: bool = False) -> None:
    """Copy between arrays of one shape. `bypass_cache` hints that the copy would not stay there."""
    target[...] = source
