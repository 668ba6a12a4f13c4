"""What the formats share: an array that lies in a file, and checks of what a header says of it."""

import math
import os
import reprlib
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from hal._importing import import_late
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
#: Gives a file that is at an array's first byte.
Opener: TypeAlias = Callable[[], AbstractContextManager[IO[bytes]]]


class Stored:
    """An array whose header has been checked, and whose bytes are yet to be read.

    It is neither a tuple nor a dataclass, so that in a tree it is a leaf.
    """

    def __init__(
        self,
        subject: str,
        dtype: np.dtype[Any],
        shape: Shape,
        opener: Opener,
        is_fortran: bool = False,
    ) -> None:
        """`subject` is what a message calls its file."""
        self.subject, self.dtype, self.shape, self.opener = subject, dtype, shape, opener
        self.nbytes = dtype.itemsize * math.prod(shape)
        self._is_transposed = is_fortran and self.nbytes > 0 and sum(n > 1 for n in shape) > 1

    def pieces(self) -> Iterator[Array]:
        """Yield its bytes in C order."""
        return self._transposed() if self._is_transposed else self._as_they_lie()

    def _as_they_lie(self) -> Iterator[Array]:
        with self.opener() as file:
            for start in range(0, self.nbytes, PIECE_BYTES):
                data = read_exactly(file, min(PIECE_BYTES, self.nbytes - start), self.subject)
                yield np.frombuffer(data, np.uint8)

    def _transposed(self) -> Iterator[Array]:
        """Each row is spread over all of the data, which may be compressed, or be cut meanwhile."""
        data: Array
        if self.nbytes <= PIECE_BYTES:
            [data] = self._as_they_lie()
        else:
            with tempfile.TemporaryFile() as copy:
                copy.writelines(piece.data for piece in self._as_they_lie())
                copy.flush()
                data = np.memmap(copy, mode="r")
        items = np.dtype((np.void, self.dtype.itemsize))
        yield from byte_pieces(np.ndarray(self.shape, items, data, order="F"))


class Contents(NamedTuple):
    #: Its array leaves are `Stored`, or torch tensors.
    tree: Any
    metadata: dict[str, str]


def library(module: str, extra: str, fact: str) -> Any:
    """Import what an extra installs. `fact` says why it is wanted."""
    try:
        return import_late(module)
    except ImportError as error:
        raise ImportError(
            f"{fact}, which needs the package {module} ({error}). In a clone of plughal, run "
            f'pip install ".[{extra}]".'
        ) from None


def open_regular(path: Path) -> IO[bytes]:
    """Files are read and not mapped, since a mapped file that is cut short gives SIGBUS."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path} is not a regular file. Save the data in one, and name that.")
    return path.open("rb")


def path_of(file: IO[bytes]) -> str:
    """For a library that takes only a path: this very file, whatever has become of its name."""
    return f"/proc/self/fd/{file.fileno()}"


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
    """Yield an array's bytes in C order, in flat runs."""
    for piece in map(np.ascontiguousarray, pieces(array, PIECE_BYTES)):
        yield np.ndarray(piece.nbytes, np.uint8, piece)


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


def check_header_size(subject: str, length: int, size: int, limit: int, remedy: str) -> None:
    """Tell a header that is past a limit from one that a file of `size` bytes cannot have."""
    if length > max(limit, size):
        raise damaged(subject, f"its header claims to take {length:,} bytes")
    if length > limit:
        raise ValueError(
            f"{subject} has a header of {length:,} bytes, and the limit is {limit:,}. {remedy}"
        )


def truncated(subject: str, reason: str) -> CorruptDataError:
    return _faulty(subject, "truncated", reason)


def damaged(subject: str, reason: str) -> CorruptDataError:
    return _faulty(subject, "damaged", reason)


def _faulty(subject: str, fault: str, reason: str) -> CorruptDataError:
    return CorruptDataError(f"{subject} is {fault}: {reason}. Download or write it again.")
