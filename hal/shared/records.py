"""Bundles that are written and read a record at a time.

Such a bundle's tree is a list of (kind, content) tuples, so `attach` opens it too.
"""

import operator
import os
import weakref
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from hal._checks import check_name
from hal._locks import RLock
from hal._native.terms import ARRAY, LIST, MAX_DEPTH, MAX_ITEMS, TUPLE, VALUE, Node, check_metadata
from hal.errors import ClosedError, HalError
from hal.plugin.discovery import host_hooks
from hal.shared.bundles import Bundle, attach, review_resident
from hal.shared.format import HEADER_BYTES, Frame, array_parts
from hal.tree.arrays import Array, Shape
from hal.tree.flatten import Flat, refusing
from hal.tree.layout import Layout, Spec, spec_of
from hal.tree.outline import Outline
from hal.tree.packed import Plan
from hal.tree.values import encode_values

_METADATA, _ARRAY, _DICT = "metadata", "array", "dict"
_NOUNS = {_METADATA: "metadata", _ARRAY: "an array", _DICT: "a dict of arrays"}
#: A record's tuple, its kind and its content.
_FRAME_ITEMS = 3
_Stored = refusing()


class _Extent(NamedTuple):
    """What the records so far take of a tree's limits, so that `flush` is not the first to say."""

    items: int
    description_bytes: int
    value_bytes: int

    def plus(self, *amounts: int) -> "_Extent":
        total = _Extent(*map(operator.add, self, amounts))
        check_metadata("The records", max(total.description_bytes, total.value_bytes))
        if total.items > MAX_ITEMS:
            raise ValueError(
                f"This record takes the bundle past its limit of {MAX_ITEMS:,} leaves and "
                "containers. Flush it, and start another."
            )
        return total


class BundleWriter:
    """Builds a bundle record by record. Each is copied in at once. Thread-safe.

    Nobody sees the bundle before `flush`. Closing the writer then lets go of it, as
    `Bundle.close` does; closing or dropping it earlier discards what was written.
    """

    def __init__(self, name: str, *, replace: bool = False, persist: bool = False) -> None:
        check_name("bundle", name)
        self._name, self._persist, self._hooks = name, persist, host_hooks()
        self._draft: object = self._hooks.hal_create(name, HEADER_BYTES, replace)
        self._discard = weakref.finalize(self, self._hooks.hal_release, self._draft)
        self._lock, self._pid = RLock(), os.getpid()
        self._bundle: Bundle | None = None
        #: Each record's node, its encoded values, and its array leaves' indices among the specs.
        self._records: list[tuple[Node, bytes, list[int]]] = []
        self._specs: list[Spec] = []
        self._end = HEADER_BYTES
        self._used = _Extent(0, 0, 0)
        self._reserved = weakref.WeakValueDictionary[int, Array]()

    def write_metadata(self, tree: Any) -> None:
        """Add any tree."""
        self._write(_METADATA, tree)

    def write_array(self, array: Any) -> None:
        """Add an array, or None."""
        self._write(_ARRAY, array)

    def write_dict(self, arrays: Mapping[Any, Any] | None) -> None:
        """Add a dict of arrays, or None."""
        self._write(_DICT, arrays)

    def reserve_array(self, shape: int | Shape, dtype: Any) -> Array:
        """Add an array of zeros, and return it to be filled in place before `flush`."""
        return self._reserve(_ARRAY, _stand_in(shape, dtype))[0]

    def reserve_dict(self, specs: Mapping[Any, tuple[int | Shape, Any]]) -> dict[Any, Array]:
        """Like `reserve_array` for a dict of arrays, given the shape and the dtype of each."""
        if not isinstance(specs, Mapping) or not all(
            isinstance(s, tuple | list) and len(s) == 2 for s in specs.values()
        ):
            raise TypeError("reserve_dict takes a dict whose values are (shape, dtype) pairs.")
        stand_ins = {key: _stand_in(*spec) for key, spec in specs.items()}
        return dict(zip(specs, self._reserve(_DICT, stand_ins)))

    def flush(self) -> Bundle:
        """Give the bundle its name. It never changes again, even through a reserved array."""
        with self._lock:
            self._check_open()
            try:
                nbytes = self._finish_draft()
                self._hooks.hal_commit(self._draft, self._persist)
            except HalError:
                self._hooks.hal_extend(self._draft, self._end)  # so that more may be added
                raise
            self._discard.detach()
            for array in list(self._reserved.values()):
                array.flags.writeable = False
            self._bundle = Bundle(self._name, nbytes, self._draft)
            review_resident()
            return self._bundle

    def close(self) -> None:
        self._discard()
        if self._bundle is not None:
            self._bundle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        is_forgotten = kind is None and self._discard.alive and bool(self._records)
        self.close()
        if is_forgotten:
            raise RuntimeError(
                f"Bundle {self._name!r} was never flushed, so nobody could read it. Call flush() "
                "inside the `with` block, or close() to discard it."
            )

    def __repr__(self) -> str:
        state = "open" if self._discard.alive else "flushed" if self._bundle else "closed"
        return f"<hal.BundleWriter {self._name!r}, {len(self._records)} records, {state}>"

    def _finish_draft(self) -> int:
        whole = Flat([], "tree")
        whole.node = LIST, None, tuple(node for node, _, _ in self._records)
        ties = tuple(index for _, _, indices in self._records for index in indices)
        whole.ties = ties if len(ties) > len(self._specs) else None
        frame = Frame.of(whole, self._specs, b"".join(values for _, values, _ in self._records))
        self._hooks.hal_extend(self._draft, frame.nbytes)
        frame.write(self._hooks, self._draft)
        return frame.nbytes

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise ClosedError("A forked child may fill reserved arrays, but cannot use the writer.")
        if not self._discard.alive:
            state = "flushed, and never changes" if self._bundle else "closed"
            raise ClosedError(f"Bundle {self._name!r} has been {state}. Start another writer.")

    def _write(self, kind: str, content: Any) -> None:
        with self._lock:
            flat, layout, values, used = self._prepare(kind, content)
            try:
                for offset, pieces in array_parts(layout, flat, self._end):
                    self._hooks.hal_write(self._draft, offset, pieces)
            except BaseException:
                self._hooks.hal_extend(self._draft, self._end)
                raise
            self._add(flat, layout, values, used)

    def _reserve(self, kind: str, stand_ins: Any) -> list[Array]:
        with self._lock:
            flat, layout, values, used = self._prepare(kind, stand_ins)
            room: Array = np.empty(0, np.uint8)
            if layout.nbytes:
                room = self._hooks.hal_map(self._draft, self._end, layout.nbytes)
            arrays = layout.views(room)
            self._reserved.update({id(array): array for array in arrays})
            self._add(flat, layout, values, used)
            return [arrays[index] for index in flat.leaf_indices()]

    def _prepare(self, kind: str, content: Any) -> tuple[Flat, Layout, bytes, _Extent]:
        self._check_open()
        flat = _Stored(content, kind)
        node = flat.node
        is_flat_dict = isinstance(content, Mapping) and set(node[2]) <= {ARRAY}
        if not (
            kind == _METADATA
            or content is None
            or (node == ARRAY if kind == _ARRAY else is_flat_dict)
        ):
            if kind == _DICT and isinstance(content, Mapping):
                key = next(key for key, child in zip(node[1], node[2]) if child != ARRAY)
                raise TypeError(
                    f"dict[{key!r}] is not an array. Leave it out, or use write_metadata()."
                )
            raise TypeError(
                f"This record takes {_NOUNS[kind]} or None, which this {type(content).__name__} "
                "is not. For any other tree, use write_metadata()."
            )
        if _depth(node) > MAX_DEPTH - 2:  # the list of records, and this one's tuple
            raise ValueError(f"A record may nest {MAX_DEPTH - 2} deep, and this one nests deeper.")
        flat.settle_tensors()
        plan = Plan(flat, map(spec_of, flat.arrays))
        values = encode_values([kind, *flat.values])
        used = self._used.plus(flat.items + _FRAME_ITEMS, len(plan.description), len(values))
        self._hooks.hal_extend(self._draft, self._end + plan.layout.nbytes)
        return flat, plan.layout, values, used

    def _add(self, flat: Flat, layout: Layout, values: bytes, used: _Extent) -> None:
        self._used = used
        node = TUPLE, None, VALUE + flat.node if isinstance(flat.node, str) else (VALUE, flat.node)
        indices = [len(self._specs) + index for index in flat.leaf_indices()]
        self._records.append((node, values, indices))
        self._specs += map(spec_of, flat.arrays)
        self._end += layout.nbytes


class BundleReader:
    """Reads a `BundleWriter`'s records in order, with no copy. The arguments are `attach`'s."""

    def __init__(
        self,
        name: str,
        *,
        timeout: float | None = 0,
        framework: Literal["numpy", "torch"] = "numpy",
        allow_pickle: bool = False,
    ) -> None:
        tree = attach(name, timeout=timeout, framework=framework, allow_pickle=allow_pickle)
        if type(tree) is not list or not all(map(_is_record, tree)):
            raise ValueError(f"Bundle {name!r} was not written in records. Use hal.attach().")
        self._name, self._position = name, 0
        self._records: list[tuple[str, Any]] | None = tree

    @property
    def next_kind(self) -> str | None:
        """One of "metadata", "array" and "dict", or None at the end."""
        records = self._open_records()
        return records[self._position][0] if self._position < len(records) else None

    def read_metadata(self) -> Any:
        return self._read(_METADATA)

    def read_array(self) -> Any:
        """Return an array, or None if that is what was written."""
        return self._read(_ARRAY)

    def read_dict(self) -> Any:
        """Return a dict of arrays, or None if that is what was written."""
        return self._read(_DICT)

    def rewind(self) -> None:
        self._position = 0

    def close(self) -> None:
        """Let go of the records. The arrays that have been read stay valid."""
        self._records = None

    def __len__(self) -> int:
        return len(self._open_records())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._records is None else f"at {self._position} of {len(self)} records"
        return f"<hal.BundleReader {self._name!r}, {state}>"

    def _open_records(self) -> list[tuple[str, Any]]:
        if self._records is None:
            raise ClosedError(f"The reader of bundle {self._name!r} has been closed.")
        return self._records

    def _read(self, kind: str) -> Any:
        if (found := self.next_kind) is None:
            raise EOFError(
                f"Bundle {self._name!r} has {len(self)} records, and all have been read. "
                "Call rewind() to start again."
            )
        if found != kind:
            raise TypeError(
                f"Record {self._position} of bundle {self._name!r} is {_NOUNS[found]}, not "
                f"{_NOUNS[kind]}. Use read_{found}()."
            )
        content = self._open_records()[self._position][1]
        self._position += 1
        return _fresh(content)


def _fresh(content: Any) -> Any:
    """New containers over the same arrays, so that changing one does not outlast `rewind`."""
    flat = Flat(content, "record")
    return Outline(flat.node, flat.ties, flat.torch).build(flat.arrays, flat.values)


def _depth(node: Node) -> int:
    return 0 if isinstance(node, str) else 1 + max(map(_depth, node[2]), default=0)


def _is_record(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and type(item[0]) is str and item[0] in _NOUNS


def _stand_in(shape: int | Shape, dtype: Any) -> Array:
    return np.broadcast_to(np.empty((), dtype), shape)
