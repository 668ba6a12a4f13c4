"""The tensor: an array on a device."""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from hal.device.checks import as_item, as_shape, as_source, check_out
from hal.device.context import Block, Context
from hal.device.stream import Stream
from hal.device.timeline import Timeline
from hal.errors import ClosedError
from hal.plugin import Kind
from hal.tree.arrays import Array, DeviceArray, Shape
from hal.tree.copying import copy_array


class Owner(Protocol):
    """What a tensor needs of its `Device`."""

    _context: Context

    def _timeline_of(self, stream: Stream | None) -> Timeline: ...


class Claim:
    """A tensor's hold on a block, which its slices share. An empty tensor has no block."""

    __slots__ = ("block", "device", "freed", "kind")

    def __init__(self, device: Owner, kind: Kind, block: Block | None) -> None:
        self.device = device
        self.kind = kind
        self.block = block
        self.freed = False


class Tensor(DeviceArray):
    """An array on a device, in C order. `Device.put`, `empty` and `zeros` make them."""

    __slots__ = ("__weakref__", "_claim", "_dtype", "_offset", "_shape")

    def __init__(self, claim: Claim, offset: int, dtype: np.dtype[Any], shape: Shape) -> None:
        self._claim = claim
        self._offset = offset
        self._dtype = dtype
        self._shape = shape

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return self._dtype.itemsize * math.prod(self._shape)

    @property
    def kind(self) -> Kind:
        return self._claim.kind

    @property
    def device(self) -> Any:
        """The `Device` that it is on."""
        return self._claim.device

    @property
    def freed(self) -> bool:
        return self._claim.freed or self._claim.device._context.closed

    def write(self, array: Any, *, stream: Stream | None = None) -> None:
        """Copy in an array of the same shape, which may be changed as soon as this returns."""
        if isinstance(array, Tensor):
            self.copy_from(array, stream=stream)
            return
        self._check_host_access("written")
        source = as_source(array, self._shape, self._dtype)
        self._upload(lambda target: copy_array(target, source), stream)

    def numpy(self, out: Array | None = None, *, stream: Stream | None = None) -> Array:
        """Return a copy that the caller owns, or fill `out`."""
        self._check_host_access("read")
        if out is None:
            out = np.empty(self._shape, self._dtype)
        else:
            check_out("out", out, self._shape, self._dtype)
        device = self._claim.device
        context, timeline = device._context, device._timeline_of(stream)
        with context.lock:
            if (block := self._block()) is None:
                return out
            offset = self._offset
            if block.memory.view is None:
                staging = context.allocate(self.nbytes, "host")
                context.copy(timeline, block, staging, (offset, 0, self.nbytes))
                block, offset = staging, 0
        block.access(False, lambda: copy_array(np.asarray(out), self._over(block, offset)))
        return out

    def copy_from(self, tensor: "Tensor", *, stream: Stream | None = None) -> None:
        """Copy in a tensor of the same shape and dtype. The two may overlap."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"copy_from takes a Tensor, not {type(tensor).__name__}. Use write().")
        if (tensor._dtype, tensor._shape) != (self._dtype, self._shape):
            raise ValueError(
                f"The source is {tensor._dtype} {tensor._shape}, but the target is "
                f"{self._dtype} {self._shape}. They must be the same."
            )
        device, nbytes = self._claim.device, self.nbytes
        if tensor._claim.device is not device:
            self.write(tensor.numpy(), stream=stream)
            return
        context, timeline = device._context, device._timeline_of(stream)
        with context.lock:
            source, target, offset = tensor._block(), self._block(), tensor._offset
            if source is None or target is None:
                return
            if source is target and abs(offset - self._offset) < nbytes:
                spare = context.allocate(nbytes, "storage")
                context.copy(timeline, source, spare, (offset, 0, nbytes))
                source, offset = spare, 0
            context.copy(timeline, source, target, (offset, self._offset, nbytes))

    def fill(self, value: Any, *, stream: Stream | None = None) -> None:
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
        return Tensor(self._claim, self._offset, self._dtype, sizes)

    def free(self) -> None:
        """Give up the memory, for its slices too. Work that is already queued is not affected."""
        self._claim.freed = True
        self._claim.block = None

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
        where = f"{self.kind} memory of {self._claim.device._context.info.id}"
        return f"<hal.Tensor {self._dtype} {self._shape}, {'freed' if self.freed else where}>"

    @classmethod
    def _allocate(cls, device: Owner, dtype: np.dtype[Any], shape: Shape, kind: Kind) -> "Tensor":
        context, nbytes = device._context, dtype.itemsize * math.prod(shape)
        with context.lock:
            context.check_open()
            block = context.allocate(nbytes, kind) if nbytes else None
        return cls(Claim(device, kind, block), 0, dtype, shape)

    def _upload(self, produce: Callable[[Array], None], stream: Stream | None) -> None:
        """Have `produce` fill an array that is, or is then copied to, this tensor."""
        device = self._claim.device
        context, timeline = device._context, device._timeline_of(stream)
        with context.lock:
            if (block := self._block()) is None:
                return
            if block.memory.view is None:
                staging = context.allocate(self.nbytes, "host")
                produce(self._over(staging, 0))
                context.copy(timeline, staging, block, (0, self._offset, self.nbytes))
                return
        block.access(True, lambda: produce(self._over(block, self._offset)))

    def _fill(self, item: bytes, stream: Stream | None) -> None:
        device = self._claim.device
        context, timeline = device._context, device._timeline_of(stream)
        with context.lock:
            if (block := self._block()) is not None:
                context.fill(timeline, block, self._offset, self.nbytes, item)

    def _place(self) -> Hashable:
        return self._claim, self._offset, self._dtype, self._shape

    def _over(self, block: Block, offset: int) -> Array:
        return np.ndarray(self._shape, self._dtype, block.memory.view, offset)

    def _block(self) -> Block | None:
        """The block, or None if this tensor has no bytes. Holding it keeps it from being freed."""
        block = self._claim.block  # first, since `free` takes no lock
        self._check_live()
        return block if self.nbytes else None

    def _check_live(self, subject: str = "The tensor") -> None:
        self._claim.device._context.check_open()
        if self._claim.freed:
            raise ClosedError(f"{subject}, {self._dtype} {self._shape}, has been freed.")

    def _is_readable(self) -> bool:
        return not self.freed and self.kind != "storage"

    def _check_host_access(self, verb: str, subject: str = "The tensor") -> None:
        self._check_live(subject)
        if self.kind == "storage":
            raise ValueError(
                f"{subject} is of kind 'storage', for the device alone, and cannot be {verb} by "
                "the host. Go through a 'device' tensor with copy_from()."
            )
