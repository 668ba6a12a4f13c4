"""Arrays in shared memory, which calls carry by reference."""

import weakref
from typing import Any

import numpy as np

from hal._checks import descriptor_allowance
from hal.plugin import Bytes, Export
from hal.plugin.discovery import host_hooks
from hal.tree.arrays import Array, Shape
from hal.tree.dtypes import encode_dtype
from hal.tree.mappings import Mapping, mapping_of

_passable: "weakref.WeakValueDictionary[int, Bytes]" = weakref.WeakValueDictionary()


def shared_array(shape: int | Shape, dtype: Any) -> Array:
    """Return zeros in shared memory. A call carries the array, or any view of it, with no copy.

    Both sides then see the same bytes, so leave them alone until the reply.
    """
    form = np.broadcast_to(np.empty((), dtype), shape)  # which checks both
    try:
        encode_dtype(form.dtype)
    except TypeError as error:
        raise TypeError(f"The array {error}") from None
    hooks = host_hooks()
    memory = hooks.hal_alloc(max(form.nbytes, 1), "host", True)
    try:
        assert memory.view is not None
        return np.ndarray(form.shape, form.dtype, _shared(memory.view, hooks.hal_export(memory)))
    finally:
        hooks.hal_free(memory)


def import_shared(export: Export) -> Bytes:
    hooks = host_hooks()
    memory = hooks.hal_import(export)
    try:
        assert memory.view is not None
        root = _shared(memory.view, export)
        # Passing it on takes its descriptor, of which a server's clients must not use up all.
        if len(_passable) < descriptor_allowance():
            _passable[id(root)] = root
        else:
            keep_here(root)
        return root
    finally:
        hooks.hal_free(memory)


def keep_here(array: Array) -> None:
    """Close a shared array's descriptor. A call to a process that lacks it then copies it."""
    mapping = mapping_of(array)
    assert mapping is not None
    mapping.export = lambda: None


def bundle_bytes(data: Bytes) -> Bytes:
    """The bytes of a read-only bundle, as an array whose views calls and devices can recognise."""
    return Mapping(data, True, lambda: host_hooks().hal_refer(data)).root()


def _shared(data: Bytes, export: Export) -> Bytes:
    return Mapping(data, False, lambda: export).root()
