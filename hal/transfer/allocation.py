"""Allocating many tensors in few blocks."""

from collections.abc import Iterator, Sequence

from hal._native.terms import ALIGNMENT
from hal.engine.arranged import empty_bounded, extent, view_for
from hal.engine.blocks import Block
from hal.engine.memory import Engine
from hal.engine.queue import Queue
from hal.engine.spec import TensorSpec
from hal.engine.storage import Storage, View
from hal.plugin import Kind

#: Small leaves share blocks, of a size that does little harm if one leaf keeps it alive.
SMALL_BYTES = 64 << 10
_PACK_BYTES = 1 << 20


def device_spec(engine: Engine, spec: TensorSpec) -> TensorSpec:
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"A TensorSpec is needed, not {spec!r}. For an array, use TensorSpec.of().")
    if spec.order is not None:
        return spec
    order = None
    if "hal_layout" in engine.hooks.present:
        with engine.lock:
            engine.check_open()
            order = engine.hooks.hal_layout(spec.bounds, spec.dtype)
    return TensorSpec(spec.shape, spec.dtype, spec.kind, order or "C")


def packs(indices: Sequence[int], sizes: Sequence[int]) -> Iterator[list[int]]:
    """Group leaves, given by their places in `sizes`, so that each group fits one block."""
    pack: list[int] = []
    room = _PACK_BYTES
    for index in indices:
        size = sizes[index]
        if size >= SMALL_BYTES:
            yield [index]
            continue
        if room < size:
            yield pack
            pack, room = [], _PACK_BYTES
        pack.append(index)
        room -= size + -size % ALIGNMENT
    if pack:
        yield pack


def block_for(engine: Engine, nbytes: int, kind: Kind, count: int) -> Block | None:
    """Allocate for this many storages. One that shares its block cannot move out of it."""
    if not nbytes:
        engine.check_open()
        return None
    block = engine.allocate(nbytes, kind)
    block.pins += count > 1
    return block


def free_all(views: dict[int, View]) -> None:
    """After an error, whose traceback would keep them alive."""
    for view in views.values():
        view.storage.free()


def allocate(queue: Queue, specs: dict[int, TensorSpec], made: dict[int, View]) -> None:
    """Add a view to `made` for each spec. A bounded one starts out empty."""
    engine = queue.engine
    known = {spec: device_spec(engine, spec) for spec in set(specs.values())}
    lengths = {spec: extent(spec, engine.limits.alignment)[1] for spec in known}
    keys, wanted = list(specs), list(specs.values())
    sizes = [lengths[spec] for spec in wanted]
    kinds: set[Kind] = {spec.kind for spec in known}
    for kind in sorted(kinds):
        for pack in packs([i for i, spec in enumerate(wanted) if spec.kind == kind], sizes):
            offsets = [0]
            for index in pack:
                offsets.append(offsets[-1] + sizes[index] + -sizes[index] % ALIGNMENT)
            block = block_for(engine, offsets[-2] + sizes[pack[-1]], kind, len(pack))
            for index, offset in zip(pack, offsets):
                storage = Storage(engine, kind, block, offset + sizes[index])
                made[keys[index]] = view_for(storage, offset, known[wanted[index]])
            del block  # as in `free_all`
    if queue.timeline.captured is not None:  # the tensors are new now, and not at each replay
        queue = Queue(engine, engine.default_timeline())
    for key in keys:
        empty_bounded(queue, made[key])
