"""From a bundle into a file."""

import errno
import os
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hal.contrib.files import npy, npz, safetensors
from hal.contrib.files.leaves import Leaf, leaves_of
from hal.contrib.files.permissions import create_in_place_of
from hal.contrib.files.safetensors import METADATA
from hal.contrib.files.stored import Progress, Writer, byte_pieces
from hal.errors import AlreadyExistsError
from hal.shared.bundles import attach
from hal.tree.arrays import Array
from hal.tree.records import NeedsCodeError

_WRITERS: dict[str, Callable[[dict[str, Array], dict[str, str] | None], Writer]] = {
    ".safetensors": safetensors.writer,
    ".npz": lambda arrays, _: npz.writer(arrays),
    ".npy": lambda arrays, _: npy.writer(arrays),
}


class Saved(NamedTuple):
    arrays: int
    nbytes: int
    #: Was the tree other than a dict of arrays by name, so that names had to be made?
    is_flattened: bool
    #: The paths of the leaves that are not arrays.
    left_out: list[str]


def save_bundle(
    name: str, path: Path, *, replace: bool, arrays_only: bool, progress: Progress
) -> Saved:
    """Write a bundle in the format that `path`'s suffix names. It appears whole or not at all."""
    if (suffix := path.suffix.lower()) not in _WRITERS:
        raise ValueError(f"{path} names no format. End it with one of {', '.join(_WRITERS)}.")
    if not replace and os.path.lexists(path):
        raise _taken(path)
    try:
        tree, metadata = attach(name), None
    except NeedsCodeError:
        raise ValueError(
            f"Bundle {name!r} holds objects, which these files cannot. Attach it in a program, and "
            "save its arrays from there."
        ) from None
    has_room = suffix == ".safetensors" and isinstance(tree, dict)
    if has_room and safetensors.is_metadata(tree.get(METADATA)):
        metadata = tree.pop(METADATA)
    leaves = leaves_of(tree)
    kept = [leaf for leaf in leaves if isinstance(leaf.value, np.ndarray)]
    others = [leaf for leaf in leaves if not isinstance(leaf.value, np.ndarray)]
    if others and not arrays_only:
        raise ValueError(
            f"A {suffix} file holds only arrays, but {others[0].path} of bundle {name!r} is "
            f"{reprlib.repr(others[0].value)}. Pass --arrays-only to leave such leaves out."
        )
    arrays = _by_name(kept, name)
    write = _WRITERS[suffix](arrays, metadata)
    total = sum(array.nbytes for array in arrays.values())

    def emit(file: IO[bytes], array: Array) -> None:
        for piece in byte_pieces(array):
            file.write(piece.data)
            progress(piece.nbytes, total)

    with _whole_or_absent(path, replace) as file:
        write(file, emit)
        nbytes = file.tell()
    is_flattened = suffix != ".npy" and any(leaf.keys not in ((), (leaf.name,)) for leaf in kept)
    return Saved(len(arrays), nbytes, is_flattened, [leaf.path for leaf in others])


def _by_name(leaves: list[Leaf], bundle: str) -> dict[str, Array]:
    named: dict[str, Leaf] = {}
    for leaf in leaves:
        name = leaf.name if leaf.keys else bundle
        if (first := named.setdefault(name, leaf)) is not leaf:
            raise ValueError(
                f"{first.path} and {leaf.path} of bundle {bundle!r} would both be saved as "
                f"{name!r}. Publish it with other keys."
            )
        if name.encode(errors="replace").decode() != name:
            raise ValueError(f"{leaf.path} has a key that is not valid Unicode. Rename it.")
    return {name: leaf.value for name, leaf in named.items()}


@contextmanager
def _whole_or_absent(path: Path, replace: bool) -> Iterator[IO[bytes]]:
    temporary = path.with_name(f".hal-{os.urandom(8).hex()}.tmp")
    try:
        try:
            with create_in_place_of(path, temporary) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name without the data
            if replace or not _link(temporary, path):
                temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot be written: {error.strerror}", str(path)) from error


def _link(source: Path, path: Path) -> bool:
    """Unlike a rename, this never takes a name that is in use. False if there are no links here."""
    try:
        os.link(source, path)
    except OSError as error:
        if os.path.lexists(path):
            raise _taken(path) from None
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        return False
    return True


def _taken(path: Path) -> AlreadyExistsError:
    return AlreadyExistsError(f"{path} exists already. Pass --replace, or name another file.")
