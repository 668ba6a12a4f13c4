"""Shapes, dtypes and values as users give them."""

import operator
from typing import Any

import numpy as np

from hal.tree.arrays import Array, Shape, as_numpy
from hal.tree.dtypes import encode_dtype


def as_shape(shape: Any) -> Shape:
    try:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"A shape is an int or a tuple of ints, not {shape!r}.") from None


def device_dtype(dtype: Any) -> np.dtype[Any]:
    """Return the dtype in which a device holds `dtype`: the same, in native byte order."""
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (it teaches NumPy these names)
    parsed: np.dtype[Any] = np.dtype(dtype)
    if parsed.shape:
        raise TypeError(f"The dtype {parsed} has a shape of its own. Add that to the tensor's.")
    try:
        encode_dtype(parsed)
    except TypeError as error:
        raise TypeError(f"The tensor {error}") from None
    return parsed if parsed.isnative or parsed.names else parsed.newbyteorder("=")


def as_source(source: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return `source` as an array of this dtype. Refuse another shape, or a loss of data."""
    try:
        array = np.asarray(source) if isinstance(source, np.generic) else as_numpy(source, {})
    except TypeError as error:
        raise TypeError(f"The source {error}") from None
    if array is None:
        raise TypeError(f"The source must be an array, not {type(source).__name__}.")
    if array.shape != shape:
        raise ValueError(
            f"The source has shape {array.shape}, but the tensor has {shape}. "
            "Reshape one, or write to a slice."
        )
    if array.dtype == dtype:
        return array
    # NumPy calls int64 to float64 safe, though it rounds.
    rounds = array.dtype.kind in "iu" and array.itemsize == 8 and dtype.kind in "fc"
    if rounds or not np.can_cast(array.dtype, dtype, "safe"):
        raise TypeError(
            f"Writing {array.dtype} to a tensor of {dtype} could lose data. "
            "If that is meant, convert it with astype() first."
        )
    return array.astype(dtype)


def as_item(value: Any, dtype: np.dtype[Any]) -> bytes:
    """Return one item of `dtype`. Floats may round, but nothing else may change the value."""
    if value is None or (np.ndim(value) and not dtype.names):
        raise TypeError(f"A fill takes one value of dtype {dtype}, not {value!r}.")
    try:
        if np.iscomplexobj(value) and dtype.kind != "c":
            raise ValueError("it is complex")
        with np.errstate(over="raise", invalid="raise"):
            item = np.array(value, dtype)
        if item.ndim or (dtype.kind in "biuSU" and item != value):
            raise ValueError(f"it would become {item}")
    except (ArithmeticError, ValueError) as error:
        raise ValueError(f"{value!r} does not fit the dtype {dtype}: {error}.") from None
    return item.tobytes()


def check_out(label: str, out: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{label} must be a NumPy array, not {type(out).__name__}.")
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(f"{label} must be {dtype} {shape}, but is {out.dtype} {out.shape}.")
    if not out.flags.writeable:
        raise ValueError(f"{label} is read-only. Pass a writable array.")
