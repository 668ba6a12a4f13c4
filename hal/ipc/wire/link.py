"""One end of a connection: trees go through slots, and a signal announces each."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from time import monotonic
from typing import Any, Protocol

from hal import _notices
from hal._native import Envelope, Packed, Signal
from hal._native.terms import ENVELOPE_BYTES, MalformedError
from hal.errors import ClosedError, CorruptDataError, HalError
from hal.ipc.wire.pool import PoolShare
from hal.ipc.wire.signals import (
    CALL_ON,
    FAILED,
    GOODBYE,
    HAS_PARCEL,
    HAS_SLOT_DESCRIPTOR,
    MAX_NAME_BYTES,
    PART,
    SPARE_SIGNALS,
    TRACE,
    VERSION,
    WITHDRAWN,
)
from hal.ipc.wire.slots import Inbox, InSlot, Outbox, OutSlot
from hal.plugin import Descriptor, Export, HookSpecs
from hal.tree.messages import Interpreter
from hal.tree.packed import damaged


class Ledger(Protocol):
    """Makes a link's parcels, each of which has a `text` and `descriptors`."""

    #: While it has news, every message needs a parcel.
    news: deque[Any]
    #: While something is leaving, it wants to hear what the peer has read.
    leaving: deque[Any]

    def encode(self, references: Any) -> Any: ...

    def note_sent(self, parcel: Any, sequence: int) -> None: ...

    def note_unsent(self, parcel: Any) -> None: ...

    def acknowledge(self, seen: int) -> None: ...

    def forget_all(self) -> None: ...


#: Acts on a parcel that has come. Returns what puts the references among the message's arrays.
OpenParcel = Callable[[bytes, Sequence[Descriptor]], Callable[[list[Any]], None]]


class Received:
    """A message that has been read, or the outcome of a call that got none."""

    def __init__(self, kind: int, number: int, name: bytes, tree: Any) -> None:
        self.kind, self.number, self.name, self.tree = kind, number, name, tree
        #: A call's ticket and notes. When the link took the ticket, or 0 if it left that.
        self.envelope: Envelope | None = None
        self.since = 0.0
        #: It stays true if the part turns out to be FAILED.
        self.is_part = kind == PART
        #: Ends the loan of a request's tensors.
        self.give_back: Callable[[], None] | None = None


def failed(error: BaseException) -> Received:
    return Received(FAILED, 0, b"", error)


class Link:
    """One thread may write and send while another receives."""

    def __init__(
        self,
        hooks: HookSpecs,
        channel: object,
        peer: str,
        ledger: Ledger,
        open_parcel: OpenParcel,
        allow_pickle: bool,
        share: PoolShare | None,
    ) -> None:
        self._hooks, self.channel, self._peer = hooks, channel, peer
        self._ledger, self._news, self._leaving = ledger, ledger.news, ledger.leaving
        self._open_parcel = open_parcel
        self._outbox = Outbox(hooks, share)
        self._inbox = Inbox(hooks, f"A message from {peer}", share)
        self._interpreter = Interpreter(allow_pickle)
        #: Does a call begin as soon as it is read? If not, its ticket is left in its slot, as
        #: it is for the methods with these names.
        self.begins_at_once = True
        self.later_names: set[bytes] = set()
        #: Once a named server has said it: why, and the limit that it has reached.
        self.goodbye: tuple[int, str] | None = None
        self.on_new_slot: Callable[[], None] | None = None
        self._is_closed = False
        #: The last message written, and the last one read.
        self.sequence = self._seen = 0
        #: It grows when the peer is to replace its slots.
        self._epoch = 0
        #: The last signal each way, and the masks that ours was made from.
        self._told, self._heard, self._live, self._leased = Signal(), Signal(), 0, 0
        #: The peer's state. `peer_seen` is set last and read first, so the rest is never older.
        self._peer_masks, self._peer_leased = b"", 0
        self._peer_epoch = self._honoured_epoch = self.peer_seen = 0

    # Sending

    def write(self, packed: Packed, references: Any, in_flight: Container[int]) -> OutSlot:
        """Copy a message into a slot, for `send` to announce. Its sender may then drop it."""
        seen = self.peer_seen
        if self._peer_epoch != self._honoured_epoch or self._is_closed:
            self._replace_slots()
        end = ENVELOPE_BYTES + packed.nbytes
        if references is None and not self._news:
            slot = self._outbox.choose(end, seen, self._peer_leased, in_flight)
            slot.envelope.put(packed)
            slot.parcel = None
        else:
            parcel = self._ledger.encode(references)
            try:
                nbytes = end + len(parcel.text)
                slot = self._outbox.choose(nbytes, seen, self._peer_leased, in_flight)
                slot.envelope.put(packed)
                slot.put_parcel(parcel.text, end)
            except BaseException:
                self._ledger.note_unsent(parcel)
                raise
            slot.parcel = parcel
        slot.sequence = self.sequence = self.sequence + 1
        return slot

    def send(self, kind: int, number: int, name: bytes, slot: OutSlot) -> None:
        """Raises ClosedError if the peer has gone."""
        signal = self._signal(kind, number, name)
        signal.index, signal.sequence = slot.index, slot.sequence
        if slot.parcel is None and slot.export is None:
            self._hooks.hal_send(self.channel, signal.encode(), ())
        else:
            self._send_laden(signal, slot)

    def send_bare(self, kind: int, number: int, words: str) -> None:
        """Send a signal with no slot."""
        signal = self._signal(kind, number, words.encode(errors="replace")[:MAX_NAME_BYTES])
        self._hooks.hal_send(self.channel, signal.encode(), ())

    def _send_laden(self, signal: Signal, slot: OutSlot) -> None:
        parcel: Any = slot.parcel
        descriptors, slot.parcel = [], None
        if slot.export is not None:
            signal.token, descriptor = slot.export
            if descriptor is not None:
                signal.flags |= HAS_SLOT_DESCRIPTOR
                descriptors.append(descriptor)
        if parcel is not None:
            signal.flags |= HAS_PARCEL
            descriptors += parcel.descriptors
        self._hooks.hal_send(self.channel, signal.encode(), descriptors)
        if parcel is not None:
            self._ledger.note_sent(parcel, slot.sequence)
        if slot.export is not None:
            slot.export = None
            self._note_new_slot()

    def _signal(self, kind: int, number: int, name: bytes) -> Signal:
        signal = self._told
        signal.flags, signal.kind, signal.number = VERSION, kind, number
        signal.token, signal.name = b"", name
        # Read first: what it covers has by then been entered among the leases, or the epochs.
        signal.seen = self._seen
        signal.epoch = self._epoch
        live, leased = self._outbox.live, self._inbox.leased()
        if live != self._live or leased != self._leased:
            size = ((live | leased).bit_length() + 7) // 8
            masks = live.to_bytes(size, "little") + leased.to_bytes(size, "little")
            signal.masks, self._live, self._leased = masks, live, leased
        return signal

    def _replace_slots(self) -> None:
        if self._is_closed:
            raise ClosedError(f"{self._peer.capitalize()} has gone.")
        epoch = self._peer_epoch
        self._outbox.clear()
        self._ledger.forget_all()
        self._honoured_epoch = epoch

    # Receiving

    def receive(self, timeout: float) -> Received | None:
        """Return the next message, or None. Raises ClosedError if the peer has gone."""
        signal = self._heard
        for _ in range(SPARE_SIGNALS):  # a flood of notices must not hold up a server's loop
            record = self._hooks.hal_recv(self.channel, timeout)
            if record is None:
                return None
            data, descriptors = record
            if data and data[0] & ~(HAS_PARCEL | HAS_SLOT_DESCRIPTOR) != VERSION:
                raise CorruptDataError(
                    f"{self._peer.capitalize()} speaks another version of plughal's protocol. "
                    "Use the same release on both sides."
                )
            if not signal.decode(data):
                raise CorruptDataError(f"A signal from {self._peer} is cut short.")
            if signal.kind != TRACE:
                break
            for listen in _notices.listeners if descriptors else ():  # it may have had no room
                listen(self.channel, signal.number, descriptors[0])
        else:
            return None
        if signal.masks != self._peer_masks:
            self._note_masks(signal.masks)
        self._peer_epoch = signal.epoch
        self.peer_seen = signal.seen
        message = Received(signal.kind, signal.number, signal.name, None)
        if signal.kind >= FAILED:
            return self._receive_bare(message)
        try:
            if self._leaving:
                self._ledger.acknowledge(signal.seen)
            if signal.token or signal.flags & HAS_SLOT_DESCRIPTOR:
                descriptors = self._adopt(signal, descriptors)
            self._read(message, self._inbox.slot(signal.index), signal.flags, descriptors)
        except Exception as error:
            self.start_afresh()
            message.kind, message.tree = FAILED, error
        self._seen = signal.sequence
        return message

    def _note_masks(self, masks: bytes) -> None:
        middle = len(masks) // 2
        self._peer_leased = int.from_bytes(masks[middle:], "little")
        if masks[:middle] != self._peer_masks[: len(self._peer_masks) // 2]:
            self._inbox.keep_only(int.from_bytes(masks[:middle], "little"))
        self._peer_masks = masks

    def _adopt(self, signal: Signal, descriptors: Sequence[Descriptor]) -> Sequence[Descriptor]:
        """Open a new slot, and return the descriptors that are the parcel's."""
        own = descriptors[: bool(signal.flags & HAS_SLOT_DESCRIPTOR)]
        self._inbox.adopt(signal.index, Export(signal.token, *own))
        self._note_new_slot()
        return descriptors[len(own) :]

    def _read(
        self, message: Received, slot: InSlot, flags: int, descriptors: Sequence[Descriptor]
    ) -> None:
        if message.kind > CALL_ON:
            slot.envelope.take_ticket()  # which tells its sender that it has been read
        elif not self.begins_at_once or (self.later_names and message.name in self.later_names):
            message.envelope = slot.envelope
        elif slot.envelope.take_ticket():
            message.envelope, message.since = slot.envelope, monotonic()
            slot.envelope.note_start(message.since)
        else:
            message.kind = WITHDRAWN
        # Even that of a call which was withdrawn, since later ones build on what it says.
        resolve = self._open_parcel(slot.parcel(), descriptors) if flags & HAS_PARCEL else None
        if message.kind != WITHDRAWN:
            try:
                message.tree = slot.envelope.read(self._interpreter, slot.lease, resolve)
            except MalformedError as error:
                raise damaged(f"A message from {self._peer}", error) from error

    def _receive_bare(self, message: Received) -> Received:
        words = message.name.decode(errors="ignore")
        if message.kind == GOODBYE:
            self.goodbye = message.number, words
            raise ClosedError(f"{self._peer.capitalize()} has hung up.")
        if message.kind == FAILED:
            message.tree = HalError(f"{self._peer.capitalize()} could not reply: {words}")
        return message

    def _note_new_slot(self) -> None:
        if self.on_new_slot is not None:
            self.on_new_slot()

    # Upkeep

    def start_afresh(self) -> None:
        """Have the peer replace its slots, since the signal that shared one may have been lost."""
        self._epoch = self._epoch + 1 & 0xFFFFFFFF

    def has_leases(self) -> bool:
        return self._inbox.has_leases()

    def slot_bytes(self) -> int:
        return self._outbox.nbytes() + self._inbox.nbytes()

    def shed_slots(self) -> None:
        """Drop this side's slots, and have the peer drop its own on the next message."""
        self._outbox.clear()
        self.start_afresh()

    def set_aside(self, slot: OutSlot) -> None:
        """Never write in it again. Both sides keep it for as long as they use its notes."""
        self._outbox.drop([slot])

    def drop_read_slots(self) -> None:
        self._outbox.drop_read()

    def close(self) -> None:
        self._is_closed = True
        self._hooks.hal_hang_up(self.channel)
        self._outbox.clear()
        self._inbox.keep_only(0)
