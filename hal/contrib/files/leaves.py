"""A tree as a flat list of named leaves, which is all that a file or a table can hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hal._native.terms import ARRAY, Node, step
from hal.tree.flatten import Flat


class Leaf(NamedTuple):
    #: The keys, indices and fields that lead to it. Empty for a tree that is only this leaf.
    keys: tuple[str | int, ...]
    #: The same as a user would write it, for a message.
    path: str
    value: Any

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys))


def leaves_of(tree: Any) -> list[Leaf]:
    """An empty container inside the tree counts as a leaf, so that it does not go unnoticed."""
    flat = Flat(tree, "tree")
    arrays, values = map(flat.arrays.__getitem__, flat.leaf_indices()), iter(flat.values)

    def walk(node: Node, keys: tuple[str | int, ...], path: str) -> Iterator[Leaf]:
        if isinstance(node, str):
            yield Leaf(keys, path, next(arrays if node == ARRAY else values))
            return
        kind, names, children = node
        if keys and not children:
            yield Leaf(keys, path, [] if names is None else {})
        for index, child in enumerate(children):
            key = index if names is None else names[index]
            yield from walk(child, (*keys, key), path + step(kind, names, index))

    return list(walk(flat.node, (), flat.label))
