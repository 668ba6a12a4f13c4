"""From what a user names to a file on this machine."""

import os
from pathlib import Path

from hal._checks import did_you_mean
from hal.contrib.files import hub
from hal.contrib.files.choosing import choose
from hal.errors import NotFoundError

_SUFFIXES = ".bin", ".ckpt", ".gguf", ".json", ".npy", ".npz", ".pt", ".pth", ".safetensors"


def locate(source: str | os.PathLike[str]) -> Path:
    """Return the file that `source` is, or that holds its model. It may be downloaded first."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"source must be a path or a repository's id, not a {type(source).__name__}. "
            "hal.publish takes a tree."
        )
    if not (text := os.fsdecode(source)):
        raise ValueError("The source is empty. Name a file, a folder or a repository.")
    path = Path(text if os.path.lexists(text) else os.path.expanduser(text))
    if path.is_dir():
        return path / choose(os.listdir(path), str(path))
    if path.exists():
        return path
    address = hub.parse(text) if isinstance(source, str) else None
    if address is not None and not _is_meant_as_a_path(text, address):
        return hub.fetch(address)
    raise NotFoundError(f"There is no file {path}. {_hint(path, address)}")


def _is_meant_as_a_path(text: str, address: hub.Address) -> bool:
    """A slip in a path must not fetch a stranger's model."""
    if text.startswith(hub.SCHEME):
        return False
    return os.path.lexists(text.partition("/")[0]) or address.repository.lower().endswith(_SUFFIXES)


def _hint(path: Path, address: hub.Address | None) -> str:
    if path.is_symlink():
        return f"It is a link to {path.readlink()}, which is missing."
    try:
        near = did_you_mean(path.name, os.listdir(path.parent))
    except OSError:
        near = ""
    if address is not None:
        return f"{near} For a repository on Hugging Face, write {hub.SCHEME}{address}.".lstrip()
    return near or "Name a file, a folder, or a repository on Hugging Face as OWNER/NAME."
