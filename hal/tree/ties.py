"""Finding the leaves that are one and the same array, such as tied weights."""

import ctypes
from collections.abc import Hashable
from typing import Any

import numpy as np

from hal.tree.arrays import Array, DeviceArray

#: Indexed by an array's address in words, it gives the field after the object's header.
_first_field = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
_WORD = ctypes.sizeof(ctypes.c_size_t)


def plain_addresses(arrays: list[Array]) -> set[int]:
    return {array.ctypes.data for array in arrays}


def quick_addresses(arrays: list[Array]) -> set[int]:
    """The same in a tenth of the time. NumPy's C ABI puts the pointer first in the object."""
    return {_first_field[id(array) // _WORD] for array in arrays}


_probe = [np.empty(1)]
_addresses = (
    quick_addresses if quick_addresses(_probe) == plain_addresses(_probe) else plain_addresses
)


def address_of(array: Array) -> int:
    return _addresses([array]).pop()


def are_apart(arrays: list[Array]) -> bool:
    """If they start at different addresses, none is tied to another."""
    return len(_addresses(arrays)) == len(arrays)


def untie(leaves: list[Any], on_host: bool) -> tuple[list[Any], tuple[int, ...] | None]:
    """Return the distinct arrays, and each leaf's index among them (None if all are distinct)."""
    if on_host and are_apart(leaves):
        return leaves, None
    # Tensors that were made apart are never the same, and are quick to tell.
    if not on_host and len({getattr(leaf, "_claim", None) for leaf in leaves}) == len(leaves):
        return leaves, None
    seen: dict[Hashable, int] = {}
    distinct: list[Any] = []
    ties = []
    for leaf in leaves:
        index = seen.setdefault(_place(leaf), len(seen))
        if index == len(distinct):
            distinct.append(leaf)
        ties.append(index)
    return distinct, tuple(ties) if len(distinct) < len(leaves) else None


def _place(leaf: Any) -> Hashable:
    if isinstance(leaf, DeviceArray):
        return leaf._place()
    return address_of(leaf), leaf.dtype, leaf.shape, leaf.strides
