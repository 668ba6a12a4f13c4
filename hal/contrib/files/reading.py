"""Telling what a file is, by its first bytes, and reading its headers."""

import codecs
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from hal.contrib.files import gguf, npy, npz, pytorch, safetensors, shards
from hal.contrib.files.stored import Contents, open_regular, size_of, truncated
from hal.errors import CorruptDataError

_START_BYTES = 32
_SHORTEST_FILE_BYTES = 10
_CONVERT = "Convert it to safetensors."
#: What is often found in place of weights: how it starts, what it is, and the way out.
_FOREIGN = (
    ((b"version https://git-lfs",), "a Git LFS pointer", "Fetch the data with `git lfs pull`."),
    ((b"<!doctype", b"<html", b"<?xml"), "a web page", "Download the file itself."),
    ((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"), "a pickle, which is never loaded", _CONVERT),
    ((b"lmgg", b"fmgg", b"tjgg"), "a GGML file", "Convert it to GGUF."),
    ((b"\x89hdf",), "an HDF5 file", _CONVERT),
    ((b"\x1f\x8b",), "a gzip archive", "Unpack it first."),
)


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    """Check every header of a file or a sharded model. Its arrays can be read inside the block."""
    # Shards stay open, so that the bytes come from the very files whose headers were checked.
    with ExitStack() as files:

        def keep_open(path: Path) -> IO[bytes]:
            return files.enter_context(open_regular(path))

        def read_shard(shard: Path) -> Contents:
            kind = _format_of(file := keep_open(shard), shard)
            if kind not in ("safetensors", "torch", "legacy torch"):
                raise CorruptDataError(
                    f"The shard {shard} is not a safetensors file or a PyTorch checkpoint. "
                    f"{_CONVERT}"
                )
            return _read(file, kind, str(shard))

        match kind := _format_of(file := keep_open(path), path):
            case "index":
                yield shards.read(path, read_shard)
            case "gguf":
                yield gguf.read(file, path, keep_open)
            case _:
                yield _read(file, kind, str(path))


def _read(file: IO[bytes], kind: str, subject: str) -> Contents:
    match kind:
        case "npy":
            return Contents(npy.read(file, size_of(file), subject), {})
        case "npz":
            return Contents(npz.read(file, subject), {})
        case "torch":
            return pytorch.read(file, npz.open_archive(file, subject), subject)
        case "legacy torch":
            return pytorch.read(file, None, subject)
    return safetensors.read(file, subject)


def _format_of(file: IO[bytes], path: Path) -> str:
    start, suffix = file.read(_START_BYTES), path.suffix.lower()
    file.seek(0)
    if start.startswith(npy.MAGIC):
        return "npy"
    if start.startswith(gguf.MAGIC):
        return "gguf"
    if start[8:9] == b"{" and (suffix == ".safetensors" or not any(start[4:8])):
        return "safetensors"
    if start.startswith(npz.MAGICS):
        return "torch" if pytorch.is_checkpoint(npz.open_archive(file, str(path))) else "npz"
    if pytorch.is_legacy(start):
        return "legacy torch"
    if len(start) < _SHORTEST_FILE_BYTES and suffix != ".json":
        raise truncated(str(path), f"it has only {len(start)} bytes")
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for magics, noun, remedy in _FOREIGN:
        if text.startswith(magics):
            raise CorruptDataError(f"{path} is {noun}. {remedy}")
    if suffix == ".json" or (text.startswith(b"{") and b"\0" not in text):
        return "index"
    raise CorruptDataError(
        f"{path} is not a safetensors, PyTorch, GGUF, .npz or .npy file: it starts with "
        f"{start[:12]!r}. {_CONVERT}"
    )
