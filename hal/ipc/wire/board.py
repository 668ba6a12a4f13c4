"""A board: the shared memory where a service's processes and its clients see each other's state.

It has a header, a word for each seat, and a gauge for each serving process. Reading it asks nothing
of those, so it works while a method is stuck, even one that keeps the interpreter's lock.
"""

import contextlib
import math
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from hal._native import Words
from hal._pids import namespace_of, seen_from_here
from hal._waiting import poll
from hal.errors import AlreadyExistsError, ConfigError, CorruptDataError, OutOfMemoryError
from hal.ipc.wire import dials
from hal.ipc.wire.gauge import Gauge
from hal.ipc.wire.signals import VERSION
from hal.plugin import Bytes, Export, HookSpecs
from hal.plugin.discovery import default_host_hooks, host_hooks

_VERSION, _STATE, _IS_REPLACED, _NAMESPACE, _SEATS_USED, _TERMS = range(6)
_GENERATIONS = 16
_WORDS_PER_CACHE_LINE = 8
_MOST_SEATS = 4096
#: A badge is a seat, and how many times that has been taken, modulo this.
_MOST_GENERATIONS = 1 << 16
#: A client with calls in flight marks the board many times within this period.
_SILENT_SECONDS = 1.0
_LOCK_SECONDS = 5.0

STARTING, SERVING, STOPPING = range(3)


class Terms(NamedTuple):
    """What is settled when the service starts."""

    #: 0 for a server that is one process, with no supervisor.
    replicas: int = 0
    seats: int = 1
    threads: int = 1
    max_queued: float = math.inf
    #: How long a call may run, if a supervisor sees to that.
    call_timeout: float = math.inf


class Clock(NamedTuple):
    since: float
    row: int
    is_gentle: bool


class Board:
    def __init__(self, view: Bytes, seat: int = 0, handle: Any = None) -> None:
        """`handle` is the backend's, for a named server's board."""
        self._words, self._handle = Words(view), handle
        replicas, seats, threads, *limits = (self._words.get(_TERMS + n) for n in range(5))
        self.terms = terms = Terms(int(replicas), int(seats), int(threads), *limits)
        if len(view) != 8 * _base(terms, max(terms.replicas, 1)):
            raise CorruptDataError("The server's board is damaged. Start the server again.")
        self.seat = seat = seat if seat < terms.seats else -1
        self.gauges = [
            Gauge(self._words, _base(terms, index), _SEATS_USED, terms.seats, seat)
            for index in range(max(terms.replicas, 1))
        ]
        #: Names this process to the others, or is 0.
        self.badge = 0
        #: What a worker needs in order to open it.
        self.export: Export | None = None
        #: It is left when the last of these has let go.
        self._holders: set[int] = set()
        if seat > 0:
            for gauge in self.gauges:
                gauge.publish(0)
            generation = int(self._words.get(_GENERATIONS + seat) + 1) % _MOST_GENERATIONS
            self._words.put(_GENERATIONS + seat, generation)
            self.badge = seat * _MOST_GENERATIONS + generation
        _boards.add(self)

    @classmethod
    def private(cls, terms: Terms) -> Self:
        return cls(_blank(terms))

    @classmethod
    def for_workers(cls, terms: Terms) -> Self:
        hooks, data = host_hooks(), _blank(terms)
        memory = hooks.hal_alloc(len(data), "host", True)
        try:
            assert memory.view is not None
            (view := memory.view[: len(data)])[:] = data
            (board := cls(view)).export = hooks.hal_export(memory)
            return board
        finally:
            hooks.hal_free(memory)

    @classmethod
    def of_parent(cls, export: Export, nbytes: int) -> Self:
        memory = host_hooks().hal_import(export)
        try:
            assert memory.view is not None
            return cls(memory.view[:nbytes])
        finally:
            host_hooks().hal_free(memory)

    @classmethod
    def post(cls, key: str, terms: Terms) -> Self:
        data = _blank(terms._replace(seats=min(terms.seats, _MOST_SEATS)))
        try:
            handle, view = _hooks().hal_post_board(key, data)
        except (ConfigError, OutOfMemoryError):
            if terms.replicas or terms.max_queued != math.inf:
                raise
            return cls(data)  # it can do without: only its statistics are then missing
        return cls(view, 0, handle)

    @classmethod
    def open(cls, key: str) -> Self | None:
        with contextlib.suppress(ConfigError):  # as in `post`
            if (found := _hooks().hal_open_board(key)) is not None:
                handle, view, seat = found
                if len(view) > 8 * _GENERATIONS and Words(view).get(_VERSION) == VERSION:
                    return cls(view, seat, handle)
                _hooks().hal_leave_board(handle)
        return None

    @property
    def nbytes(self) -> int:
        return len(self._words.view)

    @property
    def state(self) -> int:
        return int(self._words.get(_STATE))

    def advance(self, state: int) -> None:
        self._words.put(_STATE, max(state, self.state))
        self._note_ending()

    def is_replaced(self) -> bool:
        """Has another server taken its name over?"""
        return bool(self._words.get(_IS_REPLACED))

    def note_replaced(self) -> None:
        self._words.put(_IS_REPLACED, True)
        self._note_ending()

    def is_ending(self) -> bool:
        return self.state == STOPPING or self.is_replaced()

    def count_clients(self) -> int:
        """Those that have seats, but for this process."""
        others = set(range(1, int(self._words.get(_SEATS_USED)))) - {self.seat}
        others -= {int(gauge.get(dials.BADGE)) // _MOST_GENERATIONS for gauge in self.gauges}
        return sum(map(self._is_seated, others))

    def has_poster(self) -> bool:
        return self._is_seated(0)

    def has_left(self, badge: int) -> bool:
        """Has the process with this badge gone? False if there is no telling."""
        seat, generation = divmod(badge, _MOST_GENERATIONS)
        if self._handle is None or not 0 < seat < self.terms.seats:
            return False
        is_same = self._words.get(_GENERATIONS + seat) == generation
        return not (is_same and self._is_seated(seat))

    def shares_process_ids(self) -> bool:
        return self._words.get(_NAMESPACE) == namespace_of()

    def pid_here(self, pid: float) -> int | None:
        """Our id for one of the service's processes. None if its namespace is out of sight."""
        return seen_from_here(int(pid), int(self._words.get(_NAMESPACE)))

    def sweep(self) -> None:
        """Forget the calls of clients that have died, or that are stopped and read no replies."""
        lately = time.monotonic() - _SILENT_SECONDS
        for seat in range(1, int(self._words.get(_SEATS_USED)) if self._handle else 0):
            for gauge in self.gauges:
                if gauge.get(dials.LOADS + seat) and not (
                    gauge.get(gauge.beats + seat) > lately and self._is_seated(seat)
                ):
                    gauge.put(dials.LOADS + seat, 0)

    def is_overfull(self) -> bool:
        threads = self.terms.threads
        return sum([gauge.waiting(threads) for gauge in self.gauges]) > self.terms.max_queued

    def hold(self, holder: object) -> None:
        self._holders.add(id(holder))

    def let_go(self, holder: object) -> None:
        self._holders.discard(id(holder))
        if not self._holders:
            self.leave()

    def leave(self) -> None:
        handle = self._handle
        self.disown()
        if handle is not None:
            _hooks().hal_leave_board(handle)

    def disown(self) -> None:
        """From now on it is a private copy."""
        self._handle = self.export = None
        self._words.move_to(self._words.view.copy())
        _boards.discard(self)

    def _note_ending(self) -> None:
        for gauge in self.gauges if self.is_ending() else ():
            gauge.put(dials.IS_ENDING, True)

    def _is_seated(self, seat: int) -> bool:
        return (handle := self._handle) is not None and _hooks().hal_is_seated(handle, seat)


@contextlib.contextmanager
def exclusively(key: str) -> Iterator[None]:
    """Hold a lock among all of this user's processes, which a death releases."""

    def attempt() -> Any:
        with contextlib.suppress(AlreadyExistsError):
            return _hooks().hal_post_board(key, np.zeros(8, np.uint8))[0]
        return None

    handle = poll(attempt, _LOCK_SECONDS)  # after which its holder is taken to be stopped
    try:
        yield
    finally:
        if handle is not None:
            _hooks().hal_leave_board(handle)


def key_of(address: str, pid: int) -> str:
    return f"{pid} {address}"


def clocks_of(gauge: Gauge) -> Iterator[Clock]:
    """What its process is working on."""
    if gauge.get(dials.TICKING):
        start = gauge.base + dials.CLOCKS
        words = gauge.words.view.view(np.float64)[start : gauge.base + dials.ROWS]
        table = words.reshape(-1, dials.CLOCK_WORDS).copy()
        for since, row, is_gentle in table[table[:, 0] > 0].tolist():
            yield Clock(since, int(row), bool(is_gentle))


def note_death(gauge: Gauge) -> None:
    """For the supervisor of a process that has gone. What it was running counts as failed."""
    gauge.put(dials.IS_READY, False)
    clocks, finished = list(clocks_of(gauge)), gauge.get(dials.FINISHED)
    for clock in clocks:
        gauge.count(clock.row, time.monotonic() - clock.since, True)
    for _ in range(int(gauge.get(dials.RUNNING) + gauge.get(dials.STREAMS)) - len(clocks)):
        gauge.count(dials.OTHER, 0, True)
    gauge.put(dials.FINISHED, finished)  # they are no sign of progress
    for word in (dials.RUNNING, dials.STREAMS, dials.TICKING, dials.BADGE):
        gauge.put(word, 0)
    gauge.put_text(dials.CLOCKS, dials.ROWS - dials.CLOCKS, b"")


def _blank(terms: Terms) -> Bytes:
    words = np.zeros(_base(terms, max(terms.replicas, 1)))
    words[_VERSION], words[_NAMESPACE] = VERSION, namespace_of()
    words[_TERMS : _TERMS + len(terms)] = terms
    return words.view(np.uint8)


def _base(terms: Terms, index: int) -> int:
    seats = terms.seats + -terms.seats % _WORDS_PER_CACHE_LINE
    return _GENERATIONS + seats + index * (dials.LOADS + 2 * seats)


def _hooks() -> HookSpecs:
    return host_hooks() if "hal_post_board" in host_hooks().present else default_host_hooks()


def _disown_all() -> None:
    for board in list(_boards):
        board.disown()


_boards = weakref.WeakSet[Board]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
