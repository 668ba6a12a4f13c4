"""Moving many arrays in few commands."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from hal._native.terms import ALIGNMENT
from hal.engine import registered
from hal.engine.blocks import Span
from hal.engine.queue import Queue
from hal.engine.staging import Access, download, read_in_place, staged, upload
from hal.engine.storage import View
from hal.plugin import Memory, Region
from hal.transfer.allocation import SMALL_BYTES, packs
from hal.tree.arrays import Array
from hal.tree.copying import copy_array
from hal.tree.layout import Layout, spec_of

#: A view in C order, and an array of its shape and dtype.
Pair: TypeAlias = tuple[View, Array]
#: A span, its array, and how many of the bytes after the span are only padding.
_Batch: TypeAlias = list[tuple[Span, Array, int]]

_BATCHES_AHEAD = 4


def packer(layout: Layout, arrays: list[Array]) -> Access:
    """A function that writes the arrays to mapped memory, as `layout` places them."""

    def pack(memory: Any, at: int) -> None:
        for view, array in zip(layout.views(memory[at:]), arrays):
            copy_array(view, array)

    return pack


def write_all(queue: Queue, pairs: Iterable[Pair]) -> None:
    """The tensors do not overlap."""
    alone, batches = _sorted_out(pairs)
    registered.expect(queue.engine, (array for span, array, _ in alone if span.block.view is None))
    total = sum(array.nbytes for _, array, _ in alone)
    for span, array, _ in alone:
        upload(queue, span, array, total)
    for batch in batches:
        arrays = [array for _, array, _ in batch]
        layout = Layout.of(map(spec_of, arrays))
        source = staged(queue.engine, layout.nbytes, packer(layout, arrays))
        for memory, (spans, regions) in _by_memory(batch, layout, source, 0).items():
            queue.submit([source], spans, "hal_copy", (source.block.memory, memory, regions))
        queue.pace(layout.nbytes)


def read_all(queue: Queue, pairs: Iterable[Pair]) -> None:
    alone, batches = _sorted_out(pairs)
    pending: deque[tuple[Span, Any]] = deque()
    for batch in batches:
        layout = Layout.of(spec_of(array) for _, array, _ in batch)
        target = queue.engine.allocate(layout.nbytes, "host").whole()
        # Reading what lies between leaves does no harm, even if it is not padding.
        for memory, (spans, regions) in _by_memory(batch, layout, target, ALIGNMENT - 1).items():
            backwards = [(start, to, size) for to, start, size in regions]
            writes = [target.part(to - target.offset, size) for to, _, size in regions]
            queue.submit(spans, writes, "hal_copy", (memory, target.block.memory, backwards))
        queue.checkpoint()

        def consume(view: Any, at: int, layout: Layout = layout, batch: _Batch = batch) -> None:
            for source, (_, array, _) in zip(layout.views(view[at:]), batch):
                copy_array(array, source)

        pending.append((target, consume))
        if len(pending) == _BATCHES_AHEAD:
            read_in_place(queue, *pending.popleft())
    while pending:
        read_in_place(queue, *pending.popleft())
    for span, array, _ in alone:
        download(queue, span, array)


def _sorted_out(pairs: Iterable[Pair]) -> tuple[_Batch, Iterator[_Batch]]:
    """Those that go one by one, being large or mapped, and batches of the rest."""
    alone: _Batch = []
    small: _Batch = []
    for view, array in pairs:
        if (span := view.span()) is not None:
            is_small = span.block.view is None and view.nbytes < SMALL_BYTES
            padding = -span.stop % ALIGNMENT if span.stop == view.storage.stop else 0
            (small if is_small else alone).append((span, array, padding))
    if len(small) == 1:
        alone.append(small.pop())
    groups = packs(range(len(small)), [array.nbytes for _, array, _ in small])
    return alone, ([small[index] for index in group] for group in groups)


def _by_memory(
    batch: _Batch, layout: Layout, staging: Span, gap: int
) -> dict[Memory, tuple[list[Span], list[Region]]]:
    """Each allocation's spans, and the regions that copy to them.

    Leaves that lie in one block as they do in `layout` become one of each, if only padding or at
    most `gap` bytes are between them.
    """
    runs: list[list[Any]] = []
    run: list[Any] = [None]
    reach = 0
    for (span, _, padding), offset in zip(batch, layout.offsets()):
        block, start, stop = span.block, span.start, span.stop
        if block is run[0] and start <= reach and start - run[1] == offset - run[3]:
            run[2] = stop
        else:
            runs.append(run := [block, start, stop, offset])
        reach = stop + max(padding, gap)
    groups: dict[Memory, tuple[list[Span], list[Region]]] = defaultdict(lambda: ([], []))
    for block, start, stop, offset in runs:
        spans, regions = groups[block.memory]
        spans.append(Span(block, start, stop))
        regions.append((staging.offset + offset, block.offset + start, stop - start))
    return groups
