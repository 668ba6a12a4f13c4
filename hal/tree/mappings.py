"""Which arrays lie in shared memory, so that a device or another process can read them there."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.tree.arrays import Array

#: How many one message can refer to.
MOST_MAPPINGS = 64
#: Numbers all memory that may be shared with another process, a device's too.
next_serial = itertools.count().__next__


class Mapping:
    """A bundle, a slot or a shared array, as this process has mapped it.

    It lives for as long as an array that it has lent does. Holding its `data` keeps the memory
    mapped for longer, and does not keep this.
    """

    __slots__ = ("__weakref__", "address", "data", "export", "is_constant", "serial")

    def __init__(self, data: Array, is_constant: bool, export: Callable[[], Any] | None) -> None:
        self.data = data
        self.address = data.ctypes.data
        self.is_constant = is_constant
        #: Describes it for another process, or returns None. A slot is never passed on.
        self.export = export
        self.serial = next_serial()

    def root(self) -> Array:
        return self.lend(np.frombuffer(self.data.data, np.uint8))

    def lend(self, root: Array) -> Array:
        """Note an array over `data` whose base is no array, so that its views lead back to it."""
        table = _private if self.export is None else sendable
        table[id(root)] = self, weakref.ref(root, functools.partial(table.pop, id(root)))
        return root


#: By the id of a root. While the first is empty, no call need look at its arrays' bases.
sendable: dict[int, tuple[Mapping, object]] = {}
_private: dict[int, tuple[Mapping, object]] = {}


def mapping_of(array: Array) -> Mapping | None:
    while isinstance(base := array.base, np.ndarray):
        array = base
    found = sendable.get(id(array)) or _private.get(id(array))
    return found[0] if found else None
