"""The transfer manager."""

import re
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.device.arranged import extent
from hal.device.commands import finish
from hal.device.spec import TensorSpec
from hal.device.staging import check_not_captured
from hal.device.stream import Stream
from hal.device.tensor import Tensor
from hal.device.timeline import Timeline
from hal.device.transfer.allocation import all_or_nothing, allocate, device_spec
from hal.device.transfer.background import Background
from hal.device.transfer.getting import Download
from hal.device.transfer.putting import put
from hal.device.transfer.tables import write_table
from hal.tree.arrays import Array
from hal.tree.flatten import Flat
from hal.tree.outline import Outline

if TYPE_CHECKING:
    from hal.device.device import Device


class TransferManager:
    """`Device.transfers`: moves trees, arrays and bytes to and from a device. Thread-safe.

    Each transfer comes after the earlier work on its stream. What can be checked is checked before
    anything is written. The futures can be awaited too, and cannot be cancelled.
    """

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._context = device._context
        self._background = Background(device._context)

    def put(
        self, tree: Any, out: Any = None, *, keep_order: bool = False, stream: Stream | None = None
    ) -> Any:
        """Return the same tree with each array a `Tensor`, or fill the tensors of `out`.

        The source may be changed as soon as this returns. With `keep_order`, a Fortran-order or
        channels-last array keeps its order in memory.
        """
        return put(self._device, tree, out, keep_order, stream)

    def put_async(
        self, tree: Any, out: Any = None, *, keep_order: bool = False, stream: Stream | None = None
    ) -> Future[Any]:
        """Like `put`, with a future that completes once the device has it all."""
        timeline = self._host_timeline(stream)
        tensors = self.put(tree, out, keep_order=keep_order, stream=stream)
        return self._background.start(timeline, (), lambda: tensors)

    def get(self, tree: Any, out: Any = None, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each tensor a NumPy array, or fill the arrays of `out`."""
        self._host_timeline(stream)
        return Download(self._device, tree, out).run(stream)

    def get_async(self, tree: Any, out: Any = None, *, stream: Stream | None = None) -> Future[Any]:
        """Like `get`, without waiting. The tensors may be overwritten or freed at once."""
        timeline = self._host_timeline(stream)
        download = Download(self._device, tree, out)
        return self._background.start(timeline, download.hold(), lambda: download.run(None))

    def put_bytes(
        self, data: Any, out: Tensor | None = None, *, stream: Stream | None = None
    ) -> Tensor:
        """Return a uint8 tensor of a buffer's bytes, or make them those of `out`."""
        source = _bytes_of("data", data)
        if out is None:
            tensor: Tensor = self.put(source, stream=stream)
            return tensor
        _raw("out", out, source.size, "data").write(source, stream=stream)
        return out

    def get_bytes(self, tensor: Tensor, out: Any = None, *, stream: Stream | None = None) -> Any:
        """Return a tensor's bytes as they lie in memory, or fill the buffer `out`."""
        if out is None:
            return _raw("tensor", tensor, None, "").numpy(stream=stream).tobytes()
        target = _bytes_of("out", out)
        _raw("tensor", tensor, target.size, "out").numpy(target, stream=stream)
        return out

    def allocate(self, specs: Any, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each `TensorSpec` a new tensor, or raise and allocate nothing.

        Their contents are undefined, but each bounded size starts at 0.
        """
        timeline, flat = self._device._timeline_of(stream), Flat(specs, "specs")
        for index, leaf in enumerate(flat.arrays):
            if not isinstance(leaf, TensorSpec):
                raise TypeError(
                    f"{flat.path(index)} must be a TensorSpec, not {type(leaf).__name__}. "
                    "Use TensorSpec.of()."
                )
        made: dict[int, Tensor] = {}
        with all_or_nothing(made):
            allocate(self._device, timeline, dict(enumerate(flat.arrays)), made)
        tensors = [made[index] for index in range(len(made))]
        return Outline(flat.node, None).build(tensors, flat.values)

    def free(self, tree: Any) -> None:
        """Free every tensor of a tree."""
        for leaf in Flat(tree, "tree").arrays:
            if isinstance(leaf, Tensor):
                leaf.free()

    def device_spec(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec that a tensor made from this one would have: it has an order."""
        return device_spec(self._context, spec)

    def nbytes(self, spec: TensorSpec) -> int:
        """The size of such a tensor: room for its bounds, and then for its real sizes."""
        return extent(self.device_spec(spec), self._context.limits.alignment)[1]

    def read_dynamic_shapes(self, tree: Any, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each tensor's real shape in its place, all fetched at once.

        Raises CorruptDataError for a size that is negative or over its bound.
        """
        self._host_timeline(stream)
        return Download(self._device, tree, None).shapes(stream)

    def index_table(
        self, tree: Any, *, nested: bool = True, stream: Stream | None = None
    ) -> Tensor:
        """Write tables of uint64 (address, size in bytes) rows, wait, and return the root's.

        Each container has a row for each child, which is a tensor or a container's table. If not
        `nested`, the root alone has a table, with a row for each distinct tensor of the tree. The
        table keeps the tensors alive, and a launch that reads or writes it does so to them all.
        """
        timeline = self._host_timeline(stream)
        table = write_table(self._device, tree, nested, stream)
        finish(self._context, timeline)
        return table

    def index_table_async(
        self, tree: Any, *, nested: bool = True, stream: Stream | None = None
    ) -> Future[Tensor]:
        """Like `index_table`, without waiting."""
        timeline = self._host_timeline(stream)
        table = write_table(self._device, tree, nested, stream)
        return self._background.start(timeline, (), lambda: table)

    def __repr__(self) -> str:
        return f"<hal.TransferManager of {self._context.info.id}>"

    def _host_timeline(self, stream: Stream | None) -> Timeline:
        timeline = self._device._timeline_of(stream)
        check_not_captured(timeline)
        return timeline


def _bytes_of(name: str, buffer: Any) -> Array:
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be bytes or a buffer, not {type(buffer).__name__}.") from None
    if not view.c_contiguous or "O" in re.sub(":[^:]*:", "", view.format):
        raise ValueError(f"{name} must be one contiguous run of plain bytes. Copy it first.")
    return np.frombuffer(view, np.uint8) if view.nbytes else np.empty(0, np.uint8)


def _raw(name: str, tensor: Any, nbytes: int | None, other: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}.")
    if nbytes not in (None, tensor.nbytes):
        raise ValueError(
            f"{name} has {tensor.nbytes:,} bytes, but {other} has {nbytes:,}. They must be equal."
        )
    return Tensor(tensor._claim, tensor._offset, np.dtype(np.uint8), (tensor.nbytes,))
