"""What is behind a tensor: a storage, which its slices share, and a view of that as an array."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from hal._facade import Facade, inner_of
from hal.engine.blocks import Block, Span
from hal.engine.memory import Engine
from hal.engine.spec import TensorSpec
from hal.errors import ClosedError
from hal.plugin import Kind
from hal.tree.arrays import Array, Shape


class Storage:
    """A hold on a block, which `free` gives up. An empty one has no block."""

    def __init__(self, engine: Engine, kind: Kind, block: Block | None, stop: int = 0) -> None:
        self.engine = engine
        self.kind = kind
        self.block = block
        #: If it is packed in a block with others: where its bytes end, and padding starts.
        self.stop = stop
        self.freed = False
        #: For an index table: the tables that it leads to, and the tensors.
        self.linked: tuple[list[Span], list[Span]] | None = None
        #: Keeps the block in place, if something else has it too.
        self.pin: Span | None = None
        #: How often it has been lent to another process.
        self.loans = 0

    def span(self, start: int, stop: int) -> Span | None:
        """None if it has no block. `free` takes no lock, and a move holds it."""
        block = self.block
        if block is not None:
            span = Span(block, start, stop)
            if self.block is block:
                return span
        if self.freed:
            return None
        with self.engine.lock:
            block = self.block
            return None if block is None else Span(block, start, stop)

    def free(self) -> None:
        self.freed = True
        self.block = self.linked = self.pin = None


class View:
    """Items in C order, at an offset in a storage."""

    def __init__(self, storage: Storage, offset: int, dtype: np.dtype[Any], shape: Shape) -> None:
        self.storage = storage
        self.offset = offset
        self.dtype = dtype
        self.shape = shape
        self.nbytes: int = dtype.itemsize * math.prod(shape)
        #: Equal for two views of one shape whose bytes mean the same. None stands for C order.
        self.arrangement: Hashable = None
        self.strides: Shape | None = None
        #: Was it made by indexing or transposing, so that its span may not be just its items?
        self.is_strided = False
        #: If it has a bounded size, the int32 after its items: the real size of each axis.
        self.sizes: View | None = None

    def span(self) -> Span | None:
        """Its bytes, or None if it has none. Raises ClosedError if it has been freed."""
        span = self.storage.span(self.offset, self.offset + self.nbytes) if self.nbytes else None
        if span is None:
            self.check_live()
        return span

    def span_on(self, engine: Engine) -> Span | None:
        if self.storage.engine is not engine:
            raise ValueError(f"{self!r} belongs to another open device. Copy it to this one.")
        return self.span()

    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype, self.storage.kind, "C")

    def items(self) -> "View":
        """Its items as they lie in memory."""
        return self

    def padded(self) -> "View":
        """The same items, with each bounded size fixed at its bound."""
        return self

    def index(self, index: int | slice) -> "View":
        """An item, or a slice with no step, of the first axis of a view in C order."""
        self.check_live()
        length, rest = self.length(), self.shape[1:]
        if isinstance(index, slice):
            start, stop, _ = index.indices(length)
            shape = (max(stop - start, 0), *rest)
        elif -length <= index < length:
            start, shape = index % length, rest
        else:
            raise IndexError(f"Index {index} is out of range for a length of {length}.")
        offset = self.offset + start * self.dtype.itemsize * math.prod(rest)
        return View(self.storage, offset, self.dtype, shape)

    def length(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d tensor has no length, and cannot be indexed.")
        return self.shape[0]

    def at(self, storage: Storage, offset: int) -> "View":
        """The same arrangement, in another place."""
        return View(storage, offset, self.dtype, self.shape)

    def kept(self, kind: Kind | None = None) -> "View":
        """The same memory, out of the reach of its storage's `free`."""
        span = self.span()
        block = None if span is None else span.block
        storage = Storage(self.storage.engine, kind or self.storage.kind, block)
        storage.pin = span
        return self.at(storage, self.offset)

    def fits(self, shape: Shape) -> bool:
        """May an array of this shape be written to it?"""
        return shape == self.shape

    def writes(self, array: Array) -> "list[tuple[View, Array]]":
        """Writing such an array, as writes to views in C order."""
        return [(self, array)]

    def new_array(self, shape: Shape) -> Array:
        """An array to read it into, in the same order."""
        return np.empty(shape, self.dtype)

    def place(self) -> Hashable:
        return self.storage, self.offset, self.dtype, self.shape

    def is_plain(self) -> bool:
        return self.arrangement is None

    def is_freed(self) -> bool:
        return self.storage.freed or self.storage.engine.closed

    def is_read_only(self) -> bool:
        block = self.storage.block
        return block is not None and block.is_constant

    def is_readable(self) -> bool:
        return not self.is_freed() and self.storage.kind != "storage"

    def check_live(self, subject: str = "The tensor") -> None:
        self.storage.engine.check_open()
        if self.storage.freed:
            raise ClosedError(
                f"{subject}, {self.dtype} {self.shape}, has been freed, or was only lent."
            )

    def check_plain(self, verb: str) -> None:
        if self.arrangement is not None:
            remedy = "Use its .copy(), in C order." if self.sizes is None else "Use its .padded."
            raise ValueError(f"{self!r} cannot be {verb} where it lies. {remedy}")
        self.check_live()

    def check_host_access(self, verb: str, subject: str = "The tensor") -> None:
        self.check_live(subject)
        if self.storage.kind == "storage":
            raise ValueError(
                f"{subject} is of kind 'storage', for the device alone, and cannot be {verb} by "
                "the host. Go through a 'device' tensor with copy_from()."
            )

    def __repr__(self) -> str:
        where = f"{self.storage.kind} memory of {self.storage.engine.info.id}"
        where += ", read-only" * self.is_read_only()
        return f"<hal.Tensor {self.dtype} {self.shape}, {'freed' if self.is_freed() else where}>"


def new_view(engine: Engine, dtype: np.dtype[Any], shape: Shape, kind: Kind) -> View:
    """Allocate a storage for one view."""
    view = View(Storage(engine, kind, None), 0, dtype, shape)
    if view.nbytes:
        view.storage.block = engine.allocate(view.nbytes, kind)
    else:
        engine.check_open()
    return view


def view_of(item: object) -> View | None:
    """What is behind an item, if it is a tensor."""
    inner = inner_of(item) if isinstance(item, Facade) else None
    return inner if isinstance(inner, View) else None
