"""A tree's structure without its leaves.

A node is ARRAY, VALUE, or a container: (kind, keys, children). `kind` is one of the four names
below, or the class of a namedtuple or dataclass, whose fields are then the `keys`. `children` is a
sequence of nodes; a run of leaves is a string, so that wide containers need no Python loop. Nodes
are hashable, and equal when their structures are.
"""

import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

Node: TypeAlias = str | tuple[Any, Any, Any]

ARRAY = "a"
VALUE = "v"
DICT = "dict"
ORDERED_DICT = "ordered"
LIST = "list"
TUPLE = "tuple"
KEY_TYPES = frozenset((str, int))
MAX_DEPTH = 100


def step(kind: Any, keys: Any, index: int) -> str:
    """How a user would reach a container's child: `[0]`, `['key']` or `.field`."""
    if isinstance(kind, type):
        return f".{keys[index]}"
    return f"[{index if keys is None else keys[index]!r}]"


def array_path(node: Node, ties: Sequence[int] | None, label: str, index: int) -> str:
    """The path of the first leaf that is the distinct array number `index`."""
    leaf = index if ties is None else ties.index(index)
    return list(_array_paths(node, label))[leaf]


def _array_paths(node: Node, path: str) -> Iterator[str]:
    if node == ARRAY:
        yield path
    elif isinstance(node, tuple):
        kind, keys, children = node
        for index, child in enumerate(children):
            yield from _array_paths(child, path + step(kind, keys, index))


def first_difference(expected: Node, found: Node, path: str) -> str:
    """Say where two unequal structures part."""
    if isinstance(expected, tuple) and isinstance(found, tuple):
        kind, keys, children = expected
        if (kind, keys, len(children)) == (found[0], found[1], len(found[2])):
            index = next(i for i, pair in enumerate(zip(children, found[2])) if pair[0] != pair[1])
            return first_difference(
                children[index], found[2][index], path + step(kind, keys, index)
            )
    return f"{path} is {_sketch(found)} where {_sketch(expected)} is needed"


def _sketch(node: Node) -> str:
    if isinstance(node, str):
        return "an array" if node == ARRAY else "a plain value"
    kind, keys, children = node
    name = "OrderedDict" if kind == ORDERED_DICT else getattr(kind, "__name__", kind)
    return f"a {name} of {len(children) if keys is None else reprlib.repr(list(keys))}"
