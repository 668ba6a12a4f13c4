"""Taking a tree apart."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from hal.tree.arrays import Copies, DeviceArray, as_numpy, is_torch
from hal.tree.dtypes import encode_dtype
from hal.tree.nodes import (
    ARRAY,
    DICT,
    KEY_TYPES,
    LIST,
    MAX_DEPTH,
    MAX_ITEMS,
    ORDERED_DICT,
    TUPLE,
    VALUE,
    Node,
    array_path,
    step,
)
from hal.tree.ties import untie
from hal.tree.values import PLAIN_TYPES

_ndarray = np.ndarray
_ONLY_ARRAYS = frozenset((_ndarray,))
#: For fewer children than this, a plain loop beats looking at them all at once.
_WIDE = 4
_TOO_MANY = (
    f"takes the tree past its limit of {MAX_ITEMS:,} leaves and containers. "
    "Put long lists in arrays."
)


class _RefusedError(Exception):
    """Gathers the path to a bad leaf as it rises, so that good trees pay nothing for paths."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path = ""


class _TooLargeError(_RefusedError):
    pass


class Flat:
    """A tree's parts. It refers to the tree's arrays, and copies none that are on the host."""

    __slots__ = (
        *("_borrow", "_copies", "arrays", "has_tensors", "items"),
        *("label", "node", "ties", "torch", "values"),
    )

    def __init__(
        self, tree: Any, label: str, borrow: Callable[[Any], DeviceArray | None] | None = None
    ) -> None:
        """`borrow` may turn another library's array into a tensor, which saves copying it."""
        self._borrow = borrow
        #: What the user calls the tree, to begin a path with.
        self.label = label
        #: The distinct arrays, in order: plain NumPy ones, and `Tensor`s if `has_tensors`.
        self.arrays: list[Any] = []
        self.values: list[Any] = []
        #: The indices of the array leaves that were torch tensors, as a tuple.
        self.torch: Any = ()
        self.has_tensors = False
        #: Its leaves and containers, but for the root.
        self.items = 0
        #: Each array leaf's index in `arrays`, or None if no two leaves are the same array.
        self.ties: tuple[int, ...] | None = None
        self._copies: Copies | None = None
        try:
            self.node = self._walk(tree, 0)
        except _TooLargeError as error:
            path = error.path if len(error.path) <= 40 else f"{error.path[:40]}..."
            raise ValueError(f"{label}{path} {error.reason}") from None
        except _RefusedError as error:
            raise TypeError(f"{label}{error.path} {error.reason}") from None
        if self.torch:
            self.torch = tuple(self.torch)
        if len(self.arrays) > 1:
            self.arrays, self.ties = untie(self.arrays, not self.has_tensors)

    @property
    def has_foreign(self) -> bool:
        """Was any leaf another library's array, of which `arrays` may hold a mere copy?"""
        return bool(self.torch or self._copies)

    def leaf_indices(self) -> Sequence[int]:
        """Each array leaf's index in `arrays`."""
        return range(len(self.arrays)) if self.ties is None else self.ties

    def path(self, index: int) -> str:
        """The path of `arrays[index]`, for a message."""
        return array_path(self.node, self.ties, self.label, index)

    def check_readable(self) -> None:
        """Refuse, by its path, a tensor that the host cannot read."""
        for index, leaf in enumerate(self.arrays if self.has_tensors else ()):
            if isinstance(leaf, DeviceArray) and not leaf._is_readable():
                leaf._check_host_access("read", self.path(index))

    def settle_tensors(self) -> None:
        """Before a layout is made: fetch the tensors whose real shape or order is not their own."""
        self.check_readable()
        for index, leaf in enumerate(self.arrays if self.has_tensors else ()):
            if isinstance(leaf, DeviceArray) and not leaf._is_plain():
                self.arrays[index] = np.asarray(leaf)

    def check_dtypes(self) -> None:
        dtypes = [array.dtype for array in self.arrays]
        for dtype in dict.fromkeys(dtypes):
            try:
                encode_dtype(dtype)
            except TypeError as error:
                raise TypeError(f"{self.path(dtypes.index(dtype))} {error}") from None

    def _walk(self, item: Any, depth: int) -> Node:
        cls = type(item)
        kind: Any
        if cls is tuple:
            kind, keys, children = TUPLE, None, item
        elif cls is _ndarray:
            self.arrays.append(item)
            return ARRAY
        elif cls is dict:
            kind, keys, children = DICT, _keys(item), item.values()
        elif cls in PLAIN_TYPES:
            self.values.append(item)
            return VALUE
        elif cls is list:
            kind, keys, children = LIST, None, item
        elif isinstance(item, DeviceArray):
            self.has_tensors = True
            self.arrays.append(item)
            return ARRAY
        elif (container := _unusual_container(item)) is not None:
            kind, keys, children = container
        else:
            return self._unusual_leaf(item)
        if depth == MAX_DEPTH:
            raise _TooLargeError(f"nests more than {MAX_DEPTH} deep, or contains itself.")
        self.items += len(children)
        if self.items > MAX_ITEMS:
            raise _TooLargeError(_TOO_MANY)
        if len(children) >= _WIDE:
            types = set(map(type, children))
            if types == _ONLY_ARRAYS or all(issubclass(each, DeviceArray) for each in types):
                self.has_tensors |= types != _ONLY_ARRAYS
                self.arrays += children
                return kind, keys, ARRAY * len(children)
        nodes: list[Any] = []
        only_leaves = True
        try:
            for child in children:
                if type(child) is _ndarray:
                    self.arrays.append(child)
                    nodes.append(ARRAY)
                else:
                    nodes.append(node := self._walk(child, depth + 1))
                    only_leaves = only_leaves and type(node) is str
        except _RefusedError as error:
            error.path = step(kind, keys, len(nodes)) + error.path
            raise
        return kind, keys, "".join(nodes) if only_leaves else tuple(nodes)

    def _unusual_leaf(self, item: Any) -> Node:
        if self._copies is None:
            self._copies = {}
        try:
            if self._borrow is not None and (tensor := self._borrow(item)) is not None:
                return self._walk(tensor, 0)
            if isinstance(item, np.generic):
                encode_dtype(item.dtype)
                # A structured scalar is a view of its array.
                self.values.append(item.copy() if isinstance(item, np.void) else item)
                return VALUE
            array = as_numpy(item, self._copies)
        except TypeError as error:
            raise _RefusedError(str(error)) from None
        if array is None:
            raise _RefusedError(
                f"is a {type(item).__module__}.{type(item).__qualname__}, which cannot be a leaf. "
                "Use an array, None, bool, int, float, complex, str, bytes or a NumPy scalar."
            )
        if is_torch(item):
            self.torch = self.torch or []
            self.torch.append(len(self.arrays))
        self.arrays.append(array)
        return ARRAY


def _keys(mapping: Mapping[Any, Any]) -> tuple[str | int, ...]:
    keys = tuple(mapping)
    try:
        return keys if KEY_TYPES.issuperset(map(type, keys)) else tuple(map(plain_key, keys))
    except TypeError as error:
        raise _RefusedError(str(error)) from None


def plain_key(key: Any) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    raise TypeError(f"has the key {key!r}, a {type(key).__name__}. Keys must be str or int.")


def _refuse_state(item: object, attributes: list[str]) -> None:
    if attributes:
        raise _RefusedError(
            f"is a {type(item).__name__} whose attribute {attributes[0]!r} is not one of its "
            "items, and would be lost. Put what you need in a dict."
        )


def _unusual_container(item: Any) -> tuple[Any, Any, Any] | None:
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
        return (TUPLE, None, item) if fields is None else (cls, tuple(fields), item)
    if isinstance(item, list):
        return LIST, None, item
    if hasattr(cls, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(item) if hasattr(item, field.name)]
        # What __post_init__ or a method set goes too, since neither is run on arrival.
        state = {name: getattr(item, name) for name in names} | getattr(item, "__dict__", {})
        state.pop("__orig_class__", None)
        return cls, tuple(state), list(state.values())
    return None
