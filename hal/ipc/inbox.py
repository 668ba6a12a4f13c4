"""The other end's slots: reading the tree in one, whose arrays are copied or leased."""

import struct
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from hal.errors import CorruptDataError
from hal.ipc.message import Cache
from hal.ipc.slot_pool import PoolShare
from hal.ipc.slots import HEADER_BYTES, MASK_BITS, SMALLEST_SLOT, Slot
from hal.plugin import Bytes, Export, HookSpecs, Memory
from hal.tree.arrays import Array
from hal.tree.copying import copy_of
from hal.tree.flatten import Flat
from hal.tree.layout import ALIGNMENT, LONG_RUN, Layout, arrays_of
from hal.tree.mappings import Mapping
from hal.tree.outline import encode_outline
from hal.tree.packed import MALFORMED, Description

#: An array of this size or more is lent to the receiver in place, within the budget below.
LEASE_BYTES = 128 << 10
MOST_LEASES = 16
LEASE_BUDGET_BYTES = 512 << 20

_unpack_sizes = struct.Struct("8x3Q").unpack_from
_LONE = [encode_outline(Flat(tree, ""), True) for tree in ((np.empty(0),), np.empty(0))]

#: Given a message's references and its arrays, replaces the placeholders.
Resolve: TypeAlias = Callable[[bytes, list[Any]], None]


class _InForm(Description):
    """A description whose sizes come with each message."""

    __slots__ = ("is_argument", "is_lone", "parts", "sizes")

    def __init__(self, subject: str, outline: bytes, layout: bytes, allow_pickle: bool) -> None:
        super().__init__(subject, outline, layout, allow_pickle, is_call=True)
        #: Each array's dtype, and its part of the sizes.
        self.parts: list[tuple[np.dtype[Any], slice]] = []
        count = 0
        for dtype, shape in self.layout.spread([run[0] for run in self.layout.runs]):
            self.parts.append((dtype, slice(count, count := count + len(shape))))
        self.sizes = struct.Struct(f"<{count}Q")
        #: Is it one NumPy array; and if so, is that in a tuple?
        self.is_lone, self.is_argument = outline in _LONE, outline == _LONE[0]


class _InSlot(Slot):
    description: _InForm
    arrays_size: int
    values_at: int
    blocks: list[tuple[Array, bool]]
    #: The offset of each array that is large enough to lease, if any is.
    leasable: list[int | None] | None

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        assert memory.view is not None
        self.mapping = Mapping(memory.view, False, None)

    def lay_out(self, layout: Layout) -> None:
        self.arrays_size = layout.nbytes
        self.blocks, self.leasable = layout.blocks(self.body), None
        # A run that is copied in one piece is also freed in one, so only small ones are.
        if layout.nbytes >= LEASE_BYTES:
            self.views = arrays_of(self.blocks)
            self.blocks = [(view, False) for view in self.views]
            if max(sizes := layout.sizes()) >= LEASE_BYTES:
                places = zip(layout.offsets(), sizes)
                self.leasable = [at if size >= LEASE_BYTES else None for at, size in places]


def _few_blocks(form: _InForm, sizes: tuple[int, ...], body: Array) -> list[tuple[Array, bool]]:
    """The fast twin of `Layout.blocks`, for too few arrays to make a run."""
    blocks, at = [], 0
    for dtype, part in form.parts:
        blocks.append((view := np.ndarray(sizes[part], dtype, body, at), False))
        at += view.nbytes + -view.nbytes % ALIGNMENT
    return blocks


class Inbox:
    def __init__(
        self, hooks: HookSpecs, subject: str, allow_pickle: bool, share: PoolShare | None
    ) -> None:
        self._hooks = hooks
        self._share = share
        self._allow_pickle = allow_pickle
        self._subject = subject
        self._slots: dict[int, _InSlot] = {}
        self.leases: dict[int, tuple[weakref.ref[Bytes], int]] = {}
        self._forms: Cache[_InForm] = Cache()

    def leased(self) -> int:
        """A mask of the peer's slots over which this process still has arrays."""
        mask = 0
        # A copy, since a sender may ask while another thread reads.
        for index, (lease, _) in self.leases.copy().items():
            if lease() is not None:
                mask |= 1 << index
        return mask

    def nbytes(self) -> int:
        return sum(slot.size for slot in self._slots.copy().values())

    def adopt(self, index: int, export: Export) -> None:
        if index >= MASK_BITS:
            raise CorruptDataError(f"{self._subject} came in slot {index}, which cannot exist.")
        self._forget(index)
        memory = self._hooks.hal_import(export)
        try:
            if memory.nbytes < HEADER_BYTES:
                raise CorruptDataError(f"{self._subject} came in a slot too small for its header.")
            if self._share is not None and memory.nbytes > SMALLEST_SLOT:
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
        if description.is_lone and not values_size and resolve is None and slot.leasable is None:
            array = slot.blocks[0][0].copy()  # the fast twin of all that follows
            return (array,) if description.is_argument else array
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
        try:
            if arrays_size < LEASE_BYTES and len(form.parts) < LONG_RUN:
                slot.blocks, slot.leasable = _few_blocks(form, sizes, slot.body), None
            else:
                slot.lay_out(Layout.of([(dtype, sizes[part]) for dtype, part in form.parts]))
        except MALFORMED as error:  # from NumPy, which checks that each lies in the slot
            raise form.damaged(error) from error

    def _lease(self, index: int, slot: _InSlot) -> list[Array]:
        assert slot.leasable is not None
        held = [size for lease, size in self.leases.values() if lease() is not None]
        if len(held) >= MOST_LEASES or (held and sum(held) + slot.size > LEASE_BUDGET_BYTES):
            return list(map(copy_of, slot.views))
        lease = self._hooks.hal_lease(slot.memory, HEADER_BYTES + slot.arrays_size)
        self.leases[index] = weakref.ref(slot.mapping.lend(lease)), slot.size
        if len(slot.views) == 1:
            return [np.ndarray(slot.views[0].shape, slot.views[0].dtype, lease, HEADER_BYTES)]
        # The small ones are copied, so that keeping one of them does not keep the slot.
        return [
            view.copy()
            if at is None
            else np.ndarray(view.shape, view.dtype, lease, HEADER_BYTES + at)
            for view, at in zip(slot.views, slot.leasable)
        ]

    def _forget(self, index: int) -> None:
        self.leases.pop(index, None)
        if (slot := self._slots.pop(index, None)) is not None:
            self._hooks.hal_free(slot.memory)
