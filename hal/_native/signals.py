"""The bytes of a signal, whose meaning is in `hal.ipc.wire.signals`. The twin of signals.pxi."""

import struct

#: Flags, kind, slot, the sizes of the masks and the token, epoch, call number, sequence and seen.
_HEADING = struct.Struct("<5BI3Q")


class Signal:
    """A link keeps one for each direction, and changes only the fields that differ each time."""

    def __init__(self) -> None:
        self.flags = self.kind = self.index = 0
        self.epoch = self.number = self.sequence = self.seen = 0
        #: These follow the heading, in this order.
        self.masks = self.token = self.name = b""

    def encode(self) -> bytes:
        sizes = len(self.masks), len(self.token)
        counts = self.epoch, self.number, self.sequence, self.seen
        heading = _HEADING.pack(self.flags, self.kind, self.index, *sizes, *counts)
        return heading + self.masks + self.token + self.name

    def decode(self, data: bytes) -> bool:
        """Take the fields from bytes from outside. False if they are cut short."""
        if len(data) < _HEADING.size or len(data) < _HEADING.size + data[3] + data[4]:
            return False
        self.flags, self.kind, self.index, masks, token, *counts = _HEADING.unpack_from(data)
        self.epoch, self.number, self.sequence, self.seen = counts
        rest = data[_HEADING.size :]
        self.masks, self.token = rest[:masks], rest[masks : masks + token]
        self.name = rest[masks + token :]
        return True
