"""Whole trees, to and from a device."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hal.device.checks import check_out, device_dtype
from hal.device.staging import upload_with
from hal.device.stream import Stream
from hal.device.tensor import Claim, Tensor
from hal.tree.copying import copy_array, copy_of
from hal.tree.flatten import Flat
from hal.tree.layout import ALIGNMENT, Layout
from hal.tree.nodes import first_difference
from hal.tree.outline import Outline

if TYPE_CHECKING:
    from hal.device.device import Device

#: Small leaves share allocations, of a size that does little harm if one leaf keeps it alive.
_SMALL_BYTES = 64 << 10
_PACK_BYTES = 1 << 20


def put(device: "Device", tree: Any, stream: Stream | None) -> Any:
    flat = Flat(tree, "tree")
    flat.check_dtypes()
    dtypes = {dtype: device_dtype(dtype) for dtype in {leaf.dtype for leaf in flat.arrays}}
    tensors = list(flat.arrays)
    packs: list[list[int]] = [[]]
    room = _PACK_BYTES
    for index, leaf in enumerate(flat.arrays):
        if type(leaf) is np.ndarray and leaf.nbytes < _SMALL_BYTES:
            if room < leaf.nbytes:
                packs.append([])
                room = _PACK_BYTES
            packs[-1].append(index)
            room -= leaf.nbytes + ALIGNMENT
        else:
            tensors[index] = Tensor._allocate(device, dtypes[leaf.dtype], leaf.shape, "device")
            tensors[index].write(leaf, stream=stream)
    for pack in packs:
        arrays = [flat.arrays[index] for index in pack]
        for index, tensor in zip(pack, _put_packed(device, arrays, dtypes, stream)):
            tensors[index] = tensor
    return Outline(flat.node, flat.ties).build(tensors, flat.values)


def _put_packed(
    device: "Device", arrays: list[Any], dtypes: dict[Any, Any], stream: Stream | None
) -> list[Tensor]:
    specs = [(dtypes[array.dtype], array.shape) for array in arrays]
    layout = Layout.of(specs)
    pack = Tensor._allocate(device, np.dtype(np.uint8), (layout.nbytes,), "device")

    def fill(memory: Any, offset: int) -> None:
        for view, array in zip(layout.views(memory[offset:]), arrays):
            view[...] = array

    span, timeline = pack._for_host("written", stream)
    if span is not None:
        upload_with(device._context, timeline, span, fill)
    block = pack._claim.block
    return [
        Tensor(Claim(device, "device", block), offset, *spec)
        for offset, spec in zip(layout.offsets(), specs)
    ]


def get(device: "Device", tree: Any, out: Any, stream: Stream | None) -> Any:
    flat = Flat(tree, "tree")
    flat.check_dtypes()
    flat.check_readable()

    def read(leaf: Any, target: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.numpy(target, stream=stream if leaf.device is device else None)
        return copy_of(leaf) if target is None else copy_array(target, leaf)

    if out is None:
        arrays = [read(leaf, None) for leaf in flat.arrays]
        return Outline(flat.node, flat.ties).build(arrays, flat.values)
    for leaf, target in _pair_up(flat, Flat(out, "out")):
        read(leaf, target)
    return out


def _pair_up(flat: Flat, out: Flat) -> list[tuple[Any, Any]]:
    """Match each of the caller's arrays with its source, refusing before anything is written."""
    if flat.node != out.node:
        difference = first_difference(flat.node, out.node, out.label)
        raise ValueError(f"out must have the tree's structure, but {difference}.")
    if out.has_foreign:
        raise TypeError("out must hold NumPy arrays only. For a CPU torch tensor, pass .numpy().")
    sources: dict[int, int] = {}
    for source, target in zip(flat.leaf_indices(), out.leaf_indices()):
        if sources.setdefault(target, source) != source:
            raise ValueError(
                f"{out.path(target)} is also another leaf of out, and cannot hold both. "
                "Give each an array of its own."
            )
        leaf = flat.arrays[source]
        try:
            check_out("", out.arrays[target], leaf.shape, leaf.dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{out.path(target)}{error}") from None
    return [(flat.arrays[source], out.arrays[target]) for target, source in sources.items()]
