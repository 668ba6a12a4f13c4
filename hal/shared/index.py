"""A large bundle's index, by which one array is found without reading the rest.

It is only a short cut. For whatever it lacks or gets wrong, the outline has the answer.
"""

import struct
from collections.abc import Iterable, Sequence
from zlib import crc32

import numpy as np

from hal.plugin import Bytes
from hal.tree.arrays import Array
from hal.tree.flatten import Flat
from hal.tree.layout import Layout, decode_spec, encode_spec
from hal.tree.nodes import ARRAY, VALUE, Node
from hal.tree.packed import MALFORMED
from hal.tree.text import from_json, to_json

#: With fewer array leaves, reading them all is as quick.
_FEWEST_LEAVES = 1024
_MOST_TEXT_BYTES = 1 << 28
#: Between the steps of a path, and before one that is a number.
_SLASH, _NUMBER = "\0", "\1"
_COUNT = struct.Struct("<Q")
_ROW = np.dtype(
    [("offset", "<u8"), ("path", "<u4", 2), ("spec", "<u4", 2), ("check", "<u4"), ("zero", "<u4")]
)


def encode_index(flat: Flat, layout: Layout) -> bytes:
    """Empty if the tree is small, or has keys that a path cannot spell."""
    if (layout.count if flat.ties is None else len(flat.ties)) < _FEWEST_LEAVES:
        return b""
    try:
        paths = list(map(str.encode, _Paths(flat.node).found))
    except ValueError:
        return b""
    numbers = {spec: n for n, spec in enumerate(dict.fromkeys(run[0] for run in layout.runs))}
    texts = [*paths, *(to_json(encode_spec(spec)) for spec in numbers)]
    hashes = np.fromiter(map(crc32, texts), "<u4", len(texts))
    bounds = np.cumsum([0, *map(len, texts)])
    if bounds[-1] > 4 * _MOST_TEXT_BYTES:
        return b""
    ranges, count = np.stack([bounds[:-1], bounds[1:]], axis=1), len(paths)
    which = slice(None) if flat.ties is None else list(flat.ties)
    picks, counts = zip(*[(numbers[run[0]], run[1]) for run in layout.runs])
    specs = count + np.repeat(picks, counts)[which]
    rows = np.zeros(count, _ROW)
    rows["offset"] = offsets = np.array(layout.offsets(), "<u8")[which]
    rows["path"], rows["spec"] = ranges[:count], ranges[specs]
    rows["check"] = hashes[specs] ^ offsets ^ offsets >> 32
    return b"".join([_COUNT.pack(count), hashes[:count].tobytes(), rows.tobytes(), *texts])


def look_up(index: Bytes, arrays: Bytes, path: Sequence[str | int]) -> Array | None:
    try:
        wanted = _SLASH.join(_steps(path)).encode()
        (count,) = _COUNT.unpack_from(index.data)
        hashes = np.frombuffer(index, "<u4", count, _COUNT.size)
        rows = np.frombuffer(index, _ROW, count, _COUNT.size + hashes.nbytes)
        text = index[_COUNT.size + hashes.nbytes + rows.nbytes :].data
        for offset, own, spec, check, _ in rows[hashes == crc32(wanted)].tolist():
            code = text[spec[0] : spec[1]].tobytes()
            is_sound = check == (crc32(code) ^ offset ^ offset >> 32) & 0xFFFFFFFF
            if is_sound and text[own[0] : own[1]] == wanted:
                layout = Layout([(decode_spec(from_json(code)), 1)])
                if offset + layout.nbytes <= len(arrays):
                    return layout.views(arrays[offset:])[0]
    except MALFORMED:
        pass
    return None


class _Paths:
    """The path of each array leaf, in order."""

    def __init__(self, root: Node) -> None:
        self.found: list[str] = []
        self._room = _MOST_TEXT_BYTES
        self._add(root, "")

    def _add(self, node: Node, prefix: str) -> None:
        _, keys, children = node  # type: ignore[str-unpack]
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
