"""A tree, from the device."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.device.arranged import ArrangedTensor
from hal.device.checks import check_out
from hal.device.commands import shares_of
from hal.device.context import Span
from hal.device.staging import check_not_captured
from hal.device.stream import Stream
from hal.device.tensor import Tensor
from hal.device.transfer.batches import Pair, read_all
from hal.device.transfer.matching import check_arrays_apart, pair_up
from hal.errors import CorruptDataError
from hal.tree.arrays import Array, Shape
from hal.tree.copying import copy_array, copy_of
from hal.tree.flatten import Flat
from hal.tree.outline import Outline

if TYPE_CHECKING:
    from hal.device.device import Device


class Download:
    """Making one checks all that can be checked without the device. `run` does the rest."""

    def __init__(self, device: "Device", tree: Any, out: Any) -> None:
        self._device = device
        self._flat = flat = Flat(tree, "tree")
        flat.check_dtypes()
        self._out, self._targets = out, None
        if out is not None:
            flat.check_readable()
            self._targets = targets = Flat(out, "out")
            self._sources = pair_up(flat, targets)
            if targets.has_foreign:
                raise TypeError(
                    "out must hold NumPy arrays only. For a CPU torch tensor, pass .numpy()."
                )
            self._check_targets({})
            check_arrays_apart(targets)

    def hold(self) -> list[Span]:
        """Make it safe to run later, whatever the caller then frees or changes."""
        self._flat.check_readable()
        leaves, spans = self._flat.arrays, []
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                leaves[index] = copy_of(leaf)
            elif leaf.device is not self._device or shares_of([leaf._span()]):
                leaves[index] = leaf.numpy()
            else:
                leaves[index] = leaf = leaf._kept()
                if span := leaf._span():
                    spans.append(span)
        if self._targets is not None:
            self._check_targets({})  # a bounded tensor may have become an array
        return spans

    def shapes(self, stream: Stream | None) -> Any:
        """The tree, with each array leaf's real shape in its place."""
        flat = self._flat
        for index, leaf in enumerate(flat.arrays):
            if not isinstance(leaf, Tensor | np.ndarray) or getattr(leaf, "freed", False):
                leaf._check_host_access("read", flat.path(index))
        real = self._real_shapes(stream)
        found = [real.get(index, leaf.shape) for index, leaf in enumerate(flat.arrays)]
        return Outline(flat.node, flat.ties).build(found, flat.values)

    def run(self, stream: Stream | None) -> Any:
        flat, leaves = self._flat, self._flat.arrays
        flat.check_readable()
        real = self._real_shapes(stream)
        if self._targets is not None:
            if real:
                self._check_targets(real)
            outs = self._targets.arrays
            self._fill([(leaves[source], outs[at]) for at, source in self._sources.items()], stream)
            return self._out
        arrays = [
            leaf._new_array(real.get(index, leaf._shape))
            if isinstance(leaf, Tensor)
            else np.empty(leaf.shape, leaf.dtype)
            for index, leaf in enumerate(leaves)
        ]
        self._fill(list(zip(leaves, arrays)), stream)
        return Outline(flat.node, flat.ties).build(arrays, flat.values)

    def _check_targets(self, real: dict[int, Shape]) -> None:
        targets = self._targets
        assert targets is not None
        for target, source in self._sources.items():
            leaf, out = self._flat.arrays[source], targets.arrays[target]
            shape = leaf.shape
            if type(leaf) is ArrangedTensor and leaf._fits(out.shape):
                shape = real.get(source, out.shape)
            try:
                check_out("", out, shape, leaf.dtype)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{targets.path(target)}{error}") from None

    def _real_shapes(self, stream: Stream | None) -> dict[int, Shape]:
        """Those of the bounded tensors, by index, fetched together."""
        leaves = self._flat.arrays
        fetched = {
            index: (leaf._sizes, np.empty(leaf._sizes.shape, np.int32))
            for index, leaf in enumerate(leaves)
            if type(leaf) is ArrangedTensor and leaf._sizes is not None
        }
        self._read(list(fetched.values()), stream)
        shapes = {}
        for index, (_, sizes) in fetched.items():
            try:
                shapes[index] = leaves[index]._real_shape(sizes)
            except CorruptDataError as error:
                raise CorruptDataError(f"{self._flat.path(index)} {error}") from None
        return shapes

    def _fill(self, pairs: list[tuple[Any, Array]], stream: Stream | None) -> None:
        reads: list[Pair] = []
        cuts: list[tuple[Array, Array]] = []
        for leaf, out in pairs:
            if type(leaf) is Tensor:
                reads.append((leaf, out))
            elif type(leaf) is ArrangedTensor:
                rows, array, final = leaf._read(out)
                reads.append((rows, array))
                if final is not None:
                    cuts.append((final, array[tuple(map(slice, final.shape))]))
            else:
                # It may be another leaf's target.
                cuts.append((out, leaf if self._targets is None else copy_of(leaf)))
        self._read(reads, stream)
        for target, source in cuts:
            copy_array(target, source)

    def _read(self, pairs: list[Pair], stream: Stream | None) -> None:
        groups: defaultdict[Device, list[Pair]] = defaultdict(list)
        for pair in pairs:
            groups[pair[0]._claim.device].append(pair)
        for device, group in groups.items():
            timeline = device._timeline_of(stream if device is self._device else None)
            check_not_captured(timeline)
            read_all(device._context, timeline, group)
            if device._context.can_vanish:
                device._context.confirm()
