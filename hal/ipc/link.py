"""One end of a connection: trees go through slots, and a small signal announces each.

A signal repeats its sender's whole state (what it has read, leases and owns) instead of reporting
changes. So one that is lost, to Ctrl-C at the wrong moment, is made good by the next.
"""

import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from hal.errors import CorruptDataError, HalError
from hal.ipc.message import Message
from hal.ipc.slots import Inbox, Outbox, OutSlot
from hal.plugin import Export, HookSpecs

#: Requests, then replies. FAILED is a message that could not be written or read. It has no slot,
#: and an exception stands in the place of its tree.
START, CALL, PING, RESULT, ERROR, FAILED = range(6)
#: What is left of a backend's 250 bytes, after a signal and an export's token.
MAX_NAME_BYTES = 118

#: Kind, slot, token size, epoch, call number, stamp, values size, sequence, seen, leased, live.
#: The slot's export token, if it is new, and the method's name follow.
_SIGNAL = struct.Struct("<BBBx8Q")
_SIGNAL_BYTES = _SIGNAL.size

#: Kind, call number, method name, tree.
Received: TypeAlias = tuple[int, int, bytes, Any]


def failed(error: BaseException) -> Received:
    return FAILED, 0, b"", error


class Link:
    """One thread may write and send while another receives."""

    def __init__(self, hooks: HookSpecs, channel: object, peer: str) -> None:
        self._hooks = hooks
        self._channel = channel
        self._peer = peer
        self._outbox = Outbox(hooks)
        self._inbox = Inbox(hooks, f"A message from {peer}")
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
            self._outbox.clear()
            self._honoured_epoch = epoch
        slot = self._outbox.write(message, seen, leased)
        slot.sequence = self._sequence = self._sequence + 1
        return slot

    def send(self, kind: int, number: int, name: bytes, message: Message, slot: OutSlot) -> None:
        """Announce what `write` has just written. Raises ClosedError if the peer has gone."""
        token, descriptor = slot.export or (b"", None)
        # Read first: what it covers has by then been entered among the leases, or the epochs.
        seen = self._seen
        signal = _SIGNAL.pack(
            kind,
            slot.index,
            len(token),
            self._epoch,
            number,
            slot.stamp,
            len(message.values),
            slot.sequence,
            seen,
            self._inbox.leased(),
            self._outbox.live,
        )
        self._hooks.hal_send(self._channel, signal + token + name, descriptor)
        if slot.export is not None:
            slot.export = None
            self.on_new_slot()

    def send_failure(self, number: int, text: str) -> None:
        """Reply with a few words, when not even an error can be written to a slot."""
        state = self._sequence, self._seen, self._inbox.leased(), self._outbox.live
        signal = _SIGNAL.pack(FAILED, 0, 0, self._epoch, number, 0, 0, *state)
        words = text.encode(errors="replace")[:MAX_NAME_BYTES]
        self._hooks.hal_send(self._channel, signal + words, None)

    def receive(self, timeout: float) -> Received | None:
        """Return the next message, or None. Raises ClosedError if the peer has gone."""
        received = self._hooks.hal_recv(self._channel, timeout)
        if received is None:
            return None
        signal, descriptor = received
        try:
            (
                kind,
                index,
                token_size,
                epoch,
                number,
                stamp,
                values_size,
                sequence,
                seen,
                leased,
                live,
            ) = _SIGNAL.unpack_from(signal)
        except struct.error:
            raise CorruptDataError(f"A signal from {self._peer} is cut short.") from None
        self._report = epoch, seen, leased
        name = signal[_SIGNAL_BYTES + token_size :]
        if kind == FAILED:
            words = name.decode(errors="ignore")
            return (
                kind,
                number,
                b"",
                HalError(f"{self._peer.capitalize()} could not reply: {words}"),
            )
        try:
            if live != self._peer_live:
                self._inbox.keep_only(live)
                self._peer_live = live
            if token_size or descriptor is not None:
                token = signal[_SIGNAL_BYTES : _SIGNAL_BYTES + token_size]
                self._inbox.adopt(index, Export(token, descriptor))
                self.on_new_slot()
            tree = self._inbox.read(index, stamp, sequence, values_size)
        except Exception as error:
            self.start_afresh()
            kind, tree = FAILED, error
        self._seen = sequence
        return kind, number, name, tree

    def start_afresh(self) -> None:
        """Have the peer replace its slots, since the signal that shared one may have been lost."""
        self._epoch += 1

    def slot_bytes(self) -> int:
        return self._outbox.nbytes() + self._inbox.nbytes()

    def shed_slots(self) -> None:
        """Drop this side's slots, and have the peer drop its own on the next message."""
        self._outbox.clear()
        self.start_afresh()

    def close(self) -> None:
        self._hooks.hal_hang_up(self._channel)
        self._outbox.clear()
        self._inbox.keep_only(0)
