"""A tree, to the device."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from hal.engine.checks import as_source, device_dtype
from hal.engine.queue import Queue
from hal.engine.spec import TensorSpec
from hal.engine.staging import upload, upload_with
from hal.engine.storage import Storage, View, new_view
from hal.interop.consumer import consumer_for
from hal.transfer.allocation import SMALL_BYTES, allocate, block_for, free_all, packs
from hal.transfer.batches import Pair, packer, write_all
from hal.transfer.copying import copy, need_host
from hal.transfer.getting import queue_on, read
from hal.transfer.matching import check_sources, check_targets, check_tensors, flatten, pair_up
from hal.tree.arrays import DeviceArray
from hal.tree.flatten import Flat
from hal.tree.layout import Layout
from hal.tree.outline import Outline

#: Each target, with the array or the view that goes in it.
_Pairs: TypeAlias = list[tuple[View, Any]]


def put(queue: Queue, tree: Any, keep_order: bool, wrap: Callable[[View], Any]) -> Any:
    """Return the tree with new tensors, which `wrap` makes of views."""
    is_in_c_order = not (keep_order or "hal_layout" in queue.engine.hooks.present)
    made: dict[int, View] = {}
    try:
        if type(tree) is np.ndarray and is_in_c_order and tree.dtype.kind in "biufc":
            made[0] = new_view(queue.engine, device_dtype(tree.dtype), tree.shape, "device")
            write(queue, made[0], tree)
            return wrap(made[0])
        flat = _sources(queue, tree)
        leaves = flat.arrays
        if is_in_c_order:
            _put_small(queue, leaves, made)
        if len(made) < len(leaves):
            _put_rest(queue, leaves, keep_order, made)
    except BaseException:
        free_all(made)
        raise
    tensors = [wrap(made[index]) for index in range(len(leaves))]
    return Outline(flat.node, flat.ties).build(tensors, flat.values)


def put_into(queue: Queue, tree: Any, out: Any) -> None:
    """Fill the tensors of `out`."""
    flat, targets = _sources(queue, tree), flatten(out, "out")
    sources = pair_up(flat, targets)
    check_tensors(queue.engine, targets)
    pairs = [(targets.arrays[target], flat.arrays[source]) for target, source in sources.items()]
    if flat.has_tensors:
        pairs = [_rearranged(queue, *pair) for pair in pairs]
    check_targets(flat, targets, sources, pairs)
    if len(pairs) > 1 and (flat.has_tensors or queue.engine.shares.live):
        _detach_sources(queue, pairs)
    _write_pairs(queue, pairs)


def write(queue: Queue, view: View, array: Any) -> None:
    """One array, of any library, to one view of the queue's device."""
    if type(array) is not np.ndarray and view.sizes is None:
        # Another library's array needs no trip through the host, if it is one to one.
        consume = consumer_for(queue)
        source = None if consume is None else consume(array)
        if source is not None and source.dtype == view.dtype and source.shape == view.shape:
            copy(queue, source, view)
            return
    if view.storage.kind == "storage":
        view.check_host_access("written")
    if queue.timeline.captured is not None:
        queue.check_not_captured()
    span = view.span()
    if not (type(array) is np.ndarray and array.shape == view.shape and array.dtype == view.dtype):
        array = as_source(array, view.shape if view.sizes is None else None, view.dtype)
    if view.arrangement is not None:
        put_into(queue, array, DeviceArray(view))
    elif span is not None:
        upload(queue, span, array)


def duplicate(queue: Queue, view: View) -> View:
    """Return a copy on the queue's device."""
    copied: View = put(queue, DeviceArray(view), False, lambda made: made)
    return copied


def borrower_for(queue: Queue) -> Callable[[Any], DeviceArray[View] | None] | None:
    """What a `Flat` takes, so that other libraries' arrays on this device are used in place."""
    consume = consumer_for(queue)
    return consume and functools.partial(_as_leaf, consume)


def _sources(queue: Queue, tree: Any) -> Flat:
    flat = flatten(tree, "tree", borrower_for(queue))
    flat.check_dtypes()
    check_sources(flat, by_host=False)
    if queue.timeline.captured is not None and np.ndarray in map(type, flat.arrays):
        queue.check_not_captured()
    return flat


def _as_leaf(consume: Callable[[Any], View | None], item: Any) -> DeviceArray[View] | None:
    view = consume(item)
    return None if view is None else DeviceArray(view)


def _detach_sources(queue: Queue, pairs: _Pairs) -> None:
    """A source that is also a target must be read before it is written."""
    storages = {view.storage for view, _ in pairs}
    shared = [span for view, _ in pairs if (span := view.span()) and span.block.shares]
    mapped = [
        span.block.view[span.offset :][: span.nbytes]
        for span in shared
        if span.block.view is not None
    ]
    for index, (view, leaf) in enumerate(pairs):
        if not isinstance(leaf, View):
            if any(np.may_share_memory(leaf, each) for each in mapped):
                pairs[index] = view, leaf.copy()
        elif leaf is not view and (
            leaf.storage in storages or ((own := leaf.span()) and any(map(own.may_alias, shared)))
        ):
            pairs[index] = view, duplicate(queue, leaf)


def _rearranged(queue: Queue, view: View, leaf: Any) -> tuple[View, Any]:
    """Bring a tensor to the host if its target can take it only from there."""
    if not (isinstance(leaf, View) and need_host(leaf, view)):
        return view, leaf
    own = queue_on(leaf.storage.engine, queue)
    return view.kept("device"), read(own, leaf.kept("device"))


def _spec_for(leaf: Any, keep_order: bool) -> TensorSpec:
    if keep_order or isinstance(leaf, View):
        spec = leaf.spec() if isinstance(leaf, View) else TensorSpec.of(leaf)
        return TensorSpec(spec.shape, spec.dtype, order=spec.order)
    return TensorSpec(leaf.shape, leaf.dtype)


def _write_pairs(queue: Queue, pairs: _Pairs) -> None:
    from_host: list[Pair] = []
    scattered: list[tuple[View, View]] = []
    for view, leaf in pairs:
        if type(leaf) is not np.ndarray:
            view, leaf = _rearranged(queue, view, leaf)
        if type(leaf) is not np.ndarray:
            copy(queue, leaf, view)
        elif view.arrangement is None and leaf.dtype == view.dtype:
            from_host.append((view, leaf))
        else:
            if view.is_strided:
                scattered.append((new_view(queue.engine, view.dtype, view.shape, "device"), view))
                view = scattered[-1][0]
            from_host += view.writes(leaf.astype(view.dtype, copy=False))
    write_all(queue, from_host)
    for spare, view in scattered:
        copy(queue, spare, view)


def _put_rest(queue: Queue, leaves: list[Any], keep_order: bool, made: dict[int, View]) -> None:
    rest = [index for index in range(len(leaves)) if index not in made]
    allocate(queue, {index: _spec_for(leaves[index], keep_order) for index in rest}, made)
    _write_pairs(queue, [(made[index], leaves[index]) for index in rest])


def _put_small(queue: Queue, leaves: list[Any], made: dict[int, View]) -> None:
    """What `allocate` and `_write_pairs` would do, filling each block in one go."""
    engine = queue.engine
    sizes = [leaf.nbytes if type(leaf) is np.ndarray else SMALL_BYTES for leaf in leaves]
    dtypes = {dtype: device_dtype(dtype) for dtype in {leaf.dtype for leaf in leaves}}
    for pack in packs([index for index, size in enumerate(sizes) if size < SMALL_BYTES], sizes):
        arrays = [leaves[index] for index in pack]
        specs = [(dtypes[array.dtype], array.shape) for array in arrays]
        layout = Layout.of(specs)
        block = block_for(engine, layout.nbytes, "device", len(pack))
        for index, offset, (dtype, shape) in zip(pack, layout.offsets(), specs):
            storage = Storage(engine, "device", block, offset + sizes[index])
            made[index] = View(storage, offset, dtype, shape)
        if block is not None:
            upload_with(queue, block.whole(), packer(layout, arrays))
        del block  # as in `free_all`
