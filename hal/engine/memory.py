"""The engine of an open device, and how it finds memory for tensors and staging."""

import contextlib
import gc
import math
import threading
import time
import weakref
from typing import Any

from hal.engine.allocator import GRAIN, Piece
from hal.engine.blocks import Block
from hal.engine.hazards import have_finished
from hal.engine.lifetime import Lifetime
from hal.errors import OutOfMemoryError
from hal.plugin import DeviceInfo, Kind, Memory
from hal.plugin.dispatch import Hooks
from hal.tree.mappings import Mapping

#: How long to wait for dropped memory, whose work may be waiting for the caller.
_PATIENCE_SECONDS = 2.0
#: An allocation does not wait for memory that is more than this many times its size.
_LIKE_SIZES = 16
STAGING_BYTES = 256 << 10


class _Caller(threading.local):
    #: Inside a capture, an operator or a callback: the queue for commands that are given none.
    queue: Any = None
    #: In the first two, the public object that stands for it.
    owner: Any = None


class StagingBuffer:
    """Reused host memory for small transfers. It is handed out in order, so needs no history."""

    def __init__(self, piece: Piece) -> None:
        chunk, self._next, size = self.piece = piece
        self._end = self._next + size
        self.memory = chunk.memory
        self.view = chunk.memory.view
        self.uses: dict[Any, int] = {}
        #: Changes whenever what it holds may be overwritten.
        self.lap = 0

    def reserve(self, nbytes: int) -> int | None:
        """Return an offset in `memory`, or None if the buffer is full of unfinished transfers."""
        at = self._next
        if at + nbytes > self._end:
            if not have_finished(self.uses):
                return None
            self.lap += 1
            self.uses, at = {}, self.piece[1]
        self._next = at + nbytes + -nbytes % GRAIN
        return at


class Engine(Lifetime):
    """All that a device's storages and queues share."""

    def __init__(self, hooks: Hooks, info: DeviceInfo) -> None:
        self.caller = _Caller()
        self.staging: StagingBuffer | None = None
        #: For shared memory that transfers have read: its block once it is registered, None if the
        #: backend declined, and until then the bytes that have been staged from it.
        self.registered = weakref.WeakKeyDictionary[Mapping, Block | int | None]()
        #: Idle blocks that other processes can import, for tensors to travel in.
        self.arenas: list[Block] = []
        super().__init__(hooks, info)
        #: How much dropped memory queued work may hold. All of it then fits the pool's cache.
        self._budget = self.allocator.cache_limit * 3 // 4
        #: How often a wait for that memory has run out. Each time doubles the budget and the wait.
        self._stalls = 0

    def allocate(self, nbytes: int, kind: Kind) -> Block:
        size = nbytes + -nbytes % GRAIN
        while True:
            with self.lock:
                if piece := self._reuse(size, kind):
                    return Block(self, piece, nbytes)
            if not (self._wait_for_dropped(size) or self._wait_for_backlog(size)):
                break
        with contextlib.suppress(OutOfMemoryError):
            return self._grow(nbytes, kind, is_exact=False)
        return self._allocate_at_any_cost(nbytes, kind, False)

    def allocate_exportable(self, nbytes: int, kind: Kind) -> Block:
        """Return a block that is a whole allocation."""
        with contextlib.suppress(OutOfMemoryError):
            return self._grow(nbytes, kind, is_exact=True, exportable=True)
        return self._allocate_at_any_cost(nbytes, kind, True)

    def adopt(self, memory: Memory, keeper: object) -> Block:
        """Under the lock, make a block of memory that is no part of the pool.

        `keeper` lives until the backend has freed it.
        """
        return Block(self, self.allocator.adopt(memory, keeper), memory.nbytes)

    def renew_staging(self) -> StagingBuffer | None:
        """Under the lock, replace the staging buffer, if the pool has coherent memory to spare."""
        if self.staging is not None:
            self.drop_staging()
            self.reap(poll=True)
        if piece := self.allocator.take(STAGING_BYTES, "host"):
            if piece[0].memory.coherent:
                self.staging = StagingBuffer(piece)
            else:
                self.allocator.give(piece)
        return self.staging

    def drop_staging(self) -> None:
        staging, self.staging = self.staging, None
        if staging is not None:
            staging.lap += 1
            self._dropped.append((staging.piece, staging.uses))

    def _reuse(self, size: int, kind: Kind) -> Piece | None:
        if self.refusal is not None:
            self.check_open()
        if self._dropped:
            # A loop mostly asks for just what it last dropped.
            piece, uses = self._dropped[0]
            is_same = type(piece) is tuple and piece[2] == size and piece[0].kind == kind
            if is_same and piece[0].is_pooled and have_finished(uses):
                self._dropped.popleft()
                self._dropped_bytes -= size
                return piece  # type: ignore[no-any-return]
            self.reap()
        if piece := self.allocator.take(size, kind):
            return piece
        self.reap(poll=True)
        return self.allocator.take(size, kind)

    def _wait_for_dropped(self, size: int) -> bool:
        """If queued work holds too much dropped memory, wait for the oldest of it, and say so."""
        with self.lock:
            held = self._parked_pieces(size * _LIKE_SIZES)
        sizes = {timeline: sum(size for _, size in pieces) for timeline, pieces in held.items()}
        if not self._parked:
            self._stalls = 0
        if sum(sizes.values()) < self._budget << self._stalls:
            return False
        timeline = max(sizes, key=sizes.__getitem__)
        deadline = time.monotonic() + _PATIENCE_SECONDS * 2**self._stalls
        if self.wait(timeline, min(held[timeline])[0], deadline):
            return True
        self._stalls += 1
        return False

    def _wait_for_backlog(self, size: int) -> bool:
        backlog = self.backlog
        return bool(backlog.lanes) and backlog.make_way(size, self._budget, _PATIENCE_SECONDS)

    def _grow(self, nbytes: int, kind: Kind, is_exact: bool, exportable: bool = False) -> Block:
        size, allocator = nbytes + -nbytes % GRAIN, self.allocator
        with self.lock:
            whole = allocator.chunk_size_for(size, kind, is_exact)

        def add(memory: Memory) -> Block:
            return Block(self, allocator.add(memory, whole, kind, size, not exportable), nbytes)

        return self.call_slow_hook("hal_alloc", (whole, kind, exportable), add)

    def _allocate_at_any_cost(self, nbytes: int, kind: Kind, exportable: bool) -> Block:
        size, allocator, is_last_try = nbytes + -nbytes % GRAIN, self.allocator, False
        while True:
            with self.lock:
                self.check_open()
                self.drop_staging()
                self.arenas.clear()
                self.reap()
                self.reap()  # the allocations under those arenas
                if not exportable and (piece := allocator.take(size, kind)):
                    return Block(self, piece, nbytes)
                allocator.shrink(0)
                awaited = {each: max(pieces)[0] for each, pieces in self._parked_pieces().items()}
                try:  # under the lock, or other threads could take the room that has been made
                    return self._grow(nbytes, kind, True, exportable)
                except OutOfMemoryError as error:
                    if is_last_try and not (awaited or self.shares.lapsed):
                        raise OutOfMemoryError(
                            f"{error} The pool of {self.info.id} holds {allocator.reserved:,} "
                            f"bytes, of which {allocator.in_use:,} are in use."
                        ) from None
            self.wait_for_all(awaited)
            for share in self.shares.lapsed.copy():
                self.wait_outside(share)
            # Freed tensors may be held up by a callback, which may be waiting for the caller.
            if not awaited and not self.backlog.progress(_PATIENCE_SECONDS):
                gc.collect()  # or be kept alive by a mere reference cycle
                is_last_try = True

    def _parked_pieces(self, largest: float = math.inf) -> dict[Any, list[tuple[int, int]]]:
        """For each timeline, the commands that dropped memory waits for, and its sizes."""
        found: dict[Any, list[tuple[int, int]]] = {}
        for timeline, heap in self._parked.items():
            for command, _, piece, _ in heap:
                if type(piece) is tuple and piece[2] <= largest:
                    found.setdefault(timeline, []).append((command, piece[2]))
        return found
