"""Slots: the shared memory that carries messages. Each side writes its own and reads the other's.

A slot holds one message at a time: a header, a packed tree, and perhaps a *parcel*, which describes
the tree's references. The header has the message's ticket, its notes, and where the parcel lies.

Whoever takes the ticket decides a call's fate. The server takes it to begin the call, and the
client takes it to be sure that the call never begins.
"""

import functools
import struct
import weakref
from collections.abc import Callable, Container

from hal._native import Envelope, Packed
from hal._native.terms import ENVELOPE_BYTES
from hal.errors import CorruptDataError
from hal.ipc.wire.pool import PoolShare
from hal.plugin import Bytes, Export, HookSpecs, Memory
from hal.tree.layout import with_room
from hal.tree.mappings import Mapping

SMALLEST_SLOT = 64 << 10
#: Large arrays are lent to their receiver in place, within this budget.
MOST_LEASES = 16
LEASE_BUDGET_BYTES = 512 << 20

_PARCEL, _PARCEL_AT = struct.Struct("<2Q"), 48
#: A signal names a slot by one byte.
_MOST_SLOTS = 256
#: With this many, a slot that fits no message makes way for one that does.
_PLENTY_OF_SLOTS = 48
#: A message goes only into a slot of up to this many times its size, which a lease would pin.
_MOST_OVERSIZE = 4
_IDLE_MESSAGES = 1024


class OutSlot:
    def __init__(self, memory: Memory, index: int, export: Export) -> None:
        assert memory.view is not None
        self.memory, self.envelope, self.size = memory, Envelope(memory.view), memory.nbytes
        self.index, self.bit = index, 1 << index
        #: Set until the peer has been sent it.
        self.export: Export | None = export
        #: The last message written in it.
        self.sequence = 0
        #: That message's parcel, until it has been sent.
        self.parcel: object = None

    def put_parcel(self, text: bytes, at: int) -> None:
        data = self.envelope.view.data
        _PARCEL.pack_into(data, _PARCEL_AT, at, len(text))
        data[at : at + len(text)] = text

    def copy_out(self, nbytes: int) -> Packed:
        """Its message, to be sent again."""
        return Packed(self.envelope.view[ENVELOPE_BYTES : ENVELOPE_BYTES + nbytes].copy())


class Outbox:
    """This side's slots."""

    def __init__(self, hooks: HookSpecs, share: PoolShare | None) -> None:
        self._hooks = hooks
        self._share = share
        self._slots: list[OutSlot] = []
        self._next_trim = _IDLE_MESSAGES
        #: A mask of the slots that exist.
        self.live = 0

    def choose(self, nbytes: int, seen: int, leased: int, in_flight: Container[int]) -> OutSlot:
        """Return a slot that the peer is done with, going by its last report.

        A call keeps its slot while it is in flight, for its ticket and in case it is sent again.
        """
        needed = max(nbytes, SMALLEST_SLOT)
        if seen >= self._next_trim:
            self._next_trim = seen + _IDLE_MESSAGES
            self.drop(self._free(seen - _IDLE_MESSAGES + 1, leased, in_flight))
        for slot in self._slots:
            is_fit = needed <= slot.size <= _MOST_OVERSIZE * needed
            if is_fit and _is_free(slot, seen, leased, in_flight):
                return slot
        return self._grow(needed, self._free(seen, leased, in_flight))

    def nbytes(self) -> int:
        return sum([slot.size for slot in self._slots])

    def clear(self) -> None:
        self.drop(self._slots)

    def drop_read(self) -> None:
        """The peer keeps any of these that it still has arrays over."""
        self.drop([slot for slot in self._slots if not slot.envelope.has_ticket()])

    def _free(self, seen: int, leased: int, in_flight: Container[int]) -> list[OutSlot]:
        return [slot for slot in self._slots if _is_free(slot, seen, leased, in_flight)]

    def _grow(self, needed: int, free: list[OutSlot]) -> OutSlot:
        if len(self._slots) < _PLENTY_OF_SLOTS:
            free = [slot for slot in free if slot.size < needed <= _MOST_OVERSIZE * slot.size]
        self.drop(free)
        if len(self._slots) == _MOST_SLOTS:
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

    def drop(self, slots: list[OutSlot]) -> None:
        slots = [slot for slot in self._slots if slot in slots]
        self._slots = [slot for slot in self._slots if slot not in slots]
        self.live = sum([slot.bit for slot in self._slots])
        for slot in slots:
            self._give_up(slot.memory, slot.size)

    def _give_up(self, memory: Memory | None, size: int) -> None:
        if self._share is not None and size > SMALLEST_SLOT:
            self._share.refund(size)
        if memory is not None:
            self._hooks.hal_free(memory)


def _is_free(slot: OutSlot, seen: int, leased: int, in_flight: Container[int]) -> bool:
    if slot.sequence > seen or (leased and leased & slot.bit):
        return False
    return not in_flight or slot.sequence not in in_flight


class InSlot:
    def __init__(self, memory: Memory, lease: "Callable[[int], Bytes | None]") -> None:
        assert memory.view is not None
        self.memory, self.envelope, self.size = memory, Envelope(memory.view), memory.nbytes
        self.mapping = Mapping(memory.view, False, None)
        #: Given a size, lends the start of the slot, or returns None if the budget is spent.
        self.lease = lease

    def parcel(self) -> bytes:
        at, size = _PARCEL.unpack_from(self.envelope.view.data, _PARCEL_AT)
        return self.envelope.view[at : at + size].tobytes()


class Inbox:
    """The other side's slots."""

    def __init__(self, hooks: HookSpecs, subject: str, share: PoolShare | None) -> None:
        self._hooks = hooks
        self._share = share
        self._subject = subject
        self._slots: list[InSlot | None] = [None] * _MOST_SLOTS
        #: By slot: the latest lease, and the slot's size.
        self._leases: dict[int, tuple[weakref.ref[Bytes], int]] = {}

    def slot(self, index: int) -> InSlot:
        slot = self._slots[index]
        if slot is None:
            raise CorruptDataError(f"{self._subject} came in a slot that was never shared.")
        return slot

    def has_leases(self) -> bool:
        """Has it lent any of the slots that it has now?"""
        return bool(self._leases)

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
        return sum([slot.size for slot in self._slots if slot is not None])

    def adopt(self, index: int, export: Export) -> None:
        self._forget(index)
        memory = self._hooks.hal_import(export)
        try:
            if memory.nbytes < ENVELOPE_BYTES:
                raise CorruptDataError(f"{self._subject} came in a slot too small for its header.")
            if self._share is not None and memory.nbytes > SMALLEST_SLOT:
                self._share.check_request(memory.nbytes)
        except BaseException:
            self._hooks.hal_free(memory)
            raise
        self._slots[index] = InSlot(memory, functools.partial(self._lease, index))

    def keep_only(self, live: int) -> None:
        for index, slot in enumerate(self._slots):
            if slot is not None and not live >> index & 1:
                self._forget(index)

    def _lease(self, index: int, nbytes: int) -> "Bytes | None":
        slot = self.slot(index)
        held = [size for lease, size in self._leases.values() if lease() is not None]
        if len(held) >= MOST_LEASES or (held and sum(held) + slot.size > LEASE_BUDGET_BYTES):
            return None
        lease = self._hooks.hal_lease(slot.memory, nbytes)
        self._leases[index] = weakref.ref(slot.mapping.lend(lease)), slot.size
        return lease

    def _forget(self, index: int) -> None:
        self._leases.pop(index, None)
        slot, self._slots[index] = self._slots[index], None
        if slot is not None:
            self._hooks.hal_free(slot.memory)
