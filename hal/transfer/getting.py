"""A tree, from the device."""

from collections import defaultdict
from typing import Any

import numpy as np

from hal.engine.arranged import ArrangedView
from hal.engine.blocks import Span, shares_of
from hal.engine.checks import check_out
from hal.engine.items import gathered
from hal.engine.memory import Engine
from hal.engine.queue import Queue, queue_for
from hal.engine.staging import download
from hal.engine.storage import View
from hal.errors import CorruptDataError
from hal.transfer.batches import Pair, read_all
from hal.transfer.matching import check_arrays_apart, check_sources, flatten, pair_up
from hal.tree.arrays import Array, DeviceArray, Shape
from hal.tree.copying import copy_array, copy_of
from hal.tree.flatten import Flat
from hal.tree.outline import Outline


def read(queue: Queue, view: View, out: Array | None = None) -> Array:
    """One view, as `Download` would get it. The queue is of its device."""
    if view.storage.kind == "storage":
        view.check_host_access("read")
    if queue.timeline.captured is not None:
        queue.check_not_captured()
    if view.arrangement is not None:
        view.check_live()
        array: Array = Download(DeviceArray(view), out).run(queue)
        return array
    span = view.span()
    if out is None:
        out = target = np.empty(view.shape, view.dtype)
    else:
        check_out("out", out, view.shape, view.dtype)
        target = np.asarray(out)
    if span is not None:
        download(queue, span, target)
    if queue.engine.can_vanish:
        queue.engine.confirm()
    return out


class Download:
    """Making one checks all that can be checked without the device. `run` does the rest."""

    def __init__(self, tree: Any, out: Any) -> None:
        self._flat = flat = flatten(tree, "tree")
        flat.check_dtypes()
        self._out, self._targets = out, None
        if out is not None:
            check_sources(flat, by_host=True)
            self._targets = targets = Flat(out, "out")
            self._sources = pair_up(flat, targets)
            if targets.has_foreign:
                raise TypeError(
                    "out must hold NumPy arrays only. For a CPU torch tensor, pass .numpy()."
                )
            self._check_targets({})
            check_arrays_apart(targets)

    def hold(self, engine: Engine) -> list[Span]:
        """Make it safe to run later, whatever the caller then frees or changes."""
        check_sources(self._flat, by_host=True)
        leaves, spans = self._flat.arrays, []
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, View):
                leaves[index] = copy_of(leaf)
            elif leaf.storage.engine is not engine or shares_of([leaf.span()]):
                leaves[index] = read(queue_for(leaf.storage.engine, None), leaf)
            else:
                leaves[index] = leaf = leaf.kept()
                if span := leaf.span():
                    spans.append(span)
        if self._targets is not None:
            self._check_targets({})  # a bounded tensor may have become an array
        return spans

    def shapes(self, queue: Queue) -> Any:
        """The tree, with each array leaf's real shape in its place."""
        flat = self._flat
        check_sources(flat, by_host=False)
        real = self._real_shapes(queue)
        found = [real.get(index, leaf.shape) for index, leaf in enumerate(flat.arrays)]
        return Outline(flat.node, flat.ties).build(found, flat.values)

    def run(self, queue: Queue) -> Any:
        flat, leaves = self._flat, self._flat.arrays
        check_sources(flat, by_host=True)
        real = self._real_shapes(queue)
        if self._targets is not None:
            if real:
                self._check_targets(real)
            outs = self._targets.arrays
            self._fill([(leaves[source], outs[at]) for at, source in self._sources.items()], queue)
            return self._out
        arrays = [
            leaf.new_array(real.get(index, leaf.shape))
            if isinstance(leaf, View)
            else np.empty(leaf.shape, leaf.dtype)
            for index, leaf in enumerate(leaves)
        ]
        self._fill(list(zip(leaves, arrays)), queue)
        return Outline(flat.node, flat.ties).build(arrays, flat.values)

    def _check_targets(self, real: dict[int, Shape]) -> None:
        targets = self._targets
        assert targets is not None
        for target, source in self._sources.items():
            leaf, out = self._flat.arrays[source], targets.arrays[target]
            shape = leaf.shape
            if type(leaf) is ArrangedView and leaf.fits(out.shape):
                shape = real.get(source, out.shape)
            try:
                check_out("", out, shape, leaf.dtype)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{targets.path(target)}{error}") from None

    def _real_shapes(self, queue: Queue) -> dict[int, Shape]:
        """Those of the bounded tensors, by index, fetched together."""
        leaves = self._flat.arrays
        fetched = {
            index: (leaf.sizes, np.empty(leaf.sizes.shape, np.int32))
            for index, leaf in enumerate(leaves)
            if type(leaf) is ArrangedView and leaf.sizes is not None
        }
        self._read(list(fetched.values()), queue)
        shapes = {}
        for index, (_, sizes) in fetched.items():
            try:
                shapes[index] = leaves[index].real_shape(sizes)
            except CorruptDataError as error:
                raise CorruptDataError(f"{self._flat.path(index)} {error}") from None
        return shapes

    def _fill(self, pairs: list[tuple[Any, Array]], queue: Queue) -> None:
        reads: list[Pair] = []
        cuts: list[tuple[Array, Array]] = []
        for leaf, out in pairs:
            if type(leaf) is View:
                reads.append((leaf, out))
            elif isinstance(leaf, View) and leaf.is_strided:
                (own := queue_on(leaf.storage.engine, queue)).check_not_captured()
                reads.append((gathered(own, leaf), out))
            elif type(leaf) is ArrangedView:
                rows, array, final = leaf.reads(out)
                reads.append((rows, array))
                if final is not None:
                    cuts.append((final, array[tuple(map(slice, final.shape))]))
            else:
                # It may be another leaf's target.
                cuts.append((out, leaf if self._targets is None else copy_of(leaf)))
        self._read(reads, queue)
        for target, source in cuts:
            copy_array(target, source)

    def _read(self, pairs: list[Pair], queue: Queue) -> None:
        groups: defaultdict[Engine, list[Pair]] = defaultdict(list)
        for pair in pairs:
            groups[pair[0].storage.engine].append(pair)
        for engine, group in groups.items():
            (own := queue_on(engine, queue)).check_not_captured()
            read_all(own, group)
            engine.confirm()


def queue_on(engine: Engine, preferred: Queue) -> Queue:
    """Return `preferred` if it belongs to this device, and otherwise the device's default queue."""
    return preferred if engine is preferred.engine else queue_for(engine, None)
