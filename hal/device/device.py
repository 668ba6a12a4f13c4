"""The device."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from hal._checks import check_timeout
from hal.device.borrowing import borrow, borrower
from hal.device.checks import as_kind, as_shape, check_holdable, device_dtype
from hal.device.context import Context
from hal.device.kernel import Kernel
from hal.device.pool import Pool
from hal.device.stream import Stream
from hal.device.tensor import Tensor
from hal.device.timeline import Timeline
from hal.device.transfer.manager import TransferManager
from hal.plugin import DeviceInfo, Kind
from hal.plugin.dispatch import Hooks
from hal.tree.arrays import Shape

#: For an isolated device's work, when an exception leaves its `with` block. It may be hung.
_GRACE_SECONDS = 1.0


class Device:
    """An open device, from `hal.open`. Thread-safe. Closing it frees its tensors."""

    def __init__(self, hooks: Hooks, info: DeviceInfo) -> None:
        self._context = Context(hooks, info)
        self._pool = Pool(self._context)
        self._transfers: TransferManager | None = None

    @property
    def info(self) -> DeviceInfo:
        return self._context.info

    @property
    def isolated(self) -> bool:
        return self._context.hooks.owner.pid is not None

    @property
    def pid(self) -> int:
        """The id of the process that has the driver."""
        return self._context.hooks.owner.pid or os.getpid()

    @property
    def pool(self) -> Pool:
        """The memory pool: its sizes and its limits."""
        return self._pool

    @property
    def transfers(self) -> TransferManager:
        """The transfer manager, of which `put`, `get` and the like are short forms."""
        if self._transfers is None:
            with self._context.lock:
                self._transfers = self._transfers or TransferManager(self)
        return self._transfers

    def put(
        self, tree: Any, out: Any = None, *, keep_order: bool = False, stream: Stream | None = None
    ) -> Any:
        """Return the same tree with each array a `Tensor`, or fill the tensors of `out`."""
        return self.transfers.put(tree, out, keep_order=keep_order, stream=stream)

    def put_async(
        self, tree: Any, out: Any = None, *, keep_order: bool = False, stream: Stream | None = None
    ) -> Future[Any]:
        """Like `put`, with a future that completes once the device has it all."""
        return self.transfers.put_async(tree, out, keep_order=keep_order, stream=stream)

    def get(self, tree: Any, out: Any = None, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each tensor a NumPy array, or fill the arrays of `out`."""
        return self.transfers.get(tree, out, stream=stream)

    def get_async(self, tree: Any, out: Any = None, *, stream: Stream | None = None) -> Future[Any]:
        """Like `get`, without waiting."""
        return self.transfers.get_async(tree, out, stream=stream)

    def allocate(self, specs: Any, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each `TensorSpec` a new tensor, or allocate nothing."""
        return self.transfers.allocate(specs, stream=stream)

    def free(self, tree: Any) -> None:
        """Free every tensor of a tree."""
        self.transfers.free(tree)

    def from_dlpack(self, array: Any) -> Tensor:
        """Return a tensor that shares the memory of another library's array on this device.

        It takes DLPack or `__cuda_array_interface__`. Commands on the tensor come after that
        library's queued work, and finish before they return.
        """
        return borrow(self, array)

    def empty(self, shape: int | Shape, dtype: Any, kind: Kind = "device") -> Tensor:
        """Return a tensor with undefined contents.

        A "device" tensor is staged to and from the host if need be, a "host" one is mapped, and a
        "storage" one is for the device alone.
        """
        sizes = as_shape(shape)
        if sizes and min(sizes) < 0:
            raise ValueError(f"A shape cannot have a negative size, as {sizes} does.")
        check_holdable(sizes, dtype := device_dtype(dtype))
        return Tensor._allocate(self, dtype, sizes, as_kind(kind))

    def zeros(
        self, shape: int | Shape, dtype: Any, kind: Kind = "device", *, stream: Stream | None = None
    ) -> Tensor:
        """Like `empty`, with every byte zero."""
        tensor = self.empty(shape, dtype, kind)
        tensor._fill(b"\0", stream)
        return tensor

    def stream(self) -> Stream:
        """Return a new stream. A command that is given none goes on the device's own."""
        return Stream(self, self._context.new_timeline())

    def kernel(
        self,
        *,
        python: Callable[..., object] | None = None,
        spirv: Any = None,
        glsl: str | None = None,
        entry: str | None = None,
        **other_forms: Any,
    ) -> Kernel:
        """Return a kernel, made from whichever of its forms the backend can run.

        `python` is called once a launch, as `python(*reads, *writes, *scalars)`, with arrays that
        share the tensors' memory. `entry` picks one of a module's several entry points.
        """
        forms = {"python": python, "spirv": spirv, "glsl": glsl, **other_forms}
        return Kernel(self._context, forms, entry)

    def close(self, timeout: float | None = None) -> None:
        """Finish the queued work, and free everything.

        After `timeout` seconds, an isolated device's process is killed. No other can be given one.
        """
        killer = None
        if (seconds := check_timeout("timeout", timeout)) != math.inf:
            if not self.isolated:
                raise ValueError("Only an isolated device can be closed with a timeout.")
            owner: Any = self._context.hooks.owner
            (killer := threading.Timer(seconds, owner.abort)).start()
        try:
            self._context.close()
        finally:
            if killer is not None:
                killer.cancel()
        if self._transfers is not None:
            self._transfers._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.close(_GRACE_SECONDS if kind is not None and self.isolated else None)

    def __repr__(self) -> str:
        state = ", isolated" * self.isolated + ", closed" * self._context.closed
        return f"<hal.Device {self.info.id} ({self.info.name}){state}>"

    def _borrowed_source(self, array: Any, stream: Stream | None) -> Tensor | None:
        attempt = borrower(self, self._timeline_of(stream))
        return None if attempt is None else attempt(array)

    def _timeline_of(self, stream: Stream | None) -> Timeline:
        context = self._context
        if context.refusal is not None:
            context.check_open()
        if stream is None:
            stream = context.caller.stream
            if stream is None:
                return context.caller.timeline or context.default_timeline()
        if not isinstance(stream, Stream):
            raise TypeError(f"stream must come from Device.stream(), not be {stream!r}.")
        if stream._context is not context:
            raise ValueError(
                f"{stream!r} belongs to another open device. Use one of this device's."
            )
        return stream._timeline
