"""Finding one's way in a tree's structure: paths, parts, and how two structures differ."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

from hal._checks import did_you_mean
from hal._native.terms import ARRAY, DICT, ORDERED_DICT, TUPLE, VALUE, Node, step
from hal.errors import NotFoundError
from hal.tree.kinds import Pairs, Pickled, StandIn

_MOST_HINTS = 1000


def descend(
    node: Node, path: Sequence[str | int], label: str, make: Callable[[Node, int, int], Any]
) -> tuple[Node, int, int]:
    """The node to which keys, indices and fields lead, and how many arrays and values precede it.

    `make` is given the same for any node whose contents are needed on the way, and builds it.
    """
    arrays = values = 0
    for key in path:
        if isinstance(node, str):
            raise NotFoundError(f"{label} is {_sketch(node)}, so it has no {key!r}.")
        kind, keys, children = node
        if isinstance(kind, type) and issubclass(kind, Pairs):
            keys = make(children[0], arrays, values)
            arrays += count_leaves(children[:1], ARRAY)
            values += count_leaves(children[:1], VALUE)
            node = kind, keys, children = DICT, keys, children[1][2]
        elif isinstance(kind, type) and issubclass(kind, StandIn):
            what = type(make(node, arrays, values)).__name__
            raise NotFoundError(f"{label} is one {what}, so it has no {key!r}.")
        known: Sequence[Any] = range(len(children)) if keys is None else keys
        if key not in known:
            hint = did_you_mean(str(key), map(str, islice(known, _MOST_HINTS)))
            raise NotFoundError(f"{label} is {_sketch(node)}, with no {key!r}. {hint}".rstrip())
        index = known.index(key)
        label += step(kind, keys, index)
        arrays += count_leaves(children[:index], ARRAY)
        values += count_leaves(children[:index], VALUE)
        node = children[index]
    return node, arrays, values


def count_leaves(nodes: Sequence[Node], code: str) -> int:
    """Of one kind: ARRAY or VALUE."""
    if isinstance(nodes, str):
        return nodes.count(code)
    return sum(count_leaves(node if isinstance(node, str) else node[2], code) for node in nodes)


def pickled_leaves(node: Node, first: int = 0) -> Iterator[int]:
    """The positions, among the array leaves, of those that belong to pickled objects."""
    if isinstance(node, str):
        return
    if node[0] is Pickled:
        yield from range(first, first + _count_arrays(node))
    elif not isinstance(node[2], str):
        for child in node[2]:
            yield from pickled_leaves(child, first)
            first += _count_arrays(child)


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


def matching_leaves(expected: Node, found: Node, label: str) -> list[int]:
    """For each array leaf of `expected`, the position of the same one in `found`.

    Mappings are matched by key. Raises ValueError, with the first difference, if there is one.
    """
    positions: list[int] = []

    def match(expected: Node, found: Node, first: int, path: str) -> None:
        if expected == found:
            positions.extend(range(first, first + _count_arrays(found)))
            return
        if isinstance(expected, tuple) and isinstance(found, tuple):
            (kind, keys, children), places = expected, None
            if _likeness(kind) == DICT == _likeness(found[0]) and set(keys) == set(found[1]):
                index_of = {key: index for index, key in enumerate(found[1])}
                places = [index_of[key] for key in keys]
            elif (kind, keys, len(children)) == (found[0], found[1], len(found[2])) or (
                _likeness(kind) == TUPLE == _likeness(found[0]) and len(children) == len(found[2])
            ):
                places = list(range(len(children)))
            if places is not None:
                starts = list(accumulate(map(_count_arrays, found[2]), initial=first))
                for index, (child, at) in enumerate(zip(children, places)):
                    match(child, found[2][at], starts[at], path + step(kind, keys, index))
                return
        difference = _difference(expected, found, path)
        raise ValueError(f"{label} must have the tree's structure, but {difference}.")

    match(expected, found, 0, label)
    return positions


def _likeness(kind: Any) -> str | None:
    """The built-in container that a kind may stand in for, if any."""
    if isinstance(kind, str):
        return DICT if kind == ORDERED_DICT else kind
    return DICT if issubclass(kind, dict) else TUPLE if hasattr(kind, "n_fields") else None


def _count_arrays(node: Node) -> int:
    return count_leaves([node], ARRAY)


def _difference(expected: Node, found: Node, path: str) -> str:
    if isinstance(expected, tuple) and isinstance(found, tuple):
        kind, keys, _ = expected
        if _likeness(kind) == DICT == _likeness(found[0]):
            for these, those, verb in (
                (keys, found[1], "lacks the"),
                (found[1], keys, "has the extra"),
            ):
                if odd := set(these).difference(those):
                    return f"{path} {verb} key {next(key for key in these if key in odd)!r}"
    return f"{path} is {_sketch(found)} where {_sketch(expected)} is needed"


def _sketch(node: Node) -> str:
    if isinstance(node, str):
        return "an array" if node == ARRAY else "a plain value"
    kind, keys, children = node
    name = "OrderedDict" if kind == ORDERED_DICT else getattr(kind, "__name__", kind)
    return f"a {name} of {len(children) if keys is None else reprlib.repr(list(keys))}"
