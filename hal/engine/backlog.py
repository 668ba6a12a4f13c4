"""Work that is held back on the host until a callback has run.

No backend is asked to wait for the host: on a driver with one queue, that would stop every stream,
and the callback's own transfers too. So each stream with a callback pending has a *lane* here, with
a thread that hands its entries on in order. Entries are numbered in program order, across devices,
and one waits only for lower numbers, so they cannot deadlock.

A *turn* is a lane with one entry and no thread of its own. It reserves some bytes while the host
copies them or another process borrows them, and holds back every command that conflicts.

`threading.Condition` and `contextlib` are not used: Ctrl-C inside either can leave a lock held.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from hal._threads import start_daemon
from hal.engine.hazards import History, Progress

#: A sequence of `hal.engine.blocks.Span`, which cannot be imported here without a cycle.
_Spans: TypeAlias = Sequence[Any]

#: How long a wait lasts if Ctrl-C kept another thread from ending it.
_RECHECK_SECONDS = 0.5
#: The `user` of a turn that is held for another process, as a loan's is.
ANOTHER_PROCESS = -1
#: The key of an empty lane that is there while `run_sealed` holds the lock.
_SEAL = object()
next_number = itertools.count(1).__next__


class _Position(threading.local):
    is_callback = False
    #: The number of the callback that this thread is running, and the stream of its lane.
    number: float = math.inf
    timeline: Any = None
    #: Did its entry name all that it touches, so that no earlier one can be in its way?
    is_cleared = False


position = _Position()


@dataclass(slots=True)
class Entry:
    #: Runs on the lane's thread, without the lock, and raises nothing.
    action: Callable[[], None] | None
    reads: _Spans = ()
    writes: _Spans = ()
    #: Another stream, and the last of its lane's entries that must go first.
    after: tuple[Hashable, float] | None = None
    #: Is it the user's code, which may be waiting for anything?
    is_callback: bool = False
    number: int = 0
    #: The last entry of each lane that it conflicts with.
    conflicts: dict[Any, int] = field(default_factory=dict)


class Lane(Progress):
    """The entries that are held back for one stream, or the single entry of a turn."""

    def __init__(self, user: int | None = None) -> None:
        super().__init__()
        self.entries: deque[Entry] = deque()
        #: For a turn, the id of the thread that holds it. None for a stream's lane.
        self.user = user
        self.waiters: list[Any] = []

    def wake(self) -> None:
        while self.waiters:
            self.waiters.pop().release()


class Backlog:
    """Its methods that wait take the lock. The rest is called under it."""

    def __init__(self, lock: Any) -> None:
        #: Empty nearly always, and then nothing else here is needed.
        self.lanes: dict[Hashable, Lane] = {}
        self._lock = lock
        self._callbacks = 0
        #: How much the pool has grown since no stream had a lane.
        self._grown = 0
        #: The entry that was last waited for in vain.
        self._stuck = 0

    def ahead(self, key: Hashable, number: float) -> Lane | None:
        """A stream's lane, if that has an entry before `number`."""
        lane = self.lanes.get(key)
        return lane if lane and lane.entries and lane.entries[0].number < number else None

    def blocker(self, key: Hashable, entry: Entry) -> Lane | None:
        """A lane that this thread's work on this stream must wait for."""
        self._check_unsealed()
        number = position.number
        found = self.ahead(key, number) or self._awaited(entry)
        if found or not (entry.reads or entry.writes):
            return found
        if position.is_cleared:
            return None
        found = next((lane for lane, n in _conflicts(entry).items() if n > lane.finished), None)
        if found is None or not position.is_callback:
            return found
        # A callback's work comes before some of the entries, which the histories cannot tell apart.
        for lane in list(self.lanes.values()):
            earlier = itertools.takewhile(lambda other: other.number < number, lane.entries)
            if any(_clash(entry, other) for other in earlier):
                return lane
        return None

    def wait(self, attempt: Callable[[], Lane | None], timeout: float = math.inf) -> bool:
        """Repeat `attempt` under the lock, until it names no lane to wait for."""
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                self._check_unsealed()
                if (lane := attempt()) is None:
                    return True
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                (waiter := threading.Lock()).acquire()
                lane.waiters.append(waiter)
            if not waiter.acquire(timeout=min(left, _RECHECK_SECONDS)):
                with self._lock:
                    if waiter in lane.waiters:
                        lane.waiters.remove(waiter)

    def wait_for_lane(self, key: Hashable, number: float, timeout: float) -> bool:
        """Wait for a stream's entries before `number`."""
        return self.wait(lambda: self.ahead(key, number), timeout)

    def drain(self, timeout: float) -> bool:
        """Wait for the entries that there are now, and say whether that was in time."""
        number = next_number()
        return self.wait(lambda: self._first_ahead(number), timeout)

    def catch_up(self, key: Hashable) -> None:
        """Wait for a stream's entries, unless a callback may be what holds them up."""
        number = next_number()
        self.wait(lambda: None if self._callbacks else self.ahead(key, number))

    def progress(self, timeout: float) -> bool:
        """Wait for any one entry that comes before this thread, and say whether one went."""
        with self._lock:
            if not (lanes := self._streams_ahead(position.number)):
                return False
            lane = min(lanes, key=lambda each: each.entries[0].number)
            number = lane.entries[0].number
        return self.wait(lambda: lane if lane.finished < number else None, timeout)

    def make_way(self, nbytes: int, budget: int, timeout: float) -> bool:
        """Before the pool grows, say whether an entry has gone, which may have freed memory.

        Entries keep their tensors. So past the budget it waits, but only once for any one entry.
        """
        with self._lock:
            heads = [lane.entries[0].number for lane in self._streams_ahead(position.number)]
        if heads and self._grown >= budget and min(heads) != self._stuck:
            if self.progress(timeout):
                return True
            self._stuck = min(heads)
        self._grown += nbytes
        return False

    def add(self, key: Hashable, entry: Entry) -> None:
        lane = self.lanes.get(key)
        if lane is None:
            if not self._streams_ahead(math.inf):
                self._grown = 0
            lane = Lane()
            # It cannot begin before the caller lets go of the lock.
            start_daemon("hal-callbacks", self._serve, key, lane)
            self.lanes[key] = lane
        entry.number, entry.conflicts = next_number(), _conflicts(entry)
        self._callbacks += entry.is_callback
        lane.entries.append(entry)
        mark = {lane: entry.number}
        for spans, writing in ((entry.reads, False), (entry.writes, True)):
            for span in spans:
                span.block.held = held = span.block.held or History(span.block.nbytes)
                held.note(span.start, span.stop, mark, writing)

    def with_turn(self, key: Hashable, entry: Entry, timeout: float = math.inf) -> None:
        """Wait for earlier entries, then run this one's action, holding back all that conflicts."""
        turn = Lane(threading.get_ident())
        assert entry.action is not None
        try:
            if not self.take_turn(turn, key, entry, timeout):
                raise TimeoutError
            entry.action()
        finally:
            self.lanes.pop(turn, None)  # first, since Ctrl-C can come as a function is entered
            self.end_turn(turn)

    def take_turn(self, turn: Lane, key: Hashable, entry: Entry, timeout: float = math.inf) -> bool:
        """Wait for earlier entries, and hold back all that conflicts until `end_turn`."""
        turn.entries.append(entry)
        if not position.is_callback:  # so as not to wait for what other threads add meanwhile
            with self._lock:
                if not self.lanes:
                    self.lanes[turn] = turn
                    return True
                latest, entry.conflicts = next_number(), _conflicts(entry)

        def attempt() -> Lane | None:
            if position.is_callback:
                lane = self.blocker(key, entry)
            else:
                lane = self.ahead(key, latest) or self._awaited(entry)
            if lane is None:
                self.lanes[turn] = turn
            return lane

        return self.wait(attempt, timeout)

    def end_turn(self, turn: Lane) -> None:
        self.lanes.pop(turn, None)
        with self._lock:
            turn.wake()

    def run_sealed(self, work: Callable[[], object]) -> None:
        """Call the user's code in the middle of a command, where it can have no others."""
        try:
            self.lanes[_SEAL] = Lane()
            work()
        finally:
            self.lanes.pop(_SEAL, None)

    def _check_unsealed(self) -> None:
        if _SEAL in self.lanes:
            raise RuntimeError(
                "A function of launch_native cannot queue, transfer, export or wait on its own "
                "device. Give the other library the tensors' .native handles."
            )

    def is_users_turn(self) -> bool:
        return any(lane.user == threading.get_ident() for lane in list(self.lanes.values()))

    def _streams_ahead(self, number: float) -> list[Lane]:
        lanes = list(self.lanes.items())
        return [lane for key, lane in lanes if lane.user is None and self.ahead(key, number)]

    def _first_ahead(self, number: float) -> Lane | None:
        # A loan's memory outlasts the device, and its reply may never come.
        keys = [key for key, lane in list(self.lanes.items()) if lane.user != ANOTHER_PROCESS]
        return next(filter(None, (self.ahead(key, number) for key in keys)), None)

    def _awaited(self, entry: Entry) -> Lane | None:
        """A lane that it is known to follow, or a thread's turn that is in its way."""
        if entry.after is not None and (lane := self.ahead(entry.after[0], entry.after[1] + 1)):
            return lane
        for earlier, number in entry.conflicts.items():
            if number > earlier.finished:
                found: Lane = earlier
                return found
        if entry.reads or entry.writes:
            for lane in list(self.lanes.values()):
                if lane.user is not None and _clash(entry, lane.entries[0]):
                    return lane
        return None

    def _serve(self, key: Hashable, lane: Lane) -> None:
        while True:
            with self._lock:
                if not lane.entries:
                    if self.lanes.get(key) is lane:
                        del self.lanes[key]
                    return
            self.wait(lambda: self._awaited(lane.entries[0]))
            if action := lane.entries[0].action:
                action()
            del action
            with self._lock:
                entry = lane.entries.popleft()
                self._callbacks -= entry.is_callback
                entry.action = None  # which may refer to the entry
                lane.finished = lane.sound = entry.number
                del entry
                lane.wake()


def _conflicts(entry: Entry) -> dict[Any, int]:
    found: dict[Any, int] = {}
    for spans, writing in ((entry.reads, False), (entry.writes, True)):
        for span in spans:
            if (held := span.block.held) is not None:
                for lane, number in held.conflicts(span.start, span.stop, writing).items():
                    found[lane] = max(number, found.get(lane, 0))
    return found


def _clash(one: Entry, other: Entry) -> bool:
    return (
        _overlap(one.writes, other.writes)
        or _overlap(one.writes, other.reads)
        or _overlap(one.reads, other.writes)
    )


def _overlap(these: _Spans, those: _Spans) -> bool:
    if not (these and those):
        return False
    shared = {span.block for span in these}.intersection(span.block for span in those)
    these, those = ([span for span in spans if span.block in shared] for spans in (these, those))
    return any(one.overlaps(other) for one in these for other in those)
