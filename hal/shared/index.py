"""A large bundle's index, by which one array is found without reading the rest.

It is only a short cut. For whatever it lacks or gets wrong, the outline has the answer.
"""

import contextlib
import struct
from collections.abc import Iterable, Sequence, Sized
from zlib import crc32

import numpy as np

from hal._native.terms import ARRAY, VALUE, Node
from hal.plugin import Bytes
from hal.tree.arrays import Array
from hal.tree.flatten import Flat
from hal.tree.kinds import StandIn
from hal.tree.layout import Layout, Spec, decode_spec, encode_spec
from hal.tree.packed import MALFORMED
from hal.tree.text import from_json, to_json

#: With fewer array leaves, reading them all is as quick.
_FEWEST_LEAVES = 1024
_MOST_TEXT_BYTES = 1 << 28
#: Between the steps of a path, and before one that is a number.
_SLASH, _NUMBER = "\0", "\1"
_COUNT = struct.Struct("<Q")
_FIELDS = "path", "path_size", "spec", "spec_size", "check"
_ROW = np.dtype([("offset", "<u8"), *((name, "<u4") for name in _FIELDS)])


def encode_index(flat: Flat, layout: Layout) -> bytes:
    """Empty if the tree is small, or has keys that a path cannot spell."""
    if (layout.count if flat.ties is None else len(flat.ties)) < _FEWEST_LEAVES:
        return b""
    numbers: dict[Spec, int] = {}
    runs = [(numbers.setdefault(run[0], len(numbers)), run[1], run[4]) for run in layout.runs]
    try:
        texts = _Paths(flat.node).found
        count = len(texts)
        texts += (to_json(encode_spec(spec)).decode() for spec in numbers)
        text = "".join(texts).encode()
    except ValueError:
        return b""
    if len(text) > 4 * _MOST_TEXT_BYTES:
        return b""
    hashes = np.fromiter(map(crc32, map(str.encode, texts)), "<u4", len(texts))
    measured: Iterable[Sized] = texts if text.isascii() else map(str.encode, texts)
    lengths = np.fromiter(map(len, measured), "<u4", len(texts))
    starts = np.cumsum(lengths) - lengths
    picks, counts, steps = np.array(runs).T
    which = slice(None) if flat.ties is None else list(flat.ties)
    specs, sizes = count + picks.repeat(counts)[which], steps.repeat(counts)
    offsets = (np.cumsum(sizes) - sizes)[which]
    rows = np.zeros(count, _ROW)
    rows["offset"], rows["check"] = offsets, hashes[specs] ^ offsets ^ offsets >> 32
    rows["path"], rows["path_size"] = starts[:count], lengths[:count]
    rows["spec"], rows["spec_size"] = starts[specs], lengths[specs]
    return b"".join([_COUNT.pack(count), hashes[:count].data, rows.data, text])


def look_up(index: Bytes, arrays: Bytes, path: Sequence[str | int]) -> Array | None:
    with contextlib.suppress(*MALFORMED):
        wanted = _SLASH.join(_steps(path)).encode()
        (count,) = _COUNT.unpack_from(index.data)
        hashes = np.frombuffer(index, "<u4", count, _COUNT.size)
        rows = np.frombuffer(index, _ROW, count, _COUNT.size + hashes.nbytes)
        text = index[_COUNT.size + hashes.nbytes + rows.nbytes :].data
        for offset, at, size, spec, spec_size, check in rows[hashes == crc32(wanted)].tolist():
            code = text[spec : spec + spec_size].tobytes()
            is_sound = check == (crc32(code) ^ offset ^ offset >> 32) & 0xFFFFFFFF
            if is_sound and text[at : at + size] == wanted:
                layout = Layout([(decode_spec(from_json(code)), 1)])
                if offset + layout.nbytes <= len(arrays):
                    return layout.views(arrays[offset:])[0]
    return None


class _Paths:
    """The path of each array leaf, in order."""

    def __init__(self, root: Node) -> None:
        self.found: list[str] = []
        self._room = _MOST_TEXT_BYTES
        self._add(root, "")

    def _add(self, node: Node, prefix: str) -> None:
        kind, keys, children = node  # type: ignore[str-unpack]
        if isinstance(kind, type) and issubclass(kind, StandIn):
            raise ValueError("no path leads to its leaves")
        self._room -= len(prefix) * len(children)
        if self._room < 0:
            raise ValueError("the paths are too long")
        steps = _steps(range(len(children)) if keys is None else keys)
        if type(children) is str and VALUE not in children:
            self.found += map(prefix.__add__, steps) if prefix else steps
            return
        for step, child in zip(steps, children):
            if child == ARRAY:
                self.found.append(prefix + step)
            elif child != VALUE:
                self._add(child, prefix + step + _SLASH)


def _steps(keys: Sequence[str | int]) -> Iterable[str]:
    try:
        steps: Sequence[str] = keys  # type: ignore[assignment]
        words = "".join(steps)
    except TypeError:  # some are numbers
        steps = [key if isinstance(key, str) else f"{_NUMBER}{key}" for key in keys]
        words = "".join(key for key in keys if isinstance(key, str))
    if _SLASH in words or _NUMBER in words:
        raise ValueError("a key has a character that paths reserve")
    return steps
