"""Comparing trees exactly."""

import dataclasses
import struct
from typing import Any

import numpy as np


def assert_same(found: Any, expected: Any) -> None:
    """The same types, order, dtypes, shapes and bits."""
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.names:  # the bytes between fields mean nothing
            records: Any = found, expected
            for name in expected.dtype.names:
                assert_same(records[0][name], records[1][name])
        else:
            assert found.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_same(*pair)
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_same(getattr(found, field.name), getattr(expected, field.name))
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected)
    elif isinstance(expected, complex):
        assert_same((found.real, found.imag), (expected.real, expected.imag))
    else:
        assert found == expected
