"""Putting a tree together, and the outline: all that this takes besides the leaves."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import length_hint
from typing import Any, TypeAlias

from hal.tree.arrays import to_torch
from hal.tree.flatten import Flat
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
    check_metadata,
)
from hal.tree.records import describe_class, resolve_class
from hal.tree.text import from_json, to_json

#: Takes what it needs from the arrays and the values, and returns a subtree.
_Builder: TypeAlias = Callable[[Iterator[Any], Iterator[Any]], Any]
_Assembler: TypeAlias = Callable[[list[Any], Iterable[Any]], Any]


class Outline:
    __slots__ = ("build", "node", "ties")

    def __init__(self, node: Node, ties: Sequence[int] | None, torch: Sequence[int] = ()) -> None:
        self.node = node
        self.ties = ties
        #: Given the distinct arrays, in a list that it may change, and the values: the tree.
        self.build = (ties is None and not torch and _shortcut(node)) or _assembler(
            node, ties, torch
        )


def _assembler(node: Node, ties: Sequence[int] | None, torch_leaves: Sequence[int]) -> _Assembler:
    builder = _builder(node)

    def assemble(arrays: list[Any], values: Iterable[Any]) -> Any:
        if ties is not None:
            arrays = [arrays[index] for index in ties]
        if torch_leaves:
            import torch

            sources = {id(arrays[index]): arrays[index] for index in torch_leaves}
            tensors = {key: to_torch(array, torch) for key, array in sources.items()}
            for index in torch_leaves:
                arrays[index] = tensors[id(arrays[index])]
        return builder(iter(arrays), iter(values))

    return assemble


def _shortcut(node: Node) -> _Assembler | None:
    """The same as `_assembler`, for one array or one container of them, as most calls carry."""
    if node == ARRAY:
        return lambda arrays, values: arrays[0]
    if isinstance(node, tuple) and isinstance(node[2], str) and VALUE not in node[2]:
        make = _maker(node[0], node[1])
        return lambda arrays, values: make(arrays)
    return None


def _builder(node: Node) -> _Builder:
    if isinstance(node, str):
        return _next_array if node == ARRAY else _next_value
    kind, keys, children = node
    make = _maker(kind, keys)
    if isinstance(children, str) and VALUE not in children:
        count = len(children)
        return lambda arrays, values: make(islice(arrays, count))
    parts = [_builder(child) for child in children]
    return lambda arrays, values: make([part(arrays, values) for part in parts])


def _next_array(arrays: Iterator[Any], values: Iterator[Any]) -> Any:
    return next(arrays)


def _next_value(arrays: Iterator[Any], values: Iterator[Any]) -> Any:
    return next(values)


def _maker(kind: Any, keys: Any) -> Callable[[Iterable[Any]], Any]:
    if keys is None:
        return list if kind == LIST else tuple
    if isinstance(kind, str):
        mapping = dict if kind == DICT else OrderedDict
        return lambda children: mapping(zip(keys, children))
    # As with pickle, no __init__ runs: it may take other arguments, or change the fields.
    if issubclass(kind, tuple):
        return lambda children: tuple.__new__(kind, children)

    # Nor does its __new__, unless it extends a built-in type, which needs its own.
    plain = all(base is object or base.__module__ != "builtins" for base in kind.__mro__)

    def make_dataclass(children: Iterable[Any]) -> Any:
        record = object.__new__(kind) if plain else kind.__new__(kind)
        for name, child in zip(keys, children):
            object.__setattr__(record, name, child)
        return record

    return make_dataclass


def encode_outline(flat: Flat, for_worker: bool) -> bytes:
    """`for_worker` adds what only calls use: pickled classes, and which leaves were torch's."""
    classes: dict[type, int] = {}
    key_bytes = 0

    def encode(node: Node) -> Any:
        nonlocal key_bytes
        if isinstance(node, str):
            return node
        kind, keys, children = node
        if keys:  # before the text is made, since one long key may appear a million times
            check_metadata("The keys", key_bytes := key_bytes + sum(map(length_hint, keys)))
        if isinstance(kind, type):
            kind = classes.setdefault(kind, len(classes))
        return kind, keys, children if isinstance(children, str) else list(map(encode, children))

    document = {"tree": encode(flat.node)}
    if classes:
        document["classes"] = [describe_class(cls, for_worker) for cls in classes]
    if flat.ties is not None:
        document["ties"] = flat.ties
    if flat.torch and for_worker:
        document["torch"] = flat.torch
    return to_json(document)


def decode_outline(data: bytes, allow_pickle: bool, is_call: bool) -> tuple[Outline, int, int]:
    """Check an outline from outside. Return it, with how many arrays and values it needs."""
    document = from_json(data)
    descriptions = document.get("classes", [])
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
        if descriptions[kind]["form"] == "namedtuple" and keys != descriptions[kind]["fields"]:
            raise ValueError("a namedtuple's keys are not its fields")
        return kinds[kind], keys, children

    node = decode(document["tree"], 0)
    if len(codes := "".join(leaves)) > MAX_ITEMS:
        raise ValueError(f"it is past the limit of {MAX_ITEMS:,} leaves")
    array_count, value_count = codes.count(ARRAY), codes.count(VALUE)
    if array_count + value_count != len(codes):
        raise ValueError("a leaf is of an unknown kind")
    ties, torch = document.get("ties"), document.get("torch", ())
    if torch and not is_call:
        raise ValueError("it asks for torch to be imported")
    _check_indices(torch, array_count)
    if not (allow_pickle or "torch" in sys.modules):
        torch = ()
    if ties is not None:
        if len(ties) != array_count:
            raise ValueError("there are more or fewer ties than array leaves")
        array_count = len(set(ties))
        _check_indices(ties, array_count)
    return Outline(node, ties, torch), array_count, value_count


def _check_indices(indices: Any, count: int) -> None:
    if indices and (set(map(type, indices)) != {int} or min(indices) < 0 or max(indices) >= count):
        raise ValueError("an index is out of range")
