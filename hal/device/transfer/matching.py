"""Checking the caller's `out` against a tree, before anything is written."""

import itertools
from collections import defaultdict

import numpy as np

from hal.device.checks import device_dtype
from hal.device.context import Block, Context
from hal.device.tensor import Tensor
from hal.tree.flatten import Flat
from hal.tree.nodes import first_difference


def pair_up(flat: Flat, out: Flat) -> dict[int, int]:
    """For each distinct leaf of `out`, the distinct leaf of `flat` that goes in it."""
    if flat.node != out.node:
        difference = first_difference(flat.node, out.node, out.label)
        raise ValueError(f"out must have the tree's structure, but {difference}.")
    if flat.ties is None and out.ties is None:
        return dict(enumerate(range(len(out.arrays))))
    sources: dict[int, int] = {}
    for source, target in zip(flat.leaf_indices(), out.leaf_indices()):
        if sources.setdefault(target, source) != source:
            raise ValueError(
                f"{out.path(target)} is also another leaf of out, and cannot hold both. "
                "Give each an array of its own."
            )
    return sources


def check_tensors(context: Context, flat: Flat) -> None:
    """Every array leaf must be a live tensor of this device."""
    for index, leaf in enumerate(flat.arrays):
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{flat.path(index)} must be a Tensor, not {type(leaf).__name__}.")
        if leaf._claim.context is not context:
            raise ValueError(f"{flat.path(index)} belongs to another open device.")
        if leaf._claim.freed:
            leaf._check_live(flat.path(index))


def check_targets(context: Context, flat: Flat, out: Flat, sources: dict[int, int]) -> None:
    """Each tensor of `out` must be able to take its leaf."""
    check_tensors(context, out)
    tensors, leaves = out.arrays, flat.arrays
    for index, source in sources.items():
        tensor, leaf = tensors[index], leaves[source]
        is_array = type(leaf) is np.ndarray
        if is_array and tensor._claim.kind == "storage":
            tensor._check_host_access("written", out.path(index))
        fits = leaf.shape == tensor._shape or (is_array and tensor._fits(leaf.shape))
        if not fits or (leaf.dtype != tensor._dtype and device_dtype(leaf.dtype) != tensor._dtype):
            raise ValueError(
                f"{out.path(index)} is {tensor.dtype} {tensor.spec.shape}, but "
                f"{flat.path(source)} is {leaf.dtype} {leaf.shape}. They must be the same."
            )
    if len({tensor._claim for tensor in tensors}) < len(tensors):
        _check_apart(out)


def _check_apart(out: Flat) -> None:
    ranges: defaultdict[Block, list[tuple[int, int, int]]] = defaultdict(list)
    for index, tensor in enumerate(out.arrays):
        if span := tensor._span():
            ranges[span[0]].append((span[1], span[2], index))
    for parts in ranges.values():
        for (_, stop, first), (start, _, second) in itertools.pairwise(sorted(parts)):
            if start < stop:
                raise ValueError(
                    f"{out.path(first)} and {out.path(second)} overlap, and cannot hold both "
                    "leaves. Give each memory of its own."
                )
