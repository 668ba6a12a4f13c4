"""What a device's tensors and streams share, and how they get their memory."""

import contextlib
import gc
import threading
import weakref
from typing import Any, TypeAlias

from hal.device.allocator import GRAIN, Piece
from hal.device.history import History
from hal.device.lifetime import Lifetime
from hal.device.shares import Share
from hal.device.timeline import Marks, Timeline, have_finished
from hal.device.tray import TRAY_BYTES, Tray
from hal.errors import OutOfMemoryError
from hal.plugin import DeviceInfo, Kind, Memory
from hal.plugin.dispatch import Hooks
from hal.tree.mappings import Mapping

_CALLBACK_PATIENCE_SECONDS = 2


class Block(History):
    """A piece of device memory, with its history. It goes back to the pool when it is dropped."""

    __slots__ = ("_context", "held", "memory", "offset", "piece", "shares", "view")

    def __init__(self, context: "Context", piece: Piece, nbytes: int) -> None:
        History.__init__(self, nbytes)
        chunk, self.offset, _ = self.piece = piece
        self.memory = memory = chunk.memory
        #: The whole of `memory`, if a tensor here may be used by the host in place.
        self.view = memory.view if memory.coherent else None
        #: The parts that other libraries can see.
        self.shares: list[Share] | None = None
        #: The history of the backlog's entries, if any has touched it.
        self.held: History | None = None
        self._context = context

    def __del__(self) -> None:
        try:
            context = self._context
        except AttributeError:  # Ctrl-C came while it was being made
            return
        chunk, _, size = self.piece
        context.retire(self.piece, self.conflicts(0, self.nbytes, True), size * chunk.is_pooled)


#: Bytes of a block: the block, a start and a stop.
Span: TypeAlias = tuple[Block, int, int]


class _Caller(threading.local):
    #: Where commands go when they are given no stream: inside a capture or an operator, that
    #: `Stream`, and else inside a callback, its timeline.
    stream: Any = None
    timeline: Timeline | None = None


class Context(Lifetime):
    def __init__(self, hooks: Hooks, info: DeviceInfo) -> None:
        self.caller = _Caller()
        self.tray: Tray | None = None
        #: For shared memory that transfers have read: its block once it is registered, None if the
        #: backend declined, and until then the bytes that have been staged from it.
        self.registered = weakref.WeakKeyDictionary[Mapping, Block | int | None]()
        #: Idle blocks that other processes can import, for tensors to travel in.
        self.arenas: list[Block] = []
        super().__init__(hooks, info)

    def allocate(self, nbytes: int, kind: Kind) -> Block:
        size = nbytes + -nbytes % GRAIN
        allocator = self.allocator
        with self.lock:
            if self.refusal is not None:
                self.check_open()
            if self._dropped:
                if piece := self._take_dropped(size, kind):
                    return Block(self, piece, nbytes)
                self.reap()
            if piece := allocator.take(size, kind):
                return Block(self, piece, nbytes)
            self.reap(poll=True)
            with contextlib.suppress(OutOfMemoryError):
                piece = allocator.take(size, kind) or allocator.grow(size, kind, exact=False)
                return Block(self, piece, nbytes)
        return self._allocate_at_any_cost(nbytes, kind, False)

    def allocate_exportable(self, nbytes: int, kind: Kind) -> Block:
        """Return a block that is a whole allocation."""
        with self.lock, contextlib.suppress(OutOfMemoryError):
            self.check_open()
            piece = self.allocator.grow(nbytes + -nbytes % GRAIN, kind, True, exportable=True)
            return Block(self, piece, nbytes)
        return self._allocate_at_any_cost(nbytes, kind, True)

    def _allocate_at_any_cost(self, nbytes: int, kind: Kind, exportable: bool) -> Block:
        size, allocator, is_last_try = nbytes + -nbytes % GRAIN, self.allocator, False
        while True:
            with self.lock:
                self.check_open()
                self.put_tray_away()
                self.arenas.clear()
                self.reap()
                self.reap()  # the allocations under those arenas
                if not (piece := None if exportable else allocator.take(size, kind)):
                    allocator.shrink(0)
                try:
                    return Block(
                        self, piece or allocator.grow(size, kind, True, exportable), nbytes
                    )
                except OutOfMemoryError as error:
                    awaited = self._holding_memory()
                    if is_last_try and not (awaited or self.shares.lapsed):
                        raise OutOfMemoryError(
                            f"{error} The pool of {self.info.id} holds {allocator.reserved:,} "
                            f"bytes, of which {allocator.in_use:,} are in use."
                        ) from None
            self.wait_for_all(awaited)
            for share in list(self.shares.lapsed):
                self.wait_outside(share)
            # Freed tensors may be held up by a callback, which may be waiting for the caller.
            if not awaited and not self.backlog.progress(_CALLBACK_PATIENCE_SECONDS):
                gc.collect()  # or be kept alive by a mere reference cycle
                is_last_try = True

    def adopt(self, memory: Memory, keeper: object) -> Block:
        """Under the lock, make a block of memory that is no part of the pool.

        `keeper` lives until the backend has freed it.
        """
        return Block(self, self.allocator.adopt(memory, keeper), memory.nbytes)

    def renew_tray(self) -> Tray | None:
        """Under the lock, replace the tray, if the pool has coherent host memory to spare."""
        if self.tray is not None:
            self.put_tray_away()
            self.reap(poll=True)
        if piece := self.allocator.take(TRAY_BYTES, "host"):
            if piece[0].memory.coherent:
                self.tray = Tray(piece)
            else:
                self.allocator.give(piece)
        return self.tray

    def put_tray_away(self) -> None:
        tray, self.tray = self.tray, None
        if tray is not None:
            tray.lap += 1
            self._dropped.append((tray.piece, tray.uses))

    def _take_dropped(self, size: int, kind: Kind) -> Piece | None:
        """The fast path for loops: the oldest freed piece, if it is the same and is idle."""
        piece, uses = self._dropped[0]
        if type(piece) is not tuple or piece[2] != size or piece[0].kind != kind or uses is None:
            return None
        if not (piece[0].is_pooled and have_finished(uses)):
            return None
        self._dropped.popleft()
        self._dropped_bytes -= size
        return piece

    def _holding_memory(self) -> Marks:
        """The commands that freed memory is waiting for."""
        return {
            timeline: max(commands)
            for timeline, heap in self._parked.items()
            if (commands := [entry[0] for entry in heap if isinstance(entry[2], tuple)])
        }
