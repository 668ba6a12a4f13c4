"""Copying items between strides and dtypes, with NumPy, in tiles that fit a core's cache."""

import itertools
import math
from typing import Any, TypeAlias

import numpy as np

from hal.plugin import Items
from plughal_shm import cores

_Array: TypeAlias = "np.ndarray[Any, Any]"

ITEM_TYPES = frozenset(
    [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    + ["bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"]
)
#: Fewer items than this are copied at once.
FEW_ITEMS = 1 << 15
_TILE_ITEMS, _TILE_WIDTH = 1 << 17, 512
_CACHE_LINE = 64


def copy_items(source: Items, target: Items) -> None:
    read, written = (
        np.ndarray(shape, dtype, memory.view, offset, strides)
        for memory, offset, dtype, shape, strides in (source, target)
    )
    if written.size < FEW_ITEMS:
        with np.errstate(all="ignore"):
            written[...] = read
        return
    is_across = read.ndim > 1 and 0 < abs(read.strides[-2]) < abs(read.strides[-1])
    extent = _tile_for(written.shape, is_across)
    cuts = [
        [slice(at, at + step) for at in range(0, size, step)]
        for size, step in zip(written.shape, extent)
    ]
    tiles = list(itertools.product(*cuts))[::-1]
    spare_shape = extent if is_across and extent[-2] * read.itemsize > _CACHE_LINE else None
    cores.together(
        lambda: _copy_tiles(read, written, tiles, spare_shape), min(cores.count(), len(tiles))
    )


def _tile_for(shape: tuple[int, ...], is_across: bool) -> list[int]:
    """It is nearly square where the two sides run along different axes."""
    extent = [1] * len(shape)
    extent[-1] = min(shape[-1], _TILE_WIDTH if is_across else _TILE_ITEMS)
    for axis in (*range(len(shape) - 1)[::-1][:1], -1, *range(len(shape) - 2)[::-1]):
        extent[axis] = min(shape[axis], extent[axis] * (_TILE_ITEMS // math.prod(extent)))
    return extent


def _copy_tiles(read: _Array, written: _Array, tiles: list[Any], spare_shape: Any) -> None:
    spare = None
    if spare_shape is not None:
        # Rows that lie a power of two apart would evict each other from the cache, so each tile
        # is first copied as it lies, to rows that do not.
        *outer, height, width = spare_shape
        padded = *outer, width, height + _CACHE_LINE // read.itemsize
        spare = np.empty(padded, read.dtype).swapaxes(-1, -2)
    with np.errstate(all="ignore"):
        while True:
            try:
                part = read[tile := tiles.pop()]
            except IndexError:
                return
            if spare is not None:
                (nearby := spare[tuple(map(slice, part.shape))])[...] = part
                part = nearby
            if part.shape[-1] <= 4 < part.size // part.shape[-1]:  # NumPy's inner loop is the last
                for column in range(part.shape[-1]):
                    written[tile][..., column] = part[..., column]
            else:
                written[tile] = part
