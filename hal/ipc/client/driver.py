"""The caller's side of one link: it sends the calls, reads the replies, and tells `state` of each.

One thread at a time has the *turn* to read, and deals with whatever comes. A caller that waits
takes the turn if it is free, so that the usual call involves no other thread. Otherwise it sleeps
until it is given its outcome. The supervisor takes the turn when no caller does.
"""

from collections.abc import Callable, Container
from math import inf
from queue import SimpleQueue
from threading import get_ident, main_thread
from time import monotonic
from typing import Any

from hal._futures import Completer
from hal._threads import new_mailbox
from hal.errors import ClosedError, CorruptDataError, HalError
from hal.ipc.client.futures import CANCELLED
from hal.ipc.client.state import (
    ABANDONED,
    ANSWERED,
    DOUBTFUL,
    ENDED,
    SENT,
    STAND_IN,
    STREAMING,
    SURE,
    Call,
    Calls,
    Inflow,
)
from hal.ipc.wire.board import Board
from hal.ipc.wire.dials import FINISHED, HAS_FAILED, IS_ENDING, IS_READY, TICKING
from hal.ipc.wire.link import Link, Received, failed
from hal.ipc.wire.signals import (
    CALLS_AHEAD,
    COUNT_MASK,
    FAILED,
    MOST_CALLS,
    MOST_PARTS,
    NUDGE,
    NUDGE_IF_READ,
    PING,
    PONG,
    WELCOME,
)
from hal.tree.messages import frozen, pack

#: How often a thread that has the turn looks whether it should give it up. With replicas, a call
#: may be moved from under it.
SLICE_SECONDS, _REPLICA_SLICE_SECONDS = 0.05, 0.01
#: What counts against a replica, as so many calls: being stuck, starting, and failing to.
LAGGING, UNREADY, _FAILING = 1e6, 1e9, 1e12
#: The calls of further streams give up their slots' numbers, of which a link has only so many.
_MOST_STREAMS_WITH_SLOTS = 8
_NOTHING = frozen(pack((), "ping"))


class Driver:
    def __init__(self, lock: Any, board: Board, index: int) -> None:
        #: Guards `calls`, the turn, and sending, for all of an endpoint's drivers. Never taken
        #: twice by one thread, but it knows its owner.
        self.lock = lock
        self.board, self.gauge, self._badge = board, board.gauges[index], board.badge
        self.slice = _REPLICA_SLICE_SECONDS if len(board.gauges) > 1 else SLICE_SECONDS
        self._is_limited = board.terms.max_queued != inf
        self.calls = Calls(CALLS_AHEAD)
        self.completer = Completer()
        self.link: Link | None = None
        #: The memory that the peer has open.
        self.known: Container[int] = ()
        #: The thread that has the turn, or 0.
        self.reader = 0
        #: When the peer last showed life, if any call is being timed.
        self.heard_at = 0.0
        #: The peer's count of finished calls, when it was last found to be holding others up.
        self.lagged_at = -1.0
        #: Makes the error for new calls, once none are taken.
        self.refusal: Callable[[], HalError] | None = None
        #: What ended the link, for the supervisor to act on.
        self.fault: HalError | None = None
        #: Tells the supervisor to look again. Safe to use in a finalizer, unlike a lock.
        self.wake: SimpleQueue[None] = new_mailbox()
        #: Will the supervisor look again only if it is told to? Must it have the next turn?
        self.is_asleep = self.insists = False
        #: Is it waiting for the turn? The end of that tells it, and it looks after each slice too.
        self.is_next = False
        #: Since it last looked, has a caller done something after which it may take the turn?
        self.is_lively = False
        #: Is this a forked child's copy, whose slots are still the parent's?
        self.is_inherited = False
        #: One nudge at a time is in flight, or a stuck peer's channel would fill with them.
        self._nudge: Call | None = None
        self._owes_nudge = False

    # Sending, under the lock

    def cost(self) -> float:
        """How many calls a new one would find ahead of it."""
        gauge = self.gauge
        if self.refusal is not None:
            return inf
        if not gauge.get(IS_READY):
            return (_FAILING if gauge.get(HAS_FAILED) else UNREADY) + self.calls.load()
        is_lagging = self.lagged_at == gauge.get(FINISHED) and (
            gauge.get(TICKING) > 0 or len(self.calls.in_flight) > len(self.calls.streams)
        )
        return gauge.load() + (LAGGING if is_lagging else 0)

    def enter(self, call: Call, is_exempt: bool) -> bool:
        """Send or queue a new call, and say whether `max_queued` let it in."""
        if self.refusal is not None:
            raise self.refusal()
        call.driver = self
        # Before looking, so that two clients cannot both take the last place.
        self.gauge.publish(self.calls.load() + 1)
        if self._is_limited and not is_exempt and self._is_overfull():
            self.publish()
            return False
        if call.since != 0:
            self.expect(call)
        if self._badge != 0:
            self.gauge.beat()
            if self.gauge.get(IS_ENDING) and self.needs_rousing():
                self.rouse()  # to find the next server
        if self.link is not None and self.calls.may_send_new():
            self._send(self.link, call)
        else:
            if call.notify is not None:  # its caller may now change the arrays
                call.packed = frozen(call.packed)
            self.calls.queue(call)
        return True

    def expect(self, call: Call) -> None:
        limit = min(call.timeout, self.board.terms.call_timeout)
        self.calls.due = min(self.calls.due, call.since + limit)

    def publish(self) -> None:
        self.gauge.publish(self.calls.load())

    def _is_overfull(self) -> bool:
        return self.gauge.waiting(self.board.terms.threads) > 0 and self.board.is_overfull()

    def _send(self, link: Link, call: Call) -> None:
        slot = link.write(call.packed, call.references, self.calls.in_flight)
        slot.envelope.note_badge(self._badge)
        try:
            if call.kind >= PING:
                self.calls.send_aside(call, slot.sequence, slot, call.kind == PING)
            else:
                self.calls.send(call, slot.sequence, slot)
            link.send(call.kind, slot.sequence, call.name, slot)
        except ClosedError:
            pass  # whoever reads the link will find the same
        except BaseException:
            if call.kind != PING:
                self.calls.doubt()
            raise

    def send_aside(self, kind: int) -> bool:
        """Say whether it could be sent."""
        link, aside = self.link, Call(kind, b"", _NOTHING, 0, None)
        assert link is not None
        if kind == NUDGE:
            self._nudge = aside
        try:
            self._send(link, aside)
        except Exception as error:  # for want of memory, say
            self.calls.fail(aside, failed(error))
            if kind == PING:  # the calls had better go on
                self.calls.certainty = SURE
            elif _may_be_a_handlers(error):
                raise
        return aside.state is ABANDONED

    def nudge(self) -> None:
        """Have the peer look at its calls' notes, now or once it has answered the last nudge."""
        self._owes_nudge = True
        if self.link is not None and (self._nudge is None or self._nudge.slot is None):
            self._owes_nudge = bool(self.calls.in_flight) and not self.send_aside(NUDGE)

    def withdraw(self, call: Call) -> bool:
        if call.state is not SENT or not call.slot.envelope.take_ticket():
            return False
        is_gathered = call.slot.envelope.is_gentle
        self.calls.recall(call, True)
        if is_gathered:  # or it would keep its place in the window until its batch ran
            self.nudge()
        return True

    def give_up(self, call: Call, outcome: Received) -> None:
        """It never runs or, if it has begun, is told."""
        self.withdraw(call)
        if call.slot is not None:
            call.slot.envelope.note_giving_up()
        self.calls.give_up(call, outcome)
        self.publish()
        if call.inflow is not None and call.slot is not None:
            self.nudge()

    def recall_unstarted(self, calls: list[Call]) -> list[Call]:
        """For calls to which no reply will come. Return those that had begun."""
        begun = []
        for call in reversed(calls):
            if call.state is STAND_IN or call.kind >= PING:
                self.calls.fail(call, CANCELLED)
            elif call.inflow is not None or not call.slot.envelope.take_ticket():
                begun.append(call)
            else:
                try:
                    call.packed = call.slot.copy_out(call.nbytes)
                    self.calls.recall(call, False)
                except MemoryError as error:
                    self.calls.fail(call, failed(error))
        return begun[::-1]

    # The turn

    def is_reentered(self) -> bool:
        """Is this a signal handler or finalizer, with the driver held by what it interrupted?"""
        return (self.reader != 0 and self.reader == get_ident()) or self.lock._is_owned()

    def read_for(self, call: Call | None, seconds: float) -> None:
        """Take the turn if it is free, until the call has its outcome or its next part.

        With no call, it reads what has come already.
        """
        thread = get_ident()
        if self.reader != 0:
            return
        try:
            with self.lock:
                if self.reader != 0 or not self.callers_may_read():
                    return
                self.reader = thread
            if call is None:
                self.read_all()
            else:
                self._read_until(call, seconds)
                if self.calls.watched:  # which saves waking the supervisor for each
                    self.read_all()
            self._end_turn()
        except BaseException:
            with self.lock:
                if self.reader == thread:  # a reply may have been read and lost
                    assert self.link is not None
                    self.link.start_afresh()
                    self.calls.doubt()
                    self.reader = 0
                self.rouse()
            raise

    def read_all(self) -> None:
        """With the turn: deal with what has come already."""
        for _ in range(len(self.calls.in_flight) + MOST_PARTS * bool(self.calls.streams)):
            if not (self.callers_may_read() and self.read(0)):
                break

    def _read_until(self, call: Call, seconds: float) -> None:
        inflow, deadline = call.inflow, 0.0
        while _is_pending(call, inflow) and call.driver is self:
            has_read = self.read(min(max(seconds, 0.0), self.slice))
            if not (_is_pending(call, inflow) and self.callers_may_read()):
                break
            if not has_read and self.needs_rousing():
                self.rouse()  # a call that takes long may have to be moved, or given up
            if deadline == 0:  # only now, since most waits end with their first message
                deadline = monotonic() + seconds - (0 if has_read else min(seconds, self.slice))
            seconds = deadline - monotonic()
            if seconds <= 0:
                break

    def callers_may_read(self) -> bool:
        is_sound = self.link is not None and self.fault is None and self.calls.certainty is SURE
        return is_sound and not self.insists

    def _end_turn(self) -> None:
        self.reader = 0
        if (
            (self.is_asleep and (self.calls.is_busy() or self.refusal is not None))
            or self.calls.watched
            or self.insists
            or self.fault is not None
        ):
            self.rouse()

    def needs_rousing(self) -> bool:
        return self.is_asleep and not (self.is_next and self.reader != 0)

    def rouse(self) -> None:
        if self.is_asleep or self.wake.empty():
            self.is_asleep = False  # first, since it may wake and be asleep again at once
            self.wake.put(None)

    # With the turn

    def read(self, seconds: float) -> bool:
        """Fill the window, and deal with one message. Say whether one came in time."""
        link = self.link
        assert link is not None
        if self.calls.queued or self._owes_nudge or self.calls.certainty is DOUBTFUL:
            self.send_queued()
        if not self.calls.in_flight:
            return False
        try:
            reply = link.receive(seconds)
        except HalError as error:
            self.fault = error.with_traceback(None)
            return False
        if reply is None:
            return False
        self.take_reply(reply)
        if self.calls.queued:
            self.send_queued()
        return True

    def take_reply(self, reply: Received) -> None:
        calls = self.calls
        with self.lock:
            if calls.due != inf:
                self.heard_at = monotonic()
            if reply.is_part:
                self._take_part(reply)
            elif reply.kind == WELCOME:
                self._widen(reply)
            else:
                if calls.streams and reply.number in calls.streams:
                    self._check_count(calls.streams[reply.number], reply)
                    self._owes_nudge = True
                call = calls.answer(reply.number, reply)
                if call is not None and call.kind == PING and reply.kind == PONG:
                    self._find_missing(reply)
                self.publish()
        self.deliver()

    def _widen(self, welcome: Received) -> None:
        window = max(min(welcome.number, MOST_CALLS), 1 + CALLS_AHEAD)
        threads = int(welcome.name) if welcome.name.isdigit() else 1
        self.calls.threads = max(min(threads, window - CALLS_AHEAD), 1)
        self.calls.ahead = window - self.calls.threads

    def _take_part(self, part: Received) -> None:
        if len(part.name) != 1:
            part.kind, part.tree = FAILED, CorruptDataError("A part of a reply has no count.")
        elif part.name[0] & NUDGE_IF_READ:
            self._owes_nudge = True
        call = self.calls.in_flight.get(part.number)
        if call is None:
            return
        is_first = call.inflow is None
        if part.kind == FAILED:
            self.give_up(call, part)
        self._check_count(call, part)
        self.calls.hear_part(part.number, part)
        if is_first and call.inflow is not None:
            self._note_stream(call)

    def _note_stream(self, call: Call) -> None:
        self._owes_nudge = True  # an earlier stream's last parts may still count as unread
        self.publish()
        if len(self.calls.streams) > _MOST_STREAMS_WITH_SLOTS and self.link is not None:
            self.link.set_aside(call.slot)
        if call.slot.envelope.is_given_up:
            self.give_up(call, failed(ClosedError(f"The future of {call} was cancelled.")))

    def _check_count(self, call: Call, message: Received) -> None:
        count = 0 if call.inflow is None else call.inflow.count
        is_counted = message.kind < FAILED and len(message.name) == 1
        if is_counted and message.name[0] & COUNT_MASK != count & COUNT_MASK:
            self._note_loss(call)

    def _note_loss(self, call: Call) -> None:
        if call.state is SENT or call.state is STREAMING:
            self.give_up(call, _lost(call))

    def _find_missing(self, pong: Received) -> None:
        calls, counts = self.calls, pong.tree if type(pong.tree) is dict else {}
        for call in self.recall_unstarted(calls.missing(pong.number, counts)):
            calls.answer(call.number, _lost(call))
        for call in list(calls.in_flight.values()):
            if counts.get(call.number, 0) not in (0, call.inflow and call.inflow.count):
                self._note_loss(call)
        self._owes_nudge = bool(calls.streams)  # the part that asked for one may have been lost

    def send_queued(self) -> None:
        with self.lock:
            link = self.link
            if link is not None:
                if self.calls.certainty is DOUBTFUL:
                    self.send_aside(PING)
                if self._owes_nudge:
                    self.nudge()
                self._fill_window(link)
        self.deliver()

    def _fill_window(self, link: Link) -> None:
        call = self.calls.next_to_send()
        while call is not None:
            try:
                self._send(link, call)
            except Exception as error:
                if _may_be_a_handlers(error):
                    raise  # and the supervisor tries again
                self.calls.fail(call, failed(error))
                self.publish()
            call = self.calls.next_to_send()

    # With no lock, since ending a loan takes its device's. Doing it twice does no harm.

    def deliver(self) -> None:
        if self.calls.undelivered:
            for call in list(self.calls.undelivered):
                self.deliver_one(call)

    def deliver_one(self, call: Call) -> None:
        state, notify, inflow = call.state, call.notify, call.inflow
        count = 0 if inflow is None else inflow.count
        if call.references is not None and (state is ANSWERED or state is ENDED):
            call.references.take_back(is_returned=state is ANSWERED)
        if notify is not None:
            notify(call.outcome)
        call.notify = None
        if inflow is not None:
            for wake in inflow.wakers.copy():
                wake()
        self.calls.undelivered.pop(call, None)
        if call.state is not state or (inflow is not None and inflow.count != count):
            self.deliver_one(call)  # since there has been news meanwhile


def _is_pending(call: Call, inflow: Inflow | None) -> bool:
    return call.outcome is None if inflow is None else inflow.is_dry()


def _lost(call: Call) -> Received:
    what = "The reply" if call.inflow is None else "An item of the reply"
    text = f"{what} to {call} was lost when the thread that read it was interrupted."
    return failed(HalError(text))


def _may_be_a_handlers(error: Exception) -> bool:
    """Signal handlers run on the main thread alone, and may raise anything."""
    return get_ident() == main_thread().ident and not isinstance(error, HalError | MemoryError)
