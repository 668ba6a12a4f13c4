"""From a file into a bundle."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hal._checks import check_name
from hal.contrib.files.reading import opened
from hal.contrib.files.safetensors import METADATA
from hal.contrib.files.stored import PIECE_BYTES, Progress, Stored, read_exactly
from hal.plugin.discovery import host_hooks
from hal.shared.format import HEADER_BYTES, Frame
from hal.tree.copying import pieces
from hal.tree.flatten import Flat
from hal.tree.layout import spec_of
from hal.tree.values import encode_values


class Published(NamedTuple):
    arrays: int
    nbytes: int
    #: The file's, whether or not it was kept.
    metadata: dict[str, str]


def publish_file(
    path: Path, name: str, *, replace: bool, keep_metadata: bool, progress: Progress
) -> Published:
    """Make a bundle that persists, of a .npy file's array or of a dict of another file's arrays."""
    check_name("bundle", name)
    with opened(path) as (found, metadata):
        # The stand-ins give the tree its structure, and the headers give it the rest.
        if isinstance(found, Stored):
            arrays, flat = [found], Flat(np.empty(1), "tree")
        else:
            extra = {METADATA: metadata} if keep_metadata and metadata else {}
            stand_ins = {key: np.empty(1) for key in found}
            arrays, flat = list(found.values()), Flat(stand_ins | extra, "tree")
        frame = Frame(flat, map(spec_of, arrays), encode_values(flat.values))
        nbytes, total = frame.nbytes, sum(stored.nbytes for stored in arrays)
        hooks = host_hooks()
        draft = hooks.hal_create(name, nbytes, replace)
        try:
            for stored, offset in zip(arrays, frame.layout.offsets()):
                copy = _transpose if stored.is_fortran and stored.nbytes else _copy
                for done in copy(stored, draft, HEADER_BYTES + offset):
                    progress(done, total)
            frame.write(hooks, draft)
            hooks.hal_commit(draft, True)
        finally:
            hooks.hal_release(draft)
    return Published(len(arrays), nbytes, metadata)


def _copy(stored: Stored, draft: object, offset: int) -> Iterator[int]:
    nbytes = stored.nbytes
    with stored.open() as file:
        for start in range(0, nbytes, PIECE_BYTES):
            data = read_exactly(file, min(PIECE_BYTES, nbytes - start), stored.subject)
            host_hooks().hal_write(draft, offset + start, [np.frombuffer(data, np.uint8)])
            yield len(data)


def _transpose(stored: Stored, draft: object, offset: int) -> Iterator[int]:
    """A bundle is in C order, so each piece is scattered over the array where it will lie."""
    items = np.dtype((np.void, stored.dtype.itemsize))
    target = np.ndarray(stored.shape, items, host_hooks().hal_map(draft, offset, stored.nbytes))
    with stored.open() as file:
        for piece in pieces(target.T, PIECE_BYTES):
            data = read_exactly(file, piece.nbytes, stored.subject)
            piece[...] = np.ndarray(piece.shape, items, data)
            yield len(data)
