r"""A call's states, and every way from one to another. Nothing here waits, or does any I/O.

    NEW --> QUEUED <--> SENT --> STREAMING --> ANSWERED
                          \          |            ^
                           '--> ABANDONED --------'

From any state but the last, a call can also be ENDED without a reply. The tables below are exact.

The driver calls `Calls` under its lock. Ctrl-C can stop a method only where it calls another, and
each is ordered so that what it then leaves is put right by `doubt`, or by doing it again.
"""

from collections import OrderedDict
from collections.abc import Callable, Container
from math import inf
from typing import Any

NEW = "new"
#: It waits here, for room on the link or for a link.
QUEUED = "queued"
#: The peer has it. Whether it has begun is known only to whoever tries for its ticket.
SENT = "sent"
#: A part of its reply has come, so it has begun, and can never be sent again.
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
_GIVE_UP = {NEW: ENDED, QUEUED: ENDED, SENT: ABANDONED, STREAMING: ABANDONED}
_FAIL = dict.fromkeys((NEW, QUEUED, SENT, STREAMING, ABANDONED, STAND_IN), ENDED)

#: Is every call in flight known to have reached the peer, and no reply to have been lost? If not, a
#: ping is owed, and then awaited. Meanwhile no call is sent, so that they keep their order.
SURE, DOUBTFUL, ASKING = "sure", "doubtful", "asking"

#: Beyond one call for each of the peer's threads and one more, the most that arguments may take.
WINDOW_BYTES = 64 << 20


class Call:
    def __init__(self, kind: int, name: bytes, packed: Any, nbytes: int, references: Any) -> None:
        self.state = NEW
        self.kind, self.name, self.references = kind, name, references
        #: Its arguments, until they are in a slot, and their size.
        self.packed, self.nbytes = packed, nbytes
        #: While it is in flight: its number, which is also its message's, and its slot.
        self.number = 0
        self.slot: Any = None
        #: For a named server's client, when it is overdue.
        self.deadline = inf
        #: What its caller gets. It is set once: by the reply, a failure, or giving up.
        self.outcome: Any = None
        #: Is given the outcome, unless the caller is looking out for that itself.
        self.notify: Callable[[Any], None] | None = None

    def __str__(self) -> str:
        return f"the call to {self.name.decode()!r}" if self.name else "a call"


class Calls:
    """All of one client's calls that are not over."""

    def __init__(self, ahead: int) -> None:
        self.queued: OrderedDict[Call, None] = OrderedDict()
        #: By number, oldest first.
        self.in_flight: dict[int, Call] = {}
        #: They have no outcome yet, and somebody who cannot read the link is waiting for it.
        self.watched: dict[Call, None] = {}
        #: They have an outcome to pass on or a loan to end, which the driver does with no lock.
        self.undelivered: dict[Call, None] = {}
        #: How many calls the peer runs at once, and how many more may wait there.
        self.threads, self._ahead = 1, ahead
        self.certainty = SURE
        self._asked = 0
        #: No call in flight has larger arguments.
        self._largest = 0

    # Questions

    def is_busy(self) -> bool:
        return bool(self.in_flight or self.queued) or self.certainty is not SURE

    def is_awaited(self) -> bool:
        """Does any caller still want an outcome?"""
        for call in self.in_flight.values():
            if call.state is SENT or call.state is STREAMING:
                return True
        return bool(self.queued)

    def has_room(self) -> bool:
        count = len(self.in_flight)
        if self.certainty is not SURE or count >= self.threads + self._ahead:
            return False
        if count <= self.threads or count * self._largest < WINDOW_BYTES:
            return True
        nbytes = 0
        for call in self.in_flight.values():
            nbytes += call.nbytes
        return nbytes < WINDOW_BYTES

    def may_send_new(self) -> bool:
        return not self.queued and self.has_room()

    def next_to_send(self) -> Call | None:
        return next(iter(self.queued)) if self.queued and self.has_room() else None

    def overdue(self, now: float) -> tuple[list[Call], float]:
        """Return the calls that are past their deadlines, and the next deadline."""
        late, soonest = [], inf
        for call in self.in_flight.values():
            if call.outcome is None and call.deadline <= now:
                late.append(call)
            elif call.outcome is None:
                soonest = min(soonest, call.deadline)
        for call in self.queued:  # which are in the order of their deadlines, or very nearly
            if call.deadline > now:
                return late, min(soonest, call.deadline)
            late.append(call)
        return late, soonest

    def missing(self, ping: int, unanswered: Container[int]) -> list[Call]:
        """Given what a ping found: the calls that never arrived, or whose replies were lost."""
        numbered = self.in_flight.items()
        return [call for number, call in numbered if number < ping and number not in unanswered]

    # Events

    def queue(self, call: Call) -> None:
        call.state = _QUEUE[call.state]
        self.queued[call] = None

    def watch(self, call: Call) -> None:
        if call.outcome is None:
            self.watched[call] = None

    def send(self, call: Call, number: int, slot: Any) -> None:
        self._largest = max(call.nbytes, self._largest if self.in_flight else 0)
        before = call.state
        call.state = _SEND[before]
        call.number, call.slot, call.packed = number, slot, None
        self.in_flight[number] = call
        if before is QUEUED:
            del self.queued[call]

    def send_ping(self, ping: Call, number: int, slot: Any) -> None:
        """It needs no room, and passes the queue. Nobody waits for it but `missing`."""
        self.send(ping, number, slot)
        ping.state = _GIVE_UP[ping.state]
        if self.certainty is DOUBTFUL:
            self.certainty, self._asked = ASKING, number

    def hear_part(self, number: int) -> Call | None:
        """Return the call that wants this part of a reply, if any does."""
        call = self.in_flight.get(number)
        if call is None or call.state is STAND_IN:
            return None
        call.state = _PART[call.state]
        return call if call.state is STREAMING else None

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
            self.in_flight[call.number] = stand_in
        else:
            del self.in_flight[call.number]
        call.state, call.number, call.slot = state, 0, None
        if state is QUEUED:
            self.queued[call] = None
            self.queued.move_to_end(call, last=False)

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
        self.threads, self.certainty = 1, SURE

    def _move_on(self, call: Call, state: str, outcome: Any) -> None:
        if call.state is QUEUED:
            del self.queued[call]
        elif call.slot is not None and state is not ABANDONED:
            del self.in_flight[call.number]
            call.slot = None
            if self.certainty is ASKING and call.number == self._asked:
                self.certainty = SURE
        call.state, call.packed = state, None
        if call.outcome is None:
            call.outcome = outcome
            if self.watched and call in self.watched:
                del self.watched[call]
        if call.notify is not None or call.references is not None:
            self.undelivered[call] = None
