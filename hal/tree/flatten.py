"""Taking a tree apart: the core's walk, and what it makes of the items that it does not know."""

import dataclasses
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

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
from hal.tree.kinds import OrderedPairs, Pairs, Pickled, kept_whole, pickling, registered
from hal.tree.nodes import array_path
from hal.tree.records import fields_of_tuple

#: These are mappings or dataclasses, but their items or fields are not what they hold.
_NO_CONTAINERS = ("scipy.dok_", "tensordict.NonTensor", "xarray.Dataset", "xarray.DataTree")


class Flat(Walk):
    """A tree's parts. It refers to the tree's arrays, and copies none that are on the host.

    `borrow` may turn an unusual leaf into a `DeviceArray`, which saves copying it.
    """

    __slots__ = ()
    #: Whether the tree goes to another process, and whether it may hold pickles. `remedy` is added
    #: to the error for a leaf that would need a pickle.
    leaves_process = may_pickle = False
    remedy = ""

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
        cls = type(item)
        if (kind := registered.get(cls)) is not None:
            return kind, kind.keys, (kind.flatten(item),)
        try:
            if kept_whole and self.leaves_process and not kept_whole.isdisjoint(cls.__mro__):
                raise RefusedError(f"is a {cls.__qualname__}, which is registered to go by pickle.")
            found = self._as_known(item)
        except RefusedError as error:
            return self.as_object(item, error.reason)
        return found or self.as_object(item, None)

    def as_object(self, item: Any, reason: str | None) -> tuple[Any, Any, Any]:
        """For an item that is neither a container nor a leaf of any other kind."""
        cls = type(item)
        reason = reason or (
            f"is a {cls.__module__}.{cls.__qualname__}, which cannot be a leaf. "
            "Use an array, None, bool, int, float, complex, str, bytes or a NumPy scalar."
        )
        raise RefusedError(f"{reason} {self.remedy}".rstrip())

    def _as_known(self, item: Any) -> tuple[Any, Any, Any] | None:
        is_tensor = is_torch(item)
        is_leaf = is_tensor or isinstance(item, np.generic)
        if not is_leaf and (found := _as_container(item, self)):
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
            if (array := as_numpy(item, self.copies)) is not None and array.dtype.hasobject:
                dtype_text(array.dtype)  # which says why not
            return None if array is None else (ARRAY, None, array)
        except TypeError as error:
            raise RefusedError(str(error)) from None

    def untie_tensors(self) -> tuple[list[Any], tuple[int, ...] | None]:
        # Tensors that were made apart are never the same, and are quick to tell.
        inners = [inner_of(leaf) for leaf in self.leaves if type(leaf) is not np.ndarray]
        if len({getattr(inner, "storage", None) for inner in inners}) == len(self.leaves):
            return self.leaves, None
        return untie(self.leaves, place_of_leaf)


def refusing(remedy: str = "") -> type[Flat]:
    """A `Flat` for another process, which is not to be sent pickles."""
    return type("Flat", (Flat,), {"__slots__": (), "leaves_process": True, "remedy": remedy})


class Pickling(Flat):
    """It pickles what it would otherwise refuse."""

    __slots__ = ()
    leaves_process = may_pickle = True

    def dump(self, item: Any) -> Any:
        return pickling().dump(item, pickling().Policy())

    def as_object(self, item: Any, reason: str | None) -> tuple[Any, Any, Any]:
        try:
            return Pickled, Pickled.keys, self.dump(item)
        except MemoryError:
            raise
        except Exception as error:
            cls = type(item)
            raise RefusedError(
                f"is a {cls.__module__}.{cls.__qualname__}, which cannot be pickled: "
                f"{str(error).rstrip('.')}. Leave that part out."
            ) from None


def place_of_leaf(leaf: Any) -> Hashable:
    return inner_of(leaf).place() if isinstance(leaf, DeviceArray) else place_of(leaf)


def _refuse_state(item: object, attributes: list[str]) -> None:
    if attributes:
        raise RefusedError(
            f"is a {type(item).__name__} whose attribute {attributes[0]!r} is not one of its "
            "items, and would be lost. Put what you need in a dict."
        )


def _as_container(item: Any, flat: Flat) -> tuple[Any, Any, Any] | None:
    cls = type(item)
    if f"{cls.__module__.partition('.')[0]}.{cls.__name__}".startswith(_NO_CONTAINERS):
        return None
    if getattr(cls, "_is_tensorclass", False):
        return None
    if isinstance(item, Mapping) and (isinstance(item, dict) or not _is_dataclass(cls)):
        return _as_mapping(item, flat.leaves_process)
    if isinstance(item, tuple):
        if (fields := fields_of_tuple(cls)) is None:
            return None if flat.may_pickle and hasattr(cls, "n_fields") else (TUPLE, None, item)
        _refuse_state(item, [name for name in getattr(item, "__dict__", ()) if name not in fields])
        return cls, _keys(fields), item
    if isinstance(item, list):
        return LIST, None, item
    if _is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(item) if hasattr(item, field.name)]
        # What __post_init__ or a method set goes too, since neither is run on arrival.
        state = {name: getattr(item, name) for name in names} | getattr(item, "__dict__", {})
        state.pop("__orig_class__", None)
        return cls, _keys(state), state.values()
    return None


def _as_mapping(item: Any, leaves_process: bool) -> tuple[Any, Any, Any]:
    cls, entries = type(item), dict(item.items())  # a TensorDict does not iterate over its keys
    try:
        keys = _keys(entries)
    except RefusedError:
        if not leaves_process:
            return ORDERED_DICT if cls is OrderedDict else DICT, tuple(entries), entries.values()
        kind = OrderedPairs if cls is OrderedDict else Pairs
        return kind, kind.keys, (list(entries), list(entries.values()))
    if not _is_dataclass(cls):
        return ORDERED_DICT if cls is OrderedDict else DICT, keys, entries.values()
    names = [field.name for field in dataclasses.fields(item)]
    _refuse_state(item, [n for n in names if n not in entries and getattr(item, n) is not None])
    return cls, keys, entries.values()


def _is_dataclass(cls: type) -> bool:
    return hasattr(cls, "__dataclass_fields__")


def _keys(keys: Any) -> tuple[str | int, ...]:
    return tuple([key if type(key) is str else plain_key(key) for key in keys])
