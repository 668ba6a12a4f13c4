"""Taking a tree apart, and putting it together. The twin of walking.pxi."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from hal._native.arrays import address_of
from hal._native.terms import (
    ARRAY,
    DICT,
    KEY_TYPES,
    LIST,
    MAX_DEPTH,
    MAX_ITEMS,
    ORDERED_DICT,
    PLAIN_TYPES,
    TOO_DEEP,
    TOO_MANY,
    TORCH,
    TUPLE,
    VALUE,
    Array,
    DeviceArray,
    Maker,
    Node,
    RefusedError,
    step,
    untie,
)


class Walk:
    """A tree's parts. It refers to the tree's arrays, and copies none.

    A subclass says what becomes of the other items, of arrays of objects, and of dicts whose keys
    are not all str or int.
    """

    def __init__(self, tree: Any, label: str, borrow: Any = None) -> None:
        #: What the user calls the tree, to begin a path with.
        self.label = label
        #: These two are for `unusual`.
        self.borrow = borrow
        self.copies: Any = None
        #: The array leaves, in order: plain NumPy ones, and `DeviceArray`s if `has_tensors`.
        self.leaves: list[Any] = []
        self.values: list[Any] = []
        #: The indices of the array leaves that were torch tensors.
        self.torch: list[int] = []
        self.has_tensors = False
        #: Does any NumPy array lie in memory that is not its own?
        self.has_views = False
        #: Its leaves and containers, but for the root.
        self.items = 0
        try:
            self.node = self._walk(tree, 0)
        except RefusedError as error:
            raise error.for_user(label) from None
        #: The distinct arrays, and each leaf's index among them, or None if all are distinct.
        self.arrays: list[Any] = self.leaves
        self.ties: tuple[int, ...] | None = None
        if len(self.leaves) > 1 and self.has_tensors:
            self.arrays, self.ties = self.untie_tensors()
        elif len(self.leaves) > 1:
            self.arrays, self.ties = untie(self.leaves, place_of if self.has_views else id)

    def unusual(self, item: Any) -> tuple[Any, Any, Any]:
        """Return a container as (kind, keys, children), or a leaf as (its code, None, the leaf)."""
        raise NotImplementedError

    def untie_tensors(self) -> tuple[list[Any], tuple[int, ...] | None]:
        raise NotImplementedError

    def _walk(self, item: Any, depth: int) -> Node:
        cls = type(item)
        if cls in PLAIN_TYPES:
            return self._leaf(VALUE, item)
        if (cls is np.ndarray and not item.dtype.hasobject) or issubclass(cls, DeviceArray):
            return self._leaf(ARRAY, item)
        if cls is tuple or cls is list:
            return self._container(TUPLE if cls is tuple else LIST, None, tuple(item), depth)
        if cls is dict:
            item = item.copy()  # which another thread cannot change
            if KEY_TYPES.issuperset(map(type, item)):
                return self._container(DICT, tuple(item), tuple(item.values()), depth)
        kind, keys, content = self.unusual(item)
        if kind in (ARRAY, TORCH, VALUE):
            return self._leaf(kind, content)
        return self._container(kind, keys, tuple(content), depth)

    def _leaf(self, code: str, leaf: Any) -> Node:
        if code == VALUE:
            self.values.append(leaf)
            return VALUE
        if code == TORCH:
            self.torch.append(len(self.leaves))
        if type(leaf) is not np.ndarray:
            self.has_tensors = True
        elif leaf.base is not None:
            self.has_views = True
        self.leaves.append(leaf)
        return ARRAY

    def _container(self, kind: Any, keys: Any, children: tuple[Any, ...], depth: int) -> Node:
        if depth == MAX_DEPTH:
            raise RefusedError(TOO_DEEP)
        self.items += len(children)
        if self.items > MAX_ITEMS:
            raise RefusedError(TOO_MANY)
        nodes: list[Any] = []
        try:
            for child in children:
                nodes.append(self._walk(child, depth + 1))
        except RefusedError as error:
            error.path = step(kind, keys, len(nodes)) + error.path
            raise
        return kind, keys, tuple(nodes) if tuple in map(type, nodes) else "".join(nodes)


def place_of(array: Array) -> Hashable:
    """Equal for two arrays that are the same view of the same memory."""
    return address_of(array), array.dtype, array.shape, array.strides


def build(
    node: Node, leaves: list[Any], values: list[Any], maker: Callable[[type, Sequence[Any]], Maker]
) -> Any:
    """The inverse of a walk. `maker` is given each record's kind and fields."""
    return _build((node,), {ARRAY: iter(leaves), VALUE: iter(values)}, maker)[0]


def _build(nodes: Any, sources: dict[str, Iterator[Any]], maker: Any) -> list[Any]:
    built = []
    for node in nodes:
        if type(node) is str:
            built.append(next(sources[node]))
            continue
        kind, keys, children = node
        parts = _build(children, sources, maker)
        built.append(contain(kind, keys, parts) if type(kind) is str else maker(kind, keys)(parts))
    return built


def contain(kind: str, keys: Any, children: list[Any]) -> Any:
    if kind in (DICT, ORDERED_DICT):
        return (dict if kind == DICT else OrderedDict)(zip(keys, children))
    return children if kind == LIST else tuple(children)
