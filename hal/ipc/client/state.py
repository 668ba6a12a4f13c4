r"""A call's states, and every way from one to another. Nothing here waits, or does any I/O.

    NEW --> QUEUED <--> SENT --> STREAMING --> ANSWERED
                          \          |            ^
                           '--> ABANDONED --------'

From any state but the last, a call can also be ENDED without a reply. The tables below are exact.

The driver calls `Calls` under its lock. Ctrl-C can stop a method only where it calls another, and
each is ordered so that what it then leaves is put right by `doubt`, or by doing it again.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Container
from math import inf
from typing import Any

NEW = "new"
#: It waits here, for room on the link or for a link.
QUEUED = "queued"
#: The peer has it. Whether it has begun is known only to whoever tries for its ticket.
SENT = "sent"
#: Its caller has an iterator, to which the parts of its reply go. It can never be sent again.
STREAMING = "streaming"
#: Its caller has gone, but it may be running. It keeps its slot, through which the method can be
#: told so, and its tensors stay lent until the reply.
ABANDONED = "abandoned"
#: No real call: it keeps the place and the slot of one that was recalled, until the peer skips it.
STAND_IN = "stand-in"
ANSWERED = "answered"
ENDED = "ended"

# Each event, as a table from the state before to the state after.
_QUEUE = {NEW: QUEUED}
_SEND = {NEW: SENT, QUEUED: SENT}
_PART = {SENT: STREAMING, STREAMING: STREAMING, ABANDONED: ABANDONED}
_ANSWER = {SENT: ANSWERED, STREAMING: ANSWERED, ABANDONED: ANSWERED, STAND_IN: ENDED}
_RECALL = {SENT: QUEUED, ABANDONED: ENDED}
_RELEASE = {QUEUED: NEW}
_GIVE_UP = {NEW: ENDED, QUEUED: ENDED, SENT: ABANDONED, STREAMING: ABANDONED}
_FAIL = dict.fromkeys((NEW, QUEUED, SENT, STREAMING, ABANDONED, STAND_IN), ENDED)

#: Is every call in flight known to have reached the peer, and no reply to have been lost? If not, a
#: ping is owed, and then awaited. Meanwhile no call is sent, so that they keep their order.
SURE, DOUBTFUL, ASKING = "sure", "doubtful", "asking"

#: Beyond one call for each of the peer's threads and one more, the most that arguments may take.
WINDOW_BYTES = 64 << 20


class Inflow:
    """What has come of a stream."""

    def __init__(self) -> None:
        #: The parts that have not been taken, and then what it ended with.
        self.parts: deque[Any] = deque()
        self.ending: Any = None
        #: How many parts have come, with the empty one that opened it.
        self.count = 1
        #: Each is called when there is something to take.
        self.wakers: list[Callable[[], object]] = []

    def is_dry(self) -> bool:
        return self.ending is None and not self.parts


class Call:
    """It holds its result. So whatever may outlast it refers to it weakly."""

    def __init__(self, kind: int, name: bytes, packed: Any, nbytes: int, references: Any) -> None:
        self.state = NEW
        self.kind, self.name, self.references = kind, name, references
        #: Its arguments, until they are in a slot, and their size.
        self.packed, self.nbytes = packed, nbytes
        #: While it is in flight: its number, which is also its message's, and its slot.
        self.number = 0
        self.slot: Any = None
        #: Whose `Calls` it is among, and whether it must stay there, as a handle's call must.
        self.driver: Any = None
        self.is_pinned = False
        #: Its `call_timeout`, and what has been added to that for a coroutine to wind up in.
        self.timeout, self.grace = inf, 0.0
        #: Since when its caller has been waiting, if that is being timed, or else 0.
        self.since = 0.0
        #: What its caller gets. It is set once: by a reply or its start, a failure, or giving up.
        self.outcome: Any = None
        #: Is given the outcome, unless the caller is looking out for that itself.
        self.notify: Callable[[Any], None] | None = None
        #: Set by the first part of a reply.
        self.inflow: Inflow | None = None

    def __str__(self) -> str:
        if self.name == b"<probe>":
            return "a ping"
        return f"the call to {self.name.decode()!r}" if self.name else "a call"


class Calls:
    """All of one client's calls that are not over."""

    def __init__(self, ahead: int) -> None:
        self.queued: OrderedDict[Call, None] = OrderedDict()
        #: By number, oldest first.
        self.in_flight: dict[int, Call] = {}
        #: Among those: the streams, which take no room in the window; and the pings and stand-ins.
        self.streams: dict[int, Call] = {}
        self._asides: dict[int, Call] = {}
        #: Somebody who cannot read the link is waiting for their outcomes, or their next parts.
        self.watched: dict[Call, None] = {}
        #: They have an outcome to pass on or a loan to end, which the driver does with no lock.
        self.undelivered: dict[Call, None] = {}
        #: How many calls the peer runs at once, and how many more may wait there.
        self.threads = 1
        self.ahead = self._least_ahead = ahead
        self.certainty = SURE
        self._asked = 0
        #: No call in flight has larger arguments.
        self._largest = 0
        #: No call can be overdue before this time.
        self.due = inf

    # Questions

    def is_busy(self) -> bool:
        return bool(self.in_flight or self.queued) or self.certainty is not SURE

    def is_awaited(self, streams_count: bool = False) -> bool:
        """Does any caller still want an outcome?"""
        for call in self.in_flight.values():
            if call.state is SENT or (streams_count and call.state is STREAMING):
                return True
        return bool(self.queued)

    def load(self) -> int:
        """How many wait or run, as far as is known here."""
        return len(self.queued) + len(self.in_flight) - len(self.streams) - len(self._asides)

    def has_room(self) -> bool:
        count = len(self.in_flight) - len(self.streams)
        if self.certainty is not SURE or count >= self.threads + self.ahead:
            return False
        if count <= self.threads or count * self._largest < WINDOW_BYTES:
            return True
        nbytes = 0
        for call in list(self.in_flight.values()):  # it is also asked with no lock, as a hint
            if call.number not in self.streams:
                nbytes += call.nbytes
        return nbytes < WINDOW_BYTES

    def may_send_new(self) -> bool:
        return not self.queued and self.has_room()

    def next_to_send(self) -> Call | None:
        return next(iter(self.queued)) if self.queued and self.has_room() else None

    def missing(self, ping: int, unanswered: Container[int]) -> list[Call]:
        """Given what a ping found: the calls that never arrived, or whose replies were lost."""
        numbered = self.in_flight.items()
        return [call for number, call in numbered if number < ping and number not in unanswered]

    # Events

    def queue(self, call: Call) -> None:
        call.state = _QUEUE[call.state]
        self.queued[call] = None

    def watch(self, call: Call) -> None:
        inflow = call.inflow
        if call.outcome is None or (inflow is not None and inflow.is_dry()):
            self.watched[call] = None

    def send(self, call: Call, number: int, slot: Any) -> None:
        self._largest = max(call.nbytes, self._largest if self.in_flight else 0)
        before = call.state
        call.state = _SEND[before]
        call.number, call.slot, call.packed = number, slot, None
        self.in_flight[number] = call
        if before is QUEUED:
            del self.queued[call]

    def send_aside(self, aside: Call, number: int, slot: Any, is_ping: bool) -> None:
        """A ping or a nudge needs no room, and passes the queue. No caller waits for it."""
        self.send(aside, number, slot)
        aside.state = _GIVE_UP[aside.state]
        self._asides[number] = aside
        if is_ping and self.certainty is DOUBTFUL:
            self.certainty, self._asked = ASKING, number

    def hear_part(self, number: int, part: Any) -> Call | None:
        """Return the call that wants this part of a reply, if any does."""
        call = self.in_flight.get(number)
        if call is None or number in self._asides:
            return None
        inflow = call.inflow
        if inflow is None:
            inflow = Inflow()
            call.state, call.inflow, self.streams[number] = _PART[call.state], inflow, call
            if call.state is STREAMING:
                call.outcome = part
        elif call.state is STREAMING:
            inflow.parts.append(part)
            inflow.count += 1
        if call.state is not STREAMING:
            return None
        call.since = 0.0
        if self.watched and call in self.watched:
            del self.watched[call]
        if call.notify is not None or inflow.wakers:
            self.undelivered[call] = None
        return call

    def answer(self, number: int, outcome: Any) -> Call | None:
        call = self.in_flight.get(number)
        if call is not None:
            self._move_on(call, _ANSWER[call.state], outcome)
        return call

    def recall(self, call: Call, is_reply_due: bool) -> None:
        """Its ticket has been taken back. It goes to the head of the queue, if it is still wanted.

        From there it can be sent again, given up, or taken to another peer.
        """
        state, stand_in = _RECALL[call.state], Call(call.kind, b"", None, call.nbytes, None)
        stand_in.state, stand_in.number, stand_in.slot = STAND_IN, call.number, call.slot
        if state is ENDED and call.references is not None:
            self.undelivered[call] = None
        if is_reply_due:
            self.in_flight[call.number] = self._asides[call.number] = stand_in
        else:
            del self.in_flight[call.number]
        call.state, call.number, call.slot = state, 0, None
        if state is QUEUED:
            self.queued[call] = None
            self.queued.move_to_end(call, last=False)

    def release(self, call: Call) -> None:
        """It is to go to another peer."""
        call.state = _RELEASE[call.state]
        del self.queued[call]
        self.watched.pop(call, None)

    def give_up(self, call: Call, outcome: Any) -> None:
        """Its caller has cancelled it, run out of time, or been interrupted."""
        if call.state in _GIVE_UP:
            self._move_on(call, _GIVE_UP[call.state], outcome)

    def fail(self, call: Call, outcome: Any) -> None:
        """No reply will come."""
        if call.state in _FAIL:
            self._move_on(call, _FAIL[call.state], outcome)

    def doubt(self) -> None:
        """A thread was stopped as it sent or read."""
        self.certainty = DOUBTFUL

    def forget_peer(self) -> None:
        """The link has gone. What is still in flight is for the caller to recall or fail."""
        self.threads, self.ahead, self.certainty = 1, self._least_ahead, SURE

    def _move_on(self, call: Call, state: str, outcome: Any) -> None:
        number, inflow = call.number, call.inflow
        if call.state is QUEUED:
            del self.queued[call]
        elif call.slot is not None and state is not ABANDONED:
            del self.in_flight[number]
            call.slot = None
            if inflow is not None:
                del self.streams[number]
            if self._asides and number in self._asides:
                del self._asides[number]
            if self.certainty is ASKING and number == self._asked:
                self.certainty = SURE
        if inflow is not None and call.state is STREAMING:
            inflow.ending = outcome
        call.state, call.packed = state, None
        if call.outcome is None:
            call.outcome = outcome
        if self.watched and call in self.watched:
            del self.watched[call]
        if call.notify is not None or call.references is not None or inflow is not None:
            self.undelivered[call] = None
