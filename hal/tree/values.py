"""Leaves that are not arrays, as bytes. Each is a tag, a size and a payload, exact to the bit."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.tree.dtypes import decode_dtype, encode_dtype
from hal.tree.nodes import MAX_METADATA_BYTES, check_metadata
from hal.tree.text import from_json, to_json

_HEAD = struct.Struct("<cQ")
_FLOAT = struct.Struct("<d")
_COMPLEX = struct.Struct("<dd")
_NUMPY_TAG = b"g"


def _encode_numpy(value: np.generic) -> bytes:
    array = np.asarray(value)
    return to_json(encode_dtype(array.dtype)) + b"\n" + array.tobytes()


def _decode_numpy(payload: bytes) -> Any:
    code, _, data = payload.partition(b"\n")
    dtype = decode_dtype(from_json(code))
    if dtype.itemsize != len(data) or dtype.shape:
        raise ValueError(f"a scalar of dtype {dtype} has {len(data)} bytes")
    return np.ndarray((), dtype, bytearray(data))[()]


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
_NUMPY_CODEC = (_NUMPY_TAG, _encode_numpy, _decode_numpy)
_DECODERS = {tag: decode for tag, _, decode in (*_CODECS.values(), _NUMPY_CODEC)}

#: Subclasses, such as enums, are not among them: they would arrive as something else.
PLAIN_TYPES = frozenset(_CODECS)


def encode_values(values: list[Any]) -> bytes:
    parts: list[bytes] = []
    nbytes = 0
    for value in values:
        tag, encode, _ = _CODECS.get(type(value), _NUMPY_CODEC)
        payload = encode(value)
        if (nbytes := nbytes + _HEAD.size + len(payload)) > MAX_METADATA_BYTES:
            check_metadata("The leaves that are not arrays", nbytes)
        parts += (_HEAD.pack(tag, len(payload)), payload)
    return b"".join(parts)


def decode_values(data: bytes) -> list[Any]:
    values, position = [], 0
    while position < len(data):
        tag, size = _HEAD.unpack_from(data, position)
        start = position + _HEAD.size
        position = start + size
        if position > len(data):
            raise ValueError("a value runs past the end of its section")
        values.append(_DECODERS[tag](data[start:position]))
    return values
