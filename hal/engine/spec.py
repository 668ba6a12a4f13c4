"""Describing a tensor that does not exist yet."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np

from hal.engine.checks import as_kind, check_holdable, device_dtype
from hal.plugin import Kind
from hal.tree.arrays import DeviceArray, Shape, as_numpy

_MAX_BOUND = 2**31 - 1


@dataclass(frozen=True, repr=False)
class Bounded:
    """In a `TensorSpec`'s shape, a size that a kernel decides, from 0 up to `bound`."""

    bound: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "bound", _as_size(self.bound))
        if self.bound > _MAX_BOUND:
            raise ValueError(f"A bound must fit an int32, which {self.bound} does not.")

    def __repr__(self) -> str:
        return f"Bounded({self.bound})"


class _NoValues:
    """What is behind every spec, for the trees that it is in."""

    def place(self) -> Hashable:
        return object()  # one spec may stand for many tensors

    def is_plain(self) -> bool:
        return True

    def is_readable(self) -> bool:
        return False

    def check_host_access(self, verb: str, subject: str) -> NoReturn:
        raise TypeError(f"{subject} is a TensorSpec, which has no values. Allocate it first.")


class TensorSpec(DeviceArray[_NoValues]):
    """A shape, a dtype, a kind of memory, and perhaps an order. It cannot be changed.

    `order` lists the axes from the one that varies most slowly in memory to the one that varies
    fastest, or is "C" or "F". None leaves it to the device.
    """

    __slots__ = ("_fields",)

    _inner = _NoValues()

    def __init__(
        self,
        shape: int | Bounded | Sequence[int | Bounded],
        dtype: Any,
        kind: Kind = "device",
        order: str | Sequence[int] | None = None,
    ) -> None:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        sizes = tuple(size if type(size) is Bounded else _as_size(size) for size in sizes)
        self._fields = sizes, device_dtype(dtype), as_kind(kind), _as_order(order, len(sizes))
        check_holdable(self.bounds, self.dtype)

    @classmethod
    def of(cls, array: Any) -> "TensorSpec":
        """The spec of an array or a tensor, with the order that it has in memory."""
        if isinstance(array, DeviceArray):
            return cast(TensorSpec, getattr(array, "spec", array))
        if (found := as_numpy(array, {})) is None:
            raise TypeError(f"TensorSpec.of takes an array, not a {type(array).__name__}.")
        if found.flags.c_contiguous or 0 in found.strides:
            return cls(found.shape, found.dtype, order="C")
        order = sorted(range(found.ndim), key=lambda axis: -abs(found.strides[axis]))
        return cls(found.shape, found.dtype, order=order)

    @property
    def shape(self) -> tuple[int | Bounded, ...]:
        return self._fields[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype, in native byte order."""
        return self._fields[1]

    @property
    def kind(self) -> Kind:
        return self._fields[2]

    @property
    def order(self) -> tuple[int, ...] | None:
        return self._fields[3]

    @property
    def bounds(self) -> Shape:
        """The shape, with each `Bounded` at its bound."""
        return tuple(size if isinstance(size, int) else size.bound for size in self.shape)

    @property
    def is_bounded(self) -> bool:
        return Bounded in map(type, self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        kind = "" if self.kind == "device" else f", kind={self.kind!r}"
        order = "" if self.order is None else f", order={self.order}"
        return f"hal.TensorSpec({self.shape}, {str(self.dtype)!r}{kind}{order})"


def _as_size(size: Any) -> int:
    try:
        number = operator.index(size)
    except TypeError:
        raise TypeError(f"A size in a shape is an int or a hal.Bounded, not {size!r}.") from None
    if number < 0:
        raise ValueError(f"A shape cannot have a negative size, such as {number}.")
    return number


def _as_order(order: Any, rank: int) -> tuple[int, ...] | None:
    axes = tuple(range(rank))
    if order is None or (isinstance(order, str) and order in ("C", "F")):
        return None if order is None else axes[:: 1 if order == "C" else -1]
    try:
        given = tuple(map(operator.index, order))
    except TypeError:
        given = (-1,)
    if tuple(sorted(given)) != axes:
        raise ValueError(f"order must be 'C', 'F' or each of the axes {axes} once, not {order!r}.")
    return given
