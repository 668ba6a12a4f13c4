"""One serving process's part of a board: its load, what it is running, and what it has done.

Each client writes how many of its calls the process has, at its own seat. The process writes the
rest, and its supervisor tidies up once it has died. A reader may see a change that is half made.
"""

from math import log2
from time import monotonic

from hal._native import Lock, Words
from hal.ipc.wire.dials import (
    BUCKET_COUNT,
    BUCKET_OF_A_SECOND,
    BUCKETS,
    BUCKETS_PER_DOUBLING,
    CALLS,
    CLOCK_COUNT,
    CLOCK_WORDS,
    CLOCKS,
    ERRORS,
    FINISHED,
    LEAST,
    LOADS,
    MOST,
    NAME_WORDS,
    OTHER,
    ROW_COUNT,
    ROW_WORDS,
    ROWS,
    ROWS_USED,
    RUNNING,
    STREAMS,
    TICKING,
)

#: However many coroutines are waiting, a method that may have to be killed finds a clock.
_SPARE_CLOCKS = 64


class Gauge:
    def __init__(self, words: Words, base: int, seats_used_at: int, seats: int, seat: int) -> None:
        """`seat` is -1 in a process that has none."""
        self.words, self.base = words, base
        self._seats_used_at, self._seat = seats_used_at, seat
        self.beats = LOADS + seats
        #: In the serving process.
        self._rows: dict[bytes, int] = {}
        self._free_clocks = list(range(CLOCK_COUNT - 1, -1, -1))
        #: For the rare changes that take several steps: a new row, and a new least or most.
        self._lock = Lock()

    def get(self, word: int) -> float:
        return self.words.get(self.base + word)

    def put(self, word: int, value: float) -> None:
        self.words.put(self.base + word, value)

    def add(self, word: int, amount: float) -> None:
        self.words.add(self.base + word, amount)

    def text(self, word: int, size: int) -> bytes:
        start = 8 * (self.base + word)
        return self.words.view[start : start + 8 * size].tobytes().partition(b"\0")[0]

    def put_text(self, word: int, size: int, text: bytes) -> None:
        start = 8 * (self.base + word)
        self.words.view.data[start : start + 8 * size] = text.ljust(8 * size, b"\0")

    # For a client

    def publish(self, count: int) -> None:
        if self._seat >= 0:
            self.put(LOADS + self._seat, count)
            if self.words.get(self._seats_used_at) <= self._seat:
                self.words.put(self._seats_used_at, self._seat + 1)

    def beat(self) -> None:
        if self._seat > 0:
            self.put(self.beats + self._seat, monotonic())

    def claimed(self) -> float:
        """How many calls all its clients have made of it, that have no reply yet."""
        start = self.base + LOADS
        return self.words.total(start, start + int(self.words.get(self._seats_used_at)))

    def load(self) -> float:
        # A call may still be running when its client has gone.
        return max(self.claimed(), self.get(RUNNING)) + self.get(STREAMS)

    def waiting(self, threads: float) -> float:
        """A call for which a thread is free does not count, though it has yet to be read."""
        return max(self.claimed() - max(self.get(RUNNING), threads), 0.0)

    # For the serving process

    def row_of(self, name: bytes) -> int:
        row = self._rows.get(name)
        if row is not None:
            return row
        with self._lock:
            return self._find_row(name)

    def _find_row(self, name: bytes) -> int:
        """An earlier process may have made it."""
        used = max(int(self.get(ROWS_USED)), 1)
        for row in range(1, used):
            if self.text(ROWS + row * ROW_WORDS, NAME_WORDS) == name:
                self._rows[name] = row
                return row
        if used >= ROW_COUNT or len(name) > 8 * NAME_WORDS:
            return OTHER
        self.put(ROWS_USED, used + 1)
        self.put_text(ROWS + used * ROW_WORDS, NAME_WORDS, name)
        self._rows[name] = used
        return used

    def start_clock(self, row: int, since: float, is_gentle: bool) -> int:
        """Return the clock, or -1 if there is none to spare."""
        if len(self._free_clocks) <= (_SPARE_CLOCKS if is_gentle else 0):
            return -1
        try:
            clock = self._free_clocks.pop()
        except IndexError:  # another thread has taken the last
            return -1
        at = CLOCKS + clock * CLOCK_WORDS
        self.put(at + 1, row)
        self.put(at + 2, is_gentle)
        self.put(at, since)
        self.add(TICKING, 1)
        return clock

    def stop_clock(self, clock: int) -> None:
        if clock >= 0:
            self.put(CLOCKS + clock * CLOCK_WORDS, 0)
            self.add(TICKING, -1)
            self._free_clocks.append(clock)

    def count(self, row: int, seconds: float, is_error: bool) -> None:
        at = ROWS + row * ROW_WORDS
        if not 0 < self.get(at + LEAST) <= seconds <= self.get(at + MOST):
            self._stretch(at, seconds)
        doublings = log2(max(seconds, 1e-9))
        bucket = int(doublings * BUCKETS_PER_DOUBLING + BUCKET_OF_A_SECOND)
        self.add(at + BUCKETS + min(max(bucket, 0), BUCKET_COUNT - 1), 1)
        self.add(at + CALLS, 1)
        if is_error:
            self.add(at + ERRORS, 1)
        self.add(FINISHED, 1)

    def _stretch(self, at: int, seconds: float) -> None:
        with self._lock:
            if seconds < self.get(at + LEAST) or self.get(at + LEAST) == 0:
                self.put(at + LEAST, seconds)
            if seconds > self.get(at + MOST):
                self.put(at + MOST, seconds)
