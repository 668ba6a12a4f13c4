"""Where arrays lie when packed: end to end, in C order, each on a 64-byte boundary."""

import reprlib
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from math import prod
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from hal._native import views_of
from hal._native.terms import ALIGNMENT, MAX_DIMENSIONS
from hal.tree.arrays import Array, Shape
from hal.tree.dtypes import decode_dtype, encode_dtype
from hal.tree.text import from_json, to_json

Spec: TypeAlias = tuple[np.dtype[Any], Shape]
spec_of = attrgetter("dtype", "shape")


class Layout:
    """A list of specs, as runs of equal ones. Work is done once a run where it can be.

    Offsets follow from the sizes and are not stored, so arrays cannot be made to overlap.
    """

    __slots__ = ("count", "nbytes", "runs")

    def __init__(self, runs: Iterable[tuple[Spec, int]]) -> None:
        #: Each one's spec, length and offset, and the size of one array, bare and padded.
        placed: list[tuple[Spec, int, int, int, int]] = []
        start = total = 0
        for spec, count in runs:
            size = spec[0].itemsize * prod(spec[1])
            step = size + -size % ALIGNMENT
            placed.append((spec, count, start, size, step))
            start += step * count
            total += count
        self.runs, self.nbytes, self.count = placed, start, total

    @classmethod
    def of(cls, specs: Iterable[Spec]) -> "Layout":
        return cls([(spec, len(list(run))) for spec, run in groupby(specs)])

    def spread(self, column: Sequence[Any]) -> list[Any]:
        """Given something for each run, return it for each array."""
        spread = []
        for value, run in zip(column, self.runs):
            spread += [value] * run[1]
        return spread

    def specs(self) -> list[Spec]:
        return self.spread([run[0] for run in self.runs])

    def paddings(self) -> list[int] | None:
        """The bytes of padding after each array, or None if there are none."""
        column = [step - size for _, _, _, size, step in self.runs]
        return self.spread(column) if any(column) else None

    def offsets(self) -> list[int]:
        offsets: list[int] = []
        for _, count, start, _, step in self.runs:
            offsets += range(start, start + count * step, step) if step else [start] * count
        return offsets

    def views(self, buffer: Array) -> list[Array]:
        """Return the arrays, over a buffer of at least `nbytes` that each keeps alive."""
        return views_of(self.runs, buffer)

    def encode(self) -> bytes:
        numbers: dict[Spec, int] = {}
        picks = [numbers.setdefault(run[0], len(numbers)) for run in self.runs]
        return to_json((list(map(encode_spec, numbers)), picks, [run[1] for run in self.runs]))

    @classmethod
    def decode(cls, data: bytes) -> "Layout":
        """Check a layout from outside. The caller must check `nbytes` and `count`."""
        codes, picks, counts = from_json(data)
        specs, runs = list(map(decode_spec, codes)), []
        if len(picks) != len(counts):
            raise ValueError("the runs are not two equal lists of integers")
        for pick, count in zip(picks, counts):
            if type(pick) is not int or type(count) is not int or pick < 0 or count < 1:
                raise ValueError("a run is out of range")
            runs.append((specs[pick], count))
        return cls(runs)


def with_room(nbytes: int) -> int:
    """Up to an eighth more, so that what grows slowly seldom needs new memory."""
    return nbytes + -nbytes % (1 << nbytes.bit_length() - 4)


def encode_spec(spec: Spec) -> Any:
    return encode_dtype(spec[0]), spec[1]


def decode_spec(document: Any) -> Spec:
    code, shape = document
    dtype = decode_dtype(code)
    if dtype.subdtype or not is_shape(shape, dtype):
        raise ValueError(f"no array has dtype {dtype} and the shape {reprlib.repr(shape)}")
    return dtype, tuple(shape)


def is_shape(shape: Any, dtype: np.dtype[Any]) -> bool:
    """Could NumPy make such an array, given the memory?"""
    return (
        isinstance(shape, list | tuple)
        and len(shape) <= MAX_DIMENSIONS
        and all([type(size) is int and size >= 0 for size in shape])  # noqa: C419
        # It refuses an absurd size even beside a zero.
        and prod(filter(None, shape)) * (dtype.itemsize or 1) <= sys.maxsize
    )
