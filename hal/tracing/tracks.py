"""One process's tracks, and their slices as events of the Chrome trace format."""

import itertools
import json
import os
import sys
import threading
from collections.abc import Callable, Generator, Hashable
from time import monotonic_ns  # which is one clock for every process
from typing import Any, Generic, TypeAlias, TypeVar

from hal.ipc.server import child

Details: TypeAlias = dict[str, Any]
#: The body of a hook wrapper. The hook runs at its `yield`.
Around: TypeAlias = Generator[None, Any, Any]

_Key = TypeVar("_Key")
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


class Track:
    """A row of the timeline. The format knows only threads, so each row poses as one."""

    def __init__(self, write: Callable[[str], None], number: int, name: str) -> None:
        self.name = name
        self._write, self._place = write, f'"pid":{os.getpid()},"tid":{number}'
        self.describe("thread_name", name)

    def describe(self, key: str, name: str) -> None:
        self._event("M", 0, key, {"name": name})

    def begin(self, name: str, details: Details, fields: str = "") -> None:
        """Written apart from its end, so that a crash or a hang shows where it came."""
        self._event("B", monotonic_ns(), name, details, fields)

    def end(self, name: str, details: Details, time: int | None = None) -> None:
        self._event("E", time or monotonic_ns(), name, details)

    def whole(self, name: str, start: int, stop: int, details: Details, fields: str = "") -> None:
        self._event("X", start, name, details, f'"dur":{(stop - start) / 1000:.3f},{fields}')

    def moment(self, name: str, arrow: str) -> None:
        """A viewer draws an arrow from a slice's end to a slice's start, so one needs its own."""
        self.whole(name, now := monotonic_ns(), now + 1, {}, arrow)

    def around(self, name: str, details: Details) -> Around:
        outcome: Details = {}
        self.begin(name, details)
        try:
            return (yield)
        except BaseException as error:
            outcome = failure(error)
            raise
        finally:
            self.end(name, outcome)

    def _event(self, phase: str, time: int, name: str, details: Details, fields: str = "") -> None:
        self._write(
            f'{{"ph":"{phase}","name":{_encode(name)},"cat":"hal",{self._place},'
            f'"ts":{time / 1000:.3f},{fields}"args":{_encode(details) if details else "{}"}}}'
        )


class ThreadTrack(Track):
    """A real thread's. The core waits in short tries, of which this makes one slice."""

    #: What an open wait is for, its name, and when its last try ended, unless one is under way.
    _wait: tuple[Hashable, str, int | None] | None = None

    def around(self, name: str, details: Details) -> Around:
        self.end_idle_wait()
        return super().around(name, details)

    def is_waiting_for(self, key: Hashable) -> bool:
        return self._wait is not None and self._wait[0] == key

    def attempt(self, key: Hashable, name: str, is_last: bool = False) -> Around:
        """Run one try. The wait is over once the hook returns anything but None or False."""
        if not self.is_waiting_for(key):
            self.end_idle_wait()
            if self._wait is not None:  # this is a finalizer or a signal handler, inside a try
                return (yield)
            self.begin(name, {})
        self._wait = key, name, None
        try:
            result = yield
        except BaseException as error:
            self._end_wait(name, failure(error))
            raise
        if result is not None and result is not False:
            self._end_wait(name, {})
        elif is_last:
            self._end_wait(name, {"outcome": "timed out"})
        else:
            self._wait = key, name, monotonic_ns()
        return result

    def end_idle_wait(self) -> None:
        """No hook says that a wait has been given up. That shows when the thread does more."""
        if (wait := self._wait) is not None and wait[2] is not None:
            self._end_wait(wait[1], {"outcome": "given up"}, wait[2])

    def _end_wait(self, name: str, outcome: Details, time: int | None = None) -> None:
        self._wait = None
        self.end(name, outcome, time)


class Tracks:
    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        # Above every real thread's number, and apart from other processes' tracks.
        self._numbers = itertools.count((1 << 30) + (int.from_bytes(os.urandom(4)) >> 3))
        self._local = threading.local()
        self.name_process()

    def name_process(self) -> None:
        program = os.path.basename(sys.argv[0]) if sys.argv else ""
        name = child.title or ("python" if program in ("", "-", "-c") else program)
        self.thread().describe("process_name", name)

    def new(self, name: str) -> Track:
        return Track(self._write, next(self._numbers), name)

    def thread(self) -> ThreadTrack:
        track: ThreadTrack | None = getattr(self._local, "track", None)
        if track is None:
            name = threading.current_thread().name
            track = self._local.track = ThreadTrack(self._write, threading.get_native_id(), name)
        return track


class Lanes(Generic[_Key]):
    """Tracks for slices that may overlap, which those of one track may not."""

    def __init__(self, tracks: Tracks, title: str) -> None:
        self._tracks, self._title = tracks, title
        self._lanes: dict[int, Track] = {}
        #: By lane, its open slice. A claim is one step, so needs no lock and is safe from Ctrl-C.
        self._open: dict[int, tuple[_Key, str]] = {}

    def begin(self, key: _Key, name: str, details: Details, fields: str = "") -> Track:
        claim = key, name
        lane = next(n for n in itertools.count(1) if self._open.setdefault(n, claim) is claim)
        (track := self._track(lane)).begin(name, details, fields)
        return track

    def end(self, which: Callable[[_Key], bool], details: Details, arrow: str = "") -> None:
        """End the slices whose keys match. `arrow` leads to a reply."""
        found = [(lane, claim[1]) for lane, claim in self._open.copy().items() if which(claim[0])]
        for lane, name in found:
            if arrow:
                self._track(lane).moment("reply", arrow)
            self._track(lane).end(name, details)
            self._open.pop(lane, None)

    def _track(self, lane: int) -> Track:
        if lane not in self._lanes:
            self._lanes[lane] = self._tracks.new(f"{self._title} {lane}")
        return self._lanes[lane]


def failure(error: BaseException) -> Details:
    return {"outcome": type(error).__name__}
