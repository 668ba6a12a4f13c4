"""Leaves that are not arrays, as bytes: the core's records, and NumPy's scalars among them."""

import sys
from typing import Any

import numpy as np

from hal import _native
from hal.tree.dtypes import dtype_from_text, dtype_text


def encode_scalar(value: np.generic) -> bytes:
    array = np.asarray(value)
    return dtype_text(array.dtype) + b"\n" + array.tobytes()


def decode_scalar(payload: bytes) -> Any:
    text, _, data = payload.partition(b"\n")
    dtype = dtype_from_text(text)
    if dtype.itemsize != len(data):
        raise ValueError(f"a scalar of dtype {dtype} has {len(data)} bytes")
    if dtype.kind == "U" and (np.frombuffer(data, f"{dtype.byteorder}u4") > sys.maxunicode).any():
        raise ValueError("a string is not Unicode")
    return np.ndarray((), dtype, bytearray(data))[()]


def encode_values(values: list[Any]) -> bytes:
    return _native.encode_values(values, encode_scalar)


def decode_values(data: bytes) -> list[Any]:
    return _native.decode_values(data, decode_scalar)
