"""Device memory that other processes may import. The pool's own memory is not of that kind."""

import contextlib
import math
import os
import sys

from hal._checks import descriptor_allowance
from hal.device.commands import issue
from hal.device.context import Block, Context, Span
from hal.device.copies import copy_arguments
from hal.device.tensor import Claim
from hal.device.timeline import Marks
from hal.errors import HalError
from hal.plugin import Kind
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

    def __init__(self, context: Context, nbytes: int, kind: Kind) -> None:
        self._context, self.kind = context, kind
        self.serial, self.pid = next_serial(), os.getpid()
        self.base = context.allocate_exportable(nbytes, kind)
        with context.lock:
            context.check_open()
            self.export = context.hooks.hal_export(self.base.memory)
            self._chunk = self.base.piece[0]
            context.shares.kept.add(self._chunk)

    def __del__(self) -> None:
        self._context.shares.kept.discard(self._chunk)
        if self._context.closed:
            self._context.tidy()


class Life:
    """Lives for as long as a block over exportable memory is in use on its own device."""

    __slots__ = ("__weakref__", "exportable")

    def __init__(self, exportable: Exportable) -> None:
        self.exportable = exportable


def life_of(block: Block) -> Life | None:
    life = block.piece[0].borrowed
    # A forked child has a copy of the memory, but the parent's export.
    return life if type(life) is Life and life.exportable.pid == os.getpid() else None


def _new_block(context: Context, nbytes: int, kind: Kind) -> Block:
    exportable = Exportable(context, nbytes, kind)
    with context.lock:
        context.check_open()
        piece = context.allocator.adopt(exportable.base.memory, Life(exportable), is_alias=True)
        return Block(context, piece, nbytes)


def take_arena(context: Context, nbytes: int, kind: Kind) -> Block:
    """Return an exportable block of at least this size, for copies of tensors to travel in."""
    nbytes = max(nbytes, _SMALLEST_ARENA)

    def fits(arena: Block) -> bool:
        life = life_of(arena)
        return bool(life and life.exportable.kind == kind and nbytes <= arena.nbytes <= 4 * nbytes)

    with context.lock:
        if (arena := next(filter(fits, context.arenas), None)) is not None:
            context.arenas.remove(arena)
            return arena
    return _new_block(context, with_room(nbytes), kind)


def keep_arena(context: Context, arena: Block) -> None:
    """No other process uses it now."""
    with context.lock:
        arenas = context.arenas
        arenas.append(arena)
        _drop_oldest(arenas, context.allocator.cache_limit)


def _drop_oldest(arenas: list[Block], most_bytes: int) -> None:
    while len(arenas) > _MOST_IDLE_ARENAS or sum(each.nbytes for each in arenas) > most_bytes:
        del arenas[0]


def move_if_worthwhile(claim: Claim, deadline: float) -> None:
    """Give a tensor exportable memory of its own, once it is lent for the second time."""
    context, block = claim.context, claim.block
    if block is None or block.piece[0].borrowed is not None or block.nbytes < _MOVED_FROM_BYTES:
        return
    claim.loans += 1
    most = min(descriptor_allowance(), _MOST_ALLOCATIONS)
    if claim.loans < 2 or len(context.shares.kept) >= most:
        return
    nbytes, alone = block.nbytes, object()
    if sys.getrefcount(block) > sys.getrefcount(alone) + 1:
        return
    with context.lock:
        writers = block.conflicts(0, nbytes, False)
    context.wait_for_all(writers, deadline)
    if any(command > timeline.sound for timeline, command in writers.items()):
        return  # the failure stays with the block
    del block
    _move(claim, _new_block(context, nbytes, claim.kind))


def move_away(claim: Claim) -> None:
    """Take a tensor out of memory that another process may write to, or failing that, free it."""
    if (block := claim.held_block()) is None or life_of(block) is None:
        return
    nbytes, claim.loans = block.nbytes, 0
    del block
    with contextlib.suppress(HalError):
        if _move(claim, claim.context.allocate(nbytes, claim.kind)):
            return
    claim.free()


def _move(claim: Claim, new: Block) -> bool:
    context, alone = claim.context, object()
    with context.lock:
        context.check_open()
        if (block := claim.block) is None:
            return False
        try:
            # From here on, other threads wait for the lock to learn which block it is. Whatever
            # knows where the old one lies (a capture, a table, an export, a held command, another
            # thread's command in the making) holds a reference to it.
            claim.block = None
            if sys.getrefcount(block) == sys.getrefcount(alone):
                copy_now(context, (block, 0, new.nbytes), (new, 0, new.nbytes))
                block = new
        finally:
            claim.block = block
            if claim.freed:
                claim.block = None
    return block is new


def copy_now(context: Context, source: Span, target: Span) -> None:
    """Under the lock, queue a copy past the backlog. The caller has the turn, or new memory."""
    arguments = copy_arguments(source, target)
    issue(context.exchange_timeline(), (source,), (target,), "hal_copy", arguments)


def wait_for_users(
    context: Context, spans: list[Span], writing: bool, may_skip: bool, deadline: float = math.inf
) -> None:
    """Wait for all that conflicts with another process's use, and raise a writer's failure.

    With `may_skip`, an event will do the waiting, unless a failure is known.
    """
    with context.lock:
        if context.refusal is not None:
            context.check_open()
        found = _doubtful(spans, writing)
    for writers, users in found:
        if may_skip and not any(timeline.is_doomed for timeline in writers):
            continue
        context.wait_for_all(users, deadline)
        context.wait_for_all(writers, deadline)
        for timeline, command in writers.items():
            if timeline.failure is not None:
                timeline.check(command)


def _doubtful(spans: list[Span], writing: bool) -> list[tuple[Marks, Marks]]:
    """The writers and users of each span whose commands are not all known to have ended well."""
    found = []
    for block, start, stop in spans:
        writers = block.conflicts(start, stop, False)
        users = block.conflicts(start, stop, True) if writing else writers
        for timeline, command in (users if users is writers else writers | users).items():
            if command > timeline.sound:
                found.append((writers, users))
                break
    return found
