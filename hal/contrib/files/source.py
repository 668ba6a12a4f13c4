"""The one form that every kind of file takes on its way into a bundle."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hal._native.terms import VALUE
from hal.contrib.files.pytorch import is_setting
from hal.contrib.files.stored import Stored, byte_pieces
from hal.tree.arrays import Array
from hal.tree.flatten import Flat
from hal.tree.layout import Spec, spec_of


class Source(NamedTuple):
    #: The tree's structure, ties and other leaves. Its arrays may be mere stand-ins.
    flat: Flat
    #: The true spec of each of `flat.arrays`.
    specs: list[Spec]
    #: For each of them, a function that yields its bytes in C order, as flat arrays of uint8.
    readers: list[Callable[[], Iterator[Array]]]


class _FileFlat(Flat):
    __slots__ = ()
    leaves_process = True
    remedy = "Load it in a program, and give hal.publish the part that you need."

    def as_object(self, item: Any, reason: str | None) -> tuple[Any, Any, Any]:
        return (VALUE, None, str(item)) if is_setting(item) else super().as_object(item, reason)


def source_of(tree: Any, subject: str) -> Source:
    """Take apart the tree of a file's `Contents`."""
    originals: dict[int, Stored] = {}

    def stand_in_for(item: Any) -> Array | None:
        if not isinstance(item, Stored):
            return None
        originals[id(stand_in := np.empty(1))] = item
        return stand_in

    flat = _FileFlat(tree, f"In {subject}, tree", stand_in_for)
    arrays = [originals.get(id(array), array) for array in flat.arrays]
    readers = [
        each.pieces if isinstance(each, Stored) else functools.partial(byte_pieces, each)
        for each in arrays
    ]
    return Source(flat, list(map(spec_of, arrays)), readers)
