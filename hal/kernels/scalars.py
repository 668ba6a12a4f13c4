"""Packing scalars at their offsets."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from hal.plugin import Scalar

FORMATS = {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "f2": "e", "f4": "f", "f8": "d"}
FORMATS |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q", "b1": "?"}


def packer(members: Sequence[Scalar]) -> struct.Struct:
    """It takes the numbers in order of offset, and gives whole words."""
    layout, end = "=", 0
    for offset, dtype, _ in _numbers(members):
        if offset < end:
            raise ValueError("The kernel's scalars overlap.")
        layout += f"{offset - end}x{FORMATS[dtype.str[1:]]}"
        end = offset + dtype.itemsize
    return struct.Struct(f"{layout}{-end % 4}x")


def names(members: Sequence[Scalar]) -> tuple[str, ...]:
    return tuple(f"{dtype} {name}" for _, dtype, name in _numbers(members))


def _numbers(members: Sequence[Scalar]) -> list[tuple[int, np.dtype[Any], str]]:
    numbers = [
        (offset, member.dtype, member.name + "".join(f"[{at}]" for at in index))
        for member in members
        for offset, index in zip(member.offsets, np.ndindex(member.shape))
    ]
    return sorted(numbers, key=lambda number: number[0])
