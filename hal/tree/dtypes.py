"""Fixed-size dtypes as JSON."""

import functools
import math
import re
from typing import Any

import numpy as np

from hal.tree.text import from_json, to_json

_TYPE_STRING = re.compile(r"[<>|][biufcSUV][0-9]{1,10}|[<>][mM]8(\[[0-9]{0,10}[A-Za-z]{1,2}\])?")
_EXTENSION = "ml_dtypes."
_MOST_EMPTY_ITEMS = 256


def is_extension(dtype: np.dtype[Any]) -> bool:
    """Is it one of ml_dtypes', such as bfloat16? Asking does not import that."""
    return dtype.type.__module__ == "ml_dtypes"


def encode_dtype(dtype: np.dtype[Any]) -> Any:
    """Raises TypeError, with a reason that follows the leaf's path, if it cannot be stored."""
    if dtype.hasobject:
        raise TypeError(
            f"has dtype {dtype}, whose items live outside the array. "
            "Convert it to a fixed-size dtype, or to a list."
        )
    if _repeats_nothing(dtype):
        raise TypeError(f"has a field of dtype {dtype}, whose items are empty. Leave it out.")
    if dtype.subdtype is not None:
        return [encode_dtype(dtype.base), list(dtype.shape)]
    if dtype.names is not None:
        assert dtype.fields is not None
        fields = [dtype.fields[name] for name in dtype.names]
        titles = [field[2] if len(field) > 2 else None for field in fields]
        if not all(title is None or type(title) is str for title in titles):
            raise TypeError(f"has dtype {dtype}, with a field title that is not a str.")
        return {
            "names": list(dtype.names),
            "formats": [encode_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": titles,
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if is_extension(dtype) and dtype.isnative:
        return _EXTENSION + dtype.type.__name__
    if dtype.type.__module__ == "numpy" and _TYPE_STRING.fullmatch(dtype.str):
        return dtype.str
    raise TypeError(
        f"has dtype {dtype!r}, which is neither NumPy's nor a native one of ml_dtypes. "
        "View it as one that is."
    )


def decode_dtype(code: Any) -> np.dtype[Any]:
    """The inverse, for input from outside: never a dtype that holds pointers."""
    if type(code) is str:
        return _simple_dtype(code)
    if type(code) is list:
        base, shape = code
        if _repeats_nothing(subarray := np.dtype((decode_dtype(base), tuple(shape)))):
            raise ValueError("a field is an array of empty items")
        return subarray
    structure: Any = {**code, "formats": [decode_dtype(field) for field in code["formats"]]}
    dtype: np.dtype[Any] = np.dtype(structure)
    # NumPy checks this too, but in numbers that overflow.
    for field, offset, *_ in (dtype.fields or {}).values():
        if not 0 <= offset <= dtype.itemsize - field.itemsize:
            raise ValueError("a field lies outside its item")
    return dtype


def dtype_text(dtype: np.dtype[Any]) -> bytes:
    """Raises TypeError as `encode_dtype` does."""
    # Structures that are equal may differ in their alignment, so a cache would confuse them.
    return _simple_text(dtype) if dtype.names is None else to_json(encode_dtype(dtype))


def dtype_from_text(text: bytes) -> np.dtype[Any]:
    """The dtype of an array or a scalar, from outside."""
    dtype = _simple_dtype(text[1:-1].decode()) if _is_word(text) else decode_dtype(from_json(text))
    if dtype.subdtype is not None:
        raise ValueError(f"no array has dtype {dtype}")
    return dtype


def _repeats_nothing(dtype: np.dtype[Any]) -> bool:
    """Billions of empty items fit in no bytes, and NumPy visits each one to copy them."""
    return dtype.base.itemsize == 0 and bool(dtype.shape) and _parts_of(dtype) > _MOST_EMPTY_ITEMS


def _parts_of(dtype: np.dtype[Any]) -> int:
    fields = [field for field, *_ in (dtype.base.fields or {}).values()]
    return math.prod(filter(None, dtype.shape)) * (sum(map(_parts_of, fields)) or 1)


def _is_word(text: bytes) -> bool:
    return text[:1] == text[-1:] == b'"'


@functools.lru_cache(maxsize=256)
def _simple_text(dtype: np.dtype[Any]) -> bytes:
    return to_json(encode_dtype(dtype))


@functools.lru_cache(maxsize=256)
def _simple_dtype(code: str) -> np.dtype[Any]:
    if code.startswith(_EXTENSION):
        import ml_dtypes

        scalar_type = vars(ml_dtypes).get(code.removeprefix(_EXTENSION))
        if isinstance(scalar_type, type) and issubclass(scalar_type, np.generic):
            return np.dtype(scalar_type)
        raise ValueError(f"the installed ml_dtypes has no {code!r}")
    if not _TYPE_STRING.fullmatch(code):
        raise ValueError(f"unknown dtype {code!r}")
    return np.dtype(code)
