"""Moving many arrays in few commands."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from hal._native.terms import ALIGNMENT
from hal.device import registered
from hal.device.commands import checkpoint, pace, submit
from hal.device.context import Block, Context, Span
from hal.device.copies import staged
from hal.device.staging import Access, download, read_in_place, upload
from hal.device.tensor import Tensor
from hal.device.timeline import Timeline
from hal.device.transfer.allocation import SMALL_BYTES, packs
from hal.plugin import Memory, Region
from hal.tree.arrays import Array
from hal.tree.copying import copy_array
from hal.tree.layout import Layout, spec_of

#: A tensor in C order, and an array of its shape and dtype.
Pair: TypeAlias = tuple[Tensor, Array]
_Batch: TypeAlias = list[tuple[Span, Array]]

_BATCHES_AHEAD = 4


def packer(layout: Layout, arrays: list[Array]) -> Access:
    """A function that writes the arrays to mapped memory, as `layout` places them."""

    def pack(memory: Any, at: int) -> None:
        for view, array in zip(layout.views(memory[at:]), arrays):
            copy_array(view, array)

    return pack


def write_all(context: Context, timeline: Timeline, pairs: Iterable[Pair]) -> None:
    """The tensors do not overlap."""
    alone, batches = _sorted_out(pairs)
    registered.expect(context, (array for span, array in alone if span[0].view is None))
    for span, array in alone:
        upload(context, timeline, span, array)
    for batch in batches:
        layout = Layout.of(spec_of(array) for _, array in batch)
        block = staged(context, layout.nbytes, packer(layout, [array for _, array in batch]))
        for memory, (spans, regions) in _by_memory(batch, layout, block, 0).items():
            arguments = block.memory, memory, regions
            reads = [(block, 0, layout.nbytes)]
            submit(context, timeline, (reads, spans, "hal_copy", arguments, None))
        pace(context, timeline, layout.nbytes)


def read_all(context: Context, timeline: Timeline, pairs: Iterable[Pair]) -> None:
    alone, batches = _sorted_out(pairs)
    pending: deque[tuple[Span, Any]] = deque()
    for batch in batches:
        layout = Layout.of(spec_of(array) for _, array in batch)
        block = context.allocate(layout.nbytes, "host")
        # Reading the padding between leaves does no harm, and saves keeping track of it.
        for memory, (spans, regions) in _by_memory(batch, layout, block, ALIGNMENT - 1).items():
            arguments = memory, block.memory, [(start, to, size) for to, start, size in regions]
            writes = [(block, to - block.offset, to - block.offset + n) for to, _, n in regions]
            submit(context, timeline, (spans, writes, "hal_copy", arguments, None))
        checkpoint(context, timeline)

        def consume(view: Any, at: int, layout: Layout = layout, batch: _Batch = batch) -> None:
            for source, (_, array) in zip(layout.views(view[at:]), batch):
                copy_array(array, source)

        pending.append(((block, 0, layout.nbytes), consume))
        if len(pending) == _BATCHES_AHEAD:
            read_in_place(context, timeline, *pending.popleft())
    while pending:
        read_in_place(context, timeline, *pending.popleft())
    for span, array in alone:
        download(context, timeline, span, array)


def _sorted_out(pairs: Iterable[Pair]) -> tuple[_Batch, Iterator[_Batch]]:
    """Those that go one by one, being large or mapped, and batches of the rest."""
    alone: _Batch = []
    small: _Batch = []
    for tensor, array in pairs:
        if (span := tensor._span()) is not None:
            is_small = span[0].view is None and tensor._nbytes < SMALL_BYTES
            (small if is_small else alone).append((span, array))
    if len(small) == 1:
        alone.append(small.pop())
    groups = packs(range(len(small)), [array.nbytes for _, array in small])
    return alone, ([small[index] for index in group] for group in groups)


def _by_memory(
    batch: _Batch, layout: Layout, staging: Block, gap: int
) -> dict[Memory, tuple[list[Span], list[Region]]]:
    """Each allocation's spans, and the regions that copy to them.

    Leaves that lie in one block as they do in `layout`, at most `gap` apart, become one of each.
    """
    runs: list[list[Any]] = []
    run: list[Any] = [None]
    for ((block, start, stop), _), offset in zip(batch, layout.offsets()):
        if block is run[0] and start - run[2] <= gap and start - run[1] == offset - run[3]:
            run[2] = stop
        else:
            runs.append(run := [block, start, stop, offset])
    groups: dict[Memory, tuple[list[Span], list[Region]]] = defaultdict(lambda: ([], []))
    for block, start, stop, offset in runs:
        spans, regions = groups[block.memory]
        spans.append((block, start, stop))
        regions.append((staging.offset + offset, block.offset + start, stop - start))
    return groups
