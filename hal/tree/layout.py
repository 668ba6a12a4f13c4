"""Where arrays lie when packed: end to end, in C order, each on a 64-byte boundary."""

import math
from collections.abc import Iterable
from itertools import accumulate, chain, groupby, repeat
from operator import attrgetter, mul
from typing import Any, TypeAlias

import numpy as np

from hal.tree.arrays import Array, Shape
from hal.tree.dtypes import decode_dtype, encode_dtype
from hal.tree.text import from_json, to_json

ALIGNMENT = 64
_MAX_DIMENSIONS = 64

Spec: TypeAlias = tuple[np.dtype[Any], Shape]
spec_of = attrgetter("dtype", "shape")

_ndarray: Any = np.ndarray


class Layout:
    """A list of specs, as runs of equal ones. Work is done once a spec or a run where it can be.

    Offsets follow from the sizes and are not stored, so arrays cannot be made to overlap.
    """

    __slots__ = ("_counts", "_picks", "_sizes", "_specs", "_starts", "_steps", "count", "nbytes")

    def __init__(self, specs: list[Spec], picks: list[int], counts: list[int]) -> None:
        #: The distinct specs, each with its size, and that size padded.
        self._specs = specs
        self._sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in specs]
        self._steps = steps = [size + -size % ALIGNMENT for size in self._sizes]
        #: The runs: each one's spec, length and offset.
        self._picks = picks
        self._counts = counts
        self._starts = list(accumulate(map(mul, map(steps.__getitem__, picks), counts), initial=0))
        self.nbytes: int = self._starts.pop()
        self.count = sum(counts)

    @classmethod
    def of(cls, specs: Iterable[Spec]) -> "Layout":
        numbers: dict[Spec, int] = {}
        picks, counts = [], []
        for spec, run in groupby(specs):
            picks.append(numbers.setdefault(spec, len(numbers)))
            counts.append(len(list(run)))
        return cls(list(numbers), picks, counts)

    def _spread(self, column: list[int]) -> list[int]:
        return list(
            chain.from_iterable(map(repeat, map(column.__getitem__, self._picks), self._counts))
        )

    def sizes(self) -> list[int]:
        return self._spread(self._sizes)

    def paddings(self) -> list[int] | None:
        """The bytes of padding after each array, or None if there are none."""
        column = [step - size for step, size in zip(self._steps, self._sizes)]
        return self._spread(column) if any(column) else None

    def offsets(self) -> list[int]:
        return list(accumulate(self._spread(self._steps), initial=0))[:-1]

    def largest(self) -> int:
        return max(self._sizes, default=0)

    def blocks(self, buffer: Array) -> list[tuple[Array, bool]]:
        """Return the arrays over `buffer`. One marked True is a whole run, with a row for each.

        An array hands out its rows five times as fast as arrays can be made one by one.
        """
        blocks = []
        for pick, count, start in zip(self._picks, self._counts, self._starts):
            dtype, shape = self._specs[pick]
            first = _ndarray(shape, dtype, buffer, start)
            if count == 1:
                blocks.append((first, False))
                continue
            step = self._steps[pick]
            if step and 0 < len(shape) < _MAX_DIMENSIONS:
                strides = (step, *first.strides)
                blocks.append((_ndarray((count, *shape), dtype, buffer, start, strides), True))
            else:
                offsets = (start + index * step for index in range(count))
                blocks += [(_ndarray(shape, dtype, buffer, at), False) for at in offsets]
        return blocks

    def views(self, buffer: Array) -> list[Array]:
        """Return the arrays, over a buffer of at least `nbytes` that each keeps alive."""
        return arrays_of(self.blocks(buffer))

    def encode(self) -> bytes:
        specs = [(encode_dtype(dtype), shape) for dtype, shape in self._specs]
        return to_json((specs, self._picks, self._counts))

    @classmethod
    def decode(cls, data: bytes) -> "Layout":
        """Check a layout from outside. The caller must check `nbytes` and `count`."""
        codes, picks, counts = from_json(data)
        specs = [(decode_dtype(code), tuple(shape)) for code, shape in codes]
        for dtype, shape in specs:
            if dtype.shape or len(shape) > _MAX_DIMENSIONS:
                raise ValueError(f"no array has dtype {dtype} and {len(shape)} dimensions")
            for size in shape:
                if type(size) is not int or size < 0:
                    raise ValueError(f"no array has the shape {shape}")
        if len(picks) != len(counts) or not {int}.issuperset(map(type, picks + counts)):
            raise ValueError("the runs are not two equal lists of integers")
        if min(picks, default=0) < 0 or min(counts, default=1) < 1:
            raise ValueError("a run is out of range")
        return cls(specs, picks, counts)


def arrays_of(blocks: list[tuple[Array, bool]]) -> list[Array]:
    arrays: list[Array] = []
    for block, is_run in blocks:
        if is_run:
            arrays.extend(block)
        else:
            arrays.append(block)
    return arrays
