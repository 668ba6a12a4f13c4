"""The device."""

import functools
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

import numpy as np

from hal._checks import check_timeout
from hal._facade import Facade, inner_of
from hal._locks import start
from hal.device.kernel import Kernel
from hal.device.pool import Pool
from hal.device.stream import Stream, synchronize_all
from hal.device.tensor import Tensor
from hal.device.transfers import TransferManager
from hal.engine.checks import as_kind, as_shape, check_holdable, device_dtype
from hal.engine.filling import fill
from hal.engine.memory import Engine
from hal.engine.queue import Queue, queue_for
from hal.engine.spec import TensorSpec
from hal.engine.storage import new_view
from hal.interop.consumer import consume
from hal.kernels.compiling import Compiled
from hal.plugin import DeviceInfo, Kind, Limits
from hal.plugin.dispatch import Hooks
from hal.transfer.background import Background
from hal.tree.arrays import Shape

#: For an isolated device's work, when an exception leaves its `with` block. It may be hung.
_GRACE_SECONDS = 1.0


class Device(Facade[Engine]):
    """An open device, from `hal.open`. Thread-safe. Closing it frees its tensors."""

    def __init__(self, hooks: Hooks, info: DeviceInfo) -> None:
        self._inner = Engine(hooks, info)
        self._pool = Pool(self._inner)
        self._background = Background(self._inner)
        self._transfers: TransferManager | None = None

    @property
    def info(self) -> DeviceInfo:
        return self._inner.info

    @property
    def isolated(self) -> bool:
        return self._inner.hooks.owner.pid is not None

    @property
    def pid(self) -> int:
        """The id of the process that has the driver."""
        return self._inner.hooks.owner.pid or os.getpid()

    @property
    def limits(self) -> Limits:
        """The limits that the device puts on kernels and launches."""
        return self._inner.limits

    @property
    def features(self) -> frozenset[str]:
        """The names of what its kernels and launches may use, such as "float16" or "timing"."""
        engine = self._inner
        return engine.limits.features | (
            {"timing"} if "hal_stamp" in engine.hooks.present else set()
        )

    @property
    def pool(self) -> Pool:
        """The memory pool: its sizes and its limits."""
        return self._pool

    @property
    def transfers(self) -> TransferManager:
        """The transfer manager. The device's `put`, `get`, `allocate` and `free` call it."""
        if self._transfers is None:
            made = TransferManager(self._inner, self._background, functools.partial(Tensor, self))
            self._transfers = self._transfers or made
        return self._transfers

    def put(
        self, tree: Any, out: Any = None, *, keep_order: bool = False, stream: Stream | None = None
    ) -> Any:
        """Return the same tree with each array a `Tensor`, or fill the tensors of `out`."""
        return self.transfers.put(tree, out, keep_order=keep_order, stream=stream)

    def put_async(
        self, tree: Any, out: Any = None, *, keep_order: bool = False, stream: Stream | None = None
    ) -> Future[Any]:
        """Like `put`, but return a future that completes once the data is on the device."""
        return self.transfers.put_async(tree, out, keep_order=keep_order, stream=stream)

    def get(self, tree: Any, out: Any = None, *, stream: Stream | None = None) -> Any:
        """Return the same tree with each tensor a NumPy array, or fill the arrays of `out`."""
        return self.transfers.get(tree, out, stream=stream)

    def get_async(self, tree: Any, out: Any = None, *, stream: Stream | None = None) -> Future[Any]:
        """Like `get`, but return a future instead of waiting."""
        return self.transfers.get_async(tree, out, stream=stream)

    def allocate(self, specs: Any, *, stream: Stream | None = None) -> Any:
        """Return the same tree with a new tensor in place of each `TensorSpec`.

        If one of them cannot be allocated, it raises and none is kept.
        """
        return self.transfers.allocate(specs, stream=stream)

    def free(self, tree: Any) -> None:
        """Free every tensor of a tree."""
        self.transfers.free(tree)

    def from_dlpack(self, array: Any) -> Tensor:
        """Return a tensor that shares the memory of another library's array on this device.

        The array must offer DLPack or `__cuda_array_interface__`, be writable, and have no gaps. A
        command on the tensor runs after the work that the other library has queued, and the call
        that queues the command waits for it to finish.
        """
        return Tensor(self, consume(self._inner, array))

    def empty(self, shape: int | Shape, dtype: Any, kind: Kind = "device") -> Tensor:
        """Return a tensor with undefined contents.

        `kind` says where it lies. A "device" tensor is in the device's memory, and the host reads
        and writes it through a staging copy if it must. A "host" tensor is in memory that the host
        has mapped. A "storage" tensor is for the device alone: the host cannot read or write it.
        """
        sizes = as_shape(shape)
        if sizes and min(sizes) < 0:
            raise ValueError(f"A shape cannot have a negative size, as {sizes} does.")
        check_holdable(sizes, dtype := device_dtype(dtype))
        return Tensor(self, new_view(self._inner, dtype, sizes, as_kind(kind)))

    def zeros(
        self, shape: int | Shape, dtype: Any, kind: Kind = "device", *, stream: Stream | None = None
    ) -> Tensor:
        """Like `empty`, with every byte zero."""
        tensor, queue = self.empty(shape, dtype, kind), queue_for(self._inner, stream)
        if span := inner_of(tensor).span():
            fill(queue, span, b"\0")
        return tensor

    def full(
        self,
        shape: int | Shape,
        value: Any,
        dtype: Any = None,
        kind: Kind = "device",
        *,
        stream: Stream | None = None,
    ) -> Tensor:
        """Like `empty`, with every item `value`. The dtype is by default NumPy's for that value."""
        tensor = self.empty(shape, np.asarray(value).dtype if dtype is None else dtype, kind)
        tensor.fill(value, stream=stream)
        return tensor

    def empty_like(self, like: Any, dtype: Any = None, kind: Kind | None = None) -> Tensor:
        """Like `empty`, with the shape, order, dtype and kind of a tensor or an array."""
        own = TensorSpec.of(like)
        dtype = own.dtype if dtype is None else dtype
        made: Tensor = self.allocate(TensorSpec(own.shape, dtype, kind or own.kind, own.order))
        return made

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for all work now queued on any stream, and raise the failure of any that has one.

        Raises TimeoutError after `timeout` seconds.
        """
        synchronize_all(self._inner, check_timeout("timeout", timeout))

    def stream(self, *, native: Any = None) -> Stream:
        """Return a new stream. A command that names no stream goes on the device's default one.

        `native` is another library's stream, such as torch's. The new stream's commands then go on
        that stream, in order with the work that the library queues there.
        """
        return Stream(self, Queue(self._inner, self._inner.new_timeline(native)))

    def kernel(
        self,
        *,
        python: Callable[..., object] | None = None,
        spirv: Any = None,
        glsl: str | os.PathLike[str] | None = None,
        slang: str | os.PathLike[str] | None = None,
        entry: str | Mapping[str, str] | None = None,
        constants: Mapping[Any, Any] | Sequence[Any] | None = None,
        defines: Mapping[str, Any] | None = None,
        include: Any = None,
        order: Any = None,
        **other_forms: Any,
    ) -> Kernel:
        """Return a kernel, made from whichever of its forms the backend can run.

        `python` is called once a launch, as `python(*reads, *writes, *scalars)`, with arrays that
        share the tensors' memory. Source is text or a `Path`, with the folders in `include` and
        the macros in `defines`. `entry` picks an entry point, or one for each form. `constants`
        go by name or id. `order` is the order in memory that the kernel expects of its tensors:
        "C", "F", or a dict of orders by buffer.
        """
        forms = {"python": python, "spirv": spirv, "glsl": glsl, "slang": slang, **other_forms}
        return Kernel(Compiled(self._inner, order, forms, entry, constants, defines, include))

    def close(self, timeout: float | None = None) -> None:
        """Finish the queued work, and free everything.

        Only an isolated device takes a `timeout`. Its process is killed after that many seconds.
        """
        killer = None
        if (seconds := check_timeout("timeout", timeout)) != math.inf:
            if not self.isolated:
                raise ValueError("Only an isolated device can be closed with a timeout.")
            owner: Any = self._inner.hooks.owner
            start(killer := threading.Timer(seconds, owner.abort))
        try:
            self._inner.close()
        finally:
            if killer is not None:
                killer.cancel()
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.close(_GRACE_SECONDS if kind is not None and self.isolated else None)

    def __repr__(self) -> str:
        state = ", isolated" * self.isolated + ", closed" * self._inner.closed
        return f"<hal.Device {self.info.id} ({self.info.name}){state}>"
