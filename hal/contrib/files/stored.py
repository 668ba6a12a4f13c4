"""What the formats share: an array that lies in a file, and checks of what a header says of it."""

import math
import os
import reprlib
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from hal.errors import CorruptDataError
from hal.tree.arrays import Array, Shape
from hal.tree.copying import pieces
from hal.tree.layout import is_shape

#: The most of an array that is in this process's own memory at a time.
PIECE_BYTES = 1 << 20

#: Is told of each piece as it is done: its size, and the size of them all.
Progress: TypeAlias = Callable[[int, int], None]
#: Writes an array's bytes to a file.
Emit: TypeAlias = Callable[[IO[bytes], Array], None]
#: Writes a whole file, whose contents have been checked.
Writer: TypeAlias = Callable[[IO[bytes], Emit], None]


class Stored(NamedTuple):
    """An array whose header has been checked, and whose bytes are yet to be read."""

    #: What a message calls its file.
    subject: str
    dtype: np.dtype[Any]
    shape: Shape
    #: Gives a file that is at the array's first byte.
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    is_fortran: bool = False

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class Contents(NamedTuple):
    arrays: Stored | dict[str, Stored]
    metadata: dict[str, str]


def open_regular(path: Path) -> IO[bytes]:
    """Files are read and not mapped, since a mapped file that is cut short gives SIGBUS."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path} is not a regular file. Save the data in one, and name that.")
    return path.open("rb")


def size_of(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


@contextmanager
def positioned(file: IO[bytes], offset: int) -> Iterator[IO[bytes]]:
    file.seek(offset)
    yield file


def read_exactly(file: IO[bytes], nbytes: int, subject: str) -> bytes:
    if len(data := file.read(nbytes)) < nbytes:
        raise truncated(subject, f"it ends at byte {file.tell():,}, and more should follow")
    return data


def byte_pieces(array: Array) -> Iterator[Array]:
    """Cut a C-contiguous array into flat runs of bytes."""
    return pieces(np.ndarray(array.nbytes, np.uint8, array), PIECE_BYTES)


def checked_shape(shape: Any, dtype: np.dtype[Any], subject: str) -> Shape:
    if not is_shape(shape, dtype):
        raise damaged(subject, f"no array has the shape {reprlib.repr(shape)}")
    return tuple(shape)


def check_size(subject: str, expected: int, found: int) -> None:
    reason = f"its header says {expected:,} bytes, and it has {found:,}"
    if expected > found:
        raise truncated(subject, reason)
    if expected < found:
        raise _faulty(subject, "too long", reason)


def truncated(subject: str, reason: str) -> CorruptDataError:
    return _faulty(subject, "truncated", reason)


def damaged(subject: str, reason: str) -> CorruptDataError:
    return _faulty(subject, "damaged", reason)


def _faulty(subject: str, fault: str, reason: str) -> CorruptDataError:
    return CorruptDataError(f"{subject} is {fault}: {reason}. Download or write it again.")
