"""A tree as a message, as docs/formats.md describes it. The twin of packing.pxi."""

import functools
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hal._native.terms import (
    ALIGNMENT,
    ARRAY,
    BLOB_BYTES,
    DICT,
    KEYS,
    LIST,
    ORDERED_DICT,
    RESIZED,
    TUPLE,
    VALUE,
    VALUES,
    Array,
    Describer,
    check_metadata,
)
from hal._native.values import SIZE, length_of, record_of
from hal._native.walking import Walk

_COUNT, _TAGGED = struct.Struct("<I"), struct.Struct("<cI")
TAGS = {LIST: b"L", TUPLE: b"T", DICT: b"D", ORDERED_DICT: b"O"}
#: NumPy's own numbers in this machine's byte order go by their type numbers. Others are described.
NUMBERED = {dtype.num: dtype for dtype in map(np.dtype, "?bBhHiIlLqQfdgFDGe")}
DESCRIBED = 255


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


class Packed:
    """A tree that is ready to be written. It refers to the tree's arrays until it is dropped."""

    def __init__(self, data: Array) -> None:
        """From the bytes that one has been written as. A `Packer` makes one from a tree."""
        self.nbytes = len(data)
        #: The leaves that were taken out to go by reference, if any were.
        self.references: Any = None
        #: Each starts on a multiple of ALIGNMENT.
        self.pieces: list[Any] = [data]

    def write(self, buffer: Array, at: int) -> None:
        """Write it into a buffer of bytes, from a multiple of ALIGNMENT."""
        if not (0 <= at <= len(buffer) - self.nbytes and buffer.flags.writeable):
            raise ValueError("The buffer has no room for the message.")
        end = at + self.nbytes
        for piece in self.pieces:
            size = len(piece) if type(piece) is bytes else piece.nbytes
            if at + size > end:
                raise RuntimeError(RESIZED)
            if type(piece) is bytes:
                buffer.data[at : at + size] = piece
            elif size:  # NumPy would visit each of any number of empty items
                np.ndarray(piece.shape, piece.dtype, buffer, at)[...] = piece
            at += padded(size)
        if at < end:
            raise RuntimeError(RESIZED)


class Packer:
    def __init__(
        self,
        walk_class: type[Walk],
        describer: Describer,
        borrow: Any,
        shared: dict[Any, Any],
        take_references: Callable[[Any, Any], Any],
    ) -> None:
        """`take_references` must leave only NumPy arrays in a walk.

        It is called for a tree with tensors or, unless `shared` is empty, with views.
        """
        self._walk_class, self._describer, self._borrow = walk_class, describer, borrow
        self._shared, self._take_references = shared, take_references

    def pack(self, tree: Any, label: str, known: Any) -> Packed:
        """`known` is for `take_references`."""
        flat, references = self._walk_class(tree, label, self._borrow), None
        if flat.has_tensors or (flat.has_views and self._shared):
            references = self._take_references(flat, known)
        packed = Packed.__new__(Packed)
        packed.references = references
        packed.pieces, packed.nbytes = _Packing(flat, self._describer).finish()
        return packed


class _Packing:
    _key_bytes = _value_bytes = _next_leaf = 0

    def __init__(self, flat: Walk, describer: Describer) -> None:
        self._flat, self._describer = flat, describer
        #: The description's.
        self._parts = [_COUNT.pack(len(flat.arrays))]
        #: What follows the description: the arrays, and then the large `bytes`.
        self.pieces: list[Any] = [*flat.arrays]
        self._nbytes = 0
        self._known: dict[Any, int] = {}
        self._torch, self._values = set(flat.torch), iter(flat.values)

    def finish(self) -> tuple[list[Any], int]:
        """Return the message's pieces, and its size."""
        flat = self._flat
        for array in flat.arrays:
            self._parts += self._dtype(array.dtype), _shape(array.shape)
            self._nbytes += padded(array.nbytes)
        if flat.values:
            check_metadata(VALUES, length_of(flat.values))
        self._add((flat.node,))
        head = _sized(b"".join(self._parts))
        check_metadata(KEYS, len(head) - SIZE.size - self._value_bytes)
        if self._nbytes > sys.maxsize // 2:  # a broadcast array can have any size, and no memory
            raise MemoryError("The arrays are larger than any memory.")
        return [head, *self.pieces], padded(len(head)) + self._nbytes

    def _dtype(self, dtype: np.dtype[Any]) -> bytes:
        if dtype.num in NUMBERED and dtype.isnative and dtype.names is None:
            return dtype.num.to_bytes()
        return DESCRIBED.to_bytes() + _sized(self._describer.dtype(dtype, self._flat))

    def _add(self, nodes: Any) -> None:
        ties = self._flat.ties
        for node in nodes:
            if node == ARRAY:
                leaf, self._next_leaf = self._next_leaf, self._next_leaf + 1
                tag = b"t" if leaf in self._torch else b"a"
                self._parts.append(_TAGGED.pack(tag, leaf if ties is None else ties[leaf]))
            elif node == VALUE:
                self._add_value(next(self._values))
            else:
                kind, keys, children = node
                if keys is None:
                    self._parts.append(_TAGGED.pack(TAGS[kind], len(children)))
                else:
                    self._add_keys(kind, keys)
                self._add(children)

    def _add_value(self, value: Any) -> None:
        if type(value) is bytes and len(value) >= BLOB_BYTES:
            self._parts.append(b"B" + SIZE.pack(len(value)))
            self.pieces.append(value)
            self._nbytes += padded(len(value))
        else:
            self._parts.append(record := record_of(value, self._describer.scalar))
            self._value_bytes += len(record)
            check_metadata(VALUES, self._value_bytes)

    def _add_keys(self, kind: Any, keys: tuple[Any, ...]) -> None:
        self._key_bytes += length_of(keys)
        check_metadata(KEYS, self._key_bytes)
        is_record, count = isinstance(kind, type), len(self._known)
        number = self._known.setdefault((kind, keys) if is_record else keys, count)
        self._parts.append(_TAGGED.pack(b"R" if is_record else TAGS[kind], number))
        if number == count:
            self._parts.append(_COUNT.pack(len(keys)))
            self._parts += [record_of(key, self._describer.scalar) for key in keys]
            if is_record:
                self._parts.append(_sized(self._describer.record(kind)))


def _sized(text: bytes) -> bytes:
    return SIZE.pack(len(text)) + text


@functools.lru_cache(maxsize=256)
def _shape(shape: tuple[int, ...]) -> bytes:
    return struct.pack(f"<B{len(shape)}Q", len(shape), *shape)
