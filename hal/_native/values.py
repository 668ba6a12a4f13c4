"""Leaves that are not arrays, as bytes. The twin of values.pxi.

Each is a *record*: a tag, a size and a payload, exact to the bit, as docs/formats.md lists them.
"""

import struct
from collections.abc import Callable
from typing import Any

from hal._native.terms import VALUES, MalformedError, check_metadata

_HEAD = struct.Struct("<cQ")
_FLOAT = struct.Struct("<d")
_COMPLEX = struct.Struct("<dd")
SIZE = struct.Struct("<Q")

_CODECS: dict[type, tuple[bytes, Callable[[Any], bytes], Callable[[bytes], Any]]] = {
    type(None): (b"n", lambda value: b"", lambda payload: None),
    bool: (b"?", lambda value: b"\1" if value else b"\0", lambda payload: payload == b"\1"),
    int: (
        b"i",
        lambda value: value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True),
        lambda payload: int.from_bytes(payload, "little", signed=True),
    ),
    float: (b"f", _FLOAT.pack, lambda payload: _FLOAT.unpack(payload)[0]),
    complex: (
        b"c",
        lambda value: _COMPLEX.pack(value.real, value.imag),
        lambda payload: complex(*_COMPLEX.unpack(payload)),
    ),
    str: (
        b"s",
        lambda value: value.encode("utf-8", "surrogatepass"),
        lambda payload: payload.decode("utf-8", "surrogatepass"),
    ),
    bytes: (b"b", bytes, bytes),
}
_DECODERS = {tag: decode for tag, _, decode in _CODECS.values()}
NUMPY_TAG = b"g"


class Cursor:
    """Reads bytes from outside, and never past their end."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def left(self) -> int:
        return len(self._data) - self._position

    def take(self, size: int) -> bytes:
        start = self._position
        if size > len(self._data) - start:
            raise MalformedError("a part runs past the end of its section")
        self._position = start + size
        return self._data[start : start + size]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def value(self, tag: bytes, decode_scalar: Callable[[bytes], Any]) -> Any:
        """Read the rest of a record."""
        payload = self.take(self.number(8))
        if tag == NUMPY_TAG:
            return decode_scalar(payload)
        try:
            return _DECODERS[tag](payload)
        except (KeyError, UnicodeDecodeError, struct.error):
            raise MalformedError("a value is not valid") from None


def record_of(value: Any, encode_scalar: Callable[[Any], bytes]) -> bytes:
    tag, encode, _ = _CODECS.get(type(value)) or (NUMPY_TAG, encode_scalar, None)
    payload = encode(value)
    return _HEAD.pack(tag, len(payload)) + payload


def length_of(values: Any) -> int:
    """The least that their payloads take, by which too many are refused before any is copied."""
    return sum([len(value) for value in values if type(value) in (str, bytes)])


def encode_values(values: list[Any], encode_scalar: Callable[[Any], bytes]) -> bytes:
    check_metadata(VALUES, length_of(values))
    records, nbytes = [], 0
    for value in values:
        records.append(record := record_of(value, encode_scalar))
        check_metadata(VALUES, nbytes := nbytes + len(record))
    return b"".join(records)


def decode_values(data: bytes, decode_scalar: Callable[[bytes], Any]) -> list[Any]:
    cursor, values = Cursor(data), []
    while cursor.left():
        values.append(cursor.value(cursor.take(1), decode_scalar))
    return values
