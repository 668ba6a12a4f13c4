"""Which arrays lie in shared memory, so that a device can read them there."""

import weakref

import numpy as np

from hal.tree.arrays import Array


class Mapping:
    """A bundle or a slot, as this process has mapped it.

    It lives for as long as an array that it has lent does. Holding its `data` keeps the memory
    mapped for longer, and does not keep this.
    """

    __slots__ = ("__weakref__", "data", "is_constant")

    def __init__(self, data: Array, is_constant: bool) -> None:
        self.data = data
        self.is_constant = is_constant

    def lend(self, root: Array) -> Array:
        """Note an array over `data` whose base is no array, so that its views lead back to it."""
        key, forget = id(root), _lent.pop
        _lent[key] = self, weakref.ref(root, lambda _: forget(key, None))
        return root


_lent: dict[int, tuple[Mapping, object]] = {}


def mapping_of(array: Array) -> Mapping | None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return found[0] if (found := _lent.get(id(array))) else None
