"""A tree on its way out, and the caches that make a repeated one cheap.

A message is described as a bundle is, but with every size as 0. The real sizes follow as numbers,
so a tree whose shapes change keeps its description, and neither side has text to write or parse.
"""

import struct
from collections.abc import Container, Hashable
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from hal.ipc.references import References, as_leaf
from hal.tree.arrays import Array
from hal.tree.copying import copy_of
from hal.tree.flatten import Flat
from hal.tree.layout import ALIGNMENT, Spec, spec_of
from hal.tree.mappings import mapping_of, sendable
from hal.tree.nodes import KEY_TYPES
from hal.tree.packed import Plan
from hal.tree.ties import are_apart
from hal.tree.values import encode_values

_T = TypeVar("_T")
_ndarray = np.ndarray
_ONLY_ARRAYS = {_ndarray}
_dtype_and_rank = attrgetter("dtype", "ndim")


class Cache(dict[Hashable, _T]):
    """Starts afresh when full, so that a hit needs no bookkeeping."""

    _ENTRY_BYTES = 1024
    _CAPACITY_BYTES = 1 << 20
    _used = 0

    def add(self, key: Hashable, value: _T, nbytes: int) -> None:
        weight = nbytes + self._ENTRY_BYTES
        if self._used + weight > self._CAPACITY_BYTES:
            self.clear()
            self._used = 0
        self._used += weight
        self[key] = value


class Form:
    """What trees with the same structure, dtypes and numbers of dimensions share."""

    __slots__ = ("description", "latest", "outline_size", "pack")

    def __init__(self, flat: Flat) -> None:
        specs = [(array.dtype, (0,) * array.ndim) for array in flat.arrays]
        plan = Plan(flat, specs, for_worker=True)
        self.description, self.outline_size = plan.description, plan.sizes[1]
        self.pack = struct.Struct(f"<{sum(array.ndim for array in flat.arrays)}Q").pack
        self.latest = Shaped(self, list(map(spec_of, flat.arrays)), flat.arrays)


class Shaped:
    """A form, with its sizes."""

    __slots__ = ("nbytes", "sizes", "specs", "text")

    def __init__(self, form: Form, specs: list[Spec], arrays: list[Array]) -> None:
        sizes: list[int] = []
        self.specs, arrays_size = specs, 0
        for array in arrays:
            arrays_size += array.nbytes + ALIGNMENT - 1 & -ALIGNMENT
            sizes += array.shape
        #: What follows the arrays; and the sizes of those, of the outline and of the description.
        self.text = text = form.description + form.pack(*sizes)
        self.sizes = arrays_size, form.outline_size, len(form.description)
        #: Where the values start.
        self.nbytes = arrays_size + len(text)


_forms: Cache[Form] = Cache()


def _any_is_sendable(arrays: list[Array]) -> bool:
    """Arrays that were received together have one base, and most others have none."""
    checked = None
    for array in arrays:
        if (base := array.base) is not checked and base is not None:
            if (mapping := mapping_of(array)) is not None and mapping.export is not None:
                return True
            checked = base
    return False


class Message:
    """A tree that is ready to be written. It refers to the tree's arrays until then."""

    __slots__ = ("arrays", "references", "shaped", "values")

    def __init__(self, tree: Any, label: str, known: Container[int] = ()) -> None:
        self.references: References | None = None
        self.values = b""
        # Most calls take one array or one dict of them, and return one. Those need no walk.
        lone = tree[0] if type(tree) is tuple and len(tree) == 1 else tree
        key: Hashable
        if type(lone) is _ndarray and not (sendable and _any_is_sendable([lone])):
            arrays, specs = [lone], [(dtype := lone.dtype, shape := lone.shape)]
            key, flat = (dtype, len(shape), lone is tree), None
        # A copy, or a thread that changes it could have its key cached with another description.
        elif type(lone) is dict and _are_plain(own := lone.copy(), arrays := list(own.values())):
            specs = list(map(spec_of, arrays))
            key, flat = (lone is tree, *own, *map(_dtype_and_rank, arrays)), None
            tree = own if lone is tree else (own,)
        else:
            arrays = (flat := self._walk(tree, label, known)).arrays
            specs = list(map(spec_of, arrays))
            key = (flat.node, flat.ties, flat.torch, *map(_dtype_and_rank, arrays))
        if (form := _forms.get(key)) is None:
            form = Form(flat or Flat(tree, label))
            _forms.add(key, form, len(form.description) + 64 * len(arrays))
        if (shaped := form.latest).specs != specs:
            form.latest = shaped = Shaped(form, specs, arrays)
        self.arrays, self.shaped = arrays, shaped

    def _walk(self, tree: Any, label: str, known: Container[int]) -> Flat:
        flat = Flat(tree, label, as_leaf)
        if flat.has_tensors or (sendable and flat.arrays):
            self.references = References.taken_from(flat, known)
        if flat.values:
            self.values = encode_values(flat.values)
        return flat

    def detach(self) -> None:
        """Copy the arrays, so that the sender may change them before this is written."""
        self.arrays = list(map(copy_of, self.arrays))


def _are_plain(keys: dict[Any, Any], leaves: list[Any]) -> bool:
    """Are they all arrays to be copied, with plain keys and no ties?"""
    return (
        set(map(type, leaves)) == _ONLY_ARRAYS
        and KEY_TYPES.issuperset(map(type, keys))
        and are_apart(leaves)
        and not (sendable and _any_is_sendable(leaves))
    )
