"""Telling what a file is, by its first bytes, and reading its headers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from hal.contrib.files import npy, npz, safetensors, shards
from hal.contrib.files.stored import Contents, open_regular, size_of, truncated
from hal.errors import CorruptDataError, NotFoundError

_START_BYTES = 32
_SHORTEST_FILE_BYTES = 10
_CONVERT = "Convert it to safetensors."
#: What is often found in place of weights: how it starts, what it is, and the way out.
_FOREIGN = (
    ((b"version https://git-lfs",), "a Git LFS pointer", "Fetch the data with `git lfs pull`."),
    ((b"<!doctype", b"<html", b"<?xml"), "a web page", "Download the file itself."),
    ((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"), "a pickle, which is never loaded", _CONVERT),
    ((b"gguf",), "a GGUF file", _CONVERT),
    ((b"\x89hdf",), "an HDF5 file", _CONVERT),
    ((b"\x1f\x8b",), "a gzip archive", "Unpack it first."),
)


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    """Check every header of a file or a sharded model. Its arrays can be read inside the block."""
    if not path.exists():
        raise NotFoundError(f"There is no file {path}.")
    if path.is_dir():
        path = shards.model_in(path)
    # Shards stay open, so that the bytes come from the very files whose headers were checked.
    with ExitStack() as files:

        def read_shard(shard: Path) -> Contents:
            file = files.enter_context(open_regular(shard))
            if _format_of(file, shard) != "safetensors":
                raise CorruptDataError(f"The shard {shard} is not a safetensors file. {_CONVERT}")
            return safetensors.read(file, str(shard))

        if path.suffix == ".json":
            yield shards.read(path, read_shard)
        else:
            yield _read(files.enter_context(open_regular(path)), path)


def _read(file: IO[bytes], path: Path) -> Contents:
    match _format_of(file, path):
        case "npy":
            return Contents(npy.read(file, size_of(file), str(path)), {})
        case "npz":
            return Contents(npz.read(file, str(path)), {})
    return safetensors.read(file, str(path))


def _format_of(file: IO[bytes], path: Path) -> str:
    start = file.read(_START_BYTES)
    file.seek(0)
    if start.startswith(npy.MAGIC):
        return "npy"
    if start[8:9] == b"{" and (path.suffix == ".safetensors" or not any(start[4:8])):
        return "safetensors"
    if start.startswith(npz.MAGICS):
        return "npz"
    if len(start) < _SHORTEST_FILE_BYTES:
        raise truncated(str(path), f"it has only {len(start)} bytes")
    for magics, noun, remedy in _FOREIGN:
        if start.lstrip().lower().startswith(magics):
            raise CorruptDataError(f"{path} is {noun}. {remedy}")
    raise CorruptDataError(
        f"{path} is not a safetensors, .npz or .npy file: it starts with {start[:12]!r}. {_CONVERT}"
    )
