"""Finding a tree's tensors, and checking the caller's `out` before anything is written."""

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hal._facade import inner_of
from hal._native import address_of
from hal.engine.blocks import Block, read_only
from hal.engine.checks import device_dtype
from hal.engine.memory import Engine
from hal.engine.storage import View, view_of
from hal.engine.strided import outline
from hal.tree.arrays import Array, DeviceArray
from hal.tree.flatten import Flat
from hal.tree.nodes import matching_leaves


def flatten(tree: Any, label: str, borrow: Any = None) -> Flat:
    """Its parts, with a `View` for each tensor."""
    flat = Flat(tree, label, borrow)
    if flat.has_tensors:
        flat.arrays = [view_of(leaf) or leaf for leaf in flat.arrays]
    return flat


def check_sources(flat: Flat, by_host: bool) -> None:
    """Refuse a spec or a freed tensor, and with `by_host` one that is for the device alone."""
    for index, leaf in enumerate(flat.arrays if flat.has_tensors else ()):
        if isinstance(leaf, DeviceArray):
            inner_of(leaf).check_host_access("read", flat.path(index))
        elif isinstance(leaf, View) and (not leaf.is_readable() if by_host else leaf.is_freed()):
            leaf.check_host_access("read", flat.path(index))


def pair_up(flat: Flat, out: Flat) -> dict[int, int]:
    """For each distinct leaf of `out`, the distinct leaf of `flat` that goes in it."""
    if flat.node == out.node and flat.ties is None and out.ties is None:
        return dict(enumerate(range(len(out.arrays))))
    targets = map(out.leaf_indices().__getitem__, matching_leaves(flat.node, out.node, out.label))
    sources: dict[int, int] = {}
    for source, target in zip(flat.leaf_indices(), targets):
        if sources.setdefault(target, source) != source and flat.arrays[source].nbytes:
            raise ValueError(
                f"{out.path(target)} is also another leaf of out, and cannot hold both. "
                "Give each an array of its own."
            )
    return sources


def check_tensors(engine: Engine, flat: Flat) -> None:
    """Every array leaf must be a live tensor of this device."""
    for index, leaf in enumerate(flat.arrays):
        if not isinstance(leaf, View):
            raise TypeError(f"{flat.path(index)} must be a Tensor, not {type(leaf).__name__}.")
        if leaf.storage.engine is not engine:
            raise ValueError(f"{flat.path(index)} belongs to another open device.")
        if leaf.storage.freed:
            leaf.check_live(flat.path(index))


def check_targets(
    flat: Flat, out: Flat, sources: dict[int, int], pairs: list[tuple[View, Any]]
) -> None:
    """Each tensor of `out` must be able to take its leaf. `pairs` has them, in that order."""
    for (index, source), (tensor, leaf) in zip(sources.items(), pairs):
        if tensor.is_read_only():
            raise read_only(out.path(index))
        is_array = type(leaf) is np.ndarray
        if is_array and tensor.storage.kind == "storage":
            tensor.check_host_access("written", out.path(index))
        fits = leaf.shape == tensor.shape or (is_array and tensor.fits(leaf.shape))
        if not fits or (leaf.dtype != tensor.dtype and device_dtype(leaf.dtype) != tensor.dtype):
            raise ValueError(
                f"{out.path(index)} is {tensor.dtype} {tensor.spec().shape}, but "
                f"{flat.path(source)} is {leaf.dtype} {leaf.shape}. They must be the same."
            )
    if len({tensor.storage for tensor in out.arrays}) < len(out.arrays):
        _check_apart(out)


def check_arrays_apart(out: Flat) -> None:
    arrays = {index: array for index, array in enumerate(out.arrays) if array.nbytes}
    if len(arrays) > 1 and not all(array.base is None for array in arrays.values()):
        for group in _touching([(*byte_bounds(array), index) for index, array in arrays.items()]):
            _check_interleaved(out, {index: arrays[index] for index in group})


def _check_apart(out: Flat) -> None:
    ranges: defaultdict[Block, list[tuple[int, int, int]]] = defaultdict(list)
    for index, tensor in enumerate(out.arrays):
        if span := tensor.span():
            ranges[span.block].append((span.start, span.stop, index))
    for group in itertools.chain.from_iterable(map(_touching, ranges.values())):
        views = {index: out.arrays[index] for index in group}
        if not any(view.is_strided for view in views.values()):
            raise _overlap(out, *group[:2])
        _check_interleaved(out, {index: outline(view) for index, view in views.items()})


def _touching(ranges: list[tuple[int, int, int]]) -> list[list[int]]:
    """Of leaves given as a start, a stop and an index, the groups whose ranges overlap."""
    groups: list[list[int]] = []
    reach = 0
    for start, stop, index in sorted(ranges):
        if start >= reach:
            groups.append([])
        groups[-1].append(index)
        reach = max(reach, stop)
    return [group for group in groups if len(group) > 1]


def _check_interleaved(out: Flat, group: dict[int, Array]) -> None:
    """Mark each array's items on a map. Comparing every pair of a matrix's columns takes longer."""
    arrays = list(group.values())
    origin, end = byte_bounds(arrays[0])[0], max(byte_bounds(array)[1] for array in arrays)
    offsets = [address_of(array) - origin for array in arrays]
    unit = math.gcd(*offsets, *(n for array in arrays for n in (array.itemsize, *array.strides)))
    taken = np.zeros((end - origin) // unit, bool)
    for index, array, offset in zip(group, arrays, offsets):
        strides = [stride // unit for stride in array.strides]
        shape = (*array.shape, array.itemsize // unit)
        marks = np.ndarray(shape, bool, taken, offset // unit, (*strides, 1))
        if marks.any():
            first = next(n for n, other in zip(group, arrays) if np.shares_memory(other, array))
            raise _overlap(out, first, index)
        marks[...] = True


def _overlap(out: Flat, first: int, second: int) -> ValueError:
    return ValueError(
        f"{out.path(first)} and {out.path(second)} overlap, and cannot hold both leaves. "
        "Give each memory of its own."
    )
