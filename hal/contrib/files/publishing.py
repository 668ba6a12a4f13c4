"""From a file into a bundle."""

import functools
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hal._checks import check_name
from hal.contrib.files.locating import locate
from hal.contrib.files.reading import opened
from hal.contrib.files.safetensors import METADATA
from hal.contrib.files.source import Source, source_of
from hal.contrib.files.stored import Progress
from hal.plugin.discovery import host_hooks
from hal.shared.bundles import Bundle, publish_on, review_resident
from hal.shared.format import HEADER_BYTES, Frame
from hal.tree.values import encode_values

if TYPE_CHECKING:
    from hal.device.device import Device
    from hal.device.tensor import Tensor


class Published(NamedTuple):
    bundle: Bundle
    #: How many distinct arrays it has.
    arrays: int
    #: The file's, whether or not it was kept.
    metadata: dict[str, str]


def publish_file(
    name: str,
    source: str | os.PathLike[str],
    *,
    replace: bool = False,
    persist: bool = False,
    metadata: bool = False,
    device: "Device | None" = None,
) -> Bundle:
    """Copy a checkpoint into a bundle, a piece at a time. The bundle lives as one from `publish`.

    `source` is a safetensors, PyTorch, GGUF, .npz or .npy file, a sharded model's index, a model's
    folder or, if there is no such path, a repository on Hugging Face, as
    "OWNER/NAME[@REVISION][/FILE]". No code in a file is ever run. `metadata` keeps the file's own,
    as a dict of strings under the key "__metadata__". With `device`, the arrays go to its memory.
    """
    check_name("bundle", name)
    path = locate(source)
    return publish_path(
        name, path, replace=replace, persist=persist, metadata=metadata, device=device
    ).bundle


def publish_path(
    name: str,
    path: Path,
    *,
    replace: bool,
    persist: bool,
    metadata: bool,
    device: "Device | None" = None,
    progress: Progress = lambda done, total: None,
) -> Published:
    """Like `publish_file`, once the name has been checked and the file has been located."""
    with opened(path) as (tree, notes):
        source = source_of(tree | {METADATA: notes} if metadata and notes else tree, str(path))
        if device is None:
            bundle = _store(name, source, replace, persist, progress)
        else:
            fill = functools.partial(_upload, source, progress)
            bundle = publish_on(device, name, source.flat, source.specs, fill, replace, persist)
        return Published(bundle, len(source.specs), notes)


def _upload(source: Source, progress: Progress, tensors: "list[Tensor]") -> None:
    total = sum(tensor.nbytes for tensor in tensors)
    for tensor, (dtype, _), read in zip(tensors, source.specs, source.readers):
        items, done, rest = tensor.reshape(tensor.size), 0, np.empty(0, np.uint8)
        for piece in read() if tensor.nbytes else ():
            # As items, since a device has one byte order. A piece may end in the middle of one.
            data = np.concatenate([rest, piece]) if rest.size else piece
            count = data.size // dtype.itemsize
            items[done : done + count].write(np.ndarray(count, dtype, data))
            done, rest = done + count, data[count * dtype.itemsize :].copy()
            progress(piece.nbytes, total)


def _store(name: str, source: Source, replace: bool, persist: bool, progress: Progress) -> Bundle:
    frame = Frame.of(source.flat, source.specs, encode_values(source.flat.values))
    total = sum(dtype.itemsize * math.prod(shape) for dtype, shape in source.specs)
    hooks = host_hooks()
    draft = hooks.hal_create(name, frame.nbytes, replace)
    try:
        for read, offset in zip(source.readers, frame.layout.offsets()):
            for piece in read():
                hooks.hal_write(draft, HEADER_BYTES + offset, [piece])
                offset += piece.nbytes
                progress(piece.nbytes, total)
        frame.write(hooks, draft)
        hooks.hal_commit(draft, persist)
    except BaseException:
        hooks.hal_release(draft)
        raise
    review_resident()
    return Bundle(name, frame.nbytes, draft)
