"""Taking a tree apart: the core's walk, and what it makes of the items that it does not know."""

import dataclasses
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from hal._facade import inner_of
from hal._native import Walk
from hal._native.terms import (
    ARRAY,
    DICT,
    LIST,
    ORDERED_DICT,
    TORCH,
    TUPLE,
    VALUE,
    DeviceArray,
    RefusedError,
    plain_key,
    untie,
)
from hal._native.walking import place_of
from hal.tree.arrays import as_numpy, from_torch, is_torch
from hal.tree.dtypes import dtype_text
from hal.tree.nodes import array_path


class Flat(Walk):
    """A tree's parts. It refers to the tree's arrays, and copies none that are on the host.

    `borrow` may turn an unusual leaf into a `DeviceArray`, which saves copying it.
    """

    __slots__ = ()

    @property
    def has_foreign(self) -> bool:
        """Was any leaf another library's array, of which `arrays` may hold a mere copy?"""
        return bool(self.torch or self.copies)

    def leaf_indices(self) -> Sequence[int]:
        """Each array leaf's index in `arrays`."""
        return range(len(self.arrays)) if self.ties is None else self.ties

    def path(self, index: int) -> str:
        """The path of `arrays[index]`, for a message."""
        return array_path(self.node, self.ties, self.label, index)

    def check_readable(self) -> None:
        """Refuse, by its path, a tensor that the host cannot read."""
        for index, leaf in enumerate(self.arrays if self.has_tensors else ()):
            if isinstance(leaf, DeviceArray) and not inner_of(leaf).is_readable():
                inner_of(leaf).check_host_access("read", self.path(index))

    def settle_tensors(self) -> None:
        """Before a layout is made: fetch the tensors whose real shape or order is not their own."""
        self.check_readable()
        for index, leaf in enumerate(self.arrays if self.has_tensors else ()):
            if isinstance(leaf, DeviceArray) and not inner_of(leaf).is_plain():
                self.arrays[index] = np.asarray(leaf)

    def check_dtypes(self) -> None:
        dtypes = [array.dtype for array in self.arrays]
        for dtype in dict.fromkeys(dtypes):
            try:
                dtype_text(dtype)
            except TypeError as error:
                raise TypeError(f"{self.path(dtypes.index(dtype))} {error}") from None

    def unusual(self, item: Any) -> tuple[Any, Any, Any]:
        is_tensor = is_torch(item)
        if not (is_tensor or isinstance(item, np.generic)) and (found := _as_container(item)):
            return found
        if self.copies is None:
            self.copies = {}
        try:
            if self.borrow is not None and (borrowed := self.borrow(item)) is not None:
                return ARRAY, None, borrowed
            if is_tensor:
                return TORCH, None, from_torch(item, self.copies)
            if isinstance(item, np.generic):
                dtype_text(item.dtype)
                # A structured scalar is a view of its array.
                return VALUE, None, item.copy() if isinstance(item, np.void) else item
            if (array := as_numpy(item, self.copies)) is not None:
                return ARRAY, None, array
        except TypeError as error:
            raise RefusedError(str(error)) from None
        raise RefusedError(
            f"is a {type(item).__module__}.{type(item).__qualname__}, which cannot be a leaf. "
            "Use an array, None, bool, int, float, complex, str, bytes or a NumPy scalar."
        )

    def untie_tensors(self) -> tuple[list[Any], tuple[int, ...] | None]:
        # Tensors that were made apart are never the same, and are quick to tell.
        inners = [inner_of(leaf) for leaf in self.leaves if type(leaf) is not np.ndarray]
        if len({getattr(inner, "storage", None) for inner in inners}) == len(self.leaves):
            return self.leaves, None
        return untie(self.leaves, place_of_leaf)


def place_of_leaf(leaf: Any) -> Hashable:
    return inner_of(leaf).place() if isinstance(leaf, DeviceArray) else place_of(leaf)


def _refuse_state(item: object, attributes: list[str]) -> None:
    if attributes:
        raise RefusedError(
            f"is a {type(item).__name__} whose attribute {attributes[0]!r} is not one of its "
            "items, and would be lost. Put what you need in a dict."
        )


def _as_container(item: Any) -> tuple[Any, Any, Any] | None:
    cls = type(item)
    if cls.__module__.startswith("scipy.sparse"):  # one of which is a dict
        return None
    if isinstance(item, Mapping):
        entries = dict(item.items())  # iterating over a TensorDict does not give its keys
        if hasattr(cls, "__dataclass_fields__"):
            names = [field.name for field in dataclasses.fields(cast(Any, item))]
            _refuse_state(
                item, [n for n in names if n not in entries and getattr(item, n) is not None]
            )
        return ORDERED_DICT if cls is OrderedDict else DICT, _keys(entries), entries.values()
    if isinstance(item, tuple):
        fields = getattr(cls, "_fields", None)
        if fields is not None:
            _refuse_state(
                item, [name for name in getattr(item, "__dict__", ()) if name not in fields]
            )
        return (TUPLE, None, item) if fields is None else (cls, _keys(fields), item)
    if isinstance(item, list):
        return LIST, None, item
    if hasattr(cls, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(item) if hasattr(item, field.name)]
        # What __post_init__ or a method set goes too, since neither is run on arrival.
        state = {name: getattr(item, name) for name in names} | getattr(item, "__dict__", {})
        state.pop("__orig_class__", None)
        return cls, _keys(state), state.values()
    return None


def _keys(keys: Any) -> tuple[str | int, ...]:
    return tuple([key if type(key) is str else plain_key(key) for key in keys])
