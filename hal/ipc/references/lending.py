"""Letting another process have tensors: as a loan until it replies, or as copies to take away.

A tensor that has exportable memory is lent where it lies. Any other is copied, on its device, into
an *arena*, and after a loan is copied back.
"""

import contextlib
import math
import time
from typing import Any, TypeAlias

from hal.engine.allocator import GRAIN
from hal.engine.backlog import ANOTHER_PROCESS, Entry, Lane
from hal.engine.blocks import Block, Span
from hal.engine.exportable import (
    Life,
    copy_now,
    hand_over,
    keep_arena,
    life_of,
    move_away,
    move_if_worthwhile,
    take_arena,
    take_over,
    wait_for_users,
    wait_to_hand_over,
)
from hal.engine.memory import Engine
from hal.engine.queue import Queue, order
from hal.engine.storage import Storage, View
from hal.errors import CallTimeoutError, HalError
from hal.plugin import Kind

#: Where another process finds a tensor's bytes, if it has any: an allocation, and an offset.
Place: TypeAlias = tuple[Life, int] | None


class Loan:
    """Some tensors of one device. Later commands on them are held back until `end`."""

    _turn: Lane | None = None
    #: A token for the event after which the tensors are ready, if they may not be yet.
    event_token: bytes | None = None

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: Each copied span, and its copy.
        self._copies: list[tuple[Span, Span]] = []
        self._arenas: list[Block] = []
        #: The bytes that the other process is given, and those of them that have been handed over.
        self._given: list[Span] = []
        self._handed: list[Span] = []
        self._event: Any = None
        #: The tensors that may have been lent where they lie.
        self._in_place: list[Storage] = []

    def lend(self, views: list[View], by_event: bool, deadline: float) -> list[Place]:
        try:
            return self._lend(views, by_event, deadline)
        except TimeoutError:
            if time.monotonic() < deadline:  # a signal handler's own
                raise
            raise CallTimeoutError(
                "The call was not sent in time: one of its tensors is still lent to an earlier "
                "call, held up by a callback, or in use by queued work. Wait for that, close the "
                "earlier call's connection, or raise call_timeout."
            ) from None

    def _lend(self, views: list[View], by_event: bool, deadline: float) -> list[Place]:
        engine = self._engine
        for view in views:
            move_if_worthwhile(storage := view.storage, deadline)
            if storage.loans:
                self._in_place.append(storage)
        places, spans = self._place(views, may_stay=True)
        by_event = by_event and "hal_export_event" in engine.hooks.present
        self._take_turn(Entry(None, (), spans), deadline)
        wait_to_hand_over(engine, spans, by_event, deadline)
        if by_event:
            with engine.lock:
                self._copy_out()
                order(timeline := engine.exchange_timeline(), [], spans)
                if timeline.queued > timeline.finished:
                    self._event, self.event_token = engine.hooks.hal_export_event(timeline.handle)
        else:
            self._copy_out_and_wait(deadline)
        return places

    def give(self, views: list[View]) -> list[Place]:
        """Copy them all. They are then free again, and `end` only takes the arenas back."""
        places, spans = self._place(views, may_stay=False)
        try:
            self._take_turn(Entry(None, spans), math.inf)
            wait_for_users(self._engine, spans, False, may_skip=False)
            self._copy_out_and_wait(math.inf)
        finally:
            self._copies, self._given, self._handed = [], [], []
            self._end_turn()
        return places

    def end(self, is_returned: bool, is_exposed: bool) -> None:
        """`is_exposed` means that the other process lives, and may yet write to what it has."""
        handed, self._handed = self._handed, []  # at once, since two threads may end a loan
        try:
            with contextlib.suppress(HalError):  # the device's next command will report it
                if handed:
                    take_over(self._engine, handed)
                if is_returned and self._arenas:
                    self._copy_back()
        finally:
            self._given, self._copies, self._arenas, self._event = [], [], [], None
            self._end_turn()
        storages, self._in_place = self._in_place, []
        for storage in storages if is_exposed else ():
            move_away(storage)

    def __del__(self) -> None:
        self._end_turn()

    def _place(self, views: list[View], may_stay: bool) -> tuple[list[Place], list[Span]]:
        """Return where each will be found, and the bytes that must be left alone meanwhile."""
        places: list[Place] = []
        spans: list[Span] = []
        #: Tensors of one block may overlap, so they are copied as one range.
        hulls: dict[Kind, dict[Block, list[int]]] = {}
        copied: list[tuple[int, Span]] = []
        for view in views:
            span = view.span()
            if span is not None and may_stay and (life := life_of(span.block)):
                places.append((life, span.start))
                spans.append(span)
                self._given.append(span)
                continue
            if span is not None:
                block, start, stop = span.block, span.start, span.stop
                hull = hulls.setdefault(view.storage.kind, {}).setdefault(block, [start, stop])
                hull[:] = min(hull[0], start), max(hull[1], stop)
                copied.append((len(places), span))
            places.append(None)
        if copied:
            shifts: dict[Block, tuple[Block, int]] = {}
            for kind, ranges in hulls.items():
                shifts |= self._plan_copies(kind, ranges)
            for index, span in copied:
                arena, shift = shifts[span.block]
                life = life_of(arena)
                assert life is not None
                places[index] = life, span.start + shift
                self._given.append(Span(arena, span.start + shift, span.stop + shift))
            spans += [original for original, _ in self._copies]
        return places, spans

    def _plan_copies(
        self, kind: Kind, ranges: dict[Block, list[int]]
    ) -> dict[Block, tuple[Block, int]]:
        end, shifts = 0, {}
        for block, (start, stop) in ranges.items():
            shifts[block] = end - (start - start % GRAIN)  # which keeps its alignment
            end = stop + shifts[block] + -stop % GRAIN
        self._arenas.append(arena := take_arena(self._engine, end, kind))
        for block, (start, stop) in ranges.items():
            copy = Span(arena, start + shifts[block], stop + shifts[block])
            self._copies.append((Span(block, start, stop), copy))
        return {block: (arena, shift) for block, shift in shifts.items()}

    def _take_turn(self, entry: Entry, deadline: float) -> None:
        engine = self._engine
        if engine.shares.live:
            queue = Queue(engine, engine.default_timeline())
            queue.wait_for_others(entry.reads, entry.writes, deadline)
        self._turn = Lane(ANOTHER_PROCESS)
        if not engine.backlog.take_turn(self._turn, None, entry, deadline - time.monotonic()):
            raise TimeoutError

    def _end_turn(self) -> None:
        if (turn := self._turn) is not None:
            self._engine.backlog.end_turn(turn)
            self._turn = None
            turn.entries.clear()

    def _copy_out(self) -> None:
        self._engine.check_open()
        for original, copy in self._copies:
            copy_now(self._engine, original, copy)
        self._handed, self._given = hand_over(self._engine, self._given), []

    def _copy_out_and_wait(self, deadline: float) -> None:
        with self._engine.lock:
            self._copy_out()
        if awaited := [copy for _, copy in self._copies] + self._handed:
            wait_for_users(self._engine, awaited, False, may_skip=False, deadline=deadline)

    def _copy_back(self) -> None:
        engine = self._engine
        with engine.lock:
            engine.check_open()
            copies = list(filter(_is_writable, self._copies))
            for original, copy in copies:
                copy_now(engine, copy, original)
            arenas, self._arenas, self._copies = self._arenas, [], []
            for arena in arenas:
                keep_arena(engine, arena)
        if shared := [original for original, _ in copies if original.block.shares]:
            wait_for_users(engine, shared, False, may_skip=False)  # as their library will not


def _is_writable(copy: tuple[Span, Span]) -> bool:
    return not copy[0].block.is_constant
