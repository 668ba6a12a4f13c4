"""When a stream's commands ran, by the device's own clock, placed on the host's."""

from collections import deque
from time import monotonic_ns
from typing import Any, NamedTuple

from hal.plugin import HookSpecs
from hal.tracing.tracks import Details, Track


class Run(NamedTuple):
    #: Its place among the stream's commands, and when the host queued it.
    number: int
    queued: int
    name: str
    details: Details
    #: The backend's stamps from before it and after it.
    start: Any
    stop: Any


class Runs:
    """One stream's. The two clocks are matched by what is certain.

    No command begins before it is queued, or ends after the host has seen it end.
    """

    def __init__(self, hooks: HookSpecs, track: Track) -> None:
        self._hooks, self._track = hooks, track
        self.pending: deque[Run] = deque()
        #: The last stamp that has been placed, and its time on the host.
        self._anchor: tuple[Any, int] | None = None

    def draw(self, count: int, has_just_ended: bool) -> None:
        """So many commands have ended. If the host was waiting for the last, it did so just now."""
        now, runs = monotonic_ns(), []
        while self.pending and self.pending[0].number <= count:
            runs.append(self.pending.popleft())
        if not runs:
            return
        origin, earliest = self._anchor or (runs[0].start, 0)
        spans = [
            (self._between(origin, run.start), self._between(origin, run.stop)) for run in runs
        ]
        least = max(run.queued - start for run, (start, _) in zip(runs, spans))
        most = now - spans[-1][1]
        shift = most if has_just_ended else min(max(earliest, least), most)
        for run, (start, stop) in zip(runs, spans):
            begin = max(start + shift, earliest)  # the slices of a track may not overlap
            earliest = begin + max(stop - start, 0)
            self._track.whole(run.name, begin, earliest, run.details)
        self._anchor = runs[-1].stop, earliest

    def _between(self, earlier: Any, later: Any) -> int:
        return round(self._hooks.hal_elapsed(earlier, later) * 1e9)
