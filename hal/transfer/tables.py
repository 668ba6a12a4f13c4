"""Index tables: rows of (address, size), by which a kernel finds a tree's tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hal._native.terms import ARRAY, Node
from hal.engine.blocks import Span, joined
from hal.engine.memory import Engine
from hal.engine.queue import Queue
from hal.engine.staging import upload
from hal.engine.storage import View, new_view
from hal.transfer.matching import check_tensors, flatten

_WORD = np.dtype(np.uint64)
_ROW_BYTES = 2 * _WORD.itemsize


def write_table(queue: Queue, tree: Any, nested: bool) -> View:
    engine, flat = queue.engine, flatten(tree, "tree")
    check_tensors(engine, flat)
    for index, view in enumerate(flat.arrays):
        if view.is_strided:
            raise ValueError(
                f"{flat.path(index)} is a view with strides, which a row of an index table cannot "
                "describe. Use its .copy()."
            )
    spans = [view.span() for view in flat.arrays]
    leaves = [(0, 0) if span is None else _row(engine, span) for span in spans]
    rows: list[tuple[int, int]] = leaves
    links: list[int] = []
    root_length = len(leaves)
    if nested and isinstance(flat.node, tuple):
        rows, root_length = [], len(flat.node[2])
        _lay_out(flat.node, map(leaves.__getitem__, flat.leaf_indices()), rows, links)

    tables = new_view(engine, _WORD, (len(rows), 2), "device")
    if own := tables.span():
        words = np.array(rows, _WORD)
        words[links, 0] += np.uint64(_row(engine, own)[0])
        upload(queue, own, words)
    touched = [span for span in spans if span is not None]
    inner = [span for span in (tables.index(slice(root_length, None)).span(),) if span is not None]
    for view in flat.arrays:  # a leaf may be a table itself
        if view.storage.linked is not None:
            inner += view.storage.linked[0]
            touched += view.storage.linked[1]
    tables.storage.linked = inner, joined(touched)
    return tables.index(slice(root_length))


def _row(engine: Engine, span: Span) -> tuple[int, int]:
    if (address := span.block.memory.address) is None:
        raise ValueError(
            f"Kernels on {engine.info.id} cannot reach memory by its address, so it has no index "
            "tables. Give the tensors to the launch one by one."
        )
    return address + span.offset, span.nbytes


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
