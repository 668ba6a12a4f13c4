"""Work that is held back on the host until a callback has run.

No backend is asked to wait for the host: on a driver with one queue, that would stop every stream,
and the callback's own transfers too. So each stream with a callback pending has a *lane* here, with
a thread that hands its entries on in order. Entries are numbered in program order, and one waits
only for lower numbers, so they cannot deadlock.
"""

import contextlib
import itertools
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

#: Bytes of an allocation: the allocation, a start and a stop.
_Spans: TypeAlias = Sequence[tuple[Any, int, int]]


@dataclass(slots=True)
class Entry:
    #: Runs on the lane's thread, without the lock, and raises nothing.
    action: Callable[[], None] | None
    reads: _Spans = ()
    writes: _Spans = ()
    #: Another lane, and the last of its entries that must go first.
    after: tuple[Hashable, float] | None = None
    number: float = 0


class _Lane:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque()
        self._read: Counter[object] = Counter()
        self._written: Counter[object] = Counter()

    def append(self, entry: Entry) -> None:
        self._read.update(span[0] for span in entry.reads)
        self._written.update(span[0] for span in entry.writes)
        self.entries.append(entry)

    def remove_first(self) -> None:
        entry = self.entries.popleft()
        for counts, spans in ((self._read, entry.reads), (self._written, entry.writes)):
            for block, _, _ in spans:
                counts[block] -= 1
                if not counts[block]:
                    del counts[block]

    def conflicts(self, number: float, reads: _Spans, writes: _Spans) -> bool:
        if not any(span[0] in self._written for span in (*reads, *writes)) and not any(
            span[0] in self._read for span in writes
        ):
            return False
        for entry in self.entries:
            if entry.number >= number:
                break
            if _overlap(entry.writes, (*reads, *writes)) or _overlap(entry.reads, writes):
                return True
        return False


def _overlap(these: _Spans, those: _Spans) -> bool:
    return any(a[0] is b[0] and a[1] < b[2] and b[1] < a[2] for a in these for b in those)


class Backlog:
    """All but `turn` is called under the lock."""

    def __init__(self, lock: Any) -> None:
        #: Empty nearly always, and then nothing else here is needed.
        self.lanes: dict[Hashable, _Lane] = {}
        self._changed = threading.Condition(lock)
        self._numbers = itertools.count(1)

    def next_number(self) -> int:
        return next(self._numbers)

    def holds(self, key: Hashable, number: float, reads: _Spans = (), writes: _Spans = ()) -> bool:
        """Must work with this number, for this lane, wait for any entry?"""
        own = self.lanes.get(key)
        if own is not None and own.entries and own.entries[0].number < number:
            return True
        others = (lane for lane in self.lanes.values() if lane is not own)
        return bool(reads or writes) and any(o.conflicts(number, reads, writes) for o in others)

    def wait(self, is_over: Callable[[], bool], timeout: float = math.inf) -> bool:
        return self._changed.wait_for(is_over, None if timeout == math.inf else timeout)

    def drain(self) -> None:
        """Wait for the entries that there are now."""
        number = self.next_number()
        self.wait(lambda: not any(self.holds(key, number) for key in self.lanes))

    def add(self, key: Hashable, entry: Entry) -> None:
        entry.number = self.next_number()
        lane = self.lanes.get(key)
        if lane is None:
            lane = _Lane()
            # It cannot begin before the caller lets go of the lock.
            threading.Thread(
                target=self._serve, args=(key, lane), name="hal-callbacks", daemon=True
            ).start()
            self.lanes[key] = lane
        lane.append(entry)

    @contextlib.contextmanager
    def turn(self, key: Hashable, number: float, reads: _Spans, writes: _Spans) -> Iterator[None]:
        """Wait for earlier entries, then hold back all that conflict for the length of a block."""
        lane = _Lane()
        try:
            with self._changed:
                entry = Entry(None, reads, writes, number=min(number, self.next_number()))
                lane.append(entry)
                self.lanes[lane] = lane
                self.wait(lambda: not self.holds(key, entry.number, reads, writes))
                entry.number = 0
            yield
        finally:
            with self._changed:
                self.lanes.pop(lane, None)
                self._changed.notify_all()

    def _serve(self, key: Hashable, lane: _Lane) -> None:
        def is_due() -> bool:
            entry = lane.entries[0]
            if entry.after is not None and self.holds(entry.after[0], entry.after[1] + 1):
                return False
            return not self.holds(key, entry.number, entry.reads, entry.writes)

        while True:
            with self._changed:
                if not lane.entries:
                    if self.lanes.get(key) is lane:
                        del self.lanes[key]
                    self._changed.notify_all()
                    return
                self.wait(is_due)
            if action := lane.entries[0].action:
                action()
            del action
            with self._changed:
                lane.remove_first()
                self._changed.notify_all()
