"""Which commands last wrote and used each byte of an allocation."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import TypeAlias

from hal.device.timeline import Marks

#: Bytes with the same past: where they start, their last writer, and their users from then on.
_Run: TypeAlias = tuple[int, Marks, Marks]

_UNUSED: _Run = (0, {}, {})
_start_of = itemgetter(0)
_FEW_STREAMS = 4
_MIN_CREDIT = 32


class History:
    __slots__ = ("_credit", "_runs", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._runs = [_UNUSED]
        #: How many more runs may be visited before a compaction, whose cost they have paid for.
        self._credit = _MIN_CREDIT

    def conflicts(self, start: int, stop: int, writing: bool) -> Marks:
        """The commands that an access to these bytes must come after."""
        if len(self._runs) == 1:
            _, writer, users = self._runs[0]
            return users if writing else writer
        first, last = self._locate(start, stop)
        found: Marks = {}
        for _, writer, users in self._runs[first:last]:
            for timeline, command in (users if writing else writer).items():
                if command > found.get(timeline, 0):
                    found[timeline] = command
        return found

    def note_write(self, start: int, stop: int, mark: Marks) -> None:
        """The write comes after all that it conflicts with, so it stands for those as well."""
        if stop - start == self.nbytes:
            self._runs = [(0, mark, mark)]
        else:
            self._replace(start, stop, *self._locate(start, stop), [(start, mark, mark)])

    def note_read(self, start: int, stop: int, mark: Marks) -> None:
        runs = self._runs
        if stop - start == self.nbytes and len(runs) == 1 and len(runs[0][2]) < _FEW_STREAMS:
            _, writer, users = runs[0]
            runs[0] = 0, writer, users | mark
            return
        first, last = self._locate(start, stop)
        read = [
            (max(at, start), writer, _unfinished(users) | mark)
            for at, writer, users in self._runs[first:last]
        ]
        self._replace(start, stop, first, last, read)

    def unwritten(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The parts of a range that have no writer."""
        first, last = self._locate(start, stop)
        runs = self._runs[first:last]
        for (at, writer, _), end in zip(runs, [*map(_start_of, runs[1:]), stop]):
            if not writer:
                yield max(at, start), end

    def _locate(self, start: int, stop: int) -> tuple[int, int]:
        """The slice of the runs that a range touches."""
        if self._credit < 0:
            self._compact()
        first = bisect_right(self._runs, start, key=_start_of) - 1
        last = bisect_left(self._runs, stop, first, key=_start_of)
        self._credit -= last - first
        return first, last

    def _replace(self, start: int, stop: int, first: int, last: int, new: list[_Run]) -> None:
        runs = self._runs
        if runs[first][0] < start:
            new.insert(0, runs[first])
        if stop < (runs[last][0] if last < len(runs) else self.nbytes):
            _, writer, users = runs[last - 1]
            new.append((stop, writer, users))
        runs[first:last] = new

    def _compact(self) -> None:
        """Forget finished commands, but for writers that failed, and join equal neighbours."""
        runs: list[_Run] = []
        for at, writer, users in self._runs:
            doubtful = {each: command for each, command in writer.items() if command > each.sound}
            run = at, doubtful, _unfinished(users)
            if not runs or run[1:] != runs[-1][1:]:
                runs.append(run)
        self._runs, self._credit = runs, len(runs) + _MIN_CREDIT


def _unfinished(marks: Marks) -> Marks:
    return {timeline: command for timeline, command in marks.items() if command > timeline.finished}
