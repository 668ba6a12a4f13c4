"""Slots: the shared memory that carries messages. Each side writes its own and reads the other's.

A slot holds a header and one packed tree. It keeps its description and its array views from one
message to the next, so a repeated call only copies bytes.
"""

import struct
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from hal.errors import CorruptDataError
from hal.ipc.message import Cache, Message, Shaped
from hal.ipc.slot_pool import PoolShare
from hal.plugin import Bytes, Export, HookSpecs, Memory
from hal.tree.arrays import Array
from hal.tree.copying import PARALLEL_BYTES, copy_array, copy_of
from hal.tree.layout import Layout, arrays_of
from hal.tree.mappings import Mapping
from hal.tree.packed import MALFORMED, Description

#: 64-bit words: the last message that the reader has taken up, then `Shaped.sizes`.
_HEADER_BYTES = 64
_unpack_sizes = struct.Struct("8x3Q").unpack_from
_SMALLEST_SLOT = 64 << 10
#: A message goes only into a slot of up to this many times its size, which a lease would pin.
_MOST_OVERSIZE = 4
#: Slots are named by the bits of a 64-bit mask. Leases and calls in flight need fewer than this.
_MASK_BITS, _MOST_SLOTS = 64, 48
_IDLE_MESSAGES = 1024

#: An array of this size or more is lent to the receiver in place, within the budget below.
LEASE_BYTES = 128 << 10
MOST_LEASES = 16
LEASE_BUDGET_BYTES = 512 << 20

#: Given a message's references and its arrays, replaces the placeholders.
Resolve: TypeAlias = Callable[[bytes, list[Any]], None]


class _Slot:
    def __init__(self, memory: Memory) -> None:
        assert memory.view is not None
        self.memory = memory
        self.size = memory.nbytes
        self.body = memory.view[_HEADER_BYTES:]
        self.bytes = self.body.data
        self.header = memory.view[:_HEADER_BYTES].data.cast("Q")
        #: Changes whenever the description in the slot does.
        self.stamp = 0
        self.views: list[Array] = []


class OutSlot(_Slot):
    def __init__(self, memory: Memory, index: int, export: Export) -> None:
        super().__init__(memory)
        self.index = index
        self.bit = 1 << index
        #: Set until the peer has been sent it.
        self.export: Export | None = export
        self.shaped: Shaped | None = None
        #: The last message sent in it.
        self.sequence = 0
        #: What that message carries besides its tree, until it has been sent.
        self.parcel: Any = None

    def describe(self, shaped: Shaped) -> None:
        # An equal one is made afresh whenever another link's shapes come in between.
        if self.shaped is None or self.shaped.text != shaped.text:
            self.shaped = None
            self.stamp += 1
            self.header[1], self.header[2], self.header[3] = shaped.sizes
            self.bytes[shaped.layout.nbytes : shaped.nbytes] = shaped.text
            self.views = shaped.layout.views(self.body)
        self.shaped = shaped

    def taken(self, sequence: int) -> bool:
        """Had the reader taken up that message? A live one may do so at any moment."""
        return self.header[0] >= sequence


class Outbox:
    def __init__(self, hooks: HookSpecs, share: PoolShare | None) -> None:
        self._hooks = hooks
        self._share = share
        self._slots: list[OutSlot] = []
        self._next_trim = _IDLE_MESSAGES
        #: A mask of the slots that exist.
        self.live = 0

    def write(self, message: Message, values: bytes, seen: int, leased: int) -> OutSlot:
        """Copy a message into a slot that the peer is done with, going by its last report."""
        shaped = message.shaped
        needed = _HEADER_BYTES + shaped.nbytes + len(values)
        if needed < _SMALLEST_SLOT:
            needed = _SMALLEST_SLOT
        if seen >= self._next_trim:
            self._next_trim = seen + _IDLE_MESSAGES
            self._drop(self._free(seen - _IDLE_MESSAGES + 1, leased))
        for slot in self._slots:
            if (
                slot.sequence <= seen
                and not leased & slot.bit
                and needed <= slot.size <= _MOST_OVERSIZE * needed
            ):
                break
        else:
            slot = self._grow(needed, self._free(seen, leased))
        if slot.shaped is not shaped:
            slot.describe(shaped)
        arrays = message.arrays
        if needed >= PARALLEL_BYTES:
            for view, array in zip(slot.views, arrays):
                copy_array(view, array)
        elif len(arrays) == 1:  # setting up the loop would take longer than a small copy
            slot.views[0][...] = arrays[0]
        else:
            for view, array in zip(slot.views, arrays):
                view[...] = array
        if values:
            slot.bytes[shaped.nbytes : shaped.nbytes + len(values)] = values
        return slot

    def nbytes(self) -> int:
        return sum(slot.size for slot in self._slots)

    def clear(self) -> None:
        self._drop(self._slots)

    def drop_read(self) -> None:
        """The peer keeps any of these that it still has arrays over."""
        self._drop([slot for slot in self._slots if slot.taken(slot.sequence)])

    def _free(self, seen: int, leased: int) -> list[OutSlot]:
        return [slot for slot in self._slots if slot.sequence <= seen and not leased & slot.bit]

    def _grow(self, needed: int, free: list[OutSlot]) -> OutSlot:
        if len(self._slots) < _MOST_SLOTS:
            free = [slot for slot in free if slot.size < needed <= _MOST_OVERSIZE * slot.size]
        self._drop(free)
        if len(self._slots) == _MASK_BITS:
            raise CorruptDataError("The peer claims more slots than it can have in use.")
        # Up to an eighth to spare, so that slowly growing messages seldom need a new slot.
        size = needed + -needed % (1 << needed.bit_length() - 4)
        if self._share is not None and size > _SMALLEST_SLOT:  # an error must always get through
            self._share.charge(size)
        index, memory = (~self.live & self.live + 1).bit_length() - 1, None
        try:
            memory = self._hooks.hal_alloc(size, "host", True)
            slot = OutSlot(memory, index, self._hooks.hal_export(memory))
        except BaseException:
            self._give_up(memory, size)
            raise
        self.live |= slot.bit
        self._slots.append(slot)
        return slot

    def _drop(self, slots: list[OutSlot]) -> None:
        self._slots = [slot for slot in self._slots if slot not in slots]
        self.live = sum(slot.bit for slot in self._slots)
        for slot in slots:
            self._give_up(slot.memory, slot.size)

    def _give_up(self, memory: Memory | None, size: int) -> None:
        if self._share is not None and size > _SMALLEST_SLOT:
            self._share.refund(size)
        if memory is not None:
            self._hooks.hal_free(memory)


class _InForm(Description):
    """A description whose sizes come with each message."""

    __slots__ = ("parts", "sizes")

    def __init__(self, subject: str, outline: bytes, layout: bytes, allow_pickle: bool) -> None:
        super().__init__(subject, outline, layout, allow_pickle, is_call=True)
        #: Each array's dtype, and its part of the sizes.
        self.parts: list[tuple[np.dtype[Any], slice]] = []
        count = 0
        for dtype, shape in self.layout.spread([run[0] for run in self.layout.runs]):
            self.parts.append((dtype, slice(count, count := count + len(shape))))
        self.sizes = struct.Struct(f"<{count}Q")


class _InSlot(_Slot):
    description: Description
    layout: Layout
    values_at: int
    blocks: list[tuple[Array, bool]]
    #: The offset of each array that is large enough to lease, if any is.
    leasable: list[int | None] | None

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        assert memory.view is not None
        self.mapping = Mapping(memory.view, False, None)


class Inbox:
    def __init__(
        self, hooks: HookSpecs, subject: str, allow_pickle: bool, share: PoolShare | None
    ) -> None:
        self._hooks = hooks
        self._share = share
        self._allow_pickle = allow_pickle
        self._subject = subject
        self._slots: dict[int, _InSlot] = {}
        self._leases: dict[int, tuple[weakref.ref[Bytes], int]] = {}
        self._forms: Cache[_InForm] = Cache()

    def leased(self) -> int:
        """A mask of the peer's slots over which this process still has arrays."""
        mask = 0
        if self._leases:
            # A copy, since a sender may ask while another thread reads.
            for index, (lease, _) in self._leases.copy().items():
                if lease() is not None:
                    mask |= 1 << index
        return mask

    def nbytes(self) -> int:
        return sum(slot.size for slot in self._slots.copy().values())

    def adopt(self, index: int, export: Export) -> None:
        if index >= _MASK_BITS:
            raise CorruptDataError(f"{self._subject} came in slot {index}, which cannot exist.")
        self._forget(index)
        memory = self._hooks.hal_import(export)
        try:
            if memory.nbytes < _HEADER_BYTES:
                raise CorruptDataError(f"{self._subject} came in a slot too small for its header.")
            if self._share is not None and memory.nbytes > _SMALLEST_SLOT:
                self._share.check_request(memory.nbytes)
        except BaseException:
            self._hooks.hal_free(memory)
            raise
        self._slots[index] = _InSlot(memory)

    def keep_only(self, live: int) -> None:
        for index in list(self._slots):
            if not live >> index & 1:
                self._forget(index)

    def read(
        self, index: int, stamp: int, sequence: int, values_size: int, resolve: Resolve | None
    ) -> Any:
        """Return the tree in a slot. Its arrays are the caller's for as long as it likes."""
        slot = self._slots.get(index)
        if slot is None:
            raise CorruptDataError(f"{self._subject} came in a slot that was never shared.")
        slot.header[0] = sequence
        if slot.stamp != stamp or not stamp:
            self._describe(slot)
            slot.stamp = stamp
        description = slot.description
        values: Any = ()
        if values_size or description.value_count:
            start = slot.values_at
            data = slot.bytes[start : start + values_size].tobytes()
            if resolve is not None:
                end = max(len(data) - 8 - int.from_bytes(data[-8:], "little"), 0)
                data, references = data[:end], data[end:-8]
            if data or description.value_count:
                values = description.values(data)
        elif resolve is not None:
            raise CorruptDataError(f"{self._subject} lacks its references.")
        if slot.leasable is not None:
            arrays = self._lease(index, slot)
        else:
            arrays = []
            for block, is_run in slot.blocks:
                if is_run:
                    arrays.extend(block.copy())
                else:
                    arrays.append(block.copy())
        if resolve is not None:
            resolve(references, arrays)
        try:
            return description.outline.build(arrays, values)
        except MALFORMED as error:  # a field that its dataclass cannot hold, say
            raise description.damaged(error) from error

    def _describe(self, slot: _InSlot) -> None:
        slot.stamp = 0
        arrays_size, outline_size, text_size = _unpack_sizes(slot.header)
        text = slot.bytes[arrays_size : (end := arrays_size + text_size)].tobytes()
        if (form := self._forms.get(key := (text, outline_size))) is None:
            sections = text[:outline_size], text[outline_size:]
            form = _InForm(self._subject, *sections, self._allow_pickle)
            self._forms.add(key, form, len(text) + 64 * len(form.parts))
        slot.description, slot.values_at = form, end + form.sizes.size
        if slot.values_at > len(slot.bytes):
            raise CorruptDataError(f"{self._subject} is larger than its slot.")
        sizes = form.sizes.unpack_from(slot.bytes, end)
        if len(form.parts) == 1:
            layout = Layout((((form.parts[0][0], sizes), 1),))
        else:
            layout = Layout.of([(dtype, sizes[part]) for dtype, part in form.parts])
        slot.layout = layout
        if layout.nbytes != arrays_size:
            raise CorruptDataError(f"{self._subject} has shapes that its arrays do not fill.")
        slot.blocks, slot.leasable = form.blocks(layout, slot.body), None
        # A run that is copied in one piece is also freed in one, so only small ones are.
        if arrays_size >= LEASE_BYTES:
            slot.views = arrays_of(slot.blocks)
            slot.blocks = [(view, False) for view in slot.views]
            if max(lengths := layout.sizes()) >= LEASE_BYTES:
                spans = zip(layout.offsets(), lengths)
                slot.leasable = [at if size >= LEASE_BYTES else None for at, size in spans]

    def _lease(self, index: int, slot: _InSlot) -> list[Array]:
        assert slot.leasable is not None
        held = [size for lease, size in self._leases.values() if lease() is not None]
        if len(held) >= MOST_LEASES or (held and sum(held) + slot.size > LEASE_BUDGET_BYTES):
            return list(map(copy_of, slot.views))
        lease = self._hooks.hal_lease(slot.memory, _HEADER_BYTES + slot.layout.nbytes)
        self._leases[index] = weakref.ref(slot.mapping.lend(lease)), slot.size
        # The small ones are copied, so that keeping one of them does not keep the slot.
        return [
            view.copy()
            if at is None
            else np.ndarray(view.shape, view.dtype, lease, _HEADER_BYTES + at)
            for view, at in zip(slot.views, slot.leasable)
        ]

    def _forget(self, index: int) -> None:
        self._leases.pop(index, None)
        if (slot := self._slots.pop(index, None)) is not None:
            self._hooks.hal_free(slot.memory)
