"""A tree on its way out, and the caches that make a repeated one cheap."""

from collections.abc import Container, Hashable
from typing import Any, TypeVar

import numpy as np

from hal.ipc.references import References, as_leaf
from hal.tree.copying import copy_of
from hal.tree.flatten import Flat
from hal.tree.layout import Layout, spec_of
from hal.tree.mappings import mapping_of, sendable
from hal.tree.outline import encode_outline
from hal.tree.packed import Plan
from hal.tree.values import encode_values

_T = TypeVar("_T")
_ndarray = np.ndarray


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


#: A tree whose shapes change gets a new plan, with the outline that it had.
_plans: Cache[Plan] = Cache()
_outlines: Cache[bytes] = Cache()
#: Those of one array in a tuple, and bare.
_LONE = [encode_outline(Flat(tree, ""), True) for tree in ((np.empty(0),), np.empty(0))]


def _is_sendable(array: Any) -> bool:
    return (mapping := mapping_of(array)) is not None and mapping.export is not None


class Message:
    """A tree that is ready to be written. It refers to the tree's arrays until then."""

    __slots__ = ("arrays", "plan", "references", "values")

    def __init__(self, tree: Any, label: str, known: Container[int] = ()) -> None:
        self.references: References | None = None
        # Most calls take one array and return one. Walking those would add a tenth to their time.
        lone = tree[0] if type(tree) is tuple and len(tree) == 1 else tree
        if type(lone) is _ndarray and not (
            sendable and lone.base is not None and _is_sendable(lone)
        ):
            key = (lone.dtype, lone.shape, lone is tree)
            if (plan := _plans.get(key)) is None:
                try:
                    plan = Plan(_LONE[lone is tree], Layout(((key[:2], 1),)))
                except TypeError:
                    Flat(tree, label).check_dtypes()  # to name the leaf
                    raise
                _plans.add(key, plan, 0)
            self.arrays, self.plan, self.values = [lone], plan, b""
        else:
            self._walk(tree, label, known)

    def _walk(self, tree: Any, label: str, known: Container[int]) -> None:
        flat = Flat(tree, label, as_leaf)
        self.arrays = arrays = flat.arrays
        if flat.has_tensors or (sendable and arrays):
            self.references = References.taken_from(flat, known)
        key = (flat.node, flat.ties, flat.torch, *map(spec_of, arrays))
        plan = _plans.get(key)
        if plan is None:
            if (outline := _outlines.get(key[:3])) is None:
                _outlines.add(key[:3], outline := encode_outline(flat, True), len(outline))
            plan = Plan.of(flat, map(spec_of, arrays), outline)
            _plans.add(key, plan, len(plan.description) + 16 * len(arrays))
        self.plan = plan
        self.values = encode_values(flat.values) if flat.values else b""

    def detach(self) -> None:
        """Copy the arrays, so that the sender may change them before this is written."""
        self.arrays = list(map(copy_of, self.arrays))
