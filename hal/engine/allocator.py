"""Cutting a backend's allocations into pieces: best fit, joining neighbours as they come free.

Each step takes a gap off the books before it adds another, so Ctrl-C may leak a piece, but cannot
make two owners share one.
"""

import itertools
from bisect import bisect_left, insort
from typing import TypeAlias, get_args

from hal.errors import OutOfMemoryError
from hal.plugin import HookSpecs, Kind, Memory

#: No device asks for a coarser alignment of a binding, or of a flush.
GRAIN = 256
_MIN_CHUNK, _MAX_CHUNK = 2 << 20, 64 << 20
_serials = itertools.count()


class Chunk:
    """One allocation of the backend's."""

    __slots__ = (
        "borrowed",
        "gap_from",
        "gap_until",
        "is_alias",
        "is_pooled",
        "kind",
        "memory",
        "nbytes",
        "serial",
    )

    def __init__(self, memory: Memory, kind: Kind, nbytes: int) -> None:
        self.memory = memory
        self.kind = kind
        self.nbytes = nbytes
        #: If it is someone else's memory, and no part of the pool: what keeps that alive.
        self.borrowed: object = None
        #: An alias shares another chunk's memory. A pooled chunk is kept for reuse once it is free.
        self.is_alias, self.is_pooled = False, True
        self.serial = next(_serials)
        #: Each gap's size, by where it starts and by where it stops.
        self.gap_from: dict[int, int] = {}
        self.gap_until: dict[int, int] = {}


#: A chunk, an offset and a size.
Piece: TypeAlias = tuple[Chunk, int, int]


class Allocator:
    """Called under the device's lock."""

    def __init__(self, hooks: HookSpecs) -> None:
        self._hooks = hooks
        self.chunks: set[Chunk] = set()
        self.in_use = self.peak = 0
        self._held = dict.fromkeys(get_args(Kind), 0)
        self.limit: int | None = None
        self.cache_limit = 128 << 20
        #: The gaps of each kind of memory, in order: (size, chunk's serial, offset, chunk).
        self._gaps: dict[Kind, list[tuple[int, int, int, Chunk]]] = {k: [] for k in get_args(Kind)}
        #: The chunks that are wholly free.
        self._idle: dict[Chunk, None] = {}
        self._idle_bytes = 0

    @property
    def reserved(self) -> int:
        return sum(self._held.values())

    def take(self, size: int, kind: Kind) -> Piece | None:
        """Return a piece of a chunk that is already held, if one has room."""
        gaps = self._gaps[kind]
        for index in range(bisect_left(gaps, (size,)), len(gaps)):
            room, _, offset, chunk = gaps[index]
            if room == chunk.nbytes:
                if room > _MIN_CHUNK and room > max(size + size // 4, self._chunk_size(kind)):
                    continue  # a small piece would keep it from being given back
                self._idle_bytes -= room
                del self._idle[chunk]
            del chunk.gap_from[offset], chunk.gap_until[offset + room], gaps[index]
            return self._cut(chunk, offset, size, room)
        return None

    def chunk_size_for(self, size: int, kind: Kind, is_exact: bool) -> int:
        """How much to ask of the backend for a piece: room for more, unless `is_exact`."""
        shared = self._chunk_size(kind)
        nbytes = size if is_exact or size > shared // 2 else shared
        self._check_limit(nbytes, size)
        return nbytes

    def add(self, memory: Memory, nbytes: int, kind: Kind, size: int, is_pooled: bool) -> Piece:
        """Take on a new allocation, and return its first piece."""
        try:
            self._check_limit(nbytes, size)  # again, since other threads may have added theirs
        except OutOfMemoryError:
            self._hooks.hal_free(memory)
            raise
        chunk = Chunk(memory, kind, nbytes)
        chunk.is_pooled = is_pooled
        self.chunks.add(chunk)
        self._held[kind] += nbytes
        return self._cut(chunk, 0, size, nbytes)

    def adopt(self, memory: Memory, keeper: object, is_alias: bool = False) -> Piece:
        chunk = Chunk(memory, "host", 0)
        chunk.borrowed, chunk.is_alias, chunk.is_pooled = keeper, is_alias, False
        self.chunks.add(chunk)
        return chunk, 0, 0

    def give(self, piece: Piece) -> None:
        chunk, offset, size = piece
        self.in_use -= size
        if not chunk.is_pooled:
            self.release(chunk)
            return
        if after := chunk.gap_from.get(offset + size):
            self._remove_gap(chunk, offset + size, after)
            size += after
        if before := chunk.gap_until.get(offset):
            offset -= before
            self._remove_gap(chunk, offset, before)
            size += before
        if size < chunk.nbytes:
            self._add_gap(chunk, offset, size)
        elif size > self.cache_limit:
            self.release(chunk)
        else:
            self._idle[chunk] = None
            self._idle_bytes += size
            self._add_gap(chunk, 0, size)
            if self._idle_bytes > self.cache_limit:
                self.shrink(self.cache_limit)

    def shrink(self, keep: int) -> None:
        """Give idle chunks back to the backend until at most `keep` bytes idle.

        The largest go first. The small ones that every transfer stages through are slow to pin.
        """
        for chunk in sorted(self._idle, key=lambda chunk: -chunk.nbytes):
            if self._idle_bytes <= keep:
                return
            self._remove_gap(chunk, 0, chunk.nbytes)
            self._idle_bytes -= chunk.nbytes
            del self._idle[chunk]
            self.release(chunk)

    def release(self, chunk: Chunk) -> None:
        self.chunks.remove(chunk)
        self._held[chunk.kind] -= chunk.nbytes
        if not chunk.is_alias:
            self._hooks.hal_free(chunk.memory)
        chunk.borrowed = None

    def _check_limit(self, nbytes: int, size: int) -> None:
        if self.limit is not None and self.reserved + nbytes > self.limit:
            raise OutOfMemoryError(
                f"{size:,} bytes do not fit under the pool's limit of {self.limit:,}. "
                "Free some tensors, or raise `device.pool.limit`."
            )

    def _chunk_size(self, kind: Kind) -> int:
        # Chunks grow with the pool, since a driver may allow only 4,096 allocations.
        size = min(max(1 << (self._held[kind] // 32).bit_length(), _MIN_CHUNK), _MAX_CHUNK)
        # Under a small limit, one kind of memory must leave room for the others.
        return size if self.limit is None else min(size, self.limit // (8 * GRAIN) * GRAIN)

    def _cut(self, chunk: Chunk, offset: int, size: int, room: int) -> Piece:
        if room > size:
            self._add_gap(chunk, offset + size, room - size)
        self.in_use += size
        if self.in_use > self.peak:
            self.peak = self.in_use
        return chunk, offset, size

    def _add_gap(self, chunk: Chunk, offset: int, size: int) -> None:
        chunk.gap_from[offset] = chunk.gap_until[offset + size] = size
        insort(self._gaps[chunk.kind], (size, chunk.serial, offset, chunk))

    def _remove_gap(self, chunk: Chunk, offset: int, size: int) -> None:
        gaps, key = self._gaps[chunk.kind], (size, chunk.serial, offset)
        index = bisect_left(gaps, key)
        if index < len(gaps) and gaps[index][:3] == key:  # unless Ctrl-C kept it off the list
            del gaps[index]
        del chunk.gap_from[offset], chunk.gap_until[offset + size]
