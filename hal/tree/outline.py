"""Putting a tree together, and the outline: all that this takes besides the leaves."""

from collections.abc import Sequence
from operator import length_hint
from typing import Any

from hal._native import build
from hal._native.terms import (
    ARRAY,
    DICT,
    KEY_TYPES,
    KEYS,
    LIST,
    MAX_DEPTH,
    MAX_ITEMS,
    ORDERED_DICT,
    TUPLE,
    VALUE,
    Node,
    check_metadata,
)
from hal.errors import NotFoundError
from hal.tree.arrays import to_torch
from hal.tree.flatten import Flat
from hal.tree.nodes import count_leaves, descend
from hal.tree.records import check_class, check_keys, describe_class, maker_of, resolve_class
from hal.tree.text import from_json, to_json


class Outline:
    __slots__ = ("node", "ties", "torch")

    def __init__(self, node: Node, ties: Sequence[int] | None, torch: Sequence[int] = ()) -> None:
        self.node, self.ties, self.torch = node, ties, torch

    def build(self, arrays: list[Any], values: list[Any]) -> Any:
        """Return the tree, given its distinct arrays in a list that may be changed."""
        leaves = arrays if self.ties is None else list(map(arrays.__getitem__, self.ties))
        if self.torch:
            import torch

            sources = {id(leaves[index]): leaves[index] for index in self.torch}
            tensors = {key: to_torch(array, torch) for key, array in sources.items()}
            for index in self.torch:
                leaves[index] = tensors[id(leaves[index])]
        return build(self.node, leaves, values, maker_of)

    def part(
        self, path: Sequence[str | int], arrays: list[Any] | None, values: list[Any], label: str
    ) -> "tuple[Outline, list[int], list[Any]]":
        """The part to which a path leads, the indices of its distinct arrays, and its values."""

        def cut(node: Node, first: int, first_value: int) -> tuple[Outline, list[int], list[Any]]:
            span = range(first, first + count_leaves([node], ARRAY))
            indices = span if self.ties is None else self.ties[span.start : span.stop]
            places = {index: place for place, index in enumerate(dict.fromkeys(indices))}
            own = values[first_value : first_value + count_leaves([node], VALUE)]
            return Outline(node, [places[index] for index in indices]), list(places), own

        def make(*place: Any) -> Any:
            outline, picks, own = cut(*place)
            if arrays is None and picks:
                raise NotFoundError(f"{label}: no key leads into an object. Attach all of it.")
            return outline.build([arrays[index] for index in picks] if arrays else [], own)

        return cut(*descend(self.node, path, label, make))


def encode_outline(flat: Flat) -> tuple[bytes, set[str]]:
    """Return it with the forms of its classes."""
    classes: dict[type, int] = {}
    key_bytes = 0

    def encode(node: Node) -> Any:
        nonlocal key_bytes
        if isinstance(node, str):
            return node
        kind, keys, children = node
        if keys:  # before the text is made, since one long key may appear a million times
            check_metadata(KEYS, key_bytes := key_bytes + sum(map(length_hint, keys)))
        if isinstance(kind, type):
            kind = classes.setdefault(kind, len(classes))
        return kind, keys, children if isinstance(children, str) else list(map(encode, children))

    document = {"tree": encode(flat.node)}
    if classes:
        document["classes"] = [describe_class(cls, pickled=False) for cls in classes]
    if flat.ties is not None:
        document["ties"] = flat.ties
    return to_json(document), {each["form"] for each in document.get("classes", ())}


def decode_outline(data: bytes, allow_pickle: bool) -> tuple[Outline, int, int]:
    """Check an outline from outside. Return it, with how many arrays and values it needs."""
    document = from_json(data)
    descriptions = document.get("classes", [])
    for description in descriptions:
        check_class(description)
    kinds = [resolve_class(description, allow_pickle) for description in descriptions]
    leaves: list[str] = []

    def decode(node: Any, depth: int) -> Node:
        if node in (ARRAY, VALUE):
            leaves.append(node)
            return str(node)
        kind, keys, children = node
        if depth == MAX_DEPTH:
            raise ValueError(f"the tree nests more than {MAX_DEPTH} deep")
        if type(children) is str:
            leaves.append(children)
        else:
            children = tuple([decode(child, depth + 1) for child in children])
        if kind in (LIST, TUPLE):
            return kind, None, children
        if type(keys) is not list or len(keys) != len(children):
            raise ValueError("a container has more or fewer keys than children")
        if not KEY_TYPES.issuperset(map(type, keys)):
            raise ValueError("a key is neither a str nor an int")
        if len(set(keys)) != len(keys):
            raise ValueError("a key is repeated")
        if kind in (DICT, ORDERED_DICT):
            return kind, keys, children
        _check_indices([kind], len(kinds))
        check_keys(descriptions[kind], keys)
        return kinds[kind], keys, children

    node = decode(document["tree"], 0)
    if len(codes := "".join(leaves)) > MAX_ITEMS:
        raise ValueError(f"it is past the limit of {MAX_ITEMS:,} leaves")
    array_count, value_count = codes.count(ARRAY), codes.count(VALUE)
    if array_count + value_count != len(codes):
        raise ValueError("a leaf is of an unknown kind")
    if document.get("torch"):
        raise ValueError("it asks for torch to be imported")
    ties = document.get("ties")
    if ties is not None:
        if len(ties) != array_count:
            raise ValueError("there are more or fewer ties than array leaves")
        array_count = len(set(ties))
        _check_indices(ties, array_count)
    return Outline(node, ties), array_count, value_count


def _check_indices(indices: Any, count: int) -> None:
    if indices and (set(map(type, indices)) != {int} or min(indices) < 0 or max(indices) >= count):
        raise ValueError("an index is out of range")
