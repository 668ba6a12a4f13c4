"""The slots that one end of a link writes: choosing one for each message, and filling it."""

from typing import Any

from hal.errors import CorruptDataError
from hal.ipc.message import Message, Shaped
from hal.ipc.slot_pool import PoolShare
from hal.ipc.slots import HEADER_BYTES, MASK_BITS, SMALLEST_SLOT, Slot
from hal.plugin import Export, HookSpecs, Memory
from hal.tree.copying import PARALLEL_BYTES, copy_array
from hal.tree.layout import views_of, with_room

#: A message goes only into a slot of up to this many times its size, which a lease would pin.
_MOST_OVERSIZE = 4
#: Leases and calls in flight need fewer than this.
_MOST_SLOTS = 48
_IDLE_MESSAGES = 1024


class OutSlot(Slot):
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
            self.bytes[shaped.sizes[0] : shaped.nbytes] = shaped.text
            self.views = views_of(shaped.specs, self.body)
        self.shaped = shaped

    def taken(self, sequence: int) -> bool:
        """Had the reader taken up that message? A live one may do so at any moment."""
        return self.header[0] >= sequence


class Outbox:
    def __init__(self, hooks: HookSpecs, share: PoolShare | None) -> None:
        self._hooks = hooks
        self._share = share
        self._slots: list[OutSlot] = []
        self._latest: OutSlot | None = None
        self._next_trim = _IDLE_MESSAGES
        #: A mask of the slots that exist.
        self.live = 0

    def write(self, message: Message, values: bytes, seen: int, leased: int) -> OutSlot:
        """Copy a message into a slot that the peer is done with, going by its last report."""
        slot, shaped, arrays = self._latest, message.shaped, message.arrays
        if (
            slot is None
            or slot.shaped is not shaped
            or values
            or leased
            or not slot.sequence <= seen < self._next_trim
        ):
            slot = self._latest = self._choose(shaped.nbytes + len(values), seen, leased)
            if slot.shaped is not shaped:
                slot.describe(shaped)
            if values:
                slot.bytes[shaped.nbytes : shaped.nbytes + len(values)] = values
        if shaped.nbytes >= PARALLEL_BYTES:
            for view, array in zip(slot.views, arrays):
                copy_array(view, array)
        elif len(arrays) == 1:  # setting up the loop would take longer than a small copy
            slot.views[0][...] = arrays[0]
        else:
            for view, array in zip(slot.views, arrays):
                view[...] = array
        return slot

    def _choose(self, nbytes: int, seen: int, leased: int) -> OutSlot:
        if (needed := HEADER_BYTES + nbytes) < SMALLEST_SLOT:
            needed = SMALLEST_SLOT
        if seen >= self._next_trim:
            self._next_trim = seen + _IDLE_MESSAGES
            self._drop(self._free(seen - _IDLE_MESSAGES + 1, leased))
        for slot in self._slots:
            is_free = slot.sequence <= seen and not leased & slot.bit
            if is_free and needed <= slot.size <= _MOST_OVERSIZE * needed:
                return slot
        return self._grow(needed, self._free(seen, leased))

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
        if len(self._slots) == MASK_BITS:
            raise CorruptDataError("The peer claims more slots than it can have in use.")
        size = with_room(needed)
        if self._share is not None and size > SMALLEST_SLOT:  # an error must always get through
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
        self._latest = None
        self._slots = [slot for slot in self._slots if slot not in slots]
        self.live = sum(slot.bit for slot in self._slots)
        for slot in slots:
            self._give_up(slot.memory, slot.size)

    def _give_up(self, memory: Memory | None, size: int) -> None:
        if self._share is not None and size > SMALLEST_SLOT:
            self._share.refund(size)
        if memory is not None:
            self._hooks.hal_free(memory)
