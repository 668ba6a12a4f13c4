"""The tensor: an array on a device."""

import math
import operator
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from hal.device import copies, exporting, peers
from hal.device.checks import as_item, as_shape, as_source, check_holdable, check_out, device_dtype
from hal.device.context import Block, Context, Span
from hal.device.spec import TensorSpec
from hal.device.staging import check_not_captured, download, upload
from hal.device.timeline import Timeline
from hal.errors import ClosedError
from hal.plugin import Kind
from hal.tree.arrays import Array, DeviceArray, Shape

if TYPE_CHECKING:
    from hal.device.device import Device
    from hal.device.stream import Stream

#: A copy between devices passes through this much host memory at a time.
_RELAY_BYTES = 16 << 20


class Claim:
    """A tensor's hold on a block, which its slices share. An empty tensor has no block."""

    __slots__ = (
        "__weakref__",
        "block",
        "context",
        "device",
        "freed",
        "kind",
        "lent",
        "linked",
        "loans",
    )

    def __init__(self, device: "Device", kind: Kind, block: Block | None) -> None:
        self.device = device
        self.context = device._context
        self.kind = kind
        self.block = block
        self.freed = False
        #: For an index table: the tables that it leads to, and the tensors.
        self.linked: tuple[list[Span], list[Span]] | None = None
        #: How often it has been lent; and if it is borrowed, the bytes to give back.
        self.loans = 0
        self.lent: Span | None = None

    def held_block(self) -> Block | None:
        """Its block, even while another thread is moving it to exportable memory."""
        if (block := self.block) is None and not self.freed:
            with self.context.lock:
                return self.block
        return block

    def free(self) -> None:
        self.freed = True
        self.block = self.linked = None


class Tensor(DeviceArray):
    """An array on a device. `Device.put`, `allocate`, `empty` and `zeros` make them."""

    __slots__ = ("__weakref__", "_claim", "_dtype", "_export", "_nbytes", "_offset", "_shape")

    #: Set once it has given out its `__cuda_array_interface__`.
    _export: object
    #: Equal for two tensors of one shape whose bytes mean the same. None stands for C order.
    _arrangement: Hashable = None

    def __init__(self, claim: Claim, offset: int, dtype: np.dtype[Any], shape: Shape) -> None:
        self._claim = claim
        self._offset = offset
        self._dtype = dtype
        self._shape = shape
        self._nbytes = dtype.itemsize * math.prod(shape)

    @property
    def shape(self) -> Shape:
        """A bounded size counts as its bound."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def kind(self) -> Kind:
        return self._claim.kind

    @property
    def device(self) -> "Device":
        return self._claim.device

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self._shape, self._dtype, self.kind, "C")

    @property
    def padded(self) -> "Tensor":
        """The same items, with each bounded size fixed at its bound."""
        return self

    @property
    def sizes(self) -> "Tensor | None":
        """If it has a bounded size, the int32 after its items: the real size of each axis."""
        return None

    @property
    def freed(self) -> bool:
        return self._claim.freed or self._claim.context.closed

    def write(self, array: Any, *, stream: "Stream | None" = None) -> None:
        """Copy in an array of the same shape, which may be changed as soon as this returns."""
        if isinstance(array, Tensor):
            self.copy_from(array, stream=stream)
            return
        if type(array) is not np.ndarray and self._write_from_device(array, stream):
            return
        span, timeline = self._for_host("written", stream)
        if not (
            type(array) is np.ndarray and array.shape == self._shape and array.dtype == self._dtype
        ):
            array = as_source(array, self._shape, self._dtype)
        if span is not None:
            upload(self._claim.context, timeline, span, array)

    def numpy(self, out: Array | None = None, *, stream: "Stream | None" = None) -> Array:
        """Return a copy that the caller owns, or fill `out`."""
        span, timeline = self._for_host("read", stream)
        if out is None:
            out = target = np.empty(self._shape, self._dtype)
        else:
            check_out("out", out, self._shape, self._dtype)
            target = np.asarray(out)
        if span is not None:
            download(self._claim.context, timeline, span, target)
        if self._claim.context.can_vanish:
            self._claim.context.confirm()
        return out

    def copy_from(self, tensor: "Tensor", *, stream: "Stream | None" = None) -> None:
        """Copy in a tensor of the same shape and dtype. It may overlap, or be on another device."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"copy_from takes a Tensor, not {type(tensor).__name__}. Use write().")
        if tensor._arrangement != self._arrangement:
            self.device.put(tensor, self, stream=stream)
            return
        if (tensor._dtype, tensor._shape) != (self._dtype, self._shape):
            raise ValueError(
                f"The source is {tensor._dtype} {tensor._shape}, but the target is "
                f"{self._dtype} {self._shape}. They must be the same."
            )
        context, timeline = self._claim.context, self._claim.device._timeline_of(stream)
        source, target = tensor._span(), self._span()
        if source is None or target is None:
            return
        if tensor._claim.context is context:
            copies.copy(context, timeline, source, target)
            return
        other, other_timeline = tensor._claim.context, tensor._claim.device._timeline_of(None)
        check_not_captured(timeline)
        check_not_captured(other_timeline)
        if peers.copy((other, other_timeline, source), (context, timeline, target)):
            return
        relay = np.empty(min(self._nbytes, _RELAY_BYTES), np.uint8)
        for done in range(0, self._nbytes, _RELAY_BYTES):
            part = relay[: self._nbytes - done]
            start, to = source[1] + done, target[1] + done
            download(other, other_timeline, (source[0], start, start + part.size), part)
            upload(context, timeline, (target[0], to, to + part.size), part)

    def fill(self, value: Any, *, stream: "Stream | None" = None) -> None:
        """Set every item to `value`."""
        self._fill(as_item(value, self._dtype), stream)

    def reshape(self, shape: int | Shape) -> "Tensor":
        """Return the same memory in another shape. One size may be -1."""
        self._check_live()
        sizes, count = as_shape(shape), math.prod(self._shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes = tuple(count // known if size == -1 else size for size in sizes)
        if math.prod(sizes) != count or min(sizes, default=0) < 0:
            raise ValueError(f"A tensor of shape {self._shape} cannot take the shape {shape}.")
        check_holdable(sizes, self._dtype)
        return Tensor(self._claim, self._offset, self._dtype, sizes)

    def view(self, dtype: Any) -> "Tensor":
        """Return the same memory as another dtype. The last axis grows or shrinks to suit."""
        self._check_live()
        new, shape = device_dtype(dtype), self._shape
        if new.itemsize != self._dtype.itemsize:
            if not shape or not new.itemsize or shape[-1] * self._dtype.itemsize % new.itemsize:
                raise ValueError(f"The last axis of {self!r} is not a whole number of {new}.")
            shape = (*shape[:-1], shape[-1] * self._dtype.itemsize // new.itemsize)
        return Tensor(self._claim, self._offset, new, shape)

    def free(self) -> None:
        """Give up the memory, for its slices too. Work that is already queued is not affected."""
        self._claim.free()

    def __bool__(self) -> bool:
        raise TypeError("A tensor's values are on its device. Test its .numpy(), or use `is None`.")

    def __contains__(self, value: object) -> bool:
        raise TypeError("A tensor's values are on its device. Look in its .numpy().")

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("A 0-d tensor has no length, and cannot be indexed.")
        return self._shape[0]

    def __getitem__(self, index: int | slice) -> "Tensor":
        """`t[i]` and `t[a:b]` share memory with `t`."""
        self._check_live()
        length, rest = len(self), self._shape[1:]
        if isinstance(index, slice):
            start, stop, step = index.indices(length)
            if step != 1:
                raise ValueError(f"A tensor's slice must have a step of 1, not {step}.")
            shape = (max(stop - start, 0), *rest)
        elif isinstance(index, int | np.integer) and not isinstance(index, bool):
            start, shape = operator.index(index), rest
            if not -length <= start < length:
                raise IndexError(f"Index {start} is out of range for a length of {length}.")
            start %= length
        else:
            raise TypeError(f"A tensor takes one int or one slice as its index, not {index!r}.")
        offset = self._offset + start * self._dtype.itemsize * math.prod(rest)
        return Tensor(self._claim, offset, self._dtype, shape)

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if np.isscalar(value) or isinstance(value, np.generic):
            self[index].fill(value)
        else:
            self[index].write(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A tensor becomes a NumPy array only by a copy.")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> Any:
        raise TypeError("A tensor cannot be pickled or copied this way. Use its .numpy().")

    def __repr__(self) -> str:
        where = f"{self.kind} memory of {self._claim.context.info.id}"
        return f"<hal.Tensor {self._dtype} {self._shape}, {'freed' if self.freed else where}>"

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Share the memory, once queued work is done with it. It then outlives `free` and `close`.

        While the export lives, commands on this tensor come after the work on the consumer's
        `stream`, and finish before they return.
        """
        return exporting.capsule(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.device_of(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Asking for it starts an export, which lasts for as long as this object does."""
        return exporting.array_interface(self)

    @classmethod
    def _allocate(
        cls, device: "Device", dtype: np.dtype[Any], shape: Shape, kind: Kind
    ) -> "Tensor":
        tensor = cls(Claim(device, kind, None), 0, dtype, shape)
        if tensor._nbytes:
            tensor._claim.block = device._context.allocate(tensor._nbytes, kind)
        else:
            device._context.check_open()
        return tensor

    def _write_from_device(self, array: Any, stream: "Stream | None") -> bool:
        """Copy another library's array with no trip through the host, if it is one to one."""
        source = self.device._borrowed_source(array, stream)
        if source is None or (source._dtype, source._shape) != (self._dtype, self._shape):
            return False
        self.copy_from(source, stream=stream)
        return True

    def _fill(self, item: bytes, stream: "Stream | None") -> None:
        timeline = self._claim.device._timeline_of(stream)
        if (span := self._span()) is not None:
            copies.fill(self._claim.context, timeline, span, item)

    def _place(self) -> Hashable:
        return self._claim, self._offset, self._dtype, self._shape

    def _kept(self, kind: Kind | None = None) -> "Tensor":
        """The same memory, out of the reach of this tensor's `free`."""
        block = self._claim.held_block()
        self._check_live()
        return self._held(Claim(self.device, kind or self.kind, block))

    def _held(self, claim: Claim) -> "Tensor":
        return Tensor(claim, self._offset, self._dtype, self._shape)

    def _is_plain(self) -> bool:
        return self._arrangement is None

    def _strides(self) -> Shape | None:
        return None

    def _fits(self, shape: Shape) -> bool:
        """May an array of this shape be written to it?"""
        return shape == self._shape

    def _writes(self, array: Array) -> "list[tuple[Tensor, Array]]":
        """Writing such an array, as writes to tensors in C order."""
        return [(self, array)]

    def _new_array(self, shape: Shape) -> Array:
        """An array to read it into, in the same order."""
        return np.empty(shape, self._dtype)

    def _span(self) -> Span | None:
        """Its bytes, or None if it has none. Holding them keeps them from being freed."""
        block = self._claim.block or self._claim.held_block()  # once, since `free` takes no lock
        if block is None or not self._nbytes:
            self._check_live()
            return None
        return block, self._offset, self._offset + self._nbytes

    def _span_on(self, context: Context) -> Span | None:
        if self._claim.context is not context:
            raise ValueError(f"{self!r} belongs to another open device. Copy it to this one.")
        return self._span()

    def _for_host(self, verb: str, stream: "Stream | None") -> tuple[Span | None, Timeline]:
        claim = self._claim
        timeline = claim.device._timeline_of(stream)
        if claim.kind == "storage":
            self._check_host_access(verb)
        if timeline.captured is not None:
            check_not_captured(timeline)
        return self._span(), timeline

    def _check_live(self, subject: str = "The tensor") -> None:
        self._claim.context.check_open()
        if self._claim.freed:
            raise ClosedError(
                f"{subject}, {self._dtype} {self._shape}, has been freed, or was only lent."
            )

    def _is_readable(self) -> bool:
        return not self.freed and self.kind != "storage"

    def _check_host_access(self, verb: str, subject: str = "The tensor") -> None:
        self._check_live(subject)
        if self.kind == "storage":
            raise ValueError(
                f"{subject} is of kind 'storage', for the device alone, and cannot be {verb} by "
                "the host. Go through a 'device' tensor with copy_from()."
            )
