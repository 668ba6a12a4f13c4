"""Allocating many tensors in few blocks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hal._native.terms import ALIGNMENT
from hal.device.arranged import ArrangedTensor, extent, tensor_for
from hal.device.context import Context
from hal.device.spec import TensorSpec
from hal.device.tensor import Claim, Tensor
from hal.device.timeline import Timeline
from hal.plugin import Kind

if TYPE_CHECKING:
    from hal.device.device import Device

#: Small leaves share blocks, of a size that does little harm if one leaf keeps it alive.
SMALL_BYTES = 64 << 10
_PACK_BYTES = 1 << 20


def device_spec(context: Context, spec: TensorSpec) -> TensorSpec:
    if not isinstance(spec, TensorSpec):
        raise TypeError(f"A TensorSpec is needed, not {spec!r}. For an array, use TensorSpec.of().")
    if spec.order is not None:
        return spec
    order = None
    if "hal_layout" in context.hooks.present:
        with context.lock:
            context.check_open()
            order = context.hooks.hal_layout(spec.bounds, spec.dtype)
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


@contextlib.contextmanager
def all_or_nothing(tensors: dict[int, Tensor]) -> Iterator[None]:
    """Free the tensors made so far on an error, whose traceback would keep them alive."""
    try:
        yield
    except BaseException:
        for tensor in tensors.values():
            tensor.free()
        raise


def allocate(
    device: "Device", timeline: Timeline, specs: dict[int, TensorSpec], made: dict[int, Tensor]
) -> None:
    """Add a tensor to `made` for each spec. A bounded one starts out empty."""
    context = device._context
    known = {spec: device_spec(context, spec) for spec in set(specs.values())}
    lengths = {spec: extent(spec, context.limits.alignment)[1] for spec in known}
    keys, wanted = list(specs), list(specs.values())
    sizes = [lengths[spec] for spec in wanted]
    kinds: set[Kind] = {spec.kind for spec in known}
    for kind in sorted(kinds):
        for pack in packs([i for i, spec in enumerate(wanted) if spec.kind == kind], sizes):
            offsets = [0]
            for index in pack:
                offsets.append(offsets[-1] + sizes[index] + -sizes[index] % ALIGNMENT)
            nbytes = offsets[-2] + sizes[pack[-1]]
            whole = made[keys[pack[0]]] = Tensor._allocate(device, np.dtype("u1"), (nbytes,), kind)
            for index, offset in zip(pack, offsets):
                claim = Claim(device, kind, whole._claim.block)
                made[keys[index]] = tensor_for(claim, offset, known[wanted[index]])
            whole.free()
    if timeline.captured is not None:  # the tensors are new now, and not at each replay
        timeline = context.default_timeline()
    for key in keys:
        if isinstance(tensor := made[key], ArrangedTensor):
            tensor._empty(timeline)
