"""Generators, whose items go to the caller as the parts of one reply.

Two things hold a stream back. Its reader must have taken all but its latest items, which it says in
the call's notes. And the link has room for only so many unread parts, of all its streams together.
A nudge has the session look at both again. The client sends one when a stream opens or ends, and
whenever a part asks for one.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from hal.ipc.server.replies import Job, Replier
from hal.ipc.wire.signals import COUNT_MASK, NUDGE_IF_READ, NUDGE_IF_TAKEN, PART, RESULT
from hal.tree.messages import frozen

#: A stream marks an item after so many, or so many bytes, and runs up to two marks ahead.
_ITEMS_PER_MARK = 8
MOST_BYTES_PER_MARK = 32 << 20
#: How long a generator with quick items runs before other work has a turn.
_BURST_SECONDS = 100e-6
_TAGS = [bytes([tag]) for tag in range(256)]


class Stream:
    """One thread or task at a time works on it. `wake` has that go on, once it has paused."""

    def __init__(self, outlet: "Outlet", job: Job, wake: Callable[["Stream"], object]) -> None:
        self._outlet, self.job, self.wake = outlet, job, wake
        #: A generator that is not asynchronous.
        self.source: Any = None
        #: Is its next message waiting for room? Is that message its last?
        self.is_paused = self.is_held = self.is_over = False
        #: For each mark that has not been taken, the count of parts up to it.
        self._marks: deque[int] = deque()
        self._most_marks, self._items, self._nbytes = 2, 0, 0

    def run(self) -> None:
        """Step `source` for a moment."""
        now = monotonic()
        end = now + _BURST_SECONDS
        while not (self.is_over or self.pause()):
            if now > end and not self.must_stop():
                self.wake(self)
                return
            self.job.resume(now, False)
            has_ended = self._step()
            now = self.rest()
            if has_ended:
                self.end()

    def _step(self) -> bool:
        job = self.job
        try:
            if not self.must_stop():
                job.is_own = False
                self.offer(next(self.source))
                return False
            self.stop()
        except StopIteration as stop:
            self._take_last(stop.value)
        except BaseException as error:
            job.fail(error)
        try:
            job.is_own = False
            self.source.close()
        except BaseException as error:
            job.fail(error)
        self.source = None
        return True

    def _take_last(self, value: Any) -> None:
        try:
            self.job.take(value)
        except Exception as error:
            self.job.fail(error)

    def must_stop(self) -> bool:
        return self.job.kind != RESULT or self.job.is_dropped()

    def stop(self) -> None:
        if self.job.kind == RESULT:
            self.job.take(None)

    def offer(self, item: Any) -> None:
        self.job.take(item)
        self._outlet.post(self)

    def rest(self) -> float:
        self.job.envelope.note_start(0)
        return self.job.rest()

    def end(self) -> None:
        """Once its job has its reply."""
        self.job.let_go()
        self.is_over = True
        self._outlet.post(self)

    def pause(self) -> bool:
        """Say whether it must wait for `wake`."""
        with self.job.replier.lock:
            self.is_paused = not self.may_go()
            return self.is_paused

    def may_go(self) -> bool:
        if self.is_held:
            return self._outlet.drop_item(self)
        marks, envelope = self._marks, self.job.envelope
        while len(marks) >= self._most_marks:
            if (envelope.taken - marks[0]) & 255 >= 128:
                return self.must_stop()
            marks.popleft()
        return True

    def note_item(self, nbytes: int) -> int:
        """Return the flag that its part needs."""
        self._items += 1
        self._nbytes += nbytes
        mark_bytes = self._outlet.mark_bytes
        if self._items < _ITEMS_PER_MARK and self._nbytes < mark_bytes:
            return 0
        self._marks.append(self.job.parts + 1)
        self._most_marks = 1 if nbytes >= 2 * mark_bytes else 2
        self._items = self._nbytes = 0
        return NUDGE_IF_TAKEN


class Outlet:
    """The streams of one link."""

    def __init__(self, replier: Replier, most_unread: int, mark_bytes: int) -> None:
        self._replier, self.mark_bytes = replier, mark_bytes
        self.streams: dict[Stream, None] = {}
        self._held: deque[Stream] = deque()
        #: The sequence numbers of their messages, until the client says that it has read them.
        self._unread: deque[int] = deque()
        self._most_unread, self._unmarked = most_unread, 0

    def open(self, stream: Stream) -> None:
        job = stream.job
        job.take(None)
        with self._replier.lock:
            self._send_part(job, 0)
            job.turn_stream()
            job.defer()
            self.streams[stream] = None

    def post(self, stream: Stream) -> None:
        """Send the message that its job has, now or when there is room."""
        job = stream.job
        with self._replier.lock:
            if not self._held and self._has_room():
                self._send(stream)
                return
            if job.packed is not None:  # whose arrays another call may change meanwhile
                references, job.packed = job.packed.references, frozen(job.packed)
                job.packed.references = references
            stream.is_held = True
            self._held.append(stream)

    def drop_item(self, stream: Stream) -> bool:
        """Say whether the item that it holds is no longer wanted."""
        if stream.is_over or not stream.job.is_dropped():
            return False
        self._held.remove(stream)
        stream.is_held = False
        return True

    def look(self, closes_here: bool) -> None:
        """With `closes_here`, a generator that is not wanted ends before the next call begins."""
        woken: list[Stream] = []
        unwanted: list[Stream] = []
        with self._replier.lock:
            self._send_held()
            self._sort(closes_here, woken, unwanted)
        for stream in woken:
            stream.wake(stream)
        for stream in unwanted:
            stream.run()

    def _sort(self, closes_here: bool, woken: list[Stream], unwanted: list[Stream]) -> None:
        for stream in self.streams:
            if closes_here and stream.source is not None and stream.job.is_dropped():
                unwanted.append(stream)
            elif stream.is_paused and not stream.is_over and stream.may_go():
                stream.is_paused = False
                woken.append(stream)

    def _send_held(self) -> None:
        while self._held and self._has_room():
            stream = self._held.popleft()
            stream.is_held = False
            self._send(stream)

    def _has_room(self) -> bool:
        unread, seen = self._unread, self._replier.link.peer_seen
        while len(unread) >= self._most_unread:
            if unread[0] > seen:
                return self._replier.is_closed
            unread.popleft()
        return True

    def _send(self, stream: Stream) -> None:
        job = stream.job
        if stream.is_over:
            del self.streams[stream]
            job.tag = _TAGS[job.parts & COUNT_MASK]
            job.reply_if_heard()
        else:
            assert job.packed is not None
            flags = stream.note_item(job.packed.nbytes)
            self._unmarked += 1
            if 2 * self._unmarked >= self._most_unread:
                flags, self._unmarked = flags | NUDGE_IF_READ, 0
            try:
                self._send_part(job, flags)
            except Exception as error:
                job.fail(error)  # for which the stream stops
        self._unread.append(self._replier.link.sequence)

    def _send_part(self, job: Job, flags: int) -> None:
        link, packed = self._replier.link, job.packed
        assert packed is not None
        slot = link.write(packed, packed.references, ())
        link.send(PART, job.request.number, _TAGS[job.parts & COUNT_MASK | flags], slot)
        job.parts += 1
        job.packed = None
