"""The tensor: an array on a device."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal._facade import inner_of
from hal.engine.checks import as_item, as_shape, check_holdable, device_dtype
from hal.engine.items import copy_items, fill_items
from hal.engine.queue import queue_for
from hal.engine.spec import TensorSpec
from hal.engine.storage import View
from hal.engine.strided import select, strides_of, transposed
from hal.errors import ClosedError
from hal.interop import producer
from hal.plugin import Kind
from hal.transfer.copying import copy, need_host
from hal.transfer.getting import read
from hal.transfer.putting import duplicate, put_into, write
from hal.tree.arrays import Array, DeviceArray, Shape

if TYPE_CHECKING:
    from hal.device.device import Device
    from hal.device.stream import Stream


class _NoHandleError(ClosedError, AttributeError):
    """So that `hasattr` and `inspect` can still look at the object."""


class Tensor(DeviceArray[View]):
    """An array on a device. `Device.put`, `allocate`, `empty` and `zeros` make them."""

    __slots__ = ("__weakref__", "_device", "_keeper", "_sizes")

    def __init__(self, device: "Device", view: View) -> None:
        self._device = device
        self._inner = view

    @property
    def shape(self) -> Shape:
        """The size of each axis. An axis whose size is `Bounded` shows its bound."""
        return self._inner.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._inner.dtype

    @property
    def ndim(self) -> int:
        return len(self._inner.shape)

    @property
    def size(self) -> int:
        """The number of its items."""
        return math.prod(self._inner.shape)

    @property
    def strides(self) -> Shape:
        """The bytes from one item to the next along each axis, as in NumPy."""
        return strides_of(self._inner)

    @property
    def nbytes(self) -> int:
        return self._inner.nbytes

    @property
    def kind(self) -> Kind:
        return self._inner.storage.kind

    @property
    def device(self) -> "Device":
        return self._device

    @property
    def spec(self) -> TensorSpec:
        return self._inner.spec()

    @property
    def padded(self) -> "Tensor":
        """The same items, with each bounded size fixed at its bound."""
        return self if self._inner.sizes is None else Tensor(self._device, self._inner.padded())

    @property
    def sizes(self) -> "Tensor | None":
        """An int32 tensor with the real size of each axis, or None if no size is `Bounded`."""
        if (sizes := self._inner.sizes) is None:
            return None
        if not hasattr(self, "_sizes"):
            self._sizes = Tensor(self._device, sizes)
        return self._sizes

    @property
    def freed(self) -> bool:
        return self._inner.is_freed()

    @property
    def read_only(self) -> bool:
        """True for a tensor of a bundle. A command that would write to it raises ValueError."""
        return self._inner.is_read_only()

    @property
    def native(self) -> Any:
        """The driver's own handle for its first item, or None if it has no bytes.

        The handle is valid until the tensor is freed. Use it inside `Stream.launch_native`, which
        orders the work.
        """
        engine = self._inner.storage.engine
        with engine.lock:
            if self.freed:
                raise _NoHandleError(f"{self!r} has no native handle any more.")
            hook = engine.optional_hook("hal_native_memory", "has no native memory", AttributeError)
            if (span := self._inner.span()) is None:
                return None
            span.block.pins += 1
            return hook(span.block.memory, span.block.offset + self._inner.offset)

    def write(self, array: Any, *, stream: "Stream | None" = None) -> None:
        """Copy in an array of the same shape, which may be changed as soon as this returns."""
        if isinstance(array, Tensor):
            self.copy_from(array, stream=stream)
        else:
            view = self._inner
            write(queue_for(view.storage.engine, stream), view, array)

    def numpy(self, out: Array | None = None, *, stream: "Stream | None" = None) -> Array:
        """Return a copy that the caller owns, or fill `out`."""
        view = self._inner
        return read(queue_for(view.storage.engine, stream), view, out)

    def copy_from(self, tensor: "Tensor", *, stream: "Stream | None" = None) -> None:
        """Copy in a tensor of the same shape and dtype. It may overlap, or be on another device."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"copy_from takes a Tensor, not {type(tensor).__name__}. Use write().")
        source, target = inner_of(tensor), self._inner
        queue = queue_for(target.storage.engine, stream)
        if need_host(source, target):
            put_into(queue, tensor, self)
        else:
            copy(queue, source, target)

    def copy(
        self, order: str | Sequence[int] | None = None, *, stream: "Stream | None" = None
    ) -> "Tensor":
        """Return a copy of the same kind. Its order in memory is `order`, or else `spec.order`."""
        made = self._like(self.dtype, order, stream)
        made.copy_from(self, stream=stream)
        return made

    def astype(
        self,
        dtype: Any,
        order: str | Sequence[int] | None = None,
        *,
        stream: "Stream | None" = None,
    ) -> "Tensor":
        """Like `copy`, with each item converted as NumPy would. Complex ones must stay complex."""
        view, dtype = self._inner, device_dtype(dtype)
        if view.dtype.kind == "c" and dtype.kind not in "cb":
            raise TypeError(
                f"Converting {view.dtype} to {dtype} would lose the imaginary parts. "
                f"For the real ones, use .view('f{view.dtype.itemsize // 2}')[..., ::2]."
            )
        made, queue = self._like(dtype, order, stream), queue_for(view.storage.engine, stream)
        target = inner_of(made)
        copy_items(queue, view.padded(), target.padded())
        if view.sizes is not None and target.sizes is not None:
            copy(queue, view.sizes, target.sizes)
        return made

    def item(self, *, stream: "Stream | None" = None) -> Any:
        """Wait for its one item, and return that as a Python number."""
        if self.size != 1:
            raise ValueError(f"item() is for a tensor of one item, not {self!r}. Use .numpy().")
        return self.numpy(stream=stream).item()

    def fill(self, value: Any, *, stream: "Stream | None" = None) -> None:
        """Set every item to `value`."""
        view = self._inner
        item, queue = as_item(value, view.dtype), queue_for(view.storage.engine, stream)
        fill_items(queue, view, item)

    @property
    def T(self) -> "Tensor":  # noqa: N802
        """The same memory, with its axes in reverse."""
        if self._inner.sizes is not None:
            raise AttributeError(f"The bounded {self!r} has no T. Use its .padded.")
        return self.transpose()

    def transpose(self, *axes: Any) -> "Tensor":
        """Return the same memory with its axes in this order, or else in reverse, as NumPy does."""
        is_listed = len(axes) == 1 and not isinstance(axes[0], int | np.integer)
        given = axes[0] if is_listed else axes or None
        return Tensor(self._device, transposed(self._inner, given))

    def reshape(self, shape: int | Shape) -> "Tensor":
        """Return the same memory in another shape. One size may be -1."""
        view = self._inner
        view.check_plain("reshaped")
        sizes, count = as_shape(shape), math.prod(view.shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes = tuple(count // known if size == -1 else size for size in sizes)
        if math.prod(sizes) != count or min(sizes, default=0) < 0:
            raise ValueError(f"A tensor of shape {view.shape} cannot take the shape {shape}.")
        check_holdable(sizes, view.dtype)
        return Tensor(self._device, View(view.storage, view.offset, view.dtype, sizes))

    def view(self, dtype: Any) -> "Tensor":
        """Return the same memory as another dtype. The last axis grows or shrinks to suit."""
        view = self._inner
        view.check_plain("viewed as another dtype")
        old, new, shape = view.dtype, device_dtype(dtype), view.shape
        if new.itemsize != old.itemsize:
            if not shape or not new.itemsize or shape[-1] * old.itemsize % new.itemsize:
                raise ValueError(f"The last axis of {self!r} is not a whole number of {new}.")
            shape = (*shape[:-1], shape[-1] * old.itemsize // new.itemsize)
        return Tensor(self._device, View(view.storage, view.offset, new, shape))

    def free(self) -> None:
        """Give up the memory, for its slices too. Work that is already queued is not affected."""
        self._inner.storage.free()

    def _like(self, dtype: np.dtype[Any], order: Any, stream: "Stream | None") -> "Tensor":
        self._inner.check_live()
        own = self.spec
        spec = TensorSpec(own.shape, dtype, own.kind, own.order if order is None else order)
        made: Tensor = self._device.allocate(spec, stream=stream)
        return made

    def __bool__(self) -> bool:
        raise TypeError("A tensor's values are on its device. Test its .numpy(), or use `is None`.")

    def __contains__(self, value: object) -> bool:
        raise TypeError("A tensor's values are on its device. Look in its .numpy().")

    def __len__(self) -> int:
        return self._inner.length()

    def __getitem__(self, index: Any) -> "Tensor":
        """Ints, slices, None and `...` pick a view, as in NumPy. It shares memory with this one."""
        return Tensor(self._device, select(self._inner, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        if np.isscalar(value) or isinstance(value, np.generic):
            self[index].fill(value)
        else:
            self[index].write(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A tensor becomes a NumPy array only by a copy.")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        raise TypeError(
            "A tensor cannot be pickled or copied this way. Use its .numpy() or .copy()."
        )

    def __repr__(self) -> str:
        return repr(self._inner)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Wait for the queued work on the tensor, and share its memory.

        The export outlives `free` and `Device.close`. While it lives, a command on this tensor runs
        after the work on the consumer's `stream`, and the call that queues the command waits for it
        to finish.
        """
        view = self._inner

        def copied() -> View:
            return duplicate(queue_for(view.storage.engine, None), view)

        return producer.capsule(view, stream, max_version, dl_device, copy, self.numpy, copied)

    def __dlpack_device__(self) -> tuple[int, int]:
        return producer.device_of(self._inner)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Asking for it starts an export, which lasts for as long as this object does."""
        interface, self._keeper = producer.array_interface(self._inner)
        return interface
