"""Index tables: rows of (address, size), by which a kernel finds a tree's tensors."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hal._native.terms import ARRAY, Node
from hal.device.commands import joined
from hal.device.context import Span
from hal.device.stream import Stream
from hal.device.tensor import Tensor
from hal.device.transfer.matching import check_tensors
from hal.tree.flatten import Flat

if TYPE_CHECKING:
    from hal.device.device import Device

_WORD = np.dtype(np.uint64)
_ROW_BYTES = 2 * _WORD.itemsize


def write_table(device: "Device", tree: Any, nested: bool, stream: Stream | None) -> Tensor:
    flat = Flat(tree, "tree")
    check_tensors(device._context, flat)
    spans = [tensor._span() for tensor in flat.arrays]
    leaves = [(0, 0) if span is None else _row(device, span) for span in spans]
    rows: list[tuple[int, int]] = leaves
    links: list[int] = []
    root_length = len(leaves)
    if nested and isinstance(flat.node, tuple):
        rows, root_length = [], len(flat.node[2])
        _lay_out(flat.node, map(leaves.__getitem__, flat.leaf_indices()), rows, links)

    tables = device.empty((len(rows), 2), _WORD)
    words = np.array(rows, _WORD).reshape(-1, 2)
    if own := tables._span():
        words[links, 0] += np.uint64(_row(device, own)[0])
    tables.write(words, stream=stream)
    touched = [span for span in spans if span is not None]
    inner = [span for span in (tables[root_length:]._span(),) if span is not None]
    for tensor in flat.arrays:  # a leaf may be a table itself
        if tensor._claim.linked is not None:
            inner += tensor._claim.linked[0]
            touched += tensor._claim.linked[1]
    tables._claim.linked = inner, joined(touched)
    return tables[:root_length]


def _row(device: "Device", span: Span) -> tuple[int, int]:
    block, start, stop = span
    if block.memory.address is None:
        raise ValueError(
            f"Kernels on {device.info.id} cannot reach memory by its address, so it has no index "
            "tables. Give the tensors to the launch one by one."
        )
    return block.memory.address + block.offset + start, stop - start


def _lay_out(
    node: Node, leaves: Iterator[tuple[int, int]], rows: list[tuple[int, int]], links: list[int]
) -> None:
    """Add a container's table and then its children's. The rows in `links` hold mere offsets."""
    children, first = node[2], len(rows)
    rows += [(0, 0)] * len(children)
    for at, child in enumerate(children, first):
        if child == ARRAY:
            rows[at] = next(leaves)
        elif isinstance(child, tuple) and child[2]:
            rows[at] = len(rows) * _ROW_BYTES, len(child[2]) * _ROW_BYTES
            links.append(at)
            _lay_out(child, leaves, rows, links)
