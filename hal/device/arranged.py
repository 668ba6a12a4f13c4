"""A tensor that is not simply its items in C order: it has another order, or bounded sizes."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.device import copies
from hal.device.checks import as_source
from hal.device.spec import Bounded, TensorSpec
from hal.device.tensor import Claim, Tensor
from hal.device.timeline import Timeline
from hal.errors import CorruptDataError
from hal.tree.arrays import Array, Shape

if TYPE_CHECKING:
    from hal.device.stream import Stream

_SIZE = np.dtype(np.int32)


def extent(spec: TensorSpec, alignment: int) -> tuple[int, int]:
    """Where a tensor's sizes start, and where it ends. A kernel can bind the sizes in place."""
    nbytes = spec.dtype.itemsize * math.prod(spec.bounds)
    if not spec.is_bounded:
        return nbytes, nbytes
    start = nbytes + -nbytes % max(alignment, _SIZE.itemsize)
    return start, start + _SIZE.itemsize * len(spec.shape)


def is_plain(spec: TensorSpec) -> bool:
    return not spec.is_bounded and spec.order == tuple(range(len(spec.shape)))


def tensor_for(claim: Claim, offset: int, spec: TensorSpec) -> Tensor:
    """Return a tensor of a spec that has an order."""
    if not is_plain(spec):
        return ArrangedTensor(claim, offset, spec)
    return Tensor(claim, offset, spec.dtype, spec.bounds)


class ArrangedTensor(Tensor):
    __slots__ = ("_arrangement", "_items", "_order", "_sizes", "_spec")

    def __init__(self, claim: Claim, offset: int, spec: TensorSpec) -> None:
        super().__init__(claim, offset, spec.dtype, spec.bounds)
        assert spec.order is not None
        self._spec, self._order = spec, spec.order
        sizes_at, self._nbytes = extent(spec, claim.context.limits.alignment)
        self._arrangement = spec.shape, spec.order, sizes_at
        #: The items as they lie in memory, and the real sizes after them.
        self._items = Tensor(claim, offset, spec.dtype, self._in_order(self._shape))
        self._sizes = None
        if spec.is_bounded:
            self._sizes = Tensor(claim, offset + sizes_at, _SIZE, (len(spec.shape),))

    @property
    def spec(self) -> TensorSpec:
        return self._spec

    @property
    def padded(self) -> Tensor:
        spec = TensorSpec(self._shape, self._dtype, self.kind, self._order)
        return tensor_for(self._claim, self._offset, spec)

    @property
    def sizes(self) -> Tensor | None:
        return self._sizes

    def write(self, array: Any, *, stream: "Stream | None" = None) -> None:
        if not isinstance(array, Tensor):
            self._check_host_access("written")
            array = as_source(array, None if self._sizes is not None else self._shape, self._dtype)
        self.device.put(array, self, stream=stream)

    def numpy(self, out: Array | None = None, *, stream: "Stream | None" = None) -> Array:
        self._check_host_access("read")
        array: Array = self.device.get(self, out, stream=stream)
        return array

    def reshape(self, shape: int | Shape) -> Tensor:
        raise self._not_plain("reshaped")

    def view(self, dtype: Any) -> Tensor:
        raise self._not_plain("viewed as another dtype")

    def __getitem__(self, index: int | slice) -> Tensor:
        if self._sizes is not None or self._order[0]:
            raise self._not_plain("indexed")
        part = self._items[index]
        order, shape = self._order, (*part.shape[:1], *self._shape[1:])
        if not isinstance(index, slice):
            order, shape = tuple(axis - 1 for axis in order[1:]), self._shape[1:]
        return tensor_for(
            self._claim, part._offset, TensorSpec(shape, self._dtype, self.kind, order)
        )

    def __repr__(self) -> str:
        described = super().__repr__().replace(str(self._shape), str(self._spec.shape), 1)
        return f"{described[:-1]}, order {self._order}>"

    def _not_plain(self, verb: str) -> ValueError:
        remedy = "Use its .padded." if self._sizes is not None else "Copy it to one in C order."
        return ValueError(f"{self!r} cannot be {verb} where it lies. {remedy}")

    def _fill(self, item: bytes, stream: "Stream | None") -> None:
        self._items._fill(item, stream)

    def _empty(self, timeline: Timeline) -> None:
        """Set each bounded size to 0."""
        if self._sizes is not None and (span := self._sizes._span()):
            sizes = [0 if isinstance(size, Bounded) else size for size in self._spec.shape]
            copies.fill(self._claim.context, timeline, span, np.array(sizes, _SIZE).tobytes())

    def _place(self) -> Hashable:
        return self._claim, self._offset, self._spec

    def _held(self, claim: Claim) -> Tensor:
        return ArrangedTensor(claim, self._offset, self._spec)

    def _strides(self) -> Shape:
        steps = [self._dtype.itemsize * math.prod(self._items.shape[n + 1 :]) for n in self._rank()]
        return tuple(steps[self._order.index(axis)] for axis in self._rank())

    def _rank(self) -> range:
        return range(len(self._order))

    def _in_order(self, sizes: Shape) -> Shape:
        return tuple(sizes[axis] for axis in self._order)

    def _fits(self, shape: Shape) -> bool:
        return len(shape) == len(self._shape) and all(
            0 <= size <= most.bound if isinstance(most, Bounded) else size == most
            for size, most in zip(shape, self._spec.shape)
        )

    def _real_shape(self, sizes: Array) -> Shape:
        shape = tuple(sizes.tolist())
        if not self._fits(shape):
            raise CorruptDataError(
                f"has the sizes {shape}, which its shape {self._spec.shape} does not allow. "
                "Correct the kernel that wrote them."
            )
        return shape

    def _writes(self, array: Array) -> list[tuple[Tensor, Array]]:
        items = array.transpose(self._order)
        if self._sizes is None:
            return [(self._items, items)]
        if items.shape[1:] != self._items.shape[1:]:
            padded = np.zeros((len(items), *self._items.shape[1:]), self._dtype)
            padded[tuple(map(slice, items.shape))] = items
            items = padded
        return [(self._items[: len(items)], items), (self._sizes, np.array(array.shape, _SIZE))]

    def _new_array(self, shape: Shape) -> Array:
        return np.empty(self._in_order(shape), self._dtype).transpose(np.argsort(self._order))

    def _read(self, out: Array) -> tuple[Tensor, Array, Array | None]:
        """What to read and into what, and the array that is then cut from that, if any."""
        items = out.transpose(self._order)
        rows = self._items[: len(items)]
        if items.shape == rows.shape:
            return rows, items, None
        return rows, np.empty(rows.shape, self._dtype), items
