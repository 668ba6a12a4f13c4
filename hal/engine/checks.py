"""Shapes, dtypes and values as users give them."""

import functools
import math
import operator
import reprlib
from typing import Any, cast, get_args

import numpy as np

from hal._native.terms import MAX_DIMENSIONS
from hal.plugin import Kind
from hal.tree.arrays import Array, Shape, as_numpy
from hal.tree.dtypes import encode_dtype, is_extension
from hal.tree.layout import is_shape

_KINDS = get_args(Kind)


def as_shape(shape: Any) -> Shape:
    if type(shape) is int:
        return (shape,)
    try:
        sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"A shape is an int or a tuple of ints, not {shape!r}.") from None


def check_holdable(shape: Shape, dtype: np.dtype[Any]) -> None:
    """A tensor must be able to come back as an array. If it is merely large, allocating tells."""
    if (len(shape) > MAX_DIMENSIONS or 0 in shape) and not is_shape(shape, dtype):
        raise ValueError(f"No array can have the shape {reprlib.repr(shape)}, so no tensor can.")


def as_kind(kind: Any) -> Kind:
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, not {kind!r}.")
    return cast(Kind, kind)


def device_dtype(dtype: Any) -> np.dtype[Any]:
    """Return the dtype in which a device holds `dtype`: the same, in native byte order."""
    # A dtype object is no key: it equals others that differ in their metadata or alignment.
    return _named_dtype(dtype) if type(dtype) in (str, type) else _checked_dtype(dtype)


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc" and dtype.isbuiltin == 1:
        return dtype
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (it teaches NumPy these names)
    parsed: np.dtype[Any] = np.dtype(dtype)
    if dtype is None or (parsed.kind in "SU" and not parsed.itemsize):
        raise TypeError(f"A tensor needs a dtype of a definite size, such as 'f4', not {dtype!r}.")
    if parsed.shape:
        raise TypeError(f"The dtype {parsed} has a shape of its own. Add that to the tensor's.")
    try:
        encode_dtype(parsed)
    except TypeError as error:
        raise TypeError(f"The tensor {error}") from None
    return parsed if parsed.isnative or parsed.names else parsed.newbyteorder("=")


_named_dtype = functools.lru_cache(maxsize=256)(_checked_dtype)


def as_source(source: Any, shape: Shape | None, dtype: np.dtype[Any]) -> Array:
    """Return `source` as an array of this dtype. Refuse another shape, or a loss of data."""
    try:
        array = np.asarray(source) if isinstance(source, np.generic) else as_numpy(source, {})
    except TypeError as error:
        raise TypeError(f"The source {error}") from None
    if array is None:
        raise TypeError(f"The source must be an array, not {type(source).__name__}.")
    if shape is not None and array.shape != shape:
        raise ValueError(
            f"The source has shape {array.shape}, but the tensor has {shape}. "
            "Reshape one, or write to a slice."
        )
    if array.dtype == dtype:
        return array
    if not _is_lossless(array.dtype, dtype):
        raise TypeError(
            f"Writing {array.dtype} to a tensor of {dtype} could lose data. "
            "If that is meant, convert it with astype() first."
        )
    return array.astype(dtype)


def _is_lossless(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    # NumPy's "safe" lets through more: fields matched by position, dates that overflow, int64 to
    # float64, and integers to the small floats of ml_dtypes.
    if np.can_cast(source, target, "equiv"):
        return True
    if not np.can_cast(source, target, "safe") or is_extension(target):
        return False
    if target.kind in "fc":
        return source.kind not in "iu" or source.itemsize < 8
    return target.kind in "iu" or (target.kind in "SU" and source.kind == target.kind)


def as_item(value: Any, dtype: np.dtype[Any]) -> bytes:
    """Return one item of `dtype`. Floats may round, but nothing else may change the value."""
    if value is None or (not dtype.names and np.ndim(value)):
        raise TypeError(f"A fill takes one value of dtype {dtype}, not {value!r}.")
    try:
        if not dtype.names and dtype.kind != "c" and np.iscomplexobj(value):
            raise ValueError("it is complex")
        with np.errstate(over="raise", invalid="raise"):
            item = np.array(value, dtype)
        if item.ndim or not _stands_for(item, value):
            raise ValueError(f"it would become {item}")
    except (ArithmeticError, ValueError) as error:
        raise ValueError(f"{value!r} does not fit the dtype {dtype}: {error}.") from None
    return item.tobytes()


def _stands_for(item: Array, value: Any) -> bool:
    dtype = item.dtype
    if dtype.names:
        if isinstance(value, np.void):
            return _is_lossless(value.dtype, dtype)
        fields = value if isinstance(value, tuple) else (value,) * len(dtype.names)
        pairs = zip((item[name] for name in dtype.names), fields)
        return all(part.ndim or _stands_for(part, field) for part, field in pairs)
    if is_extension(dtype) and "float" in dtype.name:
        import ml_dtypes

        # These overflow in silence: to infinity, to NaN, or to their largest value.
        stored, wanted = float(item), float(value)
        if not math.isfinite(wanted):
            return stored == wanted or (math.isnan(stored) and math.isnan(wanted))
        return math.isfinite(stored) and abs(wanted) <= float(ml_dtypes.finfo(dtype).max)
    if dtype.kind in "mM":
        exact = np.array(value, f"{dtype.kind}8")
        return item.astype(exact.dtype).tobytes() == exact.tobytes()
    return dtype.kind in "fc" or bool(
        item.item() == (bytes(value) if dtype.type is np.void else value)
    )


def check_out(label: str, out: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray) or hasattr(out, "mask"):
        raise TypeError(f"{label} must be a plain NumPy array, not {type(out).__name__}.")
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(f"{label} must be {dtype} {shape}, but is {out.dtype} {out.shape}.")
    if not out.flags.writeable:
        raise ValueError(f"{label} is read-only. Pass a writable array.")
