"""Indexing and transposing, and the view that they make: items that lie at any strides."""

import operator
import types
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hal._native.terms import MAX_DIMENSIONS
from hal.engine.arranged import ArrangedView
from hal.engine.blocks import Span
from hal.engine.spec import TensorSpec
from hal.engine.storage import Storage, View
from hal.plugin import reach_of
from hal.tree.arrays import Array, Shape, c_strides

#: How hard NumPy tries to prove that two views have no item in common.
_MOST_WORK = 10_000


class StridedView(View):
    """`offset` is that of its first item. It has at least two, and no two of them overlap.

    Its span covers the gaps between them too, so commands on interleaved views take turns.
    """

    strides: Shape

    def __init__(
        self, storage: Storage, offset: int, dtype: np.dtype[Any], shape: Shape, strides: Shape
    ) -> None:
        super().__init__(storage, offset, dtype, shape)
        self.strides, self.is_strided = strides, True
        self.arrangement = object()  # no copy of its span can stand for a copy of it
        self.reach = reach_of(offset, dtype, shape, strides)

    def span(self) -> Span | None:
        if (span := self.storage.span(*self.reach)) is None:
            self.check_live()
        return span

    def at(self, storage: Storage, offset: int) -> View:
        return StridedView(storage, offset, self.dtype, self.shape, self.strides)

    def place(self) -> Hashable:
        return self.storage, self.offset, self.dtype, self.shape, self.strides

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, strides {self.strides}>"


def strides_of(view: View) -> Shape:
    return view.strides or c_strides(view.shape, view.dtype.itemsize)


def lies_in(view: View, order: Sequence[int]) -> bool:
    """Do its items lie without gaps, with the axes in this order, slowest first?"""
    return is_dense(view.shape, strides_of(view), view.dtype.itemsize, order)


def select(view: View, index: Any) -> View:
    """The part that an index of ints, slices, None and an ellipsis picks, as in NumPy."""
    is_simple = type(index) is int or (type(index) is slice and index.step is None)
    if is_simple and view.arrangement is None:
        return view.index(index)
    _check_fixed(view, "indexed")
    view.check_live()
    offset, steps, axis = view.offset, strides_of(view), 0
    #: Each axis of the result: its size, its stride, and which of the view's it was.
    axes: list[tuple[int, int, int | None]] = []
    for part in _spelt_out(index, view):
        if part is None:
            axes.append((1, 0, None))
            continue
        length, step = view.shape[axis], steps[axis]
        if isinstance(part, slice):
            picked = range(length)[part]
            offset += step * picked.start if picked else 0
            axes.append((len(picked), step * picked.step if len(picked) > 1 else step, axis))
        elif -length <= part < length:
            offset += step * (part % length)
        else:
            raise IndexError(
                f"Index {part} is out of range for a length of {length}, along axis {axis}."
            )
        axis += 1
    if len(axes) > MAX_DIMENSIONS:
        raise IndexError(f"A tensor has at most {MAX_DIMENSIONS} axes, not {len(axes)}.")
    shape, strides = tuple(each[0] for each in axes), tuple(each[1] for each in axes)
    sources = [each[2] for each in axes]
    if isinstance(view, ArrangedView) and None not in sources:
        order = [sources.index(each) for each in view.order if each in sources]
        if order != sorted(order) and is_dense(shape, strides, view.dtype.itemsize, order):
            spec = TensorSpec(shape, view.dtype, view.storage.kind, order)
            return ArrangedView(view.storage, offset, spec)
    return _view_at(view, offset, shape, strides)


def transposed(view: View, axes: Sequence[int] | None) -> View:
    _check_fixed(view, "transposed")
    rank, steps = len(view.shape), strides_of(view)
    order = range(rank)[::-1] if axes is None else normalize_axis_tuple(tuple(axes), rank)
    if len(order) != rank:
        raise ValueError(f"transpose takes each of the tensor's {rank} axes once, not {axes}.")
    shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (view.shape, steps))
    return _view_at(view, view.offset, shape, strides)


def may_overlap(one: View, other: View) -> bool:
    """False only if they are sure to have no byte in common."""
    first, second = one.span(), other.span()
    if first is None or second is None or not first.may_alias(second):
        return False
    try:
        is_apart = first.block is not second.block
        return is_apart or np.shares_memory(outline(one), outline(other), _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def outline(view: View) -> Array:
    """An array that lies as the view does in its block, for NumPy to reason about.

    It has no memory behind it, so nothing may read it.
    """
    # Not a void, on which NumPy 2.1 crashes if it has no "descr".
    layout = {
        "shape": view.shape,
        "strides": strides_of(view),
        "typestr": f"S{view.dtype.itemsize}",
    }
    found = {"version": 3, "data": (1 + view.offset, True), **layout}
    return np.asarray(types.SimpleNamespace(__array_interface__=found))


def _view_at(whole: View, offset: int, shape: Shape, strides: Shape) -> View:
    if 0 in shape or is_dense(shape, strides, whole.dtype.itemsize, range(len(shape))):
        return View(whole.storage, offset, whole.dtype, shape)
    return StridedView(whole.storage, offset, whole.dtype, shape, strides)


def is_dense(shape: Shape, strides: Shape, itemsize: int, order: Sequence[int]) -> bool:
    """Say whether items lie without gaps when the axes are taken in `order`, slowest first."""
    steps = c_strides(tuple(shape[axis] for axis in order), itemsize)
    return 0 in shape or all(
        shape[axis] == 1 or strides[axis] == step for axis, step in zip(order, steps)
    )


def _check_fixed(view: View, verb: str) -> None:
    if view.sizes is not None:
        view.check_plain(verb)


def _spelt_out(index: Any, view: View) -> list[int | slice | None]:
    """With an int or a slice for each axis."""
    parts = [_as_part(part) for part in (index if isinstance(index, tuple) else (index,))]
    given = sum(part is not None and part is not ... for part in parts)
    if given > len(view.shape):
        view.length()  # which refuses a 0-d tensor in its own words
        raise IndexError(f"The index is for {given} axes, but the tensor has {len(view.shape)}.")
    if parts.count(...) > 1:
        raise IndexError("An index can have only one ellipsis.")
    at = parts.index(...) if ... in parts else len(parts)
    return [*parts[:at], *[slice(None)] * (len(view.shape) - given), *parts[at + 1 :]]


def _as_part(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return operator.index(part)
    raise TypeError(
        f"A tensor's index is made of ints, slices, None and ..., not {part!r}. "
        "To pick items by a list or a mask, use its .numpy(), or a kernel."
    )
