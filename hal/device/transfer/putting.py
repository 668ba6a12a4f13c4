"""A tree, to the device."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.device.borrowing import borrower
from hal.device.checks import device_dtype
from hal.device.copies import may_alias
from hal.device.spec import TensorSpec
from hal.device.staging import check_not_captured, upload_with
from hal.device.stream import Stream
from hal.device.tensor import Claim, Tensor
from hal.device.timeline import Timeline
from hal.device.transfer.allocation import SMALL_BYTES, all_or_nothing, allocate, packs
from hal.device.transfer.batches import Pair, packer, write_all
from hal.device.transfer.matching import check_targets, check_tensors, pair_up
from hal.tree.flatten import Flat
from hal.tree.layout import Layout
from hal.tree.outline import Outline

if TYPE_CHECKING:
    from hal.device.device import Device


def put(device: "Device", tree: Any, out: Any, keep_order: bool, stream: Stream | None) -> Any:
    context, timeline = device._context, device._timeline_of(stream)
    flat = Flat(tree, "tree", borrower(device, timeline))
    flat.check_dtypes()
    leaves = flat.arrays
    for index, leaf in enumerate(leaves if flat.has_tensors else ()):
        if isinstance(leaf, TensorSpec) or (isinstance(leaf, Tensor) and leaf.freed):
            leaf._check_host_access("read", flat.path(index))
    if timeline.captured is not None and np.ndarray in map(type, leaves):
        check_not_captured(timeline)
    if out is not None:
        targets = Flat(out, "out")
        sources = pair_up(flat, targets)
        check_tensors(context, targets)
        pairs = [(targets.arrays[target], leaves[source]) for target, source in sources.items()]
        if flat.has_tensors:
            pairs = [_rearranged(*pair, stream) for pair in pairs]
        check_targets(flat, targets, sources, pairs)
        if len(pairs) > 1 and (flat.has_tensors or context.shares.live):
            _detach_sources(device, stream, pairs)
        _write(device, timeline, stream, pairs)
        return out

    made: dict[int, Tensor] = {}
    with all_or_nothing(made):
        if not (keep_order or "hal_layout" in context.hooks.present):
            _put_small(device, timeline, leaves, made)
        if len(made) < len(leaves):
            rest = (index for index in range(len(leaves)) if index not in made)
            specs = {index: _spec_for(leaves[index], keep_order) for index in rest}
            allocate(device, timeline, specs, made)
            _write(device, timeline, stream, [(made[index], leaves[index]) for index in specs])
    tensors = list(map(made.__getitem__, range(len(leaves))))
    return Outline(flat.node, flat.ties).build(tensors, flat.values)


def _detach_sources(
    device: "Device", stream: Stream | None, pairs: list[tuple[Tensor, Any]]
) -> None:
    """A source that is also a target must be read before it is written."""
    claims = {tensor._claim for tensor, _ in pairs}
    shared = [span for tensor, _ in pairs if (span := tensor._span()) and span[0].shares]
    views = [
        block.view[block.offset :][start:stop]
        for block, start, stop in shared
        if block.view is not None
    ]
    for index, (tensor, leaf) in enumerate(pairs):
        if not isinstance(leaf, Tensor):
            if any(np.may_share_memory(leaf, view) for view in views):
                pairs[index] = tensor, leaf.copy()
        elif leaf is not tensor and (
            leaf._claim in claims
            or ((own := leaf._span()) and any(may_alias(own, span) for span in shared))
        ):
            pairs[index] = tensor, put(device, leaf, None, False, stream)


def _rearranged(tensor: Tensor, leaf: Any, stream: Stream | None) -> tuple[Tensor, Any]:
    """Bring a tensor to the host if it lies differently in memory from its target."""
    if not isinstance(leaf, Tensor) or leaf._arrangement == tensor._arrangement:
        return tensor, leaf
    own_stream = stream if leaf.device is tensor.device else None
    return tensor._kept("device"), leaf.device.get(leaf._kept("device"), stream=own_stream)


def _spec_for(leaf: Any, keep_order: bool) -> TensorSpec:
    if keep_order or isinstance(leaf, Tensor):
        spec = TensorSpec.of(leaf)
        return TensorSpec(spec.shape, spec.dtype, order=spec.order)
    return TensorSpec(leaf.shape, leaf.dtype)


def _write(
    device: "Device", timeline: Timeline, stream: Stream | None, pairs: list[tuple[Tensor, Any]]
) -> None:
    def from_host() -> Iterator[Pair]:
        for tensor, leaf in pairs:
            if type(leaf) is not np.ndarray:
                tensor.copy_from(leaf, stream=stream)
            elif type(tensor) is Tensor and leaf.dtype == tensor._dtype:
                yield tensor, leaf
            else:
                yield from tensor._writes(leaf.astype(tensor._dtype, copy=False))

    write_all(device._context, timeline, from_host())


def _put_small(
    device: "Device", timeline: Timeline, leaves: list[Any], made: dict[int, Tensor]
) -> None:
    """The fast twin of `allocate` and `_write`, which fills each block in one go."""
    sizes = [leaf.nbytes if type(leaf) is np.ndarray else SMALL_BYTES for leaf in leaves]
    dtypes = {dtype: device_dtype(dtype) for dtype in {leaf.dtype for leaf in leaves}}
    for pack in packs([index for index, size in enumerate(sizes) if size < SMALL_BYTES], sizes):
        arrays = [leaves[index] for index in pack]
        specs = [(dtypes[array.dtype], array.shape) for array in arrays]
        layout = Layout.of(specs)
        whole = made[pack[0]] = Tensor._allocate(device, np.dtype("u1"), (layout.nbytes,), "device")
        if span := whole._span():
            upload_with(device._context, timeline, span, packer(layout, arrays))
        for index, offset, (dtype, shape) in zip(pack, layout.offsets(), specs):
            made[index] = Tensor(Claim(device, "device", whole._claim.block), offset, dtype, shape)
        whole.free()
