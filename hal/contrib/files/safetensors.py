"""safetensors: the length of a JSON header, that header, then the arrays end to end."""

import functools
import json
import reprlib
from typing import IO, Any

import numpy as np

from hal.contrib.files.stored import (
    PIECE_BYTES,
    Contents,
    Emit,
    Stored,
    Writer,
    check_header_size,
    check_size,
    checked_shape,
    damaged,
    positioned,
    read_exactly,
    size_of,
    truncated,
)
from hal.tree.arrays import Array
from hal.tree.copying import pieces
from hal.tree.dtypes import decode_dtype, encode_dtype

METADATA = "__metadata__"
#: The format's own limit.
MOST_HEADER_BYTES = 100_000_000
_LENGTH_BYTES = 8
#: The format's names, and a bundle's.
_DTYPES = {
    "BOOL": "|b1",
    "U8": "|u1",
    "I8": "|i1",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "UIF" for size in (2, 4, 8)},
    "C64": "<c8",
    "BF16": "ml_dtypes.bfloat16",
    "F8_E4M3": "ml_dtypes.float8_e4m3fn",
    "F8_E4M3FNUZ": "ml_dtypes.float8_e4m3fnuz",
    "F8_E5M2": "ml_dtypes.float8_e5m2",
    "F8_E5M2FNUZ": "ml_dtypes.float8_e5m2fnuz",
    "F8_E8M0": "ml_dtypes.float8_e8m0fnu",
}


def read(file: IO[bytes], subject: str) -> Contents:
    size = size_of(file)
    length = int.from_bytes(read_exactly(file, _LENGTH_BYTES, subject), "little")
    check_header_size(subject, length, size, MOST_HEADER_BYTES, "Save it in several shards.")
    if (start := _LENGTH_BYTES + length) > size:
        raise truncated(subject, f"its header alone takes {start:,} bytes, and it has {size:,}")
    header = json_object(read_exactly(file, length, subject), subject)
    if (metadata := header.pop(METADATA, None)) is not None and not is_metadata(metadata):
        raise damaged(subject, f"its {METADATA} is not a map of strings")
    arrays, spans = {}, []
    for name, entry in header.items():
        label = f"{name!r} in {subject}"
        dtype, shape, first, end = _fields(entry, label)
        at_data = functools.partial(positioned, file, start + first)
        arrays[name] = stored = Stored(subject, dtype, checked_shape(shape, dtype, label), at_data)
        if stored.nbytes != end - first:
            reason = (
                f"its shape needs {stored.nbytes:,} bytes, and its offsets give {end - first:,}"
            )
            raise damaged(label, reason)
        spans.append((first, end, name))
    covered = 0
    for first, end, name in sorted(spans):
        if first != covered:
            fault = "overlaps another array" if first < covered else "comes after a gap"
            raise damaged(subject, f"{name!r} {fault}")
        covered = end
    check_size(subject, start + covered, size)
    return Contents(arrays, metadata or {})


def is_metadata(value: Any) -> bool:
    return isinstance(value, dict) and {str}.issuperset(map(type, (*value, *value.values())))


def json_object(text: bytes, subject: str, encoding: str = "utf-8") -> dict[str, Any]:
    def with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {}
        for key, value in pairs:
            if key in found:
                raise damaged(subject, f"it has the key {key!r} twice")
            found[key] = value
        return found

    try:
        document = json.loads(text.decode(encoding), object_pairs_hook=with_distinct_keys)
    except (RecursionError, ValueError) as error:
        raise damaged(subject, f"its JSON is cut short or not valid ({error})") from None
    if not isinstance(document, dict):
        raise damaged(subject, "its JSON is not an object")
    return document


def _fields(entry: Any, subject: str) -> tuple[np.dtype[Any], Any, int, int]:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [first, end]} if (
            type(first) is type(end) is int and 0 <= first <= end < 1 << 64
        ):
            if code not in _DTYPES:
                raise ValueError(
                    f"{subject} has dtype {reprlib.repr(code)}, which is packed or unknown. "
                    f"Convert it to one of {', '.join(_DTYPES)}."
                )
            return decode_dtype(_DTYPES[code]), shape, first, end
    raise damaged(subject, f"{reprlib.repr(entry)} is not a dtype, a shape and two offsets")


def writer(arrays: dict[str, Array], metadata: dict[str, str] | None) -> Writer:
    if METADATA in arrays:
        raise ValueError(f"safetensors keeps the name {METADATA} for itself. Use .npz.")
    # The widest items go first, so that every array is aligned.
    order = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    offsets, end = {}, 0
    for name in order:
        offsets[name] = [end, end := end + arrays[name].nbytes]
    header: dict[str, Any] = {} if metadata is None else {METADATA: metadata}
    for name, array in arrays.items():
        code = _code_of(name, array.dtype)
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": offsets[name]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MOST_HEADER_BYTES:
        raise ValueError(f"A header of {len(text):,} bytes is too long for safetensors. Use .npz.")

    def write(file: IO[bytes], emit: Emit) -> None:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in order:
            for piece in pieces(arrays[name], PIECE_BYTES):
                emit(file, piece.astype(_little_endian(piece.dtype), copy=False))

    return write


def _code_of(name: str, dtype: np.dtype[Any]) -> str:
    ours = encode_dtype(_little_endian(dtype))
    for code, each in _DTYPES.items():
        if each == ours:
            return code
    raise ValueError(
        f"{name!r} has dtype {dtype}, which safetensors lacks. Use .npz, or convert the array."
    )


def _little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype.newbyteorder("<") if dtype.str.startswith(">") else dtype
