"""NumPy's .npz: a zip archive of .npy files, stored or deflated."""

import errno
import functools
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import IO

from hal.contrib.files import npy
from hal.contrib.files.stored import Emit, Stored, Writer, damaged, size_of, truncated
from hal.errors import CorruptDataError
from hal.tree.arrays import Array

MAGICS = (b"PK\3\4", b"PK\5\6")
_SUFFIX = ".npy"
#: How far each method can expand. `zipfile` unpacks the others with no bound on memory.
_MOST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_MOST_NAME_BYTES = 0xFFFF - len(_SUFFIX)
_ENCRYPTED = 1
_BAD_ZIP = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, NotImplementedError, OverflowError, UnicodeError),
)


def open_archive(file: IO[bytes], subject: str) -> zipfile.ZipFile:
    with _explained(subject):
        if not zipfile.is_zipfile(file):
            raise truncated(subject, "it lacks the directory that ends a zip archive")
        return zipfile.ZipFile(file)


def read(file: IO[bytes], subject: str) -> dict[str, Stored]:
    archive = open_archive(file, subject)
    members = archive.infolist()
    _check_names([member.filename for member in members], subject)
    _check_places(members, size_of(file), subject)
    arrays = {}
    for member in members:
        label = f"{member.filename!r} in {subject}"
        with _opened(archive, member, label, 0) as stream:
            stored = npy.read(stream, member.file_size, label)
            stored.opener = functools.partial(_opened, archive, member, label, stream.tell())
        arrays[member.filename.removesuffix(_SUFFIX)] = stored
    return arrays


def _check_names(names: list[str], subject: str) -> None:
    seen = set()
    for name in names:
        if not name.endswith(_SUFFIX):
            raise CorruptDataError(
                f"{subject} is a zip archive, but not a .npz file: it holds {name!r}. "
                "Write it with numpy.savez."
            )
        if name in seen:
            raise damaged(subject, f"it holds {name!r} twice")
        seen.add(name)


def _check_places(members: list[zipfile.ZipInfo], size: int, subject: str) -> None:
    end = 0
    for member in sorted(members, key=attrgetter("header_offset")):
        name = member.filename
        if member.flag_bits & _ENCRYPTED or member.compress_type not in _MOST_GROWTH:
            raise CorruptDataError(
                f"{name!r} in {subject} is encrypted, or compressed as NumPy does not. "
                "Write it with numpy.savez or numpy.savez_compressed."
            )
        if member.header_offset < end or member.header_offset + member.compress_size > size:
            raise damaged(subject, f"{name!r} overlaps another array, or lies outside the file")
        if member.file_size > member.compress_size * _MOST_GROWTH[member.compress_type]:
            sizes = f"{member.file_size:,} bytes in {member.compress_size:,}"
            raise damaged(subject, f"{name!r} claims to hold {sizes}")
        end = member.header_offset + member.compress_size


@contextmanager
def _opened(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, subject: str, offset: int
) -> Iterator[IO[bytes]]:
    with _explained(subject), archive.open(member) as stream:
        stream.read(offset)  # seeking would turn off the checksum
        yield stream


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except _BAD_ZIP as error:
        raise damaged(subject, str(error).rstrip(".") or "its data ends early") from None
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise damaged(subject, "an offset lies outside the file") from None


def writer(arrays: dict[str, Array]) -> Writer:
    for name in arrays:
        if "\0" in name or len(name.encode()) > _MOST_NAME_BYTES:
            raise ValueError(f"No name in a .npz file can be {name[:80]!r}. Use .safetensors.")
        if name + _SUFFIX in arrays:
            raise ValueError(
                f"numpy.load would take {name + _SUFFIX!r} for {name!r}. Use .safetensors."
            )
    headers = {name: npy.header_of(name, array) for name, array in arrays.items()}

    def write(file: IO[bytes], emit: Emit) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(name + _SUFFIX, "w", force_zip64=True) as stream:
                    stream.write(headers[name])
                    emit(stream, array)

    return write
