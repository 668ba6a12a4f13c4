"""NumPy's .npy: a header that is a Python literal, then one array."""

import ast
import functools
import re
import reprlib
import warnings
from typing import IO, Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from hal.contrib.files.stored import (
    Emit,
    Stored,
    Writer,
    check_header_size,
    check_size,
    checked_shape,
    damaged,
    positioned,
    read_exactly,
)
from hal.errors import CorruptDataError
from hal.tree.arrays import Array
from hal.tree.dtypes import decode_dtype, encode_dtype
from hal.tree.packed import MALFORMED

MAGIC = b"\x93NUMPY"
#: By version: the width of the header's length, and the header's encoding.
_VERSIONS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf-8")}
#: Enough for some 40,000 fields. It bounds the work of parsing a literal from outside.
_MOST_HEADER_BYTES = 1 << 20
_KEYS = {"descr", "fortran_order", "shape"}


class _PickledError(Exception):
    pass


def read(file: IO[bytes], size: int, subject: str) -> Stored:
    """Check the header of a file of `size` bytes, which is at its start."""
    start = read_exactly(file, len(MAGIC) + 2, subject)
    if not start.startswith(MAGIC):
        raise CorruptDataError(
            f"{subject} is not a .npy file: it starts with {start!r}. Write it with numpy.save."
        )
    if (version := (start[-2], start[-1])) not in _VERSIONS:
        raise damaged(subject, f"it has the unknown .npy version {version[0]}.{version[1]}")
    width, encoding = _VERSIONS[version]
    length = int.from_bytes(read_exactly(file, width, subject), "little")
    check_header_size(subject, length, size, _MOST_HEADER_BYTES, "Save its fields apart.")
    text = read_exactly(file, length, subject)
    try:
        header = _parse(text.decode(encoding))
        dtype = _dtype_of(header["descr"])
    except _PickledError:
        raise ValueError(
            f"{subject} holds pickled Python objects, which are never loaded. "
            "Save them with a fixed-size dtype."
        ) from None
    except (*MALFORMED, MemoryError, SyntaxError):
        raise damaged(subject, f"its header {reprlib.repr(text)} describes no array") from None
    shape = checked_shape(header["shape"], dtype, subject)
    at_data = functools.partial(positioned, file, file.tell())
    stored = Stored(subject, dtype, shape, at_data, header["fortran_order"])
    check_size(subject, file.tell() + stored.nbytes, size)
    return stored


def _parse(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of odd escapes
        try:
            header = ast.literal_eval(text)
        except SyntaxError:
            header = ast.literal_eval(re.sub(r"(?<=[0-9])L(?=[,)])", "", text))  # Python 2's sizes
    if header.keys() != _KEYS or type(header["fortran_order"]) is not bool:
        raise ValueError
    return header


def _dtype_of(descr: Any) -> np.dtype[Any]:
    _check_types(descr)
    dtype: np.dtype[Any] = descr_to_dtype(descr)
    if dtype.shape:
        raise ValueError
    decode_dtype(encode_dtype(dtype))  # so that the bundle can be attached
    return dtype


def _check_types(descr: Any) -> None:
    """NumPy's own parser takes much more than it writes, and some of that crashes it."""
    if isinstance(descr, str):
        if (code := descr.lstrip("<>|=")).startswith("O"):
            raise _PickledError
        decode_dtype("<" + code)
    elif isinstance(descr, tuple):
        _check_types(descr[0])
        _check_sizes(descr[1:])
    else:
        for _, *kind in descr:
            _check_types(tuple(kind))


def _check_sizes(rest: tuple[Any, ...]) -> None:
    """NumPy would take anything but sizes for another dtype."""
    for shape in rest:
        if not all(type(size) is int for size in (shape if type(shape) is tuple else (shape,))):
            raise ValueError


def header_of(name: str, array: Array) -> bytes:
    """Raises ValueError unless NumPy would read back the same dtype."""
    dtype = array.dtype
    try:
        descr = dtype.str if dtype.names is None else dtype.descr
        is_faithful = _dtype_of(descr) == dtype
    except MALFORMED:
        is_faithful = False
    if not is_faithful:
        remedy = "Save it as .safetensors" if dtype.names is None else "Publish its fields apart"
        raise ValueError(f"{name!r} has dtype {dtype}, which .npy and .npz lack. {remedy}.")
    text = ascii({"descr": descr, "fortran_order": False, "shape": array.shape}).encode()
    for version, (width, _) in _VERSIONS.items():  # the first that can hold it
        padded = text + b" " * (-(len(MAGIC) + 3 + width + len(text)) % 64) + b"\n"
        if len(padded) < 1 << 8 * width and len(padded) <= _MOST_HEADER_BYTES:
            return MAGIC + bytes(version) + len(padded).to_bytes(width, "little") + padded
    raise ValueError(
        f"{name!r} has too many fields for a .npy header, whose limit is "
        f"{_MOST_HEADER_BYTES:,} bytes. Publish them apart."
    )


def writer(arrays: dict[str, Array]) -> Writer:
    if len(arrays) != 1:
        raise ValueError(
            f"A .npy file holds one array, and there are {len(arrays)}. "
            "Save them as .npz or .safetensors."
        )
    [(name, array)] = arrays.items()
    header = header_of(name, array)

    def write(file: IO[bytes], emit: Emit) -> None:
        file.write(header)
        emit(file, array)

    return write
