"""One end of a connection: trees go through slots, and a small signal announces each.

A signal repeats its sender's whole state (what it has read, leases and owns) instead of reporting
changes. So one that is lost, to Ctrl-C at the wrong moment, is made good by the next.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from hal.errors import ClosedError, CorruptDataError, HalError
from hal.ipc import notices
from hal.ipc.inbox import Inbox, Resolve
from hal.ipc.ledger import Ledger
from hal.ipc.message import Message
from hal.ipc.outbox import Outbox, OutSlot
from hal.ipc.resolver import Resolver
from hal.ipc.slot_pool import PoolShare
from hal.plugin import Descriptor, Export, HookSpecs

#: Requests, then replies. CALL_ON is a call of its first argument's method. FAILED is a message
#: that could not be written or read. It has no slot, and an exception stands in for its tree.
#: TRACE asks the serving side to join a trace, and gets no reply.
START, CALL, CALL_ON, PING, RESULT, ERROR, FAILED, GOODBYE, TRACE = range(9)
#: Why a named server says goodbye.
STOPPED, FULL = range(2)
#: What is left of a backend's 250 bytes, after a signal and an export's token.
MAX_NAME_BYTES = 118

#: Flags, kind, slot, token size, epoch, call number, stamp, values size, sequence, seen, leased,
#: live. The slot's export token, if it is new, and the method's name follow.
_SIGNAL = struct.Struct("<4B8Q")
#: The flags: does the message have references, and is the first descriptor its slot's? The other
#: bits are the protocol's version, since a server and its client may be of different releases.
_REFERENCES, _SLOT_DESCRIPTOR, _VERSION = 1, 2, 1 << 2
_SIGNAL_BYTES, _pack, _unpack = _SIGNAL.size, _SIGNAL.pack, _SIGNAL.unpack_from

#: Kind, call number, method name, tree.
Received: TypeAlias = tuple[int, int, bytes, Any]


def failed(error: BaseException) -> Received:
    return FAILED, 0, b"", error


def heading_of(signal: bytes) -> tuple[int | None, int, bytes]:
    """Its kind, call number and method name. The kind is None if it is cut short."""
    if len(signal) < _SIGNAL_BYTES:
        return None, 0, b""
    _, kind, _, token_size, _, number, *_ = _SIGNAL.unpack_from(signal)
    return kind, number, signal[_SIGNAL_BYTES + token_size :]


def trace_notice(request: bytes, key: int) -> bytes:
    """A signal to go just before `request`, whose sender's state it repeats."""
    _, _, _, _, epoch, _, _, _, *state = _SIGNAL.unpack_from(request)
    return _SIGNAL.pack(_VERSION, TRACE, 0, 0, epoch, key, 0, 0, *state)


class Link:
    """One thread may write and send while another receives."""

    def __init__(
        self,
        hooks: HookSpecs,
        channel: object,
        peer: str,
        is_server: bool,
        allow_pickle: bool = True,
        share: PoolShare | None = None,
    ) -> None:
        self._hooks = hooks
        self._channel = channel
        self._peer = peer
        self._outbox = Outbox(hooks, share)
        self._inbox = Inbox(hooks, f"A message from {peer}", allow_pickle, share)
        objects: dict[int, object] | None = {} if is_server else None
        self.ledger = Ledger(objects)
        self.resolver = Resolver(self.ledger, objects)
        #: Once a named server has said it: why, and the most clients that it takes.
        self.goodbye: tuple[int, int] | None = None
        self._is_closed = False
        #: The last message sent, and the last one read.
        self._sequence = 0
        self._seen = 0
        self._epoch = 0
        #: The peer's (epoch, seen, leased), replaced whole so that a sender never sees a mixture.
        self._report = (0, 0, 0)
        self._honoured_epoch = 0
        self._peer_live = 0
        self.on_new_slot: Callable[[], None] = lambda: None

    @property
    def peer_has_read(self) -> int:
        """The last of our messages that the peer has said that it read."""
        return self._report[1]

    def write(self, message: Message) -> OutSlot:
        epoch, seen, leased = self._report
        if epoch != self._honoured_epoch:
            if self._is_closed:
                raise ClosedError(f"{self._peer.capitalize()} has gone.")
            self._outbox.clear()
            self.ledger.forget_all()
            self._honoured_epoch = epoch
        if message.references is None and not self.ledger.news:
            slot = self._outbox.write(message, message.values, seen, leased)
            slot.parcel = None
        else:
            parcel = self.ledger.encode(message.references)
            try:
                slot = self._outbox.write(message, message.values + parcel.text, seen, leased)
            except BaseException:
                self.ledger.note_unsent(parcel)
                raise
            slot.parcel = parcel
        slot.sequence = self._sequence = self._sequence + 1
        return slot

    def send(self, kind: int, number: int, name: bytes, message: Message, slot: OutSlot) -> None:
        """Announce what `write` has just written. Raises ClosedError if the peer has gone."""
        flags, token, size, parcel = _VERSION, b"", len(message.values), slot.parcel
        descriptors: Any = ()
        if is_laden := parcel is not None or slot.export is not None:
            if parcel is not None:
                flags, descriptors, slot.parcel = flags | _REFERENCES, parcel.descriptors, None
                size += len(parcel.text)
            if slot.export is not None:
                token, descriptor = slot.export
                name = token + name
                if descriptor is not None:
                    flags, descriptors = flags | _SLOT_DESCRIPTOR, [descriptor, *descriptors]
        # Read first: what it covers has by then been entered among the leases, or the epochs.
        seen = self._seen
        signal = _pack(
            flags,
            kind,
            slot.index,
            len(token),
            self._epoch,
            number,
            slot.stamp,
            size,
            slot.sequence,
            seen,
            self._inbox.leased() if self._inbox.leases else 0,
            self._outbox.live,
        )
        self._hooks.hal_send(self._channel, signal + name, descriptors)
        if is_laden:
            if parcel is not None:
                self.ledger.note_sent(parcel, slot.sequence)
            if slot.export is not None:
                slot.export = None
                self.on_new_slot()

    def send_failure(self, number: int, text: str) -> None:
        """Reply with a few words, when not even an error can be written to a slot."""
        self._send_bare(FAILED, number, 0, text.encode(errors="replace")[:MAX_NAME_BYTES])

    def say_goodbye(self, reason: int, most_clients: int) -> None:
        self._send_bare(GOODBYE, reason, most_clients, b"")

    def _send_bare(self, kind: int, number: int, detail: int, words: bytes) -> None:
        state = self._sequence, self._seen, self._inbox.leased(), self._outbox.live
        signal = _SIGNAL.pack(_VERSION, kind, 0, 0, self._epoch, number, detail, 0, *state)
        self._hooks.hal_send(self._channel, signal + words, ())

    def receive(self, timeout: float) -> Received | None:
        """Return the next message, or None. Raises ClosedError if the peer has gone."""
        received = self._hooks.hal_recv(self._channel, timeout)
        if received is None:
            return None
        signal, descriptors = received
        try:
            (
                flags,
                kind,
                index,
                token_size,
                epoch,
                number,
                stamp,
                size,
                sequence,
                seen,
                leased,
                live,
            ) = _unpack(signal)
        except struct.error:
            raise CorruptDataError(f"A signal from {self._peer} is cut short.") from None
        if flags != _VERSION and flags & ~(_REFERENCES | _SLOT_DESCRIPTOR) != _VERSION:
            raise CorruptDataError(
                f"{self._peer.capitalize()} speaks another version of plughal's protocol. "
                "Use the same release on both sides."
            )
        self._report = epoch, seen, leased
        name = signal[_SIGNAL_BYTES + token_size :]
        if kind >= FAILED:
            if kind == TRACE:
                for listen in notices.listeners if descriptors else ():  # it may have had no room
                    listen(self._channel, number, descriptors[0])
                return self.receive(timeout)
            return self._receive_bare(kind, number, stamp, name)
        try:
            resolve = None
            if flags != _VERSION or token_size or live != self._peer_live or self.ledger.leaving:
                token = signal[_SIGNAL_BYTES : _SIGNAL_BYTES + token_size]
                resolve = self._catch_up(flags, index, live, token, descriptors)
            tree = self._inbox.read(index, stamp, sequence, size, resolve)
        except Exception as error:
            self.start_afresh()
            kind, tree = FAILED, error
        self._seen = sequence
        return kind, number, name, tree

    def _catch_up(
        self, flags: int, index: int, live: int, token: bytes, descriptors: Sequence[Descriptor]
    ) -> Resolve | None:
        """Act on all that a signal says besides its tree."""
        if self.ledger.leaving:
            self.ledger.acknowledge(self._report[1])
        if live != self._peer_live:
            self._inbox.keep_only(live)
            self._peer_live = live
        if token or flags & _SLOT_DESCRIPTOR:
            descriptor = None
            if flags & _SLOT_DESCRIPTOR and descriptors:
                descriptor, *descriptors = descriptors
            self._inbox.adopt(index, Export(token, descriptor))
            self.on_new_slot()
        return (
            functools.partial(self.resolver.resolve, descriptors) if flags & _REFERENCES else None
        )

    def _receive_bare(self, kind: int, number: int, detail: int, words: bytes) -> Received:
        if kind == GOODBYE:
            self.goodbye = number, detail
            raise ClosedError(f"{self._peer.capitalize()} has hung up.")
        text = words.decode(errors="ignore")
        return FAILED, number, b"", HalError(f"{self._peer.capitalize()} could not reply: {text}")

    def start_afresh(self) -> None:
        """Have the peer replace its slots, since the signal that shared one may have been lost."""
        self._epoch += 1

    def slot_bytes(self) -> int:
        return self._outbox.nbytes() + self._inbox.nbytes()

    def shed_slots(self) -> None:
        """Drop this side's slots, and have the peer drop its own on the next message."""
        self._outbox.clear()
        self.start_afresh()

    def drop_read_slots(self) -> None:
        self._outbox.drop_read()

    def close(self) -> None:
        """The ledger is closed apart, once the peer is known to have let go."""
        self._is_closed, self._honoured_epoch = True, -1
        self._hooks.hal_hang_up(self._channel)
        self._outbox.clear()
        self._inbox.keep_only(0)
        self.resolver.close()
