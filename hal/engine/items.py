"""Copying and filling item by item, for views that differ in their strides or their dtypes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hal.engine.arranged import view_for
from hal.engine.blocks import Block, Span
from hal.engine.filling import fill
from hal.engine.memory import Engine
from hal.engine.queue import Queue
from hal.engine.spec import TensorSpec
from hal.engine.staging import download, staged_bytes, upload
from hal.engine.storage import Storage, View, new_view
from hal.engine.strided import StridedView, may_overlap, strides_of
from hal.plugin import Items, reach_of
from hal.tree.arrays import Shape

_MOST_AXES = 6
_MOST_BYTES = 1 << 31
#: A backend that copies only regions takes longer for this many than a trip through the host does.
_MANY_REGIONS = 4096
_UNITS = {size: np.dtype(f"u{size}") for size in (8, 4, 2, 1)}


class _Axis(NamedTuple):
    size: int
    #: The source's stride, and the target's.
    read: int
    written: int


class _Side(NamedTuple):
    block: Block
    #: Where its first item is in the block.
    offset: int
    dtype: np.dtype[Any]

    def moved(self, nbytes: int) -> "_Side":
        return _Side(self.block, self.offset + nbytes, self.dtype)


def copy_items(queue: Queue, source: View, target: View) -> None:
    """The views have one shape, no bounded size, and the queue's device. They may overlap."""
    read, written = source.span(), target.span()  # which keep both where they are
    if read is None or written is None:
        return
    is_move = source.dtype == target.dtype
    if not (is_move or _can_convert(queue.engine, source.dtype, target.dtype)):
        _through_host(queue, source, read, target)
    elif may_overlap(source, target) or not (is_move or _is_aligned(source)):
        copy_items(queue, gathered(queue, source), target)
    elif not (is_move or _is_aligned(target)):
        copy_items(queue, gathered(queue, source, dtype=target.dtype), target)
    else:
        one, other, axes = _simplified(source, read, target, written)
        if is_move:
            _move(queue, one, other, axes, source, target)
        else:
            _submit(queue, one, other, axes)


def fill_items(queue: Queue, view: View, item: bytes) -> None:
    """Set each of a view's items to these bytes."""
    if (span := view.items().span()) is None:
        return
    if span.nbytes == view.items().nbytes:
        fill(queue, span, item)
        return
    storage = Storage(queue.engine, "host", staged_bytes(queue.engine, item).block)
    copy_items(queue, StridedView(storage, 0, view.dtype, view.shape, (0,) * len(view.shape)), view)


def gathered(
    queue: Queue, view: View, order: Shape | None = None, dtype: np.dtype[Any] | None = None
) -> View:
    """Return a copy with no gaps, in C order unless another is given."""
    engine, dtype = queue.engine, view.dtype if dtype is None else dtype
    made = new_view(engine, dtype, view.shape, "device")
    if order is not None:
        made = view_for(made.storage, 0, TensorSpec(view.shape, dtype, order=order))
    copy_items(queue, view, made)
    return made


def _can_convert(engine: Engine, source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    return source.name in engine.limits.item_types and target.name in engine.limits.item_types


def _is_aligned(view: View) -> bool:
    return not math.gcd(view.offset, *strides_of(view)) % view.dtype.itemsize


def _simplified(
    source: View, read: Span, target: View, written: Span
) -> tuple[_Side, _Side, list[_Axis]]:
    """The same copy with the fewest axes, along which the target runs forwards, slowest first."""
    one = _Side(read.block, source.offset, source.dtype)
    other = _Side(written.block, target.offset, target.dtype)
    axes = []
    for size, step, stride in zip(target.shape, strides_of(source), strides_of(target)):
        if stride < 0:
            one, other = one.moved(step * (size - 1)), other.moved(stride * (size - 1))
            step, stride = -step, -stride
        axes.append(_Axis(size, step, stride))
    axes = _merged(sorted(axes, key=lambda axis: -axis.written))
    return one, other, axes or [_Axis(1, source.dtype.itemsize, target.dtype.itemsize)]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    found: list[_Axis] = []
    for size, read, written in axes:
        if found and found[-1][1:] == (read * size, written * size):
            size *= found.pop().size
        if size > 1:
            found.append(_Axis(size, read, written))
    return found


def _move(
    queue: Queue, one: _Side, other: _Side, axes: list[_Axis], source: View, target: View
) -> None:
    """Copy runs of bytes, whatever they stand for, in the widest units that fit."""
    run, axes = source.dtype.itemsize, _merged(axes)
    if axes and axes[-1][1:] == (run, run):
        run *= axes.pop().size
    if not axes:
        queue.copy(*(Span(side.block, side.offset, side.offset + run) for side in (one, other)))
        return
    common = math.gcd(run, one.offset, other.offset, *(n for axis in axes for n in axis[1:]))
    known = queue.engine.limits.item_types
    for size, unit in _UNITS.items():
        if not common % size and unit.name in known:
            axes += [_Axis(run // size, size, size)] * (run > size)
            _submit(queue, one._replace(dtype=unit), other._replace(dtype=unit), axes)
            return
    read, written = source.span(), target.span()
    assert read is not None
    assert written is not None
    has_gaps = written.nbytes > target.nbytes
    if has_gaps or target.nbytes < run * _MANY_REGIONS or queue.timeline.captured is not None:
        starts = _offsets(one, [(axis.size, axis.read) for axis in axes])
        ends = _offsets(other, [(axis.size, axis.written) for axis in axes])
        regions = [(start, end, run) for start, end in zip(starts, ends)]
        arguments = read.block.memory, written.block.memory, regions
        queue.submit([read, *[written] * has_gaps], [written], "hal_copy", arguments)
    else:
        _through_host(queue, source, read, target)


def _offsets(side: _Side, axes: list[tuple[int, int]]) -> list[int]:
    offsets = np.array(side.block.offset + side.offset, np.int64)
    for size, stride in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride)
    found: list[int] = offsets.ravel().tolist()
    return found


def _through_host(queue: Queue, source: View, read: Span, target: View) -> None:
    queue.check_not_captured()
    download(queue, read, data := np.empty(read.nbytes, np.uint8))
    first = source.offset - read.start
    array = np.ndarray(source.shape, source.dtype, data, first, strides_of(source))
    with np.errstate(all="ignore"):
        array = array.astype(target.dtype, copy=False)
    strides, written = strides_of(target), target.span()
    assert written is not None
    if written.nbytes == target.nbytes and min(strides, default=0) >= 0:
        upload(queue, written, array.transpose(np.argsort(strides)[::-1]))
        return
    spare = new_view(queue.engine, target.dtype, target.shape, "device")
    assert spare.storage.block is not None
    upload(queue, spare.storage.block.whole(), array)
    copy_items(queue, spare, target)


def _submit(queue: Queue, one: _Side, other: _Side, axes: list[_Axis]) -> None:
    limits = queue.engine.limits
    *rest, last = axes
    # The source's fastest axis goes beside the target's, so that a backend can copy in tiles.
    if rest and abs((fastest := min(rest, key=lambda axis: abs(axis.read))).read) < abs(last.read):
        rest.remove(fastest)
        axes = [*rest, fastest, last]
    most = min(limits.max_binding_bytes, _MOST_BYTES) - limits.alignment
    for source, target, (shape, steps, strides) in _parts(one, other, axes, most):
        read, read_items = _described(source, shape, steps, limits.alignment)
        written, written_items = _described(target, shape, strides, limits.alignment)
        # What lies between the items keeps its past, with any failure.
        has_gaps = written.nbytes > math.prod(shape) * target.dtype.itemsize
        reads = [read, written] if has_gaps else [read]
        queue.submit(reads, [written], "hal_copy_items", (read_items, written_items))


def _parts(
    one: _Side, other: _Side, axes: list[_Axis], most: int
) -> Iterator[tuple[_Side, _Side, tuple[Shape, ...]]]:
    """Cut a copy into parts that a backend takes, each with its shape and both sides' strides."""
    reaches = [(size - 1) * max(abs(read), written) for size, read, written in axes]
    if len(axes) > _MOST_AXES:
        (size, read, written), *rest = axes
        for index in range(size):
            yield from _parts(one.moved(index * read), other.moved(index * written), rest, most)
    elif sum(reaches) + max(one.dtype.itemsize, other.dtype.itemsize) > most:
        size, read, written = axes[at := reaches.index(max(reaches))]
        for start, stop in ((0, size // 2), (size // 2, size)):
            half = [*axes[:at], _Axis(stop - start, read, written), *axes[at + 1 :]]
            yield from _parts(one.moved(start * read), other.moved(start * written), half, most)
    else:
        yield one, other, tuple(zip(*axes))


def _described(side: _Side, shape: Shape, strides: Shape, alignment: int) -> tuple[Span, Items]:
    block, offset, dtype = side
    start, stop = reach_of(offset, dtype, shape, strides)
    items = Items(block.memory, block.offset + offset, dtype, shape, strides)
    return Span(block, start - start % alignment, stop), items  # as a backend would bind it
