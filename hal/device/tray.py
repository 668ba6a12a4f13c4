"""One reused piece of host memory, through which small transfers are staged."""

from hal.device.allocator import GRAIN, Piece
from hal.device.timeline import Marks, have_finished

TRAY_BYTES = 256 << 10


class Tray:
    """It is handed out from front to back, so its bytes need no history. Used under the lock."""

    __slots__ = ("_end", "_next", "lap", "memory", "piece", "uses", "view")

    def __init__(self, piece: Piece) -> None:
        chunk, self._next, size = self.piece = piece
        self._end = self._next + size
        self.memory = chunk.memory
        self.view = chunk.memory.view
        self.uses: Marks = {}
        #: Changes whenever what it holds may be overwritten.
        self.lap = 0

    def reserve(self, nbytes: int) -> int | None:
        """Return an offset in `memory`, or None if the tray is full of unfinished transfers."""
        at = self._next
        if at + nbytes > self._end:
            if not have_finished(self.uses):
                return None
            self.lap += 1
            self.uses, at = {}, self.piece[1]
        self._next = at + nbytes + -nbytes % GRAIN
        return at
