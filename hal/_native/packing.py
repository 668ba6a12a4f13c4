"""A tree as a message, as docs/formats.md describes it. The twin of packing.pxi."""

import math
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
    LEASE_BYTES,
    LIST,
    MAX_DEPTH,
    MAX_DIMENSIONS,
    MAX_ITEMS,
    MAX_METADATA_BYTES,
    ORDERED_DICT,
    RESIZED,
    TUPLE,
    VALUE,
    VALUES,
    Array,
    Describer,
    Interpreter,
    Maker,
    MalformedError,
    Node,
    check_metadata,
)
from hal._native.values import SIZE, Cursor, length_of, record_of
from hal._native.walking import Walk, contain

_COUNT = struct.Struct("<I")
_TAGS = {LIST: b"L", TUPLE: b"T", DICT: b"D", ORDERED_DICT: b"O"}
_KINDS = {tag: kind for kind, tag in _TAGS.items()}
#: NumPy's own numbers in this machine's byte order go by their type numbers. Others are described.
_NUMBERED = {dtype.num: dtype for dtype in map(np.dtype, "?bBhHiIlLqQfdgFDGe")}
_DESCRIBED = 255


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


class Packed:
    """A tree that is ready to be written. It refers to the tree's arrays until it is dropped."""

    def __init__(self, data: Array) -> None:
        """From the bytes that one has been written as. A `Packer` makes one from a tree."""
        self.nbytes = len(data)
        #: The leaves that were taken out to go by reference, if any were.
        self.references: Any = None
        #: Each starts on a multiple of ALIGNMENT.
        self._pieces = [data]

    def write(self, buffer: Array, at: int) -> None:
        """Write it into a buffer of bytes, from a multiple of ALIGNMENT."""
        if not 0 <= at <= len(buffer) - self.nbytes:
            raise ValueError("The buffer has no room for the message.")
        end = at + self.nbytes
        for piece in self._pieces:
            if at + piece.nbytes > end:
                raise RuntimeError(RESIZED)
            np.ndarray(piece.shape, piece.dtype, buffer, at)[...] = piece
            at += _padded(piece.nbytes)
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
        packed = _Packing(flat, self._describer).finish()
        packed.references = references
        return packed


class _Packing:
    def __init__(self, flat: Walk, describer: Describer) -> None:
        self._flat, self._describer = flat, describer
        #: What follows the description: the arrays, and then the large `bytes`.
        self._pieces: list[Array] = list(flat.arrays)
        self._parts = [_COUNT.pack(len(flat.arrays)), *map(self._spec, flat.arrays)]
        self._known: dict[Any, int] = {}
        self._key_bytes = self._value_bytes = 0
        torch = set(flat.torch)
        leaves = enumerate(range(len(flat.arrays)) if flat.ties is None else flat.ties)
        self._leaves = iter([(b"t" if n in torch else b"a") + _COUNT.pack(at) for n, at in leaves])
        self._values = iter(flat.values)

    def finish(self) -> Packed:
        check_metadata(VALUES, length_of(self._flat.values))
        self._add(self._flat.node)
        description = b"".join(self._parts)
        check_metadata(KEYS, len(description) - self._value_bytes)
        packed = Packed(np.frombuffer(_sized(description), np.uint8))
        packed._pieces += self._pieces
        packed.nbytes = sum([_padded(piece.nbytes) for piece in packed._pieces])
        return packed

    def _spec(self, array: Array) -> bytes:
        dtype = array.dtype
        if dtype.num in _NUMBERED and dtype.isnative and dtype.names is None:
            code = bytes([dtype.num])
        else:
            code = bytes([_DESCRIBED]) + _sized(self._describer.dtype(dtype, self._flat))
        return code + struct.pack(f"<B{array.ndim}Q", array.ndim, *array.shape)

    def _add(self, node: Node) -> None:
        if node == ARRAY:
            self._parts.append(next(self._leaves))
        elif node == VALUE:
            self._add_value(next(self._values))
        else:
            assert isinstance(node, tuple)
            kind, keys, children = node
            if keys is None:
                self._parts.append(_TAGS[kind] + _COUNT.pack(len(children)))
            else:
                self._add_keys(kind, keys)
            for child in children:
                self._add(child)

    def _add_value(self, value: Any) -> None:
        if type(value) is bytes and len(value) >= BLOB_BYTES:
            self._parts.append(b"B" + SIZE.pack(len(value)))
            self._pieces.append(np.frombuffer(value, np.uint8))
        else:
            self._parts.append(record := record_of(value, self._describer.scalar))
            self._value_bytes += len(record)
            check_metadata(VALUES, self._value_bytes)

    def _add_keys(self, kind: Any, keys: tuple[Any, ...]) -> None:
        self._key_bytes += length_of(keys)
        check_metadata(KEYS, self._key_bytes)
        is_record, count = isinstance(kind, type), len(self._known)
        number = self._known.setdefault((kind, keys) if is_record else keys, count)
        self._parts.append((b"R" if is_record else _TAGS[kind]) + _COUNT.pack(number))
        if number == count:
            self._parts.append(_COUNT.pack(len(keys)))
            self._parts += [record_of(key, self._describer.scalar) for key in keys]
            if is_record:
                self._parts.append(_sized(self._describer.record(kind)))


def _sized(text: bytes) -> bytes:
    return SIZE.pack(len(text)) + text


def unpack(
    buffer: Array,
    at: int,
    interpreter: Interpreter,
    lease: Callable[[int], Array | None],
    resolve: Callable[[list[Any]], None] | None,
) -> Any:
    """Return the tree in a message from outside, which its sender may change meanwhile.

    If some arrays are large, `lease` is asked for the start of the buffer, up to a size, and they
    are views of what it gives, if anything. All else is copied. `resolve` may replace arrays before
    the tree is built. Raises MalformedError.
    """
    return _Unpacker(buffer, at, interpreter).read(lease, resolve)


class _Unpacker:
    def __init__(self, buffer: Array, at: int, interpreter: Interpreter) -> None:
        self._buffer, self._at, self._interpreter = buffer, at, interpreter
        start = self._claim(SIZE.size)
        (size,) = SIZE.unpack_from(buffer.data, start)
        if size > 2 * MAX_METADATA_BYTES:
            raise MalformedError("its description is past the limit")
        self._at = start
        start = self._claim(SIZE.size + size) + SIZE.size
        self._cursor = Cursor(buffer[start : start + size].tobytes())
        self._arrays: list[Any] = []
        self._tensors: dict[int, Any] = {}
        self._known: list[tuple[tuple[Any, ...], Maker | None]] = []
        self._items = 0

    def read(self, lease: Any, resolve: Any) -> Any:
        views = [self._view() for _ in range(self._count(MAX_ITEMS))]
        is_large = [view.nbytes >= LEASE_BYTES for view, _ in views]
        base = lease(min(self._at, len(self._buffer))) if any(is_large) else None
        # The small ones are copied, so that keeping one of them does not keep the slot.
        self._arrays = [
            np.ndarray(view.shape, view.dtype, base, at)
            if large and base is not None
            else view.copy()
            for (view, at), large in zip(views, is_large)
        ]
        if resolve is not None:
            resolve(self._arrays)
        tree = self._node(0)
        if self._cursor.left():
            raise MalformedError("its description goes on past its tree")
        return tree

    def _claim(self, size: int) -> int:
        """Return where the next piece of the buffer starts."""
        if not 0 <= (start := self._at) <= len(self._buffer) - size:
            raise MalformedError("it is larger than its slot")
        self._at = start + _padded(size)
        return start

    def _count(self, most: int) -> int:
        if (count := self._cursor.number(4)) > min(most, self._cursor.left()):
            raise MalformedError("it has too many items")
        return count

    def _view(self) -> tuple[Array, int]:
        cursor = self._cursor
        if (number := cursor.number(1)) == _DESCRIBED:
            dtype = self._interpreter.dtype(cursor.take(cursor.number(8)))
        elif number in _NUMBERED:
            dtype = _NUMBERED[number]
        else:
            raise MalformedError("a dtype is unknown")
        if (ndim := cursor.number(1)) > MAX_DIMENSIONS:
            raise MalformedError("no array has such a shape")
        shape = struct.unpack(f"<{ndim}Q", cursor.take(8 * ndim))
        if math.prod(filter(None, shape)) * (dtype.itemsize or 1) > sys.maxsize:
            raise MalformedError("no array has such a shape")
        at = self._claim(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, self._buffer, at), at

    def _node(self, depth: int) -> Any:
        cursor = self._cursor
        tag = cursor.take(1)
        if tag in b"at":
            if (index := cursor.number(4)) >= len(self._arrays):
                raise MalformedError("an index is out of range")
            if tag == b"t" and index not in self._tensors:
                self._tensors[index] = self._interpreter.torch(self._arrays[index])
            return self._tensors[index] if tag == b"t" else self._arrays[index]
        if tag == b"B":
            start = self._claim(size := cursor.number(8))
            return self._buffer[start : start + size].tobytes()
        if tag not in b"LTDOR":
            return cursor.value(tag, self._interpreter.scalar)
        if depth == MAX_DEPTH:
            raise MalformedError("it nests too deep")
        keys, make = (None, None) if tag in b"LT" else self._keys(tag == b"R")
        count = self._count(MAX_ITEMS) if keys is None else len(keys)
        self._items += count
        if self._items > MAX_ITEMS:
            raise MalformedError("it has too many items")
        children = [self._node(depth + 1) for _ in range(count)]
        if make is not None:
            return make(children)
        if len(container := contain(_KINDS[tag], keys, children)) != count:
            raise MalformedError("a key is repeated")
        return container

    def _keys(self, is_record: bool) -> tuple[tuple[Any, ...], Maker | None]:
        cursor = self._cursor
        if (number := cursor.number(4)) == len(self._known):
            keys = tuple([self._key() for _ in range(self._count(MAX_ITEMS))])
            text = cursor.take(cursor.number(8)) if is_record else None
            self._known.append(
                (keys, None if text is None else self._interpreter.record(text, keys))
            )
        if number >= len(self._known) or is_record == (self._known[number][1] is None):
            raise MalformedError("an index is out of range")
        return self._known[number]

    def _key(self) -> Any:
        if (tag := self._cursor.take(1)) not in b"si":
            raise MalformedError("a key is neither a str nor an int")
        return self._cursor.value(tag, self._interpreter.scalar)
