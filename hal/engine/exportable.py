"""Device memory that other processes may import. The pool's own memory is not of that kind."""

import contextlib
import gc
import math
import os
from collections.abc import Iterable

from hal._checks import descriptor_allowance
from hal._threads import FREE_THREADED
from hal.engine.blocks import Block, Span, joined
from hal.engine.hazards import Marks
from hal.engine.memory import Engine
from hal.engine.queue import copy_arguments, issue
from hal.engine.storage import Storage
from hal.engine.timeline import Timeline
from hal.errors import HalError
from hal.plugin import Export, Kind
from hal.tree.layout import with_room
from hal.tree.mappings import next_serial

#: A smaller block is copied for each loan, in less time than the call takes.
_MOVED_FROM_BYTES = 256 << 10
#: Each allocation may hold a descriptor, and one message may have to carry them all.
_MOST_ALLOCATIONS = 128
_SMALLEST_ARENA, _MOST_IDLE_ARENAS = 64 << 10, 8


class Exportable:
    """An allocation. It outlasts its block, and even `close`, until importers have let go."""

    _chunk = None

    def __init__(self, engine: Engine, nbytes: int, kind: Kind) -> None:
        self._engine, self.kind = engine, kind
        self.serial, self.pid = next_serial(), os.getpid()
        self.base = engine.allocate_exportable(nbytes, kind)
        with engine.lock:
            engine.check_open()
            self.export = engine.hooks.hal_export(self.base.memory)
            self._chunk = self.base.chunk
            engine.shares.kept.add(self._chunk)

    def __del__(self) -> None:
        self._engine.shares.kept.discard(self._chunk)
        if self._engine.closed:
            self._engine.tidy()


class Life:
    """Lives for as long as a block over exportable memory is in use on its own device."""

    __slots__ = ("__weakref__", "exportable")

    def __init__(self, exportable: Exportable) -> None:
        self.exportable = exportable


def life_of(block: Block) -> Life | None:
    life = block.chunk.borrowed
    # A forked child has a copy of the memory, but the parent's export.
    return life if type(life) is Life and life.exportable.pid == os.getpid() else None


def _new_block(engine: Engine, nbytes: int, kind: Kind) -> Block:
    exportable = Exportable(engine, nbytes, kind)
    with engine.lock:
        engine.check_open()
        piece = engine.allocator.adopt(exportable.base.memory, Life(exportable), is_alias=True)
        return Block(engine, piece, nbytes)


def import_block(engine: Engine, export: Export, keeper: object, hook: str = "hal_import") -> Block:
    """Open another process's memory. `keeper` lives until the backend has freed it."""
    lack, remedy = "cannot take another process's memory", "Pass or publish NumPy arrays instead."
    with engine.lock:
        open_export = engine.optional_hook(hook, lack, remedy=remedy)
        return engine.adopt(open_export(export), keeper)


def take_arena(engine: Engine, nbytes: int, kind: Kind) -> Block:
    """Return an exportable block of at least this size, for copies of tensors to travel in."""
    nbytes = max(nbytes, _SMALLEST_ARENA)

    def fits(arena: Block) -> bool:
        life = life_of(arena)
        return bool(life and life.exportable.kind == kind and nbytes <= arena.nbytes <= 4 * nbytes)

    with engine.lock:
        if (arena := next(filter(fits, engine.arenas), None)) is not None:
            engine.arenas.remove(arena)
            return arena
    return _new_block(engine, with_room(nbytes), kind)


def keep_arena(engine: Engine, arena: Block) -> None:
    """Keep an arena for reuse, once no other process uses it."""
    with engine.lock:
        arenas = engine.arenas
        arenas.append(arena)
        _drop_oldest(arenas, engine.allocator.cache_limit)


def _drop_oldest(arenas: list[Block], most_bytes: int) -> None:
    while len(arenas) > _MOST_IDLE_ARENAS or sum(each.nbytes for each in arenas) > most_bytes:
        del arenas[0]


def move_if_worthwhile(storage: Storage, deadline: float) -> None:
    """Give a tensor exportable memory of its own, once it is lent for the second time."""
    engine, block = storage.engine, storage.block
    if block is None or block.chunk.borrowed is not None or block.nbytes < _MOVED_FROM_BYTES:
        return
    if block.is_constant:
        return
    storage.loans += 1
    most = min(descriptor_allowance(), _MOST_ALLOCATIONS)
    if storage.loans < 2 or len(engine.shares.kept) >= most or block.pins or block.shares:
        return
    with engine.lock:
        writers = block.conflicts(0, block.nbytes, False)
    engine.wait_for_all(writers, deadline)
    if all(command <= timeline.sound for timeline, command in writers.items()):
        _move(storage, _new_block(engine, block.nbytes, storage.kind))


def move_away(storage: Storage) -> None:
    """Take a tensor out of memory that another process may write to, or failing that, free it."""
    with storage.engine.lock:
        block = storage.block
    if block is None or life_of(block) is None:
        return
    storage.loans = 0
    if FREE_THREADED and block.pins:
        gc.collect()  # the loan's spans would otherwise last until the thread that made them runs
    with contextlib.suppress(HalError):
        if _move(storage, storage.engine.allocate(block.nbytes, storage.kind)):
            return
    storage.free()


def _move(storage: Storage, new: Block) -> bool:
    with storage.engine.lock:
        storage.engine.check_open()
        if (block := storage.block) is None:
            return False
        try:
            # From here on, other threads wait for the lock to learn which block it is. Whatever
            # knows where the old one lies (a capture, a table, a held command, another thread's
            # command in the making) has pinned it already.
            storage.block = None
            if not (block.pins or block.shares):
                copy_now(storage.engine, Span(block, 0, new.nbytes), new.whole())
                block = new
        finally:
            storage.block = block
            if storage.freed:
                storage.block = None
    return block is new


def copy_now(engine: Engine, source: Span, target: Span) -> None:
    """Under the lock, queue a copy without waiting for the backlog.

    The caller must hold a turn on these bytes, or be the only one that knows of them.
    """
    arguments = copy_arguments(source, target)
    issue(engine.exchange_timeline(), [source], [target], "hal_copy", arguments)


def hand_over(engine: Engine, spans: Iterable[Span]) -> list[Span]:
    """Queue their release to another process, past the backlog. Return what to wait for."""
    return _change_hands(engine, "hal_hand_over", spans)


def take_over(engine: Engine, spans: Iterable[Span]) -> None:
    """Have later commands see what another process handed over."""
    _change_hands(engine, "hal_take_over", spans)


def _change_hands(engine: Engine, hook: str, spans: Iterable[Span]) -> list[Span]:
    if hook not in engine.hooks.present:
        return []
    ranges = joined(spans)
    with engine.lock:
        engine.check_open()
        for span in ranges:
            arguments = span.block.memory, span.offset, span.nbytes
            issue(engine.exchange_timeline(), [span], [span], hook, arguments)
    return ranges


def wait_for_users(
    engine: Engine, spans: list[Span], writing: bool, may_skip: bool, deadline: float = math.inf
) -> None:
    """Wait for all that conflicts with another process's use, and raise a writer's failure.

    With `may_skip`, an event will do the waiting, unless a failure is known.
    """
    with engine.lock:
        if engine.refusal is not None:
            engine.check_open()
        found = _doubtful(spans, writing, None)
    if found:
        _wait_for(engine, found, may_skip, deadline)


def wait_to_hand_over(
    engine: Engine, spans: list[Span], may_skip: bool = False, deadline: float = math.inf
) -> None:
    """As `wait_for_users` for a writer, but for what a wait for their hand-over will cover."""
    with engine.lock:
        if engine.refusal is not None:
            engine.check_open()
        covered = engine.exchange_timeline() if "hal_hand_over" in engine.hooks.present else None
        found = _doubtful(spans, True, covered)
    if found:
        _wait_for(engine, found, may_skip, deadline)


def _wait_for(
    engine: Engine, found: list[tuple[Marks, Marks]], may_skip: bool, deadline: float
) -> None:
    for writers, users in found:
        if may_skip and not any(timeline.is_doomed for timeline in writers):
            continue
        engine.wait_for_all(users, deadline)
        engine.wait_for_all(writers, deadline)
        for timeline, command in writers.items():
            timeline.check(command)


def _doubtful(spans: list[Span], writing: bool, but: Timeline | None) -> list[tuple[Marks, Marks]]:
    """The writers and users of each span whose commands are not all known to have ended well."""
    found = []
    for span in spans:
        writers = span.conflicts(False)
        users = span.conflicts(True) if writing else writers
        for timeline, command in (users if users is writers else writers | users).items():
            if command > timeline.sound and timeline is not but:
                found.append((writers, users))
                break
    return found
