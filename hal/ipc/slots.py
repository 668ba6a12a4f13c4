"""Slots: the shared memory that carries messages. Each side writes its own and reads the other's.

A slot holds a header and one packed tree. It keeps its description and its array views from one
message to the next, so a repeated call only copies bytes.
"""

from hal.plugin import Memory
from hal.tree.arrays import Array

#: 64-bit words: the last message that the reader has taken up, then `Shaped.sizes`.
HEADER_BYTES = 64
SMALLEST_SLOT = 64 << 10
#: Slots are named by the bits of a mask.
MASK_BITS = 64


class Slot:
    def __init__(self, memory: Memory) -> None:
        assert memory.view is not None
        self.memory = memory
        self.size = memory.nbytes
        self.body = memory.view[HEADER_BYTES:]
        self.bytes = self.body.data
        self.header = memory.view[:HEADER_BYTES].data.cast("Q")
        #: Changes whenever the description in the slot does.
        self.stamp = 0
        self.views: list[Array] = []
