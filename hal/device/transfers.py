"""The transfer manager. `hal.transfer` does its work."""

import contextlib
import re
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from hal._checks import check_count
from hal._facade import inner_of
from hal.device.stream import Stream
from hal.device.tensor import Tensor
from hal.engine.arranged import extent
from hal.engine.memory import Engine
from hal.engine.queue import Queue, queue_for
from hal.engine.spec import TensorSpec
from hal.engine.storage import View
from hal.transfer.allocation import allocate, device_spec, free_all
from hal.transfer.background import Background
from hal.transfer.getting import Download, read
from hal.transfer.putting import put, put_into, write
from hal.transfer.tables import write_table
from hal.tree.arrays import Array
from hal.tree.flatten import Flat
from hal.tree.outline import Outline


class TransferManager:
    """`Device.transfers`: moves trees, arrays and bytes to and from a device. Thread-safe.

    Each transfer comes after the earlier work on its stream. What can be checked is checked before
    anything is written. The futures can be awaited too, and cannot be cancelled.
    """

    def __init__(
        self, engine: Engine, background: Background, wrap: Callable[[View], Tensor]
    ) -> None:
        self._engine, self._background, self._wrap = engine, background, wrap

    def put(
        self, tree: Any, out: Any = None, *, keep_order: bool = False, stream: Stream | None = None
    ) -> Any:
        """Return the same tree with each array a `Tensor`, or fill the tensors of `out`.

        The source may be changed as soon as this returns. With `keep_order`, a Fortran-order or
        channels-last array keeps its order in memory.
        """
        queue = queue_for(self._engine, stream)
        if out is None:
            return put(queue, tree, keep_order, self._wrap)
        put_into(queue, tree, out)
        return out

    def put_async(
        self, tree: Any, out: Any = None, *, keep_order: bool = False, stream: Stream | None = None
    ) -> Future[Any]:
        """Like `put`, but return a future that completes once the data is on the device."""
        queue = self._host_queue(stream)
        tensors = self.put(tree, out, keep_order=keep_order, stream=stream)
        return self._background.start(queue, (), lambda _: tensors)

    def get(self, tree: Any, out: Any = None, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each tensor a NumPy array, or fill the arrays of `out`."""
        queue = self._host_queue(stream)
        return Download(tree, out).run(queue)

    def get_async(self, tree: Any, out: Any = None, *, stream: Stream | None = None) -> Future[Any]:
        """Like `get`, but return a future. The tensors may be overwritten or freed at once."""
        queue = self._host_queue(stream)
        download = Download(tree, out)
        return self._background.start(queue, download.hold(self._engine), download.run)

    def put_bytes(
        self,
        data: Any,
        out: Tensor | None = None,
        *,
        offset: int | None = None,
        size: int | None = None,
        stream: Stream | None = None,
    ) -> Tensor:
        """Copy a buffer's bytes into a new uint8 tensor, or into the tensor `out`.

        With `size`, only the first `size` bytes of the buffer are copied. They go `offset` bytes
        into `out`. If neither is given, `out` must have as many bytes as the buffer.
        """
        source = _first_bytes("data", data, size)
        if out is None:
            if offset is not None:
                raise ValueError("offset is a place in out, so it needs out.")
            tensor: Tensor = self.put(source, stream=stream)
            return tensor
        part = _part_of("out", out, offset, size, source.size, "data")
        write(queue_for(part.storage.engine, stream), part, source)
        return out

    def get_bytes(
        self,
        tensor: Tensor,
        out: Any = None,
        *,
        offset: int | None = None,
        size: int | None = None,
        stream: Stream | None = None,
    ) -> Any:
        """Return a tensor's bytes as they lie in memory, or fill the buffer `out`.

        With `offset` or `size`, it reads a part of the tensor, into the start of `out`. The size is
        by default that of `out`, or else all that is left.
        """
        target = None if out is None else _first_bytes("out", out, size)
        nbytes = None if target is None else target.size
        part = _part_of("tensor", tensor, offset, size, nbytes, "out")
        array = read(queue_for(part.storage.engine, stream), part, target)
        return array.tobytes() if out is None else out

    def allocate(self, specs: Any, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each `TensorSpec` a new tensor, or raise and allocate nothing.

        Their contents are undefined, but each bounded size starts at 0.
        """
        queue, flat = queue_for(self._engine, stream), Flat(specs, "specs")
        for index, leaf in enumerate(flat.arrays):
            if not isinstance(leaf, TensorSpec):
                raise TypeError(
                    f"{flat.path(index)} must be a TensorSpec, not {type(leaf).__name__}. "
                    "Use TensorSpec.of()."
                )
        made: dict[int, View] = {}
        try:
            allocate(queue, dict(enumerate(flat.arrays)), made)
        except BaseException:
            free_all(made)
            raise
        tensors = [self._wrap(made[index]) for index in range(len(made))]
        return Outline(flat.node, None).build(tensors, flat.values)

    def free(self, tree: Any) -> None:
        """Free every tensor of a tree."""
        for leaf in Flat(tree, "tree").arrays:
            if isinstance(leaf, Tensor):
                leaf.free()

    def device_spec(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec with its order filled in, as a tensor allocated from it would have it."""
        return device_spec(self._engine, spec)

    def nbytes(self, spec: TensorSpec) -> int:
        """Return the bytes that a tensor of this spec takes, with any bounded one's real sizes."""
        return extent(self.device_spec(spec), self._engine.limits.alignment)[1]

    def read_dynamic_shapes(self, tree: Any, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each tensor's real shape in its place, all fetched at once.

        Raises CorruptDataError for a size that is negative or over its bound.
        """
        queue = self._host_queue(stream)
        return Download(tree, None).shapes(queue)

    def index_table(
        self, tree: Any, *, nested: bool = True, stream: Stream | None = None
    ) -> Tensor:
        """Write tables by which a kernel finds a tree's tensors, wait, and return the root's.

        A row is two uint64: an address and a size in bytes. Each container has a table with a row
        for each child, which points to a tensor or to another table. With `nested=False` there is
        one table, with a row for each distinct tensor of the tree. The table keeps the tensors
        alive, and a launch that reads or writes the table counts as reading or writing all of them.
        """
        queue = self._host_queue(stream)
        table = self._wrap(write_table(queue, tree, nested))
        queue.finish()
        return table

    def index_table_async(
        self, tree: Any, *, nested: bool = True, stream: Stream | None = None
    ) -> Future[Tensor]:
        """Like `index_table`, but return a future instead of waiting."""
        queue = self._host_queue(stream)
        table = self._wrap(write_table(queue, tree, nested))
        return self._background.start(queue, (), lambda _: table)

    def __repr__(self) -> str:
        return f"<hal.TransferManager of {self._engine.info.id}>"

    def _host_queue(self, stream: Stream | None) -> Queue:
        queue = queue_for(self._engine, stream)
        queue.check_not_captured()
        return queue


def _first_bytes(name: str, buffer: Any, size: int | None) -> Array:
    if type(buffer) is np.ndarray and buffer.flags.c_contiguous and buffer.dtype.kind in "VfMm":
        with contextlib.suppress(TypeError, ValueError):  # a buffer cannot describe all of these
            buffer = buffer.reshape(-1).view(np.uint8)
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be bytes or a buffer, not {type(buffer).__name__}.") from None
    if not view.c_contiguous or "O" in re.sub(":[^:]*:", "", view.format):
        raise ValueError(f"{name} must be one contiguous run of plain bytes. Copy it first.")
    if size is not None and check_count("size", size) > view.nbytes:
        raise ValueError(f"size is {size:,}, but {name} has only {view.nbytes:,} bytes.")
    return np.frombuffer(view, np.uint8)[:size] if view.nbytes else np.empty(0, np.uint8)


def _part_of(
    name: str, tensor: Any, offset: int | None, size: int | None, nbytes: int | None, other: str
) -> View:
    """The tensor's bytes that go to or from the `nbytes` of a buffer, if there is one."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}.")
    whole = tensor.nbytes
    if offset is None and size is None and nbytes not in (None, whole):
        raise ValueError(
            f"{name} has {whole:,} bytes, but {other} has {nbytes:,}. They must be equal, unless "
            "an offset or a size is given."
        )
    start = 0 if offset is None else check_count("offset", offset)
    if nbytes is None:
        nbytes = max(whole - start, 0) if size is None else check_count("size", size)
    if start + nbytes > whole:
        raise ValueError(
            f"{nbytes:,} bytes at offset {start:,} go past the end of {name}, which has {whole:,}."
        )
    view = inner_of(tensor)
    if view.is_strided:
        view.check_plain("taken as bytes")
    view.check_live()
    return View(view.storage, view.offset + start, np.dtype(np.uint8), (nbytes,))
