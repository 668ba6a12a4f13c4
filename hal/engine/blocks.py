"""A piece of a device's memory, and ranges of it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from hal._threads import FREE_THREADED, Tally
from hal.engine.allocator import Piece
from hal.engine.hazards import History, Marks
from hal.engine.lifetime import Lifetime
from hal.engine.shares import Share


class Block(History):
    """A piece of memory, with its history. It goes back to its `owner`'s pool when dropped."""

    def __init__(self, owner: Lifetime | None, piece: Piece, nbytes: int) -> None:
        History.__init__(self, nbytes)
        self.chunk, self.offset, _ = self.piece = piece
        self.memory = memory = self.chunk.memory
        #: The whole of `memory`, if a tensor here may be used by the host in place.
        self.view = memory.view if memory.coherent else None
        #: The parts that other libraries can see, as an ordered set.
        self.shares: dict[Share, None] | None = None
        #: The history of the backlog's entries, if any has touched it.
        self.held: History | None = None
        #: How many know where it lies. Its storage may move to another block only while none does.
        self.pins: Any = Tally() if FREE_THREADED else 0
        #: Is it a bundle's, which no command may write?
        self.is_constant = False
        self._owner = owner

    def whole(self) -> "Span":
        return Span(self, 0, self.nbytes)

    def __del__(self) -> None:
        try:
            owner = self._owner
        except AttributeError:  # it was never finished
            return
        if owner is not None:
            cached = self.piece[2] if self.chunk.is_pooled else 0
            owner.retire(self.piece, self.conflicts(0, self.nbytes, True), cached)


class Span:
    """Some bytes of a block. While it lives, they are neither freed nor moved."""

    __slots__ = ("block", "start", "stop")

    def __init__(self, block: Block, start: int, stop: int) -> None:
        block.pins += 1
        self.block, self.start, self.stop = block, start, stop

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def offset(self) -> int:
        """Where it starts in the backend's `Memory`."""
        return self.block.offset + self.start

    def part(self, start: int, nbytes: int) -> "Span":
        return Span(self.block, self.start + start, self.start + start + nbytes)

    def conflicts(self, writing: bool) -> Marks:
        return self.block.conflicts(self.start, self.stop, writing)

    def overlaps(self, other: "Span") -> bool:
        return self.block is other.block and self.start < other.stop and other.start < self.stop

    def may_alias(self, other: "Span") -> bool:
        """Two blocks overlap if one has come back from another library, or both are borrowed."""
        if self.block is other.block or not (self.block.shares and other.block.shares):
            return self.overlaps(other)
        first = (self.block.memory.address or 0) + self.offset
        second = (other.block.memory.address or 0) + other.offset
        return first - second < other.nbytes and second - first < self.nbytes

    def __del__(self) -> None:
        try:
            block = self.block
        except AttributeError:  # it was never finished
            return
        if block is not None:
            block.pins -= 1


def read_only(subject: str = "The tensor") -> ValueError:
    return ValueError(f"{subject} is a bundle's, and is read-only. Write to its .copy() instead.")


def joined(spans: Iterable[Span]) -> list[Span]:
    """The same bytes, with spans that touch or overlap made one."""
    ranges: defaultdict[Block, list[tuple[int, int]]] = defaultdict(list)
    for span in spans:
        ranges[span.block].append((span.start, span.stop))
    found: list[Span] = []
    for block, parts in ranges.items():
        parts.sort()
        first, last = parts[0]
        for start, stop in parts:
            if start > last:
                found.append(Span(block, first, last))
                first = start
            last = max(last, stop)
        found.append(Span(block, first, last))
    return found


def shares_of(spans: Iterable[Span | None]) -> list[Share]:
    """What other libraries can see of these bytes."""
    found = [
        share
        for span in spans
        if span is not None
        for share in list(span.block.shares or ())
        if share.start < span.stop and span.start < share.stop
    ]
    return list(dict.fromkeys(found))
