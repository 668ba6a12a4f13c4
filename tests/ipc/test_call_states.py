"""A client's calls, against a model of two lists: those that wait here, and those the peer has."""

import dataclasses
import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hal.ipc.client import state
from hal.ipc.client.state import WINDOW_BYTES, Call, Calls

picks = st.integers(0, 11)


@dataclasses.dataclass(eq=False)
class Wish:
    """What a caller asked for, and what it should have been told by now."""

    call: Call
    nbytes: int
    has_loan: bool
    wants_telling: bool
    is_watched: bool
    outcome: object = None
    told: list = dataclasses.field(default_factory=list)
    loans_ended: int = 0
    runs: int = 0
    #: For a stream: the parts after the first, and what it ended with.
    parts: list | None = None
    ending: object = None

    def is_open(self):
        return self.parts is not None and self.ending is None


@dataclasses.dataclass(eq=False)
class Message:
    """One that the peer owes a reply. A ping has no wish, and nor has a withdrawn call."""

    number: int
    wish: Wish | None
    nbytes: int = 0
    is_ping: bool = False
    has_begun: bool = False
    is_stream: bool = False
    #: It never arrived, or its reply was read and dropped.
    is_lost: bool = False


def choose(items, pick):
    return [items[pick % len(items)]] if items else []


class Client(RuleBasedStateMachine):
    """Plays the driver, its callers and its peer. The model has no states and no tables."""

    @initialize(ahead=st.integers(1, 3))
    def connect(self, ahead):
        self.calls, self.ahead, self.threads = Calls(ahead), ahead, 1
        self.wishes, self.waiting, self.wire = [], [], []
        self.numbers, self.has_link = itertools.count(1), True
        self.owes_ping, self.awaited_ping = False, None

    def window(self):
        return [message for message in self.wire if not message.is_stream]

    def has_room(self):
        count, nbytes = len(self.window()), sum(message.nbytes for message in self.window())
        if self.owes_ping or self.awaited_ping:
            return False
        return count < self.threads + self.ahead and (
            count <= self.threads or nbytes < WINDOW_BYTES
        )

    def wanted(self):
        sent = [message.wish for message in self.wire if message.wish]
        return [wish for wish in sent + self.waiting if wish.outcome is None]

    def send(self, wish):
        assert (wish.outcome, wish.runs) == (None, 0)
        self.wire.append(message := Message(next(self.numbers), wish, wish.nbytes))
        self.calls.send(wish.call, message.number, message)

    def settle(self, wish, outcome):
        if wish is not None and wish.outcome is None:
            wish.outcome = outcome
        elif wish is not None and wish.is_open():
            wish.ending = outcome

    def begin(self, message):
        if message.wish and not message.has_begun:
            message.has_begun = True
            message.wish.runs += 1

    def answer(self, message, outcome):
        call = self.calls.answer(message.number, outcome)
        assert message.wish is None or call is message.wish.call
        self.wire.remove(message)
        self.settle(message.wish, outcome)

    def give_up(self, wish, outcome, withdraws=True):
        for message in self.wire:
            if message.wish is wish and withdraws and not message.has_begun and not wish.outcome:
                self.calls.recall(wish.call, True)
                message.wish = None
        self.calls.give_up(wish.call, outcome)
        self.waiting = [other for other in self.waiting if other is not wish]
        self.settle(wish, outcome)

    def recover(self, messages, outcome):
        """No reply will come. What is wanted and has not begun waits again, ahead of the rest."""
        for message in reversed(messages):
            call = self.calls.in_flight[message.number]
            self.wire.remove(message)
            if message.wish is None or message.has_begun:
                self.calls.fail(call, outcome)
                self.settle(message.wish, outcome)
            else:
                self.calls.recall(call, False)
                if message.wish.outcome is None:
                    self.waiting.insert(0, message.wish)

    # Callers

    @rule(
        sizes=st.lists(
            st.sampled_from([0, 1, WINDOW_BYTES // 2, WINDOW_BYTES]), min_size=1, max_size=4
        ),
        flags=st.sampled_from(list(itertools.product([True, False], repeat=3))),
    )
    def make_calls(self, sizes, flags):
        has_loan, wants_telling, is_watched = flags
        for nbytes in sizes:
            call = Call(0, b"method", "arguments", nbytes, "loan" if has_loan else None)
            self.wishes.append(wish := Wish(call, nbytes, *flags))
            call.notify = wish.told.append if wants_telling else None
            if self.has_link and self.calls.may_send_new():
                assert self.has_room()
                self.send(wish)
            else:
                self.calls.queue(call)
                self.waiting.append(wish)
            if is_watched:
                self.calls.watch(call)

    @precondition(lambda self: self.wishes)
    @rule(pick=picks)
    def watch(self, pick):
        for wish in choose(self.wishes, pick):
            self.calls.watch(wish.call)
            wish.is_watched = not wish.parts

    @precondition(wanted)
    @rule(pick=picks, withdraws=st.booleans())
    def cancel(self, pick, withdraws):
        for wish in choose(self.wanted(), pick):
            self.give_up(wish, "cancelled", withdraws)
            self.give_up(wish, "cancelled again")

    @precondition(lambda self: any(wish.is_open() for wish in self.wishes))
    @rule(pick=picks, closes=st.booleans())
    def read_stream(self, pick, closes):
        for wish in choose([wish for wish in self.wishes if wish.is_open()], pick):
            if closes:
                self.give_up(wish, "closed")
            elif wish.parts:
                assert wish.call.inflow.parts.popleft() == wish.parts.pop(0)

    @precondition(lambda self: self.waiting)
    @rule(pick=picks)
    def move_to_another_peer(self, pick):
        for wish in choose(self.waiting, pick):
            self.calls.release(wish.call)
            self.waiting.remove(wish)
            self.wishes.remove(wish)
            Calls(1).queue(wish.call)

    # The driver

    @precondition(lambda self: self.has_link and self.waiting)
    @rule(loses_one=st.booleans())
    def fill_window(self, loses_one):
        while (call := self.calls.next_to_send()) is not None:
            assert self.has_room()
            assert call is self.waiting[0].call
            self.send(self.waiting.pop(0))
            if loses_one:
                self.wire[-1].is_lost = True
                self.doubt()

    @precondition(lambda self: self.has_link and self.wire)
    @rule(pings=st.booleans())
    def doubt(self, pings=False):
        self.calls.doubt()
        self.owes_ping, self.awaited_ping = True, None
        if pings:
            self.ping()

    @precondition(lambda self: self.has_link and (self.owes_ping or not self.wire))
    @rule()
    def ping(self):
        self.wire.append(ping := Message(next(self.numbers), None, is_ping=True))
        self.calls.send_aside(Call(1, b"", "arguments", 0, None), ping.number, ping, True)
        if self.owes_ping:
            self.owes_ping, self.awaited_ping = False, ping

    @precondition(lambda self: self.calls.undelivered)
    @rule()
    def deliver(self):
        by_call = {wish.call: wish for wish in self.wishes}
        for call in list(self.calls.undelivered):
            if call.references is not None and call.slot is None:
                assert all(message.wish is not by_call[call] for message in self.wire)
                by_call[call].loans_ended += 1
            if call.notify is not None:
                call.notify(call.outcome)
            call.notify = None
            del self.calls.undelivered[call]

    @precondition(lambda self: self.wishes)
    @rule(pick=picks)
    def fail(self, pick):
        """Its arguments found no slot, or it was over already."""
        sent = [message.wish for message in self.wire]
        for wish in choose([wish for wish in self.wishes[::-1] if wish not in sent], pick):
            self.calls.fail(wish.call, "failed")
            self.waiting = [other for other in self.waiting if other is not wish]
            self.settle(wish, "failed")

    # The peer

    def arrived(self):
        return [message for message in self.wire if not (message.is_lost or message.is_ping)]

    @precondition(arrived)
    @rule(pick=picks, sends_part=st.booleans())
    def run(self, pick, sends_part):
        for message in choose(self.arrived(), pick):
            self.begin(message)
            if sends_part and (wish := message.wish) is not None:
                is_wanted, part = wish in self.wanted() or wish.is_open(), object()
                heard = self.calls.hear_part(message.number, part)
                assert heard is (wish.call if is_wanted else None)
                if is_wanted:
                    wish.parts = [*wish.parts, part] if message.is_stream else []
                    wish.outcome, wish.is_watched = wish.outcome or part, False
                message.is_stream = True

    @precondition(arrived)
    @rule(pick=picks, is_lost=st.sampled_from([False, False, False, True]))
    def reply(self, pick, is_lost):
        for message in choose(self.arrived(), pick):
            self.begin(message)
            if is_lost:
                message.is_lost = True
                self.doubt()
            else:
                self.answer(message, f"reply {message.number}")
                assert self.calls.hear_part(message.number, "a late part") is None
                assert self.calls.answer(message.number, "a second reply") is None

    @precondition(lambda self: any(message.is_ping for message in self.wire))
    @rule()
    def pong(self):
        ping = next(message for message in self.wire if message.is_ping)
        earlier = self.wire[: self.wire.index(ping)]
        self.answer(ping, "pong")
        if ping is self.awaited_ping:
            self.awaited_ping = None
        lost = [message for message in earlier if message.is_lost]
        unanswered = [message.number for message in earlier if not message.is_lost]
        assert [call.slot for call in self.calls.missing(ping.number, unanswered)] == lost
        self.recover(lost, "lost")

    @precondition(lambda self: self.has_link and self.wire)
    @rule()
    def die(self):
        self.deliver()
        self.calls.forget_peer()
        self.has_link, self.threads, self.owes_ping, self.awaited_ping = False, 1, False, None
        self.recover(list(self.wire), "died")

    @precondition(lambda self: not self.has_link)
    @rule(threads=st.integers(1, 3))
    def restart(self, threads):
        assert self.calls.threads == 1
        self.has_link, self.threads, self.calls.threads = True, threads, threads
        self.fill_window(loses_one=False)

    # What always holds

    @invariant()
    def calls_are_where_the_model_has_them(self):
        assert list(self.calls.queued) == [wish.call for wish in self.waiting]
        in_flight = [(number, call.slot) for number, call in self.calls.in_flight.items()]
        assert in_flight == [(message.number, message) for message in self.wire]
        hopeful = [wish for wish in self.wishes if wish.outcome is None or wish.is_open()]
        watched = {wish.call for wish in hopeful if wish.is_watched}
        assert self.calls.is_awaited(streams_count=True) == bool(hopeful)
        load = len(self.waiting) + sum(message.wish is not None for message in self.window())
        assert self.calls.load() == load
        assert set(self.calls.watched) == watched
        assert self.calls.is_awaited() == bool(self.wanted())
        assert self.calls.is_busy() == bool(self.wire or self.waiting or self.owes_ping)

    @invariant()
    def the_window_is_used_and_never_exceeded(self):
        assert sum(not message.is_ping for message in self.window()) <= self.threads + self.ahead
        assert self.calls.may_send_new() == (self.has_room() and not self.waiting)
        assert (self.calls.next_to_send() is not None) == (self.has_room() and bool(self.waiting))

    @invariant()
    def order_is_kept(self):
        assert self.wanted() == [wish for wish in self.wishes if wish.outcome is None]

    @invariant()
    def a_call_keeps_its_first_outcome_and_nothing_that_it_no_longer_needs(self):
        sent = {message.wish for message in self.wire}
        for wish in self.wishes:
            assert wish.call.outcome == wish.outcome
            if wish.parts is not None:
                inflow = wish.call.inflow
                assert (list(inflow.parts), inflow.ending) == (wish.parts, wish.ending)
            assert (wish.call.slot is not None) == (wish in sent)
            assert wish.call.packed is None or wish in self.waiting
            is_untold = wish.wants_telling and wish.outcome and not wish.told
            is_lent = wish.has_loan and wish.outcome and wish not in sent and not wish.loans_ended
            assert wish.call in self.calls.undelivered or not (is_untold or is_lent)

    def teardown(self):
        """Given a sound peer, every call ends, exactly once."""
        if not hasattr(self, "calls"):
            return
        self.die()
        self.restart(threads=1)
        while self.wire:
            self.reply(0, is_lost=False)
            self.fill_window(loses_one=False)
        self.deliver()
        assert not self.calls.is_busy()
        for wish in self.wishes:
            assert wish.call.state in (state.ANSWERED, state.ENDED)
            assert wish.call.outcome == wish.outcome is not None
            assert wish.told == [wish.outcome] * wish.wants_telling
            assert wish.loans_ended == wish.has_loan
            assert wish.runs <= 1
            assert not wish.is_open()


TestClient = Client.TestCase
TestClient.settings = settings(max_examples=150, stateful_step_count=40)

EVENTS = {
    "queue": lambda calls, call: calls.queue(call),
    "send": lambda calls, call: calls.send(call, 1, "slot"),
    "part": lambda calls, call: calls.hear_part(1, "part"),
    "answer": lambda calls, call: calls.answer(1, "reply"),
    "recall": lambda calls, call: calls.recall(call, True),
    "give_up": lambda calls, call: calls.give_up(call, "cancelled"),
    "fail": lambda calls, call: calls.fail(call, "failed"),
}
# The events that lead to a state, and then where each further event leads. "-" changes nothing,
# and "refused" raises as well.
TRANSITIONS = """
                  queue    send     part       answer    recall   give_up    fail
    :             queued   sent     -          -         refused  ended      ended
    queue:        refused  sent     -          -         refused  ended      ended
    send:         refused  refused  streaming  answered  queued   abandoned  ended
    send part:    refused  refused  -          answered  refused  abandoned  ended
    send give_up: refused  refused  -          answered  ended    -          ended
    send recall:  refused  sent     -          queued    refused  ended      ended
    send answer:  refused  refused  -          -         refused  -          -
    send fail:    refused  refused  -          -         refused  -          -
"""
CASES = [
    (history.strip(), event, result)
    for history, results in (row.split(":") for row in TRANSITIONS.strip().splitlines()[1:])
    for event, result in zip(TRANSITIONS.split()[: len(EVENTS)], results.split(), strict=True)
]


@pytest.mark.parametrize(("history", "event", "result"), CASES)
def test_an_event_leads_on_or_leaves_everything_as_it_was(history, event, result):
    calls, call = Calls(1), Call(0, b"method", "arguments", 0, None)

    def everything():
        places = list(calls.queued), dict(calls.in_flight), list(calls.undelivered)
        return call.state, call.outcome, call.number, call.slot, call.packed, places

    for earlier in history.split():
        EVENTS[earlier](calls, call)
    before = everything()
    if result == "refused":
        with pytest.raises(KeyError):
            EVENTS[event](calls, call)
    else:
        EVENTS[event](calls, call)
    if (history, event) == ("send part", "part"):
        assert list(call.inflow.parts) == ["part"]
    if result in ("-", "refused"):
        assert everything() == before
    else:
        assert call.state == result
