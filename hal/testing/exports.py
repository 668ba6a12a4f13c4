"""Taking a DLPack export that can be written to."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from hal.tree.arrays import Array

#: Older NumPy makes every array that it imports read-only, even one of its own.
_IMPORTS_ARE_WRITABLE = np.from_dlpack(np.empty(1)).flags.writeable


def from_dlpack(tensor: Any, **options: Any) -> Array:
    array: Array = np.from_dlpack(tensor, **options)
    if _IMPORTS_ARE_WRITABLE:
        return array
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
