"""A message from outside as a tree. The twin of unpacking.pxi.

Its sender may change it at any time, so only a private copy of its description is parsed. All here
raise MalformedError.
"""

import math
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hal._native.packing import DESCRIBED, NUMBERED, TAGS, padded
from hal._native.terms import (
    ARRAY,
    LEASE_BYTES,
    MAX_DEPTH,
    MAX_DIMENSIONS,
    MAX_ITEMS,
    MAX_METADATA_BYTES,
    VALUE,
    Array,
    Interpreter,
    Maker,
    MalformedError,
    Node,
)
from hal._native.values import NUMPY_TAG, SIZE, Cursor
from hal._native.walking import build

_KINDS = {tag: kind for kind, tag in TAGS.items()}
_TOO_LARGE = "it is larger than its slot"


def copy_description(buffer: Array, at: int) -> bytes:
    if at + SIZE.size > len(buffer):
        raise MalformedError(_TOO_LARGE)
    (size,) = SIZE.unpack_from(data := buffer.data, at)
    if size > 2 * MAX_METADATA_BYTES:
        raise MalformedError("its description is past the limit")
    if (end := at + SIZE.size + size) > len(buffer):
        raise MalformedError(_TOO_LARGE)
    return data[end - size : end].tobytes()


class Description:
    """What a description says. It serves for every message in that place that has the same one."""

    def __init__(self, text: bytes, buffer: Array, at: int, interpreter: Interpreter) -> None:
        self.text, self.interpreter = text, interpreter
        self._buffer, self._at = buffer, at + padded(SIZE.size + len(text))
        self._cursor = Cursor(text)
        #: Each array where it lies in the buffer, and its offset.
        self._views = [self._view() for _ in range(self._count())]
        is_leased = any([view.nbytes >= LEASE_BYTES for view, _ in self._views])  # noqa: C419
        self._lease_bytes = min(self._at, len(buffer)) if is_leased else 0
        #: The array leaves' indices in `_views`, and the positions of those that are torch's.
        self._leaves: list[int] = []
        self._torch: list[int] = []
        #: The other leaves, and by position what makes those that each message has afresh.
        self._values: list[Any] = []
        self._makers: dict[int, Callable[[], Any]] = {}
        self._known: list[tuple[tuple[Any, ...], Maker | None]] = []
        self._items = 0
        self._root = self._node(0)
        if self._cursor.left():
            raise MalformedError("its description goes on past its tree")

    def read(
        self, lease: Callable[[int], Array | None], resolve: Callable[[list[Any]], None] | None
    ) -> Any:
        """Return the tree that is in the buffer now.

        If some arrays are large, `lease` is asked for the start of the buffer, up to a size, and
        they are views of what it gives, if anything. All else is copied, so that keeping it does
        not keep the slot. `resolve` may replace arrays before the tree is built.
        """
        base = lease(self._lease_bytes) if self._lease_bytes else None
        arrays = [
            _copy_of(view)
            if base is None or view.nbytes < LEASE_BYTES
            else np.ndarray(view.shape, view.dtype, base, at)
            for view, at in self._views
        ]
        if resolve is not None:
            resolve(arrays)
        leaves, values = list(map(arrays.__getitem__, self._leaves)), self._values.copy()
        tensors: dict[int, Any] = {}
        for position in self._torch:
            if (index := self._leaves[position]) not in tensors:
                tensors[index] = self.interpreter.torch(arrays[index])
            leaves[position] = tensors[index]
        for position, make in self._makers.items():
            values[position] = make()
        return build(self._root, leaves, values, _itself)

    def _claim(self, size: int) -> int:
        """Return where the next piece of the buffer starts."""
        if (start := self._at) > len(self._buffer) - size:
            raise MalformedError(_TOO_LARGE)
        self._at = start + padded(size)
        return start

    def _count(self) -> int:
        if (count := self._cursor.number(4)) > min(MAX_ITEMS, self._cursor.left()):
            raise MalformedError("it has too many items")
        return count

    def _view(self) -> tuple[Array, int]:
        cursor = self._cursor
        if (number := cursor.number(1)) == DESCRIBED:
            dtype = self.interpreter.dtype(cursor.take(cursor.number(8)))
        elif number in NUMBERED:
            dtype = NUMBERED[number]
        else:
            raise MalformedError("a dtype is unknown")
        if (ndim := cursor.number(1)) > MAX_DIMENSIONS:
            raise MalformedError("no array has such a shape")
        shape = struct.unpack(f"<{ndim}Q", cursor.take(8 * ndim))
        if math.prod(filter(None, shape)) * (dtype.itemsize or 1) > sys.maxsize:
            raise MalformedError("no array has such a shape")
        at = self._claim(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, self._buffer, at), at

    def _node(self, depth: int) -> Node:
        """A record's kind is its maker."""
        if (tag := self._cursor.take(1)) in b"at":
            return self._leaf(tag == b"t")
        if tag not in b"LTDOR":
            return self._value(tag)
        if depth == MAX_DEPTH:
            raise MalformedError("it nests too deep")
        keys, make = (None, None) if tag in b"LT" else self._keys(tag == b"R")
        count = self._count() if keys is None else len(keys)
        self._items += count
        if self._items > MAX_ITEMS:
            raise MalformedError("it has too many items")
        if make is None and keys is not None and len(set(keys)) != count:
            raise MalformedError("a key is repeated")
        return make or _KINDS[tag], keys, [self._node(depth + 1) for _ in range(count)]

    def _leaf(self, is_torch: bool) -> Node:
        if (index := self._cursor.number(4)) >= len(self._views):
            raise MalformedError("an index is out of range")
        if is_torch:
            self._torch.append(len(self._leaves))
        self._leaves.append(index)
        return ARRAY

    def _value(self, tag: bytes) -> Node:
        cursor, value = self._cursor, None
        if tag == b"B":
            start = self._claim(size := cursor.number(8))
            self._makers[len(self._values)] = self._buffer[start : start + size].tobytes
        elif tag == NUMPY_TAG:  # a structured one can be changed
            payload, decode = cursor.take(cursor.number(8)), self.interpreter.scalar
            self._makers[len(self._values)] = lambda: decode(payload)
        else:
            value = cursor.value(tag, self.interpreter.scalar)
        self._values.append(value)
        return VALUE

    def _keys(self, is_record: bool) -> tuple[tuple[Any, ...], Maker | None]:
        cursor = self._cursor
        if (number := cursor.number(4)) == len(self._known):
            keys = tuple([self._key() for _ in range(self._count())])
            text = cursor.take(cursor.number(8)) if is_record else None
            make = None if text is None else self.interpreter.record(text, keys)
            self._known.append((keys, make))
        if number >= len(self._known) or is_record == (self._known[number][1] is None):
            raise MalformedError("an index is out of range")
        return self._known[number]

    def _key(self) -> Any:
        if (tag := self._cursor.take(1)) not in b"si":
            raise MalformedError("a key is neither a str nor an int")
        return self._cursor.value(tag, self.interpreter.scalar)


def _copy_of(view: Array) -> Array:
    """NumPy's own would widen empty strings, of which a message can claim any number."""
    return view.copy() if view.itemsize else np.ndarray(view.shape, view.dtype)


def _itself(make: Any, keys: object) -> Any:
    return make
