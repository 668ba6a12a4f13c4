"""What a model takes and gives, and checking a value against that."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hal.contrib.onnx.session import STRINGS, pack_strings
from hal.device.tensor import Tensor
from hal.tree.arrays import Array, Shape, as_numpy

_RENAMED = {"float": "float32", "double": "float64", "string": "object"}


@dataclass(frozen=True)
class OnnxSpec:
    """One of a model's inputs or outputs."""

    name: str
    #: As ONNX writes it, such as "tensor(float)" or "seq(tensor(int64))".
    type: str
    #: `object` for strings. None unless it is a tensor of a type that NumPy has.
    dtype: np.dtype[Any] | None
    #: A size that may change is its name, or None. Empty for a scalar, or if nothing is known.
    shape: tuple[int | str | None, ...]

    @property
    def nbytes(self) -> int | None:
        """None unless its size is fixed."""
        sizes = [size for size in self.shape if isinstance(size, int)]
        if self.dtype is None or self.dtype.hasobject or len(sizes) < len(self.shape):
            return None
        return self.dtype.itemsize * math.prod(sizes)


def spec_from(name: str, type_name: str, shape: list[Any]) -> OnnxSpec:
    item = type_name.removeprefix("tensor(").removesuffix(")")
    item = _RENAMED.get(item, item)
    is_plain = item.rstrip("0123456789") in ("bool", "int", "uint", "float", "complex", "object")
    sizes = tuple(None if isinstance(size, int) and size < 0 else size for size in shape)
    return OnnxSpec(name, type_name, np.dtype(item) if is_plain else None, sizes)


def check_shape(spec: OnnxSpec, shape: Shape) -> None:
    if spec.shape and (
        len(shape) != len(spec.shape)
        or any(isinstance(most, int) and size != most for size, most in zip(shape, spec.shape))
    ):
        raise ValueError(f"Input {spec.name!r} has the shape {shape}, but must fit {spec.shape}.")


def as_array(spec: OnnxSpec, value: Any) -> Array:
    """Return a tensor input as an array of its dtype and shape. Nothing is cast, but for lists."""
    dtype, label = spec.dtype, f"Input {spec.name!r}"
    assert dtype is not None
    try:
        array = np.asarray(value) if isinstance(value, Tensor | np.generic) else as_numpy(value, {})
    except TypeError as error:
        raise TypeError(f"{label} {error}") from None
    if spec.type == STRINGS:
        array = np.array(value if array is None else array, object)
        if odd := [item for item in array.flat if not isinstance(item, str)]:
            raise TypeError(f"{label} takes strings, not {type(odd[0]).__name__}.")
    elif array is None:
        try:
            found = np.asarray(value)
            is_whole = found.dtype.kind in "iu" and dtype.kind in "iu"
            is_fit = not found.size or is_whole or np.can_cast(found.dtype, dtype, "same_kind")
            array = np.asarray(value, dtype) if is_fit else found
            if is_whole and not np.array_equal(array, found):
                raise OverflowError("some of its numbers do not fit")
        except (OverflowError, ValueError) as error:
            raise ValueError(f"{label} cannot be made an array of {dtype}: {error}") from None
    elif array.dtype.newbyteorder("=") == dtype:
        array = array.astype(dtype, copy=False)
    if array.dtype != dtype:
        raise TypeError(f"{label} is {array.dtype}, but must be {dtype}. Convert it with astype().")
    check_shape(spec, array.shape)
    return array


def as_argument(spec: OnnxSpec, value: Any) -> Any:
    """Return an input as a session takes it."""
    if spec.dtype is None:
        return _as_container(spec, value)
    array = as_array(spec, value)
    return pack_strings(array) if spec.type == STRINGS else array


def _as_container(spec: OnnxSpec, value: Any) -> Any:
    """ONNX Runtime takes the bytes of what a sequence or an optional holds, and checks little."""
    kind, _, inner = spec.type.removesuffix(")").partition("(")
    if kind not in ("optional", "seq") or (kind == "optional" and value is None):
        return value
    if kind == "optional":
        return as_argument(spec_from(spec.name, inner, []), value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"Input {spec.name!r} takes a list of {inner}, not {type(value).__name__}.")
    return [
        as_argument(spec_from(f"{spec.name}[{index}]", inner, []), item)
        for index, item in enumerate(value)
    ]
