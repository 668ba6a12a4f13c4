"""A view that is not simply its items in C order: it has another order, or bounded sizes."""

import math
from collections.abc import Hashable

import numpy as np

from hal.engine.filling import fill
from hal.engine.queue import Queue
from hal.engine.spec import Bounded, TensorSpec
from hal.engine.storage import Storage, View
from hal.errors import CorruptDataError
from hal.tree.arrays import Array, Shape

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


def view_for(storage: Storage, offset: int, spec: TensorSpec) -> View:
    """Return a view of a spec that has an order."""
    if not is_plain(spec):
        return ArrangedView(storage, offset, spec)
    return View(storage, offset, spec.dtype, spec.bounds)


def empty_bounded(queue: Queue, view: View) -> None:
    """Set each of its bounded sizes to 0."""
    if view.sizes is not None and (span := view.sizes.span()):
        sizes = [0 if isinstance(size, Bounded) else size for size in view.spec().shape]
        fill(queue, span, np.array(sizes, _SIZE).tobytes())


class ArrangedView(View):
    def __init__(self, storage: Storage, offset: int, spec: TensorSpec) -> None:
        super().__init__(storage, offset, spec.dtype, spec.bounds)
        assert spec.order is not None
        self._spec, self.order, axes = spec, spec.order, range(len(spec.order))
        sizes_at, self.nbytes = extent(spec, storage.engine.limits.alignment)
        self.arrangement = spec.shape, spec.order, sizes_at
        self._items = View(storage, offset, spec.dtype, self._in_order(self.shape))
        steps = [spec.dtype.itemsize * math.prod(self._items.shape[n + 1 :]) for n in axes]
        self.strides = tuple(steps[spec.order.index(axis)] for axis in axes)
        if spec.is_bounded:
            self.sizes = View(storage, offset + sizes_at, _SIZE, (len(spec.shape),))

    def spec(self) -> TensorSpec:
        return self._spec

    def items(self) -> View:
        return self._items

    def padded(self) -> View:
        spec = TensorSpec(self.shape, self.dtype, self.storage.kind, self.order)
        return view_for(self.storage, self.offset, spec)

    def at(self, storage: Storage, offset: int) -> View:
        return ArrangedView(storage, offset, self._spec)

    def fits(self, shape: Shape) -> bool:
        return len(shape) == len(self.shape) and all(
            0 <= size <= most.bound if isinstance(most, Bounded) else size == most
            for size, most in zip(shape, self._spec.shape)
        )

    def real_shape(self, sizes: Array) -> Shape:
        shape = tuple(sizes.tolist())
        if not self.fits(shape):
            raise CorruptDataError(
                f"has the sizes {shape}, which its shape {self._spec.shape} does not allow. "
                "Correct the kernel that wrote them."
            )
        return shape

    def writes(self, array: Array) -> list[tuple[View, Array]]:
        items = array.transpose(self.order)
        if self.sizes is None:
            return [(self._items, items)]
        if items.shape[1:] != self._items.shape[1:]:
            padded = np.zeros((len(items), *self._items.shape[1:]), self.dtype)
            padded[tuple(map(slice, items.shape))] = items
            items = padded
        rows = self._items.index(slice(len(items)))
        return [(rows, items), (self.sizes, np.array(array.shape, _SIZE))]

    def reads(self, out: Array) -> tuple[View, Array, Array | None]:
        """What to read and into what, and the array that is then cut from that, if any."""
        items = out.transpose(self.order)
        rows = self._items.index(slice(len(items)))
        if items.shape == rows.shape:
            return rows, items, None
        return rows, np.empty(rows.shape, self.dtype), items

    def new_array(self, shape: Shape) -> Array:
        return np.empty(self._in_order(shape), self.dtype).transpose(np.argsort(self.order))

    def place(self) -> Hashable:
        return self.storage, self.offset, self._spec

    def __repr__(self) -> str:
        described = super().__repr__().replace(str(self.shape), str(self._spec.shape), 1)
        return f"{described[:-1]}, order {self.order}>"

    def _in_order(self, sizes: Shape) -> Shape:
        return tuple(sizes[axis] for axis in self.order)
