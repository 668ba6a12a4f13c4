"""Where arrays lie when packed: end to end, in C order, each on a 64-byte boundary."""

import math
from collections.abc import Sequence
from itertools import accumulate, repeat
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from hal.tree.arrays import Array, Shape
from hal.tree.dtypes import decode_dtype, encode_dtype
from hal.tree.text import from_json, to_json

ALIGNMENT = 64
_MAX_DIMENSIONS = 64

Spec: TypeAlias = tuple[np.dtype[Any], Shape]
spec_of = attrgetter("dtype", "shape")


class Layout:
    """Offsets follow from the sizes and are not stored, so arrays cannot be made to overlap."""

    __slots__ = ("_distinct", "_picks", "nbytes", "offsets", "sizes")

    def __init__(self, distinct: list[Spec], picks: list[int]) -> None:
        # Many arrays share few specs, so the arithmetic is done once a spec.
        self._distinct = distinct
        self._picks = picks
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in distinct]
        padded = [size + -size % ALIGNMENT for size in sizes]
        self.sizes: list[int] = self._spread(sizes)
        self.offsets: list[int] = list(accumulate(self._spread(padded), initial=0))
        self.nbytes = self.offsets.pop()

    @classmethod
    def of(cls, specs: Sequence[Spec]) -> "Layout":
        numbers: dict[Spec, int] = {}
        picks = [numbers.setdefault(spec, len(numbers)) for spec in specs]
        return cls(list(numbers), picks)

    def _spread(self, column: list[Any]) -> list[Any]:
        return [column[pick] for pick in self._picks]

    def views(self, buffer: Array) -> list[Array]:
        """Return the arrays, over a buffer of at least `nbytes` that each keeps alive."""
        dtypes = self._spread([dtype for dtype, _ in self._distinct])
        shapes = self._spread([shape for _, shape in self._distinct])
        make: Any = np.ndarray
        return list(map(make, shapes, dtypes, repeat(buffer), self.offsets))

    def encode(self) -> bytes:
        specs = [(encode_dtype(dtype), shape) for dtype, shape in self._distinct]
        return to_json((specs, self._picks))

    @classmethod
    def decode(cls, data: bytes) -> "Layout":
        """Check a layout from outside. The caller must compare `nbytes` with what there is."""
        specs, picks = from_json(data)
        distinct = [(decode_dtype(code), tuple(shape)) for code, shape in specs]
        for dtype, shape in distinct:
            if dtype.shape or len(shape) > _MAX_DIMENSIONS:
                raise ValueError(f"no array has dtype {dtype} and {len(shape)} dimensions")
            for size in shape:
                if type(size) is not int or size < 0:
                    raise ValueError(f"no array has the shape {shape}")
        if type(picks) is not list or min(picks, default=0) < 0:
            raise ValueError("an index is out of range")
        return cls(distinct, picks)
